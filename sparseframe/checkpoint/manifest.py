"""The manifest of a checkpoint, and the names that the format fixes."""

from typing import Any, Literal

import attrs

from sparseframe.errors import CheckpointError

VERSION = 1
MANIFEST = "sparseframe.json"
WEIGHTS = "sparseframe.safetensors"  # not model.safetensors, which an ordinary loader would half understand
EXPORT_RECORD = "sparseframe-export.json"
EXPORT_WEIGHTS = "model.safetensors"


@attrs.frozen(kw_only=True)
class SparseWeight:
    """A weight that is stored as its entries. `shape` is (outputs, inputs), also when the layer is `transposed`."""

    shape: tuple[int, int]
    transposed: bool
    encoding: Literal["bitmask", "indices"]
    layout: str | None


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
    for the float buffers that are not part of the state, which a constructor makes in its own dtype.
    """

    version: int = VERSION
    transformers: TransformersModel | None
    sparse: dict[str, SparseWeight]
    masks: dict[str, Literal["entries", "bits"]]
    tied: dict[str, str]
    buffer_dtypes: dict[str, Literal["float16", "bfloat16", "float32", "float64"]]


def check_version(record: dict[str, Any]) -> None:
    version = record.get("version")
    if type(version) is not int or version < 1:
        raise CheckpointError(f"the format version is {version!r:.40}, which is no version")
    if version > VERSION:
        raise CheckpointError(
            f"it has format version {version}, and this sparseframe knows up to {VERSION}: upgrade it"
        )
