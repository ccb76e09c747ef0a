"""The function `save`."""

import os
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import attrs
from safetensors.torch import save_file
from torch import Tensor, nn

from sparseframe.checkpoint import companions, filters, narrow, roles
from sparseframe.checkpoint.folder import check_writable, folder_path, publish
from sparseframe.checkpoint.manifest import (
    CHECKSUM_KEY,
    MANIFEST,
    WEIGHTS,
    Manifest,
    Quantized,
    SparseWeight,
    checksum,
)
from sparseframe.checkpoint.origin import recorded_origin
from sparseframe.checkpoint.state import (
    State,
    dense_bytes,
    saveable_state,
    separate,
    ties,
    unsaved_buffers,
)
from sparseframe.errors import CheckpointError, ConfigError, describe, located
from sparseframe.host.text import format_bytes
from sparseframe.layers import encoding
from sparseframe.layers.low_precision.linear import LowPrecisionLinear
from sparseframe.layers.quantized import QuantizedWeight
from sparseframe.layers.sparse.linear import SparseLinear, entries
from sparseframe.model import huggingface, layer_masks, layers, pretrained
from sparseframe.model.compressed import CompressedLinear
from sparseframe.model.layer_masks import Slot, filled_masks_warning
from sparseframe.model.reports import Progress, Report, no_progress, tracked
from sparseframe.model.selection import select


@attrs.frozen(kw_only=True, repr=False)
class SaveReport(Report):
    """The files that were written, and the bytes of the weight files among them, beside those of dense weights."""

    path: Path
    files: tuple[str, ...]
    weight_bytes: int
    dense_bytes: int
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        sizes = f"{format_bytes(self.weight_bytes)} of weights ({format_bytes(self.dense_bytes)} dense)"
        return "\n".join([f"Wrote {self.path}: {sizes}.", *self.notes])


def save(
    model: nn.Module, folder: str | os.PathLike[str], *, tokenizer: Any = None, progress: Progress | None = None
) -> SaveReport:
    """Write a checkpoint that `load` reads back exactly, masks, compressed layers and sparse activations included.

    Pruned weights are stored as their entries, whether compressed or not. `tokenizer` is anything that has
    `save_pretrained`. An earlier checkpoint in `folder` is replaced whole or stays whole, and no other file is touched.
    """
    state, path = saveable_state(model), folder_path(folder)
    check_tokenizer(tokenizer)
    check_writable(path, MANIFEST, [WEIGHTS])
    manifest, tensors = _encode(model, state, progress or no_progress)
    notes = filled_masks_warning(model)
    more_files = companions.of_model(model, notes)

    def write(staging: Path) -> dict[str, Any]:
        origin = None
        if huggingface.is_model(model):
            pretrained.write_config(model, staging)
            origin = recorded_origin(model, state, staging, notes)
        content = attrs.asdict(attrs.evolve(manifest, transformers=origin))
        save_file(separate(tensors), staging / WEIGHTS, {CHECKSUM_KEY: checksum(content)})
        companions.write(more_files, staging)
        write_pretrained(tokenizer, staging)
        return content

    files = publish(path, MANIFEST, write, keeps=kept_files(model, tokenizer, path))
    return SaveReport(
        path=path,
        files=tuple(files),
        weight_bytes=(path / WEIGHTS).stat().st_size,
        dense_bytes=dense_bytes(model, state),
        notes=tuple(notes),
    )


def stored_bytes(model: nn.Module) -> Counter[str]:
    """What `save` would write for each key of the dense model, and for each layer's filters."""
    state, sizes = saveable_state(model), Counter[str]()
    for name, tensor in _encode(model, state, no_progress)[1].items():
        sizes[name if name in state else name.rpartition(":")[0]] += tensor.nbytes
    return sizes


def kept_files(model: nn.Module, tokenizer: object, folder: Path) -> Callable[[str], bool]:
    """Which files of an earlier save in `folder` still belong there: the tokenizer's, if it fits and none is given."""
    fits = tokenizer is None and pretrained.same_vocabulary(model, folder)
    return lambda name: fits and not companions.is_companion(name)


def write_pretrained(tokenizer: Any, folder: Path, what: str = "the tokenizer", **options: Any) -> None:
    try:
        if tokenizer is not None:
            tokenizer.save_pretrained(folder, **options)
    except Exception as error:  # the tokenizers library raises a bare Exception, also for a full disk
        raise CheckpointError(f"cannot write {what}: {describe(error)}") from error


def check_tokenizer(tokenizer: object) -> None:
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise ConfigError(f"tokenizer: expected an object with save_pretrained, not {type(tokenizer).__name__}")


def _encode(model: nn.Module, state: State, progress: Progress) -> tuple[Manifest, dict[str, Tensor]]:
    dtypes: Any = {key: str(getattr(*at).dtype).removeprefix("torch.") for key, at in unsaved_buffers(model).items()}
    manifest = Manifest(
        transformers=None, sparse={}, masks={}, tied=ties(state), buffer_dtypes=dtypes, roles=roles.recorded(model)
    )
    slots: dict[str, Slot] = {}  # by the key that holds their weight, which may be a tied embedding's
    for slot in [*layer_masks.masks(model), *(c.slot for c in select(model, None, None) if c.orientation)]:
        if isinstance(weight := state.get(slot.key), Tensor) and weight.dim() >= 2 and weight.is_floating_point():
            slots.setdefault(manifest.tied.get(slot.key, slot.key), slot)

    records, tensors = filters.encode(model)
    manifest.filters.update(records)
    stored = [key for key in state if key not in manifest.tied]
    for key in tracked(stored, "save", progress):
        item = state[key]
        with located(key):
            if isinstance(item, LowPrecisionLinear):
                manifest.narrow[key], parts = narrow.encode(item)
                tensors |= {f"{key}:{part}": tensor for part, tensor in parts.items()}
            elif isinstance(item, SparseLinear):
                found = entries(item)
                about = {"shape": (item.out_features, item.in_features), "transposed": item.transposed}
                tensors |= _sparse(manifest, key, found.places, found.values, layout=found.layout, **about)
            elif isinstance(item, QuantizedWeight):
                tensors |= _quantized(manifest, key, item)
            elif isinstance(item, CompressedLinear):
                manifest.columns.append(key)
                tensors |= _dense_layer(manifest, key, item._dense_weight().detach().contiguous(), Slot(item, "weight"))
            else:
                tensors |= _dense_layer(manifest, key, item, slots[key]) if key in slots else {key: item}
    return manifest, tensors


def _dense_layer(manifest: Manifest, key: str, weight: Tensor, slot: Slot) -> dict[str, Tensor]:
    """The weight of a layer that is not compressed, as entries if that is smaller, and its mask."""
    layer = slot.module
    transposed = layers.is_linear(layer) and layers.is_transposed(layer) and weight.dim() == 2
    transposed = layer.transposed if isinstance(layer, CompressedLinear) else transposed
    matrix, mask = weight.detach().T if transposed else weight.detach().flatten(1), slot.mask
    if mask is not None and mask.shape != weight.shape:
        raise CheckpointError(f"it is {list(weight.shape)}, and its mask {list(mask.shape)}; prune it anew")
    kept = matrix != 0
    mask_covers = False
    if mask is not None:
        allowed = mask.T if transposed else mask.flatten(1)
        extra_bytes = int(allowed.count_nonzero() - kept.count_nonzero()) * matrix.element_size()
        mask_covers = extra_bytes <= mask.numel() // 8 and not (kept & ~allowed).any()  # training may fill the zeros
        kept = allowed if mask_covers else kept
    count, shape = int(kept.count_nonzero()), (matrix.shape[0], matrix.shape[1])
    as_entries = count * matrix.element_size() + encoding.smallest(count, shape)[1] < matrix.nbytes
    tensors = {key: weight}
    if as_entries:
        flat_indices = kept.flatten().nonzero().flatten()
        about = {
            "shape": shape,
            "transposed": transposed,
            "full_shape": tuple(weight.shape) if weight.dim() > 2 else None,
        }
        tensors = _sparse(manifest, key, flat_indices, matrix.flatten()[flat_indices], layout=None, **about)
    if mask is not None:
        manifest.masks[key] = "entries" if as_entries and mask_covers else "bits"
        if manifest.masks[key] == "bits":
            tensors[f"{key}:mask"] = encoding.to_bits(mask)
    return tensors


def _quantized(manifest: Manifest, key: str, weight: QuantizedWeight) -> dict[str, Tensor]:
    if weight.origin is None:
        raise CheckpointError("it was not made by quantize, so load could not tell which rewrite it needs")
    tensors, dtype = weight.state_dict(), str(weight.dtype).removeprefix("torch.")
    about: dict[str, Any] = attrs.asdict(weight.origin) | {"dtype": dtype}
    manifest.quantized[key] = Quantized(shape=tuple(weight.shape), tensors=tuple(tensors), **about)
    return {f"{key}:{name}": tensor for name, tensor in tensors.items()}


def _sparse(manifest: Manifest, key: str, flat_indices: Tensor, values: Tensor, **about: Any) -> dict[str, Tensor]:
    chosen = encoding.smallest(len(flat_indices), about["shape"])[0]
    manifest.sparse[key] = SparseWeight(encoding=chosen, **about)
    parts = {"values": values, **encoding.encode(flat_indices.cpu(), about["shape"], chosen)}
    return {f"{key}:{part}": tensor for part, tensor in parts.items()}
