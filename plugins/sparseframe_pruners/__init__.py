"""Built-in pruners and scorers."""

from collections.abc import Iterator

import attrs
from attrs.validators import ge, le

import sparseframe as sf


@attrs.frozen(kw_only=True)
class WandaOptions:
    """Inputs that are seldom active count as larger, by `smoothing` times the layer's typical mean square."""

    smoothing: float = attrs.field(default=0.3, validator=[ge(0), le(1000)])


@attrs.frozen(kw_only=True)
class SparseGptOptions:
    """`damping` is added to the Hessian's diagonal, as a fraction of it. `smoothing` is as for wanda."""

    damping: float = attrs.field(default=0.1, validator=[ge(0), le(1000)])
    smoothing: float = attrs.field(default=0.03, validator=[ge(0), le(1000)])


@attrs.frozen(kw_only=True)
class AdmmOptions:
    """`damping` is added to the Hessian's diagonal, as a fraction of it. Each of the `iterations` is one matmul.

    An output that the fit has shrunk is scaled up again, by at most `max_gain`. `smoothing` is as for wanda.
    """

    damping: float = attrs.field(default=0.1, validator=[ge(0), le(1000)])
    iterations: int = attrs.field(default=20, validator=[ge(1), le(10_000)])
    max_gain: float = attrs.field(default=1.2, validator=[ge(1), le(1000)])
    smoothing: float = attrs.field(default=0.03, validator=[ge(0), le(1000)])


@sf.hookimpl
def sparseframe_pruners() -> Iterator[sf.Pruner]:
    yield sf.Pruner(
        name="magnitude",
        summary="Keep the weights of largest absolute value. Needs no data.",
        target="sparseframe_pruners.scoring:magnitude",
        needs="nothing",
    )
    yield sf.Pruner(
        name="wanda",
        summary="Keep the weights with the largest magnitude times the norm of their input.",
        target="sparseframe_pruners.scoring:wanda",
        needs="squares",
        options=WandaOptions,
    )
    yield sf.Pruner(
        name="sparsegpt",
        summary="Prune input by input, and let the later weights make up for each loss.",
        target="sparseframe_pruners.sparsegpt:prune",
        needs="hessian",
        options=SparseGptOptions,
    )
    yield sf.Pruner(
        name="admm",
        summary="Prune gradually while all kept weights are fitted to the layer's output. The best quality.",
        target="sparseframe_pruners.admm:prune",
        needs="hessian",
        options=AdmmOptions,
        objective="model",
    )


@sf.hookimpl
def sparseframe_scorers() -> Iterator[sf.Scorer]:
    yield sf.Scorer(
        name="obs",
        summary="Remove in turn the heads and neurons that the others can best make up for. The best quality.",
        target="sparseframe_pruners.scorers:obs",
    )
    yield sf.Scorer(
        name="activation",
        summary="Keep the heads and neurons that add most to the output by themselves.",
        target="sparseframe_pruners.scorers:activation",
    )
