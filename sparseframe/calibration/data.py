"""Turns the user's `data` into the batches that this process runs."""

import hashlib
import os
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import attrs
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from sparseframe.calibration.padding import regrouped
from sparseframe.errors import ConfigError, SparseframeError, describe, located
from sparseframe.model import sharding
from sparseframe.model.batch import Batch, each_batch
from sparseframe.team import Team

MAX_BATCHES = 2**18
MAX_BYTES = 2**34
_COMPARED = 256  # values of each parameter


@attrs.frozen(kw_only=True, eq=False)
class Data:
    """This rank's `batches`. The other fields are the same on every rank; `most` is the largest count of batches."""

    batches: list[Batch]
    probe: Batch
    most: int
    digest: str
    team: Team

    def mapped(self, function: Callable[[Tensor], Tensor]) -> "Data":
        probe, *batches = (_mapped(batch, function) for batch in (self.probe, *self.batches))
        return attrs.evolve(self, probe=probe, batches=batches)


def prepare(model: nn.Module, data: object, team: Team, name: str = "data") -> Data:
    """Ranks that were given the same data split it. Otherwise each keeps its own. `name` is for errors."""
    if any(map(sharding.is_sharded, model.parameters())):
        raise ConfigError("a sharded model cannot be run block by block; prune and recover before fully_shard")
    device, batches = next(chain(model.parameters(), model.buffers()), torch.empty(0)).device, list[Batch]()

    def read() -> tuple[str, int]:
        with located(name):
            batches.extend(regrouped(model, collected(data)))
            if not batches:
                raise ConfigError(
                    "there is no batch in it, or only padding" + "; an iterator can be read only once" * _is_spent(data)
                )
        return digest(contents(batches)), len(batches)

    samples = (p.detach().flatten()[:_COMPARED] for p in model.parameters() if not nn.parameter.is_lazy(p))
    if team.size > 1 and len(set(team.gather(lambda: digest(samples)))) > 1:
        raise ConfigError("the ranks hold different weights: give them one model, or pass distributed=False")
    digests, counts = zip(*team.gather(read), strict=True)
    probe, is_shared = team.first(lambda: batches[0]), len(set(digests)) == 1
    own = batches[team.rank :: team.size] if is_shared else batches
    most = -(-counts[0] // team.size) if is_shared else max(counts)
    return Data(batches=own, probe=probe, most=most, digest=digest(digests), team=team).mapped(lambda t: t.to(device))


def digest(values: Iterable[object]) -> str:
    """The SHA-256 of tensors and plain values. Other objects are pickled, or else count by their identity."""
    found = hashlib.sha256()
    for value in values:
        if isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested:
            found.update(f"{value.dtype}{value.shape}".encode())
            found.update(value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
        else:
            found.update(_pickled(value))
    return found.hexdigest()


@contextmanager
def explained(batch: Batch, who: str = "the model") -> Iterator[None]:
    """Turn a failure of the model's own code into an error about the data."""
    try:
        yield
    except SparseframeError:
        raise
    except Exception as error:
        hint = "; a tuple is passed as it is, so leave labels out" * (
            isinstance(error, TypeError) and len(batch.args) > 1
        )
        raise ConfigError(
            f"data: {who} fails on a batch of shape {list(batch.shape)}: {describe(error)}{hint}"
        ) from error


def collected(data: object) -> Iterator[Batch]:
    """The batches, checked against the limits, in a form that can be kept."""
    size = 0
    for count, batch in enumerate(each_batch(data), 1):
        tensors = [value for value in contents([batch]) if isinstance(value, Tensor)]
        size += sum(tensor.numel() * tensor.element_size() for tensor in tensors)
        if count > MAX_BATCHES or size > MAX_BYTES:
            raise ConfigError(f"it is larger than the limit of {MAX_BATCHES:,} batches or {MAX_BYTES // 2**30} GiB")
        if any(isinstance(value, str) for value in batch.args[:1]) and not tensors:
            raise ConfigError("a batch holds text; pass what the tokenizer makes of it")
        if 0 in batch.shape[:1]:
            continue
        # A generator may fill the same tensor again.
        yield _mapped(batch, Tensor.detach if isinstance(data, Sequence) else lambda t: t.detach().clone())


def _pickled(value: object) -> bytes:
    try:
        return pickle.dumps(value)
    except Exception:
        return f"{os.getpid()} {id(value)}".encode()


def _mapped(batch: Batch, function: Callable[[Tensor], Tensor]) -> Batch:
    return Batch(*tree_map_only(Tensor, function, (batch.args, dict(batch.kwargs), batch.labels)))


def contents(batches: Iterable[Batch]) -> Iterator[Any]:
    return (leaf for batch in batches for leaf in tree_leaves((batch.args, list(batch.kwargs.items()), batch.labels)))


def _is_spent(data: object) -> bool:
    return isinstance(data, Iterator)
