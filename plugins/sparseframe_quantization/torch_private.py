"""The private torch names that this plugin uses. Each is looked up when it is used, and has a public fallback."""

from typing import Any

import torch
from torch import nn

_STATE = {"_modules", "_parameters", "_buffers", "_non_persistent_buffers_set", "_forward_pre_hooks", "_forward_hooks"}
_STATE |= {"_forward_pre_hooks_with_kwargs", "_forward_hooks_with_kwargs"}


def needs_dispatcher() -> bool:
    """Say whether a dispatch mode or a torch.func transform may have to see an operator's call."""
    try:
        return bool(torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active())
    except AttributeError:
        return True


def is_internal_bag(target: object) -> bool:
    """Say whether `target` is one of the operators to which torch lowers `embedding_bag`."""
    names = (torch, "_embedding_bag"), *((torch.ops.aten, f"_embedding_bag{end}") for end in ("", "_forward_only"))
    return any(target is getattr(owner, name, None) for owner, name in names)


def forward_hooks(module: Any) -> list[Any]:
    """List the module's forward hooks and pre-hooks."""
    try:
        return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    except AttributeError:  # the handle of a new hook leads to the others
        with module.register_forward_pre_hook(id) as before, module.register_forward_hook(id) as after:
            return [hook for each in (before, after) for hook in each.hooks_dict_ref().values() if hook is not id]


def module_state(module: nn.Module) -> dict[str, Any]:
    """Return the attributes that hold its children, tensors and forward hooks, or else all that any module has."""
    names = _STATE if vars(module).keys() >= _STATE else vars(nn.Module())
    return {name: vars(module)[name] for name in names}
