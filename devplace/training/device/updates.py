"""The optimizer's update, as a graph over the flat tensors on the device."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from devplace.distributed import Strategy
from devplace.errors import TrainingError
from devplace.graph import Builder, Value
from devplace.tensors import Array
from devplace.training.device.memory import GRADIENT, PARAMETERS, DeviceMemory, next_of
from devplace.training.device.parts import ALIGNMENT, Parts
from devplace.training.device.pipeline import DevicePipeline
from devplace.training.device.recording import Recorder, Recording, StandIn
from devplace.training.optim.groups import Updater
from devplace.training.packing import Packing, gradient_of

if TYPE_CHECKING:
    from devplace.training.optim.following import NetUpdater

_NUMBERS, _FACTOR, _SCRATCH, _STATE = (f"training/{name}" for name in ("numbers", "factor", "scratch", "state"))


class DeviceUpdate(ABC):
    """ONNX Runtime does not order the reads and writes of one buffer, so the graph writes to spares.

    With `scales`, the gradient is first multiplied by the factor that `apply` is given.
    """

    _changing: Sequence[str]
    """The flat tensors that it updates."""

    def __init__(self, packing: Packing, *, scales: bool) -> None:
        self._packing, self._scales = packing, scales
        self._pipelines: dict[Hashable, DevicePipeline] = {}

    def record(self, step: int, updates: int) -> None:
        """The host's part, which changes nothing, and so can be done while the device is busy."""
        self._recorded = self._record(step, updates)

    def apply(self, memory: DeviceMemory, factor: float) -> None:
        """Queue the update that was recorded last."""
        record, numbers = self._recorded
        if (pipeline := self._pipelines.get(record)) is None:
            g = Builder("update")
            fed = g.input(_NUMBERS, np.float32, numbers.shape)
            scale = g.input(_FACTOR, np.float32, []) if self._scales else None
            pipeline = self._compile(g, record, [fed.gather(row) for row in range(len(numbers))], scale, memory)
            self._pipelines[record] = pipeline
        pipeline.run({_NUMBERS: numbers, _FACTOR: np.array(factor, np.float32)})
        for name in self._changing:
            memory.queue.copy(memory[name], memory[next_of(name)])

    def close(self) -> None:
        self._pipelines.clear()

    @abstractmethod
    def upload(self, memory: DeviceMemory, strategy: Strategy) -> None:
        """Give the device the optimizer's state as the host has it."""

    @abstractmethod
    def download(self, memory: DeviceMemory, strategy: Strategy) -> None: ...

    @abstractmethod
    def _record(self, step: int, updates: int) -> tuple[Hashable, Array]:
        """The arithmetic, and a row for each of its numbers."""

    @abstractmethod
    def _compile(
        self, g: Builder, record: Any, numbers: Sequence[Value], scale: Value | None, memory: DeviceMemory
    ) -> DevicePipeline: ...


class OptimizerUpdate(DeviceUpdate):
    """A few kernels over all parameters at once, however many groups there are: each block has its group's numbers."""

    def __init__(self, updater: Updater, slots: Sequence[str], packing: Packing, *, scales: bool) -> None:
        super().__init__(packing, scales=scales)
        self._updater, self._changing = updater, [PARAMETERS, *(f"training/slots/{name}" for name in slots)]
        self._groups = list(dict.fromkeys(updater.runs.values()))

    def upload(self, memory: DeviceMemory, strategy: Strategy) -> None:
        for name, array in zip(self._changing[1:], strategy.slots, strict=True):
            memory.upload(name, array)

    def download(self, memory: DeviceMemory, strategy: Strategy) -> None:
        for name, array in zip(self._changing[1:], strategy.slots, strict=True):
            memory.download(name, array)

    def _record(self, step: int, updates: int) -> tuple[tuple[Recording, ...], Array]:
        records, numbers = [], []
        for group in self._groups:
            recorder = Recorder()
            arrays = {
                name: recorder.input(name, [self._packing.size]) for name in (*self._changing, GRADIENT, _SCRATCH)
            }
            weights, *slots, gradient, scratch = arrays.values()
            rate = self._updater.rate(step, group.lr)
            self._updater.optimizer_of(group).update(weights, gradient, slots, scratch, rate, updates + 1)
            records.append(recorder.finish({name: arrays[name] for name in self._changing}))
            numbers.append(recorder.numbers)
        most = max(map(len, numbers))
        return tuple(records), np.array([each + [1] * (most - len(each)) for each in numbers], np.float32).T.copy()

    def _compile(
        self,
        g: Builder,
        record: Sequence[Recording],
        numbers: Sequence[Value],
        scale: Value | None,
        memory: DeviceMemory,
    ) -> DevicePipeline:
        size, runs = self._packing.size, self._updater.runs
        arrays = {name: g.input(name, np.float32, [size]) for name in (*self._changing, GRADIENT)}
        arrays |= {GRADIENT: arrays[GRADIENT] * scale} if scale is not None else {}
        arrays[_SCRATCH] = g.full([size], 0, np.float32)
        blocks = np.diff([*runs, size]) // ALIGNMENT
        group_of_block = np.repeat(np.array(list(map(self._groups.index, runs.values())), np.int32), blocks)[:, None]
        if len(self._groups) > 1:
            arrays = {name: array.reshape([size // ALIGNMENT, ALIGNMENT]) for name, array in arrays.items()}
            numbers = [row.gather(group_of_block) for row in numbers]
        results: dict[str, Value] = {}
        # Groups differ in their arithmetic where only some have weight decay.
        for kind in dict.fromkeys(record):
            applies = np.array([each == kind for each in record])[group_of_block]
            for name, value in kind.build(g, arrays.__getitem__, numbers).items():
                results[name] = g.where(applies, value, results[name]) if name in results else value
        for name, value in results.items():
            g.output(next_of(name), value.ravel())
        return memory.load(g.finish(), dict.fromkeys([*self._changing, GRADIENT, *map(next_of, self._changing)], size))


class RecipeUpdate(DeviceUpdate):
    """A Caffe2 net's own operators. Its counters and rates are computed on the host, and all else on the device."""

    def __init__(self, updater: "NetUpdater", packing: Packing, *, scales: bool) -> None:
        super().__init__(packing, scales=scales)
        self._updater = updater
        self._state = Packing({name: x.shape for name, x in updater.learned_state().items()}, alignment=ALIGNMENT)
        self._flats = {PARAMETERS: packing} | ({_STATE: self._state} if self._state.size else {})
        self._changing = list(self._flats)

    def apply(self, memory: DeviceMemory, factor: float) -> None:
        super().apply(memory, factor)
        self._updater.keep(self._on_host)

    def upload(self, memory: DeviceMemory, strategy: Strategy) -> None:
        memory.upload(_STATE, self._state.pack(self._updater.learned_state()))

    def download(self, memory: DeviceMemory, strategy: Strategy) -> None:
        memory.download(_STATE, flat := np.empty(self._state.size, np.float32))
        self._updater.keep(self._state.views(flat))

    def _record(self, step: int, updates: int) -> tuple[Recording, Array]:
        recorder, weights = Recorder(shares_numbers=True), self._packing.shapes
        arrays = {name: recorder.input(name, shape) for name, shape in (weights | self._state.shapes).items()}
        gradients = {name: recorder.input(gradient_of(name), shape) for name, shape in weights.items()}
        results = self._updater.outcome(arrays, gradients, step)
        self._on_host = {name: value for name, value in results.items() if name not in arrays}
        if any(isinstance(value, StandIn) != (name in arrays) for name, value in results.items()):
            raise TypeError("a result changes sides")
        return recorder.finish({name: results[name] for name in arrays}), np.array(recorder.numbers, np.float32)

    def _compile(
        self, g: Builder, record: Recording, numbers: Sequence[Value], scale: Value | None, memory: DeviceMemory
    ) -> DevicePipeline:
        shapes = self._packing.shapes | self._state.shapes
        arrays = {name: g.input(name, np.float32, shape) for name, shape in shapes.items()}
        for name in self._packing.shapes:
            gradient = g.input(gradient_of(name), np.float32, shapes[name])
            arrays[gradient_of(name)] = gradient if scale is None else gradient * scale
        for name, value in record.build(g, arrays.__getitem__, numbers).items():
            g.output(next_of(name), value)
        inputs = [*(Parts(*each) for each in self._flats.items()), Parts(GRADIENT, self._packing, gradient_of)]
        outputs = [Parts(next_of(flat), packing, next_of) for flat, packing in self._flats.items()]
        return memory.load(g.finish(), {}, inputs, outputs)


def device_update(
    updater: "Updater | NetUpdater", slots: Sequence[str], packing: Packing, *, scales: bool
) -> DeviceUpdate | str:
    """The update on a device, or why it needs the host."""
    if updater.tables is not None:
        return "some are tables, of which a step updates only the rows that it reads"
    if isinstance(updater, Updater):
        update: DeviceUpdate = OptimizerUpdate(updater, slots, packing, scales=scales)
    else:
        update = RecipeUpdate(updater, packing, scales=scales)
    try:
        update.record(0, 0)
    except (TypeError, AttributeError, ValueError, TrainingError):
        return "the optimizer does more than element-wise arithmetic"
    return update
