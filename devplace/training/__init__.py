"""Training a Caffe2 net or an ONNX model, in one process or across MPI ranks."""

from devplace.training.optim.optimizers import OPTIMIZERS, Optimizer
from devplace.training.reports import Evaluation, Interrupted, Progress, Result
from devplace.training.settings import Settings
from devplace.training.trainer import Trainer

__all__ = ["OPTIMIZERS", "Evaluation", "Interrupted", "Optimizer", "Progress", "Result", "Settings", "Trainer"]
