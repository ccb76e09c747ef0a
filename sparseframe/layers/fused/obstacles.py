"""What keeps a module from being fused, whatever it computes."""

import torch
from torch import nn

from sparseframe.layers.convolution.layer import CompressedConvolution
from sparseframe.layers.fused.probing import is_linear
from sparseframe.layers.linear import CompressedLinear
from sparseframe.layers.low_precision.linear import LowPrecisionLinear
from sparseframe.layers.removed import RemovedLinear
from sparseframe.layers.sparse.linear import SparseLinear
from sparseframe.model import input_filters, layers, sharding
from sparseframe.model.compressed import all_filters
from sparseframe.model.packed import PackedModule

_OWN_LAYOUTS = "layouts:"


def obstacle(root: nn.Module) -> str | None:
    """The reason, if there is one."""
    for name, module in root.named_modules():
        reason = _own_obstacle(module)
        if reason is not None:
            return f"{name or 'it'} {reason}"
    return None


def tile_obstacle(root: nn.Module) -> str | None:
    """Why it can be fused only in a decoder's rows, which run on the layers' own kernels."""
    for name, module in root.named_modules():
        if all_filters(module):
            return f"{name or 'it'} has sparse inputs"
        if isinstance(module, LowPrecisionLinear) and module.precision.weights == "int4":
            return f"{name or 'it'} has int4 weights, whose own kernels are the fastest"
    return None


def _own_obstacle(module: nn.Module) -> str | None:
    filters = all_filters(module)
    is_built_in = len(filters) > len(input_filters.filters(module))
    if filters and (is_built_in or not is_linear(module) or any(each.threshold() is None for each in filters)):
        return "has sparse inputs"
    if isinstance(module, CompressedConvolution):  # which is no part of what is fused, as a dense one is not
        return None
    if isinstance(module, PackedModule) and not isinstance(module, LowPrecisionLinear | SparseLinear | RemovedLinear):
        return f"is a {type(module).__name__}, which has a kernel of its own"
    layout = module._asked[0] if isinstance(module, LowPrecisionLinear) else getattr(module, "_layout", None)
    if isinstance(module, CompressedLinear) and layout is not None and not layout.startswith(_OWN_LAYOUTS):
        return f'has the layout "{layout}", which has a kernel of its own'
    if (layers.is_linear(module) and not is_linear(module)) or torch.nn.utils.parametrize.is_parametrized(module):
        return "has a forward of its own"
    if isinstance(module, CompressedLinear | RemovedLinear):
        tensors = [module._like(), *([] if module.bias is None else [module.bias])]
    else:
        tensors = list(module.parameters(recurse=False))
    for tensor in tensors:
        if sharding.is_sharded(tensor) or tensor.layout != torch.strided:
            return "has a sharded or sparse parameter"
        if tensor.dtype != torch.float32 or not tensor.is_cpu:
            return f"works in {layers.dtype_name(tensor.dtype)} on {tensor.device}, not in float32 on the CPU"
    return None
