"""Runs a model's blocks on another device, one at a time. Between blocks, all values are where the model is."""

import functools
import operator
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from sparseframe.calibration.blocks import find_blocks, intercepted
from sparseframe.errors import ConfigError, describe
from sparseframe.host.records import READ
from sparseframe.model.batch import tensors_in
from sparseframe.model.packed import PackedModule
from sparseframe.torch_private import base_of, tree_flatten, tree_map_only, write_count


class _Away(NamedTuple):
    """A tensor whose memory is on the device, with the one that it has left, and its count of writes by then."""

    tensor: Tensor
    home: Tensor
    writes: int | None


class _Work(NamedTuple):
    device: torch.device
    away: dict[int, _Away]


_work: ContextVar[_Work | None] = ContextVar("work", default=None)


def read_device(device: Any) -> str | None:
    """Its name. It need not be there."""
    try:
        return None if device is None else str(torch.device(device))
    except (RuntimeError, TypeError) as error:
        raise ConfigError(f'expected a device, such as "cuda", "cuda:1" or "mps", found {device!r:.40}') from error


def device_field() -> Any:
    """A step's field `device`."""
    return attrs.field(default=None, kw_only=True, converter=read_device, metadata={READ: read_device})


def require_device(name: str | None) -> torch.device | None:
    """With its number. Raises `ConfigError` unless it can compute."""
    if name is None:
        return None
    try:
        if name == "cuda" and not torch.cuda.current_device():  # each of torchrun's ranks takes its own
            name = f"cuda:{int(os.environ.get('LOCAL_RANK', 0)) % torch.cuda.device_count()}"
        probe = torch.ones(1, device=name)
        probe.cpu()
    except Exception as error:  # each backend has its own
        raise ConfigError(f'device: "{name}" cannot be used here: {describe(error)}') from error
    return probe.device


@contextmanager
def working_on(name: str | None) -> Iterator[None]:
    """Within it, the other contexts here have an effect. None leaves that as it is."""
    device = require_device(name)
    if device is None:
        yield
        return
    token = _work.set(work := _Work(device, {}))
    try:
        yield
    except ConfigError as error:
        if "device" not in str(error.__cause__):
            raise
        advice = "A block must get its tensors as arguments, and its weights must be used only in its forward"
        raise ConfigError(f'device: on "{name}", {error}. {advice}; else move the whole model there') from error
    finally:
        _work.reset(token)
        _bring_back(work, list(work.away))  # an error may have left a generator within `resident`


def is_working_elsewhere() -> bool:
    work = _work.get()
    return work is not None and work.device.type != "cpu"


def home_of(tensor: Tensor) -> Tensor:
    """The tensor, or if it is on the device for a while, the memory that it will return to."""
    work = _work.get()
    return work.away[id(tensor)].home if work and id(tensor) in work.away else tensor


def has_room(size: int) -> bool:
    """Whether so many bytes are free there. A device that cannot tell has none."""
    work = _work.get()
    if work is None or work.device.type == "cpu":
        return True
    try:
        return size <= torch.accelerator.get_memory_info(work.device)[0]
    except (RuntimeError, ValueError):
        return False


@contextmanager
def resident(*blocks: nn.Module) -> Iterator[bool]:
    """Their tensors are on the device, and stay the same objects. What is written to them or replaced comes back.

    It gives whether any had to move.
    """
    work = _work.get()
    if work is None:
        yield False
        return
    earlier = _tensors(blocks)
    moved = {key: tensor for key, tensor in earlier.items() if tensor.device != work.device}
    home = next((tensor.device for tensor in moved.values()), work.device)
    try:
        for key, tensor in moved.items():
            work.away[key] = _Away(tensor, tensor.data, None if tensor.is_inference() else write_count(tensor))
            _move(tensor, work.device)
        yield bool(moved)
    finally:
        _bring_back(work, [key for key in moved if key in work.away])
        for key, tensor in _tensors(blocks).items() if moved else ():
            if key not in earlier:
                _move(tensor, home)


def on_device(model: nn.Module) -> AbstractContextManager[None]:
    """Each call of a block runs there. So does one of another module that shares a weight with a resident block."""
    work = _work.get()
    if work is None:
        return nullcontext()
    blocks = find_blocks(model)
    within = {module for block in blocks for module in block.modules()}
    others = (module for module in model.modules() if within.isdisjoint(module.modules()))
    sharing = [module for module in others if any(id(p) in work.away for p in module._parameters.values())]

    return intercepted([*blocks, *sharing], functools.partial(_run, work.device))


def _run(device: torch.device, block: nn.Module, call: Any) -> Any:
    given = call.args, call.keywords
    home = next((tensor.device for tensor in tensors_in(given)), torch.device("cpu"))
    if _is_packed(block) or home == device:
        return call()
    args, kwargs = moved = _on(device, given)
    leaves, nesting = tree_flatten(moved)
    writes = [write_count(tensor) for tensor in tensors_in(moved)]
    with ExitStack() as stack:
        if stack.enter_context(_trained_on(device, block)) | stack.enter_context(resident(block)):
            stack.enter_context(_saved_on(home))
        if any(isinstance(module, nn.RNNBase) for module in block.modules()):
            stack.enter_context(torch.backends.cudnn.flags(enabled=False))  # it has no backward pass in eval mode
        output = _on(home, call.func(*args, **kwargs))
    now, its_nesting = tree_flatten(moved)
    if its_nesting != nesting or any(map(operator.is_not, now, leaves)):
        raise ConfigError(
            f"device: {type(block).__name__} changes a list or a dict that it is given; move the whole model"
        )
    for original, copy, count in zip(tensors_in(given), tensors_in(moved), writes, strict=False):
        if copy is not original and write_count(copy) != count:
            original.copy_(copy)
    return output


def _on(device: torch.device, value: Any) -> Any:
    """A packed sequence keeps its sizes on the CPU."""
    if isinstance(value, PackedSequence):
        return value.to(device)  # type: ignore[arg-type]
    if type(value) is tuple:
        return tuple(_on(device, part) for part in value)
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), value)


@contextmanager
def _trained_on(device: torch.device, block: nn.Module) -> Iterator[bool]:
    """Copies stand in for parameters that need gradients, so that those come home. It gives whether there are any."""
    trained = {p for p in block.parameters() if p.requires_grad and p.device != device and torch.is_grad_enabled()}
    copies = {p: p.to(device) for p in trained}
    slots = [(m._parameters, name, p) for m in block.modules() for name, p in m._parameters.items() if p in trained]
    try:
        for table, name, parameter in slots:
            table[name] = copies[parameter]  # type: ignore[assignment]
        yield bool(slots)
    finally:
        for table, name, parameter in slots:
            table[name] = parameter


def _saved_on(home: torch.device) -> AbstractContextManager[Any]:
    """What a backward pass needs of a block waits there. Frozen weights go back to their own memory."""

    def pack(tensor: Tensor) -> tuple[Tensor, torch.device]:
        base = base_of(tensor)
        if base is not None and base.dim() == 2 and tensor.is_set_to(base.T):  # as a linear layer saves its weight
            return home_of(base).detach().T.to(home), tensor.device
        return home_of(tensor).detach().to(home), tensor.device

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed[0].to(packed[1]))


def _is_packed(block: nn.Module) -> bool:
    """Our own kernels, on the CPU, are faster for it than torch's sparse ones."""
    return any(isinstance(module, PackedModule) for module in block.modules())


def _tensors(blocks: tuple[nn.Module, ...]) -> dict[int, Tensor]:
    own = (block for block in blocks if not _is_packed(block))
    return {id(tensor): tensor for block in own for tensor in (*block.parameters(), *block.buffers())}


def _move(tensor: Tensor, device: torch.device) -> None:
    with torch.inference_mode(tensor.is_inference()):
        tensor.data = tensor.data.to(device)


def _bring_back(work: _Work, keys: list[int]) -> None:
    for tensor, home, writes in map(work.away.pop, keys):
        with torch.inference_mode(tensor.is_inference()):
            if writes is None or writes != write_count(tensor):
                home.copy_(tensor.data)
            tensor.data = home
