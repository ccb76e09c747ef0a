"""A model's masks as plain data, at one bit for each weight, for resuming a run."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from sparseframe.errors import CheckpointError, located, suggest
from sparseframe.layers.encoding import from_bits, to_bits
from sparseframe.model import layer_masks
from sparseframe.pruning.training.schedule import Gradual


def pack(model: nn.Module, steps: int, schedule: Gradual | None) -> dict[str, Any]:
    """Only dicts, lists, integers and tensors, which `torch.load` accepts with `weights_only`."""
    masks = {slot.key: {"shape": list(m.shape), "bits": to_bits(m)} for slot, m in layer_masks.masks(model).items()}
    return {"steps": steps, "end": 0 if schedule is None else int(schedule.end), "masks": masks}


def unpack(model: nn.Module, state: Any, schedule: Gradual | None) -> tuple[int, list[Callable[[], None]]]:
    """The count of steps, and the changes that give the model the masks. Raises `CheckpointError` at a misfit."""
    try:
        steps = int(state["steps"])
        end = state["end"]
        saved = {key: (list(entry["shape"]), entry["bits"].cpu()) for key, entry in state["masks"].items()}
    except (AttributeError, KeyError, IndexError, TypeError, ValueError) as error:
        found = f"one with the keys {list(state)!r:.80}" if isinstance(state, Mapping) else type(state).__name__
        raise CheckpointError(f"expected a state that keep_masks wrote, not {found}") from error
    if schedule is not None and steps >= schedule.end != end:
        raise CheckpointError(
            f"the saved run is at step {steps}, so a new schedule that ends at step {schedule.end} would never prune"
        )
    slots = {slot.key: slot for tied in layer_masks.sharers(model).values() for slot in tied}
    changes: list[Callable[[], None]] = [functools.partial(slot.set_mask, None) for slot in layer_masks.masks(model)]
    for key, (shape, bits) in saved.items():
        with located(f"the saved mask of {key}"):
            if key not in slots:
                raise CheckpointError(f"the model has no such weight. {suggest(str(key), slots)}")
            if shape != list((weight := slots[key].weight).shape):
                raise CheckpointError(f"it is {shape}, and the weight is {list(weight.shape)}")
            if slots[key].is_blocked:
                raise CheckpointError("the layer has a mask of its own")
            mask = from_bits(bits, weight.numel()).view(shape).to(weight.device)
        changes.append(functools.partial(slots[key].set_mask, mask))
    return steps, changes
