"""What the checks share: the patterns to try, and how a failure is worded."""

import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from sparseframe.checkpoint.loading import load
from sparseframe.checkpoint.saving import save
from sparseframe.errors import CheckpointError, PatternError, PluginError, SparseframeError, TensorError, describe
from sparseframe.host.patterns import NM, Blocks, Pattern, Unstructured
from sparseframe.host.specs import Spec
from sparseframe.model.batch import Batch
from sparseframe.model.outputs import outputs_of

PATTERNS: tuple[Pattern, ...] = NM(2, 4), NM(1, 4), NM(3, 8), Unstructured(0.5), Unstructured(0.9), Blocks(0.5, (4, 4))


class Cases:
    """A context for all the cases of one spec. `with cases(about)` runs one, from a fixed seed."""

    def __init__(self, spec: Spec) -> None:
        self._who = f'the {spec.kind} "{spec.name}"'
        self._passed = False
        self._refusal = "it takes no known pattern"

    def __enter__(self) -> "Cases":
        return self

    def __exit__(self, kind: object, *error: object) -> None:
        if kind is None and not self._passed:
            raise PluginError(f"{self._who} refuses every case: {self._refusal}")

    @contextmanager
    def __call__(self, about: str) -> Iterator[None]:
        try:
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(0)
                yield
        except PatternError as error:
            self._refusal = str(error)
        except Exception as error:
            cause = str(error) if isinstance(error, SparseframeError) else describe(error)
            raise PluginError(f"{self._who} fails on {about}: {cause}") from error
        else:
            self._passed = True


def expect(holds: object, promise: str) -> None:
    if not holds:
        raise PluginError(promise)


def expect_close(found: Tensor, expected: Tensor, promise: str, tolerance: float = 1e-4) -> None:
    """`tolerance` is a fraction of the expected tensor's norm."""
    expect(found.shape == expected.shape, f"{promise}; its shape is {list(found.shape)}, not {list(expected.shape)}")
    error, norm = (float(t.detach().norm()) for t in (found.double() - expected.double(), expected.double()))
    expect(error <= tolerance * norm, f"{promise}; it is off by {error:.3g}, where the norm is {norm:.3g}")


def reloaded(model: nn.Module, build: Callable[[], nn.Module]) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        save(model, folder)
        return load(folder, build())


def scores(model: nn.Module, batch: Any) -> Tensor:
    return outputs_of(Batch.of(batch).run(model), model, Batch.of(batch)).scores


def same_tensors(ours: Mapping[str, Tensor], theirs: Mapping[str, Tensor]) -> bool:
    return ours.keys() == theirs.keys() and all(torch.equal(ours[key], theirs[key]) for key in ours)


def damaged(tensors: Mapping[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    """Saved tensors as a damaged file might hold them, by what is wrong."""
    key = max(tensors, key=lambda key: tensors[key].nbytes)
    return {
        f"{key} is missing": {name: tensor for name, tensor in tensors.items() if name != key},
        f"{key} is cut short": {**tensors, key: tensors[key][:-1]},
        f"{key} has another dtype": {
            **tensors,
            key: tensors[key].to(torch.int16 if tensors[key].is_floating_point() else torch.float64),
        },
    }


def expect_refusal(call: Callable[[], object], promise: str) -> None:
    try:
        call()
    except (CheckpointError, TensorError):
        return
    except Exception as error:
        raise PluginError(f"{promise}, not {describe(error)}") from error
    raise PluginError(promise)
