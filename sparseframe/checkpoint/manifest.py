"""The manifest of a checkpoint, and the names that the format fixes."""

import hashlib
import json
import math
from collections.abc import Mapping
from typing import Any, Literal

import attrs

from sparseframe.errors import CheckpointError
from sparseframe.layers.precision import Precision

VERSION = 4
MANIFEST = "sparseframe.json"
WEIGHTS = "sparseframe.safetensors"  # not model.safetensors, which an ordinary loader would half understand
EXPORT_RECORD = "sparseframe-export.json"
EXPORT_WEIGHTS = "model.safetensors"
CHECKSUM_KEY = "sparseframe.manifest"  # in the metadata of the weight file

Dtype = Literal["float16", "bfloat16", "float32", "float64"]


@attrs.frozen(kw_only=True)
class SparseWeight:
    """A weight that is stored as its entries. `shape` is (outputs, inputs), also when the layer is `transposed`.

    A weight of a higher rank has a `full_shape`, and its matrix is that tensor flattened from axis 1.
    """

    shape: tuple[int, int]
    transposed: bool
    encoding: Literal["bitmask", "indices"]
    layout: str | None
    full_shape: tuple[int, ...] | None = None

    def __attrs_post_init__(self) -> None:
        full = self.full_shape
        _check_shape(full or self.shape)
        if full is not None and (self.transposed or self.layout or (*full[:1], math.prod(full[1:])) != self.shape):
            raise CheckpointError(f"full_shape {list(full)} does not go with the other fields")

    @property
    def dense_shape(self) -> tuple[int, ...]:
        """The shape in which the layer holds it."""
        return self.full_shape or self.shape[:: -1 if self.transposed else 1]


@attrs.frozen(kw_only=True)
class Narrow:
    """The rounded weight of a layer that takes `dtype`. Without an `encoding`, it is stored whole.

    `layout` and `rows` are what the user gave `compress`. The kernel is chosen where the checkpoint is loaded.
    """

    shape: tuple[int, int]
    transposed: bool
    dtype: Dtype
    precision: Precision
    pruned: bool
    encoding: Literal["bitmask", "indices"] | None
    layout: str | None
    rows: tuple[int, ...] | None

    def __attrs_post_init__(self) -> None:
        _check_shape(self.shape)
        if not all(1 <= number < 2**63 for number in (*self.shape, *(self.rows or ()))):
            raise CheckpointError("sizes and row counts must be positive")

    @property
    def dense_shape(self) -> tuple[int, ...]:
        """The shape in which the layer held it."""
        return self.shape[:: -1 if self.transposed else 1]


@attrs.frozen(kw_only=True)
class Role:
    """A matrix's axes in its layer, whether it is `pruned`, and why `prune` spares it by default, if it does.

    `names` are all that the model has for it, which differ from its key if it is tied, shared or renamed on export.
    """

    input_axis: int
    output_axis: int
    groups: int = 1
    pruned: bool = False
    spared: str | None = None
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
class Quantized:
    """A float weight of `shape` and `dtype`, which the `rewrite`, a "plugin:name", has turned into `tensors`."""

    shape: tuple[int, ...]
    dtype: Dtype
    tensors: tuple[str, ...]
    rewrite: str
    bits: int
    options: dict[str, Any]

    def __attrs_post_init__(self) -> None:
        _check_shape(self.shape)


@attrs.frozen(kw_only=True)
class TransformersModel:
    """`architecture` is looked up among the model classes of transformers, and nowhere else.

    `config` is the SHA-256 of what config.json says, whatever its spacing and line endings.
    """

    architecture: str
    attention: Literal["eager", "sdpa"] | None
    config: str


@attrs.frozen(kw_only=True)
class Manifest:
    """Keys are those of the dense model's `state_dict`. `tied` maps a key to the one that holds its tensor.

    `masks` says whether a pruned weight's mask is its stored "entries" or has "bits" of its own. `buffer_dtypes` is
    for the float buffers that are not part of the state, which a constructor makes in its own dtype. `roles`
    lets a file be checked without its model. `filters` goes by the layers' names, and `columns` lists the keys of the
    weights that `compress` has joined with their layer's last filter.
    """

    version: int = VERSION
    transformers: TransformersModel | None
    sparse: dict[str, SparseWeight]
    masks: dict[str, Literal["entries", "bits"]]
    tied: dict[str, str]
    buffer_dtypes: dict[str, Dtype]
    roles: dict[str, Role] = attrs.Factory(dict)
    filters: dict[str, tuple[Filter, ...]] = attrs.Factory(dict)
    columns: list[str] = attrs.Factory(list)
    quantized: dict[str, Quantized] = attrs.Factory(dict)
    narrow: dict[str, Narrow] = attrs.Factory(dict)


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


def _check_shape(shape: tuple[int, ...]) -> None:
    if min(shape, default=0) < 0:
        raise CheckpointError("a shape cannot be negative")
    if len(shape) > 64 or math.prod(max(size, 1) for size in shape) >= 2**56:
        raise CheckpointError("the shape is larger than any tensor")
