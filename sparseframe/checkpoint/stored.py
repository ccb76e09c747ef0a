"""Opens a checkpoint, or any safetensors file or folder, to read one tensor at a time without building a model."""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import attrs
import torch
from safetensors import safe_open
from torch import Tensor

from sparseframe.checkpoint import legacy, roles
from sparseframe.checkpoint.folder import MAX_RECORD_BYTES, file_errors, opened, regular
from sparseframe.checkpoint.manifest import EXPORT_RECORD, MANIFEST, WEIGHTS, ExportRecord, Role
from sparseframe.checkpoint.reader import checkpoint_reader
from sparseframe.errors import CheckpointError, located, some
from sparseframe.host.paths import stays_inside
from sparseframe.host.records import build

_INDEX = ".safetensors.index.json"


@attrs.frozen(kw_only=True)
class Stored:
    """`shapes` has the dense shape of each stored tensor, and `roles` the role of those of rank two or more.

    `read(key)` gives a tensor, dense, with the bytes and the dtype that it has in the file.
    """

    shapes: dict[str, tuple[int, ...]]
    roles: dict[str, Role]
    read: Callable[[str], tuple[Tensor, int, torch.dtype]]


@contextmanager
def stored_tensors(path: Path) -> Iterator[Stored]:
    """`path` is a checkpoint, a safetensors file, a folder of them, or the index of such shards."""
    with located(path), file_errors("cannot read"):
        if not path.exists():
            raise CheckpointError("there is no such file or folder")
        folder = path if path.is_dir() else path.parent
        is_ours = (folder / MANIFEST).exists() or (folder / WEIGHTS).exists()
        with (
            _checkpoint(folder)
            if is_ours and (path.is_dir() or path.name in (MANIFEST, WEIGHTS))
            else _plain(path) as found
        ):
            yield found


@contextmanager
def _checkpoint(folder: Path) -> Iterator[Stored]:
    with checkpoint_reader(folder) as (reader, _):
        reader.check_expansion("so only load(folder, model=...) opens it")
        reader.check_manifest()
        shapes = {key: reader.shapes[key] for key in reader.stored}
        found = _roles(shapes, reader.manifest.roles)
        found |= {key: attrs.evolve(found[key], pruned=True) for key in reader.manifest.masks if key in found}
        for key, weight in reader.manifest.weights.items() if reader.manifest.version == 1 else ():  # without roles
            transposed = bool(weight.settings.get("transposed"))
            found[key] = Role(input_axis=1 - transposed, output_axis=int(transposed), pruned=True)

        def read(key: str) -> tuple[Tensor, int, torch.dtype]:
            tensor = reader.dense(key)[0]
            size, dtype = reader.storage(key)
            return tensor, size, dtype or tensor.dtype

        yield Stored(shapes=shapes, roles=found, read=read)


@contextmanager
def _plain(path: Path) -> Iterator[Stored]:
    folder = path if path.is_dir() else path.parent
    known = {}
    with ExitStack() as stack:
        if (folder / EXPORT_RECORD).exists():
            record = stack.enter_context(opened(folder, EXPORT_RECORD))
            if path.is_dir() or path.name in record.files:
                with located(EXPORT_RECORD):
                    known = build(ExportRecord, legacy.with_upgraded_roles(record.content)).roles
        names, listed = _files(path)
        files: dict[str, Any] = {}
        for name in names:
            with file_errors(f"{name} is missing, truncated or not a safetensors file"):
                file: Any = stack.enter_context(safe_open(regular(folder / name), "pt", backend="pread"))
            if twice := sorted(files.keys() & set(file.keys())):
                raise CheckpointError(f"several of its files hold {some(twice)}; name one file")
            files |= dict.fromkeys(file.keys(), file)
        if missing := sorted(listed - files.keys()):
            raise CheckpointError(f"the index lists {some(missing)}, which no file holds")

        def read(key: str) -> tuple[Tensor, int, torch.dtype]:
            tensor = files[key].get_tensor(key)
            return tensor, tensor.nbytes, tensor.dtype

        shapes = {key: tuple(file.get_slice(key).get_shape()) for key, file in files.items()}
        yield Stored(shapes=shapes, roles=_roles(shapes, known), read=read)


def _files(path: Path) -> tuple[list[str], set[str]]:
    """The names of the files, and the keys that an index promises."""
    if path.is_dir():
        visible = sorted(child.name for child in path.iterdir() if not child.name.startswith("."))
        indexes = [name for name in visible if name.endswith(_INDEX)]
        if len(indexes) > 1:
            raise CheckpointError(f"it has several indexes ({some(indexes)}); name one")
        if indexes:
            return _files(path / indexes[0])
        names = [name for name in visible if name.lower().endswith(".safetensors")]
        if not names:
            raise CheckpointError(
                "it has no .safetensors file; other formats, such as pickled .bin files, are not read"
            )
        return names, set()
    if not path.name.endswith(_INDEX):
        return [path.name], set()
    if regular(path).stat().st_size > MAX_RECORD_BYTES:
        raise CheckpointError(f"{path.name} is larger than the limit of {MAX_RECORD_BYTES // 2**20} MiB")
    try:
        weight_map = json.loads(path.read_bytes())["weight_map"]
        names = sorted({str(name) for name in weight_map.values()})
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise CheckpointError(f"{path.name} is not JSON with a weight_map") from error
    if outside := [name for name in names if not stays_inside(path.parent, name)]:
        raise CheckpointError(f"{path.name} lists {outside[0]!r:.80}, which is not inside the folder")
    return names, set(weight_map)


def _roles(shapes: dict[str, tuple[int, ...]], known: dict[str, Role]) -> dict[str, Role]:
    found = roles.guessed(shapes)
    if known:
        found = {key: known.get(key, Role(input_axis=1, output_axis=0, skipped=roles.UNKNOWN)) for key in found}
    for key, role in found.items():
        axes = {role.input_axis, role.output_axis}
        shape = shapes[key]
        if len(axes & set(range(len(shape)))) != 2 or role.groups < 1 or shape[role.output_axis] % role.groups:
            raise CheckpointError(f"the recorded axes of {key} do not fit its shape {list(shape)}")
    return found
