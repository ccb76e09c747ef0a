"""Sets a tensor to zero outside its mask at the speed of memory, which `masked_fill_` is far from on the CPU."""

import functools
from typing import Any

import torch
from torch import Tensor

from sparseframe.host.switches import uses_kernels

_WORTH_COMPILING = 2**18  # values
_BYTES_PER_TASK = 2**18


def zero_outside(tensor: Tensor, mask: Tensor) -> None:
    """In place. Infinity and NaN outside the mask become zero too."""
    if not _suits_kernel(tensor, mask):
        tensor.masked_fill_(~mask.to(tensor.device), 0)
        return
    from sparseframe.kernels import thread_count

    run = _kernel(tensor.element_size()).job(-(-tensor.nbytes // _BYTES_PER_TASK), thread_count(), 0)
    run(tensor.data_ptr(), mask.data_ptr(), tensor.numel())
    torch.autograd.graph.increment_version(tensor)


def _suits_kernel(tensor: Tensor, mask: Tensor) -> bool:
    return (
        type(tensor) is type(mask) is Tensor
        and tensor.numel() >= _WORTH_COMPILING
        and (tensor.shape, tensor.device.type, tensor.layout) == (mask.shape, "cpu", torch.strided)
        and (mask.is_cpu and mask.dtype == torch.bool and tensor.is_floating_point())
        and (tensor.is_contiguous() and mask.is_contiguous())
        and uses_kernels()
    )


@functools.cache
def _kernel(size: int) -> Any:
    from numba import types

    from sparseframe.kernels import Bytes, Floats, Kernel

    integers = types.CPointer(types.Integer(f"int{8 * size}"))

    def zero_values(task: int, scratch: Floats, values: integers, mask: Bytes, count: int) -> None:  # type: ignore[valid-type]
        first = task * (_BYTES_PER_TASK // size)
        for k in range(first, min(count, first + _BYTES_PER_TASK // size)):
            values[k] &= -1 if mask[k] else 0  # type: ignore[index]

    return Kernel(zero_values)
