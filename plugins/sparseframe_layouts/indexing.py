"""Index arithmetic that several formats pack and check with."""

import torch
from torch import Tensor

import sparseframe as sf


def offsets(sizes: Tensor) -> Tensor:
    """Return where each run of these sizes starts, and then where the last one ends."""
    return torch.nn.functional.pad(sizes.cumsum(0), (1, 0))


def check_offsets(name: str, starts: Tensor, count: int, end: int, step: int = 1) -> None:
    """Raise `TensorError` unless `starts` cuts `end` entries into `count` runs, each a multiple of `step` long."""
    fits = len(starts) == count + 1 and starts[0] == 0 and starts[-1] == end
    if not fits or (starts[1:] < starts[:-1]).any() or (starts % step).any():
        kind = "numbers" if step == 1 else f"multiples of {step}"
        raise sf.TensorError(f"{name} must be {count + 1} {kind} that go from 0 to {end} and never fall")


def group_slots(groups: Tensor, n: int) -> Tensor:
    """Give each entry a flat index among `n` slots per group. `groups` is sorted, so a group's entries are adjacent."""
    slots = groups * n
    for back in range(1, n):
        slots[back:] += groups[back:] == groups[:-back]
    return slots
