"""Fills that give new weights their first values, for `NetBuilder.weight` and `Editor.add_weight`.

Each returns an operator with no output yet. Its values are drawn when the model's weights are read, from its seed.
"""

from collections.abc import Sequence

from devplace.net import Op

__all__ = ["constant", "gaussian", "msra", "uniform", "xavier"]


def constant(shape: Sequence[int], value: float = 0.0) -> Op:
    """One value everywhere.

    Args:
        shape: The weight's sizes.
        value: That value.

    Returns:
        The fill, which has no output yet.
    """
    return _fill("ConstantFill", shape, value=float(value))


def gaussian(shape: Sequence[int], mean: float = 0.0, std: float = 1.0) -> Op:
    """Values from a normal distribution.

    Args:
        shape: The weight's sizes.
        mean: Its mean.
        std: Its standard deviation.

    Returns:
        The fill, which has no output yet.
    """
    return _fill("GaussianFill", shape, mean=float(mean), std=float(std))


def uniform(shape: Sequence[int], low: float = 0.0, high: float = 1.0) -> Op:
    """Values spread evenly over a range.

    Args:
        shape: The weight's sizes.
        low: Its start.
        high: Its end.

    Returns:
        The fill, which has no output yet.
    """
    return _fill("UniformFill", shape, min=float(low), max=float(high))


def xavier(shape: Sequence[int]) -> Op:
    """Uniform, with variance 1 / fan-in.

    Args:
        shape: The weight's sizes.

    Returns:
        The fill, which has no output yet.
    """
    return _fill("XavierFill", shape)


def msra(shape: Sequence[int]) -> Op:
    """Gaussian, with variance 2 / fan-out.

    Args:
        shape: The weight's sizes.

    Returns:
        The fill, which has no output yet.
    """
    return _fill("MSRAFill", shape)


def _fill(type: str, shape: Sequence[int], **args: object) -> Op:
    return Op.make(type, (), (), shape=tuple(shape), **args)
