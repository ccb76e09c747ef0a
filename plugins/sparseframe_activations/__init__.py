"""Built-in activation strategies."""

from collections.abc import Iterator

import sparseframe as sf


@sf.hookimpl
def sparseframe_activation_sparsifiers() -> Iterator[sf.ActivationStrategy]:
    yield sf.ActivationStrategy(
        name="threshold",
        summary="Zero the inputs below a magnitude that is calibrated for each layer.",
        target="sparseframe_activations.rules:Threshold",
    )
    yield sf.ActivationStrategy(
        name="channels",
        summary="Zero the same channels in every token: those that add least to the layer's output.",
        target="sparseframe_activations.rules:Channels",
        patterns=("unstructured", "n:m"),
    )
    yield sf.ActivationStrategy(
        name="top_k",
        summary="Keep the largest inputs of each token. Needs no data.",
        target="sparseframe_activations.rules:TopK",
    )
    yield sf.ActivationStrategy(
        name="nm",
        summary="Keep the N largest of every M inputs of each token. Needs no data.",
        target="sparseframe_activations.rules:TopK",
        patterns=("n:m",),
    )
