"""The two kinds of work that are put off: a run of blocks, and the first half of an MLP."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from sparseframe.layers.fused.compiled import Compiled
from sparseframe.layers.fused.pending import Work
from sparseframe.layers.fused.plan import Operands, Sublayer
from sparseframe.layers.fused.probing import activation_name
from sparseframe.layers.fused.recognition import Form
from sparseframe.model.interception import call_plainly

if TYPE_CHECKING:
    from sparseframe.layers.fused.program import Program


class BlockWork(Work):
    """One block, on a tensor or on the work before it."""

    def __init__(
        self, compiled: Compiled, form: Form, source: "Tensor | BlockWork", operands: Sequence[Operands]
    ) -> None:
        super().__init__((*source.shape[:2], len(form.sublayers[-1].output.rows)))
        self.form = form
        self._compiled = compiled
        self._source = source
        self._operands = operands
        self._values: Tensor | None = None

    def values(self) -> Tensor:
        """It starts from the last block whose output is known or wanted, unless that is the one just before."""
        if self._values is None:
            chain = [self]
            source = self._source
            while isinstance(source, BlockWork) and source._values is None:
                if len(chain) > 1 and source.promised() is not None:
                    break
                chain.append(source)
                source = source._source
            chain.reverse()
            x = source.values() if isinstance(source, BlockWork) else source
            sublayers = tuple(sublayer for work in chain for sublayer in work.form.sublayers)
            operands = [each for work in chain for each in work._operands]
            self._values = fused(self._compiled, sublayers, x, operands, self.form.is_batch_first)
        return self._values


class UpWork(Work):
    """A linear layer, and the activation that may follow it, as long as the MLP's second layer may yet take them."""

    def __init__(self, layer: nn.Module, x: Tensor, outputs: int, track: Callable[[Work], Tensor]) -> None:
        super().__init__((*x.shape[:-1], outputs))
        self.layer = layer
        self.x = x
        self.activation: str | None = None
        self._activate: Callable[[Tensor], Tensor] = lambda values: values
        self._track = track

    def values(self) -> Tensor:
        with torch.no_grad():
            return self._activate(call_plainly(self.layer, (self.x,), {}))

    def followed_by(self, func: Any, args: Any, kwargs: Any) -> Tensor | None:
        if func is functional.dropout and kwargs.get("training") is False:
            return args[0]  # type: ignore[no-any-return]
        name = activation_name(func, kwargs)
        if name is None or self.activation is not None or len(args) > 1 or "out" in kwargs:
            return None
        is_in_place = kwargs.get("inplace")
        work = self if is_in_place else UpWork(self.layer, self.x, self.shape[-1], self._track)
        work.activation = name
        work._activate = lambda values: func(values, **kwargs)
        return args[0] if is_in_place else self._track(work)


def fused(
    compiled: Compiled, sublayers: tuple[Sublayer, ...], x: Tensor, operands: Sequence[Operands], is_batch_first: bool
) -> Tensor:
    fills_cache = any(each.cache for each in operands)
    return _run(compiled.program(sublayers, fills_cache), x, operands, is_batch_first)


def _run(program: "Program", x: Tensor, operands: Sequence[Operands], is_batch_first: bool) -> Tensor:
    from sparseframe.layers.fused.execution import execute

    y = torch.empty((*x.shape[:-1], program.outputs), dtype=torch.float32, device="cpu")
    if not program.attentions:
        execute(program, x.reshape(-1, 1, x.shape[-1]), (), y.view(-1, 1, program.outputs))
    elif is_batch_first:
        execute(program, x, operands, y)
    else:
        execute(program, x.transpose(0, 1), operands, y.transpose(0, 1))
    if not program.gives_first_token:
        return y
    first = y[:, :1] if program.rest is None else _run(program.rest, y[:, :1], (), True)
    return functional.pad(first, (0, 0, 0, x.shape[1] - 1))
