"""Built-in mask algorithms and checkers."""

import functools
from collections.abc import Iterator

import attrs

import sparseframe as sf
from sparseframe_masks.solvers import LARGEST_BLOCK


@attrs.frozen(kw_only=True)
class BestOptions:
    """With `at_most`, a row or column may keep fewer than N, where that raises the sum."""

    at_most: bool = False


@sf.hookimpl
def sparseframe_mask_algorithms() -> Iterator[sf.MaskAlgorithm]:
    algorithm = functools.partial(sf.MaskAlgorithm, stacks=True, magnitudes=True)
    yield algorithm(
        name="1d",
        summary="Keep the N best of every M consecutive inputs.",
        checker="masks:1d",
        target="sparseframe_masks.nm:select_1d",
    )
    yield algorithm(
        name="2d_greedy",
        summary="Best first, up to N in each row and column of an M x M block.",
        checker="masks:2d",
        target="sparseframe_masks.nm:select_2d_greedy",
        largest_m=LARGEST_BLOCK,
    )
    yield algorithm(
        name="2d_best",
        summary="The largest sum with N in each row and column of an M x M block.",
        checker="masks:2d",
        target="sparseframe_masks.nm:select_2d_best",
        options=BestOptions,
        largest_m=LARGEST_BLOCK,
    )
    yield algorithm(
        name="unstructured",
        summary="Keep an exact count of the best weights, anywhere.",
        patterns=("unstructured",),
        checker="masks:density",
        target="sparseframe_masks.unstructured:select",
    )
    yield algorithm(
        name="block",
        summary="Keep an exact count of whole blocks, by their mean score.",
        patterns=("block",),
        checker="masks:block",
        target="sparseframe_masks.blocks:select",
    )


@sf.hookimpl
def sparseframe_checkers() -> Iterator[sf.Checker]:
    checker = functools.partial(sf.Checker, stacks=True)
    yield checker(
        name="1d",
        summary="At most N non-zeros in every M consecutive inputs.",
        target="sparseframe_masks.nm:check_1d",
    )
    yield checker(
        name="2d",
        summary="At most N non-zeros in each row and column of every M x M block.",
        target="sparseframe_masks.nm:check_2d",
    )
    yield checker(
        name="density",
        summary="At least the stated sparsity.",
        patterns=("unstructured",),
        target="sparseframe_masks.unstructured:check",
    )
    yield checker(
        name="block",
        summary="At least the stated fraction of blocks are all zero.",
        patterns=("block",),
        target="sparseframe_masks.blocks:check",
    )
