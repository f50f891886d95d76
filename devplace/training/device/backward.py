"""The passes over a batch on an accelerator."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

import numpy as np

from devplace import tracing
from devplace.data.loader import Arrays, Batch
from devplace.distributed import Outcome
from devplace.errors import DevplaceWarning
from devplace.graph import Builder
from devplace.runtime.ort import Tensor
from devplace.training.backward import Passes
from devplace.training.device.allreduce import DeviceAllreduce
from devplace.training.device.memory import GRADIENT, PARAMETERS, STATISTICS, next_of
from devplace.training.device.pipeline import DevicePipeline
from devplace.training.device.programs import DevicePrograms
from devplace.training.model.weights import listed
from devplace.training.programs import Programs
from devplace.training.reports import Evaluation, Metric
from devplace.training.state import TrainState
from devplace.training.task import Task

_EARLIER = "training/earlier gradient"


class DevicePasses(Passes):
    """The host queues a pass, uploads the next batch beside it, and only then waits for the loss.

    Where the host makes the update, the parameters go up before each step and the gradient comes down after it.
    """

    programs: DevicePrograms

    def __init__(self, task: Task, programs: Programs, state: TrainState) -> None:
        assert isinstance(programs, DevicePrograms)
        self._memory, self._queue = programs.memory, programs.memory.queue
        self._resident = state.strategy if isinstance(state.strategy, DeviceAllreduce) else None
        with self._queue.lock:
            super().__init__(task, programs, state)
        if self._resident is not None:
            self._resident.bucket_starts = programs.ready_from or (0,)
        self.usual = cast(DevicePipeline, programs.get(programs.usual, is_training=True))
        self._coming: list[Arrays | None] = []
        self._ahead: tuple[Arrays | None, dict[str, Tensor]] = (None, {})
        self._add: DevicePipeline | None = None

    def placement(self, hosts: Sequence[int]) -> dict[str, Any]:
        """Also warns of what a GPU leaves to the CPU unasked, which can cost more than all the rest."""
        facts = self.programs.placement(self.usual, hosts)
        unasked = [each for each in facts["on_cpu"] if each["reason"].startswith(("no kernel", "ONNX Runtime"))]
        if unasked and self._memory.device.kind == "cuda":
            names = listed([f"{each['type']} {each['output']}" for each in unasked])
            message = f"CUDA cannot run all of {names}, so the CPU takes part in each step. The plan has the details."
            warnings.warn(message, DevplaceWarning, stacklevel=2)
        return facts

    def step(self, batches: Sequence[Batch], stop: bool, upcoming: Arrays | None) -> Outcome:
        self._coming = [*(batch.arrays for batch in batches[1:]), upcoming]
        with self._queue.lock:
            return super().step(batches, stop, upcoming)

    def gradient(self, batches: Sequence[Batch], total: int) -> float:
        self._upload_parameters()
        loss = super().gradient(batches, total)
        if self._resident is None:
            self._memory.download(GRADIENT, self._strategy.gradient)
        return loss

    def evaluate(self, batches: Iterable[Batch], metrics: Mapping[str, Metric]) -> Evaluation:
        with self._queue.lock:
            self._upload_parameters()
            return super().evaluate(batches, metrics)

    def _upload_parameters(self) -> None:
        if self._resident is None:
            self._memory.upload(PARAMETERS, self._strategy.parameters)

    def _accumulated(self, batch: Batch, share: Any, before: int) -> float:
        memory, size = self._memory, self._strategy.optimizer.size
        if self._add is None:
            g, names = Builder("accumulate"), (GRADIENT, _EARLIER)
            g.output(next_of(PARAMETERS), g.op("Add", *(g.input(name, np.float32, [size]) for name in names)))
            self._add = memory.load(g.finish(), dict.fromkeys((*names, next_of(PARAMETERS)), size))
        self._queue.copy(memory[_EARLIER], memory[GRADIENT])
        loss = self._backward(batch, share, before)
        self._add.run({})
        self._queue.copy(memory[GRADIENT], memory[next_of(PARAMETERS)])
        return loss

    def _backward(self, batch: Batch, share: Any, before: int) -> float:
        programs, memory, queue = self.programs, self._memory, self._queue
        programs.seed[...] = share * self.loss_scale
        with tracing.span("forward and backward", samples=batch.size):
            values = self._run(batch, before, is_training=True)
            if values is None:
                queue.clear(memory[GRADIENT])
            else:
                queue.copy(memory[STATISTICS], memory[next_of(STATISTICS)])
            self._work_ahead()
            assert programs.means_on_device is not None
            means = queue.read(programs.means_on_device)
        if programs.tables is not None:
            programs.tables.collect(values or {})
        self._state.note_statistics(batch.size, synchronised=programs.synchronised)
        return 0.0 if values is None else float(np.sum(means * np.float64(share)))

    def _work_ahead(self) -> None:
        """What the host can do while the device is busy."""
        if coming := self._coming.pop(0):
            fed = self._task.fed(coming)
            self._ahead = (
                coming,
                {name: self._queue.upload(x) if name in self.usual.uploaded else x for name, x in fed.items()},
            )
        if not self._coming and self._resident is not None:
            self._resident.update.record(self._strategy.steps, self._strategy.updates)

    def _fed(self, batch: Batch, *, is_training: bool) -> dict[str, Any]:
        if not is_training:
            return super()._fed(batch, is_training=is_training)
        (arrays, uploaded), self._ahead = self._ahead, (None, {})
        return uploaded if arrays is batch.arrays else super()._fed(batch, is_training=is_training)
