"""The built-in plugin "core". It is found through its entry point like any other, and the host never imports it."""

from collections.abc import Iterator

import sparseframe as sf


@sf.hookimpl
def sparseframe_layer_formats() -> Iterator[sf.LayerFormat]:
    for name, target, summary in [
        ("sparse", "sparse.linear:SparseLinear", "A linear layer that stores only its non-zeros, in some layout."),
        ("low_precision", "low_precision.linear:LowPrecisionLinear", "A linear layer with int8 or bfloat16 weights."),
        ("columns", "sparse_inputs.linear:ColumnLinear", "A linear layer that skips the weights of zero inputs."),
        ("quantized", "quantized:QuantizedFormat", "A weight that a quantization rewrite has made."),
    ]:
        yield sf.LayerFormat(name=name, summary=summary, target=f"sparseframe.layers.{target}")


@sf.hookimpl
def sparseframe_steps() -> Iterator[sf.StepKind]:
    for name, target, summary in [
        ("prune", "Prune", "Set weights to zero, and give each layer a mask."),
        ("recover", "Recover", "Train the kept weights to do what the dense model did."),
        ("sparsify_activations", "SparsifyActivations", "Set part of each layer's input to zero."),
        ("compress", "Compress", "Swap layers for smaller and faster ones."),
        ("quantize", "Quantize", "Store weights, such as embedding tables, in fewer bits."),
    ]:
        yield sf.StepKind(name=name, summary=summary, target=f"sparseframe:{target}")


@sf.hookimpl
def sparseframe_tasks() -> Iterator[sf.Task]:
    for name, target, priority, summary in [
        ("generic", "Evaluator", 0, "Any model: accuracy if there are labels, and the change in its outputs."),
        ("classification", "Classification", 5, "One class for each text, pair of texts or tensor: accuracy."),
        ("language_modeling", "LanguageModeling", 10, "The next token of a text, in windows: perplexity."),
    ]:
        yield sf.Task(name=name, summary=summary, priority=priority, target=f"sparseframe.evaluation.tasks:{target}")
