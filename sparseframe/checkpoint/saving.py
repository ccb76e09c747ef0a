"""The function `save`."""

import json
import os
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from sparseframe.checkpoint import embedders as embedder_files
from sparseframe.checkpoint import filters, roles
from sparseframe.checkpoint.card import CARD, Facts, card_text
from sparseframe.checkpoint.folder import check_writable, folder_path, is_foreign, listed_files, publish
from sparseframe.checkpoint.manifest import CHECKSUM_KEY, ENTRIES, MANIFEST, WEIGHTS, Manifest, Weight, checksum
from sparseframe.checkpoint.origin import recorded_origin
from sparseframe.checkpoint.state import (
    State,
    dense_bytes,
    dense_state,
    saveable_state,
    ties,
    unsaved_buffers,
)
from sparseframe.checkpoint.weight_file import Writer
from sparseframe.errors import CheckpointError, ConfigError, PluginError, blamed, describe, located
from sparseframe.host.registry import default_registry
from sparseframe.host.specs import LayerFormat
from sparseframe.host.text import format_bytes
from sparseframe.layers import encoding
from sparseframe.layers.fused.fusing import is_fused
from sparseframe.layers.low_precision.tied import TiedTable
from sparseframe.model import companions, embedders, huggingface, layer_masks, layers, pretrained, savers, structure
from sparseframe.model.layer_masks import Slot, filled_masks_warning
from sparseframe.model.layers import dtype_name
from sparseframe.model.packed import PackedModule, StoredWeight
from sparseframe.model.reports import Progress, Report, tracked
from sparseframe.model.selection import select


@attrs.frozen(kw_only=True, repr=False)
class SaveReport(Report):
    """The files that were written, and the bytes of the weight files among them, beside those of dense weights.

    `output_error` is the relative error of an ONNX graph in ONNX Runtime.
    """

    path: Path
    files: tuple[str, ...]
    weight_bytes: int
    dense_bytes: int
    notes: tuple[str, ...] = ()
    output_error: float | None = None

    def __str__(self) -> str:
        sizes = f"{format_bytes(self.weight_bytes)} of weights ({format_bytes(self.dense_bytes)} dense)"
        lines = [f"Wrote {self.path}: {sizes}."]
        if self.output_error is not None:
            lines.append(f"In ONNX Runtime its outputs are within {self.output_error:.2%} of the model's.")
        return "\n".join([*lines, *self.notes])


def save(
    model: nn.Module, folder: str | os.PathLike[str], *, tokenizer: Any = None, progress: Progress | None = None
) -> SaveReport:
    """Write a checkpoint that `load` reads back exactly, with its masks, compressed layers and sparse activations.

    Pruned weights are stored as their non-zeros, whether they are compressed or not. A model of
    sentence-transformers takes its tokenizer, modules and prompts along. The folder gets a model card.

    :param model: The model, which is not changed.
    :param folder: Where to write. An earlier checkpoint there is replaced whole or stays whole, and other files stay.
    :param tokenizer: Anything with `save_pretrained`, to be saved beside the weights.
    :param progress: A callback `progress(stage, done, total)`.
    :returns: A report with the `path`, the `files`, and their `weight_bytes` beside the `dense_bytes`.
    :raises CheckpointError: If the folder cannot be written, or the model holds something that cannot be saved.
    :raises ConfigError: If an argument is of the wrong kind.
    :raises TensorError: If a compressed layer's indices or codes have been changed.
    :raises PluginError: If a layer's plugin fails.
    """
    state = saveable_state(model)
    path = folder_path(folder)
    check_tokenizer(tokenizer)
    check_writable(path, MANIFEST, [WEIGHTS])
    writer = Writer(tensor for tensor in (*model.parameters(), *model.buffers()) if tensor.layout == torch.strided)
    manifest = _encode(model, state, writer.add, progress)
    notes = filled_masks_warning(model)
    more_files = companions.of_model(model, notes)
    size = dense_bytes(model, state)
    keeps = kept_files(model, tokenizer, path)

    def write(staging: Path) -> dict[str, Any]:
        whole = attrs.evolve(_described(manifest, model, staging, notes), fused=is_fused(model))
        content = attrs.asdict(whole)
        writer.write(staging / WEIGHTS, {CHECKSUM_KEY: checksum(content)})
        companions.write(more_files, staging)
        write_pretrained(tokenizer, staging)
        if is_foreign(path, MANIFEST, CARD):
            notes.append(f"{CARD} is your own or has been edited, so it stays, and is not the card of these weights.")
        else:
            names = [*(each.name for each in staging.iterdir()), *filter(keeps, listed_files(path / MANIFEST))]
            text = card_text(whole, names, Facts.of_size(size, (staging / WEIGHTS).stat().st_size))
            (staging / CARD).write_text(text, encoding="utf-8")
        return content

    files = publish(path, MANIFEST, write, keeps=keeps)
    return SaveReport(
        path=path,
        files=tuple(files),
        weight_bytes=(path / WEIGHTS).stat().st_size,
        dense_bytes=size,
        notes=tuple(notes),
    )


def stored_bytes(model: nn.Module) -> Counter[str]:
    """What `save` would write for each key of the dense model, and for each layer's filters."""
    state = saveable_state(model)
    sizes = Counter[str]()

    def count(tensors: dict[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            sizes[name if name in state else name.rpartition(":")[0]] += tensor.nbytes

    _encode(model, state, count, None)
    return sizes


def kept_files(model: nn.Module, tokenizer: object, folder: Path) -> Callable[[str], bool]:
    """Which files of an earlier save in `folder` still belong there: the tokenizer's, if it fits and none is given."""
    fits = tokenizer is None and pretrained.same_vocabulary(model, folder)
    return lambda name: fits and not companions.is_companion(name)


def write_pretrained(tokenizer: Any, folder: Path, what: str = "the tokenizer", **options: Any) -> None:
    try:
        if tokenizer is not None:
            with savers.without_checkpoints():
                tokenizer.save_pretrained(folder, **options)
    except Exception as error:  # the tokenizers library raises a bare Exception, also for a full disk
        raise CheckpointError(f"cannot write {what}: {describe(error)}") from error


def check_tokenizer(tokenizer: object) -> None:
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise ConfigError(f"tokenizer: expected an object with save_pretrained, not {type(tokenizer).__name__}")


def _described(manifest: Manifest, model: Any, staging: Path, notes: list[str]) -> Manifest:
    """With what `load` needs to rebuild the model, for which this writes the files. If it cannot, a note says why."""
    embedder = None
    if embedders.is_model(model):
        if reason := embedder_files.obstacle(model):
            notes.append(f"sentence-transformers cannot rebuild this model ({reason}): load it with model=.")
            return manifest
        embedder = embedder_files.write_settings(model, staging)
        model = model[0].model
    if not huggingface.is_model(model):
        return manifest
    pretrained.write_config(model, staging)
    origin = recorded_origin(model, dense_state(model), staging, notes)
    return attrs.evolve(manifest, transformers=origin, embedder=embedder if origin else None)


def _encode(
    model: nn.Module, state: State, take: Callable[[dict[str, Tensor]], None], progress: Progress | None
) -> Manifest:
    """`take` gets the tensors of one weight after another, by their names in the file."""
    dtypes: Any = {key: dtype_name(getattr(*at).dtype) for key, at in unsaved_buffers(model).items()}
    manifest = Manifest(
        transformers=None,
        weights={},
        masks={},
        tied=ties(state),
        buffer_dtypes=dtypes,
        roles=roles.recorded(model),
        structure=structure.recorded(model),
    )
    slots: dict[str, Slot] = {}  # by the key that holds their weight, which may be a tied embedding's
    for slot in [*layer_masks.masks(model), *(c.slot for c in select(model, None, None) if c.orientation)]:
        weight = state.get(slot.key)
        if isinstance(weight, Tensor) and weight.dim() >= 2 and weight.is_floating_point():
            slots.setdefault(manifest.tied.get(slot.key, slot.key), slot)

    records, tensors = filters.encode(model)
    manifest.filters.update(records)
    take(tensors)
    stored = [key for key in state if key not in manifest.tied]
    for key in tracked(stored, "save", progress):
        item = state[key]
        with located(key):
            if isinstance(item, TiedTable):  # whose head has left the model
                take({key: item.dequantize()})
            elif isinstance(item, PackedModule):
                take(_add_weight(manifest, key, *_packed(item)))
            else:
                take(_dense_layer(manifest, key, item, slots[key]) if key in slots else {key: item})
    return manifest


def _packed(item: PackedModule) -> tuple[str, StoredWeight]:
    with blamed(type(item).__name__):
        name, stored = item._stored()
        settings = json.loads(json.dumps(dict(stored.settings)))
        for part, tensor in stored.tensors.items():
            if not isinstance(tensor, Tensor) or tensor.layout != torch.strided or ":" in part:
                raise PluginError(f'the layer format "{name}" must encode dense tensors with plain names, not "{part}"')
    return default_registry().full_name(LayerFormat, name), attrs.evolve(stored, settings=settings)


def _dense_layer(manifest: Manifest, key: str, weight: Tensor, slot: Slot) -> dict[str, Tensor]:
    """The weight of a layer that is not compressed, as entries if that is smaller, and its mask."""
    mask = slot.mask
    if mask is not None and mask.shape != weight.shape:
        raise CheckpointError(f"it is {list(weight.shape)}, and its mask {list(mask.shape)}; prune it anew")
    kept = weight.detach() != 0
    mask_covers = False
    if mask is not None:
        extra_bytes = int(mask.count_nonzero() - kept.count_nonzero()) * weight.element_size()
        mask_covers = extra_bytes <= mask.numel() // 8 and not (kept & ~mask).any()  # training may fill the zeros
        kept = mask if mask_covers else kept
    transposed = layers.is_linear(slot.module) and layers.is_transposed(slot.module) and weight.dim() == 2
    stored = attrs.evolve(encoding.encode_dense(weight, kept, transposed), shape=tuple(weight.shape))
    as_entries = stored.settings["encoding"] is not None
    tensors = _add_weight(manifest, key, ENTRIES, stored) if as_entries else {key: weight}
    if mask is not None:
        manifest.masks[key] = "entries" if as_entries and mask_covers else "bits"
        if manifest.masks[key] == "bits":
            tensors[f"{key}:mask"] = encoding.to_bits(mask)
    return tensors


def _add_weight(manifest: Manifest, key: str, format: str, stored: StoredWeight) -> dict[str, Tensor]:
    """Gives the manifest a row, and returns the tensors by their names in the file."""
    row = Weight(format=format, shape=stored.shape, tensors=tuple(stored.tensors), settings=dict(stored.settings))
    manifest.weights[key] = row
    return {name: stored.tensors[part] for part, name in row.names(key).items()}
