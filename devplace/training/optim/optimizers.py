"""Optimizers: in-place updates of a block of parameters, over explicit state."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from devplace.registry import Registry
from devplace.tensors import Array

if TYPE_CHECKING:
    from devplace.training.settings import Settings


class Optimizer(ABC):
    """An element-wise update rule. It sees the parameters a block at a time, in any order and on any rank.

    Args:
        settings: The run's, with the `weight_decay` of the parameter group that it serves.
    """

    state_names: tuple[str, ...] = ()
    """The arrays of state that each parameter has. They start at zero, and checkpoints hold them by these names."""
    default_lr = 0.01

    def __init__(self, settings: "Settings") -> None:
        self.settings = settings

    @abstractmethod
    def update(
        self, weights: Array, gradient: Array, state: Sequence[Array], scratch: Array, lr: float, count: int
    ) -> None:
        """Change `weights` and `state` in place.

        Args:
            weights: A block of the parameters, as a float32 vector. All the arrays have its size.
            gradient: Their mean gradient, already clipped. It may be overwritten.
            state: One array for each of `state_names`.
            scratch: Memory for intermediate results.
            lr: This step's learning rate.
            count: The number of this update, from 1.
        """

    def _add_weight_decay(self, weights: Array, gradient: Array, scratch: Array) -> None:
        if self.settings.weight_decay:
            gradient += np.multiply(weights, self.settings.weight_decay, out=scratch)


OPTIMIZERS: Registry[type[Optimizer]] = Registry("optimizer", "devplace.optimizers")


@OPTIMIZERS.register("sgd")
class SGD(Optimizer):
    """`v = momentum * v + (g + weight_decay * w); w -= lr * v`, or Nesterov's `w -= lr * (g + momentum * v)`."""

    def __init__(self, settings: "Settings") -> None:
        super().__init__(settings)
        self.state_names = ("velocity",) if settings.momentum else ()

    def update(
        self, weights: Array, gradient: Array, state: Sequence[Array], scratch: Array, lr: float, count: int
    ) -> None:
        self._add_weight_decay(weights, gradient, scratch)
        direction = gradient
        if state:
            direction = state[0]
            direction *= self.settings.momentum
            direction += gradient
            if self.settings.nesterov:
                direction = np.multiply(direction, self.settings.momentum, out=scratch)
                direction += gradient
        weights -= np.multiply(direction, lr, out=scratch)


def bias_corrected(settings: "Settings", lr: float, count: int) -> tuple[float, float]:
    """Adam's rate and epsilon with both bias corrections folded in, which saves a pass."""
    beta1, beta2 = settings.betas
    correction = math.sqrt(1 - beta2**count)
    return lr * correction / (1 - beta1**count), settings.epsilon * correction


@OPTIMIZERS.register("adam")
class Adam(Optimizer):
    """Kingma and Ba's rule, with weight decay added to the gradient."""

    state_names = ("mean", "mean_square")
    default_lr = 0.001

    def update(
        self, weights: Array, gradient: Array, state: Sequence[Array], scratch: Array, lr: float, count: int
    ) -> None:
        self._decay(weights, gradient, scratch, lr)
        mean, mean_square = state
        beta1, beta2 = self.settings.betas
        mean *= beta1
        mean += np.multiply(gradient, 1 - beta1, out=scratch)
        np.square(gradient, out=scratch)
        scratch *= 1 - beta2
        mean_square *= beta2
        mean_square += scratch
        rate, epsilon = bias_corrected(self.settings, lr, count)
        np.sqrt(mean_square, out=scratch)
        scratch += epsilon
        np.divide(mean, scratch, out=scratch)
        scratch *= rate
        weights -= scratch

    def _decay(self, weights: Array, gradient: Array, scratch: Array, lr: float) -> None:
        self._add_weight_decay(weights, gradient, scratch)


@OPTIMIZERS.register("adamw")
class AdamW(Adam):
    """Adam, with weight decay applied to the weights themselves."""

    def _decay(self, weights: Array, gradient: Array, scratch: Array, lr: float) -> None:
        if self.settings.weight_decay:
            weights *= 1 - lr * self.settings.weight_decay


@OPTIMIZERS.register("adagrad")
class AdaGrad(Optimizer):
    """Each weight's step is divided by the root of the sum of its squared gradients."""

    state_names = ("sum_of_squares",)

    def update(
        self, weights: Array, gradient: Array, state: Sequence[Array], scratch: Array, lr: float, count: int
    ) -> None:
        self._add_weight_decay(weights, gradient, scratch)
        (sum_of_squares,) = state
        sum_of_squares += np.square(gradient, out=scratch)
        np.sqrt(sum_of_squares, out=scratch)
        scratch += self.settings.epsilon
        np.divide(gradient, scratch, out=scratch)
        scratch *= lr
        weights -= scratch
