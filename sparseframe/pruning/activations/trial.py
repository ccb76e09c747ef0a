"""Tries filters on a shallow copy of the model, and watches the inputs of its layers."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence

import attrs
import torch
from torch import Tensor, nn

from sparseframe.calibration.fisher import Objective
from sparseframe.errors import TensorError
from sparseframe.layers.sparse_inputs.filters import Strategy, StrategyFilter, blamed
from sparseframe.model import input_filters
from sparseframe.model.batch import Batch, explained
from sparseframe.model.fast_matmul import FastMatmuls
from sparseframe.model.padding import Padding
from sparseframe.model.process_group import ProcessGroup
from sparseframe.torch_private import write_count


@attrs.frozen(eq=False)
class Site:
    """A layer whose input has its channels along `axis`. `norms` are those of each channel's `weights` weights."""

    name: str
    module: nn.Module
    axis: int
    norms: Tensor
    weights: int


Sums = dict[Site, dict[str, Tensor]]
_Watch = Callable[[Site, Tensor], Tensor]


class Trial:
    """`model` is the shallow copy, in which the sites have the `filters` in place of any earlier strategy's.

    Each method returns sums over all ranks, for the sites that the batches reach.
    """

    def __init__(self, model: nn.Module, sites: Sequence[Site], group: ProcessGroup) -> None:
        copy_of = input_filters.unobserved_copies(model)
        self.model = copy_of[model]
        self.filters: dict[Site, StrategyFilter] = {}
        self._sites = sites
        self._group = group
        self._watch: _Watch = self._filtered
        for site in sites:
            input_filters.remove(copy_of[site.module], StrategyFilter)
            input_filters.Tap(functools.partial(lambda site, x: self._watch(site, x), site)).attach(
                copy_of[site.module]
            )

    def measure(self, strategy: Strategy, batches: Iterable[Batch]) -> Sums:
        """What the strategy measures of each site's input. Layers that read the same tensor share the work."""
        sums: Sums = {}
        latest: list[tuple[Tensor, object, Mapping[str, Tensor]]] = []

        def watch(padding: Padding, site: Site, x: Tensor) -> Tensor:
            state = x.is_inference() or write_count(x), site.axis, "decoder" in site.name
            if not latest or latest[0][0] is not x or latest[0][1] != state:
                rows = _rows(x, site, padding).float()
                if not rows.isfinite().all():
                    raise TensorError(f"{site.name or 'the model'}: its input holds NaN or infinity on the data")
                with blamed(strategy.name):
                    latest[:] = [(x, state, {key: t.cpu() for key, t in strategy.rule.measure(rows).items()})]
                latest[:] = latest if len(rows) else []
            if latest:
                _add(sums, site, latest[0][2])
            return self._filtered(site, x)

        return self._run(batches, watch, sums)

    def count_zeros(self, batches: Iterable[Batch]) -> Sums:
        """The "zeros" among the "inputs" that each site's layer gets."""
        sums: Sums = {}

        def watch(padding: Padding, site: Site, x: Tensor) -> Tensor:
            rows = _rows(x := self._filtered(site, x), site, padding)
            if rows.numel():
                inputs = torch.tensor(rows.numel())
                _add(sums, site, {"zeros": inputs - rows.count_nonzero().cpu(), "inputs": inputs})
            return x

        return self._run(batches, watch, sums)

    def harms(self, choices: Mapping[Site, Sequence[StrategyFilter]], batches: Iterable[Batch]) -> Sums:
        """The "harms" of each site's choices: the squared slopes of random losses along their change to each token."""
        sums: Sums = {}
        generator = torch.Generator().manual_seed(self._group.rank)

        def note(site: Site, x: Tensor, grad: Tensor) -> None:
            slopes = [torch.linalg.vecdot(x - each.apply(x), grad, dim=site.axis) for each in choices[site]]
            _add(sums, site, {"harms": torch.stack([slope.double().square().sum().cpu() for slope in slopes])})

        def watch(padding: Padding, site: Site, x: Tensor) -> Tensor:
            if site in choices and torch.is_grad_enabled():
                x = x.view_as(x) if x.requires_grad else x.detach().requires_grad_()  # for this layer's gradient alone
                x.register_hook(functools.partial(note, site, x.detach()))
            return x

        def differentiate(batch: Batch) -> None:
            loss = Objective().random_loss(self.model, batch, generator)
            if loss.requires_grad:
                loss.backward()

        return self._run(batches, watch, sums, differentiate)

    def _filtered(self, site: Site, x: Tensor) -> Tensor:
        if site not in self.filters:
            return x
        with blamed(self.filters[site].strategy.name):
            return self.filters[site].apply(x)

    def _run(
        self,
        batches: Iterable[Batch],
        watch: Callable[[Padding, Site, Tensor], Tensor],
        sums: Sums,
        call: Callable[[Batch], None] | None = None,
    ) -> Sums:
        def own() -> list[dict[str, Tensor] | None]:
            for batch in batches:
                self._watch = functools.partial(watch, Padding(self.model, batch))
                with FastMatmuls(), explained(batch):
                    call(batch) if call else batch.run(self.model)
            self._watch = self._filtered
            return [sums.pop(site, None) for site in self._sites]

        for share in self._group.gather(own):
            for site, found in zip(self._sites, share, strict=True):
                if found is not None:
                    _add(sums, site, found)
        return sums


def _rows(x: Tensor, site: Site, padding: Padding) -> Tensor:
    x = x.movedim(site.axis, -1)
    return padding.dropped_from(x, x.dim() - 1, site.name).reshape(-1, x.shape[-1])


def _add(sums: Sums, site: Site, terms: Mapping[str, Tensor]) -> None:
    own = sums.setdefault(site, {})
    own |= {key: own[key] + term if key in own else term for key, term in terms.items()}
