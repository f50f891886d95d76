"""A model's true inputs and outputs, found behind dummy fills and messy declarations."""

import math
import shlex
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from devplace.errors import ConversionError, DevplaceWarning, NetError, UsageError, suggestion
from devplace.export.expectations import BATCH, Expectation, Shape, expectations
from devplace.export.outputs import find_outputs
from devplace.net import Model, Net, Op, fills
from devplace.net.readers import READER_OPS
from devplace.net.versions import Dataflow, effects
from devplace.tensors import Dim, TensorSpec

InputSpecs = Mapping[str, tuple[DTypeLike | None, Sequence[Dim] | None]]
"""Each input's (dtype, shape). Either may be None, to be inferred."""

_MOST_UNKNOWN_INPUTS = 8


class Signature(NamedTuple):
    inputs: dict[str, TensorSpec]
    outputs: list[str]


@dataclass
class Plan:
    """What an export is made of."""

    net: Net
    outputs: list[str]
    inputs: dict[str, TensorSpec] = field(default_factory=dict)
    unknown_inputs: list[str] = field(default_factory=list)
    weights: list[str] = field(default_factory=list)
    """The blobs that the init net must make."""
    fed_at: dict[int, tuple[str, ...]] = field(default_factory=dict)
    """The positions at which inputs take the place of an operator's outputs."""
    problems: list[str] = field(default_factory=list)


def infer_signature(model: Model, inputs: InputSpecs | None = None, outputs: Sequence[str] | None = None) -> Signature:
    """The inputs and outputs that `export` would use. Raises if an input needs the caller's word."""
    plan = make_plan(model, inputs, outputs)
    if plan.problems:
        raise ConversionError(*plan.problems)
    return Signature(plan.inputs, plan.outputs)


def input_names(model: Model, outputs: Sequence[str] | None = None) -> list[str]:
    """The blobs that must be fed, even where their types or shapes cannot be inferred."""
    plan = make_plan(model, None, outputs)
    return [*plan.inputs, *plan.unknown_inputs]


def make_plan(
    model: Model, inputs: InputSpecs | None = None, outputs: Sequence[str] | None = None, *, whole_net: bool = False
) -> Plan:
    """With `whole_net`, every operator is kept in its place, and a dtype that cannot be known is taken as float32."""
    inputs = inputs or {}
    filled = {blob: op for op in model.init.ops for blob in effects(op).writes}
    flow = Dataflow(model.net.ops)
    blobs = {*flow.written, *flow.free(), *filled, *model.net.external_inputs}
    for role, names in (("input", inputs), ("output", outputs or ())):
        for name in [names] if isinstance(names, str) else names:
            if name not in blobs:
                hint = suggestion(name, blobs) or " `devplace inspect --ops` lists the blobs."
                raise NetError(f"the {role} {name!r} is not a blob of {model.source or 'the net'}.{hint}")
    chosen = [outputs] if isinstance(outputs, str) else list(outputs or find_outputs(model.net))
    plan = Plan(model.net, chosen)
    if not chosen and not whole_net:
        plan.problems.append("the net has no outputs. Name some with --output, or check that it is the predict net.")
    _cut(plan, flow, () if whole_net else [name for name in inputs if name not in chosen])
    if not whole_net:
        _unfuse_unused_losses(plan)

    flow = Dataflow(plan.net.ops)
    needed = list(range(len(plan.net.ops))) if whole_net else flow.needed_for(map(flow.final, chosen))
    used = {version for position in needed for version in flow.reads[position]} | set(map(flow.final, chosen))
    plan.fed_at = {p: tuple(v.blob for v in flow.writes[p] if v in used) for p in needed if p in plan.fed_at}
    fed = [blob for blobs in plan.fed_at.values() for blob in blobs]
    kept = (version.blob for position in needed for version in flow.kept[position] if version.number == 0)
    untouched = (blob for blob in chosen if flow.final(blob).number == 0)
    free = list(dict.fromkeys([*flow.free(needed), *untouched, *(b for b in kept if b in filled or b in inputs)]))

    shapes = {blob: shape for blob in free if blob in filled and (shape := _fill_shape(filled[blob])) is not None}
    expected = expectations([plan.net.ops[p] for p in needed if p not in plan.fed_at], shapes)
    unfilled = [*fed, *(blob for blob in free if blob not in filled)]
    dummies = _dummies(model, {blob: filled[blob] for blob in shapes}, expected, inputs, has_input=bool(unfilled))
    names = [blob for blob in (*fed, *free) if blob in dummies or blob in unfilled]
    missing = [name for name in names if name not in inputs]
    plan.weights = [blob for blob in free if blob in filled and blob not in inputs and blob not in names]
    lacking = _lacking_weights(model, plan, missing, expected, has_weights=bool(filled))
    for name in dict.fromkeys([*inputs, *names]):
        spec = None if name in lacking else _spec(model, plan, name, inputs, expected, dummies.get(name), whole_net)
        if spec is None:
            plan.unknown_inputs.append(name)
        else:
            plan.inputs[name] = spec
    return plan


def _cut(plan: Plan, flow: Dataflow, given: Collection[str]) -> None:
    """Inputs replace reader operators, and the last value of a given blob that the net makes by itself."""
    free = set(flow.free())
    cuts: dict[int, list[str]] = {}
    for blob in given:
        position = flow.producer.get(flow.final(blob))
        is_read_in = any(op.type in READER_OPS and blob in op.outputs for op in plan.net.ops)
        if position is not None and blob not in free and not is_read_in:
            cuts.setdefault(position, []).append(blob)
    ops: list[Op] = []
    for position, op in enumerate(plan.net.ops):
        if op.type in READER_OPS:
            plan.fed_at[len(ops)] = op.outputs
        ops.append(replace(op, inputs=()) if op.type in READER_OPS else op)
        if position in cuts:
            plan.fed_at[len(ops)] = tuple(cuts[position])
            ops.append(Op.make("Input", (), cuts[position]))
    plan.net = replace(plan.net, ops=tuple(ops))


def _unfuse_unused_losses(plan: Plan) -> None:
    """The prediction of a fused loss needs no label."""
    if not any(op.type == "SoftmaxWithLoss" for op in plan.net.ops):
        return
    flow = Dataflow(plan.net.ops)
    wanted = set(map(flow.final, plan.outputs))
    wanted.update(version for position in flow.needed_for(wanted) for version in flow.reads[position])
    ops = [
        replace(op, type="Softmax", inputs=op.inputs[:1], outputs=op.outputs[:1], arguments=()).with_args(
            axis=op.args.get("axis")
        )
        if op.type == "SoftmaxWithLoss" and wanted.isdisjoint(writes[1:])
        else op
        for op, writes in zip(plan.net.ops, flow.writes, strict=True)
    ]
    plan.net = replace(plan.net, ops=tuple(ops))


def _fill_shape(op: Op) -> tuple[int, ...] | None:
    shape = op.args.get("shape", []) if fills.is_fill(op) else None
    return tuple(shape) if isinstance(shape, list) and all(isinstance(size, int) for size in shape) else None


def _dummies(
    model: Model,
    fillers: Mapping[str, Op],
    expected: Mapping[str, Expectation],
    given: Collection[str],
    has_input: bool,
) -> dict[str, tuple[int, ...]]:
    """The inputs that the init net fills only so that they exist, with the shapes that it gives them."""
    certain, likely = {}, {}
    for blob, op in fillers.items():
        shape, expectation = _fill_shape(op) or (), expected.get(blob, Expectation())
        if blob in model.value_info:
            certain[blob] = shape
        elif expectation.is_data and math.prod(shape) <= 1 and not _fits(shape, expectation.shape):
            certain[blob] = ()
        elif expectation.is_data:
            likely[blob] = shape
    if has_input or any(expected.get(blob, Expectation()).shape != (BATCH, 3) for blob in certain):
        return certain
    if not given:
        return certain | likely
    for blob in likely.keys() - set(given):
        message = f"{blob!r} looks like an input, but keeps its value from the init net. To feed it, pass --input."
        warnings.warn(message, DevplaceWarning, stacklevel=2)
    return certain


def _fits(shape: tuple[int, ...], expected: Shape | None) -> bool:
    if expected is None or len(shape) != len(expected):
        return False
    return all(size == wanted or not isinstance(wanted, int) for size, wanted in zip(shape, expected, strict=True))


def _lacking_weights(
    model: Model, plan: Plan, missing: Sequence[str], expected: Mapping[str, Expectation], has_weights: bool
) -> set[str]:
    """Blobs that are surely weights, or too many to be inputs, mean that the init net is absent or another net's."""
    layers = ("Conv", "ConvTranspose", "FC", "SpatialBN", "AffineChannel", "InstanceNorm", "Int8Conv", "Int8FC")
    slots = {blob for op in plan.net.walk() if op.type in layers for blob in op.inputs[1:]}
    unknown = [name for name in missing if name not in model.value_info and name not in expected]
    lacking = unknown if len(unknown) > _MOST_UNKNOWN_INPUTS else [name for name in unknown if name in slots]
    if lacking:
        listed = ", ".join(map(repr, lacking[:3])) + (f" and {len(lacking) - 3} more" if len(lacking) > 3 else "")
        remedy = (
            "The init net lacks them: are these the weights of another net? Pass the right one with --init"
            if has_weights
            else "Pass its init net with --init"
        )
        plan.problems.append(
            f"{model.source or 'the net'} needs the weights {listed}. {remedy}, or feed them with --input."
        )
    return set(lacking)


def _spec(
    model: Model,
    plan: Plan,
    name: str,
    inputs: InputSpecs,
    expected: Mapping[str, Expectation],
    dummy: tuple[int, ...] | None,
    guess: bool,
) -> TensorSpec | None:
    dtype, shape = _given(name, inputs.get(name, (None, None)))
    expectation, declared = expected.get(name, Expectation()), model.value_info.get(name)
    if shape is None:
        sample = declared.shape if declared is not None else dummy or None
        shape = _freed(sample, expectation) if sample is not None else expectation.shape
        # Two images need not have one size.
        taken = {size for spec in plan.inputs.values() for size in spec.shape or ()} - {BATCH, "T"}
        shape = shape and tuple(None if isinstance(size, str) and size in taken else size for size in shape)
    if dtype is None and declared is not None:
        dtype = declared.dtype
    elif dtype is None and (expectation.dtype or guess or name in inputs):
        dtype = np.dtype(expectation.dtype or np.float32)
    if dtype is not None and shape is not None:
        return TensorSpec(dtype, shape)
    sizes = "SHAPE" if shape is None else "x".join("?" if size is None else str(size) for size in shape)
    example = shlex.quote(f"{name}:{sizes}:{dtype or 'DTYPE'}")
    lacks = " and ".join(what for what, part in (("dtype", dtype), ("shape", shape)) if part is None)
    hints = ["SHAPE such as Nx16"] * (shape is None) + ["DTYPE such as float32 or uint8"] * (dtype is None)
    plan.problems.append(
        f"the net does not tell the {lacks} of its input {name!r}. "
        f"Pass --input {example}, with a {' and a '.join(hints)}."
    )
    return None


def _given(
    name: str, spec: tuple[DTypeLike | None, Sequence[Dim] | None]
) -> tuple[np.dtype[np.generic] | None, Shape | None]:
    try:
        dtype, shape = spec
        checked = None if dtype is None else np.dtype(dtype)
        sizes = None if shape is None else tuple(int(size) if isinstance(size, np.integer) else size for size in shape)
        is_valid = all(
            size is None or (size >= 0 if isinstance(size, int) else size.strip("?")) for size in sizes or ()
        )
        if is_valid and not isinstance(shape, str) and (checked is None or checked.kind in "biuf"):
            return checked, sizes
    except (TypeError, ValueError, AttributeError):
        pass
    raise UsageError(
        f"cannot read {spec!r} for the input {name!r}. Give a numeric dtype and a shape: ('float32', ('N', 3))."
    )


def _freed(sample: Shape, expectation: Expectation) -> Shape:
    """The shape of one sample input, with its batch and image sizes left free."""
    template = expectation.shape
    if template is None or len(template) != len(sample):
        is_channels_last = len(sample) == 4 and sample[3] in (1, 3, 4) and sample[1] not in (1, 3, 4)
        image = (BATCH, "H", "W", None) if is_channels_last else (BATCH, None, "H", "W")
        # Where the image is flattened at once, the weights fix its size.
        template = image if len(sample) == 4 and template is None else (BATCH, *[None] * len(sample))
    is_list = template == (None,)
    return tuple(
        free if isinstance(free, str) or is_list else size for size, free in zip(sample, template, strict=False)
    )
