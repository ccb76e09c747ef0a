"""The check of layouts."""

import copy
import itertools
from collections.abc import Iterator

import attrs
import torch
from torch import Tensor, nn

from sparseframe.compression.compress import compress
from sparseframe.errors import PatternError, TensorError
from sparseframe.host.patterns import NM, Blocks, Pattern, Unstructured
from sparseframe.host.registry import default_registry
from sparseframe.host.specs import LayoutHandler
from sparseframe.layers.low_precision.choice import options
from sparseframe.layers.low_precision.linear import LowPrecisionLinear, low_precision_stand_in
from sparseframe.layers.precision import Precision
from sparseframe.layers.sparse.checked import find_layout
from sparseframe.layers.sparse.layout import Layout, PackedWeight, TorchLayout
from sparseframe.layers.sparse.linear import SparseLinear
from sparseframe.pruning.masks.tensors import create_mask
from sparseframe.testing.cases import Cases, expect, expect_close, reloaded

_PATTERNS: tuple[Pattern, ...] = NM(2, 4), Unstructured(0.9), Blocks(0.5, (4, 4))
_SHAPES = ((32, 64), (9, 300))
_ROWS = (1, 3, 70)
_PRECISIONS = (
    Precision(weights="bfloat16"),
    Precision(weights="int8"),
    Precision(weights="int8", group_size=16),
    Precision(weights="int8", activations="int8"),
)


def check_layout(name: str) -> None:
    """Check that packing is exact, that the kernels compute what a dense layer does, and that bad indices are refused.

    Damaged indices that the layout's `check` lets through are run, so a kernel that they crash ends the process.

    :param name: That of a `LayoutHandler`.
    :raises PluginError: At the first broken promise.
    """
    spec = default_registry().get(LayoutHandler, name)
    with Cases(spec) as case:
        for pattern, shape in itertools.product(_PATTERNS, _SHAPES):
            about = f"{pattern} and the shape {list(shape)}"
            with case(about):
                _check_layer(name, _pruned(shape, pattern))
            for precision in _PRECISIONS:
                with case(f"{about}, with {precision}"):
                    _check_low_precision(name, _pruned(shape, pattern), precision)
        with case("a weight of zeros"):
            dense = nn.Linear(8, 4)
            dense.weight.detach().zero_()
            _check_layer(name, dense)


def _pruned(shape: tuple[int, int], pattern: Pattern) -> nn.Linear:
    """One output and one input have no weight at all."""
    dense = nn.Linear(shape[1], shape[0])
    weight = dense.weight.detach().mul_(create_mask(dense.weight, pattern))
    weight[1] = 0
    weight[:, 2] = 0
    return dense


def _check_layer(name: str, dense: nn.Linear) -> None:
    layout = find_layout(name)
    weight = dense.weight.detach()
    packed = layout.pack(weight.to_sparse())
    layout.check(packed)
    expect(torch.equal(_unpacked(layout, packed), weight), "unpack must give back the weight that pack was given")
    expect(all(layout.cost(packed, rows) >= 0 for rows in _ROWS), "a cost must be at least 0")
    if isinstance(layout, TorchLayout):
        joined = layout.join(packed.indices, packed.values, weight.shape)
        expect(torch.equal(joined.to_dense(), weight), "join must make the tensor that was packed")
        expect(torch.equal(layout.split(joined)[1].flatten(), packed.values), "split must undo join")

    layer = SparseLinear(packed, dense.bias, name)
    for rows in _ROWS:
        x = torch.randn(rows, dense.in_features, requires_grad=True)
        grad = torch.randn(rows, dense.out_features)
        y = layer(x)
        expect_close(y, dense(x), f"its output at {rows} rows must be the dense one")
        of_input, of_values = torch.autograd.grad(y, [x, layer.values], grad)
        expect_close(of_input, grad @ weight, f"its input's gradient at {rows} rows must be the dense one")
        flat_indices = _flat_indices(layout, packed)
        expected = nn.functional.pad(grad.T @ x, (0, 1, 0, 1))[flat_indices]
        expect_close(of_values, expected, f"its values' gradient at {rows} rows must be the dense one")
    expect_close(reloaded(layer, lambda: copy.deepcopy(dense))(x), y, "a saved layer must load as it was")
    for about, damaged in _damaged(packed):
        _check_damaged(name, layout, damaged, about)


def _check_damaged(name: str, layout: Layout, packed: PackedWeight, about: str) -> None:
    try:
        layout.check(packed)
    except TensorError:
        return
    promise = f"check must raise TensorError {about}, or else the layer must run as unpack says"
    try:
        x = torch.randn(3, packed.shape[1])
        weight = _unpacked(layout, packed)
        y = SparseLinear(packed, None, name)(x)
    except Exception as error:
        raise TensorError(promise) from error
    expect_close(y, x @ weight.T, promise)


def _check_low_precision(name: str, dense: nn.Linear, precision: Precision) -> None:
    if not find_layout(name).narrow(precision):
        raise PatternError(f"it has no kernel for {precision}")
    model = nn.Sequential(copy.deepcopy(dense))
    compress(model, layout=name, **attrs.asdict(precision))
    layer: LowPrecisionLinear = model[0]  # type: ignore[assignment]
    for option, rows in itertools.product(options(weight := layer.rounded()), _ROWS):
        x = torch.randn(rows, dense.in_features)
        y = low_precision_stand_in(dense, weight, option, torch.float32)(x)
        expect_close(y, dense(x), f'the output of "{option.kernel.name}" at {rows} rows must be the dense one', 0.03)


def _damaged(packed: PackedWeight) -> Iterator[tuple[str, PackedWeight]]:
    for key, index in packed.indices.items():
        if not index.numel():
            continue
        changes = {"is cut short": index[..., :-1].clone()}
        for value in -1, torch.iinfo(index.dtype).max:
            changes[f"ends in {value}"] = changed = index.clone(memory_format=torch.contiguous_format)
            changed.view(-1)[-1] = torch.tensor(value).to(index.dtype)
        for about, changed in changes.items():
            yield f"if {key} {about}", attrs.evolve(packed, indices={**packed.indices, key: changed})


def _flat_indices(layout: Layout, packed: PackedWeight) -> tuple[Tensor, Tensor]:
    """With all padding in one row or column beyond the shape."""
    rows, columns = layout.unpack(packed)
    is_sound = all(
        t.shape == packed.values.shape and t.dtype == torch.int64 and (t >= 0).all() for t in (rows, columns)
    )
    expect(is_sound, "unpack must give an int64 row and column, of at least 0, for each value")
    return rows.clamp(max=packed.shape[0]), columns.clamp(max=packed.shape[1])


def _unpacked(layout: Layout, packed: PackedWeight) -> Tensor:
    padded = packed.values.new_zeros([size + 1 for size in packed.shape])
    return padded.index_put_(_flat_indices(layout, packed), packed.values, accumulate=True)[:-1, :-1]
