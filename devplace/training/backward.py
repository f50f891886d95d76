"""One rank's loss and gradient for a step."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from devplace import tracing
from devplace.autodiff import differentiate
from devplace.devices import CPU
from devplace.distributed import Strategy
from devplace.graph import Builder
from devplace.runtime.ort import SessionSettings, Tensor
from devplace.runtime.ort.providers import default_threads
from devplace.training.loader import Batch
from devplace.training.optim.updates import Updates
from devplace.training.packing import Packing
from devplace.training.passes.sizing import apply_masks
from devplace.training.passes.stages import Stage, cut_after, cut_at_sums
from devplace.training.programs import Stages
from devplace.training.settings import Settings
from devplace.training.statistics import RunningStatistics
from devplace.training.task import LOSS, Task
from devplace.tuning import TrainingGraph, rewrite_for_training

_SEED, _PARAMETERS = "training/share", "training/parameters"
_OVERLAPPED_STAGES = 4


def forward_graph(task: Task, size: int, *, tuned: bool, synchronised: bool, threads: int = 1) -> TrainingGraph:
    """The loss of `size` samples, with dropout and batch norm in training mode."""
    g = task.sized(size, task.trainable.parameters)
    g.output(LOSS, task.objective.loss(g))
    apply_masks(g, task.masks)
    return rewrite_for_training(
        g.finish(),
        task.trainable.parameters,
        tuned=tuned,
        uses_batch_statistics=lambda node: node.outputs[0].name in task.trainable.batch_norms,
        synchronised=synchronised,
        threads=threads,
    )


class Backward:
    """Holds one program for each size of share, built when it is first needed."""

    def __init__(self, task: Task, settings: Settings, sessions: SessionSettings, ranks: int, usual_size: int) -> None:
        self._task, self._fallback, self._sessions, self._usual_size = task, settings.fallback, sessions, usual_size
        self._tuned = settings.tuning and sessions.device == CPU
        self._accumulates = settings.accumulate > 1
        self.synchronised = settings.sync_batch_norm and ranks > 1 and bool(task.trainable.batch_norms)
        self._graphs = {usual_size: self._forward(usual_size)}
        self.packing = Packing(task.shapes(task.trainable.parameters), self._graphs[usual_size].layouts)
        self._programs: dict[int, Stages] = {}

    def attach(self, strategy: Strategy, updates: Updates, statistics: RunningStatistics) -> Stages:
        """Bind to the memory of a strategy that has started. Gives the program for the usual share."""
        self._strategy, self._updates, self._statistics = strategy, updates, statistics
        self._earlier = np.empty_like(strategy.gradient) if self._accumulates else None
        overlaps = strategy.overlaps and not self._accumulates and not self.synchronised
        self._groups = self._split(_OVERLAPPED_STAGES if overlaps else 1)
        return self._program(self._usual_size)

    def run(self, batches: Sequence[Batch]) -> float:
        """Fill the strategy's gradient with this rank's part of the step's, and give its part of the loss."""
        loss = self._run(batches[0])
        gradient = self._strategy.gradient
        for batch in batches[1:]:
            assert self._earlier is not None
            self._earlier[...] = gradient
            loss += self._run(batch)
            gradient += self._earlier
        return loss

    def _run(self, batch: Batch) -> float:
        if not batch.size:
            self._sit_out()
            return 0.0
        program = self._programs.get(batch.size) or self._program(batch.size)
        arrays = program.arrays
        for name, array in batch.arrays.items():
            if name in arrays:
                arrays[name][...] = array
        arrays[_SEED][...] = batch.weight
        if self._strategy.optimizer.resident:
            program.rebind({_PARAMETERS: self._updates.parameters})
        with tracing.span("forward and backward", samples=batch.size):
            program.run(self._after_stage(program) if len(program.sums) > 1 else None)
        self._statistics.update()
        return arrays[LOSS].item() * batch.weight  # type: ignore[no-any-return]

    def _sit_out(self) -> None:
        """With no samples, a rank adds zeros to every sum."""
        self._strategy.gradient[...] = 0
        for sums in self._programs[self._usual_size].sums:
            if sums is not None:
                sums[...] = 0
                self._strategy.communicator.allreduce(sums)

    def _after_stage(self, program: Stages) -> Callable[[int], None]:
        def exchange(stage: int) -> None:
            if (sums := program.sums[stage]) is not None:
                self._strategy.communicator.allreduce(sums)
            elif not self.synchronised:
                self._strategy.ready(self.packing.slices[self._groups[stage][0]].start)

        return exchange

    def _split(self, count: int) -> list[list[str]]:
        """The parameters in up to `count` runs of about equal size, the last run first."""
        groups: dict[int, list[str]] = {}
        for name, where in self.packing.slices.items():
            groups.setdefault(where.start // math.ceil(self.packing.size / count), []).append(name)
        return list(groups.values())[::-1]

    def _forward(self, size: int) -> TrainingGraph:
        with tracing.span("build the forward graph"):
            threads = self._sessions.threads or default_threads() or os.cpu_count() or 1
            return forward_graph(self._task, size, tuned=self._tuned, synchronised=self.synchronised, threads=threads)

    def _program(self, size: int) -> Stages:
        forward = self._graphs.pop(size, None) or self._forward(size)
        gradients = {name: f"training/gradient of {name}" for name in self.packing.slices}
        with tracing.span("differentiate"):
            model = differentiate(forward.model, LOSS, gradients, seed=_SEED)
        memory: dict[str, Tensor] = {**self._statistics.bind(forward.statistics)}
        memory.update((gradients[name], view) for name, view in self.packing.views(self._strategy.gradient).items())
        if self._sessions.device == CPU:
            memory.update(self.packing.views(self._strategy.parameters))
        else:
            model = _with_flat_parameters(model, self.packing)
            memory[_PARAMETERS] = self._updates.parameters
        stages: list[Stage] = (
            cut_at_sums(model)
            if self.synchronised
            else cut_after(model, [[gradients[name] for name in group] for group in self._groups])
        )
        # The idle threads of one stage would take the cores from the next.
        sessions = self._sessions if len(stages) == 1 else replace(self._sessions, spin=False)
        own = [*(value.name or "" for value in model.graph.inputs), LOSS]
        self._programs[size] = Stages(stages, own, memory, sessions, self._fallback)
        return self._programs[size]


def _with_flat_parameters(model: ir.Model, packing: Packing) -> ir.Model:
    """A device's memory cannot be sliced from outside, so the graph takes one tensor and slices it."""
    g = Builder.from_model(model)
    flat = g.input(_PARAMETERS, np.float32, [packing.size])
    for name, where in packing.slices.items():
        old = g[name]
        old.ir.replace_all_uses_with(flat.slice(0, where.start, where.stop).reshape(old.dims).ir)
        model.graph.inputs.remove(old.ir)
    model.graph.sort()
    return g.finish()
