"""What `sparseframe bench` does: times a saved model against its dense copies at each precision."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import attrs
import torch
from torch import Tensor, nn

from sparseframe.checkpoint.onnx.examples import traced_batch
from sparseframe.errors import ConfigError, SparseframeError, describe, located
from sparseframe.evaluation.batches import tensor_batches
from sparseframe.evaluation.data.texts import Tensors, read_data
from sparseframe.evaluation.samples import timing_batch, with_rows
from sparseframe.evaluation.settings import DataTable, MeasureTable
from sparseframe.evaluation.tasks.choice import Chooser
from sparseframe.evaluation.timing import median_seconds, with_dynamic_int8, with_onednn
from sparseframe.host.text import counted
from sparseframe.model import embedders, huggingface, input_filters, layers
from sparseframe.model.batch import Batch, each_batch, evaluating
from sparseframe.model.compressed import densified
from sparseframe.model.decoding import with_decoder_inputs
from sparseframe.model.outputs import outputs_of
from sparseframe.model.reports import Progress, Report, no_progress
from sparseframe.pipeline.sources import load_checkpoint
from sparseframe.torch_private import tree_map_only

SAVED = "saved model"


@attrs.frozen(kw_only=True)
class Timing:
    """The median `ms` of one call. `speedup` is the saved model's over it, and `difference` that of their outputs."""

    name: str
    ms: float
    speedup: float
    difference: float


@attrs.frozen(kw_only=True, repr=False)
class BenchReport(Report):
    """The saved model comes first. `notes` names the baselines that could not run."""

    shape: tuple[int, ...]
    threads: int
    timings: tuple[Timing, ...]
    notes: tuple[str, ...]

    def __str__(self) -> str:
        width = max(len(timing.name) for timing in self.timings)
        return "\n".join([
            f"One call on an input of {' x '.join(map(str, self.shape))}, with {counted(self.threads, 'thread')}:",
            f"{'':{width}}  {'MS':>9}  SPEED-UP  OUTPUTS DIFFER BY",
            f"{SAVED:{width}}  {self.timings[0].ms:9.3f}",
            *(f"{t.name:{width}}  {t.ms:9.3f}  {t.speedup:8.2f}  {t.difference:.2%}" for t in self.timings[1:]),
            *self.notes,
        ])  # fmt: skip


def bench_folder(
    path: Path,
    *,
    batch_size: int,
    sequence_length: int,
    threads: int | None,
    seconds: float,
    factory: str | None,
    inputs: Path | None,
    progress: Progress,
) -> BenchReport:
    """The arguments are the command's."""
    if threads is not None:
        torch.set_num_threads(threads)
    model = load_checkpoint(path, factory, progress).model
    with evaluating(model):
        try:
            batch = _batch(model, inputs, MeasureTable(batch_size=batch_size, sequence_length=sequence_length))
            batch = with_decoder_inputs(model, [batch])[0]
            batch.run(model)
        except Exception as error:
            if inputs is None:
                raise ConfigError(f"the model's inputs cannot be guessed ({describe(error)}): give --inputs") from error
            if isinstance(error, SparseframeError):
                raise
            raise ConfigError(f"{inputs}: the model fails on it: {describe(error)}") from error
        return bench(model, batch, seconds, progress)


def bench(model: nn.Module, batch: Batch, seconds: float, progress: Progress = no_progress) -> BenchReport:
    """The baselines have the model's own weights, zeros included, and its quantized embeddings."""
    dense = _cast(densified(model), torch.float32)
    for module in dense.modules():
        input_filters.remove(module)
    wide = _cast_batch(batch, torch.float32)
    half = _cast_batch(batch, torch.bfloat16)
    baselines: dict[str, tuple[Callable[[], nn.Module | None], Batch]] = {
        "dense float32": (lambda: dense, wide),
        "dense float32, oneDNN": (lambda: with_onednn(dense, wide.run), wide),
        "dense bfloat16": (lambda: _cast(dense, torch.bfloat16), half),
        "dense int8, dynamic": (lambda: with_dynamic_int8(dense), wide),
    }
    calls = {SAVED: functools.partial(batch.run, model)}
    ours = outputs_of(batch.run(model), model, batch).scores
    differences = {SAVED: 0.0}
    notes = []
    for done, (name, (make, own)) in enumerate(baselines.items()):
        progress("time", done, len(baselines) + 1)
        try:
            baseline = make()
            if baseline is None:
                notes.append(f"Not run: {name}, which this torch does not offer for the model.")
                continue
            theirs = outputs_of(own.run(baseline), model, own).scores
        except Exception as error:  # a model's code may not get on with torch's own layers or dtypes
            notes.append(f"Not run: {name}, which fails with {describe(error)}")
            continue
        calls[name] = functools.partial(own.run, baseline)
        differences[name] = float((ours - theirs).norm() / theirs.norm().clamp(min=1e-30))
    times = median_seconds(calls, seconds, least_rounds=3)
    progress("time", len(baselines) + 1, len(baselines) + 1)
    timings = [
        Timing(name=n, ms=1e3 * t, speedup=t / times[SAVED], difference=differences[n]) for n, t in times.items()
    ]
    return BenchReport(shape=batch.shape, threads=torch.get_num_threads(), timings=tuple(timings), notes=tuple(notes))


def read_inputs(path: Path, rows: int) -> Batch:
    """The first rows of the file that --inputs names."""
    with located(path):
        if path.suffix.lower() != ".safetensors":
            raise ConfigError("--inputs takes a .safetensors file")
        data = read_data(path, "text", None, labelled=False)
        return next(tensor_batches(cast(Tensors, data), DataTable(batch_size=rows), rows))


def _batch(model: Any, inputs: Path | None, table: MeasureTable) -> Batch:
    if inputs is not None:
        return read_inputs(inputs, table.batch_size or 1)
    if embedders.is_model(model):
        return timing_batch([traced_batch(model, None, None)], model, None, table)
    batch = next(each_batch(Chooser(DataTable(), {}).choose(model, None).task.sample(model, None)[0]))
    if huggingface.is_model(model) and "input_ids" in batch.kwargs:
        return timing_batch([batch], model, None, table)
    return with_rows(batch, table.batch_size or 1)


def _cast(model: nn.Module, dtype: torch.dtype) -> nn.Module:
    return layers.detached_copy(model)[0].to(dtype)


def _cast_batch(batch: Batch, dtype: torch.dtype) -> Batch:
    args, kwargs = tree_map_only(
        Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t, (batch.args, batch.kwargs)
    )
    return Batch(args, kwargs, batch.labels)
