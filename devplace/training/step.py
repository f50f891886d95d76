"""One update of a model from a batch, on one rank or on each of many."""

import json
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from devplace import tracing
from devplace.data.loader import Batch
from devplace.devices import Device
from devplace.distributed import Communicator
from devplace.errors import DevplaceWarning
from devplace.runtime.ort import Tensor, providers, warn_of_surprises
from devplace.training.checkpoints import FIXED, NOTED
from devplace.training.job import Job
from devplace.training.optim.schedules import schedule
from devplace.training.passes.dropout import Masks
from devplace.training.programs import ACCURACY, Pipeline, Programs
from devplace.training.reports import Evaluation
from devplace.training.state import TrainState
from devplace.training.task import LOSS, Task

# Ranks may differ in these and still take the same steps.
_LOCAL_SETTINGS = ("device", "fallback", "threads", "stall_seconds")


class TrainStep:
    """`size` is this rank's usual number of samples, and `data` says what a checkpoint records of them."""

    def __init__(
        self, job: Job, task: Task, communicator: Communicator, steps: int, size: int, data: Mapping[str, Any]
    ) -> None:
        self._task, self._communicator, self._size = task, communicator, size
        settings, ranks = job.settings, communicator.size
        device = providers.require(job.device(task.planned_device, communicator.local_rank, communicator.local_size))
        generator = job.generator_for(device)
        run = {name: value for name, value in vars(settings).items() if name in FIXED or name in NOTED}
        run |= {"seed": generator.initial_seed, "lr": job.lr, "objective": task.objective.kind or "own", **data}
        run |= {"loss_description": task.objective.description, "frozen_weights": task.checksum(task.trainable.frozen)}
        if ranks > 1:
            shared = {f"`{name}=`": value for name, value in vars(settings).items() if name not in _LOCAL_SETTINGS}
            shared |= {"the kind of device": device.kind, "the seed": run["seed"], "the model": task.fingerprint()}
            communicator.require_agreement(shared | {f"the {name}": value for name, value in data.items()})
            self._warn_of_sharing(job, device)
        self._masks = Masks(list(task.masks.values()), generator)
        threads = settings.threads or (communicator.threads if ranks > 1 else None)
        self._programs = Programs(task, settings, device, threads, ranks, size)
        rate, run = schedule(settings, job.lr, steps), json.loads(json.dumps(run, default=str))
        self.state = TrainState(job, communicator, device, self._programs.packings, rate, run)
        self.state.start_from(task.arrays((*task.trainable.parameters, *task.trainable.statistics)))
        # Synchronised statistics are the same on every rank that had samples, as the first always has.
        self.state.statistics_weight = float(communicator.rank == 0) if self._programs.synchronised else size
        self._programs.attach(self.state)
        warn_of_surprises(*self._programs.get(size, training=True).programs)
        self.stop_requested = self.stopping = False

    def __call__(self, *batches: Batch) -> float:
        """Collective. One update from the mean over the samples of all these batches, on all ranks."""
        strategy, total = self.state.strategy, sum(batch.total for batch in batches)
        loss = 0.0
        for batch in batches:
            earlier = None if batch is batches[0] else strategy.gradient.copy()
            loss += self._backward(batch, batch.size / total)
            self.state.samples += batch.total
            if earlier is not None:
                strategy.gradient += earlier
        with tracing.span("exchange and update"):
            loss, self.stopping = strategy.step(loss, self.stop_requested, sum(b.size for b in batches) / total)
        return loss

    def evaluate(self, batches: Iterable[Batch]) -> Evaluation:
        """Collective. The loss and the accuracy in inference mode."""
        totals = np.zeros(3)
        with self.state.consensus(), tracing.span("evaluate"):
            for batch in (batch for batch in batches if batch.size):
                values = self._programs.values(batch.arrays)
                self._run(self._programs.get(batch.size, training=False), values)
                totals += batch.size * np.array([1, values[LOSS], values.get(ACCURACY, 0)])
            self._communicator.allreduce(totals)
        samples, loss, correct = totals.tolist()
        return Evaluation(int(samples), loss / samples, correct / samples if self._task.objective.classes else None)

    def save_model(self, folder: Path) -> None:
        """Collective."""
        with self.state.consensus(), tracing.span("write the results"):
            if self._communicator.rank == 0:
                weights = {name: view.copy() for name, view in self.state.weights.items()}
                self._task.source.save(folder, weights, self._task.columns)

    def _backward(self, batch: Batch, weight: float) -> float:
        """Fill the strategy's gradient with the batch's part of the step's, and give its part of the loss."""
        programs = self._programs
        if not batch.size:
            self.state.strategy.gradient[...] = 0
            pipeline = programs.get(self._size, training=True)
            for stage, program in zip(pipeline.stages, pipeline.programs, strict=True):
                self._add_up({name: np.zeros(program.outputs[name].shape, np.float32) for name in stage.sums})
            return 0.0
        programs.seed[...] = weight
        masks = self._masks.draw(self.state.samples + batch.offset, batch.size, self.state.step)
        with tracing.span("forward and backward", samples=batch.size):
            self._run(programs.get(batch.size, training=True), programs.values({**batch.arrays, **masks}))
        self.state.statistics[...] = programs.next_statistics
        return programs.loss.item() * weight

    def _run(self, pipeline: Pipeline, values: dict[str, Tensor]) -> None:
        for index in pipeline.run(values):
            if sums := pipeline.stages[index].sums:
                values.update(self._add_up({name: np.asarray(values[name]) for name in sums}))
            elif len(pipeline.stages) > 1 and not self._programs.synchronised:
                self.state.strategy.ready(self._programs.ready_from[index])

    def _add_up(self, parts: Mapping[str, Any]) -> dict[str, Tensor]:
        """The sums over all ranks, which travel in one message."""
        if not parts:
            return {}
        packed = np.concatenate([part.ravel() for part in parts.values()])
        self._communicator.allreduce(packed)
        pieces = np.split(packed, np.cumsum([part.size for part in parts.values()]))
        return {name: piece.reshape(part.shape) for (name, part), piece in zip(parts.items(), pieces, strict=False)}

    def _warn_of_sharing(self, job: Job, device: Device) -> None:
        count = self._communicator.local_size
        last = job.device(self._task.planned_device, count - 1, count)
        if device.kind == "cuda" and ":" not in (job.settings.device or "") and last.index < count - 1:
            message = f"this host has fewer GPUs than its {count} ranks, so some ranks share one."
            warnings.warn(message, DevplaceWarning, stacklevel=2)
