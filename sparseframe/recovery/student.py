"""A float32 stand-in for the pruned model, which is trained in its place."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from sparseframe.calibration.blocks import find_blocks, is_layer
from sparseframe.calibration.devices import is_working_elsewhere
from sparseframe.errors import ConfigError, some
from sparseframe.host.switches import uses_kernels
from sparseframe.layers.convolution.layer import CompressedConvolution
from sparseframe.layers.low_precision.linear import LowPrecisionLinear
from sparseframe.layers.sparse.checked import scatter
from sparseframe.layers.sparse.linear import SparseLinear
from sparseframe.layers.sparse.operators import flat_indices
from sparseframe.model import layer_masks, layer_types, layers, structure
from sparseframe.model.selection import weight_problem

_DENSEST_FOR_KERNELS = 0.25  # from here on, training a SparseLinear is faster than training the dense layer
_SMALLEST_FOR_KERNELS = 2**17  # weights


def upcast_copy(model: nn.Module) -> tuple[nn.Module, dict[int, nn.Parameter]]:
    """A frozen shallow copy in eval mode, in float32 at least, and its parameters by the id of the model's."""
    copied, copies = layers.detached_copy(model)
    for parameter in copies.values():
        parameter.data = upcast(parameter.data)
    for module in copied.modules():
        module._buffers.update({name: upcast(b) for name, b in module._buffers.items() if b is not None})
    return copied.eval(), copies


def upcast(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def trainable_masks(model: nn.Module) -> dict[layer_masks.Slot, Tensor]:
    """Raises `ConfigError` unless the model has pruned weights, and all of them can be trained."""
    masks = layer_masks.fitting_masks(model)
    if frozen := [name for name, m in model.named_modules() if _is_rounded(m) and m.is_pruned]:
        raise ConfigError(f"the weights of {some(frozen)} are rounded and frozen: recover before compress")
    if not masks and not _shrunk(model) and not any(map(_has_trained_values, model.modules())):
        raise ConfigError(
            "the model has no masks: prune or shrink it first, or call adopt_masks if it has zeros already"
        )
    return masks


class Student:
    """`trained` has the pruned and the shrunk weights, and their biases and norms, by their keys in the model."""

    def __init__(self, model: nn.Module) -> None:
        masks = trainable_masks(model)
        self.model, copies = upcast_copy(model)
        shrunk = _shrunk(model)
        self.is_shrunk = bool(structure.recorded(model))
        self.density = _density(model, masks.values())
        changed = shrunk | {slot.module for slot in masks}
        wanted = {id(slot.weight) for slot in masks} | {id(layer.weight) for layer in shrunk}
        wanted |= set(map(id, _companions(model, changed)))
        self._originals = {key: p for key, p in model.named_parameters() if id(p) in wanted}
        self.trained = {key: copies[id(p)] for key, p in self._originals.items()}
        by_weight = {id(slot.weight): mask for slot, mask in masks.items()}
        self.masks = {key: by_weight[id(p)] for key, p in self._originals.items() if id(p) in by_weight}
        self._sparse: dict[str, SparseLinear] = {}
        sharers = layer_masks.sharers(model)
        for slot, mask in masks.items():
            if len(sharers[id(slot.weight)]) == 1 and slot.name == "weight" and slot.path:
                self._use_kernels(slot, mask)
        self._convolutions: dict[str, CompressedConvolution] = {}
        for name, module in model.named_modules():
            if isinstance(module, CompressedConvolution) and f"{name}.values" in self.trained:
                self._use_dense(name, module)
        self._start = {key: parameter.data for key, parameter in self.trained.items()}
        self.reset()

    def reset(self) -> None:
        """Take the model's own values again."""
        for key, parameter in self.trained.items():
            values = self._start[key]
            parameter.data = (values.where(self.masks[key], 0) if key in self.masks else values.clone()).contiguous()

    def within(self, block: nn.Module) -> list[str]:
        """The keys of the trained parameters in a block of `self.model`."""
        inside = set(map(id, block.parameters()))
        return [key for key, parameter in self.trained.items() if id(parameter) in inside]

    def channels(self, key: str) -> list[tuple[Tensor, int]]:
        """For the values of a sparse layer: the output of each and then its input, with the count of either kind."""
        layer = self.model.get_submodule(key.rpartition(".")[0])
        if not isinstance(layer, SparseLinear) or layer.values is not self.trained[key]:
            return []
        found = layer._flat_indices()
        inputs = layer.in_features
        return [((found // inputs).int(), layer.out_features + 1), ((found % inputs).int(), inputs)]

    def load(self, tensors: dict[str, Tensor]) -> None:
        for key in self.trained.keys() & tensors.keys():
            self.trained[key].data.copy_(tensors[key])

    def result(self, key: str) -> Tensor:
        """What the model's own parameter is to hold."""
        values = self.trained[key].detach()
        if key in self._convolutions:
            return self._convolutions[key].values_of(values.to(self._originals[key].dtype))
        layer = self._sparse.get(key)
        if layer is not None:
            values = scatter(values, flat_indices(values, *layer._structure()), layer.out_features, layer.in_features)
            values = values.T if layer.transposed else values
        return values.to(self._originals[key].dtype)

    def unchanged(self) -> list[str]:
        """The keys of the pruned weights that training has left as they were."""
        return [key for key in (*self.masks, *self._sparse) if torch.equal(self.result(key), self._originals[key])]

    def changes(self) -> list[Callable[[], None]]:
        """The writes that hand the results to the model."""

        def write(key: str) -> None:
            with torch.inference_mode():
                self._originals[key].copy_(self.result(key))

        return [lambda key=key: write(key) for key in self.trained]  # type: ignore[misc]

    def _use_dense(self, name: str, layer: CompressedConvolution) -> None:
        """Its backward pass would make the dense weight at each step."""
        copied = self.model.get_submodule(name)
        assert isinstance(copied, CompressedConvolution)
        dense = copied.to_dense().requires_grad_(False)
        dense.register_parameter("bias", copied.bias)
        layers.replace(self.model, {copied: dense})
        key = f"{name}.values"
        self._convolutions[key] = layer
        self.trained[key] = dense.get_parameter("weight")
        self.masks[key] = self.trained[key] != 0

    def _use_kernels(self, slot: layer_masks.Slot, mask: Tensor) -> None:
        dense, parent = map(self.model.get_submodule, (slot.path, slot.path.rpartition(".")[0]))
        weight = self.trained[slot.key].detach()
        if (
            layers.is_plain_linear(dense)
            and not layers.has_hooks(dense)
            and not isinstance(parent, nn.MultiheadAttention)
            and (weight.is_cpu and weight.dtype == torch.float32 and uses_kernels() and not is_working_elsewhere())
            and mask.numel() >= _SMALLEST_FOR_KERNELS
            and 0 < mask.count_nonzero() <= _DENSEST_FOR_KERNELS * mask.numel()
        ):
            weight = layers.oriented(dense, weight)
            mask = layers.oriented(dense, mask)
            kept = torch.sparse_coo_tensor(mask.nonzero().T, weight[mask], mask.shape, check_invariants=False)
            layer = SparseLinear.from_sparse(kept, None, "layouts:csr").requires_grad_(False).eval()
            layer.bias = dense._parameters["bias"]
            layer.transposed = layers.is_transposed(dense)
            layers.replace(self.model, {dense: layer})
            self._sparse[slot.key] = layer
            self.trained[slot.key] = layer.values
            del self.masks[slot.key]


def _is_rounded(module: nn.Module) -> bool:
    return isinstance(module, LowPrecisionLinear | CompressedConvolution) and module.precision is not None


def _has_trained_values(module: nn.Module) -> bool:
    return isinstance(module, SparseLinear) or (isinstance(module, CompressedConvolution) and module.precision is None)


def _density(model: nn.Module, masks: Iterable[Tensor]) -> float:
    counts = [(int(mask.count_nonzero()), mask.numel()) for mask in masks]
    counts += [(len(m.values), m.in_features * m.out_features) for m in model.modules() if isinstance(m, SparseLinear)]
    return sum(kept for kept, _ in counts) / sum(size for _, size in counts) if counts else 1


def _shrunk(model: nn.Module) -> set[nn.Module]:
    """In a model that has been shrunk: the layers that were cut, and all others within its blocks."""
    cuts = structure.recorded(model)
    cut = (
        model.get_submodule(path).get_submodule(key.rpartition(".")[0]) for path in cuts for key in cuts[path].tensors
    )
    within = (module for block in find_blocks(model) if cuts and not is_layer(block) for module in block.modules())
    plain = (m for m in (*cut, *within) if layers.is_plain_linear(m) or layer_types.is_convolution(m))
    return {module for module in plain if not weight_problem(layer_masks.Slot(module, "weight"))}


def _companions(model: nn.Module, masked: set[nn.Module]) -> Iterable[nn.Parameter]:
    """The values of compressed layers, the biases of pruned ones, and the norms outside blocks that are all dense."""
    pruned = masked | set(filter(_has_trained_values, model.modules()))
    dense = {module for block in find_blocks(model) if pruned.isdisjoint(block.modules()) for module in block.modules()}
    for module in model.modules():
        own = [p for p in module.parameters(recurse=False) if not is_lazy(p) and p.is_floating_point()]
        if module in pruned or (module not in dense and all(p.dim() <= 1 for p in own)):
            yield from (p for p in own if p.dim() <= 1)
