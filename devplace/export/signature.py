"""A model's true inputs and outputs, found behind dummy fills and messy declarations."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from devplace.arguments import as_input_specs, as_names
from devplace.errors import ConversionError, DevplaceWarning, NetError, suggestion
from devplace.export.inputs import input_spec
from devplace.export.plan import ExportPlan
from devplace.export.ranks import stated_ranks
from devplace.export.sharing import shared_writes
from devplace.net import Model, Op
from devplace.net.layers import layer_weights
from devplace.net.loads import hidden_weights
from devplace.net.readers import READER_OPS
from devplace.net.roles.expectations import Expectation, Shape, expectations
from devplace.net.roles.inputs import Dummies, find_dummies, weight_shapes
from devplace.net.roles.outputs import find_outputs
from devplace.net.versions import Dataflow, Version, effects
from devplace.tensors import GivenInputs, TensorSpec

_MOST_UNKNOWN_INPUTS = 8


class Signature(NamedTuple):
    """A model's inputs, with their types and shapes, and its output blobs."""

    inputs: dict[str, TensorSpec]
    outputs: list[str]


def infer_signature(model: Model, inputs: GivenInputs | None = None, outputs: Sequence[str] | None = None) -> Signature:
    """Find the inputs and outputs that `export` would use, without converting.

    Args:
        model: The net and its weights.
        inputs: What you know of the inputs, as for `export`.
        outputs: The blobs to compute. By default they are inferred.

    Returns:
        Each input's type and shape, and the output blobs.

    Raises:
        ConversionError: The net does not tell an input's type or rank, or lacks its weights.
        NetError: A name is not a blob of the net.
    """
    plan = make_plan(model, inputs, outputs)
    if plan.problems:
        raise ConversionError(*plan.problems)
    return Signature(plan.inputs, plan.outputs)


def input_names(model: Model, outputs: Sequence[str] | None = None) -> list[str]:
    """Name the blobs that must be fed, even where their types or shapes cannot be inferred.

    Args:
        model: The net and its weights.
        outputs: The blobs to compute. By default they are inferred.

    Returns:
        The names of the inputs.

    Raises:
        NetError: An output is not a blob of the net.
    """
    plan = make_plan(model, None, outputs)
    return [*plan.inputs, *plan.unknown_inputs]


def make_plan(
    model: Model, inputs: GivenInputs | None = None, outputs: Sequence[str] | None = None, *, whole_net: bool = False
) -> ExportPlan:
    """With `whole_net`, every operator is kept in its place, and a dtype that cannot be known is taken as float32."""
    inputs, outputs = as_input_specs(inputs), as_names("outputs", outputs)
    filled = {blob: op for op in model.init.ops for blob in effects(op).writes}
    flow = Dataflow(model.net.ops)
    blobs = {*flow.written, *flow.free(), *filled, *model.net.external_inputs}
    for role, named in (("input", inputs), ("output", outputs)):
        for name in named:
            if name not in blobs:
                hint = suggestion(name, blobs) or " `devplace inspect --ops` lists the blobs."
                raise NetError(f"the {role} {name!r} is not a blob of {model.source or 'the net'}.{hint}")
    chosen = list(dict.fromkeys(outputs or find_outputs(model)))
    # The net is cut at a given blob that it computes and goes on to read, so that blob is no longer a result.
    cuts = {name for name in inputs if Version(name, 0) not in flow.consumers and flow.final(name) in flow.consumers}
    chosen = [name for name in chosen if name not in cuts] or chosen
    plan = ExportPlan(model.net, chosen)
    if reason := hidden_weights(model.net, model.init):
        plan.problems.append(reason)
    if not chosen and not whole_net:
        plan.problems.append("the net has no outputs. Name some with `outputs=`, or check that it is the predict net.")
    _cut(plan, flow, () if whole_net else [name for name in inputs if name not in chosen])
    if not whole_net:
        _follow_shared_storage(model, plan)
        _unfuse_unused_losses(plan)

    flow = Dataflow(plan.net.ops)
    needed = list(range(len(plan.net.ops))) if whole_net else flow.needed_for(map(flow.final, chosen))
    used = {version for position in needed for version in flow.reads[position]} | set(map(flow.final, chosen))
    plan.fed_at = {p: tuple(v.blob for v in flow.writes[p] if v in used) for p in needed if p in plan.fed_at}
    fed = [blob for blobs in plan.fed_at.values() for blob in blobs]
    kept = (version.blob for position in needed for version in flow.kept[position] if version.number == 0)
    untouched = (blob for blob in chosen if flow.final(blob).number == 0)
    free = list(dict.fromkeys([*flow.free(needed), *untouched, *(b for b in kept if b in filled or b in inputs)]))

    shapes = weight_shapes(model)
    computed = [plan.net.ops[p] for p in needed if p not in plan.fed_at]
    expected = expectations(computed, shapes)
    unfilled = [*fed, *(blob for blob in free if blob not in filled)]
    found = find_dummies(model, free, expected, has_input=bool(unfilled))
    dummies = _accepted(found._replace(doubtful=[]) if whole_net else found, inputs)
    if not shapes.keys().isdisjoint(dummies):
        # A dummy's shape says nothing of what the operators expect.
        expected = expectations(computed, {blob: shape for blob, shape in shapes.items() if blob not in dummies})
    names = [blob for blob in (*fed, *free) if blob in dummies or blob not in filled or blob in fed]
    plan.weights = [blob for blob in free if blob not in inputs and blob not in names]
    lacking = _lacking_weights(model, plan, [name for name in names if name not in inputs], expected, bool(filled))
    plan.unknown_inputs += lacking
    samples = {**dummies, **model.value_info}
    ordered = list(dict.fromkeys(name for name in (*inputs, *names) if name not in lacking))

    def describe(name: str) -> TensorSpec | str:
        expectation = expected.get(name, Expectation())
        return input_spec(name, inputs, expectation, samples.get(name), plan.inputs.values(), whole_net)

    for name in ordered:
        if isinstance(spec := describe(name), TensorSpec):
            plan.inputs[name] = spec
    if (vague := [name for name in ordered if name not in plan.inputs]) and not lacking:
        dtypes = {name: np.dtype(expected.get(name, Expectation()).dtype or np.float32) for name in vague}
        for name, rank in stated_ranks(model, replace(plan, unknown_inputs=vague), dtypes).items():
            expectation = expected.get(name, Expectation())
            expected[name] = expectation._replace(shape=expectation.shape or (None,) * rank)
    for name in vague:
        if isinstance(spec := describe(name), TensorSpec):
            plan.inputs[name] = spec
        else:
            plan.problems.append(spec)
            plan.unknown_inputs.append(name)
    plan.inputs = {name: plan.inputs[name] for name in ordered if name in plan.inputs}
    if "" in (*plan.inputs, *chosen):
        plan.problems.append("an input or output has an empty name, which ONNX forbids. Rename it with Editor.rename.")
    if not (whole_net or inputs or names) and (frozen := [b for b in model.net.external_inputs if b in plan.weights]):
        message = (
            f"found no input: {frozen[0]!r} keeps its value from the init net. To feed a blob, name it in `inputs=`."
        )
        warnings.warn(message, DevplaceWarning, stacklevel=2)
    return plan


def _accepted(dummies: Dummies, given: Collection[str]) -> dict[str, Shape | None]:
    """A caller who names inputs has probably named them all."""
    accepted = dummies.certain if given else dummies.certain | dummies.likely
    if kept := [blob for blob in (*dummies.likely, *dummies.doubtful) if blob not in accepted and blob not in given]:
        more = f" So do {', '.join(map(repr, kept[1:]))}." if kept[1:] else ""
        message = f"{kept[0]!r} looks like an input, but keeps its value from the init net.{more}"
        warnings.warn(f"{message} To feed a blob, name it with `inputs=`.", DevplaceWarning, stacklevel=2)
    return accepted


def _cut(plan: ExportPlan, flow: Dataflow, given: Collection[str]) -> None:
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


def _follow_shared_storage(model: Model, plan: ExportPlan) -> None:
    if not (added := shared_writes(model.init, plan.net)):
        return
    ops, fed_at = added.get(-1, []), {}
    for position, op in enumerate(plan.net.ops):
        if position in plan.fed_at:
            fed_at[len(ops)] = plan.fed_at[position]
        ops += [op, *added.get(position, ())]
    plan.net, plan.fed_at = replace(plan.net, ops=tuple(ops)), fed_at


def _unfuse_unused_losses(plan: ExportPlan) -> None:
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


def _lacking_weights(
    model: Model, plan: ExportPlan, missing: Sequence[str], expected: Mapping[str, Expectation], has_weights: bool
) -> list[str]:
    """Blobs that are surely weights, or too many to be inputs, mean that the init net is absent or another net's."""
    slots = layer_weights(plan.net)
    unknown = [name for name in missing if name not in model.value_info and name not in expected]
    lacking = unknown if len(unknown) > _MOST_UNKNOWN_INPUTS else [name for name in unknown if name in slots]
    if lacking:
        listed = ", ".join(map(repr, lacking[:3])) + (f" and {len(lacking) - 3} more" if len(lacking) > 3 else "")
        remedy = (
            "The init net lacks them: are these the weights of another net? Pass the right one with `init=`"
            if has_weights
            else "Pass its init net with `init=`"
        )
        plan.problems.append(
            f"{model.source or 'the net'} needs the weights {listed}. {remedy}, or feed them with `inputs=`."
        )
    return lacking
