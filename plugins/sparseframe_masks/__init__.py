"""Built-in mask algorithms and checkers."""

from collections.abc import Iterator

import sparseframe as sf


@sf.hookimpl
def sparseframe_mask_algorithms() -> Iterator[sf.MaskAlgorithm]:
    yield sf.MaskAlgorithm(
        name="1d",
        summary="Keep the N best of every M consecutive inputs.",
        checker="masks:1d",
        target="sparseframe_masks.one_d:select",
    )
    yield sf.MaskAlgorithm(
        name="unstructured",
        summary="Keep an exact count of the best weights, anywhere.",
        patterns=("unstructured",),
        checker="masks:density",
        target="sparseframe_masks.unstructured:select",
    )


@sf.hookimpl
def sparseframe_checkers() -> Iterator[sf.Checker]:
    yield sf.Checker(
        name="1d",
        summary="At most N non-zeros in every M consecutive inputs.",
        target="sparseframe_masks.one_d:check",
    )
    yield sf.Checker(
        name="density",
        summary="At least the stated share of zeros.",
        patterns=("unstructured",),
        target="sparseframe_masks.unstructured:check",
    )
