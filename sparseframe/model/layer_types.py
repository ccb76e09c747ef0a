"""Which layers can be pruned, which of their parameters, and along which axis."""

import weakref
from collections.abc import Iterable
from typing import Any

import attrs
from torch import Tensor, nn

from sparseframe.errors import ConfigError
from sparseframe.model import layers
from sparseframe.model.axes import Axes

CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d
TRANSPOSED_CONVOLUTIONS = nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d
EXPERT_STACKS = "gate_up_proj", "up_proj", "down_proj"


@attrs.frozen
class Orientation:
    """A weight's axes, before its rank is known."""

    inputs: int = 1
    outputs: int | None = None
    groups: int = 1

    def axes(self, weight: Tensor) -> Axes:
        return attrs.evolve(Axes.of(weight.shape, self.inputs, self.outputs), groups=self.groups)


_registered: weakref.WeakKeyDictionary[type, dict[str, Orientation]] = weakref.WeakKeyDictionary()


def register_layer_type(
    layer_type: type[nn.Module],
    weights: str | Iterable[str] = "weight",
    *,
    input_axis: int = 1,
    output_axis: int | None = None,
) -> None:
    """Let `prune` and `adopt_masks` work on a module class of your own. It holds for the whole process.

    >>> import torch, sparseframe as sf
    >>> class Projection(nn.Module):
    ...     def __init__(self):
    ...         super().__init__()
    ...         self.kernel = nn.Parameter(torch.randn(8, 3))  # (inputs, outputs)
    >>> register_layer_type(Projection, "kernel", input_axis=0)
    >>> sf.prune(Projection(), "2:4").sparsity
    0.5

    :param layer_type: The class. Its subclasses are covered too.
    :param weights: The names of its parameters to prune. Call this again for weights with other axes.
    :param input_axis: The axis that groups run along.
    :param output_axis: The second axis of blocks. The default is the first axis that is not `input_axis`.
    :raises ConfigError: If the class is no module, a name has a dot in it, or the two axes are the same.
    """
    if not isinstance(layer_type, type) or not issubclass(layer_type, nn.Module) or layer_type is nn.Module:
        raise ConfigError(f"expected a subclass of torch.nn.Module, not {layer_type!r:.80}")
    names = list(weights) if isinstance(weights, Iterable) and not isinstance(weights, str | dict) else [weights]
    if not names or not all(isinstance(name, str) and name and "." not in name for name in names):
        raise ConfigError(f"weights: expected names of the layer's own parameters, found {weights!r:.80}")
    if type(input_axis) is not int or type(output_axis) not in (int, type(None)) or input_axis == output_axis:
        raise ConfigError(f"expected two different axes, found {input_axis!r:.40} and {output_axis!r:.40}")
    _registered.setdefault(layer_type, {}).update(dict.fromkeys(map(str, names), Orientation(input_axis, output_axis)))


def weights_of(module: nn.Module) -> dict[str, Orientation]:
    """The names of the module's own weights that can be pruned. A registration overrides what is built in."""
    found = built_in_weights(module)
    for base in reversed(type(module).__mro__):
        found |= _registered.get(base, {})
    return found


def is_convolution(module: object) -> bool:
    """Whether it is a dense one of any kind."""
    return isinstance(module, CONVOLUTIONS + TRANSPOSED_CONVOLUTIONS)


def as_matrix(layer: Any) -> Tensor:
    """The weight of a linear layer or a convolution, as (outputs, inputs at each position in turn)."""
    return built_in_weights(layer)["weight"].axes(layer.weight).ordered(layer.weight).flatten(1)


def as_weight(layer: Any, matrix: Tensor) -> Tensor:
    """The other way."""
    return built_in_weights(layer)["weight"].axes(layer.weight).from_matrix(matrix, layer.weight.shape)


def expert_stacks(module: nn.Module) -> list[str]:
    """The names of its two 3-D weights, if it holds experts by the interface that transformers has for them."""
    if "is_transposed" not in vars(module) or not hasattr(type(module), "_apply_gate"):
        return []
    names = [name for name in EXPERT_STACKS if getattr(module._parameters.get(name), "ndim", 0) == 3]
    return names if len(names) == 2 and "down_proj" in names else []


def built_in_weights(module: nn.Module) -> dict[str, Orientation]:
    if layers.is_linear(module):
        return {"weight": Orientation(0 if layers.is_transposed(module) else 1)}
    if isinstance(module, CONVOLUTIONS):
        return {"weight": Orientation(groups=module.groups)}
    if isinstance(module, TRANSPOSED_CONVOLUTIONS):
        return {"weight": Orientation(0, 1)} if module.groups == 1 else {}
    if stacks := expert_stacks(module):
        return dict.fromkeys(stacks, Orientation(1, 2) if module.is_transposed else Orientation(2, 1))
    names = []
    if "_sources" in vars(module):  # it is parted, and its layers have the weights
        return {}
    if isinstance(module, nn.MultiheadAttention):  # its out_proj is a Linear of its own
        is_joint = module.kdim == module.vdim == module.embed_dim
        names = ["in_proj_weight"] if is_joint else [f"{part}_proj_weight" for part in "qkv"]
    elif isinstance(module, nn.RNNBase):
        names = [
            f"weight_{part}_l{layer}{direction}"
            for layer in range(module.num_layers)
            for direction in ("", "_reverse")[: 1 + module.bidirectional]
            for part in ("ih", "hh", "hr")[: 2 + bool(module.proj_size)]
        ]
    elif isinstance(module, nn.RNNCellBase):
        names = ["weight_ih", "weight_hh"]
    return dict.fromkeys(names, Orientation())
