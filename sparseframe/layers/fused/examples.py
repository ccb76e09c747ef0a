"""Makes up the arguments of a block, so that it can be probed before its first call."""

import inspect
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from torch import nn

from sparseframe.layers.fused.arguments import Arguments
from sparseframe.layers.fused.probing import Trace, is_linear, sizes_of, zero_outputs
from sparseframe.layers.fused.recognition import PROBE_SHAPE
from sparseframe.model import huggingface


def guessed_arguments(module: nn.Module) -> Arguments | None:
    """An input of a width that the module takes, and None for whatever else it requires."""
    widths = [sizes_of(layer)[0] for layer in module.modules() if is_linear(layer)]
    with suppress(TypeError, ValueError):  # a forward without a signature
        parameters = list(inspect.signature(module.forward).parameters.values())[1:]
        required = [
            p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        ]
        for width in dict.fromkeys(widths):
            arguments = Arguments([zero_outputs(0, (*PROBE_SHAPE, width))], dict.fromkeys(required))
            with suppress(Exception):
                Trace(module, zero_outputs).run(lambda copy: arguments.call(copy, {}))  # noqa: B023
                return arguments
    return None


class ExampleCalls:
    """Where a guess fails, as it does without rotary positions, a transformers model around the block is run hollow."""

    def __init__(self, model: nn.Module, blocks: Sequence[nn.Module]) -> None:
        self._untried = [module for module in model.modules() if huggingface.is_model(module)]
        self._blocks = set(blocks)
        self._seen: dict[nn.Module, Arguments] = {}

    def of(self, block: nn.Module) -> Arguments | None:
        guess = guessed_arguments(block)
        if guess is not None:
            return guess
        for model in reversed([model for model in self._untried if block in set(model.modules())]):
            if block not in self._seen:
                self._untried.remove(model)
                self._record(model)
        return self._seen.get(block)

    def _record(self, model: Any) -> None:
        trace = Trace(model, zero_outputs)
        blocks = {copy: block for block, copy in trace.copy_of.items() if block in self._blocks}

        def keep(copy: nn.Module, args: Any, kwargs: Any) -> None:
            arguments = Arguments(args, kwargs)
            x = arguments.leaves[0]
            if arguments.signature() is not None and x.dim() == 3:
                self._seen.setdefault(blocks[copy], arguments)

        for copy in blocks:
            copy.register_forward_pre_hook(keep, with_kwargs=True)
        with suppress(Exception):  # it may take other inputs
            trace.run(lambda copy: copy(**huggingface.example_inputs(model, *PROBE_SHAPE)))
