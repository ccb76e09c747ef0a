"""The built-in quantization rewrite."""

from collections.abc import Iterator
from typing import Literal

import attrs
from attrs.validators import ge, lt

import sparseframe as sf


@attrs.frozen(kw_only=True)
class Options:
    """`search` looks for each row's best range. `prune_rows` is the fraction of each table's rows that is dropped."""

    search: bool = False
    prune_rows: float = attrs.field(default=0.0, validator=[ge(0), lt(1)])
    rank_rows_by: Literal["norm", "use"] = "norm"


@sf.hookimpl
def sparseframe_quantization_rewrites() -> Iterator[sf.QuantizationRewrite]:
    yield sf.QuantizationRewrite(
        name="embedding_bag",
        summary="Store embedding tables in FBGEMM's rows of 8, 4 or 2 bits, in graphs and in ordinary models.",
        target="sparseframe_quantization.rewrite:EmbeddingBagRewrite",
        options=Options,
        bits=(8, 4, 2),
    )
