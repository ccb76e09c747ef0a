"""Built-in layouts for sparse weights."""

from collections.abc import Iterator

import sparseframe as sf


@sf.hookimpl
def sparseframe_layout_handlers() -> Iterator[sf.LayoutHandler]:
    yield sf.LayoutHandler(
        name="csr",
        summary="Compressed rows with one-byte indices, for any pattern.",
        target="sparseframe_layouts.csr:CsrLayout",
    )
    yield sf.LayoutHandler(
        name="nm",
        summary="N values and their positions for every M inputs, with M of 4, 8 or 16.",
        target="sparseframe_layouts.nm:NmLayout",
    )
