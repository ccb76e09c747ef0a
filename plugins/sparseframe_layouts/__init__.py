"""Built-in layouts for sparse weights."""

from collections.abc import Iterator

import sparseframe as sf


@sf.hookimpl
def sparseframe_layout_handlers() -> Iterator[sf.LayoutHandler]:
    yield sf.LayoutHandler(
        name="csr",
        summary="Compressed rows with one-byte indices, for any pattern.",
        target="sparseframe_layouts.csr.layout:CsrLayout",
    )
    yield sf.LayoutHandler(
        name="nm",
        summary="N values and their positions for every M inputs, with M of 4, 8 or 16.",
        target="sparseframe_layouts.nm.layout:NmLayout",
    )
    for name, torch_layout, target, summary in [
        ("coo", "sparse_coo", "CooLayout", "torch's COO: the coordinates of each entry."),
        ("torch_csr", "sparse_csr", "TorchCsrLayout", "torch's CSR: compressed rows."),
        ("csc", "sparse_csc", "CscLayout", "torch's CSC: compressed columns."),
        ("bsr", "sparse_bsr", "BsrLayout", "torch's BSR: compressed rows of blocks."),
        ("bsc", "sparse_bsc", "BscLayout", "torch's BSC: compressed columns of blocks."),
    ]:
        module = "sparseframe_layouts.torch_layouts.layout"
        yield sf.LayoutHandler(name=name, summary=summary, target=f"{module}:{target}", torch_layout=torch_layout)
