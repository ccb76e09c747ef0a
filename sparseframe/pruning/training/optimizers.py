"""What `keep_masks` needs to know about optimizers."""

from typing import Any

from torch import Tensor, optim

from sparseframe.errors import ConfigError
from sparseframe.model import sharding
from sparseframe.torch_private import with_step_hooks

_ELEMENTWISE = {
    *(optim.Adadelta, optim.Adagrad, optim.Adam, optim.Adamax, optim.AdamW, optim.ASGD),
    *(optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop, optim.SGD),
}


def with_hooks(optimizer: Any) -> list[optim.Optimizer]:
    """The optimizer and those that it wraps, outermost first. Wrappers such as Accelerate's take no hooks."""
    found = [optimizer]
    for each in found:
        attributes = getattr(each, "__dict__", {}).values()
        found += [inner for inner in attributes if isinstance(inner, optim.Optimizer) and inner not in found]
    found = with_step_hooks(found)
    if not found or not hasattr(optimizer, "param_groups"):
        raise ConfigError(f"expected a torch optimizer or a transformers Trainer, not {type(optimizer).__name__}")
    return found


def parameters(optimizer: optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def is_elementwise(optimizer: optim.Optimizer) -> bool:
    """Whether it updates each weight from that weight's gradient alone, and not at all without one."""
    return type(optimizer) in _ELEMENTWISE


def has_stepped(optimizer: optim.Optimizer) -> bool:
    """Whether the call that has just ended was a step of training."""
    if getattr(optimizer, "found_inf", False):  # GradScaler calls a fused optimizer to skip a step too
        return False
    if any(group.get("lr") != 0 for group in optimizer.param_groups):
        return True
    # torch.distributed.checkpoint makes an optimizer's state by a step with no learning rate and no gradient.
    return any(
        sharding.count_nonzero(p.grad) for p in parameters(optimizer) if p.grad is not None and not p.grad.is_sparse
    )
