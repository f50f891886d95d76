"""Strategies and an optimizer from outside the package."""

import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from devplace.distributed import STRATEGIES, Outcome, Strategy, connect
from devplace.training import Optimizer


class PlainSum(Strategy):
    def exchange(self, loss, stop):
        header = np.array([loss, stop])
        self.communicator.allreduce(header)
        self.communicator.allreduce(self.gradient)
        self.apply(self.gradient)
        return Outcome(header[0], header[1] > 0)


class EarlySum(PlainSum):
    """Trusts `ready`: it keeps each part of the gradient as it was when the loop called it final."""

    overlaps = True

    def allocate(self):
        super().allocate()
        self._early, self._starts = np.zeros_like(self.gradient), [len(self.gradient)]

    def ready(self, start):
        self._early[start : self._starts[-1]] = self.gradient[start : self._starts[-1]]
        self._starts.append(start)

    def exchange(self, loss, stop):
        assert len(self._starts) > 2, "the backward pass was not cut"
        self.gradient[self._starts[-1] :] = self._early[self._starts[-1] :]
        del self._starts[1:]
        return super().exchange(loss, stop)


@dataclass
class Faulty(STRATEGIES["allreduce"]):
    """Allreduce, but the last rank meets a fault once `after` steps are done."""

    fault: str = ""
    after: int = -1

    def exchange(self, loss, stop):
        if self.steps == self.after and self.fault == "stall":
            connect(stall_seconds=1)  # Only now, as the ranks may start seconds apart.
        if self.steps == self.after and self.communicator.rank == self.communicator.size - 1:
            if self.fault == "exception":
                raise ZeroDivisionError("a bug")
            if self.fault == "stall":
                time.sleep(600)
            os.kill(os.getpid(), signal.Signals[self.fault])
        return super().exchange(loss, stop)


@dataclass
class Unlucky(STRATEGIES["allreduce"]):
    """Allreduce, but the last rank is slow, and meets each fault once. `folder` has a file STEP.FAULT for each."""

    folder: str = ""
    delay: float = 0.0

    def exchange(self, loss, stop):
        is_last = self.communicator.rank == self.communicator.size - 1
        for file in Path(self.folder).glob(f"{self.steps}.*") if self.folder else ():
            if file.suffix == ".SIGSTOP":
                connect(stall_seconds=2)
            self.communicator.barrier()
            if is_last:
                file.unlink()
                os.kill(os.getpid(), signal.Signals[file.suffix[1:]])
        time.sleep(self.delay * is_last)
        return super().exchange(loss, stop)


class SignDescent(Optimizer):
    def update(self, weights, gradient, state, scratch, lr, count):
        weights -= lr * np.sign(gradient)


class MaskedDescent(Optimizer):
    """It indexes its arrays, which cannot be recorded for a device."""

    def update(self, weights, gradient, state, scratch, lr, count):
        weights[gradient > 0] -= lr
