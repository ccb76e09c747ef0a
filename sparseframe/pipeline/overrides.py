"""Changes single keys of a pipeline file, as `--set` does."""

import datetime
import re
from typing import Any

import tomli

from sparseframe.errors import ConfigError

_PART = r"""\w[\w-]*|"[^"]*"|'[^']*'"""
_KEY = rf"(?:{_PART})(?:\.(?:{_PART})|\[\d+\]){{0,15}}"


def read_assignment(text: str) -> tuple[str, Any]:
    """The value is TOML, or else a string, which so needs no quotes.

    >>> [read_assignment(text) for text in ("seed=1", "steps[0].pattern = 16:32", 'steps.1.rows=[1, 8]')]
    [('seed', 1), ('steps[0].pattern', '16:32'), ('steps.1.rows', [1, 8])]
    """
    match = re.fullmatch(rf"\s*({_KEY})\s*=(.*)", text, re.DOTALL)
    if not match:
        raise ConfigError(f"--set takes key=value, such as steps[0].pattern=2:4, not {text!r:.80}")
    key = match[1]
    written = match[2].strip()
    try:
        (value,) = tomli.loads(f"value = [{written}]")["value"]
    except (ValueError, RecursionError):
        if written.startswith(("[", "{")):
            raise ConfigError(
                f'--set {key}: {written:.80} is not TOML; strings in it need quotes, as in ["a"]'
            ) from None
        return key, written
    return key, written if isinstance(value, datetime.date | datetime.time) else value


def override(table: dict[str, Any], key: str, value: Any) -> None:
    """In place. Tables on the way are made, but a step must exist."""
    if not isinstance(key, str) or not re.fullmatch(_KEY, key):
        raise ConfigError(f"{key!r:.80} is not a key, such as output.path or steps[0].pattern")
    node: Any = table
    parts = [part.strip("\"'") for part in re.findall(_PART, key)]
    for depth, part in enumerate(parts):
        where = ".".join(parts[:depth])
        if isinstance(node, list):
            if part not in map(str, range(len(node))):
                raise ConfigError(f"{key}: {where} is a list of {len(node)}, numbered from 0, as in {where}[0]")
        elif not isinstance(node, dict):
            raise ConfigError(f"{key}: {where} is not a table")
        place = int(part) if isinstance(node, list) else part
        if depth == len(parts) - 1:
            node[place] = value
        else:
            node = node[place] if isinstance(node, list) else node.setdefault(place, {})
