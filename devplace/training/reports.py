"""What a run tells its caller."""

from dataclasses import dataclass
from pathlib import Path

from devplace.errors import TrainingError


@dataclass(frozen=True)
class Evaluation:
    samples: int
    loss: float
    accuracy: float | None
    """None unless the net is a classifier."""


@dataclass(frozen=True)
class Progress:
    step: int
    steps: int
    epoch: int
    loss: float
    """The mean over the steps since the last report."""
    lr: float
    samples_per_second: float
    seconds_left: float
    evaluation: Evaluation | None
    """If the model was evaluated at this step."""


@dataclass(frozen=True)
class Result:
    folder: Path
    steps: int
    resumed_from: int
    """The steps that were done before this launch."""
    ranks: int
    loss: float | None
    """Of the last step. None if none was left to do."""
    seconds: float
    """In this launch's steps."""
    samples_per_second: float | None
    evaluation: Evaluation | None
    spread: float | None
    """The replicas' distance from the saved mean, relative to its norm. None where the ranks share one model."""


class Interrupted(TrainingError):
    """SIGTERM or Ctrl-C ended the run, after a checkpoint was saved."""
