"""Training a Caffe2 net or an ONNX model, in one process or across MPI ranks."""

from importlib import import_module
from typing import TYPE_CHECKING

from devplace.training.model.merging import merge_adapters
from devplace.training.optim.optimizers import OPTIMIZERS, Optimizer
from devplace.training.reports import Evaluation, Interrupted, Metric, Progress, Result
from devplace.training.run import Callback, Run
from devplace.training.settings import Settings
from devplace.training.trainer import Trainer

if TYPE_CHECKING:
    from devplace.training.state import TrainState
    from devplace.training.step import TrainStep

__all__ = [
    "OPTIMIZERS",
    "Callback",
    "Evaluation",
    "Interrupted",
    "Metric",
    "Optimizer",
    "Progress",
    "Result",
    "Run",
    "Settings",
    "TrainState",
    "TrainStep",
    "Trainer",
    "merge_adapters",
]

# These import ONNX, which a process that only starts ranks does not need.
_MODULES = {"TrainState": "state", "TrainStep": "step"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
