"""How a layer of a low precision is stored: its rounded weight, whatever kernel it runs on."""

from collections.abc import Callable

import attrs
import torch
from torch import Tensor

from sparseframe.checkpoint.manifest import Narrow
from sparseframe.errors import CheckpointError
from sparseframe.layers import encoding
from sparseframe.layers.low_precision.choice import RoundedWeight
from sparseframe.layers.low_precision.linear import LowPrecisionLinear
from sparseframe.layers.low_precision.prepared import check_scales


def parts(record: Narrow) -> tuple[str, ...]:
    """The names of its tensors."""
    return *(encoding.PARTS[record.encoding] if record.encoding else ("values",)), "scales"


def encode(layer: LowPrecisionLinear) -> tuple[Narrow, dict[str, Tensor]]:
    """The non-zeros and their places, or the whole matrix if that is smaller."""
    weight, shape = layer.rounded(), (layer.out_features, layer.in_features)
    codes, count, size = weight.codes.cpu(), weight.count(), weight.codes.dtype.itemsize
    kind, index_bytes = encoding.smallest(count, shape)
    if is_sparse := count * size + index_bytes < shape[0] * shape[1] * size:
        entries = codes if codes.is_sparse else codes.to_sparse()
        rows, columns = entries.indices()
        tensors = {"values": entries.values(), **encoding.encode(rows * shape[1] + columns, shape, kind)}
    else:
        tensors = {"values": codes.to_dense()}
    record = Narrow(
        shape=shape,
        transposed=layer.transposed,
        dtype=str(layer.weight.dtype).removeprefix("torch."),  # type: ignore[arg-type]
        precision=weight.precision,
        pruned=weight.was_pruned,
        encoding=kind if is_sparse else None,
        layout=weight.layout,
        rows=weight.rows,
    )
    return record, tensors | {"scales": weight.scales}


def decode(record: Narrow, part: Callable[[str], Tensor]) -> RoundedWeight:
    """The weight, checked. `part` reads one of `parts`."""
    if record.encoding is None:
        values = codes = part("values")
        if codes.shape != record.shape:
            raise CheckpointError(f"its values are {list(codes.shape)}, not {list(record.shape)}")
    else:
        indices, values = encoding.decode(part, record.shape, record.encoding, record.precision.dtype)
        codes = torch.sparse_coo_tensor(indices, values, record.shape, is_coalesced=True, check_invariants=False)
    if values.dtype != record.precision.dtype:
        raise CheckpointError(f"its values must be {record.precision.dtype}, not {values.dtype}")
    check_scales(scales := part("scales"), record.shape, record.precision)
    return RoundedWeight(
        codes=codes,
        scales=scales,
        precision=record.precision,
        was_pruned=record.pruned,
        layout=record.layout,
        rows=record.rows,
    )


def moved(weight: RoundedWeight, device: torch.device) -> RoundedWeight:
    return attrs.evolve(weight, codes=weight.codes.to(device), scales=weight.scales.to(device))
