"""The walk that rewrites a forward graph."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from devplace.tensors import Array


@dataclass(frozen=True)
class Layout:
    """The order in which the tuned graph wants a parameter's axes. Its gradient comes in the same order."""

    axes: tuple[int, ...]

    def to_tuned(self, stored: Array) -> Array:
        return np.ascontiguousarray(stored.transpose(self.axes))

    def to_stored(self, tuned: Array) -> Array:
        return np.ascontiguousarray(tuned.transpose(np.argsort(self.axes)))


@dataclass(frozen=True)
class BatchStatistics:
    """Where one batch norm's statistics come out, and what they update. The graph no longer reads the running ones."""

    running_mean: str
    running_variance: str
    """The node's fourth and fifth inputs."""
    mean: str
    variance: str
    """New graph outputs, shaped [channels]. The variance is the unbiased one, which Caffe2 and PyTorch keep."""
    momentum: float
    """`running = momentum * running + (1 - momentum) * batch`."""


@dataclass(frozen=True)
class TrainingGraph:
    model: ir.Model
    layouts: Mapping[str, Layout]
    """Only the parameters whose layout changed. Their inputs keep their names."""
    statistics: Sequence[BatchStatistics]


def rewrite_for_training(
    model: ir.Model,
    parameters: Collection[str],
    *,
    tuned: bool = True,
    uses_batch_statistics: Callable[[ir.Node], bool] = lambda node: True,
    synchronised: bool = False,
) -> TrainingGraph:
    """A forward graph of opset 21, ready to differentiate. `model` is left as it is, and `parameters` are inputs of it.

    Each BatchNormalization node that `uses_batch_statistics` accepts normalises by the batch, whatever its mode;
    the others use their running statistics. All graph inputs and outputs stay, in their order.

    `tuned` turns on the rewrites for the CPU. They depend on no batch size, which may be free or fixed, so the layouts
    are the same for every batch size. A fixed one gives a graph with less shape arithmetic.

    With `synchronised`, each sum over the batch passes through an Identity that carries the metadata key
    `devplace.graph.metadata.GLOBAL_SUM`, and so does its gradient. The caller cuts the graph at these, and feeds each
    output with the sum of its input over all ranks: a vector of fixed size and of the activations' type.
    The backward sums mix the ranks' gradients, so each rank's share of the batch must be in the seed of
    `differentiate` (or in the loss), and not be applied to the finished gradients.
    """
    raise NotImplementedError
