"""How a low-precision layer is stored: as its rounded weight, whatever kernel it runs on."""

from typing import cast

import attrs
import torch
from torch import Tensor

from sparseframe.errors import CheckpointError
from sparseframe.host.records import build
from sparseframe.layers import encoding
from sparseframe.layers.low_precision.choice import RoundedWeight
from sparseframe.layers.low_precision.prepared import check_scales
from sparseframe.layers.precision import Precision
from sparseframe.model.layers import dtype_name
from sparseframe.model.packed import Dtype, StoredWeight


@attrs.frozen(kw_only=True)
class Settings(encoding.Settings):
    """The layer takes `dtype`. `layout` and `rows` are what the user gave `compress`."""

    dtype: Dtype
    precision: Precision
    pruned: bool
    layout: str | None
    rows: tuple[int, ...] | None


def encode(weight: RoundedWeight, transposed: bool, dtype: torch.dtype) -> StoredWeight:
    """The non-zeros and their positions, or the whole matrix if that is smaller."""
    codes = weight.codes.cpu()
    shape = codes.shape[0], codes.shape[1]
    if not encoding.is_smaller(weight.count(), shape, weight.precision.bits):
        stored = StoredWeight(tensors={"values": codes.to_dense()}, settings={"encoding": None})
    elif codes.is_sparse:
        rows, columns = codes.indices()
        stored = encoding.encode(rows * shape[1] + columns, codes.values(), shape)
    else:
        stored = encoding.encode_kept(codes, codes != 0)
    settings = Settings(
        transposed=transposed,
        encoding=stored.settings["encoding"],
        dtype=cast(Dtype, dtype_name(dtype)),
        precision=weight.precision,
        pruned=weight.was_pruned,
        layout=weight.layout,
        rows=weight.rows,
    )
    tensors = {**stored.tensors, "scales": weight.scales}
    if weight.precision.weights == "int4":
        tensors["values"] = encoding.to_nibbles(tensors["values"])
    return StoredWeight(tensors=tensors, settings=attrs.asdict(settings))


def decode(stored: StoredWeight) -> tuple[RoundedWeight, Settings]:
    """The weight, checked."""
    settings = build(Settings, stored.settings)
    shape = settings.matrix_shape(stored.shape)
    precision = settings.precision
    if min((*shape, *(settings.rows or ()))) < 1:
        raise CheckpointError("sizes and row counts must be positive")
    codes = _from_nibbles(stored, settings) if precision.weights == "int4" else encoding.part(stored, "values")
    if settings.encoding:
        entries = attrs.evolve(stored, tensors={**stored.tensors, "values": codes})
        codes = (encoding.decode_matrix if settings.encoding == "bitmask" else encoding.decode)(
            entries, settings, precision.dtype
        )
    if tuple(codes.shape) != shape:
        raise CheckpointError(f"its values are {list(codes.shape)}, not {list(shape)}")
    if codes.dtype != precision.dtype:
        raise CheckpointError(f"its values must be {precision.dtype}, not {codes.dtype}")
    scales = encoding.part(stored, "scales")
    check_scales(scales, shape, precision)
    return RoundedWeight(codes, scales, precision, settings.pruned, settings.layout, settings.rows), settings


def _from_nibbles(stored: StoredWeight, settings: Settings) -> Tensor:
    pairs = encoding.part(stored, "values")
    count = encoding.count_of(stored, settings) if settings.encoding else settings.matrix_shape(stored.shape)[1]
    if pairs.dtype != torch.uint8 or pairs.shape[-1:] != (-(-count // 2),):
        found = f"{pairs.dtype} {list(pairs.shape)}"
        raise CheckpointError(f"its values must be torch.uint8, for rows of {count} codes in pairs, not {found}")
    return encoding.from_nibbles(pairs)[..., :count]
