"""The layer that `compress` swaps in."""

from collections.abc import Mapping
from typing import Any, ClassVar

import attrs
import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from sparseframe.errors import ConfigError, PatternError, TensorError, located
from sparseframe.host.records import build
from sparseframe.host.registry import default_registry
from sparseframe.host.specs import LayoutHandler
from sparseframe.layers import encoding
from sparseframe.layers.linear import CompressedLinear, ordinary, require_linear
from sparseframe.layers.sparse import choice, operators
from sparseframe.layers.sparse.checked import check_packed, checked, find_layout, scatter
from sparseframe.layers.sparse.functional import matrix_values
from sparseframe.layers.sparse.layout import PackedWeight
from sparseframe.layers.sparse.structure import handler
from sparseframe.model import layers
from sparseframe.model.compressed import CompressedLayer, filtered
from sparseframe.model.input_filters import filters, on_nested
from sparseframe.model.packed import StoredWeight, fingerprint
from sparseframe.torch_private import is_transformed, is_watched


@attrs.frozen(kw_only=True)
class _Settings(encoding.Settings):
    layout: str


class SparseLinear(CompressedLinear):
    """A linear layer that stores only its non-zero weights. Build one with `from_dense` or `from_sparse`.

    `values` is an ordinary dense Parameter, in the layout's own order and with its padding; the indices are buffers.
    So it trains with any optimizer, and keeps its pattern. On the CPU, both passes run on the layout's kernels, in
    float32; bfloat16 values are upcast in registers.
    float64 and other devices go through plain torch: they are correct, not fast.

    >>> dense = nn.Linear(64, 32)
    >>> _ = dense.weight.data.mul_(torch.rand(32, 64) < 0.1)
    >>> layer, x = SparseLinear.from_dense(dense, layout="csr"), torch.randn(5, 64)
    >>> torch.allclose(layer(x), dense(x), atol=1e-6)
    True
    """

    format = "core:sparse"
    is_pruned = True
    _referenced: ClassVar = {"layout": LayoutHandler}

    def __init__(self, packed: PackedWeight, bias: Tensor | None, layout: str, *, transposed: bool = False) -> None:
        """Make a layer from a weight that is packed already.

        :param packed: The weight, as the layout's `pack` returned it.
        :param bias: One value for each output, or None.
        :param layout: The layout's name.
        :param transposed: Whether the dense layer was GPT-2's Conv1D, whose weight is (inputs, outputs).
        :raises TensorError: If the layout does not accept the indices.
        """
        super().__init__(packed.shape, None, transposed)
        self._layout = default_registry().full_name(LayoutHandler, layout)
        self._names = " ".join(packed.indices)
        check_packed(find_layout(self._layout), packed)
        with torch.inference_mode(False):
            self.values = nn.Parameter(ordinary(packed.values))
            self.bias = bias if bias is None or isinstance(bias, nn.Parameter) else nn.Parameter(ordinary(bias))
            for name, index in packed.indices.items():
                self.register_buffer(name, ordinary(index))
        self._set_seal()

    @classmethod
    def from_dense(cls, linear: nn.Module, layout: str | None = None) -> "SparseLinear":
        """Copy the non-zeros of a dense layer.

        :param linear: An `nn.Linear` or GPT-2's Conv1D.
        :param layout: A layout's name. The default is the fastest for this weight.
        :returns: A new layer, which shares no tensor with the dense one.
        :raises ConfigError: If the layer is of another kind, or has a `forward` of its own.
        :raises PatternError: If the layout cannot hold the weight.
        """
        if not layers.is_linear(linear):
            raise ConfigError(f"from_dense takes an nn.Linear or GPT-2's Conv1D, not {type(linear).__name__}")
        if not layers.is_plain_linear(linear):
            raise ConfigError(f"{type(linear).__name__} has a forward of its own, which a SparseLinear would lose")
        layers.require_values(linear)
        packing = choice.best(choice.packings(layers.matrix(linear).detach().to_sparse(), layout))
        layer = stand_in(linear, packing.packed, packing.layout)
        if layer.bias is not None:
            layer.bias = nn.Parameter(layer.bias.detach().clone(), layer.bias.requires_grad)
        return layer

    @classmethod
    def from_sparse(cls, weight: Tensor, bias: Tensor | None = None, layout: str | None = None) -> "SparseLinear":
        """Copy the entries of one of torch's sparse matrices, stored zeros included.

        :param weight: A sparse matrix of (outputs, inputs).
        :param bias: One value for each output, or None.
        :param layout: A layout's name. The default is that of the weight.
        :returns: A new layer.
        :raises TensorError: If the weight is no sound sparse matrix, or the bias does not match it.
        """
        if not isinstance(weight, Tensor):
            raise TensorError(f"the weight must be a torch tensor, not {type(weight).__name__}")
        structure, values = matrix_values(weight.detach())
        if bias is not None and (
            not isinstance(bias, Tensor) or (bias.shape, bias.dtype) != (weight.shape[:1], weight.dtype)
        ):
            raise TensorError(f"the bias must be a {weight.dtype} tensor with the weight's {weight.shape[0]} outputs")
        if layout is None or type(find_layout(layout)) is type(structure.layout):
            layout = structure.name
            indices = {name: index.clone() for name, index in structure.indices.items()}
            packed = PackedWeight(shape=weight.shape, values=values.clone(), indices=indices)
        else:
            flat_indices, order = structure.layout.places(structure.indices, weight.shape).sort()
            packed = find_layout(layout).pack(_coo(flat_indices, values[order], weight.shape))
        return cls(packed, None if bias is None else bias.detach().clone(), layout)

    def to_sparse(self, layout: torch.layout | None = None) -> Tensor:
        """Copy the weight into one of torch's sparse layouts, stored zeros included.

        :param layout: Such as `torch.sparse_csr`. The default is the layer's own if torch has it, and else CSR. Blocks
            are the largest that the entries fill.
        :returns: A detached matrix of (outputs, inputs).
        :raises ConfigError: If that is no sparse layout of torch's.
        """
        spec = default_registry().get(LayoutHandler, self._layout)
        shape = (self.out_features, self.in_features)
        if layout is not None and (not isinstance(layout, torch.layout) or layout == torch.strided):
            raise ConfigError(f"expected a sparse layout of torch's, such as torch.sparse_csr, not {layout!r:.80}")
        name, target = handler(layout or getattr(torch, spec.torch_layout or "sparse_csr"))
        if name == self._layout and spec.torch_layout != "sparse_coo":  # as it is, with its own blocks
            packed = checked(self.values, *self._structure()).packed(self.values.detach())
        else:
            packed = target.pack(_coo(*self._entries(), shape))
        return target.join({key: index.clone() for key, index in packed.indices.items()}, packed.values.clone(), shape)

    @classmethod
    def build(cls, module: nn.Module, **options: Any) -> CompressedLayer:
        if not layers.is_plain_linear(module):
            raise PatternError(f"there is no sparse {type(module).__name__}")
        return cls.from_dense(module)

    def encode(self) -> StoredWeight:
        shape = self.out_features, self.in_features
        return encoding.encode(*self._entries(), shape, transposed=self.transposed, layout=self._layout)

    @classmethod
    def decode(cls, stored: StoredWeight) -> Tensor:
        return encoding.decode_dense(stored, build(_Settings, stored.settings))

    @classmethod
    def restore(cls, module: nn.Module, stored: StoredWeight) -> CompressedLayer:
        settings = build(_Settings, stored.settings)
        require_linear(module, settings.transposed)
        return stand_in(module, find_layout(settings.layout).pack(encoding.decode(stored, settings)), settings.layout)

    @property
    def layout(self) -> str:
        """The layout's name, such as "csr"."""
        return self._layout.rpartition(":")[2]

    def forward(self, input: Tensor) -> Tensor:
        """Compute `input @ weight.T + bias`.

        :param input: A dense tensor of any rank and strides, with the inputs last.
        :returns: A tensor with the outputs last.
        :raises TensorError: If the input has another width, dtype or device than the layer.
        """
        # Going through torch's dispatcher costs as much as a small matmul, so it is done only when someone watches.
        if is_compiling() or type(input) is not Tensor or input.is_nested or is_watched():
            return self._forward_in_graph(input)
        try:
            values: Any = self._parameters["values"]
            bias = self._parameters["bias"]
        except KeyError:  # a parametrization has taken it over
            return self._forward_in_graph(input)
        if torch.is_grad_enabled() and (
            input.requires_grad or values.requires_grad or (bias is not None and bias.requires_grad)
        ):
            return self._forward_in_graph(input)
        known = self._prepared
        if known is None or known.fingerprint != fingerprint(self._buffers.values()) or self._is_written_unseen():
            if values.is_meta:
                return self._forward_in_graph(input)
            known = self._prepared = checked(values, *self._structure())
        return known.linear(input, values, bias)  # type: ignore[no-any-return]

    def _forward_in_graph(self, x: Tensor) -> Tensor:
        if isinstance(x, Tensor) and x.is_nested:  # as nn.TransformerEncoder makes of padded input
            return on_nested(self.forward, x)
        if is_transformed():
            return nn.functional.linear(x, self._matrix(), self.bias)
        return operators.linear(x, self.bias, self.values, *self._structure())

    def _structure(self) -> tuple[list[Tensor], str, str, int, int]:
        self._check_seal()
        indices = [getattr(self, name) for name in self._names.split()]
        return indices, self._names, self._layout, self.out_features, self.in_features

    def _flat_indices(self) -> Tensor:
        return operators.flat_indices(self.values, *self._structure())

    def _entries(self) -> tuple[Tensor, Tensor]:
        """The stored weights without their layout: ascending flat indices, and their values."""
        size = self.out_features * self.in_features
        padded = torch.sparse_coo_tensor(
            self._flat_indices()[None], self.values.detach(), (size + 1,), check_invariants=False
        )
        merged = padded.coalesce()
        real = merged.indices()[0] < size
        return merged.indices()[0][real], merged.values()[real]

    def _matrix(self) -> Tensor:
        return scatter(self.values, self._flat_indices(), self.out_features, self.in_features)

    def _values_of(self, matrix: Tensor) -> Tensor | None:
        flat_indices = self._flat_indices()
        values = nn.functional.pad(matrix.flatten(), (0, 1))[flat_indices]
        return values if int(values.count_nonzero()) == int(matrix.count_nonzero()) else None

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """Check the incoming weight whole, then make room for it: it may store another count of values."""
        self._refuse_averaged(state_dict, prefix)
        keys = {name: prefix + name for name in ("values", *self._names.split())}
        if any(key in state_dict for key in keys.values()):
            incoming = {name: state_dict.get(key, getattr(self, name)).detach() for name, key in keys.items()}
            packed = PackedWeight(
                shape=(self.out_features, self.in_features), values=incoming.pop("values"), indices=incoming
            )
            with located(keys["values"]):
                check_packed(find_layout(self._layout), packed)
                if self.bias is not None and state_dict.get(f"{prefix}bias", self.bias).shape != self.bias.shape:
                    raise TensorError(f"its bias does not have the layer's {self.out_features} outputs")
            with torch.inference_mode(False):
                for name, index in incoming.items():
                    setattr(self, name, index.to(self.values.device, copy=True))
                if packed.values.shape != self.values.shape:
                    _resize(self.values, packed.values.shape)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def stand_in(linear: Any, packed: PackedWeight, layout: str) -> SparseLinear:
    """The layer that replaces `linear`: it has `packed` as its weight, and takes over the bias and the filters."""
    layer = SparseLinear(packed, linear.bias, layout, transposed=layers.is_transposed(linear))
    layer.values.requires_grad_(linear.weight.requires_grad)
    return filtered(layer.train(linear.training), filters(linear))


def _coo(flat_indices: Tensor, values: Tensor, shape: tuple[int, ...]) -> Tensor:
    """The matrix with these values at rising flat indices."""
    indices = flat_indices.expand(2, -1).clone(memory_format=torch.contiguous_format)
    indices[0] //= shape[1]
    indices[1] %= shape[1]
    return torch.sparse_coo_tensor(indices, values, shape, is_coalesced=True, check_invariants=False)


def _resize(values: nn.Parameter, shape: torch.Size) -> None:
    """In place, so that optimizers keep the parameter."""
    room = values.detach().new_empty(shape)
    # An earlier loss keeps alive a gradient accumulator of the old shape, which only a change of dtype discards.
    values.grad = None
    values.data = room.new_empty(0, dtype=torch.complex64)
    values.data = room
