"""Large matmuls in float32, where torch's default is slow. MKL leaves the AVX-512 of AMD's processors unused.

oneDNN is good for few rows only. It compiles a megabyte of code for each new shape, and keeps a thousand of those.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sparseframe.host.switches import uses_kernels
from sparseframe.torch_private import onednn_linear

_LEAST_WORK = 2**22  # multiplications
_MANY_ROWS = 64
_UPCAST_AT_ONCE = 2**24  # weights
HAS_FAST_MKL = torch.backends.mkl.is_available() and "Intel" in torch.cpu.get_capabilities().get("cpu_name", "")
_HAS_AVX512 = bool(torch.cpu.get_capabilities().get("avx512_f"))
_MKL_FILLS_VECTORS = HAS_FAST_MKL or (torch.backends.mkl.is_available() and not _HAS_AVX512)


def matmul(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`, outside autograd."""
    has_many_rows = x.shape[:-1].numel() >= _MANY_ROWS
    is_copied = HAS_FAST_MKL and not weight.is_contiguous()  # by oneDNN, which made a backward pass a fifth slower
    if x.dtype != torch.float32 or is_copied or (_MKL_FILLS_VECTORS and has_many_rows) or not _suits(x, weight, bias):
        return nn.functional.linear(x, weight, bias)
    if has_many_rows and _HAS_AVX512 and uses_kernels():
        from sparseframe.kernels.dense import dense_matmul

        return dense_matmul(x, weight, bias)
    return onednn_linear(x, weight, bias, "none", [], "")  # type: ignore[no-any-return]


class FastMatmuls(TorchFunctionMode):
    """Sends the matmuls of linear layers to `matmul`, with their gradients.

    Like any mode, it also keeps torch's transformer layers off their fused path, which hides the layers' inputs.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is nn.functional.linear and not kwargs and _suits(*args):
            return _linear(*args)
        if func is torch.addmm and not kwargs and len(args) == 3 and _suits(args[1], args[2].T, args[0]):  # GPT-2
            return _linear(args[1], args[2].T, args[0])
        return func(*args, **kwargs or {})


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Most processors have no fast matmuls in half precision. A large weight is copied in bands."""
    is_copied = weight.dtype != torch.float32 or 0 in weight.stride()
    if is_copied and weight.numel() > _UPCAST_AT_ONCE and len(weight) > 1:
        biases = [None, None] if bias is None else bias.chunk(2)
        return torch.cat([_linear(x, *own) for own in zip(weight.chunk(2), biases, strict=True)], -1)
    return _Linear.apply(x.float(), weight.float(), None if bias is None else bias.float()).to(x.dtype)  # type: ignore[no-any-return, no-untyped-call]


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return matmul(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs = ctx.needs_input_grad
        rows = grad.reshape(-1, grad.shape[-1])
        return (
            matmul(grad, weight.T) if needs[0] else None,
            matmul(rows.T, x.reshape(-1, x.shape[-1]).T) if needs[1] else None,
            rows.sum(0) if needs[2] else None,
        )


def _suits(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    return (
        all(
            type(t) in (Tensor, nn.Parameter) and t.is_cpu and (t.dtype, t.layout) == (x.dtype, torch.strided)
            for t in (x, weight, weight if bias is None else bias)
        )
        and x.dtype in (torch.float32, torch.bfloat16, torch.float16)
        and not x.is_nested
        and x.dim() >= weight.dim() == 2
        and x.shape[-1] == weight.shape[1]
        and (bias is None or (bias.shape == weight.shape[:1] and bias.is_contiguous()))
        and x.numel() * len(weight) >= _LEAST_WORK
        and onednn_linear is not None
        and not torch.is_autocast_enabled("cpu")
    )
