"""Makes up the arguments of a block, so that it can be probed before its first call."""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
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
        self._models = [module for module in model.modules() if huggingface.is_model(module)]
        self._untried = list(self._models)
        self._blocks = set(blocks)
        self._seen: dict[nn.Module, Arguments] = {}

    def of(self, block: nn.Module) -> Arguments | None:
        guess = guessed_arguments(block)
        if guess is not None:
            return guess
        for model in reversed([model for model in self._untried if block in set(model.modules())]):
            if block not in self._seen:
                self._untried.remove(model)
                self._seen = self._recorded(model, huggingface.example_inputs, *PROBE_SHAPE) | self._seen
        return self._seen.get(block)

    @functools.cached_property
    def usual(self) -> list[tuple[nn.Module, Arguments]]:
        """The blocks' calls within transformers models, for one sequence and several, with padding and without."""
        return [each for model in self._models for calls in self._usual_calls(model) for each in calls.items()]

    def _usual_calls(self, model: nn.Module) -> Iterator[dict[nn.Module, Arguments]]:
        many, length = PROBE_SHAPE
        for sequences in 1, many:
            yield self._recorded(model, huggingface.example_inputs, sequences, length)
            yield self._recorded(model, huggingface.padded_example, [length - 1] * sequences, length)

    def _recorded(self, model: Any, make_inputs: Callable[..., Any], *sizes: Any) -> dict[nn.Module, Arguments]:
        seen: dict[nn.Module, Arguments] = {}
        trace = Trace(model, zero_outputs)
        blocks = {copy: block for block, copy in trace.copy_of.items() if block in self._blocks}

        def keep(copy: nn.Module, args: Any, kwargs: Any) -> None:
            arguments = Arguments(args, kwargs)
            x = arguments.leaves[0]
            if arguments.signature() is not None and x.dim() == 3:
                seen.setdefault(blocks[copy], arguments)

        for copy in blocks:
            copy.register_forward_pre_hook(keep, with_kwargs=True)
        with suppress(Exception):  # it may take other inputs
            trace.run(lambda copy: copy(**make_inputs(model, *sizes)))
        return seen
