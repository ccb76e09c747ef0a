"""Takes over the calls of a stack's blocks while the module that loops over them runs, if nothing needs the layers."""

import functools
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from sparseframe.host.switches import uses_kernels
from sparseframe.layers.fused.arguments import Arguments, Role, is_plain
from sparseframe.layers.fused.compiled import Compiled
from sparseframe.layers.fused.examples import ExampleCalls, guessed_arguments
from sparseframe.layers.fused.pending import Pending, Work, settle
from sparseframe.layers.fused.plan import Operands
from sparseframe.layers.fused.recognition import Form, Own, Unrecognised, causal_mask
from sparseframe.layers.fused.work import BlockWork, UpWork, fused
from sparseframe.model import interception
from sparseframe.model.interception import call_plainly
from sparseframe.model.packed import fingerprint
from sparseframe.torch_private import is_watched

FEWEST_MLP_TOKENS = 16
"""Below this an MLP by itself runs on its layers, whose kernels for a few rows are faster."""

_USUAL_LENGTH = 512


class Stack:
    """The handler for the calls of the module that owns the `blocks`.

    Within a block whose attention is unknown, `mlps` are modules that are an MLP, and `pairs` are an MLP's two layers.
    """

    def __init__(
        self,
        blocks: Sequence[nn.Module],
        mlps: Sequence[nn.Module],
        pairs: Mapping[nn.Module, nn.Module],
        skips_padding: bool,
    ) -> None:
        self.blocks = tuple(blocks)
        self.mlps = tuple(mlps)
        self.pairs = dict(pairs)
        self.skips_padding = skips_padding
        self._compiled: Compiled | None = None

    def install(self, owner: nn.Module) -> None:
        for module in self.members():
            interception.intercept(module, _call_member)
        interception.intercept(owner, self)

    def members(self) -> list[nn.Module]:
        return [*self.blocks, *self.mlps, *self.pairs, *self.pairs.values()]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_compiled": None}

    def __call__(self, owner: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return call_plainly(owner, args, kwargs)
        outer = _running.call
        _running.call = call = _Call(self)
        try:
            if isinstance(owner, nn.TransformerEncoder) and call.compiled is not None:
                owner = _without_nesting(owner)
            result = call.member(owner, args, kwargs)
            for work in call.promised:
                work.settle()
            return result
        finally:
            _running.call = outer
            call.promised.clear()

    def warm_up(self, calls: ExampleCalls) -> None:
        """Probe the usual calls, pack the weights, and compile their kernels for every width."""
        known, _ = self.current()
        examples = [(block, calls.of(block)) for block in self.blocks]
        examples += [(block, each) for block, each in calls.usual if block in self.blocks]
        examples += [(mlp, guessed_arguments(mlp)) for mlp in self.mlps]
        calls_in_tiles = [(module, each) for module, each in examples if each and not known.tile_obstacle(module)]
        forms = [known.form(module, each, each.signature(), each.leaves[0].shape) for module, each in calls_in_tiles]
        runs = []
        for form in (form for form in forms if form and form.runs_in_tiles):
            with suppress(Unrecognised):
                form.own(_USUAL_LENGTH)
            runs.append(tuple(form.sublayers))
        runs += [known.pair(up, "relu", down) for up, down in self.pairs.items() if known.pair_sizes(up, down)]
        for sublayers in runs:
            known.program(sublayers).compile_all()

    def compiled(self) -> Compiled | None:
        """None if the layers must run this time."""
        if is_watched() or not uses_kernels():
            return None
        known, state = self.current()
        return known if state == "same" else None

    def current(self) -> tuple[Compiled, str]:
        """What is known of the blocks as they are now, and the state of its watch."""
        known = self._compiled = self._compiled or Compiled(self.blocks)
        state = known.watch.state()
        if state == "changed":
            self._compiled = None  # so that the old packed weights are freed first
            known = self._compiled = Compiled(self.blocks)
            state = known.watch.state()
        return known, state


class _Call:
    """One call of a stack's owner."""

    def __init__(self, stack: Stack) -> None:
        self.stack = stack
        self.promised: list[Work] = []
        self._standard: dict[Any, tuple[Tensor, Tensor]] = {}

    @functools.cached_property
    def compiled(self) -> Compiled | None:
        return self.stack.compiled()

    def member(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        stack = self.stack
        result = None
        if module in stack.blocks or module in stack.mlps:
            result = self._block(module, Arguments(args, kwargs))
        elif len(args) == 1 and not kwargs:
            result = self._up(module, args[0]) if module in stack.pairs else self._down(module, args[0])
        if result is not None:
            return result
        settle((*args, *kwargs.values()))
        return call_plainly(module, args, kwargs)

    def _block(self, module: nn.Module, arguments: Arguments) -> Any:
        """Its result, or None if its own forward must run."""
        x: Any = arguments.leaves[0] if arguments.leaves else None
        source: Any = x.work if type(x) is Pending and x.work in self.promised else None
        if not isinstance(source, BlockWork):
            settle([x])
            source = x
            if not _is_input(x) or x.dim() != 3:
                return None
        shape = source.shape
        is_block = module in self.stack.blocks
        if not is_block and shape[0] * shape[1] < FEWEST_MLP_TOKENS:
            return None
        signature = arguments.signature()
        if signature is None or self.compiled is None or self.compiled.tile_obstacle(module):
            return None
        form = self.compiled.form(module, arguments, signature, shape)
        if form is None or not form.runs_in_tiles:
            return None
        sequences, length = shape[:2] if form.is_batch_first else shape[1::-1]
        try:
            own = form.own(length)
        except Unrecognised:
            return None
        operands = self._operands(form, own, arguments.leaves, sequences, length)
        if operands is None:
            return None

        is_last = not is_block or module is self.stack.blocks[-1]
        if not isinstance(source, BlockWork):
            source = x.detach().contiguous() if is_last else x.detach().clone(memory_format=torch.contiguous_format)
        elif source.form.is_batch_first != form.is_batch_first:
            source = source.values()
        work = BlockWork(self.compiled, form, source, operands)
        return form.returned(work.values() if is_last else self._promise(work), arguments.leaves, own)

    def _operands(
        self, form: Form, own: Own, leaves: Sequence[Any], sequences: int, length: int
    ) -> list[Operands] | None:
        """None if a tensor has a shape that the probe has not covered."""
        if not form.attends or not any(sublayer.attends for sublayer in form.sublayers):
            return []
        biases = [] if own.bias is None else [own.bias]
        if own.is_causal:
            biases.append(_causal_mask(length))
        angles = {}
        paddings = []
        for number, role in form.roles.items():
            if role.kind != "ignored":
                if leaves[number].shape != role.shape(sequences, length):
                    return None
                if role.is_bias:
                    biases.append(self._standardized(leaves[number], role, sequences))
                    if self.stack.skips_padding and role.may_pad(sequences):
                        paddings.append(biases[-1])
                else:
                    angles[role.kind] = self._standardized(leaves[number], role, sequences)
        return [Operands(biases, [angles["cosines"], angles["sines"]] if angles else (), paddings)]

    def _standardized(self, tensor: Tensor, role: Role, sequences: int) -> Tensor:
        """One copy serves all blocks that get the same tensor."""
        key = id(tensor), role, *fingerprint([tensor])
        if key not in self._standard:
            self._standard[key] = role.standard(tensor, sequences), tensor
        return self._standard[key][0]

    def _up(self, layer: nn.Module, x: Any) -> Tensor | None:
        settle([x])
        if not _is_input(x) or x.shape[:-1].numel() < FEWEST_MLP_TOKENS or self.compiled is None:
            return None
        sizes = self.compiled.pair_sizes(layer, self.stack.pairs[layer])
        if sizes is None or x.shape[-1] != sizes[0]:
            return None
        return self._promise(
            UpWork(layer, x.detach().clone(memory_format=torch.contiguous_format), sizes[1], self._promise)
        )

    def _down(self, layer: nn.Module, x: Any) -> Tensor | None:
        work = x.work if type(x) is Pending else None
        if not isinstance(work, UpWork) or work.activation is None or self.stack.pairs.get(work.layer) is not layer:
            return None
        assert self.compiled is not None
        return fused(self.compiled, self.compiled.pair(work.layer, work.activation, layer), work.x, (), True)

    def _promise(self, work: Work) -> Tensor:
        self.promised.append(work)
        return work.promise()


class _Running(threading.local):
    call: _Call | None = None


_running = _Running()
_causal_mask = functools.lru_cache(1)(causal_mask)


def _call_member(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if is_compiling() or _running.call is None:
        return call_plainly(module, args, kwargs)
    return _running.call.member(module, args, kwargs)


def _is_input(x: Any) -> bool:
    return is_plain(x) and x.dtype == torch.float32 and x.dim() > 0 and x.numel() > 0


def _without_nesting(encoder: nn.TransformerEncoder) -> nn.Module:
    """It would drop the padding by making nested tensors, which the fused kernels do without."""
    copied = object.__new__(type(encoder))
    vars(copied).update(vars(encoder), use_nested_tensor=False)
    return copied
