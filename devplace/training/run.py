"""A run as its callbacks see it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from devplace.training.reports import Evaluation

if TYPE_CHECKING:
    from devplace.training.state import TrainState
    from devplace.training.step import TrainStep


@dataclass
class Run:
    """Where a run stands. A callback reads it, and changes it only through its methods."""

    train_step: "TrainStep"
    state: "TrainState"
    """The weights and the optimizer's state."""
    folder: Path
    """Where the results go."""
    plan: dict[str, Any]
    """What was concluded about the model, the loss and the data."""
    steps: int | None
    """The length of the run, where it is known."""
    resumed_from: int
    step: int
    """The steps done, the present one included."""
    epoch: int = 0
    """The present step's, from 1."""
    loss: float = 0.0
    """The present step's, over all ranks."""
    lr: float = 0.0
    """The present step's."""
    evaluation: Evaluation | None = None
    """If the model was evaluated at this step."""
    samples: int = 0
    ends_epoch: bool = False
    is_last: bool = False
    is_interrupted: bool = False
    is_stop_asked: bool = False
    measures: dict[str, float] = field(default_factory=dict)

    def log(self, name: str, value: float) -> None:
        """Add a number to the present step's line of `metrics.jsonl`, and to TensorBoard.

        Args:
            name: Its key.
            value: The number.
        """
        self.measures[name] = float(value)

    def stop(self) -> None:
        """End the run and save the model. On several ranks, a step without an evaluation is followed by one more."""
        self.is_stop_asked = True


class Callback:
    """Derive from this to take part in a run. Rank 0 calls each method with the `Run`, and none need be overridden."""

    every_rank: ClassVar[bool] = False
    """Set it to have all ranks call the methods."""

    def on_start(self, run: Run) -> None:
        """Before the first step of this launch, with any checkpoint restored.

        Args:
            run: The run.
        """

    def on_step(self, run: Run) -> None:
        """After each step and its evaluation, and before they are recorded.

        Args:
            run: The run.
        """

    def on_evaluation(self, run: Run) -> None:
        """After each evaluation.

        Args:
            run: The run, whose `evaluation` is set.
        """

    def on_end(self, run: Run) -> None:
        """After the last step, also when a signal has ended the run.

        Args:
            run: The run.
        """
