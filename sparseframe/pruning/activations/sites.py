"""Chooses the layers whose inputs are sparsified."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn

from sparseframe.errors import ConfigError
from sparseframe.layers.convolution.layer import CompressedConvolution
from sparseframe.layers.linear import any_matrix
from sparseframe.layers.low_precision.linear import LowPrecisionLinear
from sparseframe.layers.sparse.linear import SparseLinear
from sparseframe.layers.sparse_inputs.linear import ColumnLinear
from sparseframe.model import layer_types, layers
from sparseframe.model.compressed import as_dense_layer
from sparseframe.model.reports import LayerReport, skip_reasons
from sparseframe.model.selection import Candidate, Globs, select, skipped_by_default, weight_problem
from sparseframe.pruning.activations.trial import Site


def plan_sites(model: nn.Module, include: Globs, exclude: Globs) -> dict[str, Site | str]:
    """For each layer's name, its site or the reason why it is skipped. Raises `ConfigError` if there is no site."""
    candidates = select(model, include, exclude)
    special = skipped_by_default(model)
    unseen = {module.out_proj for module in model.modules() if isinstance(module, nn.MultiheadAttention)}
    plan = {c.name: _reason(c, special, unseen) or _site(c) for c in candidates}
    require_some(plan)
    return plan


def require_some(plan: Mapping[str, Site | str]) -> None:
    skipped = [LayerReport(name=name, action="skipped", note=why) for name, why in plan.items() if isinstance(why, str)]
    if len(skipped) == len(plan):
        reasons = skip_reasons(skipped) or "the model has no linear layer"
        raise ConfigError(f"there is no layer whose input can be sparsified: {reasons}")


def _reason(candidate: Candidate, special: Mapping[nn.Module, str], unseen: Collection[nn.Module]) -> str | None:
    module = candidate.module
    is_convolution = isinstance(module, (*layer_types.CONVOLUTIONS, CompressedConvolution))
    if candidate.left_out:
        return candidate.left_out
    if isinstance(module, ColumnLinear):
        return "compress has built its earlier filter into it"
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return "an embedding"
    if candidate.slot.name != "weight" or not (layers.is_linear(module) or is_convolution or _is_sparse(module)):
        return f"{type(module).__name__} is neither a linear layer nor a convolution"
    if module in unseen:
        return "MultiheadAttention reads its weight directly"
    if not candidate.asked_for and (is_convolution or module in special):
        return f"{special.get(module, 'a convolution, which would get no faster')}; name it in include to sparsify it"
    return None if _is_sparse(module) or isinstance(module, CompressedConvolution) else weight_problem(candidate.slot)


def _site(candidate: Candidate) -> Site:
    module: Any = candidate.module
    if isinstance(module, LowPrecisionLinear):
        return Site(candidate.name, module, -1, any_matrix(module).float().norm(dim=0).cpu(), module.weight.numel())
    if _is_sparse(module):
        rows = module.out_features
        columns = module.in_features
        squares = torch.zeros(columns, dtype=torch.float64, device=module.values.device)
        squares.index_add_(0, module._flat_indices() % columns, module.values.detach().double().square())
        return Site(candidate.name, module, -1, squares.sqrt().float().cpu(), rows * columns)
    weight = module.weight.detach()
    axes = layer_types.weights_of(as_dense_layer(module))["weight"].axes(weight)
    by_group = axes.ordered(weight).reshape(axes.groups, -1, weight.shape[axes.inputs])
    norms = torch.linalg.vector_norm(by_group, dim=1, dtype=torch.promote_types(weight.dtype, torch.float32))
    return Site(candidate.name, module, 1 - weight.dim(), norms.flatten().float().cpu(), weight.numel())


def _is_sparse(module: nn.Module) -> bool:
    return isinstance(module, SparseLinear | LowPrecisionLinear)
