"""Activation functions and dropout."""

import math

import onnx_ir as ir

from devplace.autodiff.rules.common import gated, masked, rule, sum_to_shape
from devplace.graph import Value
from devplace.graph.derivatives import Gradients, Step, without_empty_rows

_SELU_ALPHA = 1.67326319217681884765625
_SELU_GAMMA = 1.05070102214813232421875
_GELU_CUBIC = 0.044715


@rule("Relu")
def relu(step: Step, x: Value) -> Gradients:
    # Reading the output lets the input's memory go.
    return [gated(step, step.dy, step.y > 0)]


@rule("ThresholdedRelu")
def thresholded_relu(step: Step, x: Value, *, alpha: float = 1.0) -> Gradients:
    return [masked(step.dy, x > alpha)]


@rule("LeakyRelu")
def leaky_relu(step: Step, x: Value, *, alpha: float = 0.01) -> Gradients:
    return [step.dy * _one_or(x >= 0, step.g.constant(alpha, x.dtype))]


@rule("PRelu")
def parametric_relu(step: Step, x: Value, slope: Value) -> Gradients:
    return [step.dy * _one_or(x > 0, slope), sum_to_shape(step.dy * step.g.op("Min", x, 0), slope)]


@rule("Elu")
def elu(step: Step, x: Value, *, alpha: float = 1.0) -> Gradients:
    return [step.dy * _one_or(x >= 0, _exp_of_negative_part(x) * alpha)]


@rule("Celu")
def celu(step: Step, x: Value, *, alpha: float = 1.0) -> Gradients:
    return [step.dy * step.g.op("Exp", step.g.op("Min", x, 0) / alpha)]


@rule("Selu")
def selu(step: Step, x: Value, *, alpha: float = _SELU_ALPHA, gamma: float = _SELU_GAMMA) -> Gradients:
    return [step.dy * _one_or(x > 0, _exp_of_negative_part(x) * alpha) * gamma]


@rule("Sigmoid")
def sigmoid(step: Step, x: Value) -> Gradients:
    return [step.dy * step.y * (1 - step.y)]


@rule("Tanh")
def tanh(step: Step, x: Value) -> Gradients:
    return [step.dy * (1 - step.y * step.y)]


@rule("HardSigmoid")
def hard_sigmoid(step: Step, x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Gradients:
    return [masked(step.dy * alpha, (step.y > 0) & (step.y < 1))]


@rule("HardSwish")
def hard_swish(step: Step, x: Value) -> Gradients:
    return [masked(step.dy, x > -3) * _one_or(x >= 3, x / 3 + 0.5)]


@rule("Softplus")
def softplus(step: Step, x: Value) -> Gradients:
    return [step.dy * step.g.op("Sigmoid", x)]


@rule("Softsign")
def softsign(step: Step, x: Value) -> Gradients:
    divisor = step.g.op("Abs", x) + 1
    return [step.dy / (divisor * divisor)]


@rule("Mish")
def mish(step: Step, x: Value) -> Gradients:
    gate = step.g.op("Tanh", step.g.op("Softplus", x))
    return [step.dy * (gate + x * (1 - gate * gate) * step.g.op("Sigmoid", x))]


@rule("Gelu")
def gelu(step: Step, x: Value, *, approximate: str = "none") -> Gradients:
    g, square = step.g, x * x
    if approximate == "tanh":
        scale = math.sqrt(2 / math.pi)
        gate = g.op("Tanh", x * (square * (scale * _GELU_CUBIC) + scale))
        slope = (1 - gate * gate) * (square * (3 * scale * _GELU_CUBIC) + scale)
    else:
        gate = g.op("Erf", x * math.sqrt(0.5))
        slope = g.op("Exp", square * -0.5) * math.sqrt(2 / math.pi)
    return [step.dy * ((gate + x * slope) * 0.5 + 0.5)]


@rule("Softmax")
def softmax(step: Step, x: Value, *, axis: int = -1) -> Gradients:
    y, dy = without_empty_rows(step)
    return [y * (dy - (dy * y).sum([axis], keepdims=True))]


@rule("LogSoftmax")
def log_softmax(step: Step, x: Value, *, axis: int = -1) -> Gradients:
    return [step.dy - step.g.op("Exp", step.y) * step.dy.sum([axis], keepdims=True)]


@rule("Dropout")
def dropout(
    step: Step, x: Value, ratio: Value | None = None, training: Value | None = None, *, seed: int = 0
) -> Gradients:
    g, node = step.g, step.node
    if training is None or (training.constant is not None and not training.constant):
        return [step.dy]
    node.resize_outputs(2)
    if not node.outputs[1].name:
        node.outputs[1].dtype, node.outputs[1].shape = ir.DataType.BOOL, step.y.ir.shape
        g.label(g.wrap(node.outputs[1]), f"{step.y.ir.name}_mask")
    dropped = training.cast(x.dtype) * (0.5 if ratio is None else ratio.cast(x.dtype))
    return [masked(step.dy, g.wrap(node.outputs[1])) / (1 - dropped)]


def _one_or(condition: Value, otherwise: Value) -> Value:
    mask = condition.cast(otherwise.dtype)
    return mask + (1 - mask) * otherwise


def _exp_of_negative_part(x: Value) -> Value:
    return x.g.op("Exp", x.g.op("Min", x, 0))
