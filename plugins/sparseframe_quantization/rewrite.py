"""The rewrite "embedding_bag"."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import sparseframe as sf
from sparseframe_quantization import graphs, operators, packing, programs
from sparseframe_quantization import rows as row_format
from sparseframe_quantization.layers import Table
from sparseframe_quantization.survey import Found
from sparseframe_quantization.usage import Usage

_SPARSE_NOTE = (
    "sparse=True became False: it asked for sparse gradients, and on a quantized table would mean pruned rows"
)


class EmbeddingBagRewrite(sf.Rewrite):
    def __init__(self, bits: int, *, search: bool, prune_rows: float, rank_rows_by: str) -> None:
        if search and bits == 8:
            raise sf.ConfigError("options.search is for 4 and 2 bits; at 8, a row's own range is as good")
        if rank_rows_by == "use" and not prune_rows:
            raise sf.ConfigError("options.rank_rows_by has no effect without options.prune_rows")
        self._bits, self._search, self._share, self.needs_data = bits, search, prune_rows, rank_rows_by == "use"
        self._found: dict[tuple[str, ...], Found] = {}

    def find(self, model: Any) -> Mapping[tuple[str, ...], str | None]:
        self._found = {found.keys: found for found in _editor(model).survey(model)}
        return {keys: found.obstacle for keys, found in self._found.items()}

    def quantize(self, model: Any, chosen: Sequence[tuple[str, ...]], run: Callable[[], None]) -> Iterator[Table]:
        weights: list[Any] = [self._found[keys].weight for keys in chosen]
        counts: Sequence[Tensor | None] = [None] * len(chosen)
        if self.needs_data:
            with Usage(weights) as usage:
                run()
            counts = usage.counts
        for keys, weight, uses in zip(chosen, weights, counts, strict=True):
            yield self._table(self._found[keys], weight, uses)

    def install(self, model: Any, weights: Mapping[str, Any]) -> Any:
        return _editor(model).install(model, weights)

    def restore(self, shape: Sequence[int], dtype: torch.dtype, tensors: Mapping[str, Tensor]) -> Table:
        if len(shape) != 2 or tensors.keys() - {"mapping"} != {"rows"}:
            raise sf.TensorError(
                f"a table is a matrix, with rows and perhaps a mapping, not {list(shape)} {[*tensors]}"
            )
        rows, mapping = tensors["rows"], tensors.get("mapping")
        operators.check_table(rows, bool(self._share), mapping, self._bits, shape[1])
        if len(rows if mapping is None else mapping) != shape[0]:
            raise sf.TensorError(f"it does not have the {shape[0]} rows of its shape")
        if mapping is not None and ((mapping < -1) | (mapping >= len(rows))).any():
            raise sf.TensorError(f"its map of rows points beyond the {len(rows)} that are stored")
        if not row_format.ranges(rows, self._bits).isfinite().all():
            raise sf.TensorError("a scale or bias is NaN or infinite")
        return Table(shape, dtype, self._bits, packing.empty_rows(*rows.shape, rows.device).copy_(rows), mapping)  # type: ignore[call-arg]

    def _table(self, found: Found, weight: Tensor, uses: Tensor | None) -> Table:
        (norm,) = found.norms
        if uses is not None and not uses.any():
            raise sf.ConfigError("the data never looks it up, so its rows cannot be ranked by use; exclude it")
        kept = packing.most_important(weight, norm, uses, self._share) if self._share else None
        table = packing.packed(weight, self._bits, norm, self._search, kept)
        if found.is_sparse:
            table.notes.append(_SPARSE_NOTE)
        if norm is not None:
            table.notes.append(f"max_norm={norm[0]:g} is applied to all of its rows")
        if kept is not None:
            missed = "" if uses is None else f", and {uses[~kept].sum() / uses.sum():.1%} of the data's lookups"
            table.notes.append(f"{len(kept) - len(table.rows):,} pruned rows read as zeros{missed}")
        return table


def _editor(model: Any) -> Any:
    return graphs if isinstance(model, nn.Module) else programs
