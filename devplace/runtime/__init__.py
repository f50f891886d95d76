"""Running models on ONNX Runtime: the Executor, its caches, and batching."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from devplace.runtime.batching import Batcher, batched
    from devplace.runtime.cache.disk import DiskCache
    from devplace.runtime.cache.memory import SHARED_CACHE, ExecutorCache
    from devplace.runtime.detection.detections import Detections
    from devplace.runtime.detection.detector import Detector
    from devplace.runtime.executor import Executor
    from devplace.runtime.ort import DeviceTensor
    from devplace.runtime.ort.plan import Assignment
    from devplace.runtime.prediction import Prediction, predict

__all__ = [
    "SHARED_CACHE",
    "Assignment",
    "Batcher",
    "Detections",
    "Detector",
    "DeviceTensor",
    "DiskCache",
    "Executor",
    "ExecutorCache",
    "Prediction",
    "batched",
    "predict",
]

# Resolved on first use, because training needs only `ort`.
_MODULES = {
    "SHARED_CACHE": "cache.memory",
    "Assignment": "ort.plan",
    "Batcher": "batching",
    "DeviceTensor": "ort",
    "DiskCache": "cache.disk",
    "Executor": "executor",
    "ExecutorCache": "cache.memory",
    "batched": "batching",
    "Detections": "detection.detections",
    "Detector": "detection.detector",
    "Prediction": "prediction",
    "predict": "prediction",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
