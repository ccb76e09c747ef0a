"""What sparseframe knows about the models of sentence-transformers, without importing that library."""

import sys
from collections.abc import Sequence
from typing import Any, Literal

RESULTS = "sentence_embedding", "scores"
"""The keys under which an embedder and a reranker add their result to the features that they were given."""

Kind = Literal["SentenceTransformer", "CrossEncoder", "SparseEncoder", "MultiVectorEncoder"]
Role = Literal["query", "document"]

_KINDS: tuple[Kind, ...] = "SentenceTransformer", "CrossEncoder", "SparseEncoder", "MultiVectorEncoder"
_PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus"), None: ()}


def model_types() -> dict[Kind, type]:
    library = sys.modules.get("sentence_transformers")
    return {name: vars(library)[name] for name in _KINDS if name in vars(library)} if library else {}


def kind(model: Any) -> Kind | None:
    """The library's class that the model is an instance of. A SparseEncoder once was a SentenceTransformer too."""
    return next((name for name, cls in reversed(model_types().items()) if isinstance(model, cls)), None)


def is_model(model: Any) -> bool:
    return kind(model) is not None


def features(model: Any, inputs: Sequence[Any], role: Role | None = None, length: int | None = None) -> dict[str, Any]:
    """What `encode` or `predict` makes of texts or pairs; with a `role`, what `encode_query` or its like does."""
    name = next((name for name in _PROMPT_NAMES[role] if name in model.prompts), model.default_prompt_name)
    settings: dict[str, Any] = {} if role is None else {"task": role}
    if length is not None and length < (model.max_seq_length or 0):
        settings["max_length"] = length
    return dict(model.preprocess(list(inputs), prompt=model.prompts.get(name), **settings))
