"""Runs a hollow copy of a language model on a cache, and records what its parts do."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sparseframe.layers.fused.arguments import Arguments
from sparseframe.layers.fused.decoder.plan import Part, Source
from sparseframe.layers.fused.matching import spread_values
from sparseframe.layers.fused.plan import Attention, Projection
from sparseframe.layers.fused.probing import Trace, is_linear
from sparseframe.model import key_values


class Probe:
    """One call, on `tokens` that follow made-up keys and values. `is_real` is the attention mask of both.

    `parts` are the calls of the modules beside the blocks, each with its result.
    """

    def __init__(
        self,
        model: Any,
        blocks: Sequence[nn.Module],
        mixers: Sequence[Attention],
        is_real: Tensor,
        length: int,
        positions: Tensor | None,
    ) -> None:
        sequences, total = is_real.shape
        generator = torch.Generator().manual_seed(0)
        random = functools.partial(torch.randn, generator=generator, dtype=torch.float32, device="cpu")
        self.is_real = is_real
        self.seen = total - length
        self.tokens = torch.randint(model.config.vocab_size, (sequences, length), generator=generator, device="cpu")
        self.positions = torch.arange(self.seen, total, device="cpu")[None] if positions is None else positions
        self.parts: list[tuple[Part, Any]] = []
        self.first_input = torch.empty(0, device="cpu")

        made_up = functools.cache(lambda heads, depth, role: random(sequences, heads, self.seen, depth))
        self.past = [(made_up(m.key_heads, m.depth, 0), made_up(m.key_heads, m.value_depth, 1)) for m in mixers]
        self.cache = key_values.holding(self.past if self.seen else [])

        def output(number: int, shape: tuple[int, ...]) -> Tensor:
            """Logits are of all sizes, which brings out a cap."""
            return spread_values(shape, generator) if has_ended else random(shape)

        has_ended: list[bool] = []
        self.trace = trace = Trace(model, output)
        for module in beside_blocks(model, blocks):
            trace.copy_of[module].register_forward_hook(functools.partial(self._keep, module), with_kwargs=True)
        trace.copy_of[blocks[0]].register_forward_pre_hook(self._keep_input)
        trace.copy_of[blocks[-1]].register_forward_hook(lambda *_: has_ended.append(True))
        inputs = {"input_ids": self.tokens, "attention_mask": is_real.long(), "position_ids": positions}
        self.output = trace.run(lambda copy: copy(**inputs, cache=self.cache, use_cache=True, return_dict=True))
        self.matmuls = {id(matmul.linear.holder): matmul for matmul in trace.matmuls}

    def input_of(self, projection: Projection) -> Tensor:
        return self.matmuls[id(projection.linear.holder)].input

    def output_of(self, projection: Projection) -> Tensor:
        rows = torch.tensor(projection.rows, device="cpu")
        return self.matmuls[id(projection.linear.holder)].output[..., rows]

    def _keep_input(self, block: nn.Module, args: Any) -> None:
        self.first_input = args[0].clone()

    def _keep(self, module: nn.Module, copy: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        arguments = Arguments(args, kwargs)
        sources = {k: self._source(leaf) for k, leaf in enumerate(arguments.leaves) if isinstance(leaf, Tensor)}
        self.parts.append((Part(module, arguments, sources), result))

    def _source(self, tensor: Tensor) -> Source:
        known: dict[Source, Tensor] = {"tokens": self.tokens, "positions": self.positions}
        return next((name for name, own in known.items() if torch.equal(own, tensor)), "stream")


def around_blocks(model: nn.Module, blocks: Sequence[nn.Module]) -> list[nn.Module]:
    return [module for module in model.modules() if module is not blocks[0] and blocks[0] in module.modules()]


def beside_blocks(model: nn.Module, blocks: Sequence[nn.Module]) -> Iterator[nn.Module]:
    around = around_blocks(model, blocks)
    children = dict.fromkeys(child for module in around for child in module.children())
    return (child for child in children if child not in around and child not in blocks and not is_linear(child))
