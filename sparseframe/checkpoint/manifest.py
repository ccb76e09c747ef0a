"""The manifest of a checkpoint, and the names that the format fixes."""

import hashlib
import json
import math
from collections.abc import Mapping
from typing import Any, Literal

import attrs

from sparseframe.errors import CheckpointError
from sparseframe.layers.encoding import WHOLE
from sparseframe.model.embedders import Kind
from sparseframe.model.packed import Dtype
from sparseframe.model.structure import Cut

VERSION = 8
MANIFEST = "sparseframe.json"
WEIGHTS = "sparseframe.safetensors"  # not model.safetensors, which an ordinary loader would half understand
EXPORT_RECORD = "sparseframe-export.json"
EXPORT_WEIGHTS = "model.safetensors"
EXPORT_GRAPH = "model.onnx"
EXPORT_GGUF = "model.gguf"
ENTRIES = "entries"
CHECKSUM_KEY = "sparseframe.manifest"  # in the metadata of the weight file


@attrs.frozen(kw_only=True)
class Weight:
    """A weight of the dense `shape` that is stored as several `tensors`, which its `format` reads by its `settings`.

    The format is the "plugin:name" of a layer format, or `ENTRIES` for a weight that is an ordinary tensor in memory.
    """

    format: str
    shape: tuple[int, ...]
    tensors: tuple[str, ...]
    settings: dict[str, Any]

    def __attrs_post_init__(self) -> None:
        if min(self.shape, default=0) < 0:
            raise CheckpointError("a shape cannot be negative")
        if len(self.shape) > 64 or math.prod(max(size, 1) for size in self.shape) >= 2**56:
            raise CheckpointError("the shape is larger than any tensor")

    def names(self, key: str) -> dict[str, str]:
        """The name in the file of each of its tensors."""
        return {part: key if part == WHOLE else f"{key}:{part}" for part in self.tensors}


@attrs.frozen(kw_only=True)
class Role:
    """A matrix's axes in its layer, whether it is `pruned`, and why `prune` skips it by default, if it does.

    `names` are all that the model has for it, which differ from its key if it is tied, shared or renamed on export.
    """

    input_axis: int
    output_axis: int
    groups: int = 1
    pruned: bool = False
    skipped: str | None = None
    names: tuple[str, ...] = ()


@attrs.frozen(kw_only=True)
class Filter:
    """A filter on a layer's input. The `tensors` are the state of its `strategy`, a "plugin:name", or else masks.

    `axis` is that of the strategy's channels, or of the masks' `features`.
    """

    tensors: tuple[str, ...]
    axis: int
    features: tuple[tuple[int, ...], ...] | None = None
    strategy: str | None = None
    pattern: str | float | None = None
    options: dict[str, Any] = attrs.Factory(dict)
    max_tokens: int | None = None

    def keys(self, layer: str, number: int) -> list[str]:
        """Those of its tensors in the file, if it is that layer's filter of that number."""
        return [f"{layer}:filter{number}:{name}" for name in self.tensors]


@attrs.frozen(kw_only=True)
class TransformersModel:
    """`architecture` is looked up among the model classes of transformers, and nowhere else.

    `config` is the SHA-256 of what config.json says, whatever its spacing and line endings. Without a `pooler`,
    the model's own is left out.
    """

    architecture: str
    attention: Literal["eager", "sdpa"] | None
    config: str
    pooler: bool = True


@attrs.frozen(kw_only=True)
class Embedder:
    """The class of sentence-transformers that the folder's modules.json describes."""

    kind: Kind


@attrs.frozen(kw_only=True)
class Manifest:
    """Keys are those of the dense model's `state_dict`. `tied` maps a key to the one that holds its tensor.

    `masks` says whether a pruned weight's mask is its stored "entries" or has "bits" of its own. `buffer_dtypes` is
    for the float buffers that are not part of the state, which a constructor makes in its own dtype. `roles`
    lets a file be checked without its model. `filters` goes by the layers' names. `fused` says that the model ran
    its blocks fused. With an `embedder`, the keys are that model's, and `transformers` describes the one within it.
    `structure` has what `shrink` has cut, by the modules' names.
    """

    version: int = VERSION
    transformers: TransformersModel | None
    weights: dict[str, Weight]
    masks: dict[str, Literal["entries", "bits"]]
    tied: dict[str, str]
    buffer_dtypes: dict[str, Dtype]
    roles: dict[str, Role] = attrs.Factory(dict)
    filters: dict[str, tuple[Filter, ...]] = attrs.Factory(dict)
    fused: bool = False
    embedder: Embedder | None = None
    structure: dict[str, Cut] = attrs.Factory(dict)


@attrs.frozen(kw_only=True)
class ExportRecord:
    """What an export's record holds beside its list of files."""

    version: int = VERSION
    roles: dict[str, Role] = attrs.Factory(dict)


def checksum(content: Mapping[str, Any]) -> str:
    """The SHA-256 of the manifest's fields that decide what `load` returns, whatever their spacing and order."""
    fields = {key: value for key, value in content.items() if value and key not in ("version", "roles")}
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


def check_version(record: dict[str, Any]) -> None:
    version = record.get("version")
    if type(version) is not int or version < 1:
        raise CheckpointError(f"the format version is {version!r:.40}, which is no version")
    if version > VERSION:
        raise CheckpointError(
            f"it has format version {version}, and this sparseframe knows up to {VERSION}: upgrade it"
        )
