"""All that sparseframe knows about sentence-transformers, which it never imports."""

import sys
from typing import Any

RESULTS = "sentence_embedding", "scores"
"""The keys under which an embedder and a reranker add their result to the features that they were given."""


def model_types() -> tuple[type, ...]:
    library = sys.modules.get("sentence_transformers")
    names = "SentenceTransformer", "CrossEncoder", "SparseEncoder", "MultiVectorEncoder"
    return tuple(vars(library)[name] for name in names if name in vars(library)) if library else ()


def is_model(model: Any) -> bool:
    return isinstance(model, model_types())
