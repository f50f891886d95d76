"""Operators that have no gradient."""

from typing import Any

from devplace.autodiff.rules.common import rule
from devplace.graph import Value
from devplace.graph.derivatives import Gradients, Step


@rule("Ceil", "Floor", "Hardmax", "Round", "Sign")  # Flat almost everywhere.
@rule("Constant", "ConstantOfShape", "EyeLike", "Shape", "Size")  # Blind to their inputs' values.
@rule("Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
@rule("ArgMax", "ArgMin", "NonMaxSuppression", "NonZero")  # These and the rest give integers or booleans.
@rule("Equal", "Greater", "GreaterOrEqual", "IsInf", "IsNaN", "Less", "LessOrEqual", "And", "Not", "Or", "Xor")
@rule("BitShift", "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor")
@rule("MelWeightMatrix", "OptionalHasElement", "SequenceEmpty", "SequenceLength")
def no_gradient(step: Step, *inputs: Value | None, **attributes: Any) -> Gradients:
    """Register this as an operator's rule to declare that its outputs count as constants.

    Args:
        step: The node on the way back.
        *inputs: Its inputs.
        **attributes: Its attributes.

    Returns:
        No gradients.
    """
    return []
