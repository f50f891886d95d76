"""Measuring the model on validation data, and how far its replicas have drifted apart."""

from collections.abc import Callable, Iterable, Sequence

from devplace.data.loader import Batch
from devplace.training.run import Callback, Run

_OWED = "owes_evaluation"


class Validation(Callback):
    """At the end, and with `batches` also after `every` steps or each epoch. `listeners` hear of each evaluation."""

    every_rank = True

    def __init__(
        self, batches: Callable[[], Iterable[Batch]] | None, every: int | None, save: Callable[[Run], None]
    ) -> None:
        self._batches, self._every, self._save = batches, every, save
        self._is_proven = False
        self._measured: int | None = None
        self.listeners: Sequence[Callback] = ()

    def on_step(self, run: Run) -> None:
        is_due = self._batches and (run.step % self._every == 0 if self._every else run.ends_epoch)
        if is_due or (run.is_last and not run.is_interrupted):
            if self._batches and not self._is_proven:
                run.state.notes[_OWED] = True
                self._save(run)  # A bad sample shows only now, and must not cost the steps so far.
            self.measure(run)

    def on_end(self, run: Run) -> None:
        if self._measured != run.step and not run.is_interrupted:
            self.measure(run)

    def measure(self, run: Run) -> None:
        self._measured, self._is_proven = run.step, True
        run.state.notes.pop(_OWED, None)
        with run.state.strategy.consensus():
            if (spread := run.state.strategy.spread()) is not None:
                run.log("spread", spread)
        if self._batches is None:
            return
        run.evaluation = run.train_step.measure(self._batches())
        for name, score in run.evaluation.scores.items():
            run.log(f"eval_{name}", score)
        earlier = [each for each in run.state.notes.get("evaluations", ()) if each[0] < run.step]
        run.state.notes["evaluations"] = [*earlier, [run.step, run.evaluation.scores]]
        for listener in self.listeners:
            listener.on_evaluation(run)


class OwedEvaluation(Callback):
    """Makes up for the evaluation that a checkpoint was taken just before, since `patience` counts on each."""

    every_rank = True

    def __init__(self, validation: Validation) -> None:
        self._validation = validation

    def on_start(self, run: Run) -> None:
        if run.state.notes.get(_OWED):
            self._validation.measure(run)
