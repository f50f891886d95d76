"""Rank 0's record of the steps: the lines of metrics.jsonl, and reports of progress."""

import time
from collections.abc import Callable

from devplace.data.sampler import Sampler
from devplace.training.callbacks.metrics import MetricsLog
from devplace.training.reports import Evaluation, Progress

_REPORT_SECONDS = 0.2


class Journal:
    def __init__(
        self,
        metrics: MetricsLog,
        sampler: Sampler,
        steps: range,
        rate: Callable[[int], float],
        earlier_seconds: float,
        report: Callable[[Progress], object] | None,
    ) -> None:
        self._metrics, self._sampler, self._steps, self._rate, self._report = metrics, sampler, steps, rate, report
        self._began = time.perf_counter()
        self._origin = self._began - earlier_seconds
        self._due = 0.0
        self._loss_sum, self._reported_step = 0.0, steps.start
        self._paced_from = steps.start, self._began

    @property
    def seconds(self) -> float:
        """Over all the launches of the run."""
        return time.perf_counter() - self._origin

    def add(self, step: int, loss: float, evaluation: Evaluation | None, spread: float | None) -> None:
        """`step` counts from 1."""
        now = time.perf_counter()
        epoch, lr = (step - 1) // self._sampler.steps_per_epoch + 1, self._rate(step - 1)
        more = None
        if evaluation is not None or spread is not None:
            measures = {"eval_loss": evaluation.loss, "eval_accuracy": evaluation.accuracy} if evaluation else {}
            more = {name: value for name, value in {**measures, "spread": spread}.items() if value is not None}
        self._metrics.add(step, epoch, loss, lr, now - self._origin, more)
        self._loss_sum += loss
        if now < self._due and evaluation is None and step < self._steps.stop:
            return
        self._metrics.flush()
        if self._report is not None:
            first, since = self._paced_from
            samples = self._sampler.samples_in(step) - self._sampler.samples_in(first)
            left = (self._steps.stop - step) * (now - since) / (step - first)
            mean = self._loss_sum / (step - self._reported_step)
            self._report(Progress(step, self._steps.stop, epoch, mean, lr, samples / (now - since), left, evaluation))
        if step == self._steps.start + 1:
            self._paced_from = step, now  # The first step allocates, and says little of the others.
        self._loss_sum, self._reported_step, self._due = 0.0, step, now + _REPORT_SECONDS
