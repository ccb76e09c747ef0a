"""Trains one block at a time, on what the recovered blocks before it give, towards the teacher's output of it."""

import functools
import math
from collections import Counter

import torch
from torch import nn

from sparseframe.calibration.blocks import Call, find_blocks, main_tensor
from sparseframe.calibration.comparison import relative_error
from sparseframe.calibration.data import Data, batch_at, spread_sample
from sparseframe.calibration.devices import resident
from sparseframe.calibration.stream import Stream
from sparseframe.calibration.tracing import trace
from sparseframe.model.padding import Padding
from sparseframe.recovery.budget import Run, schedule
from sparseframe.recovery.optimizer import Optimizer, check_finite
from sparseframe.recovery.student import Student

_RATE = 0.006


class Reconstruction:
    """`keys` has the parameters to train in each block along the route. It is empty if there are none."""

    def __init__(self, student: Student, teacher: nn.Module, data: Data) -> None:
        self._student = student
        self._teacher = teacher
        names = find_blocks(student.model)
        teachers = find_blocks(teacher)
        within = {block: student.within(block) for block in names}
        homes = Counter(key for keys in within.values() for key in keys)  # a shared weight is left to distillation
        own = {names[block]: [key for key in keys if homes[key] == 1] for block, keys in within.items()}
        self._routes = [
            trace(model, data, {}, lambda block, found=found: bool(own.get(found[block])))  # type: ignore[misc]
            for model, found in ((student.model, names), (teacher, teachers))
        ]
        self._names = [names[block] for block in self._routes[0].blocks]
        is_alike = self._names == [teachers[block] for block in self._routes[1].blocks]
        self.keys = [own[name] for name in self._names] if is_alike else []

    def run(self, run: Run) -> list[int]:
        """Train the blocks, or take those that the journal has. Returns the steps that each block with weights got."""
        group = run.data.group
        clock = run.clock
        counts = []
        batches = spread_sample(run.data, run.plan.block_batches * group.size)
        students, teachers = map(Stream, (self._student.model, self._teacher), (batches, batches), self._routes)
        sizes = [sum(self._student.trained[key].numel() for key in keys) for keys in self.keys]
        end = clock.limit * run.plan.block_share
        done = 0
        for position, keys in enumerate(self.keys):
            run.progress("rebuild", done, len(self.keys))
            start = clock.now()
            group.gather(teachers.advance)
            if keys and (entry := run.journal.read(f"block-{position}")) is not None:
                self._student.load(entry[0])
                clock.set(entry[1]["seconds"])
                counts.append(entry[1]["steps"])
            elif keys:
                # The student's own pass after training takes about as long as the teacher's just did.
                deadline = start + (end - start) * sizes[position] / sum(sizes[position:]) - (clock.now() - start)
                with resident(students.block):
                    counts.append(self._train(run, students, teachers, deadline if end < math.inf else end))
                trained = {key: self._student.trained[key] for key in keys}
                check_finite([*trained.values()], f"rebuilding {self._names[position] or 'the model'}", group)
                run.journal.write(f"block-{position}", trained, steps=counts[-1], seconds=clock.now())
            done += not keys or counts[-1] > 0
            if clock.limit < math.inf and any(group.gather(lambda: clock.now() > clock.limit)):
                run.notes.append(f"The time ran out after {position + 1} of {len(self.keys)} blocks.")
                break
            if position + 1 < len(self.keys):
                group.gather(students.advance)
        if any(counts) and 0 in counts:
            run.notes.append(f"The time allowed no step for {counts.count(0)} of the {len(counts)} blocks.")
        run.progress("rebuild", done, len(self.keys))
        return counts

    def _train(self, run: Run, students: Stream, teachers: Stream, deadline: float) -> int:
        position = students.position
        group = run.data.group
        steps = 0
        parameters = {key: self._student.trained[key] for key in self.keys[position]}
        optimizer = Optimizer(parameters, self._student, _RATE * run.pace)
        targets = teachers.stores[-1]

        def learn(index: int, call: Call) -> None:
            with torch.enable_grad():
                found = main_tensor(call())
                target = main_tensor(targets.get(index))
                if found is None or target is None or found.shape != target.shape or not found.numel():
                    return  # an expert that the two models sent different tokens
                padding = Padding(students.model, students.batches[index])
                loss = relative_error(found, target, padding, self._names[position])
                if loss.requires_grad:
                    loss.backward(inputs=[*parameters.values()])

        with optimizer.training():
            for step, fraction in schedule(run.plan.block_steps, run.clock, deadline, group):
                index = batch_at(step, len(students.batches), run.seed + 1000 * position) if students.batches else None
                if index is not None and index in targets:
                    students.visit(index, functools.partial(learn, index))
                optimizer.share_gradients(group)
                optimizer.step(step, fraction)
                steps = step + 1
        return steps
