"""The rewrite "embedding_bag"."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import sparseframe as sf
from sparseframe_quantization import bags, graphs, packing, programs, row_pruning
from sparseframe_quantization import rows as row_format
from sparseframe_quantization.candidates import Candidate
from sparseframe_quantization.layers import Table

_SPARSE_NOTE = (
    "sparse=True became False: it asked for sparse gradients, and on a quantized table would mean pruned rows"
)


class EmbeddingBagRewrite(sf.Rewrite):
    def __init__(self, bits: int, *, search: bool, prune_rows: float, rank_rows_by: str) -> None:
        if search and bits == 8:
            raise sf.ConfigError("options.search is for 4 and 2 bits; at 8, a row's own range is as good")
        if rank_rows_by == "use" and not prune_rows:
            raise sf.ConfigError("options.rank_rows_by has no effect without options.prune_rows")
        self._bits = bits
        self._search = search
        self._sparsity = prune_rows
        self.needs_data = rank_rows_by == "use"

    def find(self, model: Any) -> Mapping[tuple[str, ...], str | None]:
        self._candidates = graphs.find(model) if isinstance(model, nn.Module) else programs.find(model)
        return {keys: candidate.skip_reason for keys, candidate in self._candidates.items()}

    def quantize(self, model: Any, chosen: Sequence[tuple[str, ...]], run: Callable[[], None]) -> Iterator[Table]:
        weights: list[Any] = [self._candidates[keys].weight for keys in chosen]
        counts: Sequence[Tensor | None] = [None] * len(chosen)
        if self.needs_data:
            with row_pruning.LookupCounter(weights) as counter:
                run()
            counts = counter.counts
        yield from map(self._table, (self._candidates[keys] for keys in chosen), weights, counts)

    def install(self, model: Any, weights: Mapping[str, Any]) -> Any:
        return graphs.install(model, weights) if isinstance(model, nn.Module) else programs.install(model, weights)

    def restore(self, shape: Sequence[int], dtype: torch.dtype, tensors: Mapping[str, Tensor]) -> Table:
        if len(shape) != 2 or tensors.keys() - {"mapping"} != {"rows"}:
            found = f"{list(shape)} {list(tensors)}"
            raise sf.TensorError(f"a table is a matrix, with rows and perhaps a mapping, not {found}")
        rows = tensors["rows"]
        mapping = tensors.get("mapping")
        bags.check_table(rows, bool(self._sparsity), mapping, self._bits, shape[1])
        if len(rows if mapping is None else mapping) != shape[0]:
            raise sf.TensorError(f"it does not have the {shape[0]} rows of its shape")
        if mapping is not None and ((mapping < -1) | (mapping >= len(rows))).any():
            raise sf.TensorError(f"its row mapping points beyond the {len(rows)} that are stored")
        if not row_format.scales_and_biases(rows, self._bits).isfinite().all():
            raise sf.TensorError("a scale or bias is NaN or infinite")
        return Table(shape, dtype, self._bits, packing.empty_rows(*rows.shape, rows.device).copy_(rows), mapping)  # type: ignore[call-arg]

    def _table(self, candidate: Candidate, weight: Tensor, uses: Tensor | None) -> Table:
        (norm,) = candidate.norms
        if uses is not None and not uses.any():
            raise sf.ConfigError("the data never looks it up, so its rows cannot be ranked by use; exclude it")
        kept = row_pruning.kept_rows(weight, norm, uses, self._sparsity) if self._sparsity else None
        table = packing.pack_table(weight, self._bits, norm, self._search, kept)
        if candidate.is_sparse:
            table.notes.append(_SPARSE_NOTE)
        if norm is not None:
            table.notes.append(f"max_norm={norm[0]:g} is applied to all of its rows")
        if kept is not None:
            missed = "" if uses is None else f", and {uses[~kept].sum() / uses.sum():.1%} of the data's lookups"
            table.notes.append(f"{len(kept) - len(table.rows):,} pruned rows read as zeros{missed}")
        return table
