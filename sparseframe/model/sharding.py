"""Weights that FSDP2 has spread over several processes. A mask stays whole on each of them.

torch.distributed is never imported here: a model can hold its types only if the user has imported them.
"""

import sys
from typing import Any

import torch
from torch import Tensor, nn

from sparseframe.errors import ConfigError


def is_sharded(tensor: object) -> bool:
    return isinstance(tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def settle(model: nn.Module) -> None:
    """Make the model show its shards. After a forward pass it may show gathered copies, where a write is lost."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is None:
        return
    for module in model.modules():
        if isinstance(module, fsdp.FullyShardedDataParallel):
            raise ConfigError("FullyShardedDataParallel flattens the weights, so masks cannot follow; use fully_shard")
        if isinstance(module, fsdp.FSDPModule):
            module.reshard()


def whole(weight: Any) -> Tensor:
    """The weight's values, detached. Every rank must call this for a sharded one."""
    return weight.detach().full_tensor() if is_sharded(weight) else weight.detach()  # type: ignore[no-any-return]


def local(weight: Any) -> Tensor:
    """The values that this process holds, for writing to."""
    return weight.detach().to_local() if is_sharded(weight) else weight.detach()  # type: ignore[no-any-return]


def local_part(tensor: Tensor, weight: Any) -> Tensor:
    """Of a tensor with the whole weight's shape, what goes with `local(weight)`."""
    if not is_sharded(weight):
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, weight.device_mesh, weight.placements, src_data_rank=None).to_local()


def agreed(mask: Tensor, weight: Any) -> Tensor:
    """One mask for all ranks of a sharded weight, in which each shard's part comes from the rank that holds it."""
    if not is_sharded(weight):
        return mask
    from torch.distributed.tensor import DTensor

    part = local_part(mask.to(torch.uint8), weight)
    layout = {"shape": weight.shape, "stride": weight.stride()}
    return (
        DTensor.from_local(part, weight.device_mesh, weight.placements, run_check=True, **layout).full_tensor().bool()
    )


def count_nonzero(weight: Tensor) -> int:
    if is_sharded(weight):
        return int(whole((weight != 0).sum()))
    return int((weight.bool() if weight.element_size() == 1 else weight).count_nonzero())  # it does not take float8
