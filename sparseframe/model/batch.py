"""One call of a model, and its arguments."""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from sparseframe.errors import ConfigError, SparseframeError, describe
from sparseframe.model import datasets, embedders, huggingface

IGNORED = -100
"""The label of a position that does not count, such as padding."""


@attrs.frozen(eq=False)
class Batch:
    """The arguments of one call, and the right answers if they are known.

    `examples` is what a task has made the batch from, one for each row. Each has a `label`, which may be None.
    """

    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = attrs.Factory(dict)
    labels: Tensor | None = None
    examples: Sequence[Any] = ()

    @classmethod
    def of(cls, batch: object) -> "Batch":
        """From a tensor, a tuple of positional arguments, or a mapping of keyword arguments and perhaps "labels"."""
        if isinstance(batch, Batch):
            return batch
        if isinstance(batch, Tensor):
            return cls((batch,))
        if isinstance(batch, tuple | list):
            return cls(tuple(batch))
        if isinstance(batch, Mapping):
            return cls((), {key: value for key, value in batch.items() if key != "labels"}, batch.get("labels"))
        raise ConfigError(f"a batch must be a tensor, a tuple or a mapping, not {type(batch).__name__}")

    def run(self, model: nn.Module, *, grad: bool = False) -> Any:
        """Call the model on copies of the tensors and of their containers, since it may write to both."""
        args, kwargs = _mapped((self.args, dict(self.kwargs)), torch.clone)
        with torch.set_grad_enabled(grad):
            return Batch(args, kwargs, self.labels).call(model)

    def call(self, model: nn.Module) -> Any:
        args = self.args
        kwargs = dict(self.kwargs)
        if self.labels is not None and huggingface.decodes(model) and "decoder_input_ids" not in kwargs:
            kwargs["labels"] = self.labels  # it makes the decoder's input from them
        if embedders.is_model(model) and not args and "input" not in kwargs:
            args, kwargs = (kwargs,), {}  # it takes what a tokenizer returns as one argument
        return model(*args, **kwargs)

    def mapped(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        """With `function` applied to each tensor, in new containers."""
        args, kwargs, labels = _mapped((self.args, dict(self.kwargs), self.labels), function)
        return Batch(args, kwargs, labels, self.examples)

    def by_name(self, model: nn.Module) -> dict[str, Any]:
        """The arguments by the names of the model's parameters. Positional ones without a name are left out."""
        names = []
        with suppress(TypeError, ValueError):
            parameters = inspect.signature(model.forward).parameters.values() if self.args else ()
            names = [parameter.name for parameter in parameters if parameter.kind == parameter.POSITIONAL_OR_KEYWORD]
        return dict(zip(names, self.args, strict=False)) | dict(self.kwargs)

    @property
    def tensors(self) -> list[Tensor]:
        """Those among the arguments, however deep."""
        return list(tensors_in((self.args, self.kwargs)))

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the first tensor."""
        return next((tuple(tensor.shape) for tensor in self.tensors), ())


def each_batch(batches: object) -> Iterator[Batch]:
    if datasets.is_dataset(batches):
        batches = datasets.batches(batches)
    if not isinstance(batches, Iterable) or hasattr(batches, "shape") or hasattr(batches, "keys"):
        advice = "put it in a list, or a data set in a DataLoader"
        raise ConfigError(f"expected an iterable of batches, not one {type(batches).__name__}; {advice}")
    return map(Batch.of, batches)


def tensors_in(value: Any) -> Iterator[Tensor]:
    """In order, through mappings, tuples, lists and dataclasses."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping):
        yield from tensors_in(list(value.values()))
    elif isinstance(value, tuple | list):
        for part in value:
            yield from tensors_in(part)
    elif dataclasses.is_dataclass(value):
        yield from tensors_in([getattr(value, field.name, None) for field in dataclasses.fields(value)])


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


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    with suppress(NotImplementedError):  # an exported module has its mode built in
        model.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def _mapped(value: Any, function: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, tuple | list) and (type(value) in (tuple, list) or hasattr(value, "_make")):
        return getattr(value, "_make", type(value))(_mapped(part, function) for part in value)
    if isinstance(value, MutableMapping):
        clone = copy.copy(value)
        for key, item in value.items():
            clone[key] = _mapped(item, function)
        return clone
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        record = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(record, field.name, _mapped(getattr(value, field.name, None), function))
        return record
    return value
