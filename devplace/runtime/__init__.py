"""Running models on ONNX Runtime: the Executor, its caches, and batching."""

from devplace.runtime.batching import Batcher, batched
from devplace.runtime.device_tensors import DeviceTensor
from devplace.runtime.disk_cache import DiskCache
from devplace.runtime.executor import Executor
from devplace.runtime.memory_cache import SHARED_CACHE, ExecutorCache
from devplace.runtime.plan import Assignment

__all__ = ["SHARED_CACHE", "Assignment", "Batcher", "DeviceTensor", "DiskCache", "Executor", "ExecutorCache", "batched"]
