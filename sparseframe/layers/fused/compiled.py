"""What a stack has learnt of its modules: their forms, their packed weights, and programs for runs of them."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import nn

from sparseframe.layers.fused.arguments import Arguments
from sparseframe.layers.fused.obstacles import obstacle, tile_obstacle
from sparseframe.layers.fused.plan import Linear, Mlp, Projection, Sublayer
from sparseframe.layers.fused.probing import sizes_of
from sparseframe.layers.fused.recognition import Form, Unrecognised, recognise
from sparseframe.layers.fused.watch import Watch

if TYPE_CHECKING:
    from sparseframe.layers.fused.program import Program

_MOST_SIGNATURES = 32  # of one module; further kinds of call run on the layers


class Compiled:
    """It holds for as long as its `watch` sees no change."""

    def __init__(self, blocks: Sequence[nn.Module]) -> None:
        self.watch = Watch(module for block in blocks for module in block.modules())
        self._forms: dict[nn.Module, dict[Any, Form | None]] = {}
        self._programs: dict[tuple[tuple[Sublayer, ...], bool], Program] = {}
        self.obstacle = functools.cache(obstacle)
        self.tile_obstacle = functools.cache(tile_obstacle)
        self.pair = functools.cache(_pair)

    def form(self, module: nn.Module, arguments: Arguments, signature: Any, shape: Sequence[int]) -> Form | None:
        """None if this kind of call cannot be fused."""
        known = self._forms.setdefault(module, {})
        key = signature, shape[0] == 1, shape[1] == 1, shape[2]
        if key not in known:
            if len(known) >= _MOST_SIGNATURES or self.obstacle(module):
                return None
            try:
                known[key] = recognise(module, arguments, shape)
            except Unrecognised:
                known[key] = None
        return known[key]

    def pair_sizes(self, up: nn.Module, down: nn.Module) -> tuple[int, int] | None:
        """The inputs and the neurons of an MLP of these two layers, or None if it cannot be fused."""
        is_hindered = any(self.obstacle(layer) or self.tile_obstacle(layer) for layer in (up, down))
        if is_hindered or sizes_of(up)[1] != sizes_of(down)[0]:
            return None
        return sizes_of(up)

    def program(self, sublayers: tuple[Sublayer, ...], fills_cache: bool = False) -> "Program":
        key = sublayers, fills_cache
        if key not in self._programs:
            from sparseframe.layers.fused.program import Program

            self._programs[key] = Program(sublayers, self._packed, fills_cache)
        return self._programs[key]

    @functools.cached_property
    def _packed(self) -> Any:
        from sparseframe.layers.fused.weights import PackedWeights

        return PackedWeights()


def _pair(up: nn.Module, activation: str, down: nn.Module) -> tuple[Sublayer]:
    first, second = (Projection(Linear(layer), range(sizes_of(layer)[1])) for layer in (up, down))
    return (Sublayer(mixer=Mlp(up=first, activation=activation), output=second),)
