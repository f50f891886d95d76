"""Operators that treat every pixel alike, and so stay in the tuned layout once an operand is in it."""

from typing import Any

from devplace.graph import Value
from devplace.graph.derivatives import Gradients, Step
from devplace.tuning.images import Image, Layer

ELEMENTWISE_OPERATORS = """Abs Add Clip Div Elu Erf Exp Gelu HardSigmoid HardSwish Identity LeakyRelu Log Max Min Mish
    Mul Neg PRelu Pow Reciprocal Relu Selu Sigmoid Softplus Softsign Sqrt Sub Sum Tanh""".split()

# Takes the smallest normal float32 above 1.
_STEEPEST_SLOPE = 2.0**127


def elementwise(layer: Layer, *inputs: Value | None, **attributes: Any) -> Image | None:
    whole = (layer.tuned(x) for x in inputs if x is not None and x.known_shape == layer.y.shape)
    if (first := next(filter(None, whole), None)) is None:
        return None
    operands = [None if x is None else _beside(first, layer, x) for x in inputs]
    if any(x is not None and operand is None for x, operand in zip(inputs, operands, strict=True)):
        return None
    g = layer.y.g
    # An Identity's metadata can stop gradients.
    with g.annotated(layer.node.metadata_props if layer.node.op_type == "Identity" else {}):
        return first.with_value(g.op(layer.node.op_type, *operands, **attributes))


def concat(layer: Layer, *parts: Value, axis: int) -> Image | None:
    images = [image for part in parts if (image := layer.tuned(part))]
    if axis % 4 != 1 or len(images) < len(parts):
        return None
    return images[0].with_value(layer.y.g.concat([image.arranged(images[0].rows) for image in images], 2))


def relu_gradient(step: Step, x: Value) -> Gradients:
    """For float32. One vectorised pass makes the mask, where a comparison and a cast take two slow ones."""
    return [step.dy * step.g.op("HardSigmoid", step.y, alpha=_STEEPEST_SLOPE, beta=0.0)]


def _beside(image: Image, layer: Layer, x: Value) -> Value | None:
    """An operand in a form that broadcasts against `image`, if it has one."""
    if x.known_shape is None:
        return None
    batch, channels, *size = (1,) * (4 - x.rank) + x.shape
    if x.rank == 0:
        return x
    if (batch, channels, *size) == layer.y.shape and x.rank == 4 and x.dtype == image.value.dtype:
        return layer.image(x).arranged(image.rows)
    if size != [1, 1]:
        return None
    pixel = layer.tuned(x)
    matrix = pixel.value.squeeze(0) if pixel else x.unsqueeze(*range(4 - x.rank)).squeeze(2, 3)
    return image.spread(matrix)
