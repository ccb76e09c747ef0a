"""The plugin's specs. Targets are strings, so that listing plugins imports no torch."""

from collections.abc import Iterator

import attrs
from attrs.validators import ge, gt, lt

import sparseframe as sf

SPARSEFRAME_PLUGIN_API = 3


@attrs.frozen(kw_only=True)
class RiaOptions:
    """The size of a weight's input counts to this `power`."""

    power: float = attrs.field(default=0.5, validator=ge(0))


@attrs.frozen(kw_only=True)
class LowRankOptions:
    """The two factors together hold at most the fraction `keep` of the dense weight's values."""

    keep: float = attrs.field(default=0.5, validator=[gt(0), lt(1)])


@sf.hookimpl
def sparseframe_mask_algorithms() -> Iterator[sf.MaskAlgorithm]:
    yield sf.MaskAlgorithm(
        name="per_row",
        summary="Keep the same count of the best weights in every output.",
        patterns=("unstructured",),
        checker="per_row",
        target="sparseframe_example.per_row:select",
    )


@sf.hookimpl
def sparseframe_checkers() -> Iterator[sf.Checker]:
    yield sf.Checker(
        name="per_row",
        summary="At least the stated sparsity in every output.",
        patterns=("unstructured",),
        target="sparseframe_example.per_row:check",
    )


@sf.hookimpl
def sparseframe_pruners() -> Iterator[sf.Pruner]:
    yield sf.Pruner(
        name="ria",
        summary="Keep the weights that are large within their row and column, and whose input is large.",
        needs="squares",
        options=RiaOptions,
        target="sparseframe_example.ria:prune",
    )


@sf.hookimpl
def sparseframe_scorers() -> Iterator[sf.Scorer]:
    yield sf.Scorer(
        name="weight_norm",
        summary="Keep the heads and neurons that are read with the largest weights.",
        target="sparseframe_example.weight_norm:score",
    )


@sf.hookimpl
def sparseframe_layout_handlers() -> Iterator[sf.LayoutHandler]:
    yield sf.LayoutHandler(
        name="ell",
        summary="Rows padded to one length, multiplied by torch alone.",
        target="sparseframe_example.ell:Ell",
    )


@sf.hookimpl
def sparseframe_activation_sparsifiers() -> Iterator[sf.ActivationStrategy]:
    yield sf.ActivationStrategy(
        name="relative",
        summary="Zero the inputs below a calibrated multiple of their token's mean size.",
        target="sparseframe_example.relative:Relative",
    )


@sf.hookimpl
def sparseframe_quantization_rewrites() -> Iterator[sf.QuantizationRewrite]:
    yield sf.QuantizationRewrite(
        name="convolution",
        summary="Store the weights of nn.Conv2d as int8, with a scale for each output.",
        bits=(8,),
        target="sparseframe_example.convolution:ConvolutionRewrite",
    )


@sf.hookimpl
def sparseframe_layer_formats() -> Iterator[sf.LayerFormat]:
    yield sf.LayerFormat(
        name="low_rank",
        summary="A linear layer as two thin matrices, from its singular value decomposition.",
        options=LowRankOptions,
        target="sparseframe_example.low_rank:LowRankLinear",
    )


@sf.hookimpl
def sparseframe_steps() -> Iterator[sf.StepKind]:
    yield sf.StepKind(
        name="factorize",
        summary="Replace linear layers by low-rank ones.",
        target="sparseframe_example.factorize:Factorize",
    )


@sf.hookimpl
def sparseframe_tasks() -> Iterator[sf.Task]:
    yield sf.Task(
        name="balanced_classification",
        summary="Classification in which a rare class counts as much as a common one.",
        target="sparseframe_example.balanced:BalancedClassification",
    )
