"""A layout: ELLPACK, in which every row holds as many values as the fullest."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

import sparseframe as sf


class Ell(sf.Layout):
    """Padding has the column one past the last. With no `cost`, it is used only when it is named."""

    def pack(self, weight: Tensor) -> sf.PackedWeight:
        (outputs, inputs), (rows, columns) = weight.shape, weight.indices()
        counts = rows.bincount(minlength=outputs)
        width = max(1, int(counts.max()))
        slots = rows * width + torch.arange(len(rows), device=rows.device) - (counts.cumsum(0) - counts)[rows]
        values = weight.values().new_zeros(outputs * width).index_copy(0, slots, weight.values())
        padded = columns.new_full(values.shape, inputs).index_copy(0, slots, columns)
        return sf.PackedWeight(shape=(outputs, inputs), values=values, indices={"columns": padded.int()})

    def unpack(self, packed: sf.PackedWeight) -> tuple[Tensor, Tensor]:
        columns = packed.indices["columns"].long()
        return torch.arange(len(columns), device=columns.device) // (len(columns) // packed.shape[0]), columns

    def check(self, packed: sf.PackedWeight) -> None:
        (columns,), (outputs, inputs) = packed.vectors({"columns": torch.int32}), packed.shape
        if not len(columns) or len(columns) % outputs or len(columns) != len(packed.values):
            raise sf.TensorError(f"{len(columns)} columns do not fit {len(packed.values)} values in {outputs} rows")
        if columns.min() < 0 or columns.max() > inputs:
            raise sf.TensorError(f"columns must be from 0 to {inputs}")

    def prepare_forward(self, packed: sf.PackedWeight) -> Callable[[Tensor, Tensor, Tensor, Tensor], None]:
        outputs, inputs = packed.shape
        columns = packed.indices["columns"].view(outputs, -1)

        def forward(x: Tensor, values: Tensor, bias: Tensor, y: Tensor) -> None:
            """An output is a weighted sum of some of the input's columns, which is what an embedding bag computes."""
            table = pad(x.view(-1, inputs).T, (0, 0, 0, 1)).contiguous()
            sums = embedding_bag(columns, table, mode="sum", per_sample_weights=values.view(outputs, -1))
            torch.add(sums.T, bias, out=y.view(-1, outputs))

        return forward
