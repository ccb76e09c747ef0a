"""Where masks live: beside the weight NAME, as a bool buffer NAME_mask that is left out of `state_dict`."""

import warnings
from collections import defaultdict

import attrs
from torch import Tensor, nn

from sparseframe.errors import TensorError, some
from sparseframe.model import averaging, sharding

# Lists the masked weights that are not called "weight", so that a layer's own `attn_mask` is never taken for a mask.
_OTHER_NAMES = "_sparseframe_masked"


@attrs.frozen
class Slot:
    """The place of a parameter: its module, and its name there. Slots are equal whichever path leads to them."""

    module: nn.Module
    name: str
    path: str = attrs.field(default="", eq=False)

    @property
    def key(self) -> str:
        """The parameter's key in the model's `state_dict`."""
        return f"{self.path}.{self.name}" if self.path else self.name

    @property
    def label(self) -> str:
        """Its name in reports and for globs: the module's, if the parameter is called "weight"."""
        return self.path if self.name == "weight" else self.key

    @property
    def weight(self) -> Tensor:
        weight = self.module._parameters.get(self.name)
        if weight is None:
            raise TensorError(f"{self.key} has a mask, but is no longer a parameter: a hook or a wrapper computes it")
        return weight

    @property
    def mask(self) -> Tensor | None:
        module = self.module
        buffer = f"{self.name}_mask"
        is_ours = self.name in _names(module) and buffer in module._non_persistent_buffers_set
        mask = module._buffers.get(buffer) if is_ours else None
        if mask is not None and mask.is_floating_point():  # Module.type casts it too
            mask = module._buffers[buffer] = mask.bool()
        return mask

    @property
    def is_blocked(self) -> bool:
        """Whether the module uses the mask's name for something of its own."""
        return self.mask is None and hasattr(self.module, f"{self.name}_mask")

    def set_mask(self, mask: Tensor | None) -> None:
        if mask is not None:
            averaging.guard()
            self.module.register_buffer(f"{self.name}_mask", mask, persistent=False)
            if self.name not in _names(self.module):
                vars(self.module)[_OTHER_NAMES] = (*_names(self.module)[1:], self.name)
        elif self.mask is not None:
            delattr(self.module, f"{self.name}_mask")


def masks(model: nn.Module) -> dict[Slot, Tensor]:
    """Every mask in the model."""
    slots = (Slot(module, name, path) for path, module in model.named_modules() for name in _names(module))
    return {slot: mask for slot in slots if (mask := slot.mask) is not None}


def fitting_masks(model: nn.Module) -> dict[Slot, Tensor]:
    """`masks`, once it is clear that each still has a weight of its shape."""
    found = masks(model)
    for slot, mask in found.items():
        if slot.weight.shape != mask.shape:
            raise TensorError(
                f"{slot.key} is {list(slot.weight.shape)}, and its mask {list(mask.shape)}: prune it anew"
            )
    return found


def strays(slot: Slot, mask: Tensor) -> int:
    """The count of the weight's non-zeros outside its mask."""
    return int((sharding.whole(slot.weight).bool().to(mask.device) & ~mask).count_nonzero())


def filled_masks_warning(model: nn.Module) -> list[str]:
    """Warn if pruned weights have lost their zeros, and return that as a note for the report."""
    filled = [
        slot.label or "the model"
        for slot, mask in masks(model).items()
        if (weight := slot.module._parameters.get(slot.name)) is not None
        if weight.shape == mask.shape and not weight.is_meta and not sharding.is_sharded(weight) and strays(slot, mask)
    ]
    if not filled:
        return []
    note = (
        f"The zeros of {some(filled)} have been filled in since pruning, as by merging an adapter or by training "
        "without keep_masks. apply_masks restores them, which changes the output; or prune anew."
    )
    warnings.warn(note, stacklevel=3)
    return [note]


def sharers(model: nn.Module) -> dict[int, list[Slot]]:
    """For the id of each parameter, the slots that hold it. Several mean that it is tied."""
    found = defaultdict(list)
    for path, module in model.named_modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            found[id(parameter)].append(Slot(module, name, path))
    return found


def _names(module: nn.Module) -> tuple[str, ...]:
    return "weight", *vars(module).get(_OTHER_NAMES, ())
