"""Finds the sublayers that reproduce a probe: every matmul's input, and the module's result."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import attrs
import torch
from torch import Tensor
from torch.nn import functional

from sparseframe.layers.fused.plan import MASKED, Attention, Mlp, Norm, Projection, Rotary, Sublayer
from sparseframe.layers.fused.probing import Matmul, Trace, Transform
from sparseframe.layers.fused.reference import capped, ended, is_close, normalized, turned

_USUAL_EPSILONS = (1e-5, 1e-6, 1e-12, 1e-8, 2.0**-23)
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": functional.relu,
    "silu": functional.silu,
}


def spread_values(shape: Sequence[int], generator: torch.Generator) -> Tensor:
    """Random tokens of sizes from 0.001 to 1000, which bring out any clamp or epsilon."""
    values = torch.randn(*shape, generator=generator, dtype=torch.float32, device="cpu")
    powers = torch.randperm(values.shape[:-1].numel(), generator=generator, device="cpu") % 7 - 3
    return values * 10.0 ** powers.float().view(*shape[:-1], 1)


@attrs.frozen(eq=False)
class Matcher:
    """`bias` and `angles` are what attention is supposed to take. All tensors here have the batch first.

    `norms` gives the module's norms of some width.
    """

    trace: Trace
    x: Tensor
    result: Tensor
    bias: Tensor
    angles: Sequence[Tensor]
    gains: Sequence[Tensor]
    norms: Callable[[int], Sequence[Norm]]

    def sublayers(self) -> list[Sublayer] | None:
        return next(self.ways(self.x, self.trace.matmuls, None), None)

    def ways(self, x: Tensor, matmuls: Sequence[Matmul], earlier: Tensor | None) -> Iterator[list[Sublayer]]:
        """Each way in which these matmuls lead from `x` to the result. A parallel sublayer would read `earlier`."""
        if not matmuls:
            yield from [[]] * is_close(x, self.result)
            return
        norms = self.norms(self.x.shape[-1])
        starts = [(x, before) for before in (None, *norms)]
        starts += [(earlier, before) for before in norms if earlier is not None]
        for source, before in starts:
            reading = [self._reading(matmul, normalized(source, before)) for matmul in matmuls[:3]]
            inputs = list(itertools.takewhile(bool, reading))
            if not inputs or len(inputs) == len(matmuls):
                continue
            for mixer, output in self._mixers(inputs, matmuls[len(inputs)]):  # type: ignore[arg-type]
                keeps_width = output.output.shape == x.shape
                if not keeps_width and len(inputs) + 1 < len(matmuls):
                    continue
                start = Sublayer(before=before, mixer=mixer, output=whole(output), is_parallel=source is not x)
                for sublayer in self._endings(start, norms, keeps_width):
                    only_adds = before is not None and sublayer.is_residual and sublayer.after is None
                    if sublayer.is_parallel and not only_adds:
                        continue
                    y = ended(x, output.output, sublayer)
                    shared = x if only_adds and not sublayer.is_parallel else None
                    yield from ([sublayer, *rest] for rest in self.ways(y, matmuls[len(inputs) + 1 :], shared))

    def _endings(self, start: Sublayer, norms: Sequence[Norm], keeps_width: bool) -> Iterator[Sublayer]:
        if keeps_width:
            for gain, after in itertools.product((None, *self.gains), (None, *norms)):
                yield attrs.evolve(start, gain=gain, is_residual=True, after=after)
            yield from (attrs.evolve(start, inner=inner, is_residual=True) for inner in norms)
        yield start

    def _reading(self, matmul: Matmul, expected: Tensor) -> Matmul | None:
        """The matmul with its tokens in our order, if that is its input."""
        return next((each for each in self._orders(matmul) if is_close(expected, each.input)), None)

    def _orders(self, matmul: Matmul) -> Iterator[Matmul]:
        sequences, length, _ = self.x.shape
        if matmul.input.shape[:-1].numel() == sequences * length:
            tensors = matmul.input, matmul.output
            yield Matmul(matmul.linear, *(each.reshape(sequences, length, -1) for each in tensors))
            yield Matmul(matmul.linear, *(each.reshape(length, sequences, -1).transpose(0, 1) for each in tensors))

    def _mixers(self, inputs: list[Matmul], output: Matmul) -> Iterator[tuple[Attention | Mlp, Matmul]]:
        width = output.input.shape[-1]
        guesses: Iterator[tuple[Any, Tensor]] = itertools.chain(_mlps(inputs, width), self._attentions(inputs, width))
        for mixer, mixed in guesses:
            if (ordered := self._reading(output, mixed)) is not None:
                yield mixer, ordered
                return

    def _attentions(self, inputs: list[Matmul], width: int) -> Iterator[tuple[Attention, Tensor]]:
        if len(self.trace.softmaxes) != 1:
            return
        (softmax,) = self.trace.softmaxes
        sequences, length, _ = self.x.shape
        scores = softmax.bias if softmax.products is None else softmax.products(slice(None))
        if scores is None or scores.shape[-2:] != (length, length) or scores.numel() % (sequences * length**2):
            return
        scores = scores.reshape(sequences, -1, length, length)
        heads = scores.shape[1]
        if self.bias.shape[1] not in (1, heads):
            return
        is_seen = (self.bias > MASKED).expand_as(scores)
        products = (scores - self.bias if softmax.products is None else scores)[is_seen].double()
        for parts in _splits(inputs, heads, width):
            depth = len(parts[0][0].rows) // heads
            key_heads = len(parts[1][0].rows) // depth
            query, key, value = (
                values.unflatten(2, (count, -1)).transpose(1, 2).repeat_interleave(heads // count, 1)
                for (_, values), count in zip(parts, (heads, key_heads, key_heads), strict=True)
            )
            named = {name: part[0] for name, part in zip(("query", "key", "value"), parts, strict=True)}
            for (query_norm, key_norm), rotary in itertools.product(self._head_norms(depth), self._rotaries(depth)):
                queries = turned(normalized(query, query_norm), rotary, self.angles)
                ours = queries @ turned(normalized(key, key_norm), rotary, self.angles).mT
                scale = _fitted_scale(ours[is_seen].double(), products, depth)
                fields: Any = named | {"query_norm": query_norm, "key_norm": key_norm, "heads": heads, "rotary": rotary}
                for own, cap in (scale, None), *self._capped():
                    mixed = (capped(ours * own, cap) + self.bias).softmax(-1) @ value
                    yield Attention(**fields, scale=own, cap=cap), mixed.transpose(1, 2).flatten(2)

    def _capped(self) -> Iterator[tuple[float, float]]:
        """Scales and caps, among the numbers that one of the modules holds."""
        for module in self.trace.copy.modules():
            numbers = [value for value in vars(module).values() if type(value) is float and value > 0]
            yield from ((scale, cap) for scale, cap in itertools.permutations(numbers, 2) if scale <= 1 <= cap)

    def _head_norms(self, depth: int) -> list[tuple[Norm | None, Norm | None]]:
        return [(None, None), *itertools.product(self.norms(depth), self.norms(depth))]

    def _rotaries(self, depth: int) -> list[Rotary | None]:
        if not self.angles:
            return [None]
        count = self.angles[0].shape[-1]
        return [Rotary(count, gap) for gap in (count // 2, 1) if count <= depth and count % 2 == 0]


def find_norms(transforms: Sequence[Transform], width: int, generator: torch.Generator) -> list[Norm]:
    """Those that are layer norms or RMS norms, however they are written."""
    signs = torch.ones(1, 2, width, dtype=torch.float32, device="cpu")
    signs[..., ::2] = -1
    x = spread_values((3, 11, width), generator)
    norms: list[Norm] = []
    for function, floats in transforms:
        with suppress(Exception):  # it may take something quite different
            bias = function(signs * 0)[0, 0]
            if not bias.isfinite().all() or bias.shape != (width,):
                continue
            large = function(signs * 2**16)[0, 0] - bias
            expected = function(x.clone())
            for centres, epsilon in itertools.product((True, False), (*floats, *_USUAL_EPSILONS)):
                plain = Norm(weight=signs.abs()[0, 0], bias=bias * 0, epsilon=0, centres=centres)
                weight = large / normalized(signs, plain)[0, 0]
                norm = Norm(weight=weight, bias=bias.clone(), epsilon=epsilon, centres=centres)
                if is_close(normalized(x, norm), expected):
                    norms += [norm] * (not any(_is_same(norm, other) for other in norms))
                    break
    return norms


def _is_same(first: Norm, second: Norm) -> bool:
    is_alike = (first.epsilon, first.centres) == (second.epsilon, second.centres)
    return is_alike and torch.equal(first.weight, second.weight) and torch.equal(first.bias, second.bias)


_Part = tuple[Projection, Tensor]


def whole(matmul: Matmul) -> Projection:
    return Projection(matmul.linear, range(matmul.output.shape[-1]))


def _part(matmul: Matmul, rows: range | tuple[int, ...] | None = None) -> _Part:
    if rows is None:
        return whole(matmul), matmul.output
    return Projection(matmul.linear, rows), matmul.output[..., torch.tensor(rows, device="cpu")]


def _mlps(inputs: list[Matmul], width: int) -> Iterator[tuple[Mlp, Tensor]]:
    widths = [matmul.output.shape[-1] for matmul in inputs]
    if widths == [2 * width]:
        parts = [_part(inputs[0], range(first, first + width)) for first in (0, width)]
    elif widths in ([width], [width, width]):
        parts = [_part(matmul) for matmul in inputs]
    else:
        return
    for (up, values), *gates in itertools.permutations(parts):
        gate, factors = gates[0] if gates else (None, 1)
        for name, function in _ACTIVATIONS.items():
            yield Mlp(up=up, activation=name, gate=gate), function(values) * factors


def _splits(inputs: list[Matmul], heads: int, width: int) -> Iterator[Sequence[_Part]]:
    """Each way to read the outputs as queries, keys and values, for which attention has `width` outputs."""
    if len(inputs) == 3:
        choices: list[Sequence[_Part]] = list(itertools.permutations(map(_part, inputs)))
    elif len(inputs) == 1 and (total := inputs[0].output.shape[-1]) > width + 1:
        ends = 0, width, (width + total) // 2, total
        choices = [[_part(inputs[0], range(*pair)) for pair in itertools.pairwise(ends)]]
        if total == 3 * width and width % heads == 0:  # each head's three lie together
            rows = torch.arange(total, device="cpu").view(heads, 3, -1).transpose(0, 1).flatten(1).tolist()
            choices.append([_part(inputs[0], tuple(own)) for own in rows])
    else:
        return
    for parts in choices:
        queries, keys, values = (len(projection.rows) for projection, _ in parts)
        has_whole_heads = queries % heads == 0 and queries % keys == 0 and heads % (queries // keys) == 0
        if has_whole_heads and values * (queries // keys) == width and width % heads == 0:
            yield parts


def _fitted_scale(ours: Tensor, theirs: Tensor, depth: int) -> float:
    scale = float(ours @ theirs / (ours @ ours))
    return next((usual for usual in (depth**-0.5, 1.0) if abs(scale / usual - 1) < 1e-5), scale)
