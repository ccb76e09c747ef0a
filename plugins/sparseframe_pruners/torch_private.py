"""The one private torch name that the pruners use. It is looked up on each call, and has a public fallback."""

import torch
from torch import Tensor


def batched_linear(a: Tensor, b: Tensor) -> Tensor:
    """Compute `a @ b.mT` for stacks of matrices. oneDNN does it where it can, as it is twice as fast as MKL on AMD."""
    suits_onednn = len(a) == 1 and a.is_cpu and a.dtype == torch.float32 and a.numel()
    if suits_onednn and torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        return torch.ops.mkldnn._linear_pointwise(a, b[0], None, "none", [], "")  # type: ignore[no-any-return]
    return a @ b.mT
