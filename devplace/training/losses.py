"""The built-in losses, and other pieces for a loss function of your own. They take and give `Traced` arrays."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from devplace.arguments import require
from devplace.errors import UsageError
from devplace.graph import Value, metadata
from devplace.graph.guards import checked_indices
from devplace.tensors import Array
from devplace.training.objective.means import ratio
from devplace.training.objective.numpy_functions import as_value
from devplace.training.objective.traced import Tape, TargetCheck, Traced

__all__ = [
    "Traced",
    "all_gather",
    "binary_cross_entropy",
    "cross_entropy",
    "l1",
    "log_softmax",
    "mse",
    "normalize",
    "sigmoid",
    "softmax",
    "stop_gradient",
]

AROUND = "training/samples around"
"""The input that tells how many of the batch's samples the ranks before and after this one have."""

_IN_ORDER = ("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
_WHOLE = (*_IN_ORDER, "Transpose", "Expand")
_SHIFTED = (*_WHOLE, "Slice", "Pad")  # As a language model's labels are.
_ROW_SUM_TOLERANCE = 0.02  # Probabilities are often stored with few digits.


def cross_entropy(
    logits: Traced,
    target: Traced | ArrayLike,
    *,
    axis: int | None = None,
    class_weights: Traced | ArrayLike | None = None,
    ignore_label: int | None = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> Traced:
    """The cross-entropy of one class among several, as PyTorch defines it.

    Args:
        logits: Scores before a softmax. Log-probabilities give the same result.
        target: Class numbers, shaped like `logits` without `axis`; or floats that are probabilities, shaped like it.
        axis: The axis of the classes. It may be left out for a matrix.
        class_weights: One weight for each class.
        ignore_label: A class number that counts neither in the loss nor in the accuracy.
        label_smoothing: The part of each target that is spread evenly over all classes.
        reduction: `"mean"` over the labels that count, on all ranks; `"sum"`; or `"none"`.

    Returns:
        One number, or with `"none"` one for each label.

    Raises:
        UsageError: The axis is needed, or the class weights do not fit.
    """
    tape = _tape_of(logits)
    g, scores, wanted = tape.g, logits.value, _value(tape, target)
    if axis is None and scores.rank != 2:
        raise UsageError(f"the logits are {scores.spec}, so cross_entropy needs the axis of the classes. Give axis.")
    axis = scores.axis(1 if axis is None else axis)
    weights = None if class_weights is None else _class_weights(_value(tape, class_weights), scores.shape[axis])
    rows = _rows(scores, axis)
    log_probabilities = g.op("LogSoftmax", rows, axis=-1)
    if wanted.dtype.kind == "f":
        if wanted.rank == scores.rank - 1 and 1 not in scores.shape:
            raise UsageError("floats are taken for probabilities, and these lack the classes' axis. Use .astype(int).")
        _expect_probabilities(tape, wanted, scores, axis)
        shares = _rows(_shaped(wanted, scores), axis)
        if label_smoothing:
            shares = shares * (1 - label_smoothing) + label_smoothing / g.scalar(rows.dim(1), np.float32)
        # A class that is ruled out has the logit -inf, and adds nothing.
        terms = g.where(shares > 0, log_probabilities, 0) * (shares if weights is None else shares * weights)
        each = -terms.sum([1])
        count = g.op("Size", wanted).cast(np.float32) / g.scalar(rows.dim(1), np.float32)
    else:
        labels, counted = expect_labels(tape, wanted, scores, axis, ignore_label)
        shares = counted.cast(np.float32) if weights is None else counted.cast(np.float32) * weights.gather(labels)
        places = _shaped(labels.reshape_like(wanted), scores, axis).reshape([-1, 1])
        picked = g.op("GatherElements", log_probabilities, places, axis=1)
        each = g.where(counted, picked.ravel(), 0) * -shares
        if label_smoothing:
            evenly = (log_probabilities if weights is None else log_probabilities * weights).reduce("Mean", [1])
            each = each * (1 - label_smoothing) - g.where(counted, evenly, 0) * label_smoothing
        count = shares.sum()
        if weights is None and _input_behind(wanted, _IN_ORDER):
            tape.label_counts.append(count)
    if reduction == "none":
        each = each.reshape([size for at, size in enumerate(scores.dims) if at != axis])
    return _reduced(tape, each, count, reduction)


def binary_cross_entropy(
    logits: Traced, target: Traced | ArrayLike, *, pos_weight: Traced | ArrayLike | None = None, reduction: str = "mean"
) -> Traced:
    """The cross-entropy of independent yes-or-no answers, as PyTorch's `binary_cross_entropy_with_logits`.

    Args:
        logits: Scores before a sigmoid.
        target: Numbers from 0 to 1, shaped like `logits`.
        pos_weight: The weight of a yes, broadcast against `logits`.
        reduction: `"mean"` over all values on all ranks, `"sum"` or `"none"`.

    Returns:
        One number, or with `"none"` one for each value.
    """
    tape = _tape_of(logits)
    given = _value(tape, target).cast(np.float32)
    if column := _input_behind(given, _WHOLE):
        problem = "the target {value} of sample {sample} is no probability. Give numbers from 0 to 1."
        tape.checks.append(TargetCheck(column, lambda x: (x, ~((x >= 0) & (x <= 1))), problem))
    scores, wanted = logits.value, _shaped(given, logits.value)
    of_yes = wanted if pos_weight is None else wanted * _value(tape, pos_weight).cast(np.float32)
    each = of_yes * tape.g.op("Softplus", -scores) + (1 - wanted) * tape.g.op("Softplus", scores)
    count = tape.g.op("Size", given).cast(np.float32)
    tape.accuracies.append(lambda: ((scores > 0).equal(wanted > 0.5).cast(np.float32).sum(), count))
    return _reduced(tape, each, count, reduction)


def mse(prediction: Traced, target: Traced | ArrayLike, *, reduction: str = "mean") -> Traced:
    """The squared error.

    Args:
        prediction: What the model gives.
        target: As many values, in the same order. It is not broadcast.
        reduction: `"mean"` over all values on all ranks, `"sum"` or `"none"`.

    Returns:
        One number, or with `"none"` one for each value.
    """
    error, count = _error(prediction, target)
    return _reduced(prediction.tape, error * error, count, reduction)


def l1(prediction: Traced, target: Traced | ArrayLike, *, reduction: str = "mean") -> Traced:
    """The absolute error.

    Args:
        prediction: What the model gives.
        target: As many values, in the same order. It is not broadcast.
        reduction: `"mean"` over all values on all ranks, `"sum"` or `"none"`.

    Returns:
        One number, or with `"none"` one for each value.
    """
    error, count = _error(prediction, target)
    return _reduced(prediction.tape, error.g.op("Abs", error), count, reduction)


def all_gather(x: Traced) -> Traced:
    """Join the rows of all ranks, so that a loss which compares samples is the same on any number of them.

    Args:
        x: One row for each of this rank's samples. Its other sizes must be the same on every rank.

    Returns:
        One row for each sample of the whole batch, in order of rank. The gradient flows back to each row's rank.
    """
    tape = _tape_of(x)
    g = tape.g
    around = g[AROUND] if tape.gathers else g.input(AROUND, np.int64, [2])
    tape.gathers = True
    rest = [0] * (x.ndim - 1)
    # Each rank fills its own rows, and the sum over the ranks joins them. Whole numbers are exact as float64.
    own = x.value if x.dtype == np.float32 else x.value.cast(np.float64)
    padded = g.op("Pad", own, g.sizes([around.slice(0, 0, 1), *rest, around.slice(0, 1, 2), *rest]))
    with g.annotated({metadata.GLOBAL_SUM: "1"}):
        joined = g.op("Identity", g.refine(padded, ["training/all samples", *x.value.shape[1:]]))
    return Traced(joined.cast(x.dtype), tape)


def softmax(x: Traced, axis: int = -1) -> Traced:
    """Turn scores into probabilities.

    Args:
        x: The scores.
        axis: The axis along which the result adds up to 1.

    Returns:
        An array of the same shape.
    """
    return Traced(_tape_of(x).g.op("Softmax", x.value, axis=axis), x.tape)


def log_softmax(x: Traced, axis: int = -1) -> Traced:
    """The logarithm of `softmax`, which stays finite where that rounds to 0.

    Args:
        x: The scores.
        axis: The axis of the classes.

    Returns:
        An array of the same shape.
    """
    return Traced(_tape_of(x).g.op("LogSoftmax", x.value, axis=axis), x.tape)


def sigmoid(x: Traced) -> Traced:
    """The logistic function.

    Args:
        x: The scores.

    Returns:
        `1 / (1 + exp(-x))`.
    """
    return Traced(_tape_of(x).g.op("Sigmoid", x.value), x.tape)


def normalize(x: Traced, axis: int = -1) -> Traced:
    """Scale vectors to length 1, as for cosine similarity.

    Args:
        x: The vectors.
        axis: The axis along which each lies.

    Returns:
        An array of the same shape. A vector of zeros stays one.
    """
    g = _tape_of(x).g
    return Traced(x.value / g.op("Sqrt", g.op("Max", (x.value * x.value).sum([axis], True), 1e-24)), x.tape)


def stop_gradient(x: Traced) -> Traced:
    """Treat a value as a constant, as PyTorch's `detach` does.

    Args:
        x: Any traced array.

    Returns:
        The same values, through which no gradient passes.
    """
    with _tape_of(x).g.annotated({metadata.STOP_GRADIENT: "1"}):
        return Traced(x.tape.g.op("Identity", x.value), x.tape)


def expect_labels(tape: Tape, given: Value, scores: Value, axis: int, ignored: int | None) -> tuple[Value, Value]:
    """Note the range of these labels and their accuracy. Gives them flat, with 0 for ignored ones, and which count."""
    g, classes, labels = tape.g, scores.shape[axis], given.cast(np.int64).ravel()
    counted = labels.equal(labels) if ignored is None else ~labels.equal(ignored)
    safe = labels * counted.cast(np.int64)
    if column := _input_behind(given, _SHIFTED):
        end = classes if isinstance(classes, int) else math.inf
        allowed = (
            f"the net has {end} classes, so labels run from 0 to {end - 1}" if end < math.inf else "it is negative"
        )
        skipped = "" if ignored is None else f" Only the label {ignored} is ignored."
        problem = (
            f"the label {{value}} of sample {{sample}} is out of range: {allowed}.{skipped} "
            "Renumber the labels, or give the net a new head with `devplace edit`."
        )
        tape.checks.append(
            TargetCheck(column, lambda x: (x, ((x < 0) | (x >= end)) & (x != ignored)), problem, ignored)
        )
    if not (column and isinstance(classes, int)):
        safe = checked_indices(safe, scores.dim(axis), "each label is one of the classes")

    def accuracy() -> tuple[Value, Value]:
        chosen = g.op("ArgMax", _rows(scores, axis), axis=1, keepdims=0)
        return (chosen.equal(labels) & counted).cast(np.float32).sum(), counted.cast(np.float32).sum()

    tape.accuracies.append(accuracy)
    return safe, counted


def _expect_probabilities(tape: Tape, wanted: Value, scores: Value, axis: int) -> None:
    sizes, rank = scores.shape[axis:], scores.rank

    def wrong(given: Array) -> tuple[Array, Array]:
        rows = given if given.ndim == rank else given.reshape(len(given), -1, *sizes)
        sums = rows.sum(axis - rank)
        return sums, ~(np.abs(sums - 1) <= _ROW_SUM_TOLERANCE) | (rows.min(axis - rank) < 0)

    if column := _input_behind(wanted, _IN_ORDER):
        problem = (
            "the targets of sample {sample} are no probabilities: they add up to {value} over the classes, or one is "
            'negative. Divide them by their sum, or give class numbers; for several classes at once, use `loss="bce"`.'
        )
        if tape.g[column].rank == rank or all(isinstance(size, int) for size in sizes):
            tape.checks.append(TargetCheck(column, wrong, problem))


def _input_behind(value: Value, through: Collection[str]) -> str | None:
    found = value.ir
    while (node := found.producer()) is not None and node.op_type in through and node.inputs[0] is not None:
        found = node.inputs[0]
    return found.name if found.is_graph_input() else None


def _class_weights(weights: Value, classes: int | str) -> Value:
    if weights.rank != 1 or (isinstance(classes, int) and weights.shape != (classes,)):
        raise UsageError(f"`class_weights=` is {weights.spec}, and there are {classes} classes. Give one for each.")
    return weights.cast(np.float32)


def _error(prediction: Traced, target: Traced | ArrayLike) -> tuple[Value, Value]:
    wanted = _value(_tape_of(prediction), target).cast(np.float32)
    predicted = prediction.value.cast(np.float32)
    return predicted - _shaped(wanted, predicted), wanted.g.op("Size", wanted).cast(np.float32)


def _shaped(target: Value, like: Value, without: int | None = None) -> Value:
    """`target` in the shape of `like`, less one axis. A batch in which they differ fails, and is never broadcast."""
    g, axes = target.g, [axis for axis in range(like.rank) if axis != without]
    if target.known_shape == tuple(like.shape[axis] for axis in axes):
        return target
    with g.annotated({metadata.SOURCE_NAME: "the target's shape against the prediction's"}):
        shaped = g.op("Reshape", target, g.sizes([like.dim(axis) for axis in axes]), allowzero=1)
        if target.rank == len(axes) and not all(isinstance(size, int) for size in target.shape[1:]):
            # Reshape compares only the number of values, and Concat each size.
            shaped = g.concat([shaped.unsqueeze(0), target.unsqueeze(0)]).gather(0)
        return g.refine(shaped, [like.shape[axis] for axis in axes])


def _reduced(tape: Tape, each: Value, count: Value, reduction: str) -> Traced:
    if reduction not in ("mean", "sum", "none"):
        raise UsageError(f"there is no reduction {reduction!r}. Choose mean, sum or none.")
    return Traced(each if reduction == "none" else each.sum() if reduction == "sum" else ratio(each.sum(), count), tape)


def _rows(scores: Value, axis: int) -> Value:
    """A matrix with one column for each class."""
    return scores.move_axis(axis, -1).flatten(scores.rank - 1)


def _tape_of(x: Traced) -> Tape:
    require("the first argument", x, Traced, "a traced array, inside a loss function")
    return x.tape


def _value(tape: Tape, x: Any) -> Value:
    return x.value if isinstance(x, Traced) else as_value(tape.g, x)
