"""A task's graphs on an accelerator, bound to the flat tensors there."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from devplace.graph import Builder, Value
from devplace.runtime.ort import DeviceTensor, Tensor
from devplace.training.device.memory import GRADIENT, PARAMETERS, STATISTICS, DeviceMemory, next_of
from devplace.training.device.mirror import Mirror
from devplace.training.device.parts import ALIGNMENT, Parts, joined, with_flat_ends
from devplace.training.device.pipeline import DevicePipeline
from devplace.training.device.placement import copied_bytes, nodes_on_cpu
from devplace.training.objective.building import MEANS
from devplace.training.packing import gradient_of
from devplace.training.passes.for_cuda import fold_sizes, narrow_concats, pin_unordered_sums
from devplace.training.passes.stages import Stage
from devplace.training.passes.statistics import updated
from devplace.training.programs import Form, Programs, Shapes
from devplace.tuning import BatchStatistics

# ONNX Runtime keeps cuDNN's plans for so many shapes of a convolution, and then builds each anew in its turn.
_SHAPES_OF_A_SESSION, _MOST_SESSIONS = 8, 5


class DevicePrograms(Programs):
    alignment, is_on_device = ALIGNMENT, True
    mirror: Mirror

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.memory = DeviceMemory(self._device, replays=self._settings.cuda_graphs)
        self.mirror = Mirror(self.memory)
        self._uploaded: dict[str, DeviceTensor] = {}
        self._turns: dict[Shapes, int] = {}
        """The shapes that training on a dynamic graph has met, in their order."""
        self.means_on_device: DeviceTensor | None = None

    def unbound(self, stages: Sequence[Stage], *, is_training: bool) -> DevicePipeline:
        """Loaded, with no memory yet."""
        settings, queue = self._settings, self.memory.queue
        options = {"precision": settings.precision, "deterministic": settings.deterministic, "spin": False}
        # Each session has threads of its own, and synchronised batch norm makes two sessions of each layer.
        threads = 1 if self.synchronised and not settings.fallback else self._threads
        programs = [queue.load(stage.model, threads=threads, fallback=settings.fallback, **options) for stage in stages]
        resident = {name for parts in self._parts(is_training) for name in parts.names}
        resident |= {*self._shared, *self._tables, *[MEANS, next_of(STATISTICS)] * is_training}
        return DevicePipeline(queue, stages, programs, resident, replays=settings.cuda_graphs)

    def placement(self, pipeline: DevicePipeline, hosts: Sequence[int]) -> dict[str, Any]:
        """As plain data, for the pipeline of the usual batch."""
        on_cpu, shape_nodes = nodes_on_cpu(pipeline)
        copied = copied_bytes(pipeline, dict(zip(self._task.feeds, self.usual, strict=True)))
        copied["down"] += self.means.nbytes
        copied = {way: count * self._settings.accumulate for way, count in copied.items()}
        resident = self.mirror.resident
        if resident is None or resident.passes_through_host(hosts):
            copied |= {way: copied[way] + 4 * self.packed["parameters"].size for way in ("up", "down")}
        facts = {"on_cpu": on_cpu, "shape_nodes_on_cpu": shape_nodes, "copied_bytes": copied}
        return self.mirror.describe(hosts) | facts | {"cuda_graph": pipeline.replays}

    def _form(self, shapes: Shapes, is_training: bool, is_lone: bool) -> Form:
        form = super()._form(shapes, is_training, is_lone)
        if not (is_training and self._has_images and self._device.kind == "cuda") or form.shapes == shapes:
            return form
        if len(self._turns) < _SHAPES_OF_A_SESSION * _MOST_SESSIONS:
            self._turns.setdefault(shapes, len(self._turns))
        return form._replace(session=self._turns.get(shapes, 0) // _SHAPES_OF_A_SESSION)

    def _load(self, stages: Sequence[Stage], *, is_training: bool) -> DevicePipeline:
        pipeline, memory = self.unbound(stages, is_training=is_training), self.memory
        tensors: dict[str, Tensor] = {**memory.tensors(self._parts(is_training)), **self._tables, **self._shared}
        for name in self._shared.keys() & {name for program in pipeline.programs for name in program.inputs_on_device}:
            if name not in self._uploaded:
                self._uploaded[name] = memory.queue.zeros(self._shared[name].shape, self._shared[name].dtype)
                memory.queue.wait()
                self._uploaded[name].copy_from(self._shared[name])
            tensors[name] = self._uploaded[name]
        if is_training:
            self.means_on_device = self.means_on_device or memory.queue.zeros(self.means.shape)
            tensors |= {MEANS: self.means_on_device} | memory.reserve(
                next_of(STATISTICS), self.packed["statistics"].size
            )
        return pipeline.bind(tensors)

    def _parts(self, is_training: bool) -> list[Parts]:
        inputs = [Parts(PARAMETERS, self.packed["parameters"]), Parts(STATISTICS, self.packed["statistics"])]
        return inputs + [Parts(GRADIENT, self.packed["parameters"], gradient_of)] * is_training

    def _with_statistics(self, model: ir.Model, norms: Sequence[BatchStatistics]) -> ir.Model:
        """One output has all the running statistics after the batch, from a few kernels."""
        if not (packing := self.packed["statistics"]).size:
            return model
        g, graph = Builder.from_model(model), model.graph
        outputs = {value.name: value for value in graph.outputs}
        # Each has the values that it moves towards, and how far. Norms in branches and loops have moved it already.
        moves = {name: [(updated(name), 1.0)] * (updated(name) in outputs) for name in packing.slices}
        for norm in norms:
            moves[norm.running_mean].append((norm.mean, 1 - norm.momentum))
            moves[norm.running_variance].append((norm.variance, 1 - norm.momentum))
        running = g.input(STATISTICS, np.float32, [packing.size])
        # A layer that is used several times updates its statistics once for each use, in order.
        for turn in range(max(map(len, moves.values()))):
            goals: dict[str, Value] = {}
            rates = np.zeros(packing.size, np.float32)
            for name, (goal, rate) in ((name, each[turn]) for name, each in moves.items() if turn < len(each)):
                goals[name], rates[packing.slices[name]] = g[goal].cast(np.float32), rate
                graph.outputs.remove(outputs[goal])
            running = running + (joined(g, packing, goals) - running) * rates
        g.output(next_of(STATISTICS), running)
        return g.finish()

    def _finished(self, model: ir.Model, *, is_training: bool) -> ir.Model:
        model = super()._finished(model, is_training=is_training)
        if self._device.kind == "cuda":
            fold_sizes(model)
            narrow_concats(model)
            if self._settings.deterministic:
                pin_unordered_sums(model)
        parts = self._parts(is_training)
        return model if self.memory.queue.has_views else with_flat_ends(model, parts[:2], parts[2:])
