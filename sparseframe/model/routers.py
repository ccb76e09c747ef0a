"""Takes experts out of a transformers model, with their rows in its routers, and their count in its configuration."""

import copy
import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from sparseframe.model import structure
from sparseframe.model.layer_masks import Slot
from sparseframe.model.layer_types import expert_stacks

_ROUTER = re.compile("^(?!shared).*(gate|rout)")
_COUNT = re.compile("^(?!.*(shared|per_tok|top|active|selected)).*experts$")


def mixtures(model: nn.Module) -> dict[nn.Module, nn.Module]:
    """Each module of stacked experts, with the one that holds it and its router."""
    return {child: parent for parent in model.modules() for child in parent.children() if expert_stacks(child)}


def count_of(experts: nn.Module) -> int:
    return len(experts.get_parameter("down_proj"))


def groups_of(parent: nn.Module) -> int:
    """A router may choose groups of experts first, and those must stay alike in size."""
    found = (vars(module).get(name) for module in parent.modules() for name in ("num_group", "n_group"))
    return max((count for count in found if type(count) is int), default=1)


def keep_experts(model: nn.Module, kept: Mapping[nn.Module, Tensor]) -> None:
    """Each module keeps those of its experts, and all keep equally many. Nothing that a copy shares is changed."""
    parents = mixtures(model)
    configs: dict[int, Any] = {}
    for module in model.modules():
        if "config" in vars(module):
            vars(module)["config"] = copy.deepcopy(module.config, configs)
    for experts, numbers in kept.items():
        count = count_of(experts)
        parent = parents[experts]
        routers = [part for name, child in parent.named_children() if _ROUTER.match(name) for part in child.modules()]
        for module in experts, parent, *routers:
            _narrow(module, count, numbers)
        for holder in experts.config, *model.modules():
            names = [name for name, value in vars(holder).items() if _COUNT.match(name) and type(value) is int]
            vars(holder).update({name: len(numbers) for name in names if vars(holder)[name] == count})


def _narrow(module: nn.Module, count: int, numbers: Tensor) -> None:
    for name in list(module._parameters):
        Slot(module, name).set_mask(None)
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        if tensor is not None and count in tensor.shape:
            values = tensor.detach().index_select(tensor.shape.index(count), numbers.to(tensor.device))
            structure.assign(module, name, values) if name in module._parameters else setattr(module, name, values)
