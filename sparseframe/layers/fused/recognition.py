"""Recognises a module by what it computes for one kind of call, and checks that against its own forward."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from sparseframe.errors import describe
from sparseframe.layers.fused.arguments import Arguments, Role, possible_roles
from sparseframe.layers.fused.matching import Matcher, find_norms, spread_values
from sparseframe.layers.fused.plan import MASKED, Attention, Sublayer
from sparseframe.layers.fused.probing import ScoresTrace, Softmax, Trace, is_linear, unit_outputs, zero_outputs
from sparseframe.layers.fused.reference import capped, normalized

PROBE_SHAPE = 3, 11  # sequences and positions
UNKNOWN = "it computes something that the fused kernels do not"

_LONGEST_PROBE = 1024  # for a block that takes only one length
_MOST_GUESSES = 64  # at the roles of its arguments
_SCALE_TOLERANCE = 1e-4
_OWN_BYTES = 2**26  # of the biases that are kept for each block


class Unrecognised(Exception):
    """Its text says why. `has_run` is whether the module got through the probe at all."""

    def __init__(self, reason: str, *, has_run: bool = True) -> None:
        super().__init__(reason)
        self.has_run = has_run


@attrs.frozen(eq=False)
class Own:
    """What a block makes by itself for some length: a causal mask, any other 4-D bias, and further results."""

    is_causal: bool = False
    bias: Tensor | None = None
    results: Mapping[int, Tensor] = attrs.Factory(dict)


@attrs.define(eq=False, slots=False)
class Form:
    """A module, for one kind of call. `rest` is what it returns after its output; a `_Leaf` stands for an argument."""

    module: nn.Module
    arguments: Arguments
    is_batch_first: bool
    roles: dict[int, Role]
    sublayers: list[Sublayer] = attrs.Factory(list)
    width: int = 0
    container: type | None = None
    rest: list[Any] = attrs.Factory(list)
    attends: bool = True
    _owns: dict[int, Own] = attrs.Factory(dict)
    _plain_up_to: tuple[int, Own] = (0, Own())
    _scale_holds_up_to: int = 0

    @property
    def attention(self) -> Attention | None:
        return next((each.mixer for each in self.sublayers if isinstance(each.mixer, Attention)), None)

    @property
    def runs_in_tiles(self) -> bool:
        return self.attention is None or self.attention.cap is None

    def own(self, length: int) -> Own:
        """A block without a bias of its own at some length has none at a shorter one, so few lengths take a probe."""
        if length <= self._plain_up_to[0] or not self.attends:
            return self._plain_up_to[1]
        own = self._owns.get(length)
        if own is None:
            own = self._probed_own(length)
            if own.bias is None and not own.results:
                self._plain_up_to = length, own
            elif sum(each.bias.nbytes for each in self._owns.values() if each.bias is not None) > _OWN_BYTES:
                self._owns = {}
            self._owns[length] = own
        return own

    def returned(self, y: Tensor, leaves: Sequence[Any], own: Own) -> Any:
        if self.container is None:
            return y
        rest = (
            leaves[each.number] if type(each) is _Leaf else own.results.get(k, each) for k, each in enumerate(self.rest)
        )
        return self.container((y, *rest))

    def _probed_own(self, length: int) -> Own:
        """With zeros for queries and keys, and arguments that hide nothing, the scores are the block's own bias."""
        given = {number: role.neutral(1, length) for number, role in self.roles.items()}
        trace = ScoresTrace(self.module, zero_outputs)
        result = self.run(trace, zero_outputs(0, (1, length, self.width)), given)
        if self.attention is None:
            self.attends = bool(trace.softmaxes)
        else:  # it may cut longer sequences into windows, say
            shapes = [(math.prod(softmax.shape[:-2]), *softmax.shape[-2:]) for softmax in trace.softmaxes]
            if shapes != [(self.attention.heads, length, length)] or trace.has_side_effects():
                raise Unrecognised(UNKNOWN)
            if length > self._scale_holds_up_to:
                self._check_products(self.attention, trace.softmaxes[0], given)
                self._scale_holds_up_to = length
        rest = result[1:] if type(result) in (tuple, list) else ()
        results = {k: each for k, each in enumerate(rest) if isinstance(each, Tensor) and not _among(each, given)}
        return attrs.evolve(_own_bias(trace.softmaxes[0], length) if self.attends else Own(), results=results)

    def _check_products(self, attention: Attention, of_zeros: Softmax, given: Mapping[int, Tensor]) -> None:
        """Some models scale the scores of long sequences. With ones for queries and keys, all products are alike."""
        length = of_zeros.shape[-1]
        trace = ScoresTrace(self.module, unit_outputs)
        self.run(trace, zero_outputs(0, (1, length, self.width)), given)
        (of_ones,) = trace.softmaxes
        some_keys = slice(None, None, -(-length // 8))
        if of_ones.products is not None:
            products = of_ones.products(some_keys)
        else:
            assert of_ones.bias is not None and of_zeros.bias is not None
            bias = of_zeros.bias[..., some_keys]
            products = (of_ones.bias[..., some_keys] - bias)[bias > MASKED]
        ones = unit_outputs(0, (attention.depth,))
        expected = attention.scale * normalized(ones, attention.query_norm) @ normalized(ones, attention.key_norm)
        expected = capped(expected, attention.cap)
        if ((products - expected).abs() > _SCALE_TOLERANCE * expected.abs().clamp(min=attention.scale)).any():
            raise Unrecognised("its attention's scale depends on the length")

    def run(self, trace: Trace, x: Tensor, given: Mapping[int, Tensor]) -> Any:
        replaced = {
            **given,
            0: (x if self.is_batch_first else x.transpose(0, 1)).clone(memory_format=torch.contiguous_format),
        }
        try:
            return trace.run(lambda copy: self.arguments.call(copy, replaced))
        except Exception as error:
            raise Unrecognised(f"a probe failed with {describe(error)}", has_run=False) from error


@attrs.frozen
class _Leaf:
    number: int


def recognise(module: nn.Module, arguments: Arguments, shape: Sequence[int]) -> Form:
    """`shape` is the input's. Raises `Unrecognised`."""
    reason = "its arguments have shapes that no known attention takes"
    has_run = False
    blank = Arguments(*arguments.call(lambda *a, **k: (a, k), _without_tensors(arguments)))
    for is_short, is_batch_first in itertools.product((True, False), repeat=2):
        sequences, length = shape[:2] if is_batch_first else shape[1::-1]
        if length == 1 or not (is_short or (length <= _LONGEST_PROBE and not has_run)):
            continue
        probe_shape = min(sequences, PROBE_SHAPE[0]), PROBE_SHAPE[1] if is_short else length
        for roles in itertools.islice(possible_roles(arguments, sequences, length), _MOST_GUESSES):
            try:
                with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
                    form = _verified(Form(module, blank, is_batch_first, roles, width=shape[2]), *probe_shape)
                    _check_scale(form, *probe_shape)
                    return form
            except Unrecognised as error:
                reason = reason if has_run else str(error)
                has_run |= error.has_run
    raise Unrecognised(reason)


def additive_bias(biases: Sequence[Tensor]) -> Tensor:
    total = torch.zeros(1, 1, 1, 1, dtype=torch.float32, device="cpu")
    for bias in biases:
        total = total + (torch.where(bias, 0.0, -torch.inf).float() if bias.dtype == torch.bool else bias)
    return total


def causal_mask(length: int) -> Tensor:
    return torch.ones(1, 1, length, length, dtype=torch.bool, device="cpu").tril_()


def _verified(form: Form, sequences: int, length: int) -> Form:
    generator = torch.Generator().manual_seed(0)
    own = form.own(length)
    given = {number: role.random(sequences, length, generator) for number, role in form.roles.items()}
    x = spread_values((sequences, length, form.width), generator)
    trace = Trace(form.module, lambda number, shape: _made_up(shape, trace, form.attends, generator))
    result = form.run(trace, x, given)
    if trace.has_side_effects():
        raise Unrecognised("its forward sets attributes, which a kernel would not do")
    if len(trace.softmaxes) > 1:
        raise Unrecognised("it has more than one attention")
    y = _read_result(form, result, given, own)

    standard = {n: role.standard(given[n], sequences) for n, role in form.roles.items() if role.kind != "ignored"}
    biases = [standard[number] for number, role in form.roles.items() if role.is_bias]
    biases += [causal_mask(length)] * own.is_causal + ([] if own.bias is None else [own.bias])
    angles = [standard[n] for kind in ("cosines", "sines") for n, role in form.roles.items() if role.kind == kind]
    if len({bias.shape[1] for bias in biases} - {1}) > 1:
        raise Unrecognised(UNKNOWN)
    norms = functools.cache(lambda width: find_norms(trace.transforms, width, generator))
    y = y if form.is_batch_first else y.transpose(0, 1)
    sublayers = Matcher(trace, x, y, additive_bias(biases), angles, _gains(form), norms).sublayers()
    attentions = sum(isinstance(each.mixer, Attention) for each in sublayers or ())
    if not sublayers or attentions != form.attends or (standard and not attentions):
        raise Unrecognised(UNKNOWN)
    form.sublayers = sublayers
    return form


def _check_scale(form: Form, sequences: int, length: int) -> None:
    """An unusual scale of the scores may be a function of the length."""
    attention = form.attention
    if attention is not None and attention.scale not in (1, attention.depth**-0.5):
        other = _verified(attrs.evolve(form, rest=[], owns={}), sequences, length + 5).attention
        if other is None or not math.isclose(other.scale, attention.scale, rel_tol=1e-5):
            raise Unrecognised("its attention's scale depends on the length")


def _made_up(shape: tuple[int, ...], trace: Trace, attends: bool, generator: torch.Generator) -> Tensor:
    """Before attention they are of a moderate size, so that the softmax sees several keys. A few stand out."""
    if trace.softmaxes or not attends:
        return spread_values(shape, generator)
    values = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
    values.view(-1)[torch.randint(values.numel(), (8,), generator=generator, device="cpu")] = 30
    return values


def _read_result(form: Form, result: Any, given: Mapping[int, Tensor], own: Own) -> Tensor:
    """Notes in the form what else the module returns."""
    if type(result) in (tuple, list) and result:
        form.container = type(result)
        result, *rest = result
        for k, each in enumerate(rest):
            if passed := _among(each, given):
                form.rest.append(_Leaf(passed[0]))
            elif each is None or (k in own.results and torch.equal(each, own.results[k])):
                form.rest.append(None)
            else:
                raise Unrecognised("it returns more than its output")
    if type(result) is not Tensor or result.dim() != 3 or result.dtype != torch.float32:
        raise Unrecognised("it returns no tensor of tokens")
    return result


def _among(value: Any, given: Mapping[int, Tensor]) -> list[int]:
    return [number for number, tensor in given.items() if tensor is value]


def _without_tensors(arguments: Arguments) -> dict[int, None]:
    return {number: None for number, leaf in enumerate(arguments.leaves) if isinstance(leaf, Tensor)}


def _gains(form: Form) -> list[Tensor]:
    """The tensors that might scale a sublayer's output."""
    modules = [module for module in form.module.modules() if not is_linear(module)]
    tensors = [each for m in modules for each in (*m.parameters(recurse=False), *m.buffers(recurse=False))]
    fitting = [each for each in tensors if each.numel() in (1, form.width) and each.dtype == torch.float32]
    return [each.detach().flatten().expand(form.width).clone() for each in fitting]


def _own_bias(softmax: Softmax, length: int) -> Own:
    bias = softmax.bias
    if bias is None or not bias.any():
        return Own(is_causal=softmax.is_causal)
    if bias.dim() < 2 or bias.shape[-1] != length or bias.shape[-2] not in (1, length):
        raise Unrecognised(UNKNOWN)
    bias = bias.reshape(1, -1, *bias.shape[-2:]).float()
    if torch.where(causal_mask(length), bias == 0, bias <= MASKED).all():
        return Own(is_causal=True)
    return Own(softmax.is_causal, (bias[:, :1] if (bias == bias[:, :1]).all() else bias).contiguous())
