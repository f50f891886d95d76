"""Adding the loss to the forward graph, once for all shapes."""

import traceback
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np
import onnx_ir as ir

from devplace.errors import DevplaceError, DevplaceWarning, UsageError, suggestion
from devplace.graph import Builder, Value, metadata
from devplace.graph.guards import fed_lookups
from devplace.graph.nodes import attributes_of, lineage
from devplace.tensors import Array
from devplace.training import losses
from devplace.training.model.source import Labelled
from devplace.training.objective.attaching import Attached, Target, attach, infer_kind
from devplace.training.objective.heads import Head, last_operator
from devplace.training.objective.means import means_of, ratio
from devplace.training.objective.terms import BCE, CROSS_ENTROPY, FUNCTION, INFERRED, OWN, Term
from devplace.training.objective.traced import Tape, TargetCheck, Traced
from devplace.training.passes.shapes import sample_count
from devplace.training.probe import Probe
from devplace.training.settings import Settings

MEANS, COUNTS, ACCURACY = "training/means", "training/counts", "training/accuracy"
"""The means add up to the loss, and a single one is a scalar. The accuracy holds the right and the counted answers."""

_LOSS_OPERATORS = ("SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss")
_READ_BY = {"output_kind": (CROSS_ENTROPY, BCE)}
_READ_BY |= dict.fromkeys(("class_axis", "ignore_label", "class_weights", "label_smoothing"), (CROSS_ENTROPY,))  # type: ignore[arg-type]


@dataclass(frozen=True)
class Objective:
    kind: str
    description: str
    conclusions: Sequence[str]
    """What was inferred about the outputs and the targets."""
    means: int
    is_counted: bool
    """Whether a mean is over something other than the samples."""
    counts_only_labels: bool
    """Whether the counts are in step with the samples as long as no label is ignored."""
    checks: Sequence[TargetCheck]
    has_accuracy: bool
    gathers: bool
    targets: Mapping[str, str]
    """The kind of attached loss that reads each column."""


class Columns(Protocol):
    """The arrays of the data, which become inputs of the graph when a loss asks for them."""

    names: Sequence[str]
    sizes_vary: bool

    def value(self, name: str, dtype: type | None = None) -> Value: ...

    def target(self, name: str) -> Target: ...


def build_objective(
    g: Builder,
    terms: Sequence[Term],
    labelled: Sequence[Labelled],
    weights: Collection[str],
    columns: Columns,
    probe: Probe,
    settings: Settings,
) -> Objective:
    """Add the outputs MEANS, COUNTS and perhaps ACCURACY."""
    tape = Tape(g)
    heads = {term.outputs[0]: Head(g[term.outputs[0]], weights, probe) for term in terms if term.is_attached}
    _expand_loss_operators(tape)
    for each in labelled:
        if g[each.scores].known_shape is not None and g[each.scores].rank == 2:
            losses.expect_labels(tape, g[each.labels], g[each.scores], each.axis, each.ignored)
    with g.annotated({metadata.SOURCE_TYPE: "loss"}):
        parts = []
        for term in terms:
            if term.is_attached:
                head, target = heads[term.outputs[0]], columns.target(term.target or "")
                kind = infer_kind(head, target) if term.kind == INFERRED else term.kind
                parts.append(attach(kind, head, target, tape, settings))
            else:
                parts.append(_own(g, term.outputs[0]) if term.kind == OWN else _traced(term, tape, columns))
        scaled = [
            part.loss * term.weight if term.weight != 1 else part.loss for term, part in zip(terms, parts, strict=True)
        ]
        g.model.graph.sort()
        means = means_of(g.op("Sum", *scaled) if len(scaled) > 1 else scaled[0], weights, sizes_vary=columns.sizes_vary)
        samples = sample_count(g)
        counts = [samples if mean.over is None else mean.over for mean in means]
        g.output(
            MEANS,
            _vector(g, [mean.value for mean in means]) if len(means) > 1 else g.scalar(means[0].value, np.float32),
        )
        g.output(COUNTS, _vector(g, counts))
        if len(tape.accuracies) == 1:
            g.output(ACCURACY, _vector(g, tape.accuracies[0]()))
    _expect_ids(tape)
    for name, kinds in _READ_BY.items():
        if getattr(settings, name) != getattr(Settings, name) and all(part.kind not in kinds for part in parts):
            warnings.warn(f"`{name}=` has no effect, as only an attached {kinds[0]} reads it.", DevplaceWarning, 2)
    counted = [mean.over for mean in means if mean.over is not None]
    return Objective(
        " + ".join(part.kind for part in parts),
        " + ".join(f"{t.weight:g} times " * (t.weight != 1) + p.description for t, p in zip(terms, parts, strict=True)),
        [conclusion for part in parts for conclusion in part.conclusions],
        len(means),
        bool(counted),
        all(count in tape.label_counts for count in counted),
        tape.checks,
        len(tape.accuracies) == 1,
        tape.gathers,
        {term.target: part.kind for term, part in zip(terms, parts, strict=True) if term.target},
    )


def _vector(g: Builder, numbers: Sequence[Value | int]) -> Value:
    return g.concat([g.scalar(number, np.float32).unsqueeze(0) for number in numbers])


def _mean(value: Value) -> Value:
    return (value if value.known_shape == () else value.reduce("Mean")).cast(np.float32)


def _own(g: Builder, name: str) -> Attached:
    loss = g[name]
    if loss.dtype.kind != "f":
        raise UsageError(f"the loss {name!r} is {loss.spec}, and a loss must be a float. Choose another.")
    if last_operator(loss.ir) in ("Softmax", "LogSoftmax"):
        raise UsageError(
            f"{name!r} comes from a Softmax, so it is a prediction and not a loss. To train it against the labels, "
            "name it with `output=` instead."
        )
    is_single = loss.known_shape is not None and all(size == 1 for size in loss.known_shape)
    with g.annotated(lineage(node) if (node := loss.ir.producer()) else {}):
        return Attached(OWN, _mean(loss), f"{'' if is_single else 'the mean of '}the blob {name!r}", [])


class _Lazy(Mapping[str, Traced]):
    def __init__(self, what: str, names: Sequence[str], find: Callable[[str], Value], tape: Tape) -> None:
        self._what, self._names, self._find, self._tape = what, names, find, tape

    def __getitem__(self, name: str) -> Traced:
        if name not in self._names:
            hint = suggestion(str(name), self._names) or f" There is {', '.join(map(repr, self._names))}."
            raise _MissingError(f"there is no {self._what} {name!r}.{hint}")
        return Traced(self._find(name), self._tape)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class _MissingError(UsageError, KeyError):
    __str__ = UsageError.__str__


def _traced(term: Term, tape: Tape, columns: Columns) -> Attached:
    function: Any = term.function
    name = getattr(function, "__name__", type(function).__name__)
    outputs, batch = (
        _Lazy("output", term.outputs, tape.g.__getitem__, tape),
        _Lazy("array", columns.names, columns.value, tape),
    )
    try:
        loss = function(outputs, batch)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)[1:]
        place = f" at {frames[0].filename}, line {frames[0].lineno}" if frames else ""
        cause = str(error) if isinstance(error, DevplaceError) else f"{type(error).__name__}: {error}"
        raise UsageError(f"the loss {name} fails{place}: {cause}") from error
    if not isinstance(loss, Traced) or loss.dtype.kind != "f":
        raise UsageError(f"the loss {name} gives {loss!r}. Return floats that are computed from the outputs.")
    return Attached(FUNCTION, _mean(loss.value), f"the function {name}", [])


def _expand_loss_operators(tape: Tape) -> None:
    """ONNX's own losses hide what they count, and take a negative label for one from the end."""
    g = tape.g
    for node in [node for node in g.model.graph if node.op_type in _LOSS_OPERATORS]:
        scores, labels, *weights = (g.wrap(value) for value in node.inputs if value is not None)
        settings = attributes_of(node)
        ignored, reduction = settings.get("ignore_index"), settings.get("reduction", "mean")
        with g.annotated(lineage(node)):
            if node.op_type == "SoftmaxCrossEntropyLoss":
                options = {"ignore_label": ignored, "reduction": reduction}
                shares = Traced(weights[0], tape) if weights else None
                loss = losses.cross_entropy(
                    Traced(scores, tape), Traced(labels, tape), axis=1, class_weights=shares, **options
                ).value
                for extra in node.outputs[1:]:
                    extra.replace_all_uses_with(g.op("LogSoftmax", scores, axis=1).ir, replace_graph_outputs=True)
            elif reduction == "mean":
                safe, counted = losses.expect_labels(tape, labels, scores, 1, ignored)
                count = (counted.cast(scores.dtype) * (weights[0].gather(safe) if weights else 1)).sum()
                total = g.op(node.op_type, scores, labels, *weights, ignore_index=ignored, reduction="sum")
                loss = ratio(total, count)
            else:
                losses.expect_labels(tape, labels, scores, 1, ignored)
                continue
            _become(node, loss.cast(scores.dtype))


def _expect_ids(tape: Tape) -> None:
    """A GPU reads zeros for an id out of range. Caffe2's bags also refuse one that would count from the end."""
    limits: dict[tuple[str, int, int], None] = {}
    for node, name, rows in fed_lookups(tape.g.model.graph):
        is_bag = node.metadata_props.get(metadata.SOURCE_TYPE, "").startswith("Sparse")
        limits[name, 0 if is_bag else -rows, rows] = None
    for name, start, rows in limits:
        problem = (
            f"the id {{value}} of sample {{sample}} is out of range: its table has {rows} rows. "
            "Renumber the ids from 0, and leave padding out."
        )
        tape.checks.append(TargetCheck(name, partial(_outside, start, rows), problem))


def _outside(start: int, end: int, ids: Array) -> tuple[Array, Array]:
    return ids, (ids < start) | (ids >= end)


def _become(node: ir.Node, successor: Value) -> None:
    """The output keeps its name and its readers."""
    node.op_type = "Identity"
    node.attributes.clear()
    node.resize_outputs(1)
    node.resize_inputs(1)
    node.replace_input_with(0, successor.ir)
