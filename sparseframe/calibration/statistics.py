"""What a pruner learns about a layer from calibration data."""

import attrs
from torch import Tensor


@attrs.frozen(kw_only=True, eq=False)
class Statistics:
    """Means over the `samples` input vectors x that a weight was applied to, in float32 or float64.

    `squares` is that of x², as (groups, inputs), and `hessian` that of x x', as (groups, inputs, inputs), or None for a
    pruner that needs only squares. The weight's rows fall into `groups` equal runs that each read an input of their
    own, as in a grouped convolution. Sentences that the pruner appends to `notes` go into the layer's report.

    `kurtosis` has the shape of `squares`, and is the mean of x⁴ over their square: 3 for a normal input, about 1 / p
    for one that is active in a fraction p of the samples, and 0 for one that never is.
    """

    samples: int
    squares: Tensor
    hessian: Tensor | None = None
    kurtosis: Tensor | None = None
    notes: list[str] = attrs.Factory(list)
