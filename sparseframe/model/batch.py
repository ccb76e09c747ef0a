"""One call of a model: its arguments, and the main tensor of its result."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from sparseframe.errors import ConfigError
from sparseframe.model import huggingface


@attrs.frozen(eq=False)
class Batch:
    """The arguments of one call, and the right answers if they are known."""

    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = attrs.Factory(dict)
    labels: Tensor | None = None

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
        """Call the model on copies of the tensors, since it may write to them."""
        kwargs = dict(self.kwargs)
        if self.labels is not None and huggingface.decodes(model) and "decoder_input_ids" not in kwargs:
            kwargs["labels"] = self.labels  # it makes the decoder's input from them
        with torch.set_grad_enabled(grad):
            return model(*map(_copy, self.args), **{key: _copy(value) for key, value in kwargs.items()})

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the first tensor."""
        return next((tuple(v.shape) for v in (*self.args, *self.kwargs.values()) if isinstance(v, Tensor)), ())


def each_batch(batches: object) -> Iterator[Batch]:
    if not isinstance(batches, Iterable) or hasattr(batches, "shape") or hasattr(batches, "keys"):
        advice = "put it in a list, or a data set in a DataLoader"
        raise ConfigError(f"expected an iterable of batches, not one {type(batches).__name__}; {advice}")
    return map(Batch.of, batches)


def scores_of(output: Any, model: nn.Module) -> tuple[Tensor, bool]:
    """The output's main tensor, and whether its last axis ranks predictions."""
    if isinstance(output, Mapping) and "start_logits" in output:
        return torch.stack([output["start_logits"], output["end_logits"]]).float(), True
    if isinstance(output, Mapping) and isinstance(output.get("logits"), Tensor):
        return torch.atleast_2d(output["logits"]).float(), output["logits"].shape[-1] > 1
    parts = output.values() if isinstance(output, Mapping) else output if isinstance(output, tuple | list) else [output]
    if (first := next((part for part in parts if isinstance(part, Tensor)), None)) is None:
        raise ConfigError(f"the model returns {type(output).__name__}, with no tensor to compare")
    ranks = first.dim() > 1 and first.shape[-1] > 1 and not huggingface.is_model(model)
    return torch.atleast_2d(first).float(), ranks


def has_logits(output: Any) -> bool:
    """Whether the output says itself that its scores are those of classes."""
    return isinstance(output, Mapping) and ("start_logits" in output or "logits" in output)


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


def _copy(value: object) -> object:
    return value.clone() if isinstance(value, Tensor) else value
