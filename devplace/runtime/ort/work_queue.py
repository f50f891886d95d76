"""A device's work in order: runs, and copies between tensors that stay there."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from devplace.devices import Device
from devplace.runtime.ort import providers
from devplace.runtime.ort.binding import Binding
from devplace.runtime.ort.program import Program
from devplace.runtime.ort.tensors import DeviceTensor, Tensor, memory_of
from devplace.tensors import Array

if TYPE_CHECKING:
    import onnx_ir as ir


class WorkQueue:
    """This one does each thing at once, and suits any device. CUDA's returns before the work is done.

    Whoever queues work holds `lock`. `DeviceTensor.numpy` and `copy_from` are not queued, so `wait` before them.
    """

    can_capture = False

    def __init__(self, device: Device) -> None:
        self.device, self.lock = device, threading.RLock()
        self.has_views = memory_of(device)[0] in ("cpu", "cuda")
        self.era = 0
        """Counts the times that a session may have taken working memory to keep. A capture lasts for one era."""

    def load(self, model: "ir.Model", **settings: Any) -> Program:
        """A program for this queue, which shares its working memory with the others. See `Program.of`."""
        return Program.of(model, self.device, pooled=True, **settings)

    def zeros(self, shape: Sequence[int], dtype: DTypeLike = np.float32) -> DeviceTensor:
        return DeviceTensor.zeros(shape, dtype, self.device)

    def upload(self, array: Array) -> DeviceTensor:
        """A copy for one use, which is made beside the work that was queued before."""
        return DeviceTensor.from_array(array, self.device)

    def copy(self, target: DeviceTensor, source: Tensor) -> None:
        """Both have one type and size. An array may be changed as soon as this returns."""
        if target.nbytes:
            with providers.guard(self.device):
                target.ort_value.update_inplace(source.ort_value if isinstance(source, DeviceTensor) else source)

    def clear(self, target: DeviceTensor) -> None:
        self.copy(target, np.zeros(target.shape, target.dtype))

    def read(self, source: DeviceTensor) -> Array:
        """Wait for all the work, and give a small tensor."""
        return source.numpy()

    def wait(self) -> None:
        """Wait for all the work."""

    def run(self, binding: Binding, inputs: Mapping[str, Tensor], *, needs_host: bool) -> dict[str, Any]:
        """As `Binding.run`. Unless the host takes part, it need not have ended."""
        return binding.run(inputs)

    def capture(self, work: Callable[[], object]) -> Callable[[], None] | str:
        """What does the device's part of `work` at each call, though not now; or why that would not be the same."""
        return f"{self.device} cannot replay"

    def trim(self) -> None:
        """Give back the memory that nothing uses."""
