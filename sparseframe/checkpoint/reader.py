"""Reads a checkpoint's tensors one at a time, checked against its manifest."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import attrs
import torch
from safetensors import safe_open
from torch import Tensor

from sparseframe.checkpoint import legacy
from sparseframe.checkpoint.folder import Record, digest, file_errors, opened, regular
from sparseframe.checkpoint.manifest import CHECKSUM_KEY, ENTRIES, MANIFEST, WEIGHTS, Manifest, checksum
from sparseframe.checkpoint.weight_file import LARGEST_COPY, Mapped
from sparseframe.errors import CheckpointError, blamed, located, some
from sparseframe.host.records import build
from sparseframe.host.registry import default_registry
from sparseframe.host.specs import LayerFormat
from sparseframe.layers import encoding
from sparseframe.model import paging
from sparseframe.model.packed import StoredWeight

# A few bytes can claim any shape. These bound the dense values where no model of the caller's vouches for them.
_FREE_VALUES = 2**26
_VALUES_PER_BYTE = 128
_LOW_PRECISION = "core:low_precision"
_SMALLEST_MAPPED = 2**25  # bytes of a file


class Reader:
    """`stored` lists the keys with a tensor of their own. `shapes` has every key's dense shape, tied ones too."""

    def __init__(self, file: Any, content: Mapping[str, Any], size: int) -> None:
        """`content` is that of the manifest, of any version, and `size` the bytes of the open weight file."""
        self._file = file
        self.mapped: Mapped | None = None
        self._content = content
        self.most_values = _FREE_VALUES + _VALUES_PER_BYTE * size
        found = {name: tuple(file.get_slice(name).get_shape()) for name in sorted(file.keys())}
        with located(MANIFEST):
            self.manifest = manifest = build(Manifest, legacy.upgraded(content, found))
        self._names = {key: weight.names(key) for key, weight in manifest.weights.items()}
        parts = {name for names in self._names.values() for name in names.values()}
        parts |= {f"{key}:mask" for key, kind in manifest.masks.items() if kind == "bits"}
        parts |= {key for name, own in manifest.filters.items() for k, f in enumerate(own) for key in f.keys(name, k)}
        if missing := sorted(parts - found.keys()):
            raise CheckpointError(f"{WEIGHTS} lacks {some(missing)}")
        self.shapes = {name: shape for name, shape in found.items() if name not in parts}
        if twice := sorted(self.shapes.keys() & manifest.weights.keys()):
            raise CheckpointError(f"{some(twice)} is stored twice")
        self._names |= {key: {encoding.WHOLE: key} for key in self.shapes}
        self.shapes |= {key: weight.shape for key, weight in manifest.weights.items()}
        # Largest first, so that what is read later fits into the gaps that earlier temporaries leave in the heap.
        sizes = {key: sum(math.prod(found[name]) for name in names.values()) for key, names in self._names.items()}
        self.stored = sorted(self.shapes, key=lambda key: -sizes[key])
        self._check_references()
        self.shapes |= {key: self.shapes[source] for key, source in manifest.tied.items()}

    def check_expansion(self, advice: str) -> None:
        count = sum(math.prod(max(size, 1) for size in self.shapes[key]) for key in self.stored)
        if count > self.most_values:
            raise CheckpointError(
                f"its weights stand for more than {self.most_values:,} values, the limit at this file size, {advice}"
            )

    def check_manifest(self) -> None:
        """Against the checksum in the weight file, which early checkpoints lack."""
        expected = (self._file.metadata() or {}).get(CHECKSUM_KEY)
        if expected is not None and expected != checksum(self._content):
            raise CheckpointError(f"{MANIFEST} is not what was saved: its checksum differs")

    def tensor(self, name: str, may_map: bool = False) -> Tensor:
        if may_map and self.mapped is not None and (found := self.mapped.tensor(name)) is not None:
            return found
        tensor: Tensor = self._file.get_tensor(name)
        # The rounding of a dense matmul depends on the weight's alignment, so it is copied to torch's own memory.
        return tensor.clone() if tensor.nbytes <= LARGEST_COPY else tensor

    def format(self, key: str) -> LayerFormat | None:
        """None for a weight that is an ordinary tensor in memory."""
        weight = self.manifest.weights.get(key)
        return (
            None if weight is None or weight.format == ENTRIES else default_registry().get(LayerFormat, weight.format)
        )

    def weight(self, key: str) -> StoredWeight:
        may_map = self.manifest.weights[key].format == _LOW_PRECISION  # which never writes to them
        tensors = {part: self.tensor(name, may_map) for part, name in self._names[key].items()}
        return StoredWeight(tensors=tensors, settings=self.manifest.weights[key].settings, shape=self.shapes[key])

    def dense(self, key: str) -> tuple[Tensor, Tensor | None]:
        """The tensor as the dense model holds it, and its mask if it has one."""
        kind = self.manifest.masks.get(key)
        mask = None
        if spec := self.format(key):
            with blamed(f'the layer format "{spec.name}"'):
                tensor = spec.load().decode(self.weight(key))
                if tensor.shape != self.shapes[key]:
                    raise CheckpointError(f"its tensors stand for {list(tensor.shape)}, not {list(self.shapes[key])}")
        elif key in self.manifest.weights:
            stored = self.weight(key)
            settings = build(encoding.Settings, stored.settings)
            tensor = encoding.decode_dense(stored, settings)
            if kind == "entries":
                ones = {"values": torch.ones_like(encoding.part(stored, "values"), dtype=torch.bool)}
                entries = encoding.decode(
                    attrs.evolve(stored, tensors={**stored.tensors, **ones}), settings, torch.bool
                )
                mask = settings.dense(entries, stored.shape)
        else:
            tensor = self.tensor(key, may_map=True)
        if kind == "bits":
            mask = encoding.from_bits(self._file.get_tensor(f"{key}:mask"), tensor.numel()).view(tensor.shape)
        return tensor, mask

    def storage(self, key: str) -> tuple[int, torch.dtype | None]:
        """The bytes of all that the file holds for `key`, and the dtype of its tensor "values", if it has one."""
        names = self._names[key] | ({":mask": f"{key}:mask"} if self.manifest.masks.get(key) == "bits" else {})
        tensors = {part: self._file.get_tensor(name) for part, name in names.items()}
        dtype = getattr(tensors.get("values"), "dtype", None)
        is_int4 = dtype == torch.uint8 and self.manifest.weights[key].format == _LOW_PRECISION
        return sum(tensor.nbytes for tensor in tensors.values()), vars(torch)["int4"] if is_int4 else dtype

    def _check_references(self) -> None:
        for key, source in self.manifest.tied.items():
            if key in self.shapes or source not in self.shapes:
                raise CheckpointError(f"{key} is tied to {source}, so {source} alone must be stored")
        for key, kind in self.manifest.masks.items():
            weight = self.manifest.weights.get(key)
            if weight.format != ENTRIES if weight else kind == "entries" or key not in self.shapes:
                raise CheckpointError(f"the mask of {key} has no weight to go with")


@contextmanager
def checkpoint_reader(folder: Path, maps: bool = False) -> Iterator[tuple[Reader, Record]]:
    """A reader of the checkpoint in `folder`, whose weights are known to be the ones that were saved."""
    path = folder / WEIGHTS
    with opened(folder, MANIFEST) as record:
        with file_errors(f"{WEIGHTS} is missing, truncated or damaged"):
            file = safe_open(regular(path), "pt", backend="pread")
        with file:
            reader = Reader(file, record.content, path.stat().st_size)
            if digest(path) != record.files.get(WEIGHTS):
                raise CheckpointError(f"{WEIGHTS} is not the file that was saved: its checksum differs")
            if maps and paging.IS_POSSIBLE and path.stat().st_size >= _SMALLEST_MAPPED:
                reader.mapped = Mapped(path)
            yield reader, record
