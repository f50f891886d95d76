"""Fills that give new weights their first values, for `NetBuilder.weight` and `Editor.add_weight`.

Each returns an operator with no output yet. Its values are drawn when the model's weights are read, from its seed.
"""

from collections.abc import Sequence

from devplace.net import Op

__all__ = ["constant", "gaussian", "msra", "uniform", "xavier"]


def constant(shape: Sequence[int], value: float = 0.0) -> Op:
    return _fill("ConstantFill", shape, value=float(value))


def gaussian(shape: Sequence[int], mean: float = 0.0, std: float = 1.0) -> Op:
    return _fill("GaussianFill", shape, mean=float(mean), std=float(std))


def uniform(shape: Sequence[int], low: float = 0.0, high: float = 1.0) -> Op:
    return _fill("UniformFill", shape, min=float(low), max=float(high))


def xavier(shape: Sequence[int]) -> Op:
    """Uniform, with variance 1 / fan-in."""
    return _fill("XavierFill", shape)


def msra(shape: Sequence[int]) -> Op:
    """Gaussian, with variance 2 / fan-out."""
    return _fill("MSRAFill", shape)


def _fill(type: str, shape: Sequence[int], **args: object) -> Op:
    return Op.make(type, (), (), shape=tuple(shape), **args)
