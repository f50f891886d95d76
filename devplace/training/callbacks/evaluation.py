"""The loss and the accuracy on held-out data, in inference mode."""

from collections.abc import Mapping

import numpy as np

from devplace import tracing
from devplace.data.sampler import share_of
from devplace.distributed import Communicator
from devplace.runtime.ort import SessionSettings
from devplace.tensors import Array
from devplace.training.feed import Feed
from devplace.training.passes.stages import Stage
from devplace.training.programs import Stages
from devplace.training.reports import Evaluation
from devplace.training.settings import Settings
from devplace.training.task import LOSS, Task

_ACCURACY = "training/accuracy"


class Evaluator:
    """Each rank takes a run of the samples, `size` at a time, so that every sample counts exactly once."""

    def __init__(
        self,
        task: Task,
        feed: Feed,
        communicator: Communicator,
        settings: Settings,
        sessions: SessionSettings,
        size: int,
    ) -> None:
        self._task, self._feed, self._communicator = task, feed, communicator
        self._sessions, self._fallback = sessions, settings.fallback
        mine = share_of(len(feed), communicator.rank, communicator.size)
        self._batches = [mine[start : start + size] for start in range(0, len(mine), size)]
        task.require_sizes({len(batch) for batch in self._batches})
        self._programs: dict[int, Stages] = {}

    def run(self, weights: Mapping[str, Array]) -> Evaluation:
        """Collective. `weights` are the parameters and the running statistics, as the model stores them."""
        totals = np.zeros(3)
        with tracing.span("evaluate"):
            for program in self._programs.values():
                program.rebind(weights)
            for batch in self._batches:
                if len(batch) not in self._programs:
                    self._programs[len(batch)] = self._program(len(batch), weights)
                program = self._programs[len(batch)]
                for name, column in self._feed.take(np.arange(batch.start, batch.stop)).items():
                    program.arrays[name][...] = column
                program.run()
                totals += len(batch) * np.array([1, program.arrays[LOSS], program.arrays.get(_ACCURACY, 0)])
            self._communicator.allreduce(totals)
        samples, loss, correct = totals.tolist()
        return Evaluation(int(samples), loss / samples, correct / samples if self._task.objective.classes else None)

    def _program(self, size: int, weights: Mapping[str, Array]) -> Stages:
        g = self._task.sized(size, weights)
        accuracy = self._task.objective.accuracy(g)
        g.output(LOSS, self._task.objective.loss(g))
        if accuracy is not None:
            g.output(_ACCURACY, accuracy)
        own = [*self._task.columns, LOSS, _ACCURACY]
        return Stages([Stage(g.finish())], own, weights, self._sessions, self._fallback)
