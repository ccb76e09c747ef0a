"""After `import sparseframe.hf`, transformers and sentence-transformers open checkpoints, and write them.

Those libraries have no hook for a format of its own, so the import wraps `from_pretrained`, through which `pipeline`,
`SentenceTransformer` and `CrossEncoder` load too. Any other model passes through unchanged.
"""

from sparseframe.checkpoint import library_loading, library_saving

__all__: list[str] = []

library_loading.install()
library_saving.install()
