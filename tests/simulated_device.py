"""A stand-in for an Apple GPU. Its tensors are ordinary ones with a marked storage, under a real device's rules."""

import gc
import weakref
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

DEVICE, CPU = torch.device("mps", 0), torch.device("cpu")
aten = torch.ops.aten
_INDEXING = {aten.index.Tensor, aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default}
_there = weakref.WeakSet()
_to = Tensor.to


def is_there(tensor):
    with torch._C.DisableTorchFunction():
        return isinstance(tensor, Tensor) and tensor.layout == torch.strided and tensor.untyped_storage() in _there


def _marked(tensor, there):
    with torch._C.DisableTorchFunction():
        if there and tensor.dtype == torch.float64:
            raise TypeError("this device has no float64")
        (_there.add if there else _there.discard)(tensor.untyped_storage())
    return tensor


class _Transfer(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, there):
        ctx.there = there
        return _marked(tensor.clone(), there)

    @staticmethod
    def backward(ctx, gradient):
        return _marked(gradient.clone(), not ctx.there), None


def _moved(tensor, *args, **kwargs):
    if args and isinstance(args[0], Tensor):
        args = args[0].device, args[0].dtype
    device = kwargs.pop("device", None)
    if args and isinstance(args[0], str | torch.device):
        device, *args = args
    there = is_there(tensor) if device is None else torch.device(device).type == DEVICE.type
    if there == is_there(tensor):
        return _to(tensor, *args, **kwargs) if args or kwargs else tensor
    return (
        _Transfer.apply(_to(tensor, CPU, *args, **kwargs), True)
        if there
        else _to(_Transfer.apply(tensor, False), CPU, *args, **kwargs)
    )


class _Factories(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        device = (kwargs or {}).get("device")
        if device is None or torch.device(device).type == "meta":
            return func(*args, **kwargs or {})
        there = torch.device(device).type == DEVICE.type
        args = [_moved(each, CPU) if is_there(each) and not there else each for each in args]
        result = func(*args, **kwargs | {"device": CPU})
        return _marked(result.clone() if any(result is each for each in args) else result, there)


class Device(TorchDispatchMode):
    """It measures the work of matmuls and convolutions in each place, and the most weights that were there."""

    def __init__(self, watched):
        super().__init__()
        self.work = {False: 0, True: 0}
        self.most_weights = 0
        self._watched = watched

    def held(self):
        """The bytes that are there now."""
        gc.collect()
        return sum(storage.nbytes() for storage in _there)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        given = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        if func is aten.copy_.default:
            given = given[:1]
        elif func in _INDEXING and is_there(args[0]):
            given = [args[0], *args[2:3]]
        there = any(map(is_there, given))
        if there and any(each.dim() and not is_there(each) for each in given):
            raise RuntimeError(f"{func} got tensors on two devices")
        if there and func._schema.is_mutable and given and not is_there(given[0]):
            raise RuntimeError(f"{func} would write to the CPU")
        result = func(*args, **kwargs or {})
        if func.overloadpacket in (aten.mm, aten.addmm, aten.bmm, aten.convolution):
            self.work[there] += result.numel() * given[-1].shape[0]
            self.most_weights = max(self.most_weights, sum(each.numel() for each in self._watched if is_there(each)))
        for each in tree_leaves(result) if there else ():
            if isinstance(each, Tensor):
                _marked(each, True)
        return result


@contextmanager
def simulated(watched=(), free=2**40):
    def numpy(tensor, real=Tensor.numpy, **options):
        if is_there(tensor):
            raise TypeError("NumPy cannot read this device")
        return real(tensor, **options)

    real_device = torch._C.TensorBase.device.__get__
    attributes = {
        "device": property(lambda tensor: DEVICE if is_there(tensor) else real_device(tensor)),
        "is_cpu": property(lambda tensor: tensor.device == CPU),
        "is_mps": property(is_there),
        "to": _moved,
        "cpu": lambda tensor: _moved(tensor, CPU),
        "numpy": numpy,
    }
    with ExitStack() as stack:
        for name, value in attributes.items():
            stack.enter_context(mock.patch.object(Tensor, name, value))
        stack.enter_context(mock.patch.object(torch.accelerator, "get_memory_info", lambda device: (free, 2**40)))
        stack.enter_context(_Factories())
        yield stack.enter_context(Device(list(watched)))
