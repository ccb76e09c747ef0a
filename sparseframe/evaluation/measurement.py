"""Measures a model against a copy of itself from before the steps."""

import functools
import math
from collections.abc import Sequence
from typing import Any, cast

import attrs
import torch
from torch import Tensor, nn

from sparseframe.errors import ConfigError, PluginError, SparseframeError, describe, located
from sparseframe.evaluation.functions import OwnEvaluation
from sparseframe.evaluation.metrics import Metric, predict
from sparseframe.evaluation.quality import Known, Quality, answered, measure_quality
from sparseframe.evaluation.samples import Generation, generation, timing_batch, with_masked_tokens, with_rows
from sparseframe.evaluation.settings import MeasureTable
from sparseframe.evaluation.tasks.base import Evaluator
from sparseframe.evaluation.timing import median_seconds, with_dynamic_int8, with_onednn
from sparseframe.layers.sparse_inputs.linear import on_every_token
from sparseframe.model import huggingface, input_filters, layers, paging
from sparseframe.model.batch import Batch, each_batch, evaluating
from sparseframe.model.compressed import CompressedLayer, all_filters, densified
from sparseframe.model.decoding import with_decoder_inputs
from sparseframe.model.outputs import require_dependence
from sparseframe.model.reports import Progress, tracked

_TIMING_SECONDS = 2.0
_SLOWER = 0.95  # a ratio of speeds, beyond the noise of the timing


@attrs.frozen(kw_only=True)
class Latency:
    """Median milliseconds for one call on an input of `shape`. `fastest_dense` is "torch" or "oneDNN".

    `dense_int8_ms` is that of torch's dynamic int8 layers, if the result has int8 weights.
    """

    before_ms: float
    fastest_dense_ms: float
    after_ms: float
    fastest_dense: str
    shape: tuple[int, ...]
    threads: int
    dense_int8_ms: float | None = None


@attrs.frozen(kw_only=True, eq=False)
class Inputs:
    """Batches, what to call them, and whether they were made from text."""

    batches: Sequence[Batch]
    name: str
    from_text: bool = False


class Measurement:
    """Made before the steps, when it tries the inputs and copies the model. `notes` says what cannot be measured."""

    def __init__(
        self,
        model: nn.Module,
        tokenizer: Any,
        task: Evaluator,
        inputs: Inputs | None,
        table: MeasureTable,
        copied: nn.Module | None,
        own: OwnEvaluation | None = None,
    ) -> None:
        """`copied` is a copy of the model in eval mode, if the run has made one anyway. `own` comes before the task."""
        self.notes: list[str] = []
        self.model = model
        self._table = table
        self.before = None
        self._task = task
        self._own = own
        self._metrics = list(task.metrics(model))
        if not all(isinstance(metric, Metric) and hasattr(metric, "name") for metric in self._metrics):
            raise PluginError(f"{type(task).__name__}.metrics must return instances of Metric, each with a name")
        self._mask_token: int | None = None
        self._known: Known | None = None
        if not (table.quality or table.latency):
            return
        try:
            with evaluating(model):
                self._prepare(tokenizer, inputs)
        except Exception as error:
            problem = str(error) if isinstance(error, SparseframeError) else f"the model fails on it: {describe(error)}"
            if inputs is not None:
                raise ConfigError(f"{inputs.name}: {problem}") from error
            self.notes.append("Quality and latency were not measured: give data, since the inputs cannot be guessed.")
            return
        try:
            self.before = paging.deep_copy(model).eval() if copied is None else copied
        except Exception as error:
            self.notes.append(f"Quality and latency were not measured: the model cannot be copied ({describe(error)}).")

    def _prepare(self, tokenizer: Any, inputs: Inputs | None) -> None:
        if inputs is None:
            samples, name = self._task.sample(self.model, tokenizer)
            batches = list(each_batch(samples))
            inputs = Inputs(batches=batches, name=name, from_text="input_ids" in batches[0].kwargs)
        self._inputs = self._masked(inputs, tokenizer) if huggingface.is_masked_language_model(self.model) else inputs
        (self._first,) = with_decoder_inputs(self.model, self.batches[:1])
        first = predict(self.model, self._first)
        labels = [torch.as_tensor(batch.labels) for batch in self.batches if batch.labels is not None]
        for metric in self._metrics:
            metric.check(first, labels)
        del first
        self._timed = self._first if self._table.batch_size is None else with_rows(self._first, self._table.batch_size)
        if self._table.new_tokens and self._table.latency:
            self.time_generation(self._table.new_tokens)
        elif inputs.from_text and "input_ids" in self._first.kwargs and self._table.latency:
            self._timed = timing_batch(inputs.batches, self.model, tokenizer, self._table)
            self._timed.run(self.model)
        if self._table.quality:
            answered(self._task, self.model, self._first)
            require_dependence(self.model, self._first, list(self.model.parameters()))

    def _masked(self, inputs: Inputs, tokenizer: Any) -> Inputs:
        first = inputs.batches[0]
        if first.labels is not None or "input_ids" not in first.by_name(self.model):
            return inputs
        self._mask_token = getattr(tokenizer, "mask_token_id", None)
        if self._mask_token is None:
            self.notes.append(
                "No token was masked, so agreement is that on tokens which the model sees, and hides damage; "
                "pass a tokenizer with a mask token, or labels."
            )
            return inputs
        return attrs.evolve(inputs, batches=[with_masked_tokens(b, self.model, tokenizer) for b in inputs.batches])

    @property
    def batches(self) -> Sequence[Batch]:
        """Those that are measured on. There are some if there is a `before`."""
        return self._inputs.batches

    @property
    def timed(self) -> Batch:
        return self._timed

    def time_generation(self, new_tokens: int) -> None:
        """In place of one forward pass."""
        self._timed = generation(self._first, self.model, self._table.batch_size or 1, new_tokens)
        self._timed.run(self.model)
        self.notes.append(f"The times are those of generating {new_tokens} tokens.")

    @property
    def times_generation(self) -> bool:
        return isinstance(self._timed, Generation)

    def thin_out(self, tokens: int) -> None:
        """Measure on about so many, from all over the batches."""
        batches = self.batches
        count = max(1, tokens // math.prod(batches[0].shape))
        if count < len(batches):
            self.notes.append(
                f"Quality was measured on {count} of {len(batches)} batches; evaluation_limit changes that."
            )
            self._inputs = attrs.evolve(
                self._inputs, batches=[batches[k * len(batches) // count] for k in range(count)]
            )

    def yardsticks(self) -> list[object]:
        """What tells this way of measuring from another on the same batches."""
        return [[metric.name for metric in self._metrics], *(() if self._own is None else self._own.before.values())]

    def remember_dense(self) -> None:
        """For measuring many models: the dense one then runs only once, if its outputs are not too large."""
        self._known = Known()

    def quality_of(self, model: nn.Module, only: Metric | None, more: Metric, progress: Progress) -> list[Quality]:
        """Of any model, by all metrics or `only` that one, and last by one `more`."""
        own = () if self._own is None else self._own.quality(model)[:1]
        metrics = [] if own else self._metrics if only is None else [only]
        return [*own, *self._compared(model, [*metrics, more], progress)]

    def metrics(self) -> list[str]:
        """The names of the measures that `quality` will give."""
        own = [] if self._own is None else self._own.names
        if self.before is None or not self._table.quality:
            return own
        first = measure_quality(
            self.before, self.before, self._task, self._metrics, [self._first], "", self._mask_token
        )
        return own + [quality.metric for quality in first]

    def quality(self, progress: Progress) -> tuple[Quality, ...]:
        found = self._by_task(progress)
        if self._own is not None:
            return *self._own.quality(self.model), *found
        main = next(iter(self._metrics), None)
        if found and main is not None and main.labels_optional and found[0].definition is not main:
            self.notes.append(
                f"This data gives no {main.name}, so the main metric is {found[0].metric}, which says less."
            )
        if found and found[0].is_at_chance:
            self.notes.append(
                f"Even the dense model's {found[0].metric} is no better than chance, so it can show no damage. "
                "Check that the labels go with the model."
            )
        return found

    def _by_task(self, progress: Progress) -> tuple[Quality, ...]:
        if self.before is None or not self._table.quality:
            return ()
        if on_every_token(self.model) is not self.model:
            self.notes.append("Quality was measured with every token sparsified, whatever max_tokens, as in decoding.")
        return self._compared(self.model, self._metrics, progress)

    def _compared(self, model: nn.Module, metrics: Sequence[Metric], progress: Progress) -> tuple[Quality, ...]:
        assert self.before is not None
        before = on_every_token(self.before)
        after = on_every_token(_without_copies(model))
        with evaluating(after), located(self._inputs.name):
            batches = tracked(self.batches, "evaluate", progress)
            return measure_quality(
                before, after, self._task, metrics, batches, self._inputs.name, self._mask_token, self._known
            )

    def latency(self, progress: Progress) -> Latency | None:
        if self.before is None or not self._table.latency:
            return None
        if not all(parameter.is_cpu for parameter in self.model.parameters()):
            self.notes.append("Latency was not measured: the model is not on the CPU.")
            return None
        progress("time", 0, 1)
        was_compressed = any(isinstance(m, CompressedLayer) or all_filters(m) for m in self.before.modules())
        dense = densified(self.before) if was_compressed else self.before
        for module in dense.modules():
            input_filters.remove(module)
        if is_paged := paging.holds_paged(dense):
            self.notes.append("The times are of unfused layers and offloaded weights, with no other dense baseline.")
        baselines = {"torch": dense, "oneDNN": None if is_paged else with_onednn(dense, self._timed.run)}
        models = baselines | {"before": self.before if was_compressed else None, "after": _without_copies(self.model)}
        models["int8"] = None if is_paged else self._dense_int8(dense)
        with evaluating(cast(nn.Module, models["after"])):
            calls = {name: functools.partial(self._timed.run, m) for name, m in models.items() if m is not None}
            seconds = median_seconds(calls, _TIMING_SECONDS)
        progress("time", 1, 1)
        fastest = min(baselines.keys() & seconds.keys(), key=seconds.__getitem__)
        seconds.setdefault("before", seconds["torch"])
        for key, name in ("before", "the model as it was"), ("int8", "dense int8"):
            if key in seconds and (speed := seconds[key] / seconds["after"]) < _SLOWER:
                self.notes.append(f"The result is slower than {name}: {speed:.2f} times its speed, on this input.")
        return Latency(
            before_ms=1e3 * seconds["before"],
            fastest_dense_ms=1e3 * seconds[fastest],
            after_ms=1e3 * seconds["after"],
            fastest_dense=fastest,
            shape=self._timed.shape,
            threads=torch.get_num_threads(),
            dense_int8_ms=1e3 * seconds["int8"] if "int8" in seconds else None,
        )

    def _dense_int8(self, dense: nn.Module) -> nn.Module | None:
        """What users would run otherwise, if the result has int8 weights."""
        if not any(tensor.dtype == torch.int8 for tensor in _compressed_tensors(self.model)):
            return None
        try:
            baseline = with_dynamic_int8(layers.detached_copy(dense)[0].float())
            if baseline is not None:
                self._timed.run(baseline)
                return baseline
            reason = "this torch has no dynamic int8 layers"
        except Exception as error:  # a model's code may not get on with torch's layers
            reason = f"the model fails on torch's dynamic int8 layers with {describe(error)}"
        self.notes.append(f"Dense int8 was not timed: {reason}.")
        return None


def _without_copies(model: nn.Module) -> nn.Module:
    """Fused blocks would pack a copy of offloaded weights in memory."""
    return layers.shallow_copy(model) if paging.holds_paged(model) else model


def _compressed_tensors(model: nn.Module) -> list[Tensor]:
    return [buffer for module in model.modules() if isinstance(module, CompressedLayer) for buffer in module.buffers()]
