"""The record of the heads, neurons and channels that a model has lost, and giving a model those shapes or its old ones.

Each module keeps a `Cut` about its own attributes and parameters, and about the linear layers and convolutions that
it holds, since those may be replaced.
"""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from sparseframe.errors import TensorError, located
from sparseframe.model import interception, layer_types, layers
from sparseframe.model.layer_masks import Slot

_RECORD = "_sparseframe_cut"


@attrs.frozen(kw_only=True)
class Kept:
    """An `axis` that had that `size`. The entries that are left stand for those of the `runs`, from start to end."""

    axis: int
    size: int
    runs: tuple[tuple[int, int], ...]

    def __attrs_post_init__(self) -> None:
        ends = [0, *itertools.chain(*self.runs), self.size]
        if not self.runs or ends != sorted(ends) or any(start == end for start, end in self.runs):
            raise TensorError(f"the runs must rise from 0 to at most {self.size}")

    @property
    def count(self) -> int:
        return sum(end - start for start, end in self.runs)

    def places(self) -> Tensor:
        return torch.cat([torch.arange(*run, device="cpu") for run in self.runs])


@attrs.frozen(kw_only=True)
class Cut:
    """`tensors` goes by keys within the module. `sizes` has the old and the new value of attributes, such as its heads.

    The layers in `first_token` compute only that one.
    """

    tensors: dict[str, tuple[Kept, ...]] = attrs.Factory(dict)
    sizes: dict[str, tuple[int, int]] = attrs.Factory(dict)
    first_token: tuple[str, ...] = ()


def recorded(model: nn.Module) -> dict[str, Cut]:
    """By the modules' names."""
    return {name: cut for name, module in model.named_modules() if (cut := _cut_of(module)) != Cut()}


def narrow(model: nn.Module, key: str, axis: int, kept: Tensor, places: Tensor) -> None:
    """Keep these entries of a parameter's axis. If the old shape comes back, they go where `places` are now."""
    holder, own = _holder(model, key)
    cut = _cut_of(holder)
    size = tensor_at(model, key).shape[axis]
    axes = {each.axis: each for each in cut.tensors.get(own, ())}
    earlier = axes.get(axis, Kept(axis=axis, size=size, runs=((0, size),)))
    axes[axis] = attrs.evolve(earlier, runs=_runs(earlier.places()[places].tolist()))
    _change(model, key, lambda tensor: tensor.index_select(axis, kept.to(tensor.device)))
    vars(holder)[_RECORD] = attrs.evolve(cut, tensors=cut.tensors | {own: tuple(axes.values())})


def resize(model: nn.Module, key: str, value: int) -> None:
    """Set an attribute that counts heads or neurons."""
    path, _, name = key.rpartition(".")
    module = model.get_submodule(path)
    cut = _cut_of(module)
    old = cut.sizes.get(name, (vars(module)[name],))[0]
    vars(module).update({name: value, _RECORD: attrs.evolve(cut, sizes=cut.sizes | {name: (old, value)})})


def mark_first_token(model: nn.Module, names: set[str]) -> None:
    """Record that these layers, and no others, need compute only that one."""
    for path, module in model.named_modules():
        own = tuple(child for child in module._modules if f"{path}.{child}".lstrip(".") in names)
        if own != _cut_of(module).first_token:
            vars(module)[_RECORD] = attrs.evolve(_cut_of(module), first_token=own)


def skip_unread_tokens(model: nn.Module) -> None:
    """Make the recorded layers compute only the first token. A shallow copy computes all, to the same end."""
    for module in model.modules():
        if computes_first_token(module):
            interception.release(module)
    for module in model.modules():
        for name in _cut_of(module).first_token:
            interception.intercept(module.get_submodule(name), _call_on_first_token)


def computes_first_token(layer: nn.Module) -> bool:
    return interception.handler_of(layer) is _call_on_first_token


def reshape(model: nn.Module, cuts: Mapping[str, Cut]) -> None:
    """Give a model of dense layers the recorded shapes, whichever it has. The values that it then has mean nothing."""
    if recorded(model) == cuts:
        return
    restore(model)
    for path, cut in cuts.items():
        with located(path or "the model"):
            try:
                _reshape(model.get_submodule(path), cut)
            except AttributeError as error:
                raise TensorError(f"it was shrunk, and this model is another: {error}") from error


def restore(model: nn.Module) -> None:
    """Give a model of dense layers its old shapes, with zeros for what was removed. It computes the same."""
    for module in model.modules():
        cut = vars(module).pop(_RECORD, Cut())
        vars(module).update({name: old for name, (old, _) in cut.sizes.items()})
        for key, axes in cut.tensors.items():
            for kept in axes:
                _change(module, key, lambda tensor, kept=kept: _padded(tensor, kept))  # type: ignore[misc]
    skip_unread_tokens(model)


def transfer(source: nn.Module, target: nn.Module) -> None:
    """Give one module the record and the sizes of its shallow copy."""
    cut = _cut_of(source)
    if cut != _cut_of(target):
        vars(target).update({name: new for name, (_, new) in cut.sizes.items()} | {_RECORD: cut})


def tensor_at(model: nn.Module, key: str) -> Tensor:
    """A parameter or a buffer."""
    path, _, name = key.rpartition(".")
    return model.get_buffer(key) if name in model.get_submodule(path)._buffers else model.get_parameter(key)


def assign(module: Any, name: str, values: Tensor) -> None:
    """Replace a parameter or a buffer by one that may have another shape."""
    old = tensor_at(module, name)
    if name in module._buffers:
        module._buffers[name] = values.contiguous()
    else:
        module._parameters[name] = nn.Parameter(values.contiguous(), old.requires_grad)
    own = vars(module)
    if name == "weight" and layers.is_linear(module):
        names = ("nf", "nx") if layers.is_transposed(module) else ("out_features", "in_features")
        own.update(zip(names, layers.matrix(module).shape, strict=True))
    elif name == "weight" and layer_types.is_convolution(module):
        if module.groups > 1 and old.shape[1] == 1:  # a depthwise one loses whole groups
            own["groups"] = module.groups * len(values) // len(old)
        sizes = len(values), values.shape[1] * module.groups
        own.update(zip(("out_channels", "in_channels"), sizes[:: -1 if module.transposed else 1], strict=True))
    elif values.dim() == 1:
        own.update({key: len(values) for key in ("num_features", "num_parameters") if own.get(key) == len(old)})


def _cut_of(module: nn.Module) -> Cut:
    return vars(module).get(_RECORD) or Cut()


def _holder(model: nn.Module, key: str) -> tuple[nn.Module, str]:
    """The module that keeps the record about a parameter, and its key within that."""
    parts = key.split(".")
    layer = model.get_submodule(".".join(parts[:-1]))
    own = 1 + (layers.is_linear(layer) or layer_types.is_convolution(layer))
    return model.get_submodule(".".join(parts[:-own])), ".".join(parts[-own:])


def _reshape(module: nn.Module, cut: Cut) -> None:
    for name, (old, new) in cut.sizes.items():
        if type(vars(module).get(name)) is not int or vars(module)[name] != old or not 0 < new <= old:
            raise TensorError(f"its {name:.80} went from {old} to {new}, which does not fit this model")
        vars(module)[name] = new
    for key, axes in cut.tensors.items():
        for kept in axes:
            shape = tensor_at(module, key).shape
            if not 0 <= kept.axis < len(shape) or shape[kept.axis] != kept.size:
                raise TensorError(f"{key} had {kept.size} entries along axis {kept.axis}, and here it is {list(shape)}")
            _change(module, key, lambda tensor, kept=kept: tensor.narrow(kept.axis, 0, kept.count))  # type: ignore[misc]
    for name in cut.first_token:
        if not layers.is_linear(module.get_submodule(name)):
            raise TensorError(f"{name} is no linear layer")
    vars(module)[_RECORD] = cut


def _change(model: nn.Module, key: str, function: Callable[[Tensor], Tensor]) -> None:
    path, _, name = key.rpartition(".")
    module = model.get_submodule(path)
    while "base_layer" in module._modules:
        module = module.get_submodule("base_layer")
    assign(module, name, function(tensor_at(module, name).detach()))
    Slot(module, name).set_mask(None)


def _padded(tensor: Tensor, kept: Kept) -> Tensor:
    shape = [kept.size if axis == kept.axis else size for axis, size in enumerate(tensor.shape)]
    return tensor.new_zeros(shape).index_copy_(kept.axis, kept.places().to(tensor.device), tensor)


def _runs(places: list[int]) -> tuple[tuple[int, int], ...]:
    groups = (list(own) for _, own in itertools.groupby(enumerate(places), lambda pair: pair[1] - pair[0]))
    return tuple((own[0][1], own[-1][1] + 1) for own in groups)


def _call_on_first_token(layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """The other tokens get zeros. A hook gets to see them all."""
    x = args[0] if len(args) == 1 and not kwargs else None
    if x is None or x.is_nested or x.dim() != 3 or layers.has_hooks(layer):
        return interception.call_plainly(layer, args, kwargs)
    return nn.functional.pad(interception.call_plainly(layer, (x[:, :1],), {}), (0, 0, 0, x.shape[1] - 1))
