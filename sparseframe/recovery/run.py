"""What the phases of one recovery share."""

import attrs
from torch import nn

from sparseframe.calibration.data import Data
from sparseframe.recovery.budget import Clock, Plan
from sparseframe.recovery.journal import Journal
from sparseframe.recovery.student import Student
from sparseframe.reports import Progress


@attrs.frozen(kw_only=True, eq=False)
class Run:
    """`pace` multiplies the learning rates. The phases append to `notes` what the user should know."""

    student: Student
    teacher: nn.Module
    data: Data
    plan: Plan
    clock: Clock
    journal: Journal
    pace: float
    seed: int
    progress: Progress
    notes: list[str]
