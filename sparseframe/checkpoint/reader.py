"""Reads a checkpoint's tensors one at a time, checked against its manifest."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from sparseframe.checkpoint import narrow
from sparseframe.checkpoint.folder import Record, digest, file_errors, opened, regular
from sparseframe.checkpoint.manifest import CHECKSUM_KEY, MANIFEST, WEIGHTS, Manifest, checksum
from sparseframe.errors import CheckpointError, located, some
from sparseframe.host.records import build
from sparseframe.layers import encoding
from sparseframe.layers.low_precision.choice import RoundedWeight
from sparseframe.layers.precision import dequantized
from sparseframe.layers.quantized import Origin, QuantizedWeight

# The rounding of a dense matmul depends on the weight's alignment, so tensors are copied to torch's own memory.
# Embedding tables are spared, since a copy of one would be the peak of the whole load.
_LARGEST_COPY = 32 * 2**20
# A few bytes can claim any shape. These bound the dense values where no model of the caller's vouches for them.
_FREE_VALUES, _VALUES_PER_BYTE = 2**26, 128


class Reader:
    """`stored` lists the keys with a tensor of their own. `shapes` has every key's dense shape, tied ones too."""

    def __init__(self, path: Path, manifest: Manifest) -> None:
        self.manifest = manifest
        with file_errors(f"{path.name} is missing, truncated or damaged"):
            self._file: Any = safe_open(regular(path), "pt", backend="pread")
        self.most_values = _FREE_VALUES + _VALUES_PER_BYTE * path.stat().st_size
        names = set(self._file.keys())
        parts = {f"{key}:{part}" for key, weight in manifest.sparse.items() for part in encoding.PARTS[weight.encoding]}
        parts |= {f"{key}:mask" for key, kind in manifest.masks.items() if kind == "bits"}
        parts |= {key for name, own in manifest.filters.items() for k, f in enumerate(own) for key in f.keys(name, k)}
        parts |= {f"{key}:{name}" for key, weight in manifest.quantized.items() for name in weight.tensors}
        parts |= {f"{key}:{name}" for key, weight in manifest.narrow.items() for name in narrow.parts(weight)}
        if missing := sorted(parts - names):
            raise CheckpointError(f"{path.name} lacks {some(missing)}")
        self.shapes = {name: tuple(self._file.get_slice(name).get_shape()) for name in sorted(names - parts)}
        for shapes in (
            {key: weight.dense_shape for key, weight in manifest.sparse.items()},
            {key: weight.shape for key, weight in manifest.quantized.items()},
            {key: weight.dense_shape for key, weight in manifest.narrow.items()},
        ):
            if twice := sorted(self.shapes.keys() & shapes.keys()):
                raise CheckpointError(f"{some(twice)} is stored twice")
            self.shapes |= shapes
        # Largest first, so that what is read later fits into the gaps that earlier temporaries leave in the heap.
        lengths = {key: self._file.get_slice(f"{key}:values").get_shape() for key in manifest.sparse}
        self.stored = sorted(self.shapes, key=lambda key: -math.prod(lengths.get(key, self.shapes[key])))
        self._check_references()
        self.shapes |= {key: self.shapes[source] for key, source in manifest.tied.items()}

    def __enter__(self) -> "Reader":
        return self

    def __exit__(self, *error: object) -> None:
        self._file.__exit__(None, None, None)

    def check_expansion(self, advice: str) -> None:
        count = sum(math.prod(max(size, 1) for size in self.shapes[key]) for key in self.stored)
        if count > self.most_values:
            raise CheckpointError(
                f"its weights stand for more than {self.most_values:,} values, the limit at this file size, {advice}"
            )

    def check_manifest(self, content: Mapping[str, Any]) -> None:
        """Against the checksum in the weight file, which early checkpoints lack."""
        expected = (self._file.metadata() or {}).get(CHECKSUM_KEY)
        if expected is not None and expected != checksum(content):
            raise CheckpointError(f"{MANIFEST} is not what was saved: its checksum differs")

    def tensor(self, name: str) -> Tensor:
        return self._file.get_tensor(name).clone()  # type: ignore[no-any-return]

    def is_compressed(self, key: str) -> bool:
        return key in self.manifest.narrow or getattr(self.manifest.sparse.get(key), "layout", None) is not None

    def rounded(self, key: str) -> RoundedWeight:
        return narrow.decode(self.manifest.narrow[key], lambda part: self.tensor(f"{key}:{part}"))

    def entries(self, key: str) -> tuple[Tensor, Tensor]:
        """The rows and columns, and the values, of a sparse weight."""
        weight = self.manifest.sparse[key]
        return encoding.decode(lambda part: self._file.get_tensor(f"{key}:{part}"), weight.shape, weight.encoding)

    def quantized(self, key: str) -> QuantizedWeight:
        record = self.manifest.quantized[key]
        origin = Origin.of(record.rewrite, record.bits, record.options)
        tensors = {name: self._file.get_tensor(f"{key}:{name}") for name in record.tensors}
        with origin.blamed():
            weight = origin.make().restore(record.shape, getattr(torch, record.dtype), tensors)
            weight.origin = origin
            weight._set_seal()
        return weight

    def dense(self, key: str) -> tuple[Tensor, Tensor | None]:
        """The tensor as the dense model holds it, and its mask if it has one."""
        kind, mask = self.manifest.masks.get(key), None
        if key in self.manifest.quantized:
            tensor = self.quantized(key).dequantize()
        elif (record := self.manifest.narrow.get(key)) is not None:
            weight = self.rounded(key)
            tensor = dequantized(weight.codes.to_dense(), weight.scales, weight.precision).to(
                getattr(torch, record.dtype)
            )
            tensor = tensor.T.contiguous() if record.transposed else tensor
        elif key in self.manifest.sparse:
            indices, values = self.entries(key)
            tensor = self._scattered(key, indices, values)
            if kind == "entries":
                mask = self._scattered(key, indices, torch.ones_like(values, dtype=torch.bool))
        else:
            tensor = self._file.get_tensor(key)
            tensor = tensor.clone() if tensor.nbytes <= _LARGEST_COPY else tensor
        if kind == "bits":
            mask = encoding.from_bits(self._file.get_tensor(f"{key}:mask"), tensor.numel()).view(tensor.shape)
        return tensor, mask

    def stored_bytes(self, key: str) -> int:
        """The bytes of all that the file holds for `key`."""
        weight = self.manifest.sparse.get(key)
        names = [f"{key}:{part}" for part in encoding.PARTS[weight.encoding]] if weight else [key]
        names = [f"{key}:{name}" for name in own.tensors] if (own := self.manifest.quantized.get(key)) else names
        names = [f"{key}:{name}" for name in narrow.parts(low)] if (low := self.manifest.narrow.get(key)) else names
        names += [f"{key}:mask"] if self.manifest.masks.get(key) == "bits" else []
        return sum(self._file.get_tensor(name).nbytes for name in names)

    def _scattered(self, key: str, indices: Tensor, values: Tensor) -> Tensor:
        weight = self.manifest.sparse[key]
        matrix = values.new_zeros(weight.shape).index_put_(tuple(indices), values)
        return matrix.T.contiguous() if weight.transposed else matrix.view(weight.dense_shape)

    def _check_references(self) -> None:
        for key, source in self.manifest.tied.items():
            if key in self.shapes or source not in self.shapes:
                raise CheckpointError(f"{key} is tied to {source}, so {source} alone must be stored")
        for key in self.manifest.columns:
            if (
                key not in self.shapes
                or self.is_compressed(key)
                or not self.manifest.filters.get(key.rpartition(".")[0])
            ):
                raise CheckpointError(f"the columns of {key} need a weight and a filter")
        for key, kind in self.manifest.masks.items():
            if key not in (self.manifest.sparse if kind == "entries" else self.shapes) or self.is_compressed(key):
                raise CheckpointError(f"the mask of {key} has no weight to go with")


@contextmanager
def checkpoint_reader(folder: Path) -> Iterator[tuple[Reader, Record]]:
    """A reader of the checkpoint in `folder`, whose weights are known to be the ones that were saved."""
    with opened(folder, MANIFEST) as record:
        with located(MANIFEST):
            manifest = build(Manifest, record.content)
        with Reader(folder / WEIGHTS, manifest) as reader:
            if digest(folder / WEIGHTS) != record.files.get(WEIGHTS):
                raise CheckpointError(f"{WEIGHTS} is not the file that was saved: its checksum differs")
            yield reader, record
