"""Allows for what the calibration data has not shown.

Behind a ReLU or a GELU, most inputs are near zero nearly always, and large for a few examples, such as the pictures of
one class. If the data has none of those, such an input looks negligible. A pruner then drops its weights, or makes them
hundreds of times larger to fit its faint traces, and the model breaks on the examples that it is there for.
"""

import torch
from torch import Tensor

import sparseframe as sf

_LAYER_KURTOSIS = 6  # that of a normal variable behind a ReLU
_INPUT_KURTOSIS = 12  # more than a normal input reaches by chance
_FAINT = 0.01  # of the median input's share in the output's mean square
_OUTLIERS = 0.01  # the fraction of the inputs whose size is capped: a few can outweigh all others


def smoothed_squares(statistics: sf.Statistics, smoothing: float) -> Tensor:
    """Return the inputs' mean squares, and add `smoothing` times the typical one to those that are seldom active.

    That starts when an input's kurtosis or its layer's median passes a limit, and is complete at twice the limit.
    Steady inputs in a steady layer stay as they are, however small.
    """
    squares = statistics.squares
    kurtosis = statistics.kurtosis
    if kurtosis is None or not smoothing:
        return squares
    is_seen = squares > 0
    seen = squares.where(is_seen, torch.nan)
    cap = seen.cpu().nanquantile(1 - _OUTLIERS, dim=1, keepdim=True)  # ranks in float64, which some devices lack
    typical = seen.minimum(cap.to(seen.device)).nanmean(1, keepdim=True)
    median = kurtosis.where(is_seen, torch.nan).nanmedian(1, keepdim=True).values
    rarity = (torch.maximum(median / _LAYER_KURTOSIS, kurtosis / _INPUT_KURTOSIS) - 1).clamp(0, 1)
    return squares + (smoothing * rarity * typical).nan_to_num(0)


def without_faint_inputs(squares: Tensor, weight: Tensor) -> Tensor:
    """Return the mean squares, raised for each input that is faint and has no large weights to make up for that.

    A norm's gain may all but switch off a channel. A fit would use it all the same, through weights thousands of times
    the others', and those would leave the others no bits when the layer is rounded to int8.
    """
    sizes = weight.view(len(squares), -1, weight.shape[1]).to(squares.dtype).square().mean(1)
    counts = (squares > 0) & (sizes > 0)
    share, size = (each.where(counts, torch.nan).nanmedian(1, keepdim=True).values for each in (squares * sizes, sizes))
    floor = (_FAINT * share / sizes.maximum(size)).nan_to_num(0)
    return squares.maximum(floor).where(squares > 0, 0)
