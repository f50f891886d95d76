"""A run as its callbacks see it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from devplace.training.reports import Evaluation

if TYPE_CHECKING:
    from devplace.training.state import TrainState
    from devplace.training.step import TrainStep


@dataclass
class Run:
    train_step: "TrainStep"
    state: "TrainState"
    folder: Path
    steps: int
    resumed_from: int
    step: int
    epoch: int = 0
    ends_epoch: bool = False
    is_last: bool = False
    is_interrupted: bool = False
    loss: float = 0.0
    lr: float = 0.0
    evaluation: Evaluation | None = None
    measures: dict[str, float] = field(default_factory=dict)
    """What the step's line of metrics.jsonl has beside its loss and rate."""


class Callback:
    every_rank: ClassVar[bool] = False

    def on_start(self, run: Run) -> None: ...

    def on_step(self, run: Run) -> None: ...

    def on_end(self, run: Run) -> None: ...
