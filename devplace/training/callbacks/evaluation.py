"""Measuring the model on validation data, and how far its replicas have drifted apart."""

from devplace.data.loader import Loader
from devplace.training.run import Callback, Run


class Validation(Callback):
    """At the last step, and with a `loader` also after `every` steps or each epoch."""

    every_rank = True

    def __init__(self, loader: Loader | None, every: int | None) -> None:
        self._loader, self._every = loader, every

    def on_start(self, run: Run) -> None:
        if run.step == run.steps:
            self._measure(run)

    def on_step(self, run: Run) -> None:
        is_due = self._loader and (run.step % self._every == 0 if self._every else run.ends_epoch)
        if is_due or run.step == run.steps:
            self._measure(run)

    def _measure(self, run: Run) -> None:
        if self._loader is not None:
            portions = self._loader.portions(0, self._loader.steps_per_epoch)
            run.evaluation = found = run.train_step.evaluate(batch for each in portions for batch in each.batches)
            scores = {"eval_loss": found.loss, "eval_accuracy": found.accuracy}
            run.measures.update((name, value) for name, value in scores.items() if value is not None)
        with run.state.strategy.consensus():
            if (spread := run.state.strategy.spread()) is not None:
                run.measures["spread"] = spread
