"""The base of the compressed layers, and swapping them in and out."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, TypeVar

import attrs
import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from sparseframe.errors import PluginError, TensorError, blamed
from sparseframe.host.registry import default_registry
from sparseframe.host.specs import LayerFormat, Spec
from sparseframe.model import experts, input_filters, layers, parted, sharding
from sparseframe.model.input_filters import InputFilter
from sparseframe.model.layer_masks import Slot
from sparseframe.model.layers import dtype_name
from sparseframe.model.packed import PackedModule, StoredWeight
from sparseframe.model.weight_view import READ_ONLY, PlainWeightView, WeightView, is_in_encoder, keep_skipping_padding

_Module = TypeVar("_Module", bound=nn.Module)


class CompressedLayer(PackedModule):
    """The base of the layers that `compress` swaps in. A `LayerFormat` names a subclass.

    A subclass holds its weight in parameters and buffers of its own, not in submodules, and implements `forward`,
    `build`, `encode`, `decode` and `restore`. It is then saved, loaded, exported, inspected and reported.

    :cvar format: The name of its `LayerFormat`.
    :ivar is_pruned: Whether its dense weight has a pattern, which `sparseframe check` is then to test.
    :ivar dense_loses: What it does that its dense weight cannot, such as "int8 inputs", or None.
    """

    format: ClassVar[str]
    is_pruned: bool = False
    dense_loses: str | None = None
    bias: nn.Parameter | None
    _float: Tensor
    _shape: tuple[int, ...]
    _referenced: ClassVar[Mapping[str, type[Spec]]] = {}  # the settings that name other specs

    def __init__(self, module: nn.Module) -> None:
        """Take over the module's `bias`, its training mode and the filters on its input.

        :param module: The dense layer that this one replaces. Its weight is not kept.
        """
        super().__init__()
        weight = module.get_parameter("weight")
        shell = layers.shallow_copy(module)
        shell._parameters.update(weight=nn.Parameter(torch.empty_like(weight, device="meta")), bias=None)
        Slot(shell, "weight").set_mask(None)
        input_filters.remove(shell)
        vars(self).update(_dense=shell, _shape=tuple(weight.shape))  # not as a submodule
        self.register_parameter("bias", getattr(module, "bias", None))
        like = weight.detach().new_empty(0, device="cpu" if weight.is_meta else weight.device)
        self.register_buffer("_float", like, persistent=False)
        filtered(self.train(module.training), input_filters.filters(module))

    @classmethod
    def build(cls, module: nn.Module, **options: Any) -> "CompressedLayer":
        """Make the layer that stands in for a dense one.

        :param module: A layer with a parameter called `weight`. It must not be changed.
        :param options: Those of the `LayerFormat`.
        :returns: An instance of this class.
        :raises PatternError: If the format does not suit this layer, which `compress` then skips with that reason.
        """
        raise NotImplementedError

    def encode(self) -> StoredWeight:
        """Return what a checkpoint keeps of the weight. The host saves the bias."""
        raise NotImplementedError

    @classmethod
    def decode(cls, stored: StoredWeight) -> Tensor:
        """Make the dense weight, without a model.

        :param stored: What `encode` gave, or what a damaged file holds.
        :returns: A float tensor of `stored.shape`.
        :raises TensorError: If the tensors or the settings are not sound.
        """
        raise NotImplementedError

    @classmethod
    def restore(cls, module: nn.Module, stored: StoredWeight) -> "CompressedLayer":
        """Make the layer that was saved.

        :param module: The dense layer of a fresh model. Its weight may be on the meta device.
        :param stored: As for `decode`, with the tensors on the CPU.
        :returns: An instance of this class.
        :raises TensorError: If `stored` is not sound, or does not go with the module.
        """
        raise NotImplementedError

    def describe(self) -> str:
        """Return a few words for reports, such as "2:4, int8"."""
        return f"{self.format.rpartition(':')[2]}, {dtype_name(self._like().dtype)}"

    def to_dense(self) -> nn.Module:
        """Return a dense copy, of the kind that this layer was made from, such as `nn.Linear`."""
        dense = self._shell()
        is_trained = any(parameter.requires_grad for parameter in self.parameters() if parameter is not self.bias)
        dense.weight = nn.Parameter(self._own_dense_weight(), is_trained)
        bias = None if self.bias is None else nn.Parameter(self.bias.detach().clone(), self.bias.requires_grad)
        dense.register_parameter("bias", bias)
        return filtered(dense.train(self.training), self._filters())

    def for_onnx(self) -> nn.Module:
        """Return a module that does the same in operators that ONNX has. By default that is the dense copy."""
        return self.to_dense()

    @property
    def weight(self) -> Tensor:
        """The weight as the dense layer had it, read-only. It is built when its values are used, and is not kept."""
        if is_compiling():
            return self._dense_weight()
        like = self._like()
        if is_in_encoder() and not (like.requires_grad and torch.is_grad_enabled()):
            return PlainWeightView(self._shape, like.detach(), self._dense_weight)
        return WeightView(self._shape, like, self._dense_weight, getattr(self, "_rescale", None))

    def _like(self) -> Tensor:
        """A tensor with the dense weight's dtype, device and `requires_grad`. If not empty, it scales with that."""
        return self._float

    def _shell(self) -> nn.Module:
        """A new dense layer with its weight on the meta device."""
        return copy.deepcopy(vars(self)["_dense"])  # type: ignore[no-any-return]

    def _filters(self) -> list[InputFilter]:
        """Those that a dense layer needs to give the same result."""
        return input_filters.filters(self)

    def _stored(self) -> tuple[str, StoredWeight]:
        return self.format, attrs.evolve(self.encode(), shape=self._shape)

    def _description(self) -> str:
        return self.describe()

    def _view(self) -> Tensor:
        return self.weight

    def _dense_weight(self) -> Tensor:
        with blamed(author := f'the layer format "{self.format}"'):
            weight = self.decode(self._stored()[1])
            if weight.shape != self._shape:
                raise PluginError(f"{author} must decode a weight of {list(self._shape)}, not {list(weight.shape)}")
        return weight.to(self._like().dtype)

    def _state_for(self, weight: Tensor) -> dict[str, Tensor] | None:
        """The tensors to replace so that the layer stands for this dense weight, or None if it cannot."""
        return {} if torch.equal(weight, self._dense_weight()) else None

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        """It also takes a dense weight that fits, as `save_pretrained` writes and a Trainer resumes from."""
        weight = state_dict.get(f"{prefix}weight")
        if weight is not None:
            weight = weight.detach().to(self._like().device, self._like().dtype)
            changed = self._state_for(weight) if weight.shape == self._shape else None
            if changed is None:
                errors = args[-1]
                errors.append(f"{prefix}weight does not fit the compressed layer; load it before compress")
                return
            own = {name: tensor for name, tensor in self.state_dict().items() if name != "bias"} | changed
            state_dict = {**state_dict, **{prefix + name: tensor for name, tensor in own.items()}}
            del state_dict[f"{prefix}weight"]
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _dense_key(self, prefix: str) -> str:
        return f"{prefix}weight"

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            raise TensorError(READ_ONLY)
        super().__setattr__(name, value)


def accepted(layer: object, spec: LayerFormat) -> CompressedLayer:
    """What a format's `build` or `restore` has returned, checked and sealed."""
    if not isinstance(layer, CompressedLayer) or getattr(layer, "format", "").rpartition(":")[2] != spec.name:
        raise PluginError(f'the layer format "{spec.name}" must make a CompressedLayer with format = "{spec.name}"')
    if any(True for _ in layer.children()):
        raise PluginError(f'the layer format "{spec.name}" must hold its tensors itself, not in submodules')
    offers = default_registry().offers(LayerFormat)
    vars(layer)["format"] = next(name for name, each in offers.items() if each is spec)  # two plugins may share a name
    layer._set_seal()
    return layer


def as_dense_layer(module: nn.Module) -> nn.Module:
    """The module, or for a compressed one, a dense layer of its kind and shape without values."""
    return module._shell() if isinstance(module, CompressedLayer) else module


def all_filters(layer: nn.Module) -> list[InputFilter]:
    """The layer's filters, with one that `compress` has built into it."""
    return layer._filters() if isinstance(layer, CompressedLayer) else input_filters.filters(layer)


def filtered(layer: _Module, filters: Iterable[InputFilter]) -> _Module:
    """`layer`, with copies of the filters attached."""
    for each in filters:
        copy.deepcopy(each).attach(layer)
    return layer


def densified(model: nn.Module) -> nn.Module:
    """A shallow copy of `model` with dense layers in place of the compressed ones. It shares all other tensors."""
    copied = layers.shallow_copy(model)
    copied = layers.replace(copied, {m: m.to_dense() for m in copied.modules() if isinstance(m, CompressedLayer)})
    for module in list(filter(experts.is_split, copied.modules())):
        experts.join(module)
    parted.join_all(copied)
    return copied


def install(model: nn.Module, replacements: Mapping[nn.Module, nn.Module]) -> nn.Module:
    """`layers.replace`, for compressed layers that are there to stay."""
    model = layers.replace(model, replacements)
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder) and any(isinstance(m, CompressedLayer) for m in module.modules()):
            keep_skipping_padding(module)
        if isinstance(module, nn.TransformerEncoderLayer) and isinstance(module.self_attn, parted.Parted):
            module.activation_relu_or_gelu = 0  # as in `layers.replace`
    return model


def model_sparsity(model: nn.Module) -> float:
    """The sparsity of all parameters. A compressed or quantized weight counts at its dense size."""
    packed = [module for module in model.modules() if isinstance(module, PackedModule) and not module._view().is_meta]
    within = {id(p) for module in packed for p in module.parameters() if p is not getattr(module, "bias", None)}
    plain = [p for p in model.parameters() if id(p) not in within and not nn.parameter.is_lazy(p)]
    plain = [p for p in plain if not p.is_meta and p.layout == torch.strided]
    total = sum(p.numel() for p in plain) + sum(module._view().numel() for module in packed)
    non_zeros = sum(map(sharding.count_nonzero, plain)) + sum(module._non_zeros() for module in packed)
    return (total - non_zeros) / total if total else 0.0
