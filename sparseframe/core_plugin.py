"""The built-in plugin "core". It is found through its entry point like any other, and the host never imports it."""

from collections.abc import Iterator

import attrs
from attrs.validators import ge, le

import sparseframe as sf


@sf.hookimpl
def sparseframe_layer_formats() -> Iterator[sf.LayerFormat]:
    for name, target, summary in [
        ("sparse", "sparse.linear:SparseLinear", "A linear layer that stores only its non-zeros, in some layout."),
        ("low_precision", "low_precision.linear:LowPrecisionLinear", "A linear layer with int8 or bfloat16 weights."),
        ("convolution", "convolution.layer:CompressedConvolution", "A Conv1d or Conv2d, sparse or in low precision."),
        ("columns", "sparse_inputs.linear:ColumnLinear", "A linear layer that skips the weights of zero inputs."),
        ("removed", "removed:RemovedLinear", "A linear layer that has no weights left, and returns its bias."),
        ("quantized", "quantized:QuantizedFormat", "A weight that a quantization rewrite has made."),
    ]:
        yield sf.LayerFormat(name=name, summary=summary, target=f"sparseframe.layers.{target}")


@sf.hookimpl
def sparseframe_steps() -> Iterator[sf.StepKind]:
    for name, target, summary in [
        ("shrink", "Shrink", "Remove heads, neurons and halves of blocks, and refit what stays."),
        ("prune", "Prune", "Set weights to zero, and give each layer a mask."),
        ("recover", "Recover", "Train the kept weights to do what the dense model did."),
        ("sparsify_activations", "SparsifyActivations", "Set part of each layer's input to zero."),
        ("compress", "Compress", "Swap layers for smaller and faster ones."),
        ("quantize", "Quantize", "Store weights, such as embedding tables, in fewer bits."),
    ]:
        yield sf.StepKind(name=name, summary=summary, target=f"sparseframe:{target}")


@attrs.frozen(kw_only=True)
class TextToTextOptions:
    """`prefix` goes before each source, as in "summarize: ". `max_new_tokens` bounds what the model writes."""

    prefix: str = ""
    max_new_tokens: int = attrs.field(default=128, validator=[ge(1), le(2**16)])


@attrs.frozen(kw_only=True)
class SpeechOptions:
    """`language` is for Whisper, which otherwise detects it. `max_new_tokens` bounds what the model writes."""

    language: str | None = None
    max_new_tokens: int = attrs.field(default=224, validator=[ge(1), le(2**16)])


@sf.hookimpl
def sparseframe_tasks() -> Iterator[sf.Task]:
    options = {"text_to_text": TextToTextOptions, "speech_recognition": SpeechOptions}
    for name, module, priority, summary in [
        ("classification", None, 5, "One class for each text, pair of texts or tensor: accuracy and macro F1."),
        ("language_modeling", None, 10, "The next token of a text, in windows: perplexity."),
        ("similarity", "embedding", 6, "A score for each pair of texts: Spearman's correlation."),
        ("retrieval", "embedding", 7, "The passages that a query's embedding finds: nDCG@10."),
        ("reranking", "scoring", 7, "The order of a query's passages, by a score for each: nDCG@10."),
        ("token_classification", None, 8, "A tag for each word: the F1 of whole entities."),
        ("question_answering", None, 8, "The span of a context that answers a question: F1 and exact match."),
        ("image_classification", None, 8, "One class for each picture: top-1 accuracy."),
        ("speech_recognition", None, 8, "The words in a recording: word error rate."),
        ("text_to_text", None, 8, "What an encoder-decoder writes for a text: chrF."),
    ]:
        target = f"sparseframe.evaluation.tasks.{module or name}:{name.title().replace('_', '')}"
        yield sf.Task(name=name, summary=summary, priority=priority, target=target, options=options.get(name))
    summary = "Any model: accuracy if there are labels, and the change in its outputs."
    yield sf.Task(name="generic", summary=summary, priority=0, target="sparseframe:Evaluator")
