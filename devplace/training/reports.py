"""What a run tells its caller."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from devplace.arguments import require, wrong_type
from devplace.errors import TrainingError, UsageError
from devplace.registry import Registry
from devplace.tensors import Array

Measure = Callable[[Mapping[str, Array], Mapping[str, Array]], Any]

_METRICS: Registry[Any] = Registry("metric")


class Metric(NamedTuple):
    """A metric that is no mean over the samples, such as F1. For a mean, a plain function is enough.

    Args:
        sums: Takes the outputs and the batch, as NumPy arrays by name, and gives numbers that can be added up.
        finish: Takes their sums over all batches and ranks, and gives the metric.
    """

    sums: Measure
    finish: Callable[[Array], float]


@dataclass(frozen=True)
class Evaluation:
    """The model's scores on validation data, in inference mode."""

    samples: int
    loss: float
    accuracy: float | None
    """The part of the labels that count which is predicted rightly. None unless the net is a classifier."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    """Your own, by name."""

    @property
    def scores(self) -> dict[str, float]:
        """The loss, the accuracy if there is one, and your own metrics, by name."""
        return {"loss": self.loss, **({} if self.accuracy is None else {"accuracy": self.accuracy}), **self.metrics}


@dataclass(frozen=True)
class Progress:
    """How far a run has come."""

    step: int
    steps: int | None
    """None for epochs over an iterable that has no length."""
    epoch: int
    loss: float
    """The mean over the steps since the last report."""
    lr: float
    samples_per_second: float
    seconds_left: float | None
    evaluation: Evaluation | None
    """If the model was evaluated at this step."""


@dataclass(frozen=True)
class Result:
    """What `Trainer.fit` did."""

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
    best_step: int | None = None
    """With `keep_best` or `patience`, the step whose evaluation was the best."""
    stopped_early: bool = False
    """Whether `patience` or a callback ended the run."""
    waits: tuple[tuple[float, ...], ...] = ()
    """On several ranks, `waits[a][b]` is the seconds that rank a waited for rank b in this launch's steps."""


class Interrupted(TrainingError):
    """SIGTERM or Ctrl-C ended the run, after a checkpoint was saved."""


def as_metrics(given: Mapping[str, Metric | Measure | str] | None) -> dict[str, Metric]:
    require("metrics", given, Mapping | None, "a function for each name, as in {'mae': mean_absolute_error}")
    metrics = {}
    for name, metric in (given or {}).items():
        if name in ("loss", "accuracy"):
            raise UsageError(f"the metric {name!r} is built in. Give yours another name.")
        metric = _METRICS.resolve(metric) if isinstance(metric, str) else metric
        if not (isinstance(metric, Metric) or callable(metric)):
            raise wrong_type(f"the metric {name!r}", metric, "a function of the outputs and the batch, or a Metric")
        metrics[name] = metric if isinstance(metric, Metric) else Metric(partial(_weighted, metric), _quotient)
    return metrics


def _weighted(mean: Measure, outputs: Mapping[str, Array], batch: Mapping[str, Array]) -> tuple[float, int]:
    samples = len(next(iter(batch.values())))
    return float(mean(outputs, batch)) * samples, samples


def _quotient(sums: Array) -> float:
    return float(sums[0] / sums[1])
