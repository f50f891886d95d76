"""The flat tensors of a run on its device."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

import onnx_ir as ir

from devplace.devices import Device
from devplace.runtime.ort import DeviceTensor
from devplace.runtime.ort.queues import queue_of
from devplace.runtime.ort.work_queue import WorkQueue
from devplace.tensors import Array
from devplace.training.device.parts import Parts, with_flat_ends
from devplace.training.device.pipeline import DevicePipeline
from devplace.training.passes.stages import Stage

PARAMETERS, GRADIENT, STATISTICS = "training/parameters", "training/gradient", "training/statistics"


def next_of(name: str) -> str:
    """The spare to which a graph writes what a tensor becomes."""
    return f"training/spare of {name}"


class DeviceMemory:
    """Flat float32 tensors by name, each at one address for the whole run."""

    def __init__(self, device: Device, *, replays: bool) -> None:
        self.device, self._replays = device, replays
        self._tensors: dict[str, DeviceTensor] = {}

    @cached_property
    def queue(self) -> WorkQueue:
        return queue_of(self.device)

    def __getitem__(self, name: str) -> DeviceTensor:
        return self._tensors[name]

    def reserve(self, name: str, size: int) -> dict[str, DeviceTensor]:
        """The tensor by its name. A new one holds zeros."""
        if name not in self._tensors:
            self._tensors[name] = self.queue.zeros([size])
        return {name: self._tensors[name]}

    def tensors(self, everything: Iterable[Parts]) -> dict[str, DeviceTensor]:
        """What to bind: the flat tensors, and views of their parts where the device has views."""
        found: dict[str, DeviceTensor] = {}
        for flat, packing, name_of in everything:
            found |= self.reserve(flat, packing.size)
            for name, where in packing.slices.items() if self.queue.has_views else ():
                found[name_of(name)] = found[flat].view(where.start, packing.shapes[name])
        return found

    def load(
        self, model: ir.Model, whole: Mapping[str, int], inputs: Sequence[Parts] = (), outputs: Sequence[Parts] = ()
    ) -> DevicePipeline:
        """Arithmetic on these tensors. `whole` has the sizes of those that the graph takes or gives as they are."""
        tensors = self.tensors([*inputs, *outputs])
        for name, size in whole.items():
            tensors |= self.reserve(name, size)
        model = model if self.queue.has_views else with_flat_ends(model, inputs, outputs)
        program = self.queue.load(model, threads=1, spin=False)
        return DevicePipeline(self.queue, [Stage(model)], [program], tensors, replays=self._replays).bind(tensors)

    def upload(self, name: str, array: Array) -> None:
        self.reserve(name, array.size)
        if array.size:
            self.queue.wait()
            self._tensors[name].copy_from(array)

    def download(self, name: str, array: Array) -> None:
        if array.size:
            self.queue.wait()
            array[...] = self._tensors[name].numpy()

    def free(self) -> None:
        self._tensors.clear()
        self.queue.trim()
