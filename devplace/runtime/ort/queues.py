"""The one queue of each device. All who train there share it, as they share its working memory."""

import threading

from devplace.devices import Device
from devplace.runtime.ort.cuda_queue import CudaQueue
from devplace.runtime.ort.work_queue import WorkQueue

_queues: dict[Device, WorkQueue] = {}
_opening = threading.Lock()


def queue_of(device: Device) -> WorkQueue:
    with _opening:
        if device not in _queues:
            _queues[device] = (CudaQueue if device.kind == "cuda" else WorkQueue)(device)
        return _queues[device]
