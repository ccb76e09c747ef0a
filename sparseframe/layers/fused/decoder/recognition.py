"""Finds the plan of a language model, and checks it against hollow runs of the model's own forward."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import attrs
import torch
from torch import Tensor, nn

from sparseframe.errors import describe
from sparseframe.host.registry import default_registry
from sparseframe.host.specs import LayoutHandler
from sparseframe.layers.fused.decoder.plan import AngleTable, CausalAttention, Part, Plan, Scaling
from sparseframe.layers.fused.decoder.probing import Probe, around_blocks
from sparseframe.layers.fused.matching import find_norms
from sparseframe.layers.fused.obstacles import obstacle
from sparseframe.layers.fused.plan import MASKED, Attention, Sublayer, side_by_side
from sparseframe.layers.fused.probing import Softmax, Transform
from sparseframe.layers.fused.recognition import Unrecognised
from sparseframe.layers.fused.reference import capped, ended, is_close, normalized, turned
from sparseframe.layers.sparse.linear import SparseLinear
from sparseframe.model import key_values

_Found = TypeVar("_Found")
_FIRST_HORIZON = 512
_NO_TABLE: tuple[Any, Any] = None, 0
NEW, PAST, _PADDING = 3, 6, 2  # tokens of a probe


def horizon_for(model: Any, tokens: int) -> int:
    """The length to probe at, for calls that reach that many tokens."""
    horizon: int = next(each for each in (_FIRST_HORIZON << k for k in itertools.count()) if each >= tokens)
    limits = (getattr(model.config, name, None) for name in ("max_position_embeddings", "max_target_positions"))
    limit: int = next(filter(None, limits), horizon)
    return min(horizon, limit) if tokens <= limit else horizon


@torch.no_grad()
def recognise_decoder(model: Any, blocks: Sequence[nn.Module], sublayers: Sequence[Sublayer], horizon: int) -> Plan:
    """`sublayers` are those of all the `blocks`. Raises `Unrecognised`."""
    try:
        _check_parts(model, blocks)
        if horizon < PAST + NEW:
            raise Unrecognised("it takes too few tokens")
        if model.config.is_encoder_decoder:
            from sparseframe.layers.fused.decoder.crossing import recognise_with_source

            return recognise_with_source(model, blocks, horizon)
        return _recognised(model, blocks, sublayers, horizon)
    except Unrecognised:
        raise
    except Exception as error:  # the model takes, keeps or returns something quite different
        raise Unrecognised(f"a probe failed with {describe(error)}") from error


def _check_parts(model: Any, blocks: Sequence[nn.Module]) -> None:
    around = [module for module in around_blocks(model, blocks) if not isinstance(module, nn.ModuleList)]
    if not all(type(module).forward.__module__.startswith("transformers.") for module in around):
        raise Unrecognised("its forward is not one of transformers")
    if reason := obstacle(model.get_output_embeddings()):
        raise Unrecognised(f"its head cannot be fused: {reason}")
    of_torch = {spec.name for spec in default_registry().offers(LayoutHandler).values() if spec.torch_layout}
    for name, module in model.named_modules():
        if isinstance(module, SparseLinear) and module.layout in of_torch:
            raise Unrecognised(f'{name} has the layout "{module.layout}", whose kernels need Python between them')


def _recognised(model: Any, blocks: Sequence[nn.Module], sublayers: Sequence[Sublayer], horizon: int) -> Plan:
    if not all(sublayer.is_residual for sublayer in sublayers):
        raise Unrecognised("its blocks are not those of a usual decoder")

    mixers = [each.mixer for each in sublayers if isinstance(each.mixer, Attention)]
    probe = functools.partial(Probe, model, blocks, [(m.key_heads, m.depth, m.value_depth) for m in mixers])
    longest = probe(torch.ones(1, horizon, dtype=torch.bool, device="cpu"), NEW, None)
    plan = _guessed(model, longest, tuple(sublayers), mixers, horizon)
    is_real = torch.arange(PAST + NEW, device="cpu") >= torch.tensor([[0], [_PADDING]], device="cpu")
    positions = (is_real.cumsum(1) - 1)[:, PAST:]
    for each in longest, probe(is_real, NEW, positions), probe(is_real, PAST + NEW, None):
        _check(plan, each)
    return plan


def visible(is_real: Tensor, queries: int, window: int) -> Tensor:
    """(sequences, 1, queries, keys), for the last `queries` of the tokens."""
    keys = torch.arange(is_real.shape[1], device="cpu")
    distances = keys[-queries:, None] - keys
    return (distances >= 0) & (distances < window) & is_real[:, None, None, :]


def _guessed(
    model: Any, probe: Probe, sublayers: tuple[Sublayer, ...], mixers: Sequence[Attention], horizon: int
) -> Plan:
    head = model.get_output_embeddings()
    holders = {id(each.linear.holder) for sublayer in sublayers for each in sublayer.projections()} | {id(head)}
    if probe.matmuls.keys() != holders or len(probe.trace.matmuls) != len(holders):
        raise Unrecognised("it has other linear layers than its blocks and its head, or calls some twice")
    if len(probe.trace.softmaxes) != len(mixers) or len(key_values.held(probe.cache)) != len(mixers):
        raise Unrecognised("its cache is not one of keys and values for each attention")

    numbers = [value for value in vars(model.config).values() if type(value) in (int, float) and value > 0]
    factors = [Scaling(factor) for factor in (1, *numbers, *(1 / number for number in numbers))]
    tables = {source: tables_for(probe, source) for source in ("tokens", "positions")}
    (embedding, _), (position_table, _), embedding_scaling = first_that(
        itertools.product(tables["tokens"], [_NO_TABLE, *tables["positions"]], factors),
        lambda each: is_close(each[2](each[0][1]) + each[1][1], probe.first_input),
        "its embeddings",
    )
    rotaries = [(part, result) for part, result in probe.parts if isinstance(result, tuple) and len(result) == 2]
    rotaries = [(part, result) for part, result in rotaries if set(part.sources.values()) == {"stream", "positions"}]
    attentions = [
        _attention(probe, number, mixer, [result for _, result in rotaries]) for number, mixer in enumerate(mixers)
    ]

    last = probe.matmuls[id(head)]
    x = functools.reduce(lambda x, each: ended(x, probe.output_of(each.output), each), sublayers, probe.first_input)
    norms = find_norms(_last_transforms(probe), x.shape[-1], torch.Generator().manual_seed(0))
    scalings = [*factors, *(Scaling(cap=number) for number in numbers)]
    return Plan(
        embedding=embedding,
        embedding_scaling=embedding_scaling,
        position_table=position_table,
        rotaries=tuple(_tabled(part, probe, horizon) for part, _ in rotaries),
        sublayers=sublayers,
        attentions=tuple(attentions),
        norm=first_that([None, *norms], lambda norm: is_close(normalized(x, norm), last.input), "its last norm"),
        head=head,
        logit_scaling=first_that(scalings, lambda each: is_close(each(last.output), probe.output.logits), "its logits"),
        output_type=type(probe.output),
        horizon=horizon,
    )


def tables_for(probe: Probe, source: str) -> list[tuple[Any, Any]]:
    """The parts that look up a vector for each token, or for each position."""
    found = [(part, result) for part, result in probe.parts if _looks_up(part, source)]
    sequences, *shape = probe.first_input.shape
    shapes = [sequences, *shape], [1, *shape], shape
    return [(part, result) for part, result in found if list(getattr(result, "shape", ())) in shapes]


def _looks_up(part: Part, source: str) -> bool:
    """A table of positions may get the tokens too, for their shape."""
    sources = {"positions" if each == "position_row" else each for each in part.sources.values()}
    return sources in ({source}, {"tokens", source})


def _tabled(part: Part, probe: Probe, horizon: int) -> Part | AngleTable:
    """Some scale their frequencies by the length of the text."""
    angles = functools.partial(_copied(part, probe), stream=probe.first_input)
    positions = torch.arange(horizon, device="cpu")[None]
    few, every = (torch.cat(angles(positions=each)) for each in (positions[:, :PAST], positions))
    return AngleTable(every) if torch.equal(few, every[:, :PAST]) and every.dim() == 3 else part


def _last_transforms(probe: Probe) -> list[Transform]:
    copies = {probe.trace.copy_of[part.module] for part, _ in probe.parts if "stream" in part.sources.values()}
    return [transform for transform in probe.trace.transforms if transform[0] in copies]


def _attention(probe: Probe, number: int, mixer: Attention, angles: Sequence[Sequence[Tensor]]) -> CausalAttention:
    keys = key_values.held(probe.cache)[number][0][:, :, probe.seen :]
    fitting = [k for k, own in enumerate(angles) if mixer.rotary and own[0].shape[1:] == (NEW, mixer.rotary.turned)]
    chosen = first_that(
        fitting if mixer.rotary else [None],
        lambda k: is_close(_heads(probe, mixer, () if k is None else angles[k])[1], keys),
        "the keys in its cache",
    )
    return CausalAttention(mixer=mixer, window=_window(probe.trace.softmaxes[number]), angles=chosen)


def _window(softmax: Softmax) -> int:
    """The count of keys that the last query sees."""
    bias = softmax.bias
    return softmax.shape[-1] if bias is None else int((bias.flatten(0, -2)[-1] > MASKED).sum())


def _heads(probe: Probe, mixer: Attention, angles: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """The queries, keys and values that attention gets."""
    counts = (mixer.query, mixer.heads), (mixer.key, mixer.key_heads), (mixer.value, mixer.key_heads)
    query, key, value = (probe.output_of(own).unflatten(2, (count, -1)).transpose(1, 2) for own, count in counts)
    query = turned(normalized(query, mixer.query_norm), mixer.rotary, angles)
    return query, turned(normalized(key, mixer.key_norm), mixer.rotary, angles), value


def _check(plan: Plan, probe: Probe) -> None:
    is_real = probe.is_real[:, probe.seen :]
    if set(probe.output) != {"logits", "cache"} or probe.output.cache is not probe.cache:
        raise Unrecognised("it returns more than logits and a cache")
    for what, ours, theirs in _replayed(plan, probe):
        if ours.shape != theirs.shape or not is_close(ours[is_real], theirs[is_real]):
            raise Unrecognised(f"the fused kernels do not reproduce {what}")


def _replayed(plan: Plan, probe: Probe) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Each value that the plan gives, beside what the model gave. Both are by sequence and token."""
    x, angles = hollow(plan, probe).inputs(probe.tokens, probe.positions)
    yield "its embeddings", x, probe.first_input
    attentions = zip(plan.attentions, probe.past, key_values.held(probe.cache), strict=True)
    for group in side_by_side(plan.sublayers):
        source = x
        for sublayer in group:
            read = probe.input_of(sublayer.projections()[0])
            yield "the order of its blocks", normalized(source, sublayer.before), read
            if isinstance(mixer := sublayer.mixer, Attention):
                attention, past, held = next(attentions)
                query, *new = _heads(probe, mixer, () if attention.angles is None else angles[attention.angles])
                for ours, theirs in zip(new, held, strict=True):
                    yield "its cache", ours.transpose(1, 2), theirs[:, :, probe.seen :].transpose(1, 2)
                keys, values = (torch.cat(pair, 2) for pair in zip(past, new, strict=True))
                mask = visible(probe.is_real, x.shape[1], attention.window)
                keys, values = (each.repeat_interleave(mixer.heads // mixer.key_heads, 1) for each in (keys, values))
                scores = capped(query @ keys.mT * mixer.scale, mixer.cap)
                mixed = scores.where(mask, -torch.inf).softmax(-1) @ values
                yield "its attention", mixed.transpose(1, 2).flatten(2), probe.input_of(sublayer.output)
            x = ended(x, probe.output_of(sublayer.output), sublayer)
    last = probe.matmuls[id(plan.head)]
    yield "its last norm", normalized(x, plan.norm), last.input
    yield "its logits", plan.logit_scaling(last.output), probe.output.logits


def hollow(plan: Plan, probe: Probe) -> Plan:
    tables = {"embedding": _copied(plan.embedding, probe), "position_table": _copied(plan.position_table, probe)}
    return attrs.evolve(plan, **tables, rotaries=tuple(_copied(each, probe) for each in plan.rotaries))


def _copied(part: Any, probe: Probe) -> Any:
    """With the probe's copy of its module, which has no hook of the user's."""
    return attrs.evolve(part, module=probe.trace.copy_of[part.module]) if isinstance(part, Part) else part


def first_that(candidates: Iterable[_Found], fits: Callable[[_Found], bool], what: str) -> _Found:
    for candidate in filter(fits, candidates):
        return candidate
    raise Unrecognised(f"the fused kernels do not reproduce {what}")
