"""Following one score: keeping the best model, and stopping when it no longer improves."""

import math
from collections.abc import Callable, Collection
from typing import NamedTuple

from devplace.errors import UsageError, suggestion
from devplace.training.run import Callback, Run

BEST = "best"


class Monitor(NamedTuple):
    score: str
    sign: int
    """1 where more is better."""

    @classmethod
    def parse(cls, text: str, metrics: Collection[str]) -> "Monitor":
        way, _, score = {"loss": "min:loss", "accuracy": "max:accuracy"}.get(text, text).rpartition(":")
        if score not in (known := ("loss", "accuracy", *metrics)):
            hint = suggestion(score, known) or f" Choose one of: {', '.join(known)}."
            raise UsageError(f"there is no score named {score!r} for `monitor=`.{hint}")
        if way not in ("min", "max"):
            raise UsageError(f"say which way {score!r} improves: `monitor='min:{score}'` or `monitor='max:{score}'`.")
        return cls(score, 1 if way == "max" else -1)

    def best(self, run: Run) -> tuple[int | None, int]:
        """The step with the best score so far, the earliest among equals; and how many evaluations came after it."""
        scored = [(step, scores.get(self.score, math.nan)) for step, scores in run.state.notes.get("evaluations", ())]
        step = max(((self.sign * x, -step) for step, x in scored if not math.isnan(x)), default=None)
        return (None, len(scored)) if step is None else (-step[1], sum(later > -step[1] for later, _ in scored))


class KeepBest(Callback):
    """The run's own checkpoint comes first, so that no resumed run finds a best model that it knows nothing of."""

    every_rank = True

    def __init__(self, monitor: Monitor, save: Callable[[Run], None]) -> None:
        self._monitor, self._save = monitor, save

    def on_start(self, run: Run) -> None:
        if self._monitor.best(run)[0] == run.step:  # It may have been killed while it wrote these.
            run.train_step.save_model(run.folder / BEST)
            run.train_step.save(run.folder / BEST)

    def on_evaluation(self, run: Run) -> None:
        if self._monitor.best(run)[0] == run.step:
            self._save(run)
            self.on_start(run)


class EarlyStopping(Callback):
    def __init__(self, monitor: Monitor, patience: int) -> None:
        self._monitor, self._patience = monitor, patience

    def on_evaluation(self, run: Run) -> None:
        if self._monitor.best(run)[1] >= self._patience:
            run.stop()

    on_start = on_evaluation  # A run that had stopped stays so when it is resumed.
