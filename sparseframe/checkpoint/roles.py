"""What each matrix in a file is to its model: as `save` and `export` record it, or else as its name suggests."""

import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import torch
from safetensors import safe_open
from torch import Tensor, nn

from sparseframe.checkpoint.manifest import Role
from sparseframe.errors import TensorError
from sparseframe.model import layer_masks, layer_types
from sparseframe.model.compressed import CompressedLayer, as_dense_layer
from sparseframe.model.selection import select, skipped_by_default

UNKNOWN = "not a weight that can be pruned"

_EMBEDDING = re.compile(
    r"(^|[._])(emb(ed(ding)?s?)?|embed_\w+|wte|wpe|shared(?=\.weight)|relative_attention_bias)(\.|$)"
)
_HEAD = re.compile(
    r"^(module\.|_orig_mod\.)*(head|classifier|pre_classifier|score|qa_outputs|cls|vocab_\w+|\w*predictions)\."
    r"|(^|\.)(\w*lm_head|classification_head|pooler)\."
)
_CONV1D = re.compile(r"(^|\.)(c_attn|q_attn|c_fc|c_proj)\.weight$")


def recorded(model: nn.Module) -> dict[str, Role]:
    """The role of each layer's matrix, by its key in the dense model's `state_dict`."""
    special = skipped_by_default(model)
    sharers = layer_masks.sharers(model)
    roles = {}
    for candidate in select(model, None, None):
        module = candidate.module
        slot = candidate.slot
        weight = module._parameters.get(slot.name)
        if isinstance(module, CompressedLayer):
            orientation = layer_types.weights_of(as_dense_layer(module)).get("weight", layer_types.Orientation())
            axes = orientation.axes(module.weight)
            is_pruned = module.is_pruned
            reasons = [special.get(module)]
        elif weight is None or weight.dim() < 2:
            continue
        else:
            try:
                axes = candidate.axes
            except TensorError:  # a mistaken registration must not stand in the way of saving
                continue
            reasons = [_skip_reason(other.module, special) for other in sharers[id(weight)]]
            if candidate.orientation is None:
                reasons.append(UNKNOWN)
            is_pruned = slot.mask is not None
        tied = [] if weight is None else [other.label for other in sharers[id(weight)]]
        roles[slot.key] = Role(
            input_axis=axes.inputs,
            output_axis=axes.outputs,
            groups=axes.groups,
            pruned=is_pruned,
            skipped=next(filter(None, reasons), None),
            names=tuple(dict.fromkeys([*candidate.names, *tied])),
        )
    return roles


def as_written(roles: dict[str, Role], state: Mapping[str, Tensor], folder: Path) -> dict[str, Role]:
    """The roles by the keys of the folder's files. transformers renames some, which their content reveals."""
    files: list[Any] = [safe_open(path, "pt", backend="pread") for path in folder.glob("*.safetensors")]
    written = {key: file for file in files for key in file.keys()}  # noqa: SIM118
    found = {key: role for key, role in roles.items() if key in written}
    if new := [key for key in written if key not in state and len(written[key].get_slice(key).get_shape()) >= 2]:
        missing = [key for key in roles if key in state and key not in written]
        gone = {_content(part): role for key in missing for part, role in _parts(state[key], roles[key])}
        found |= {key: role for key in new if (role := gone.get(_content(written[key].get_tensor(key))))}
    return found


def guessed(shapes: Mapping[str, Sequence[int]]) -> dict[str, Role]:
    """The roles that the usual names of torch and transformers suggest for the tensors of rank two or more."""
    matrices = {key: shape for key, shape in shapes.items() if len(shape) >= 2}
    named = {key for key in matrices if "weight" in key.rpartition(".")[2]}
    # GPT-2's layers hold (inputs, outputs). Other models use their names for nn.Linear, which c_attn's shape shows.
    transposed = any(key.endswith("c_attn.weight") and s[1] == 3 * s[0] for key, s in matrices.items())
    roles = {}
    for key in matrices:
        reason = "an embedding" if _EMBEDDING.search(key) else "an output head" if _HEAD.search(key) else None
        if reason is None and named and key not in named:
            reason = "not a layer's weight"
        if key.endswith("_orig") and f"{key.removesuffix('_orig')}_mask" in matrices:
            reason = "the values behind a mask of torch.nn.utils.prune"
        inputs = 0 if transposed and _CONV1D.search(key) else 1
        roles[key] = Role(input_axis=inputs, output_axis=1 - inputs, skipped=reason and f"{reason}, by its name")
    return roles


def _skip_reason(module: nn.Module, special: dict[nn.Module, str]) -> str | None:
    return "an embedding" if isinstance(module, nn.Embedding | nn.EmbeddingBag) else special.get(module)


def _parts(weight: Tensor, role: Role) -> Iterator[tuple[Tensor, Role]]:
    """The weight; and of a stack of experts, each one and its two halves, which may be written apart."""
    yield weight, role
    if weight.dim() == 3 and 0 not in (role.input_axis, role.output_axis):
        own = attrs.evolve(role, input_axis=role.input_axis - 1, output_axis=role.output_axis - 1)
        yield from ((part, own) for expert in weight for part in (expert, *expert.chunk(2, own.output_axis)))


def _content(tensor: Tensor) -> tuple[torch.Size, int]:
    return tensor.shape, zlib.crc32(tensor.detach().cpu().flatten().view(torch.uint8).numpy().data)
