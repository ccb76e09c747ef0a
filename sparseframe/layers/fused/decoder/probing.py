"""Runs a hollow copy of a language model on a cache, and records what its parts do."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sparseframe.layers.fused.arguments import Arguments
from sparseframe.layers.fused.decoder.plan import Part, Source
from sparseframe.layers.fused.matching import spread_values
from sparseframe.layers.fused.plan import Projection
from sparseframe.layers.fused.probing import Filler, Matmul, Trace, is_linear
from sparseframe.model import key_values


class Probe:
    """One call, on `tokens` that follow made-up keys and values. `is_real` is the attention mask of both.

    `parts` are the calls of the modules beside the blocks, each with its result.
    """

    def __init__(
        self,
        model: Any,
        blocks: Sequence[nn.Module],
        heads: Sequence[tuple[int, int, int]],
        is_real: Tensor,
        length: int,
        positions: Tensor | None,
        filler: Filler | None = None,
    ) -> None:
        """`heads` has each attention's count of key heads, and the depths of its keys and values."""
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
        self.past = [(made_up(count, keys, 0), made_up(count, values, 1)) for count, keys, values in heads]
        self.cache = key_values.holding(self.past if self.seen else [])

        def output(number: int, shape: tuple[int, ...]) -> Tensor:
            """Logits are of all sizes, which brings out a cap."""
            return 1000 * spread_values(shape, generator) if has_ended else random(shape)

        has_ended: list[bool] = []
        self.trace = trace = Trace(model, filler or output)
        for module in beside_blocks(model, blocks):
            trace.copy_of[module].register_forward_hook(functools.partial(self._keep, module), with_kwargs=True)
        trace.copy_of[blocks[0]].register_forward_pre_hook(self._keep_input)
        trace.copy_of[blocks[-1]].register_forward_hook(lambda *_: has_ended.append(True))
        inputs = self._inputs(model, blocks, positions)
        self.output = trace.run(lambda copy: copy(**inputs, use_cache=True, return_dict=True))
        self.matmuls = {id(matmul.linear.holder): matmul for matmul in trace.matmuls}

    def input_of(self, projection: Projection) -> Tensor:
        return self.matmuls[id(projection.linear.holder)].input

    def output_of(self, projection: Projection) -> Tensor:
        rows = torch.tensor(projection.rows, device="cpu")
        return self.matmuls[id(projection.linear.holder)].output[..., rows]

    def _inputs(self, model: Any, blocks: Sequence[nn.Module], positions: Tensor | None) -> dict[str, Any]:
        mask = self.is_real.long()
        return {"input_ids": self.tokens, "attention_mask": mask, "position_ids": positions, "cache": self.cache}

    def _keep_input(self, block: nn.Module, args: Any) -> None:
        self.first_input = args[0].clone()

    def _keep(self, module: nn.Module, copy: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        arguments = Arguments(args, kwargs)
        sources = {k: self._source(leaf) for k, leaf in enumerate(arguments.leaves) if isinstance(leaf, Tensor)}
        self.parts.append((Part(module, arguments, sources), result))

    def _source(self, tensor: Tensor) -> Source:
        known: list[tuple[Source, Tensor]] = [
            ("tokens", self.tokens),
            ("positions", self.positions),
            ("positions", self.positions.expand_as(self.tokens)),
            ("position_row", self.positions[0]),
        ]
        return next((name for name, own in known if torch.equal(own, tensor)), "stream")


class SourceProbe(Probe):
    """Of a decoder whose cross-attentions have the made-up keys and values `source`, or else make their own.

    `blocks` has each one's input, output and matmuls.
    """

    def __init__(
        self,
        model: Any,
        blocks: Sequence[nn.Module],
        heads: Sequence[tuple[int, int, int]],
        is_real: Tensor,
        length: int,
        source_is_real: Tensor,
        filler: Filler | None = None,
    ) -> None:
        sequences, keys = source_is_real.shape
        generator = torch.Generator().manual_seed(1)
        self._random = functools.partial(torch.randn, generator=generator, dtype=torch.float32, device="cpu")
        self.source_is_real = source_is_real
        self.source = [
            (self._random(sequences, count, keys, depth), self._random(sequences, count, keys, value_depth))
            for count, depth, value_depth in heads
        ]
        self.blocks: list[tuple[Tensor, Tensor, list[Matmul]]] = []
        super().__init__(model, blocks, heads, is_real, length, None, filler)

    def _inputs(self, model: Any, blocks: Sequence[nn.Module], positions: Tensor | None) -> dict[str, Any]:
        for block in blocks:
            self.trace.copy_of[block].register_forward_hook(self._keep_block)
        states = self._random(*self.source_is_real.shape, model.get_output_embeddings().weight.shape[1])
        return {
            "decoder_input_ids": self.tokens,
            "decoder_attention_mask": self.is_real.long(),
            "attention_mask": self.source_is_real.long(),
            "encoder_outputs": (states,),
            "cache": key_values.with_source(self.cache, key_values.holding(self.source)),
        }

    def _keep_block(self, block: nn.Module, args: Any, result: Any) -> None:
        earlier = sum(len(matmuls) for _, _, matmuls in self.blocks)
        self.blocks.append((args[0], result if isinstance(result, Tensor) else result[0], self.trace.matmuls[earlier:]))


def around_blocks(model: nn.Module, blocks: Sequence[nn.Module]) -> list[nn.Module]:
    return [module for module in model.modules() if module is not blocks[0] and blocks[0] in module.modules()]


def beside_blocks(model: nn.Module, blocks: Sequence[nn.Module]) -> Iterator[nn.Module]:
    around = around_blocks(model, blocks)
    children = dict.fromkeys(child for module in around for child in module.children())
    return (child for child in children if child not in around and child not in blocks and not is_linear(child))
