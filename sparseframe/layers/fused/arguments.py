"""A block's arguments, and the roles that its tensors may have in attention."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import attrs
import torch
from torch import Tensor, nn

_CONSTANTS = {type(None), bool, int, float, str}
_TENSORS = {Tensor, nn.Parameter}
_SEQUENCES = {tuple, list, torch.Size}

# Axes are b for the batch, h for heads, m for those two merged, q for queries, k for keys, and r for turned features.
_BIAS_AXES = ("bk", "qk", "bqk", "mqk", "hqk", "bhqk")
_ANGLE_AXES = ("qr", "bqr", "bhqr")


class Arguments:
    """Those of one call, as a flat list of `leaves`. The first is the input."""

    def __init__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.leaves: list[Any] = []
        self._names = tuple(kwargs)
        self._nesting: list[Any] = []
        for value in (*args, *kwargs.values()):
            if type(value) in _SEQUENCES:
                self.leaves += value
                self._nesting.append((type(value), len(value)))
            else:
                self.leaves.append(value)
                self._nesting.append(None)

    @property
    def structure(self) -> tuple[Any, ...]:
        """All but the leaves."""
        return self._names, *self._nesting

    def signature(self) -> tuple[Any, ...] | None:
        """What calls have in common that a block treats alike, apart from the input. None if no kernel can serve."""
        described = []
        for leaf in self.leaves[1:]:
            if type(leaf) in _CONSTANTS:
                described.append(leaf)
            elif is_plain(leaf):
                described.append((leaf.dtype, *[size == 1 for size in leaf.shape]))
            else:
                return None
        return *self.structure, *described

    def call(self, function: Any, replaced: Mapping[int, Any]) -> Any:
        """Call it with some leaves `replaced`, by their numbers."""
        leaves = (replaced.get(number, leaf) for number, leaf in enumerate(self.leaves))
        values = [next(leaves) if own is None else own[0](itertools.islice(leaves, own[1])) for own in self._nesting]
        count = len(values) - len(self._names)
        return function(*values[:count], **dict(zip(self._names, values[count:], strict=True)))


def is_plain(value: Any) -> bool:
    """Whether it is an ordinary tensor on the CPU, which no gradient is to flow through."""
    is_ordinary = type(value) in _TENSORS and value.is_cpu and value.layout is torch.strided and not value.is_nested
    return is_ordinary and not (value.requires_grad and torch.is_grad_enabled())


@attrs.frozen(cache_hash=True)
class Role:
    """A tensor is added to the scores, "keeps" or "hides" the keys at its non-zeros, holds angles, or does nothing.

    `sizes` has a number for an axis whose size is fixed, such as one that is broadcast, and else its letter. For
    merged axes it has the count of heads.
    """

    kind: Literal["added", "keeps", "hides", "cosines", "sines", "ignored"]
    axes: str
    sizes: tuple[int | str, ...]
    dtype: torch.dtype

    @property
    def is_bias(self) -> bool:
        return self.kind in ("added", "keeps", "hides")

    def may_pad(self, sequences: int) -> bool:
        """A mask that all sequences share gives tokens their parts, such as context and queries, and is no padding."""
        return self.axes == "mqk" or (self.axes[0] == "b" and (self.sizes[0] == "b" or sequences == 1))

    def shape(self, sequences: int, length: int) -> tuple[int, ...]:
        """The one that goes with such an input."""
        shape = [sequences if size == "b" else length if isinstance(size, str) else size for size in self.sizes]
        return (shape[0] * sequences, *shape[1:]) if self.axes == "mqk" else tuple(shape)

    def neutral(self, sequences: int, length: int) -> Tensor:
        """A tensor that changes no score."""
        value = self.kind in ("keeps", "cosines")
        return torch.full(self.shape(sequences, length), value, dtype=self.dtype, device="cpu")

    def random(self, sequences: int, length: int, generator: torch.Generator) -> Tensor:
        """A tensor that changes most scores, and hides no first key."""
        values = torch.randn(self.shape(sequences, length), generator=generator, dtype=torch.float32, device="cpu")
        if self.kind == "ignored" and self.dtype in (torch.int32, torch.int64):  # far positions may scale the scores
            values = values.abs() * 2**20
        elif self.kind in ("keeps", "hides") or not self.dtype.is_floating_point:
            values = values > 0
            if self.is_bias:
                values[..., 0] = self.kind == "keeps"
        return values.to(self.dtype)

    def standard(self, tensor: Tensor, sequences: int) -> Tensor:
        """A copy: a bias as 4-D floats or "keeps" bools, or else angles as (sequences, positions, features)."""
        tensor = tensor.detach()
        if self.axes == "mqk":
            tensor = tensor.unflatten(0, (sequences, -1))
        else:
            tensor = tensor[
                tuple(slice(None) if axis in self.axes else None for axis in ("b", "h", "q", "kr"[not self.is_bias]))
            ]
        if self.kind in ("keeps", "hides"):
            return tensor != 0 if self.kind == "keeps" else tensor == 0
        return (tensor if self.is_bias else tensor[:, 0]).clone(memory_format=torch.contiguous_format)


def possible_roles(arguments: Arguments, sequences: int, length: int) -> Iterator[dict[int, Role]]:
    """Each way to give all tensors but the input a role that their shapes allow, by the numbers of the leaves."""
    tensors = {number: leaf for number, leaf in enumerate(arguments.leaves) if number and isinstance(leaf, Tensor)}
    for roles in itertools.product(*(list(_roles(tensor, sequences, length)) for tensor in tensors.values())):
        angles = [role for role in roles if role.kind in ("cosines", "sines")]
        if not angles or (
            sorted(role.kind for role in angles) == ["cosines", "sines"] and angles[0].sizes[-1] == angles[1].sizes[-1]
        ):
            yield dict(zip(tensors, roles, strict=True))


def _roles(tensor: Tensor, sequences: int, length: int) -> Iterator[Role]:
    is_float = tensor.dtype == torch.float32
    kinds: dict[Any, Sequence[str]] = {
        "added": _BIAS_AXES * is_float,
        "cosines": _ANGLE_AXES * is_float,
        "sines": _ANGLE_AXES * is_float,
        "keeps": _BIAS_AXES,
        "hides": _BIAS_AXES,
    }
    for kind, choices in kinds.items():
        for axes in choices:
            sizes = _sizes(axes, tensor.shape, sequences, length)
            if sizes is not None:
                yield Role(kind, axes, sizes, tensor.dtype)
    own = [_sizes(axes, tensor.shape, sequences, length) for axes in ("k", "b", *_BIAS_AXES[:3], "bhqk")]
    yield Role("ignored", "", next(filter(None, own), tuple(tensor.shape)), tensor.dtype)


def _sizes(axes: str, shape: torch.Size, sequences: int, length: int) -> tuple[int | str, ...] | None:
    """None if the shape does not allow these axes."""
    if len(axes) != len(shape) or (axes == "bhqr" and shape[1] != 1):
        return None
    sizes: list[int | str] = []
    for axis, size in zip(axes, shape, strict=True):
        if axis == "m" and size % sequences == 0:
            sizes.append(size // sequences)
        elif axis in "hr" or (size == 1 and axis in ("b" if "r" in axes else "bq")):
            sizes.append(size)
        elif axis != "m" and size == (sequences if axis == "b" else length):
            sizes.append(axis)
        else:
            return None
    return tuple(sizes)
