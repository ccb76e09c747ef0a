"""Builds HTML in which any text is escaped unless it is `Markup`."""

from collections.abc import Iterable
from html import escape


class Markup(str):
    """HTML that is safe as it is."""


def void(tag: str, **attributes: str) -> Markup:
    """An element without content. An attribute's underscores become hyphens, and a last one is dropped."""
    pairs = (f' {name.rstrip("_").replace("_", "-")}="{escape(value)}"' for name, value in attributes.items())
    return Markup(f"<{tag}{''.join(pairs)}>")


def element(tag: str, *content: str, **attributes: str) -> Markup:
    """An element with its content.

    >>> element("p", "a < b", element("b", "!"), class_="x")
    '<p class="x">a &lt; b<b>!</b></p>'
    """
    inner = "".join(part if isinstance(part, Markup) else escape(part) for part in content)
    return Markup(f"{void(tag, **attributes)}{inner}</{tag}>")


def table(header: Iterable[str], rows: Iterable[Iterable[str]], **attributes: str) -> Markup:
    lines = [element("tr", *(element("td", cell) for cell in row)) for row in rows]
    head = element("thead", element("tr", *(element("th", cell) for cell in header)))
    return element("table", head, element("tbody", *lines), **attributes)
