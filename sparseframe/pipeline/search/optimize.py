"""The function `optimize`."""

import os
import re
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar

import attrs
import torch
from attrs.validators import gt, le
from torch import nn

from sparseframe.calibration.data import contents, digest
from sparseframe.calibration.devices import read_device, require_device
from sparseframe.checkpoint.folder import RUN_PREFIX, annotate
from sparseframe.checkpoint.manifest import MANIFEST, VERSION
from sparseframe.compression import compensation
from sparseframe.errors import ConfigError, QualityError, some
from sparseframe.evaluation.batches import spread
from sparseframe.host.records import build
from sparseframe.layers.convolution.layer import is_convolution
from sparseframe.model import huggingface, layer_masks, layers
from sparseframe.model.batch import evaluating
from sparseframe.model.heap import release_memory
from sparseframe.model.packed import PackedModule
from sparseframe.model.padding import regrouped
from sparseframe.model.process_group import ProcessGroup, launched
from sparseframe.model.reports import Progress, no_progress
from sparseframe.model.steps import Step, StepContext
from sparseframe.pipeline.config import FACTORY, Config
from sparseframe.pipeline.given import Data, Given, is_function
from sparseframe.pipeline.preparation import Prepared, prepare, seeded
from sparseframe.pipeline.report import page, record
from sparseframe.pipeline.resuming import traits
from sparseframe.pipeline.runner import Pipeline
from sparseframe.pipeline.search import plot
from sparseframe.pipeline.search.candidates import Goal
from sparseframe.pipeline.search.journal import Journal, State
from sparseframe.pipeline.search.memory import Trimmer, on_disk
from sparseframe.pipeline.search.report import OptimizeReport, remarks
from sparseframe.pipeline.search.search import Search
from sparseframe.recovery.budget import Clock

PAGE = f"{RUN_PREFIX}search.html"

_HELD_OUT = 0.2
_NEW_TOKENS = 16
_EVALUATED_TOKENS = 2**13  # which tell a loss of perplexity to about a tenth of itself
_TORCH = "torch int8"


class _Stopped(BaseException):
    """Leaves without meeting the other ranks, which are gone."""


@attrs.frozen(kw_only=True)
class _Budget:
    minutes: float = attrs.field(validator=[gt(0), le(10**6)])


def optimize(
    model: nn.Module | str | os.PathLike[str],
    data: Data,
    *,
    evaluation: Data | Callable[[Any], Any] | None = None,
    max_loss: float | None = None,
    speedup: float | None = None,
    minutes: float = 30,
    shape: Sequence[int] | None = None,
    tokenizer: Any = None,
    task: str | None = None,
    output: str | os.PathLike[str] | None = None,
    html: str | os.PathLike[str] | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    progress: Progress | None = None,
    **keys: Any,
) -> OptimizeReport:
    """Find the fastest model within a loss of quality, or the best one at a speed. The given model is not changed.

    It tries shrinking, zeros, recovery and fewer bits, and times them on this machine. Ctrl-C ends it early with the
    best so far. With an `output`, the same call goes on after that or after a kill. Under torchrun, the ranks share the
    work.

    :param model: A dense model, or what `[model]` takes: a Hugging Face name, a folder or "module:function".
    :param data: For calibration, as for `Pipeline.run`. It needs no labels.
    :param evaluation: To measure on, as for `Pipeline.run`. Nothing is fitted to it. By default, a fifth of the `data`
        is held out, and the dense model's answers count as right.
    :param max_loss: The most that may be lost, in points of the task's main metric, or in percent of perplexity.
    :param speedup: In place of that, the least speed, as a ratio to the given model's.
    :param minutes: The budget of time.
    :param shape: The batch size to time at, and for text the count of tokens. By default that is (4, 128) for text, and
        else the data's own. A causal language model is by default timed as it generates text.
    :param tokenizer: The tokenizer or processor that reads the data, and is saved with the model.
    :param task: The task's name. By default it is found from the model and the data.
    :param output: A folder for the checkpoint, the pipeline that reproduces it, and the HTML report.
    :param html: Another file for that report, which is written even if nothing meets the target.
    :param seed: The seed for all that is random in a step.
    :param device: A device, such as "cuda" or "mps", for shrinking, pruning and recovery. Results are timed on the CPU.
    :param progress: A callback `progress(stage, done, total)`. The stage "search" counts the budget, up to 100.
    :param keys: Other keys of a pipeline's `[data]` table, such as `text_column`.
    :returns: A report with the resulting `model`, its `steps`, the `best` and all other `candidates`, and the `result`
        that a pipeline of those steps would return.
    :raises QualityError: If nothing meets the target. Its `report` has the candidates, and no checkpoint is written.
    :raises ConfigError: If an argument or the data does not suit the model.
    :raises CheckpointError: If the output cannot be written.
    :raises PluginError: If a plugin fails.
    """
    clock = Clock(60 * build(_Budget, {"minutes": minutes}).minutes)
    goal = build(Goal, {"max_loss": max_loss, "speedup": speedup})
    device = read_device(device)
    require_device(device)
    if data is None:
        raise ConfigError("optimize needs data: inputs like those that the model will see")
    inputs = {"calibration": data, "evaluation": evaluation}
    files = {key: os.fspath(value) for key, value in inputs.items() if isinstance(value, str | os.PathLike)}
    if evaluation is data or (len(files) == 2 and len({Path(file).resolve() for file in files.values()}) == 1):
        raise ConfigError("evaluation: it is the data that everything is fitted to; leave it out to hold a part back")
    held_out = {"hold_out": _HELD_OUT} if evaluation is None or is_function(evaluation) else {}
    name = os.fspath(model) if isinstance(model, str | os.PathLike) else None
    tables = {
        "seed": seed,
        "model": name and ({"factory": name} if re.fullmatch(FACTORY, name) else {"name": name, "offload": False}),
        "data": {"task": task, **held_out, **keys, **files},
        "measure": _measure_table(shape),
        "gate": {"max_loss": max_loss},
    }
    given = Given(
        model=None if name else model,  # type: ignore[arg-type]
        data=None if "calibration" in files else data,
        evaluation=None if "evaluation" in files else evaluation,
        tokenizer=tokenizer,
        output=output,
        html=html,
        keeps_model=True,
    )
    config = build(Config, tables)
    try:
        with launched() as group, group.together(), seeded(seed):
            prepared = prepare([_All(), _Few()], config, Path.cwd(), given, Trimmer(progress or no_progress), group)
            has_shape = any(size is not None for size in shape or ())
            if not has_shape and prepared.measurement.before and huggingface.generates_text(prepared.source.model):
                config = _for_generation(config, prepared)
            prepared.contexts[1] = _thinned(prepared.contexts[1], prepared.source.model)
            if given.data is None:  # else the caller holds it anyway
                prepared.contexts[:] = (attrs.evolve(c, data=on_disk(c.data or [])) for c in prepared.contexts)
            with _journal(prepared, group) as journal:
                report = _optimize(goal, config, given, prepared, journal, clock, group, device)
            if report.stopped:
                raise _Stopped
    except _Stopped:
        pass
    return report


def _optimize(
    goal: Goal,
    config: Config,
    given: Given,
    prepared: Prepared,
    journal: Journal,
    clock: Clock,
    group: ProcessGroup,
    device: str | None,
) -> OptimizeReport:
    state = _state(goal, prepared, journal, clock.limit, group)
    clock.set(clock.now() + state.seconds)
    search = Search(
        goal, state, journal, prepared.measurement, (prepared.contexts[0], prepared.contexts[1]), clock, group
    )
    stopped = False
    try:
        search.run(device)
    except KeyboardInterrupt as stop:
        if search.standing.best is None or group.rank:
            if prepared.destinations.progress and state.seconds:
                stop.add_note(f"Finished work is kept in {prepared.destinations.progress}: the same command goes on.")
            raise
        stopped = True
        group = ProcessGroup()
    release_memory()
    report = _concluded(search, config, given, prepared, group)
    others = {} if stopped else group.first(search.other_runtimes)
    notes = tuple(dict.fromkeys([*report.notes, *group.first(lambda: state.notes)]))
    report = attrs.evolve(
        report, baselines=others | report.baselines, seconds=clock.now(), stopped=stopped, notes=notes
    )
    report = attrs.evolve(report, notes=(*report.notes, *remarks(report, state.answers, prepared.destinations)))
    report = attrs.evolve(report, html=group.first(lambda: _write_pages(report, config, given, prepared)))
    failures = group.first(lambda: config.gate.failures(report.result.quality) if report.result else ())
    if report.result is None or failures:
        again = f"measured once more, the best model fails, so the evaluation does not repeat: {'; '.join(failures)}"
        error = QualityError(again if failures else report.verdict())
        error.report = report
        raise error
    if not stopped:
        journal.discard()
    return report


def _concluded(search: Search, config: Config, given: Given, prepared: Prepared, group: ProcessGroup) -> OptimizeReport:
    """The best is saved and measured as a pipeline's result is."""
    state = search.state
    standing = search.standing
    progress = prepared.contexts[0].progress
    steps: Sequence[Step] = ()
    result = None
    baselines = {}
    if standing.best is not None:
        steps, model, reports = search.result(standing.best)
        unpaged = attrs.evolve(prepared, destinations=attrs.evolve(prepared.destinations, html=None))
        result = Pipeline._of(steps, config)._run(unpaged, given, progress, group, (model, reports))
        if result.latency and result.latency.dense_int8_ms:
            baselines[_TORCH] = result.latency.before_ms / result.latency.dense_int8_ms
    main = search.judge.main_metric(progress)
    return OptimizeReport(
        goal=standing.goal,
        metric=main.metric,
        definition=main.definition,
        dense_score=main.before,
        dense_ms=state.dense_ms,
        shape=prepared.measurement.timed.shape,
        threads=torch.get_num_threads(),
        baselines=baselines,
        candidates=tuple(state.candidates),
        passing=tuple(each.number for each in state.candidates if standing.meets(each)),
        best=standing.best,
        steps=tuple(steps),
        result=result,
        seconds=0,
        stopped=False,
        notes=() if result else prepared.notes,
    )


def _write_pages(report: OptimizeReport, config: Config, given: Given, prepared: Prepared) -> Path | None:
    destinations = prepared.destinations
    folder = destinations.checkpoint if report.result else None
    table = config.model
    name = (table and (table.name or table.factory)) or type(prepared.source.model).__name__
    pipeline = Pipeline._of(report.steps, config)._resolved(prepared, given, folder or Path.cwd())
    text = plot.render(f"sparseframe: {Path(name).name}", report, pipeline)
    if folder:
        kept = {name: (folder / name).read_text(encoding="utf-8") for name in record.FILES}
        annotate(folder, MANIFEST, kept | {PAGE: text})
    if destinations.html:
        page.write_text(destinations.html, text)
    return destinations.html or (folder and folder / PAGE)


def _state(goal: Goal, prepared: Prepared, journal: Journal, limit: float, group: ProcessGroup) -> State:
    """That of an earlier run of this search, if all ranks have it."""
    measurement = prepared.measurement
    dense = measurement.before
    if dense is None or not all(parameter.is_cpu for parameter in dense.parameters()):
        raise ConfigError("optimize times the model on the CPU, so it must be there")
    if changed := [name for name, m in dense.named_modules() if isinstance(m, PackedModule)] + [
        slot.label for slot in layer_masks.masks(dense)
    ]:
        raise ConfigError(f"optimize starts from a dense model, and {some(changed)} is pruned or compressed")
    if not any(layers.is_linear(each) or is_convolution(each) for each in dense.modules()):
        raise ConfigError("optimize makes linear layers and convolutions faster, and the model has none")
    context = prepared.contexts[0]
    batches = list(context.data or ())
    about = [VERSION, record.versions(), repr(goal), context.seed, group.size, prepared.task]
    judged = chain(measurement.batches, [measurement.timed])
    judging = (value for b in judged for value in (*contents([b]), [example.label for example in b.examples]))
    key = digest(chain(about, traits(dense, batches[0]), contents(batches), measurement.yardsticks(), judging))
    state = journal.read(key)
    if len(set(group.gather(lambda: state and (state.rounds, len(state.candidates), state.latencies is None)))) > 1:
        state = None
    if state is None:
        journal.discard()
        return State(key=key, limit=limit)
    state.notes.append("It went on from an earlier run's progress.")
    return state


@contextmanager
def _journal(prepared: Prepared, group: ProcessGroup) -> Iterator[Journal]:
    """Beside the output, or else in a temporary folder."""
    dense = prepared.measurement.before or layers.detached_copy(prepared.source.model)[0]
    progress = prepared.destinations.progress
    with tempfile.TemporaryDirectory() as scratch:
        yield Journal(Path(progress or scratch, f"search-{group.rank}"), dense)
    with suppress(OSError):
        Path(progress or scratch).rmdir()


def _thinned(context: StepContext, model: nn.Module) -> StepContext:
    """With only the batches that `compress` will read, since pictures are large. Texts it would regroup."""
    batches = list(context.data or ())
    if huggingface.decodes(model) or list(regrouped(model, batches)) != batches:
        return context
    return attrs.evolve(context, data=spread(batches, compensation.BATCHES / len(batches)))


def _for_generation(config: Config, prepared: Prepared) -> Config:
    with evaluating(prepared.source.model):
        prepared.measurement.time_generation(_NEW_TOKENS)
    if config.data.evaluation_limit is None:
        prepared.measurement.thin_out(_EVALUATED_TOKENS)
    return attrs.evolve(config, measure=attrs.evolve(config.measure, new_tokens=_NEW_TOKENS))


def _measure_table(shape: object) -> dict[str, Any]:
    if shape is None:
        return {}
    if not isinstance(shape, Sequence) or len(shape) not in (1, 2):
        raise ConfigError(f"shape: expected (batch size,) or (batch size, tokens), found {shape!r:.40}")
    return dict(zip(("batch_size", "sequence_length"), shape, strict=False))


@attrs.frozen
class _Few(Step):
    """Stands for the steps that read a sample of the calibration data."""

    kind: ClassVar[str] = "optimize"

    def reads_data(self, has_data: bool) -> bool:
        return True

    def apply(self, model: nn.Module, context: StepContext) -> None:
        """It is never applied."""


@attrs.frozen
class _All(_Few):
    """Stands for those that read all of it."""

    needs: ClassVar[Collection[str]] = "training_data", "teacher"
