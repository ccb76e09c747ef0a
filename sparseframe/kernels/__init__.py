"""The toolkit that plugins write CPU kernels with. Importing it imports Numba; docs/kernels.md explains it."""

from sparseframe.kernels.compiler import Bytes, Floats, Offsets, Words, subroutine
from sparseframe.kernels.processor import LANES
from sparseframe.kernels.threads import Kernel, thread_count
from sparseframe.kernels.vectors import (
    add,
    advance,
    dots,
    fma,
    gather,
    gather_fields,
    load,
    pick,
    prefetch,
    repeat,
    retyped,
    scatter_add,
    shift_right,
    spread,
    store,
    totals,
    transpose_strip,
    zeros,
)

__all__ = [
    "LANES",
    "Bytes",
    "Floats",
    "Kernel",
    "Offsets",
    "Words",
    "add",
    "advance",
    "dots",
    "fma",
    "gather",
    "gather_fields",
    "load",
    "pick",
    "prefetch",
    "repeat",
    "retyped",
    "scatter_add",
    "shift_right",
    "spread",
    "store",
    "subroutine",
    "thread_count",
    "totals",
    "transpose_strip",
    "zeros",
]
