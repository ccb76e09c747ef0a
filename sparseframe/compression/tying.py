"""The part of `compress` that lets an embedding read from the head that it is tied to."""

from torch import nn

from sparseframe.layers.low_precision import tied
from sparseframe.model import layer_masks
from sparseframe.model.selection import Globs, select


class Tying:
    """For each head with embeddings: `add` its new layer, and `install` once all are there."""

    def __init__(self, model: nn.Module, include: Globs, exclude: Globs) -> None:
        self.heads: dict[nn.Module, nn.Module] = {}  # by their tables
        self._names = {module: name for name, module in model.named_modules()}
        self._left_out = {candidate.module for candidate in select(model, include, exclude) if candidate.left_out}
        self._tables: dict[nn.Module, list[nn.Module]] = {}
        for table, head in tied.tables_of(model).items():
            self._tables.setdefault(head, []).append(table)
        for slots in layer_masks.sharers(model).values():
            tables = [slot.module for slot in slots if isinstance(slot.module, nn.Embedding)]
            self._tables |= {slot.module: list(tables) for slot in slots if tables and slot.module not in tables}

    def add(self, old: nn.Module, new: nn.Module) -> list[str]:
        """Returns notes on the layer."""
        tables = self._tables.get(old, [])
        for table in tables:
            reason = "it is not selected" if table in self._left_out else tied.obstacle(table, new)
            if reason is not None:
                kept = "the earlier codes" if isinstance(table, tied.TiedEmbedding) else "its float table"
                return [f"no longer tied to {self._names[table]}, which keeps {kept}, since {reason}"]
        self.heads |= dict.fromkeys(tables, new)
        return [f"{self._names[table]} reads its rows from these weights" for table in tables[:1]]

    def install(self) -> None:
        for table, head in self.heads.items():
            tied.tie(table, head)
