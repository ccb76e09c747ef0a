"""The base of the reports, and progress. A report prints as a few lines, and `to_dict()` gives all of it for JSON."""

import abc
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import attrs
from torch import nn
from torch.nn.parameter import is_lazy

from sparseframe.errors import some
from sparseframe.host.text import counted, format_bytes
from sparseframe.model.heap import trim_at_times

_NOTEBOOK = """<div><pre style="white-space: pre-wrap">{{ text }}</pre>
{%- if rows %}<details><summary>{{ count }}</summary><table>
<thead><tr>{% for key in keys %}<th>{{ key | replace("_", " ") }}</th>{% endfor %}</tr></thead>
{% for row in rows %}<tr>{% for cell in row %}<td>{{ cell }}</td>{% endfor %}</tr>{% endfor %}
</table></details>{% endif %}</div>"""

_Item = TypeVar("_Item")
Progress = Callable[[str, int, int], None]
"""Called with a stage's name, the units of work that are done, and their total."""


def no_progress(stage: str, done: int, total: int) -> None:
    """The callback of those who do not watch."""


def tracked(items: Collection[_Item], stage: str, progress: Progress | None) -> Iterator[_Item]:
    """The items, with a call of `progress` before each and after the last. Freed memory is given back."""
    progress = progress or no_progress
    for done, item in enumerate(items):
        trim_at_times()
        progress(stage, done, len(items))
        yield item
    progress(stage, len(items), len(items))


class Report(abc.ABC):
    """The base of the reports. A prompt shows the text, and a notebook adds a table of the layers."""

    @abc.abstractmethod
    def __str__(self) -> str: ...

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        import jinja2

        layers = layer_reports(self)
        keys = [key for key in attrs.fields_dict(LayerReport) if any(getattr(each, key) is not None for each in layers)]
        keys = [key for key in keys if key != "layout"]  # a kernel's name; `form` says it in plain words
        rows = [[_cell(key, getattr(layer, key)) for key in keys] for layer in layers]
        template = jinja2.Template(_NOTEBOOK, autoescape=True)
        return str(template.render(text=str(self), count=counted(len(rows), "layer"), keys=keys, rows=rows))

    def to_dict(self) -> dict[str, Any]:
        """Return the whole report as plain dicts, lists, strings and numbers."""
        return attrs.asdict(self, filter=_is_data, value_serializer=_plain)  # type: ignore[arg-type]


@attrs.frozen(kw_only=True)
class LayerReport:
    """What happened to one layer. `action` is a word such as "pruned" or "skipped"; `note` is a reason or a notice."""

    name: str
    action: str
    note: str | None = None
    pattern: str | None = None
    sparsity: float | None = None
    form: str | None = None
    layout: str | None = None
    precision: str | None = None
    bytes_before: int | None = None
    bytes_after: int | None = None
    error: float | None = None


def layer_reports(report: Report) -> tuple[LayerReport, ...]:
    """A plugin's report may have a field `layers` that means something else."""
    layers = getattr(report, "layers", ())
    return tuple(each for each in layers if isinstance(each, LayerReport)) if isinstance(layers, tuple) else ()


def note_lines(layers: Iterable[LayerReport], skipped: str = "skipped") -> list[str]:
    """A line for each distinct note, with the layers that it is about."""
    groups: dict[tuple[str, str], list[str]] = {}
    for layer in layers:
        if layer.note:
            action = skipped if layer.action == "skipped" else layer.action
            groups.setdefault((action, layer.note), []).append(layer.name or "the model")
    return [f"  {action} {some(names, 2)}: {note}" for (action, note), names in groups.items()]


def skip_reasons(layers: Iterable[LayerReport]) -> str:
    """The first few notes on one line, for an error that says why no layer qualifies."""
    return "; ".join(line.strip() for line in note_lines(layers)[:3])


def memory_bytes(module: nn.Module) -> int:
    """The bytes of all parameters and buffers, masks included, with tied ones counted once."""
    tensors = [tensor for tensor in (*module.parameters(), *module.buffers()) if not is_lazy(tensor)]
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def _is_data(field: Any, value: object) -> bool:
    return field.metadata.get("data", True) and not isinstance(value, nn.Module)


def _plain(instance: object, field: object, value: object) -> object:
    if hasattr(value, "tolist"):  # a tensor or an array
        return value.tolist()
    return str(value) if isinstance(value, Path) else value


def _cell(key: str, value: Any) -> str:
    if isinstance(value, int | float):
        return format_bytes(value) if key.startswith("bytes") else f"{value:.1%}"
    return str(value or "")
