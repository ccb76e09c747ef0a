"""The verb `save`."""

import os
from collections import Counter
from pathlib import Path
from typing import Any

import attrs
from safetensors.torch import save_file
from torch import Tensor, nn

from sparseframe.checkpoint import encoding, filters, narrow, roles
from sparseframe.checkpoint.folder import check_writable, folder_path, publish
from sparseframe.checkpoint.manifest import MANIFEST, WEIGHTS, Manifest, Quantized, SparseWeight, TransformersModel
from sparseframe.checkpoint.rebuilding import check_settings
from sparseframe.checkpoint.state import (
    State,
    dense_bytes,
    dense_shapes,
    dense_state,
    saveable_state,
    separate,
    ties,
    unsaved_buffers,
)
from sparseframe.errors import CheckpointError, ConfigError, located
from sparseframe.model import huggingface, layer_masks, layers
from sparseframe.model.layer_masks import Slot
from sparseframe.narrow.linear import NarrowLinear
from sparseframe.quantized import QuantizedWeight
from sparseframe.reports import Progress, SaveReport, no_progress
from sparseframe.selection import select
from sparseframe.sparse.compressed import CompressedLinear
from sparseframe.sparse.linear import SparseLinear, entries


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
    notes = []

    def write(staging: Path) -> dict[str, Any]:
        save_file(separate(tensors), staging / WEIGHTS)
        origin = None
        if huggingface.is_model(model):
            huggingface.write_config(model, staging)
            if (origin := _origin(model, state, staging)) is None:
                notes.append("transformers cannot rebuild this model from its configuration: load it with model=.")
        if tokenizer is not None:
            tokenizer.save_pretrained(staging)
        return attrs.asdict(attrs.evolve(manifest, transformers=origin))

    files = publish(path, MANIFEST, write, keep_earlier=keeps_tokenizer(model, tokenizer, path))
    size = (path / WEIGHTS).stat().st_size
    return SaveReport(
        path=path, files=tuple(files), weight_bytes=size, dense_bytes=dense_bytes(state), notes=tuple(notes)
    )


def stored_bytes(model: nn.Module) -> Counter[str]:
    """What `save` would write for each key of the dense model, and for each layer's filters."""
    state, sizes = saveable_state(model), Counter[str]()
    for name, tensor in _encode(model, state, no_progress)[1].items():
        sizes[name if name in state else name.rpartition(":")[0]] += tensor.nbytes
    return sizes


def keeps_tokenizer(model: nn.Module, tokenizer: object, folder: Path) -> bool:
    """Whether a tokenizer that an earlier save left in `folder` still belongs there."""
    return tokenizer is None and huggingface.same_vocabulary(model, folder)


def check_tokenizer(tokenizer: object) -> None:
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise ConfigError(f"tokenizer: expected an object with save_pretrained, not {type(tokenizer).__name__}")


def _origin(model: nn.Module, state: State, staging: Path) -> TransformersModel | None:
    """How `load` can rebuild the model, if that gives the same one. With a swapped head, for one, it does not."""
    if (architecture := huggingface.architecture(model)) is None:
        return None
    attention = huggingface.attention(model)
    try:
        check_settings(staging / "config.json")
        rebuilt = huggingface.empty_model(staging, architecture, attention)
    except (CheckpointError, ConfigError):
        return None
    if dense_shapes(dense_state(rebuilt)) != dense_shapes(state):
        return None
    return TransformersModel(architecture=architecture, attention=attention, config=huggingface.config_digest(staging))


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
    for done, key in enumerate(stored):
        progress("save", done, len(stored))
        item = state[key]
        with located(key):
            if isinstance(item, NarrowLinear):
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
    progress("save", len(stored), len(stored))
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
        spare_bytes = int(allowed.count_nonzero() - kept.count_nonzero()) * matrix.element_size()
        mask_covers = spare_bytes <= mask.numel() // 8 and not (kept & ~allowed).any()  # training may fill the zeros
        kept = allowed if mask_covers else kept
    count, shape = int(kept.count_nonzero()), (matrix.shape[0], matrix.shape[1])
    as_entries = count * matrix.element_size() + encoding.smallest(count, shape)[1] < matrix.nbytes
    tensors = {key: weight}
    if as_entries:
        places = kept.flatten().nonzero().flatten()
        about = {
            "shape": shape,
            "transposed": transposed,
            "full_shape": tuple(weight.shape) if weight.dim() > 2 else None,
        }
        tensors = _sparse(manifest, key, places, matrix.flatten()[places], layout=None, **about)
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


def _sparse(manifest: Manifest, key: str, places: Tensor, values: Tensor, **about: Any) -> dict[str, Tensor]:
    chosen = encoding.smallest(len(places), about["shape"])[0]
    manifest.sparse[key] = SparseWeight(encoding=chosen, **about)
    parts = {"values": values, **encoding.encode(places.cpu(), about["shape"], chosen)}
    return {f"{key}:{part}": tensor for part, tensor in parts.items()}
