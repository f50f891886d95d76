"""Attaching a built-in loss to an output, and saying what was concluded on the way."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from devplace.errors import DataError, UsageError
from devplace.graph import Value
from devplace.tensors import Array, format_shape
from devplace.training import losses
from devplace.training.objective.heads import SIGMOID, SOFTMAX, Head, axes_of_probabilities
from devplace.training.objective.terms import BCE, CROSS_ENTROPY, L1, MSE
from devplace.training.objective.traced import Tape, Traced
from devplace.training.passes.shapes import sample_count
from devplace.training.settings import Settings

_TINY = float(np.finfo(np.float32).tiny)


class Target(NamedTuple):
    name: str
    values: Array
    """Of the probe's samples, as floats."""
    holds_floats: Callable[[], bool]
    """As it is stored."""
    fed_as: Callable[[type], Value]


class Attached(NamedTuple):
    kind: str
    loss: Value
    description: str
    conclusions: list[str]


def infer_kind(head: Head, target: Target) -> str:
    is_distribution = head.logits(SOFTMAX) is not None or head.probability_axes() or head.log_probability_axes()
    if is_distribution or target.values.size != head.values.size:
        return CROSS_ENTROPY
    if not target.holds_floats():
        raise UsageError(
            f"{target.name!r} has a whole number for each value of {head.name!r}, which may be meant in several ways. "
            'Pass `loss="mse"` or `loss="cross-entropy"`, or `loss="bce"` for answers of yes or no.'
        )
    return MSE


def attach(kind: str, head: Head, target: Target, tape: Tape, settings: Settings) -> Attached:
    samples = sample_count(tape.g)
    said = [f"the samples lie along axis {head.batch_axis}"] if head.batch_axis else []
    options: dict[str, Any] = {}
    is_class_numbers, scores, is_behind = False, head.output, False
    if kind == CROSS_ENTROPY:
        scores, axes, meaning = _softmax_logits(head, settings.output_kind)
        axis, is_class_numbers, why = _class_axis(head, axes, target, settings.class_axis)
        said += [f"{head.name!r} holds {meaning}", f"{head.values.shape[axis]} classes lie along axis {axis}{why}"]
        said += [f"{target.name!r} holds {'class numbers' if is_class_numbers else 'probabilities'}"]
        said += [f"the label {settings.ignore_label} is ignored"] if is_class_numbers else []
        options = {"axis": axis - head.values.ndim, "class_weights": settings.class_weights or None}
        options |= {"ignore_label": settings.ignore_label, "label_smoothing": settings.label_smoothing}
        is_behind = meaning.endswith(SOFTMAX.lower())
    elif kind == BCE:
        scores, meaning = _sigmoid_logits(head, settings.output_kind)
        said += [f"{head.name!r} holds {meaning}"]
        is_behind = meaning.endswith(SIGMOID.lower())
    if not is_class_numbers:
        _require_same_shape(kind, head, target)
    function: Any = {
        CROSS_ENTROPY: losses.cross_entropy,
        BCE: losses.binary_cross_entropy,
        MSE: losses.mse,
        L1: losses.l1,
    }
    wanted = target.fed_as(np.int32 if is_class_numbers else np.float32)
    loss = function[kind](Traced(head.batch_first(scores, samples), tape), Traced(wanted, tape), **options)
    behind = "the logits behind " if is_behind else ""
    return Attached(kind, loss.value, f"{kind} between {behind}{head.name!r} and {target.name!r}", said)


def _softmax_logits(head: Head, declared: str | None) -> tuple[Value, list[int], str]:
    """The logits, the axes that the model normalises, and what the output holds."""
    g, output = head.output.g, head.output
    if declared == "logits":
        return output, [], "logits, as given"
    # The logarithm of a probability would lose the gradient of a confident mistake.
    if (logits := head.logits(SOFTMAX)) is not None and head.axis is not None:
        return logits, [head.axis], "the result of a softmax"
    if (axes := head.probability_axes()) or declared == "probabilities":
        return (
            g.op("Log", g.op("Max", output, _TINY)),
            axes,
            f"probabilities, {'by its values' if axes else 'as given'}",
        )
    if axes := head.log_probability_axes():
        return output, axes, "log-probabilities, by its values"
    if head.origin.kind == SIGMOID and head.is_within_0_and_1():
        raise UsageError(
            f'{head.name!r} comes from a Sigmoid, and cross-entropy is for one class among several. Use `loss="bce"`, '
            'or say that it holds logits with `output_kind="logits"`.'
        )
    if head.origin.kind == SOFTMAX and (head.values >= 0).all():
        raise UsageError(
            f"{head.name!r} comes from a softmax, but its values no longer add up to 1, so they are neither logits nor "
            "probabilities. Name an earlier blob with `output=`, or say what it holds with `output_kind=`."
        )
    return output, [], "logits"


def _sigmoid_logits(head: Head, declared: str | None) -> tuple[Value, str]:
    g, output = head.output.g, head.output
    if declared == "logits":
        return output, "logits, as given"
    if (logits := head.logits(SIGMOID)) is not None:
        return logits, "the result of a sigmoid"
    is_squashed = head.origin.kind in (SOFTMAX, SIGMOID) and head.is_within_0_and_1()
    if declared == "probabilities" or is_squashed:
        yes, no = (g.op("Log", g.op("Max", x, _TINY)) for x in (output, 1 - output))
        return yes - no, f"probabilities, {'by its values' if is_squashed else 'as given'}"
    return output, "logits"


def _class_axis(head: Head, normalised: Sequence[int], target: Target, declared: int | None) -> tuple[int, bool, str]:
    """The axis, whether the target holds class numbers, and the reason for the choice."""
    shape, given = head.sample_shape, list(target.values.shape[1:])
    possible = [axis for axis, size in enumerate(shape) if size > 1 and axis != head.batch_axis]
    if not possible:
        raise UsageError(
            f'{head.name!r} has one score for a sample, and cross-entropy needs more. Use `loss="bce"` or `loss="mse"`.'
        )
    if declared is not None:
        if not -len(shape) <= declared < len(shape) or declared % len(shape) not in (normalised or possible):
            raise UsageError(
                f"`class_axis={declared}` does not fit {head.name!r}, which is {head.output.spec}. "
                f"Its classes can lie along axis {' or '.join(map(str, normalised or possible))}."
            )
        normalised = [declared % len(shape)]
    axes = list(normalised or possible)
    by_labels = [axis for axis in axes if _fits([*shape[:axis], *shape[axis + 1 :]], given)]
    if not by_labels:
        _require_same_shape(CROSS_ENTROPY, head, target)
        summing = axes_of_probabilities(target.values.reshape(-1, *shape), 0.02)
        axes = [axis for axis in axes if axis + 1 in summing] or axes[-1:]
    axes = by_labels or axes
    if len(axes) == 1:
        return axes[0], bool(by_labels), ""
    if head.axis in axes:
        return head.axis, bool(by_labels), ", which the last layer makes"
    raise UsageError(
        f"cannot tell whether the classes of {head.name!r}, which is {head.output.spec}, lie along axis "
        f"{' or '.join(map(str, axes))}: {target.name!r} fits each. Name the axis with `class_axis=`."
    )


def _require_same_shape(kind: str, head: Head, target: Target) -> None:
    own, given = head.sample_shape, list(target.values.shape[1:])
    if not (_fits(own, given) or _fits(given, own)):
        shown = format_shape(["N" if at == head.batch_axis and size == 1 else size for at, size in enumerate(own)])  # type: ignore[arg-type]
        raise DataError(
            f"the column {target.name!r} is {format_shape(('N', *given))}, which does not fit {head.name!r}, {shown}, "
            f"for {kind}. Check `target=`, `output=` and `loss=`."
        )


def _fits(own: Sequence[int], given: Sequence[int]) -> bool:
    """Whether values of the shape `given` meet those of `own` in order. A flat `own` takes any shape."""
    left, right = ([size for size in shape if size != 1] for shape in (own, given))
    return left == right or (len(left) == 1 and left[0] == math.prod(right))
