"""A task's graphs for training and for evaluation, loaded into ONNX Runtime and bound to the state's memory."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from devplace import tracing
from devplace.autodiff import differentiate
from devplace.devices import CPU, Device
from devplace.graph import Builder
from devplace.runtime.ort import Program, Tensor, providers
from devplace.tensors import Array
from devplace.training.passes.sizing import apply_masks
from devplace.training.passes.stages import Stage, cut_after, cut_at_sums
from devplace.training.passes.statistics import update_statistics, updated
from devplace.training.settings import Settings
from devplace.training.state import Packing, TrainState
from devplace.training.task import LOSS, Task
from devplace.tuning import TrainingGraph, rewrite_for_training

SEED, ACCURACY, _PARAMETERS = "training/share", "training/accuracy", "training/parameters"
_OVERLAPPED_STAGES = 4


class Pipeline:
    """One program for each stage. What is not in `memory` is fed to `run`, or handed from stage to stage."""

    def __init__(
        self, stages: Sequence[Stage], programs: Sequence[Program], memory: Mapping[str, Tensor], device: Device
    ) -> None:
        self.stages, self.programs = stages, programs
        handed_on = {name for program in programs for name in program.inputs} - {n for s in stages for n in s.sums}
        self._steps = [
            (
                program.bind(
                    {name: memory[name] for name in program.inputs if name in memory},
                    {name: memory.get(name, device if name in handed_on else CPU) for name in program.outputs},
                ),
                [name for name in program.inputs if name not in memory],
            )
            for program in programs
        ]

    def run(self, values: dict[str, Tensor]) -> Iterator[int]:
        """Adds each stage's outputs to `values`, and then yields its number."""
        for index, (binding, needed) in enumerate(self._steps):
            values.update(binding.run({name: values[name] for name in needed}))
            yield index


class Programs:
    """Each is built when it is first needed. The first decides the layouts of the parameters."""

    def __init__(self, task: Task, settings: Settings, device: Device, threads: int | None, ranks: int, size: int):
        self._task, self._settings, self._device, self._threads = task, settings, device, threads
        self.synchronised = settings.sync_batch_norm and ranks > 1 and bool(task.trainable.batch_norms)
        self._graphs = {size: self._forward(size)}
        self.packings = {
            "parameters": Packing(task.shapes(task.trainable.parameters), self._graphs[size].layouts),
            "statistics": Packing(task.shapes(task.trainable.statistics)),
        }
        self.loss, self.seed = np.zeros((), np.float32), np.zeros((), np.float32)
        self.next_statistics = np.zeros(self.packings["statistics"].size, np.float32)
        self._pipelines: dict[tuple[bool, int], Pipeline] = {}

    def attach(self, state: TrainState) -> None:
        self._state, packing = state, self.packings["parameters"]
        overlaps = state.strategy.overlaps and self._settings.accumulate == 1 and not self.synchronised
        groups: dict[int, list[str]] = {}
        for name, where in packing.slices.items():
            groups.setdefault(where.start // math.ceil(packing.size / _OVERLAPPED_STAGES) * overlaps, []).append(name)
        self._groups = list(groups.values())[::-1]
        self.ready_from = [packing.slices[group[0]].start for group in self._groups]
        """After each stage of an overlapped step, where the finished part of the gradient begins."""

    def values(self, arrays: Mapping[str, Array]) -> dict[str, Tensor]:
        """What a pipeline is fed with."""
        resident = self._state.resident
        return {**arrays, _PARAMETERS: self._state.strategy.parameters if resident is None else resident.tensors[0]}

    def get(self, size: int, *, training: bool) -> Pipeline:
        if (training, size) not in self._pipelines:
            self._pipelines[training, size] = self._training(size) if training else self._inference(size)
        return self._pipelines[training, size]

    def _forward(self, size: int) -> TrainingGraph:
        trainable = self._task.trainable
        with tracing.span("build the forward graph"):
            g = self._task.sized(size, (*trainable.parameters, *trainable.statistics))
            g.output(LOSS, self._task.objective.loss(g))
            apply_masks(g, self._task.masks)
            return rewrite_for_training(
                g.finish(),
                trainable.parameters,
                tuned=self._settings.tuning and self._device == CPU,
                uses_batch_statistics=lambda node: node.outputs[0].name in trainable.batch_norms,
                synchronised=self.synchronised,
                threads=self._threads or providers.default_threads() or os.cpu_count() or 1,
            )

    def _training(self, size: int) -> Pipeline:
        forward, packing = self._graphs.pop(size, None) or self._forward(size), self.packings["parameters"]
        gradients = {name: f"training/gradient of {name}" for name in packing.slices}
        with tracing.span("differentiate"):
            model = differentiate(update_statistics(forward.model, forward.statistics), LOSS, gradients, seed=SEED)
        memory = {gradients[name]: view for name, view in packing.views(self._state.strategy.gradient).items()}
        memory |= {updated(name): v for name, v in self.packings["statistics"].views(self.next_statistics).items()}
        model = self._on_state(model, packing)
        groups = [[gradients[name] for name in group] for group in self._groups]
        stages = cut_at_sums(model) if self.synchronised else cut_after(model, groups)
        return self._load(stages, {**memory, LOSS: self.loss, SEED: self.seed})

    def _inference(self, size: int) -> Pipeline:
        g = self._task.sized(size, (*self._task.trainable.parameters, *self._task.trainable.statistics))
        accuracy = self._task.objective.accuracy(g)
        g.output(LOSS, self._task.objective.loss(g))
        if accuracy is not None:
            g.output(ACCURACY, accuracy)
        return self._load([Stage(self._on_state(g.finish(), Packing(self.packings["parameters"].shapes)))], {})

    def _on_state(self, model: ir.Model, wanted: Packing) -> ir.Model:
        """Make a model that takes its parameters as `wanted` take them as the state has them."""
        packing = self.packings["parameters"]
        if self._device == CPU and wanted.layouts == packing.layouts:
            return model
        g = Builder.from_model(model)
        # A device's memory cannot be sliced from outside, so the graph takes one tensor and slices it.
        flat = None if self._device == CPU else g.input(_PARAMETERS, np.float32, [packing.size])
        for name, view in packing.views(self._state.strategy.parameters).items():
            old, where = g[name].ir, packing.slices[name]
            model.graph.inputs.remove(old)
            new = g.input(name, np.float32, view.shape) if flat is None else flat.slice(0, where.start, where.stop)
            order = [packing.axes(name).index(axis) for axis in wanted.axes(name)]
            old.replace_all_uses_with(new.reshape(view.shape).transpose(*order).ir)
        model.graph.sort()
        return g.finish()

    def _load(self, stages: Sequence[Stage], memory: Mapping[str, Array]) -> Pipeline:
        flat = {"parameters": self._state.strategy.parameters, "statistics": self._state.statistics}
        weights = {name: view for kind in flat for name, view in self.packings[kind].views(flat[kind]).items()}
        # The idle threads of one stage would take the cores from the next.
        load = partial(Program.of, threads=self._threads, fallback=self._settings.fallback, spin=len(stages) == 1)
        programs = [load(stage.model, self._device, pooled=True) for stage in stages]
        return Pipeline(stages, programs, {**weights, **memory}, self._device)
