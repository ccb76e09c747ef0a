"""The function `export`."""

import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, get_args

import attrs
from safetensors.torch import save_file
from torch import Tensor, nn

from sparseframe.checkpoint import roles
from sparseframe.checkpoint.folder import check_writable, folder_path, publish
from sparseframe.checkpoint.gguf import writing as gguf
from sparseframe.checkpoint.manifest import EXPORT_GGUF, EXPORT_GRAPH, EXPORT_RECORD, EXPORT_WEIGHTS, ExportRecord
from sparseframe.checkpoint.onnx import writing as onnx
from sparseframe.checkpoint.origin import obstacle
from sparseframe.checkpoint.saving import SaveReport, check_tokenizer, kept_files, write_pretrained
from sparseframe.checkpoint.state import dense_bytes, dense_state, saveable_state, separate, ties
from sparseframe.errors import CheckpointError, ConfigError, some, suggest
from sparseframe.layers.low_precision.tied import TiedTable
from sparseframe.model import (
    companions,
    embedders,
    huggingface,
    input_filters,
    layer_masks,
    layers,
    pretrained,
    structure,
)
from sparseframe.model.compressed import densified
from sparseframe.model.input_filters import InputFilter
from sparseframe.model.layer_masks import filled_masks_warning

Format = Literal["safetensors", "onnx", "gguf"]


def export(
    model: nn.Module,
    folder: str | os.PathLike[str],
    *,
    tokenizer: Any = None,
    format: Format = "safetensors",
    example: Any = None,
) -> SaveReport:
    """Write the model in a form that loads without sparseframe.

    With "safetensors" that is plain dense weights, zeros included. A model of transformers or sentence-transformers
    becomes a folder that its library opens. Any other becomes model.safetensors, for
    `fresh.load_state_dict(safetensors.torch.load_file(...))`.

    With "onnx" it is model.onnx: one forward pass in standard operators, with dynamic shapes, and in int8 where the
    model is. The graph is tried in ONNX Runtime before it is kept.

    With "gguf" it is model.gguf, for llama.cpp: a Llama, a Mistral or a Qwen with its tokenizer, in Q8_0 where the
    model is in int8.

    :param model: The model, which is not changed.
    :param folder: Where to write. An earlier export there is replaced whole or stays whole.
    :param tokenizer: Anything with `save_pretrained`, to be saved beside the weights.
    :param format: "safetensors", "onnx" or "gguf".
    :param example: For "onnx", a batch of inputs, or texts for a model of sentence-transformers. One is made up for a
        Hugging Face model.
    :returns: A report like that of `save`. Its `notes` say what the format cannot hold, and for "onnx" its
        `output_error` is the largest relative error of an output.
    :raises CheckpointError: If the folder cannot be written, or the model holds something that cannot be saved.
    :raises ConfigError: If an argument is of the wrong kind, or a library is missing.
    :raises TensorError: If a compressed layer's indices or codes have been changed.
    :raises PluginError: If a layer's plugin fails.
    """
    if format not in get_args(Format):
        raise ConfigError(f"format: {format!r:.40} is not allowed. {suggest(str(format), get_args(Format))}")
    if example is not None and format != "onnx":
        raise ConfigError('example goes with format="onnx"')
    size = dense_bytes(model, saveable_state(model))
    path = folder_path(folder)
    check_tokenizer(tokenizer)
    if format == "onnx":
        return _export_graph(model, path, tokenizer, example, size)
    if format == "gguf":
        return _export_gguf(model, path, tokenizer, size)
    return _export_weights(model, path, tokenizer, size)


def _export_gguf(model: nn.Module, path: Path, tokenizer: Any, size: int) -> SaveReport:
    gguf.architecture(model)
    check_writable(path, EXPORT_RECORD, [EXPORT_GGUF])
    notes = filled_masks_warning(model)

    def write(staging: Path) -> dict[str, Any]:
        gguf.write(model, tokenizer, staging, notes)
        return attrs.asdict(ExportRecord())

    files = publish(path, EXPORT_RECORD, write, keeps=_kept(model, tokenizer, path))
    written = (path / EXPORT_GGUF).stat().st_size
    return SaveReport(path=path, files=tuple(files), weight_bytes=written, dense_bytes=size, notes=tuple(notes))


def _export_graph(model: Any, path: Path, tokenizer: Any, example: Any, size: int) -> SaveReport:
    onnx.require_libraries()
    check_writable(path, EXPORT_RECORD, [EXPORT_GRAPH])
    notes: list[str] = []
    errors = []
    more_files = companions.of_model(model, notes)
    if more_files and huggingface.is_text_encoder(model):
        notes.append("The graph gives a vector for each token. For pooled embeddings, export the SentenceTransformer.")

    if embedders.is_model(model) and any(model.prompts.values()):
        notes.append("The graph takes tokens, so put the model's prompts in front of your texts yourself.")
        if not all(getattr(module, "include_prompt", True) for module in model):
            raise CheckpointError("this model leaves its prompt out of the pooling, which the graph could not do")

    def write(staging: Path) -> dict[str, Any]:
        errors.append(onnx.write(model, example, tokenizer, staging, notes))
        inner = model.transformers_model if embedders.is_model(model) else model
        if huggingface.is_model(inner):
            inner.config.save_pretrained(staging)
        if embedders.is_model(model):
            write_pretrained(getattr(model, "processor", None), staging)
        write_pretrained(tokenizer, staging)
        companions.write(more_files, staging)
        return attrs.asdict(ExportRecord())

    files = publish(path, EXPORT_RECORD, write, keeps=_kept(model, tokenizer, path))
    written = sum((path / name).stat().st_size for name in files if name.startswith(EXPORT_GRAPH))
    return SaveReport(
        path=path,
        files=tuple(files),
        weight_bytes=written,
        dense_bytes=size,
        notes=tuple(notes),
        output_error=errors[0],
    )


def _export_weights(model: nn.Module, path: Path, tokenizer: Any, size: int) -> SaveReport:
    is_opened_by_library = huggingface.is_model(model) or embedders.is_model(model)
    if is_opened_by_library and any(map(huggingface.saves_only_adapters, model.modules())):
        raise CheckpointError("transformers would write only this model's adapters; merge them first, or use sf.save")
    check_writable(path, EXPORT_RECORD, [EXPORT_WEIGHTS])
    dense = densified(model)
    notes = [*filled_masks_warning(model), *_fold_filters(dense)]
    if structure.recorded(dense):
        structure.restore(dense)
        notes.append('The layers have their old shapes again, with zeros for what was removed; "onnx" stays small.')
    state = _float_state(dense, ties(dense_state(model)))
    more_files = companions.of_model(model, notes)

    if more_files and tokenizer is None:
        notes.append("SentenceTransformer also needs the tokenizer in the folder; pass it as tokenizer=.")
    for lost in {getattr(module, "dense_loses", None) for module in model.modules()} - {None, InputFilter.dense_loses}:
        names = [name for name, module in model.named_modules() if getattr(module, "dense_loses", None) == lost]
        notes.append(f"Plain weights cannot hold the {lost} of {some(names)}: the export runs without that.")

    def write(staging: Path) -> dict[str, Any]:
        write_pretrained(tokenizer, staging)
        companions.write(more_files, staging)
        if huggingface.is_model(dense):
            pretrained.save_pretrained(dense, staging, dict(state))
            if pretrained.architecture(model) and (
                reason := obstacle(model, dense_state(model), staging, notes, is_export=True)
            ):
                notes.append(f"from_pretrained will give another model until you change it again: {reason}.")
                warnings.warn(notes[-1], stacklevel=5)
        elif embedders.is_model(dense):
            with pretrained.quiet():
                write_pretrained(dense, staging, "the model", create_model_card=False)
        else:
            save_file(separate(state), staging / EXPORT_WEIGHTS, metadata={"format": "pt"})
        return attrs.asdict(ExportRecord(roles=roles.as_written(roles.recorded(model), state, staging)))

    files = publish(path, EXPORT_RECORD, write, keeps=_kept(model, tokenizer, path))
    written = sum((path / name).stat().st_size for name in files if name.endswith(".safetensors"))
    return SaveReport(path=path, files=tuple(files), weight_bytes=written, dense_bytes=size, notes=tuple(notes))


def _kept(model: nn.Module, tokenizer: Any, path: Path) -> Callable[[str], bool]:
    """The weights of an earlier export go, in whichever format they are."""
    keeps = kept_files(model, tokenizer, path)
    return lambda name: keeps(name) and not name.startswith("model")


def _float_state(copied: nn.Module, tied: dict[str, str]) -> dict[str, Tensor]:
    state: dict[str, Any] = dense_state(copied)
    state |= {key: state[tied[key]] for key, item in state.items() if isinstance(item, TiedTable) and key in tied}
    floats = {item: item.dequantize() for item in set(state.values()) if isinstance(item, nn.Module)}  # type: ignore[operator]
    return {key: floats[item] if isinstance(item, nn.Module) else item.detach() for key, item in state.items()}


def _fold_filters(copied: nn.Module) -> tuple[str, ...]:
    """Fixed masks of a linear layer's channels become zeros in its weight. Returns a note about any other filters."""
    sharers = layer_masks.sharers(copied)
    lost = []
    for name, layer in copied.named_modules():
        is_own = layers.is_plain_linear(layer) and len(sharers.get(id(layer.weight), ())) == 1
        for each in input_filters.filters(layer):
            if is_own and (kept := each.channels((matrix := layers.matrix(layer).detach()).shape[1])) is not None:
                layer.weight = nn.Parameter(layers.oriented(layer, matrix.where(kept.to(matrix.device), 0)))
            else:
                lost.append(name or "the model")
        input_filters.remove(layer)
    note = f"Plain weights cannot hold the activation sparsity of {some(lost)}: the export runs without it."
    return (note,) if lost else ()
