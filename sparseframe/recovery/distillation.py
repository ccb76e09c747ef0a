"""Trains the whole student towards the teacher's predictions and the outputs of its blocks."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from sparseframe.calibration.blocks import find_blocks, is_layer, main_tensor
from sparseframe.calibration.comparison import mean_error, relative_error
from sparseframe.calibration.devices import has_room, on_device, resident
from sparseframe.calibration.fisher import Objective
from sparseframe.errors import ConfigError
from sparseframe.model.batch import Batch, explained
from sparseframe.model.fast_matmul import FastMatmuls
from sparseframe.model.offload import OffloadStore
from sparseframe.model.padding import Padding
from sparseframe.model.selection import OUTPUT_HEAD, skipped_by_default
from sparseframe.model.steps import Distance, Loss
from sparseframe.recovery.budget import Run, schedule
from sparseframe.recovery.journal import Entry
from sparseframe.recovery.optimizer import Optimizer, check_finite

ENTRY = "distillation"
SAVE_SECONDS = 120.0

_RATE = 0.002
_COPIES_IN_TRAINING = 3  # of a weight: its gradient, and Adam's two means
_KEPT_FOR_A_BATCH, _KEPT_IN_ALL = 2**26, 2**32  # bytes of the teacher's outputs, kept for later passes

See = Callable[[str, Tensor], object]
Targets = tuple[tuple[Tensor, ...], dict[str, list[Tensor]]]
"""The teacher's scores and other results, and the outputs of each of its blocks, by name, for each call."""


def distil(run: Run, saved: Entry | None, deadline: float) -> int:
    """Returns the count of steps. The journal gets the state now and then, and the result."""
    blocks = nn.ModuleList([*find_blocks(run.student.model), *find_blocks(run.teacher)])
    size = sum(p.nbytes for p in (*blocks.parameters(), *_COPIES_IN_TRAINING * [*run.student.trained.values()]))
    fits = has_room(2 * size)  # the other half is for a batch
    if not fits:
        run.notes.append("The device had no room for both models, so distillation moved one block at a time.")
    with resident(*blocks) if fits else nullcontext():
        return _distil(run, saved, deadline)


def _distil(run: Run, saved: Entry | None, deadline: float) -> int:
    student = run.student
    group = run.data.group
    clock = run.clock
    optimizer = Optimizer(student.trained, student, _RATE * run.pace)
    steps = 0
    fraction = 0.0
    if saved is not None:
        for key, tensor in optimizer.state.items():
            tensor.copy_(saved[0].pop(key))
        steps = saved[1]["steps"]
        fraction = saved[1]["fraction"]
    kept = OffloadStore()
    last_saved = clock.now()
    total = run.plan.steps if deadline == math.inf else 100

    def targets(batch: Batch, index: int | None) -> Targets:
        if index in kept:
            return kept.get(index)  # type: ignore[no-any-return]
        results, hidden = found = teach(run.teacher, batch, run.objective, student.is_shrunk)
        size = sum(output.nbytes for outputs in (results, *hidden.values()) for output in outputs)
        comes_again = index is not None and run.plan.expected_steps > len(run.lessons.batches)
        if comes_again and size <= min(_KEPT_FOR_A_BATCH, _KEPT_IN_ALL - kept.bytes):
            kept.put(index, found)
        return found

    with optimizer.training():
        for step, over in schedule(run.plan.steps, clock, deadline, group, steps, fraction):
            if run.journal.is_kept and group.first(lambda since=last_saved: clock.now() - since >= SAVE_SECONDS):  # type: ignore[misc]
                _save(run, optimizer.state, step, over)
                last_saved = clock.now()
            run.progress("distil", min(total - 1, round(over * total)), total)
            batch, index = run.lessons.at(step)
            with FastMatmuls(), on_device(student.model), on_device(run.teacher), explained(batch), torch.enable_grad():
                if run.loss is None or isinstance(run.loss, Distance):
                    loss = _loss(student.model, batch, targets(batch, index), run.objective, student.is_shrunk)
                else:
                    loss = own_loss(run.loss, student.model, run.teacher, batch)
                if not optimizer.descend(loss, step, over, group) and run.loss is not None:
                    raise ConfigError("loss: it does not depend on the model's output")
            optimizer.share_gradients(group)
            optimizer.step(step, over)
            steps = step + 1
    _save(run, {}, steps, 1)
    if steps:
        run.progress("distil", total, total)
    return steps


def teach(teacher: nn.Module, batch: Batch, objective: Objective, is_shrunk: bool) -> Targets:
    hidden: dict[str, list[Tensor]] = {}
    with (
        FastMatmuls(),
        explained(batch, "the teacher"),
        _states(teacher, is_shrunk, lambda name, output: hidden.setdefault(name, []).append(output.clone())),
    ):
        output = batch.run(teacher)
        return (objective.scores(teacher, batch, output)[0], *objective.others(teacher, batch, output)), hidden


def _loss(model: nn.Module, batch: Batch, targets: Targets, objective: Objective, is_shrunk: bool) -> Tensor:
    (target, *other_targets), hidden = targets
    padding = Padding(model, batch)
    errors = []
    tokens = []

    def compare(name: str, output: Tensor) -> None:
        if hidden.get(name) and (expected := hidden[name].pop(0)).shape == output.shape and output.numel():
            errors.append(relative_error(output, expected, padding, name))
            tokens.append(math.prod(output.shape[:-1]) if output.dim() == 3 else len(output))

    with _states(model, is_shrunk, compare):
        output = batch.run(model, grad=True)
        scores, are_logits = objective.scores(model, batch, output)
    others = objective.others(model, batch, output)
    if are_logits:
        loss = with_divergence_gradient(scores, target) + mean_error(others, other_targets)
    else:
        loss = mean_error((scores, *others), (target, *other_targets))
    if errors:  # a prediction counts as one token, or a classifier's few noisy ones would drown out the rest
        loss = loss * min(1, math.prod(scores.shape[:-1]) / tokens[-1]) + sum(errors) / len(errors)
    if not loss.requires_grad:
        raise ConfigError("no gradient reaches the pruned weights from the model's output")
    return loss


def _states(model: nn.Module, is_shrunk: bool, see: See) -> AbstractContextManager[None]:
    """A shrunk model has kept only what its output needs, so it cannot match the blocks."""
    return (_head_inputs if is_shrunk else _block_outputs)(model, see)


@contextmanager
def _head_inputs(model: nn.Module, see: See) -> Iterator[None]:
    """Shows what the first layer of an output head gets."""
    heads = {module for module, what in skipped_by_default(model).items() if what == OUTPUT_HEAD and is_layer(module)}
    seen = list[nn.Module]()

    def hook(layer: nn.Module, inputs: tuple[Any, ...]) -> None:
        if not seen and (tensor := main_tensor(inputs)) is not None:
            seen.append(layer)
            see("decoder head", tensor)

    with ExitStack() as hooks:
        for layer in heads:
            hooks.enter_context(layer.register_forward_pre_hook(hook))
        yield


def own_loss(function: Loss, model: nn.Module, teacher: nn.Module, batch: Batch) -> Tensor:
    with explained(batch, "the teacher"):
        expected = batch.run(teacher)
    output = batch.run(model, grad=True)
    with explained(batch, "the loss"), torch.enable_grad():
        loss = function(output, expected, batch.mapped(torch.clone))
    if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
        raise ConfigError(f"loss: it must return one number that has a gradient, not {loss!r:.80}")
    return loss


@contextmanager
def _block_outputs(model: nn.Module, see: See) -> Iterator[None]:
    """Shows the output of each block that is more than one layer."""
    names = {block: name for block, name in find_blocks(model).items() if not is_layer(block)}

    def hook(block: nn.Module, inputs: object, output: object) -> None:
        tensor = main_tensor(output)
        if tensor is not None:
            see(names[block], tensor)

    handles = [block.register_forward_hook(hook) for block in names]
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()


def _save(run: Run, state: dict[str, Tensor], steps: int, fraction: float) -> None:
    check_finite([*run.student.trained.values()], "distillation", run.data.group)
    run.journal.write(ENTRY, run.student.trained | state, steps=steps, fraction=fraction, seconds=run.clock.now())


def with_divergence_gradient(logits: Tensor, target: Tensor) -> Tensor:
    """A number with the gradient of `divergence`, in a third of its passes over a large vocabulary."""
    slope = logits.detach().softmax(-1).sub_(target.softmax(-1))
    return torch.dot(logits.flatten(), slope.flatten()) / (logits.numel() // logits.shape[-1])
