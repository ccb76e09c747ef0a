"""A model's state under the keys that it had when it was dense."""

import functools
from collections.abc import Hashable, Mapping

import safetensors.torch
import torch
from torch import Tensor, nn

from sparseframe.errors import CheckpointError
from sparseframe.layers.low_precision.tied import TiedTable
from sparseframe.layers.quantized import module_name, quantized_weights
from sparseframe.model import huggingface, sharding
from sparseframe.model.compressed import CompressedLayer
from sparseframe.model.packed import PackedModule
from sparseframe.model.selection import check_model

Item = Tensor | PackedModule
State = dict[str, Item]


def key_of(path: str, tensor_name: str = "weight") -> str:
    return f"{path}.{tensor_name}" if path else tensor_name


def dense_state(model: nn.Module) -> State:
    """`state_dict()`, with each compressed layer and quantized weight standing for the dense tensor."""
    state: State = dict(model.state_dict(keep_vars=True))
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, CompressedLayer):
            for own in module.state_dict():
                del state[key_of(name, own)]
            state[key_of(name)] = module
            if module.bias is not None:
                state[key_of(name, "bias")] = module.bias
    for key, weight in quantized_weights(model).items():
        for own in weight.state_dict():
            del state[key_of(module_name(key), own)]
        state[key] = weight
    for key, item in state.items():
        if not isinstance(item, PackedModule) and (not isinstance(item, Tensor) or item.layout != torch.strided):
            raise CheckpointError(f"{key} is not a dense tensor, and safetensors holds nothing else")
    return state


def saveable_state(model: nn.Module) -> State:
    """`dense_state`, once it is clear that every tensor has values."""
    check_model(model)
    sharding.settle(model)
    huggingface.settle(model, for_inference=False)
    state = dense_state(model)
    for key, item in state.items():
        if isinstance(item, nn.Module):
            item._check_seal()
        tensor = as_tensor(item)
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise CheckpointError(f"{key} has no values yet")
        if sharding.is_sharded(tensor):
            raise CheckpointError(f"{key} is sharded: load the full state into a plain model, and save that")
    check_dtypes(state)
    return state


def check_dtypes(state: State) -> None:
    for key, item in state.items():
        if isinstance(item, Tensor) and not _can_be_stored(item.dtype):
            raise CheckpointError(f"{key} is {item.dtype}, which safetensors cannot hold; convert it to another dtype")


def unsaved_buffers(model: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    """The module and name of each buffer, of an ordinary float dtype, that `state_dict` leaves out."""
    ordinary = torch.float16, torch.bfloat16, torch.float32, torch.float64
    return {
        key_of(prefix, name): (module, name)
        for prefix, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
        if name in module._non_persistent_buffers_set and buffer.dtype in ordinary
    }


def as_tensor(item: Item) -> Tensor:
    """The dense tensor, or a view of it whose shape, dtype and device cost nothing."""
    return item._view() if isinstance(item, PackedModule) else item


def dense_shapes(state: State) -> dict[str, torch.Size]:
    return {key: as_tensor(item).shape for key, item in state.items()}


def ties(state: State) -> dict[str, str]:
    """For each key whose tensor an earlier key has too, that earlier key. A table that reads a head comes after it."""
    first: dict[Hashable, str] = {}
    keys = sorted(state, key=lambda key: isinstance(state[key], TiedTable))
    sources = {key: first.setdefault(_identity(state[key]), key) for key in keys}
    return {key: source for key, source in sources.items() if key != source}


def dense_bytes(model: nn.Module, state: State) -> int:
    """The bytes of its state as dense tensors. Tied ones count once, also a head that `compress` has parted."""
    state = {key: item for key, item in state.items() if not nn.parameter.is_lazy(item)}  # type: ignore[arg-type]
    tied = ties(state)
    heads = {key for key in huggingface.declared_ties(model) if isinstance(state.get(key), CompressedLayer)}
    counted = state.keys() - tied.keys() - (heads - set(tied.values()))
    return sum(as_tensor(state[key]).nbytes for key in counted)


def separate(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Contiguous CPU tensors that share no memory, as safetensors wants them. Only those that need it are copied."""
    seen = set()
    result = {}
    for key, tensor in tensors.items():
        plain = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
        address = plain.untyped_storage().data_ptr()
        result[key] = plain.clone() if address in seen else plain
        seen.add(address)
    return result


@functools.cache
def _can_be_stored(dtype: torch.dtype) -> bool:
    try:
        sample = torch.zeros(16, dtype=torch.uint8, device="cpu").view(dtype)
        return safetensors.torch.load(safetensors.torch.save({"sample": sample}))["sample"].dtype == dtype
    except (KeyError, RuntimeError, safetensors.SafetensorError):
        return False


def _identity(item: Item) -> Hashable:
    if isinstance(item, TiedTable):
        return id(item.head)
    if isinstance(item, nn.Module) or item.numel() == 0:
        return id(item)
    return (
        item.data_ptr(),
        item.shape,
        item.stride(),
        item.dtype,
        item.device,
        isinstance(item, nn.Parameter),
        item.is_conj(),
        item.is_neg(),
    )
