"""The function `export`."""

import os
import warnings
from pathlib import Path
from typing import Any

import attrs
from safetensors.torch import save_file
from torch import Tensor, nn

from sparseframe.checkpoint import roles
from sparseframe.checkpoint.folder import check_writable, folder_path, publish
from sparseframe.checkpoint.manifest import EXPORT_RECORD, EXPORT_WEIGHTS, ExportRecord
from sparseframe.checkpoint.origin import obstacle
from sparseframe.checkpoint.saving import SaveReport, check_tokenizer, kept_files, write_pretrained
from sparseframe.checkpoint.state import dense_bytes, dense_state, saveable_state, separate
from sparseframe.errors import CheckpointError, some
from sparseframe.layers.quantized import quantized_weights
from sparseframe.model import companions, embedders, huggingface, input_filters, layer_masks, layers, pretrained
from sparseframe.model.compressed import densified
from sparseframe.model.input_filters import InputFilter
from sparseframe.model.layer_masks import filled_masks_warning


def export(model: nn.Module, folder: str | os.PathLike[str], *, tokenizer: Any = None) -> SaveReport:
    """Write plain dense weights, zeros included, that load without sparseframe.

    A model of transformers or sentence-transformers becomes a folder that its library opens. Any other becomes
    model.safetensors, for `fresh.load_state_dict(safetensors.torch.load_file(...))`.

    :param model: The model, which is not changed.
    :param folder: Where to write. An earlier export there is replaced whole or stays whole.
    :param tokenizer: Anything with `save_pretrained`, to be saved beside the weights.
    :returns: A report like that of `save`. Its `notes` say what plain weights cannot hold.
    :raises CheckpointError: If the folder cannot be written, or the model holds something that cannot be saved.
    :raises ConfigError: If an argument is of the wrong kind.
    :raises TensorError: If a compressed layer's indices or codes have been changed.
    :raises PluginError: If a layer's plugin fails.
    """
    size = dense_bytes(model, saveable_state(model))
    path = folder_path(folder)
    check_tokenizer(tokenizer)
    is_opened_by_library = huggingface.is_model(model) or embedders.is_model(model)
    if is_opened_by_library and any(map(huggingface.saves_only_adapters, model.modules())):
        raise CheckpointError("transformers would write only this model's adapters; merge them first, or use sf.save")
    check_writable(path, EXPORT_RECORD, [EXPORT_WEIGHTS])
    dense = densified(model)
    notes = [*filled_masks_warning(model), *_fold_filters(dense)]
    state = _float_state(dense)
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
            if pretrained.architecture(model) and (reason := obstacle(model, dense_state(model), staging, notes)):
                notes.append(f"from_pretrained will give another model until you change it again: {reason}.")
                warnings.warn(notes[-1], stacklevel=4)
        elif embedders.is_model(dense):
            with pretrained.quiet():
                write_pretrained(dense, staging, "the model", create_model_card=False)
        else:
            save_file(separate(state), staging / EXPORT_WEIGHTS, metadata={"format": "pt"})
        return attrs.asdict(ExportRecord(roles=roles.as_written(roles.recorded(model), state, staging)))

    files = publish(path, EXPORT_RECORD, write, keeps=kept_files(model, tokenizer, path))
    written = sum((path / name).stat().st_size for name in files if name.endswith(".safetensors"))
    return SaveReport(path=path, files=tuple(files), weight_bytes=written, dense_bytes=size, notes=tuple(notes))


def _float_state(copied: nn.Module) -> dict[str, Tensor]:
    state: dict[str, Any] = dense_state(copied)
    floats = {weight: weight.dequantize() for weight in set(quantized_weights(copied).values())}
    return {key: floats[item] if isinstance(item, nn.Module) else item.detach() for key, item in state.items()}  # type: ignore[index]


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
