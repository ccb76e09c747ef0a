"""Takes over the calls of a language model, if nothing needs its modules to run."""

import functools
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from sparseframe.layers.fused.compiled import Compiled
from sparseframe.layers.fused.decoder.calls import FEW_TOKENS, Call, Source, read_call
from sparseframe.layers.fused.decoder.plan import LONGEST_SOURCE, Plan
from sparseframe.layers.fused.decoder.recognition import horizon_for, recognise_decoder, visible
from sparseframe.layers.fused.examples import ExampleCalls
from sparseframe.layers.fused.plan import CrossAttention, Operands, Sublayer
from sparseframe.layers.fused.recognition import Unrecognised
from sparseframe.layers.fused.reference import normalized
from sparseframe.layers.fused.stack import Stack
from sparseframe.layers.fused.watch import Watch
from sparseframe.layers.fused.work import fused
from sparseframe.layers.low_precision.linear import LowPrecisionLinear
from sparseframe.model import generating, key_values
from sparseframe.model.interception import call_plainly

if TYPE_CHECKING:
    from sparseframe.layers.fused.decoder.programs import Programs

LONGEST_IN_TILES = 2048
"""The tiles read a mask of all pairs of tokens."""


class Decoder:
    """The handler for the calls of a language model whose blocks are all in the `stack`."""

    def __init__(self, stack: Stack) -> None:
        self._stack = stack
        self._known: _Known | None = None
        generating.notice_generation()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_known": None}

    def __call__(self, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = None if is_compiling() or torch.is_grad_enabled() else self._served(model, args, kwargs)
        return call_plainly(model, args, kwargs) if result is None else result

    def warm_up(self, model: Any) -> None:
        if (known := self._current(model, self._stack.current()[0], 1)) is not None:
            known.warm_up()

    def _served(self, model: Any, args: Any, kwargs: Any) -> Any:
        call = read_call(model.config, args, kwargs)
        if call is None:
            return None
        known = self._known
        generation = generating.undisturbed.get()
        if known is None or generation is None or known.checked_in is not generation or call.reach > known.horizon:
            compiled = self._stack.compiled()
            known = None if compiled is None else self._current(model, compiled, call.reach)
            if known is None:
                return None
            known.checked_in = generation
        return known.run(call)

    def _current(self, model: Any, compiled: Compiled, reach: int) -> "_Known | None":
        """None while a module beside the blocks is observed."""
        generating.notice_generation()
        known = self._known
        state = known.state(model) if known and known.compiled is compiled and known.covers(model, reach) else "changed"
        if known is None or state == "changed":
            self._known = known = None  # so that its memory is freed first
            self._known = known = _Known(model, self._stack, compiled, horizon_for(model, reach))
            state = known.state(model)
        return known if state == "same" else None


class _Known:
    """What has been learnt of the model. It has no `plan` if the model is not recognised.

    Looking for changes takes a tenth of a small model's token, so it is done once for the `generate` in `checked_in`.
    """

    def __init__(self, model: Any, stack: Stack, compiled: Compiled, horizon: int) -> None:
        self.compiled = compiled
        self.horizon = horizon
        self.plan: Plan | None = None
        self.checked_in: object = None
        with suppress(Unrecognised), torch.inference_mode(False):
            sublayers = [] if model.config.is_encoder_decoder else _sublayers(model, stack.blocks, compiled)
            self.plan = recognise_decoder(model, stack.blocks, sublayers, horizon)
        parts = [part.module for part in self.plan.parts] if self.plan else []  # which run, whatever they have become
        parts += [model.get_encoder()] if model.config.is_encoder_decoder else []
        unwatched = {module for root in (*stack.blocks, *parts) for module in root.modules()}
        self._watch = Watch(module for module in model.modules() if module not in unwatched)
        self._config = dict(vars(model.config))
        self._heads = self.plan.cached_heads() if self.plan else []
        self._stack = stack

    def covers(self, model: Any, reach: int) -> bool:
        """A probe that failed says nothing about shorter texts."""
        return reach <= self.horizon if self.plan else horizon_for(model, reach) == self.horizon

    def state(self, model: Any) -> str:
        return self._watch.state() if vars(model.config) == self._config else "changed"

    def warm_up(self) -> None:
        if self.plan is not None:
            if self._prefers_tiles:
                self.compiled.program(self.plan.sublayers, True).compile_all()
            self._programs.compile_all()

    def run(self, call: Call) -> Any:
        """None if the model's own forward must run. The cache then has no more in it than it had."""
        plan = self.plan
        if plan is None:
            return None
        sequences, length = call.tokens.shape
        is_prompt = sequences * length > FEW_TOKENS and not call.seen and length <= LONGEST_IN_TILES
        in_tiles = is_prompt and self._prefers_tiles
        shapes = None if in_tiles else self._programs.shapes(sequences, length)
        if not shapes and not in_tiles:
            return None
        room = key_values.room_for(call.cache, self._heads, sequences, length, self._programs.unit)
        source = None if call.source is None else self._source_room(plan, call.source, sequences)
        if room is None or (source is None) != (call.source is None):
            return None
        x, angles = plan.inputs(call.tokens, call.positions)
        if not plan.fits(call.tokens, x, angles):
            return None
        if shapes:
            logits = self._programs.run(shapes, x, angles, call, room, source)
        else:
            logits = plan.head(normalized(self._in_tiles(plan, call, x, angles, room)[:, -call.kept :], plan.norm))
        room.extend(call.cache, length)
        results = {"cache": call.cache} if call.source is None else call.source.results
        return plan.output_type(logits=plan.logit_scaling(logits), **results)

    def _source_room(self, plan: Plan, source: Source, sequences: int) -> key_values.Room | None:
        keys = source.cache.get_seq_length()
        is_masked = any(isinstance(each.mixer, CrossAttention) and each.mixer.is_masked for each in plan.sublayers)
        if keys > LONGEST_SOURCE or (
            is_masked and source.is_real is not None and source.is_real.shape != (sequences, keys)
        ):
            return None
        if is_masked and source.is_real is not None and not source.is_real.any(1).all():  # models differ on those
            return None
        room = key_values.room_for(source.cache, plan.source_heads, sequences, 0, self._programs.unit)
        if room is not None:
            room.extend(source.cache, 0)
        return room

    @functools.cached_property
    def _prefers_tiles(self) -> bool:
        """They pack a copy of the weights, which pays only for int8 inputs, or where rows are slow."""
        blocks = self._stack.blocks
        precisions = [m.precision for block in blocks for m in block.modules() if isinstance(m, LowPrecisionLinear)]
        pays = any(each.activations for each in precisions) or not self._programs.has_many_rows
        assert self.plan is not None
        is_usual = not self.plan.source_heads and all(each.mixer.cap is None for each in self.plan.attentions)
        return pays and is_usual and not any(map(self.compiled.tile_obstacle, blocks))

    @functools.cached_property
    def _programs(self) -> "Programs":
        from sparseframe.layers.fused.decoder.programs import Programs

        assert self.plan is not None
        return Programs(self.plan)

    def _in_tiles(
        self, plan: Plan, call: Call, x: Tensor, angles: Sequence[Sequence[Tensor]], room: key_values.Room
    ) -> Tensor:
        """Padding on the right is computed, since `generate` reads the last position."""
        length = x.shape[1]
        everything = torch.ones(1, length, dtype=torch.bool, device="cpu")
        causal = functools.cache(functools.partial(visible, everything, length))
        padding = [] if call.is_real is None else [call.is_real[:, None, None, :]]
        skipped = padding if self._stack.skips_padding and all(each[..., -1].all() for each in padding) else []
        tables = [[table.float().contiguous() for table in own] for own in angles]
        attending = {each.mixer for each in plan.sublayers if each.attends}
        operands = [
            Operands(
                [causal(min(each.window, length)), *padding],
                () if each.angles is None else tables[each.angles],
                skipped,
                room.free(number),
            )
            for number, each in enumerate(plan.attentions)
            if each.mixer in attending
        ]
        return fused(self.compiled, plan.sublayers, x.float().contiguous(), operands, True)


def _sublayers(model: nn.Module, blocks: Sequence[nn.Module], compiled: Compiled) -> list[Sublayer]:
    calls = ExampleCalls(model, blocks)
    sublayers = []
    for block in blocks:
        arguments = calls.of(block)
        form = arguments and compiled.form(block, arguments, arguments.signature(), arguments.leaves[0].shape)
        if not form:
            raise Unrecognised("not all of its blocks are fused")
        sublayers += form.sublayers
    return sublayers
