"""Finds the plan of a decoder that also attends to an encoder's output, from hollow steps on filled caches.

Its blocks are not among the fused ones, so they are recognised here too.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from sparseframe.layers.fused.decoder.plan import CausalAttention, Plan, Scaling
from sparseframe.layers.fused.decoder.probing import Probe, SourceProbe
from sparseframe.layers.fused.decoder.recognition import NEW, PAST, first_that, hollow, tables_for, visible
from sparseframe.layers.fused.matching import Matcher, find_norms, whole
from sparseframe.layers.fused.obstacles import obstacle
from sparseframe.layers.fused.plan import Attention, CrossAttention, Norm, Projection, Sublayer
from sparseframe.layers.fused.probing import Matmul, zero_outputs
from sparseframe.layers.fused.recognition import Unrecognised
from sparseframe.layers.fused.reference import ended, is_close, normalized
from sparseframe.model import key_values

_SOURCE = 7  # tokens of a probe
_RESULTS = {"logits", "cache", "encoder_last_hidden_state"}


def recognise_with_source(model: Any, blocks: Sequence[nn.Module], horizon: int) -> Plan:
    for block in blocks:
        if reason := obstacle(block):
            raise Unrecognised(reason)
    everything = torch.ones(1, horizon, dtype=torch.bool, device="cpu")
    padded = torch.arange(PAST + NEW, device="cpu") >= torch.tensor([[0], [2]], device="cpu")
    source = torch.arange(_SOURCE, device="cpu") < torch.tensor([[_SOURCE], [3]], device="cpu")
    first = SourceProbe(model, blocks, [], everything[:, :1], 1, source[:1])
    heads = [(keys.shape[1], keys.shape[3], values.shape[3]) for keys, values in key_values.held(first.cache)]
    probe = functools.partial(SourceProbe, model, blocks, heads)

    scores = probe(everything, 1, source[:1], zero_outputs).trace.softmaxes[::2]
    biases = [None if each.bias is None or not each.bias.any() else each.bias[0, :, 0].clone() for each in scores]
    plan = _guessed(model, blocks, short := probe(padded, NEW, source), biases, horizon)
    for each in short, probe(everything, NEW, source[:1]):
        _check(plan, each)
    return plan


@attrs.frozen(eq=False)
class _BlockMatcher(Matcher):
    """For the block of that `number`, whose self-attention has the `position_bias`."""

    probe: SourceProbe
    number: int
    position_bias: Tensor | None

    def _attentions(self, inputs: list[Matmul], width: int) -> Iterator[tuple[Any, Tensor]]:
        _, heads, _, depth = self.probe.past[self.number][0].shape
        if any(matmul.output.shape[-1] != heads * depth for matmul in inputs):
            return
        mixers: list[Attention | CrossAttention] = []
        for scale in depth**-0.5, 1.0:
            sizes: dict[str, Any] = {"heads": heads, "scale": scale}
            if len(inputs) == 1:
                mixers += [CrossAttention(query=whole(inputs[0]), **sizes, is_masked=each) for each in (True, False)]
            for query, key, value in itertools.permutations(map(whole, inputs)) if len(inputs) == 3 else ():
                mixers.append(Attention(query=query, key=key, value=value, **sizes, rotary=None))
        yield from ((mixer, _mixed(self.probe, self.number, mixer, self.position_bias)) for mixer in mixers)


def _guessed(
    model: Any, blocks: Sequence[nn.Module], probe: SourceProbe, biases: Sequence[Tensor | None], horizon: int
) -> Plan:
    generator = torch.Generator().manual_seed(0)
    width = probe.first_input.shape[-1]
    transforms = {function: (function, floats) for function, floats in probe.trace.transforms}

    def norms_of(modules: Any) -> list[Norm]:
        copies = [probe.trace.copy_of[module] for module in modules]
        return find_norms([transforms[copy] for copy in copies if copy in transforms], width, generator)

    sublayers: list[Sublayer] = []
    attentions = []
    for number, (block, (x, y, matmuls)) in enumerate(zip(blocks, probe.blocks, strict=True)):
        inner = norms_of(block.modules())
        no_bias = x.new_zeros(())
        matcher = _BlockMatcher(probe.trace, x, y, no_bias, (), (), lambda _: inner, probe, number, biases[number])  # noqa: B023
        own = next(matcher.ways(x, matmuls, None), [])
        kinds = [type(each.mixer) for each in own]
        if kinds[:2] != [Attention, CrossAttention] or len(own) != 3 or not all(each.is_residual for each in own):
            raise Unrecognised("its blocks are not those of a usual decoder")
        sublayers += own
        attentions.append(CausalAttention(mixer=own[0].mixer, window=horizon, angles=None, bias=biases[number]))  # type: ignore[arg-type]

    norms = [None, *norms_of(part.module for part, _ in probe.parts if "stream" in part.sources.values())]
    scalings = Scaling(), Scaling(width**0.5)
    (embedding, _), (position_table, _), scaling, first_norm = first_that(
        itertools.product(tables_for(probe, "tokens"), [(None, 0), *tables_for(probe, "positions")], scalings, norms),
        lambda each: is_close(normalized(each[2](each[0][1]) + each[1][1], each[3]), probe.first_input),
        "its embeddings",
    )
    head = model.get_output_embeddings()
    norms += [attrs.evolve(n, weight=n.weight * width**-0.5, bias=n.bias * width**-0.5) for n in norms if n]
    x = probe.blocks[-1][1]
    return Plan(
        embedding=embedding,
        embedding_scaling=scaling,
        position_table=position_table,
        first_norm=first_norm,
        rotaries=(),
        sublayers=tuple(sublayers),
        attentions=tuple(attentions),
        norm=first_that(norms, lambda n: is_close(normalized(x, n), probe.matmuls[id(head)].input), "its last norm"),
        head=head,
        logit_scaling=Scaling(),
        output_type=type(probe.output),
        horizon=horizon,
    )


def _check(plan: Plan, probe: SourceProbe) -> None:
    holders = [each.linear.holder for sublayer in plan.sublayers for each in sublayer.projections()]
    if not set(probe.output) <= _RESULTS or len(probe.trace.matmuls) != len(holders) + 1:
        raise Unrecognised("it has other layers than its blocks and its head, or returns more than logits and a cache")
    for what, ours, theirs in _replayed(plan, probe):
        if not is_close(ours, theirs):
            raise Unrecognised(f"the fused kernels do not reproduce {what}")


def _replayed(plan: Plan, probe: SourceProbe) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Each value that the plan gives, beside what the model gave."""
    x = hollow(plan, probe).inputs(probe.tokens, probe.positions)[0]
    yield "its embeddings", x, probe.first_input
    for k, sublayer in enumerate(plan.sublayers):
        number = k // 3
        yield "the order of its blocks", normalized(x, sublayer.before), probe.input_of(sublayer.projections()[0])
        if isinstance(mixer := sublayer.mixer, Attention | CrossAttention):
            yield (
                "its attention",
                _mixed(probe, number, mixer, plan.attentions[number].bias),
                probe.input_of(sublayer.output),
            )
        if isinstance(mixer, Attention):
            for ours, theirs in zip(_cached(probe, number, mixer), key_values.held(probe.cache)[number], strict=True):
                yield "its cache", ours, theirs
        x = ended(x, probe.output_of(sublayer.output), sublayer)
    last = probe.matmuls[id(plan.head)]
    yield "its last norm", normalized(x, plan.norm), last.input
    yield "its logits", last.output, probe.output.logits


def _mixed(probe: SourceProbe, number: int, mixer: Attention | CrossAttention, position_bias: Tensor | None) -> Tensor:
    query = _by_head(probe, mixer, mixer.query)
    mask: Tensor | None
    if isinstance(mixer, CrossAttention):
        keys, values = probe.source[number]
        mask = probe.source_is_real[:, None, None, :] if mixer.is_masked else None
    else:
        keys, values = _cached(probe, number, mixer)
        mask = visible(probe.is_real, query.shape[2], keys.shape[2])
        if position_bias is not None:
            numbers = torch.arange(keys.shape[2], device="cpu")
            distances = (numbers[probe.seen :, None] - numbers).clamp(min=0)
            mask = position_bias[:, -1 - distances].where(mask, -torch.inf)
    mixed = nn.functional.scaled_dot_product_attention(query, keys, values, mask, scale=mixer.scale)
    return mixed.transpose(1, 2).flatten(2)


def _cached(probe: Probe, number: int, mixer: Attention) -> list[Tensor]:
    new = (_by_head(probe, mixer, projection) for projection in (mixer.key, mixer.value))
    return [torch.cat(pair, 2) for pair in zip(probe.past[number], new, strict=True)]


def _by_head(probe: Probe, mixer: Attention | CrossAttention, projection: Projection) -> Tensor:
    return torch.unflatten(probe.output_of(projection), 2, (mixer.heads, -1)).transpose(1, 2)
