"""A task's graphs for training and for evaluation, loaded into ONNX Runtime and bound to the state's memory.

The usual shape gets a graph with every size fixed, which is the fastest. One graph with a dynamic batch serves its
other batch sizes, and one with all sizes dynamic serves the rest. So which graph a batch gets does not depend on the
batches before it, and a resumed run repeats an unbroken one bit for bit.
"""

import math
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, cast

import numpy as np
import onnx_ir as ir

from devplace import tracing
from devplace.autodiff import differentiate
from devplace.devices import CPU, Device, Generator
from devplace.errors import DevplaceWarning, GraphError
from devplace.graph import Builder
from devplace.runtime.ort import Program, Tensor, providers
from devplace.tensors import Dim
from devplace.training.objective.building import ACCURACY, COUNTS, MEANS
from devplace.training.packing import Packing, gradient_of
from devplace.training.passes.dropout import apply_dropouts
from devplace.training.passes.shapes import large_weights, with_shapes
from devplace.training.passes.stages import Stage, cut_after, cut_at_sums
from devplace.training.passes.statistics import train_nested_norms, update_statistics, updated
from devplace.training.settings import Settings
from devplace.training.task import Task
from devplace.tuning import BatchStatistics, TrainingGraph, rewrite_for_training, spare_memory

if TYPE_CHECKING:
    from devplace.training.device.mirror import Mirror
    from devplace.training.state import TrainState
    from devplace.training.tables import Tables

SEED = "training/shares"
_OVERLAPPED_STAGES, _MOST_PIPELINES = 4, 8
_COPIED_UP_TO_BYTES = 64 << 10  # Copying so little is quicker than binding it anew.

Shapes = tuple[tuple[Dim, ...], ...]
"""Of the graph's inputs, in the order of `Task.feeds`."""


class Form(NamedTuple):
    shapes: Shapes
    is_training: bool
    is_lone: bool = False
    """For a single sample, from which some batch norms can take no statistics."""
    session: int = 0
    """Tells apart sessions of one graph."""


class Pipeline(Protocol):
    stages: Sequence[Stage]
    programs: Sequence[Program]

    def run(self, values: dict[str, Tensor], after: Callable[[Any, int, dict[str, Tensor]], None]) -> None:
        """Adds each stage's outputs to `values`. Where there are several, it calls `after` with each one's number."""


class HostPipeline:
    """One program for each stage. What is not in `memory` is fed to `run`, or handed from stage to stage."""

    def __init__(self, stages: Sequence[Stage], programs: Sequence[Program], memory: Mapping[str, Tensor]) -> None:
        self.stages, self.programs = stages, programs
        fed = {name: spec for name, spec in programs[0].inputs.items() if name not in memory}
        self._buffers = {
            name: np.zeros(cast(tuple[int, ...], spec.shape), spec.dtype)
            for name, spec in fed.items()
            if spec.nbytes is not None and spec.nbytes <= _COPIED_UP_TO_BYTES
        }
        memory = {**memory, **self._buffers}
        self._bindings = [
            program.bind(
                {name: memory[name] for name in program.inputs if name in memory},
                {name: memory.get(name, CPU) for name in program.outputs},
            )
            for program in programs
        ]
        self._needed = [[name for name in program.inputs if name not in memory] for program in programs]

    def run(self, values: dict[str, Tensor], after: Callable[[Any, int, dict[str, Tensor]], None]) -> None:
        for name, buffer in self._buffers.items():
            buffer[...] = values[name]
        for index, binding in enumerate(self._bindings):
            needed = self._needed[index]
            values.update(binding.run({name: values[name] for name in needed} if needed else None))
            if len(self._bindings) > 1:
                after(self, index, values)


class Programs:
    """Each is built when it is first needed. The one for the `usual` shapes decides the layouts of the parameters."""

    alignment, is_on_device = 1, False
    mirror: "Mirror | None" = None

    def __init__(
        self,
        task: Task,
        settings: Settings,
        device: Device,
        generator: Generator,
        threads: int | None,
        ranks: int,
        tables: "Tables | None" = None,
    ) -> None:
        self._task, self._settings, self._device, self._generator = task, settings, device, generator
        self._threads, self._has_sums = threads, ranks > 1 and task.objective.gathers
        self.synchronised = settings.sync_batch_norm and ranks > 1 and bool(task.trainable.batch_norms)
        self._is_tuned = is_tuned(settings, device)
        self.usual: Shapes = ()
        # Lengths that vary seldom repeat, but fixed sizes make the gradient of a Conv fastest, and let a GPU replay.
        has_lengths = any(
            None in (task.columns[column].shape or ()) for name, column in task.feeds.items() if name == column
        )
        self._has_images = any(node.op_type == "Conv" for node in task.model.graph)
        is_ragged = bool(task.layouts.ragged(task.feeds.values()))
        is_worth_fixing = self._has_images or not has_lengths or self.is_on_device
        self._fixes_sizes = is_worth_fixing and not (self._has_sums or is_ragged)
        self._needs_fixed_sizes = False
        self._changing = (*task.trainable.parameters, *task.trainable.statistics)
        self._shared = {
            name: np.require(array, requirements=["C", "A"])
            for name, array in large_weights(task.model).items()
            if name not in self._changing
        }
        shape = (task.objective.means,) if task.objective.means > 1 else ()
        self.tables, self._tables = tables, tables.arrays if tables else {}
        self._dense = [name for name in task.trainable.parameters if name not in self._tables]
        self.means, self.seed = np.zeros(shape, np.float32), np.zeros(shape, np.float32)
        self._graphs: dict[Form, TrainingGraph] = {}
        self._pipelines: dict[tuple[Shapes, bool, bool, int], Pipeline] = {}

    def packings(self, usual: Shapes) -> dict[str, Packing]:
        """How the state should lay out its arrays."""
        self.usual, task = usual, self._task
        form = self._form(usual, is_training=True, is_lone=False)
        self._graphs[form] = self._forward(form)
        self.packed = {
            "parameters": Packing(task.shapes(self._dense), self._graphs[form].layouts, self.alignment),
            "statistics": Packing(task.shapes(task.trainable.statistics), None, self.alignment),
        }
        return self.packed

    def attach(self, state: "TrainState", *, overlaps: bool) -> None:
        self._state, self.next_statistics = state, np.zeros_like(state.statistics)
        self.divide(overlaps=overlaps)

    def divide(self, *, overlaps: bool) -> None:
        """Choose the stages. With `overlaps`, the exchange of a gradient begins before all of it is there."""
        packing = self.packed["parameters"]
        self._has_sums |= self.synchronised
        overlaps &= self._settings.accumulate == 1 and not self._has_sums
        groups: dict[int, list[str]] = {}
        for name, where in packing.slices.items():
            groups.setdefault(where.start // math.ceil(packing.size / _OVERLAPPED_STAGES) * overlaps, []).append(name)
        self._groups = list(groups.values())[::-1] or [[]]
        self.ready_from = [packing.slices[group[0]].start for group in self._groups] if len(groups) > 1 else []
        """After each stage of an overlapped step, where the finished part of the gradient begins."""

    def usual_stages(self) -> list[Stage]:
        """What `get` would load for training on the usual shapes."""
        try:
            return self._training(self._form(self.usual, is_training=True, is_lone=False))
        except GraphError:
            return self._training(Form(self.usual, is_training=True))

    def get(self, shapes: Shapes, *, is_training: bool, is_lone: bool = False) -> Pipeline:
        # The usual form is its own key, which spares a small net's step the choice.
        if shapes == self.usual and (pipeline := self._pipelines.get((shapes, is_training, is_lone, 0))):
            return pipeline
        form = self._form(shapes, is_training, is_lone)
        if (pipeline := self._pipelines.get(form)) is not None:
            return pipeline
        try:
            pipeline = self._load((self._training if is_training else self._inference)(form), is_training=is_training)
        except GraphError as error:
            if form.shapes == shapes:
                raise
            self._needs_fixed_sizes = True
            pipeline = self.get(shapes, is_training=is_training, is_lone=is_lone)
            if self._task.sizes_vary:
                message = f"each new shape needs a graph of its own, which is slow, since {error} Pad to a few shapes."
                warnings.warn(message, DevplaceWarning, stacklevel=2)
            return pipeline
        if len(self._pipelines) == _MOST_PIPELINES:
            del self._pipelines[next(iter(self._pipelines))]
        self._pipelines[form] = pipeline
        return pipeline

    def _form(self, shapes: Shapes, is_training: bool, is_lone: bool) -> Form:
        may_fix = self._fixes_sizes and is_training
        if self._needs_fixed_sizes or (may_fix and shapes == self.usual):
            return Form(shapes, is_training, is_lone)
        dynamic = self._task.dynamic
        is_like_usual = may_fix and dynamic(shapes, keeps_sizes=True) == dynamic(self.usual, keeps_sizes=True)
        return Form(dynamic(shapes, keeps_sizes=is_like_usual), is_training, is_lone)

    def _builder(self, form: Form, outputs: Sequence[str]) -> Builder:
        shapes = dict(zip(self._task.feeds, form.shapes, strict=True))
        return with_shapes(self._task.model, shapes, outputs, (*self._changing, *self._shared))

    def _forward(self, form: Form) -> TrainingGraph:
        task = self._task
        norms = task.trainable.batch_norms - (task.lone_value_norms if form.is_lone else frozenset())
        with tracing.span("build the forward graph"):
            g = task.read_bytes(self._builder(form, [MEANS]), self._device)
            apply_dropouts(g, task.dropouts, self._generator)
            train_nested_norms(g, norms)
            return rewrite_for_training(
                g.finish(),
                self._dense,
                tuned=self._is_tuned,
                for_accelerator=self.is_on_device,
                uses_batch_statistics=lambda node: node.outputs[0].name in norms,
                synchronised=self.synchronised,
                threads=self._threads or providers.default_threads() or os.cpu_count() or 1,
            )

    def _training(self, form: Form) -> list[Stage]:
        forward, packing = self._graphs.pop(form, None) or self._forward(form), self.packed["parameters"]
        gradients = {name: gradient_of(name) for name in packing.slices}
        with tracing.span("differentiate"):
            model = self._laid_out(forward.model, Packing(packing.shapes, forward.layouts))
            model = self._with_statistics(model, forward.statistics)
            model, rows = self.tables.expose(model) if self.tables else (model, {})
            model = differentiate(model, MEANS, gradients | rows, seed=SEED, for_accelerator=self.is_on_device)
            if self._is_tuned:
                model = spare_memory(model)
            if self.tables and self._is_tuned:
                from devplace.training.passes.bags import sum_bags_by_rows

                model = sum_bags_by_rows(model)
            model = self._finished(model, is_training=True)
        groups = [[gradients[name] for name in group] for group in self._groups]
        return cut_at_sums(model) if self._has_sums else cut_after(model, groups)

    def _inference(self, form: Form) -> list[Stage]:
        task = self._task
        outputs = [
            MEANS,
            COUNTS,
            *[ACCURACY] * task.objective.has_accuracy,
            *(task.outputs if task.for_metrics else ()),
        ]
        plain = Packing(self.packed["parameters"].shapes)
        model = self._finished(self._laid_out(self._builder(form, outputs).finish(), plain), is_training=False)
        return cut_at_sums(model) if self._has_sums else [Stage(model)]

    def _laid_out(self, model: ir.Model, wanted: Packing) -> ir.Model:
        """Make a model that takes its parameters as `wanted` take them as the state has them."""
        packing = self.packed["parameters"]
        if wanted.layouts == packing.layouts:
            return model
        g = Builder.from_model(model)
        for name, view in packing.views(self._state.strategy.parameters).items():
            if wanted.axes(name) != packing.axes(name):
                model.graph.inputs.remove(old := g[name].ir)
                order = [packing.axes(name).index(axis) for axis in wanted.axes(name)]
                old.replace_all_uses_with(g.input(name, np.float32, view.shape).transpose(*order).ir)
        model.graph.sort()
        return g.finish()

    def _with_statistics(self, model: ir.Model, norms: Sequence[BatchStatistics]) -> ir.Model:
        return update_statistics(model, norms)

    def _finished(self, model: ir.Model, *, is_training: bool) -> ir.Model:
        if self._settings.precision != "float16":
            return model
        from devplace.graph.float16 import with_float16_products

        return with_float16_products(model, (*self._task.trainable.parameters, *self._shared))

    def _load(self, stages: Sequence[Stage], *, is_training: bool) -> Pipeline:
        strategy, (parameters, statistics) = self._state.strategy, self.packed.values()
        memory = self._shared | self._tables | parameters.views(strategy.parameters)
        memory |= statistics.views(self._state.statistics)
        if is_training:
            memory |= {gradient_of(name): view for name, view in parameters.views(strategy.gradient).items()}
            memory |= {updated(name): view for name, view in statistics.views(self.next_statistics).items()}
            memory |= {MEANS: self.means, SEED: self.seed}
        # The idle threads of one stage would take the cores from the next.
        load = partial(Program.of, threads=self._threads, fallback=self._settings.fallback, spin=len(stages) == 1)
        return HostPipeline(stages, [load(stage.model, self._device, pooled=True) for stage in stages], memory)


def is_tuned(settings: Settings, device: Device) -> bool:
    return settings.tuning and not has_own_memory(device) and settings.precision != "float16"


def has_own_memory(device: Device) -> bool:
    return device != CPU
