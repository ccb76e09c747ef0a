"""Makes the processes that train one model agree on its masks."""

from typing import Any

import torch
from torch import distributed, nn

from sparseframe.errors import ConfigError, some
from sparseframe.model import layer_masks, sharding


def agree(model: nn.Module) -> None:
    """Under DDP, the first rank's masks and masked weights go to all. Under FSDP2, each shard's rank has its say.

    Every rank must call this. A model that is neither replicated nor sharded is left alone.
    """
    for module in model.modules():
        if isinstance(module, nn.parallel.DistributedDataParallel):
            _compare_keys(module, [module.process_group])
            for slot, mask in layer_masks.masks(module).items():
                for tensor in (
                    () if sharding.is_sharded(slot.weight) else (mask.view(torch.uint8), slot.weight.detach())
                ):
                    _broadcast(tensor, module.process_group)
    shards: list[Any] = [parameter for parameter in model.parameters() if sharding.is_sharded(parameter)]
    if shards:
        _compare_keys(model, shards[0].device_mesh.get_all_groups())
        for slot, mask in layer_masks.masks(model).items():
            mask.copy_(sharding.agreed(mask, slot.weight))


def _broadcast(tensor: torch.Tensor, group: Any) -> None:
    contiguous = tensor.contiguous()
    distributed.broadcast(contiguous, group=group, group_src=0)
    tensor.copy_(contiguous)


def _compare_keys(model: nn.Module, groups: list[Any]) -> None:
    anywhere = everywhere = {slot.key for slot in layer_masks.masks(model)}
    for group in groups:
        gathered: list[Any] = [None] * distributed.get_world_size(group)
        distributed.all_gather_object(gathered, (anywhere, everywhere), group)
        anywhere = set.union(*(g[0] for g in gathered))
        everywhere = set.intersection(*(g[1] for g in gathered))
    if uneven := sorted(anywhere - everywhere):
        raise ConfigError(f"only some ranks have a mask for {some(uneven)}: prune, or adopt masks, on every rank")
