"""Tells whether a model's results depend on what its blocks give at padded positions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sparseframe.layers.fused.plan import Linear
from sparseframe.layers.fused.probing import Trace, zero_outputs
from sparseframe.model import huggingface
from sparseframe.torch_private import tree_leaves

_LENGTHS = 16, 8  # of the two sequences; the second one's last half is padding, even after downsampling


def may_skip_padding(model: nn.Module, blocks: Sequence[nn.Module]) -> bool:
    """A transformers model around the blocks must show that it may. Other code cannot be run here, and is trusted."""
    around = (module for module in model.modules() if huggingface.is_model(module) and blocks[0] in module.modules())
    outermost = next(around, None)
    if outermost is None:
        return True
    try:
        inputs = huggingface.padded_example(outermost, _LENGTHS, _LENGTHS[0])
        usual, disturbed = (_outputs(outermost, chosen, inputs) for chosen in ((), blocks))
        return bool(usual) and all(torch.equal(*map(_read, pair)) for pair in zip(usual, disturbed, strict=True))
    except Exception:  # it takes other inputs
        return False


def _outputs(model: nn.Module, disturbed: Sequence[nn.Module], inputs: dict[str, Any]) -> list[Tensor]:
    trace = _Mixing(model, zero_outputs)
    for block in disturbed:
        trace.copy_of[block].register_forward_hook(_disturb_padding)
    return [leaf for leaf in tree_leaves(trace.run(lambda copy: copy(**inputs))) if isinstance(leaf, Tensor)]


def _disturb_padding(block: nn.Module, args: Any, result: Any) -> None:
    tokens = tree_leaves(result)[0]
    padding = tokens[1, (tokens.shape[1] + 1) // 2 :]
    padding += torch.randn(padding.shape, generator=torch.Generator().manual_seed(0), device="cpu")


def _read(output: Tensor) -> Tensor:
    """Users leave out the padding's vectors. Scores over the positions, as for an answer's start, are read whole."""
    has_vectors = output.dim() == 3 and output.shape[:2] == (len(_LENGTHS), _LENGTHS[0])
    return output[1, : _LENGTHS[1]] if has_vectors else output


class _Mixing(Trace):
    """Each output of a hollow layer depends on its token's input."""

    def _hollow(self, linear: Linear, input: Tensor, inputs: int, outputs: int) -> Tensor:
        features = torch.arange(outputs, device="cpu") % inputs
        return (input[..., features] + input.mean(-1, keepdim=True)) / 4
