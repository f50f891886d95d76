"""The usual optimizers' updates in one pass over memory, where the CPU kernels are built."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from devplace import kernels
from devplace.kernels.updates import as_vectors, function
from devplace.tensors import Array
from devplace.training.optim.optimizers import SGD, Adam, AdamW, Optimizer, bias_corrected

if TYPE_CHECKING:
    from devplace.training.settings import Settings

_FEWEST_VALUES = 1 << 14  # With fewer, the call takes longer than it saves.

Update = Callable[[Array, Array, Sequence[Array], Array, float, int], None]


def fastest_update(optimizer: Optimizer) -> Update:
    """What does the work of `optimizer.update` on the host. A subclass keeps its own code."""
    kind, settings = type(optimizer), optimizer.settings
    if kernels.library() is None or kind not in (SGD, Adam, AdamW):
        return optimizer.update
    kernel = partial(_sgd, settings) if kind is SGD else partial(_adam, settings, kind is AdamW)

    def update(weights: Array, gradient: Array, state: Sequence[Array], scratch: Array, lr: float, count: int) -> None:
        if weights.size >= _FEWEST_VALUES and (vectors := as_vectors(weights, gradient, *state)):
            kernel(weights.size, vectors, lr, count)
        else:  # A plugin's strategy may give a gradient of any type and layout.
            optimizer.update(weights, gradient, state, scratch, lr, count)

    return update


def _sgd(settings: "Settings", size: int, vectors: list[Any], lr: float, count: int) -> None:
    weights, gradient, velocity, *_ = *vectors, None
    function("sgd")(size, weights, gradient, velocity, lr, settings.weight_decay, settings.momentum, settings.nesterov)


def _adam(settings: "Settings", shrinks: bool, size: int, vectors: list[Any], lr: float, count: int) -> None:
    decays = (0, 1 - lr * settings.weight_decay) if shrinks else (settings.weight_decay, 1)
    function("adam")(size, *vectors, *bias_corrected(settings, lr, count), *decays, *settings.betas)
