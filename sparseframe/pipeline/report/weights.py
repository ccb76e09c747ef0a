"""Each matrix of a model as it is now: its pattern, its form and its bytes on disk."""

from collections.abc import Iterator

import attrs
from torch import Tensor, nn

from sparseframe.checkpoint import roles
from sparseframe.checkpoint.saving import stored_bytes
from sparseframe.checkpoint.state import as_tensor, dense_state, ties
from sparseframe.model.axes import Axes
from sparseframe.model.layers import dtype_name
from sparseframe.model.packed import PackedModule
from sparseframe.model.recognition import recognize


@attrs.frozen(kw_only=True)
class WeightReport:
    """`name` is its key in the dense model, and `form` says how the model holds it."""

    name: str
    shape: tuple[int, ...]
    pattern: str
    sparsity: float
    form: str
    bytes: int


def matrices(model: nn.Module) -> Iterator[tuple[WeightReport, Tensor, Axes]]:
    """For each float weight of rank two or more: its report, its dense values and its axes. Tied ones come once."""
    state = dense_state(model)
    known = roles.recorded(model)
    sizes = stored_bytes(model)
    tied = ties(state)
    order = {name: k for k, (name, _) in enumerate(model.named_modules(remove_duplicate=False))}
    for key, item in sorted(state.items(), key=lambda pair: order.get(pair[0].rpartition(".")[0], 0)):
        weight = as_tensor(item)
        if key in tied or weight.dim() < 2 or not weight.numel() or not (key in known or isinstance(item, nn.Module)):
            continue
        role = known.get(key)
        values = weight.detach().to("cpu", copy=isinstance(item, nn.Module))
        axes = Axes(inputs=role.input_axis, outputs=role.output_axis, groups=role.groups) if role else Axes()
        kept = values.bool()
        report = WeightReport(
            name=key,
            shape=tuple(weight.shape),
            pattern=recognize(kept, axes),
            sparsity=1 - int(kept.count_nonzero()) / kept.numel(),
            form=item._description() if isinstance(item, PackedModule) else f"dense, {dtype_name(weight.dtype)}",
            bytes=sizes[key],
        )
        yield report, values, axes
