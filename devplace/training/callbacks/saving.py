"""When a run saves."""

import time

import numpy as np

from devplace import tracing
from devplace.training.callbacks.folder import RunFolder
from devplace.training.run import Callback, Run

_LOOKS = 20
"""How often in `checkpoint_seconds` the clock is looked at."""


class Saving(Callback):
    """Checkpoints along the way, and the model and the curves at the end. Only rank 0 has a `folder`."""

    every_rank = True

    def __init__(self, folder: RunFolder | None, every: int, seconds: float | None) -> None:
        self._folder, self._every, self._seconds = folder, every, seconds
        self._timer: _Timer | None = None

    def on_start(self, run: Run) -> None:
        self._timer = _Timer(self._seconds, run.step) if self._seconds else None

    def on_step(self, run: Run) -> None:
        if run.is_last or (self._every and run.step % self._every == 0) or (self._timer and self._timer.is_due(run)):
            self.save(run)
        elif self._folder:
            self._folder.poll()

    def save(self, run: Run, *, wait: bool = False) -> None:
        with tracing.span("checkpoint"):
            if (checkpoint := run.state.checkpoint()) and self._folder:
                self._folder.save(checkpoint, run.state.updater.tables)
                if wait:
                    self._folder.wait()
            if wait:
                run.train_step.communicator.barrier()
        if self._timer:
            self._timer.restart()

    def on_end(self, run: Run) -> None:
        if self._folder:
            self._folder.wait()
        if not run.is_interrupted:
            run.train_step.save_model(run.folder)
        if self._folder:
            self._folder.draw()


class _Timer:
    """Rank 0's clock decides. So that a step needs no message for that, it also names the step of the next look."""

    def __init__(self, seconds: float, step: int) -> None:
        self._seconds, self._next_look, self._last_look = seconds, step + 1, (step, time.monotonic())
        self.restart()

    def restart(self) -> None:
        self._due = time.monotonic() + self._seconds

    def is_due(self, run: Run) -> bool:
        if run.step < self._next_look:
            return False
        now, (step, then) = time.monotonic(), self._last_look
        pace = max(now - then, 1e-9) / (run.step - step)
        steps = max(min(int(self._seconds / _LOOKS / pace), 2 * (run.step - step)), 1)
        decision = np.array([now >= self._due, steps], np.int64) * (run.train_step.communicator.rank == 0)
        run.state.add_up(decision)
        self._next_look, self._last_look = run.step + int(decision[1]), (run.step, now)
        return bool(decision[0])
