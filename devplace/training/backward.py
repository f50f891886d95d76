"""The passes over a batch: forward and backward for a step's gradient, and forward alone for an evaluation."""

import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from devplace import tracing
from devplace.data.loader import Arrays, Batch
from devplace.distributed import Outcome
from devplace.distributed.strategy import squared_norm
from devplace.errors import DataError, DevplaceWarning
from devplace.runtime.ort import Tensor, warn_of_surprises
from devplace.tensors import Array
from devplace.training.losses import AROUND
from devplace.training.objective.building import ACCURACY, COUNTS, MEANS
from devplace.training.passes.dropout import PLACE
from devplace.training.programs import SEED, Pipeline, Programs
from devplace.training.reports import Evaluation, Metric
from devplace.training.scaling import LossScale
from devplace.training.state import TrainState
from devplace.training.task import Task

_SHAPE = attrgetter("shape")


class Passes:
    def __init__(self, task: Task, programs: Programs, state: TrainState) -> None:
        self._task, self.programs, self._state = task, programs, state
        self._strategy, self._communicator = state.strategy, state.strategy.communicator
        self.is_counted = task.objective.is_counted
        """Whether the shares of the loss's means must be counted in each step, or follow from those of the samples."""
        self._has_warned = False
        self.loss_scale = 1.0
        """The gradient comes out so many times too large."""
        programs.attach(state, overlaps=state.overlaps)
        warn_of_surprises(*programs.get(programs.usual, is_training=True).programs)

    def placement(self, hosts: Sequence[int]) -> dict[str, Any]:
        """As plain data, what an accelerator leaves to the host, and what is copied."""
        return {}

    def step(self, batches: Sequence[Batch], stop: bool, upcoming: Arrays | None) -> Outcome:
        """Collective. `upcoming` is the batch that the next step is likely to begin with."""
        size = total = 0
        for batch in batches:
            size, total = size + batch.size, total + batch.total
        if scale := self._state.loss_scale:
            self.loss_scale = scale.value
        loss = self.gradient(batches, total)
        with tracing.span("exchange and update"):
            if scale and not self._state.is_resident and (skipped := self._unscale(scale, loss, stop)):
                return skipped
            return self._strategy.step(loss, stop, size / total)

    def gradient(self, batches: Sequence[Batch], total: int) -> float:
        """Collective. Fill the strategy's gradient with this rank's part of the step's. Gives its part of the loss."""
        if len(batches) == 1 and not (self.is_counted and self._communicator.size > 1):
            return self._backward(batches[0], batches[0].size / total, 0)
        shares = self._counted_shares(batches) if self.is_counted else [batch.size / total for batch in batches]
        loss, before = self._backward(batches[0], shares[0], 0), batches[0].total
        for batch, share in zip(batches[1:], shares[1:], strict=True):
            loss += self._accumulated(batch, share, before)
            before += batch.total
        return loss

    def evaluate(self, batches: Iterable[Batch], metrics: Mapping[str, Metric]) -> Evaluation:
        """Collective, inside the state's consensus."""
        objective, samples = self._task.objective, np.zeros(1)
        means, accuracy = np.zeros((2, objective.means)), np.zeros(2)
        sums: dict[str, Any] = {}
        for batch in batches:
            if (values := self._run(batch, 0, is_training=False)) is None:
                continue
            arrays = {name: np.asarray(values[name]) for name in (MEANS, COUNTS, ACCURACY) if name in values}
            samples += batch.size
            means += [arrays[MEANS].astype(np.float64) * arrays[COUNTS], arrays[COUNTS]]
            accuracy += arrays.get(ACCURACY, 0)
            outputs = {name: np.asarray(values[name]) for name in self._task.outputs if metrics}
            given = self._task.layouts.fed(batch.arrays) if metrics else {}
            for name, metric in metrics.items():
                sums[name] = sums.get(name, 0) + np.asarray(metric.sums(outputs, given), np.float64)
        for array in (samples, means, accuracy):
            self._communicator.allreduce(array)
        everyone = (
            self._communicator.allgather({name: total.tolist() for name, total in sums.items()}) if metrics else []
        )
        totals = {name: np.sum([theirs[name] for theirs in everyone if theirs], axis=0) for name in metrics}
        counted = means[1] > 0
        return Evaluation(
            int(samples[0]),
            float((means[0, counted] / means[1, counted]).sum()) if counted.any() else math.nan,
            float(accuracy[0] / accuracy[1]) if accuracy[1] else None,
            {name: float(metric.finish(totals[name])) for name, metric in metrics.items()},
        )

    def _unscale(self, scale: LossScale, loss: float, stop: bool) -> Outcome | None:
        """Collective. The outcome of the step, if any rank's gradient has overflowed and all skip it."""
        gradient, rows = self._strategy.gradient, self.programs.tables.rows() if self.programs.tables else []
        for array in (gradient, *rows):
            array *= 1 / self.loss_scale
        is_finite = all(math.isfinite(squared_norm(array.reshape(-1))) for array in (gradient, *rows))
        self._state.add_up(told := np.array([loss, stop, not is_finite], np.float64))
        if not math.isfinite(loss) or scale.accepts(not told[2], self._strategy.steps):
            return None  # No scale mends a loss, so the strategy reports that.
        if self.programs.tables:
            self.programs.tables.take_gradients()
        self._strategy.steps += 1
        return Outcome(float(told[0]), bool(told[1]))

    def _counted_shares(self, batches: Sequence[Batch]) -> list[Array]:
        nothing = np.zeros(self._task.objective.means)
        counts = np.array(
            [self._task.count(self._task.fed(b.arrays)) if b.size else nothing for b in batches], np.float64
        )
        totals = counts.sum(axis=0)
        self._state.add_up(totals)
        return list((counts / np.where(totals, totals, 1)).reshape(len(batches), *self.programs.seed.shape))

    def _accumulated(self, batch: Batch, share: Any, before: int) -> float:
        earlier = self._strategy.gradient.copy()
        loss = self._backward(batch, share, before)
        self._strategy.gradient += earlier
        return loss

    def _backward(self, batch: Batch, share: Any, before: int) -> float:
        programs, statistics = self.programs, self._state.statistics
        programs.seed[...] = share * self.loss_scale
        if statistics.size:
            programs.next_statistics[...] = statistics
        with tracing.span("forward and backward", samples=batch.size):
            values = self._run(batch, before, is_training=True)
        if programs.tables is not None:
            programs.tables.collect(values or {})
        if statistics.size:
            statistics[...] = programs.next_statistics
            self._state.note_statistics(batch.size, synchronised=programs.synchronised)
        if values is not None:
            return float(
                programs.means @ np.broadcast_to(share, programs.means.shape)
                if programs.means.ndim
                else programs.means.item() * share
            )
        self._strategy.gradient[...] = 0
        return 0.0

    def _run(self, batch: Batch, before: int, *, is_training: bool) -> dict[str, Tensor] | None:
        """All that the pass computed. None where this rank has no samples."""
        task, programs = self._task, self.programs
        is_lone = is_training and bool(task.lone_value_norms) and self._is_lone(batch)
        if not batch.size:
            if batch.total and (task.objective.gathers or (is_training and programs.synchronised)):
                self._sit_out(programs.get(programs.usual, is_training=is_training, is_lone=is_lone))
            return None
        values = self._fed(batch, is_training=is_training)
        pipeline = programs.get(tuple(map(_SHAPE, values.values())), is_training=is_training, is_lone=is_lone)
        values[SEED] = programs.seed
        if task.dropouts:
            values[PLACE] = np.array([self._strategy.steps, before + batch.offset])
        if task.objective.gathers:
            values[AROUND] = np.array([batch.offset, batch.total - batch.offset - batch.size])
        pipeline.run(values, self._after_stage)
        return values

    def _fed(self, batch: Batch, *, is_training: bool) -> dict[str, Any]:
        return self._task.fed(batch.arrays)

    def _after_stage(self, pipeline: Pipeline, index: int, values: dict[str, Tensor]) -> None:
        if sums := pipeline.stages[index].sums:
            values.update(zip(sums, self._add_up([np.asarray(values[name]) for name in sums]), strict=True))
        elif self.programs.ready_from:
            self._strategy.ready(self.programs.ready_from[index])

    def _is_lone(self, batch: Batch) -> bool:
        if (batch.total if self.programs.synchronised else batch.size) != 1:
            return False
        if not self._has_warned:
            self._has_warned = True
            message = (
                f"a single sample has no variance, so for it the batch norm {min(self._task.lone_value_norms)!r} uses "
                "its running statistics and leaves them as they are. Choose a `batch_size=` that leaves no rank a "
                "single sample, or pass `sync_batch_norm=True`."
            )
            warnings.warn(message, DevplaceWarning, stacklevel=2)
        return True

    def _sit_out(self, pipeline: Pipeline) -> None:
        """With no samples, a rank adds zeros to every sum."""
        for stage, program in zip(pipeline.stages, pipeline.programs, strict=True):
            specs: list[Any] = [program.outputs[name] for name in stage.sums]
            if specs:
                self._add_up(None if self._task.objective.gathers else [np.zeros(x.shape, x.dtype) for x in specs])

    def _add_up(self, parts: Sequence[Array] | None) -> list[Array]:
        """The sums over all ranks, which travel in one message. Without parts, the other ranks tell their shapes."""
        if self._task.objective.gathers:
            told = [x for x in self._communicator.allgather(parts and [(x.shape, x.dtype.name) for x in parts]) if x]
            if differing := [(a[0], b[0]) for each in told for a, b in zip(told[0], each, strict=True) if a != b]:
                raise DataError(
                    f"all_gather cannot join rows of different shapes: the whole is {differing[0][0]} on one rank and "
                    f"{differing[0][1]} on another. Gather one row for each sample, after pooling over its length."
                )
            parts = parts or [np.zeros(shape, dtype) for shape, dtype in told[0]]
        assert parts is not None
        packed = np.concatenate([part.ravel() for part in parts])
        self._communicator.allreduce(packed)
        pieces = np.split(packed, np.cumsum([part.size for part in parts]))
        return [
            piece.reshape(part.shape).astype(part.dtype, copy=False) for part, piece in zip(parts, pieces, strict=False)
        ]
