"""How much each layer's output has changed, on the inputs that it had before the steps."""

import functools
import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from sparseframe.model import layer_types, layers, structure
from sparseframe.model.batch import Batch, evaluating
from sparseframe.model.compressed import CompressedLayer, as_dense_layer
from sparseframe.model.decoding import with_decoder_inputs
from sparseframe.torch_private import tree_leaves

_BATCHES = 4


def output_errors(
    before: nn.Module, after: nn.Module, names: Collection[str], batches: Sequence[Batch]
) -> dict[str, float]:
    """The norm of the change over that of the output, for those of the named modules that are called as layers."""
    old, new = (dict(model.named_modules(remove_duplicate=False)) for model in (before, after))
    sums: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
    real: list[Any] = [None]

    def compare(name: str, _: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        expected, found = (_rows(each, real[0]) for each in (output, new[name](*args, **kwargs)))
        sums[name][0] += float((found - expected).square().sum())
        sums[name][1] += float(expected.square().sum())

    batches = with_decoder_inputs(before, batches[:_BATCHES])
    with ExitStack() as hooks, evaluating(after):
        for name in names:
            if name in old and name in new and _is_layer(old[name]) and _can_stand_in(new[name], old[name]):
                hooks.enter_context(old[name].register_forward_hook(functools.partial(compare, name), with_kwargs=True))
        for batch in batches:
            real[0] = batch.kwargs.get("attention_mask")
            batch.run(before)
    return {name: math.sqrt(change / norm) for name, (change, norm) in sums.items() if norm}


def _is_layer(module: nn.Module) -> bool:
    """Any other module may write to its arguments, such as a cache, and so cannot be called twice."""
    others = nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d, nn.Embedding, nn.EmbeddingBag
    return isinstance(module, (*others, CompressedLayer)) or bool(layer_types.built_in_weights(module))


def _can_stand_in(new: nn.Module, old: nn.Module) -> bool:
    """A rewritten graph keeps bare modules under the layers' names, and `shrink` changes their shapes."""
    shell = as_dense_layer(new)
    is_cut = layers.is_linear(shell) and shell.weight.shape != as_dense_layer(old).weight.shape
    return type(new).forward is not nn.Module.forward and not is_cut and not structure.computes_first_token(new)


def _rows(output: Any, attention_mask: Any) -> Tensor:
    first: Tensor = next(leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor))
    if first.is_nested:
        return torch.cat(first.unbind()).double()
    is_padded = isinstance(attention_mask, Tensor) and attention_mask.shape == first.shape[:-1]
    return (first[attention_mask.bool()] if is_padded else first).double()
