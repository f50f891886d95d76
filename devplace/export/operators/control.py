"""If, While, ONNXWhile and Do, whose nested nets read and write blobs by name."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from devplace.export.context import Absent, Blob, OpContext, Quantized, Workspace
from devplace.export.converter import read_blob
from devplace.export.rules import rule
from devplace.graph import Value, branch, loop
from devplace.graph.cleanup import disconnect
from devplace.net import Net
from devplace.net.versions import do_bindings, nested_net, net_effects

_Tensor = Value | Quantized


@rule("CreateScope", nested=True)
def create_scope(op: OpContext) -> Workspace:
    return {op.source.outputs[0]: Absent(f"{op.source} makes a workspace, not a tensor. Do not use that blob.")}


@rule(
    "Do",
    ignores=["inner_blobs", "outer_blobs_idx", "copy_external_blobs", "reuse_workspace", "saved_fwd_blobs"],
    nested=True,
)
def do(op: OpContext) -> Workspace:
    outer_of = do_bindings(op.source)
    inner = {name: op.workspace[outer] for name, outer in outer_of.items() if outer in op.workspace}
    wanted = [name for name, outer in outer_of.items() if outer in op.wanted]
    after = op.run(required_net(op, "net"), inner, wanted)
    return {outer_of[name]: after[name] for name in wanted if name in after}


@rule("If", nested=True)
def conditional(op: OpContext) -> Workspace:
    nets = required_net(op, "then_net"), _optional_net(op, "else_net")
    names = _tensors_among(op, op.wanted)
    before = _with_placeholders(op, op.workspace, nets, [name for name in names if not _all_write(nets, name)])
    results: list[list[_Tensor]] = []

    def build(net: Net) -> list[Value]:
        results.append(_read(op, op.run(net, before, names), names))
        return _values(results[-1])

    values = branch(_condition(op, op.workspace), lambda: build(nets[0]), lambda: build(nets[1]))
    return _rewrapped(op, names, values, results[0], results[-1])


@rule("While", nested=True)
def repeat(op: OpContext) -> Workspace:
    body, test = required_net(op, "loop_net"), _optional_net(op, "cond_net")
    turn = net_effects(Net(body.ops + test.ops))
    flag = op.source.inputs[0]
    lasting = {*op.wanted, *turn.reads, flag}
    names = _tensors_among(op, [name for name in turn.writes if name in lasting])
    before = _with_placeholders(op, op.run(test, op.workspace, lasting), [body], names)
    initial = final = _read(op, before, names)

    def one_turn(index: Value, states: list[Value]) -> tuple[Value, list[Value], list[Value]]:
        nonlocal final
        workspace = {**before, **_rewrapped(op, names, states, initial, initial)}
        after = op.run(test, op.run(body, workspace, [*names, *net_effects(test).reads]), names)
        final = _read(op, after, names)
        return _condition(op, after), _values(final), []

    values = loop(op.g, one_turn, _values(initial), condition=_condition(op, before))
    return _rewrapped(op, names, values, initial, final)


@rule(
    "ONNXWhile",
    ignores=["disable_scopes", "save_scopes", "__control_inputs"],
    note="a stacked output takes one row in each turn, and after no turn it keeps its type, where Caffe2 gives int32",
    nested=True,
)
def counted_repeat(
    op: OpContext, *, has_trip_count: bool = False, has_cond: bool = False, num_loop_carried_deps: int = -1
) -> Workspace:
    g, body = op.g, required_net(op, "body")
    given = op.source.inputs if num_loop_carried_deps == -1 else op.source.inputs[: 2 + num_loop_carried_deps]
    limit, *initial = _values(_read(op, op.workspace, given))
    # The condition is carried as the first state, since the body sees it even where it does not end the loop.
    index_name, *names = body.external_inputs[: len(given)]
    if not has_trip_count and not has_cond:
        raise op.error("it never ends. Set has_trip_count or has_cond.")
    if shared := [name for name in (index_name, *names, *net_effects(body).writes) if name in op.workspace]:
        raise op.error(f"its body changes {shared[0]!r}, which lives outside it. Rename that blob in the body.")

    def one_turn(index: Value, states: list[Value]) -> tuple[Value | None, list[Value], list[Value]]:
        inner = {**op.workspace, index_name: index, **dict(zip(names, states, strict=True))}
        after = dict(op.run(body, inner, [*body.external_outputs, *names]))
        [flag] = _values(_read(op, after, body.external_outputs[:1]))
        # Caffe2 copies the states in turn, so a later one sees an earlier one's new value.
        for name, result in zip(names[1:], body.external_outputs[1 : len(names)], strict=True):
            after[name] = read_blob(replace(op, workspace=after), result)
        updated = _read(op, after, names[1:])
        stacked = _read(op, after, body.external_outputs[len(names) :])
        if any(isinstance(tensor, Quantized) for tensor in (*updated, *stacked)):
            raise op.error("it carries an Int8 tensor. Dequantise it inside the body.")
        if any(rows.shape[:1] != (1,) for rows in _values(stacked)):
            raise op.error("a stacked output must have one row in each turn. Correct it, or fix sizes with `inputs=`.")
        extras = [rows.squeeze(0) for rows in _values(stacked)]
        return flag.cast(np.bool_) if has_cond else None, [flag.reshape([1]), *_values(updated)], extras

    start = [initial[0].reshape([1]), *initial[1:]]
    condition = start[0].cast(np.bool_) if has_cond else None
    _, *results = loop(g, one_turn, start, count=limit if has_trip_count else None, condition=condition)
    return dict(zip(op.source.outputs, results, strict=False))


def required_net(op: OpContext, name: str) -> Net:
    if not op.has(name) or (net := nested_net(op.source, name)) is None:
        raise op.error(f"it lacks the net {name!r}. Correct the net.")
    return net


def _optional_net(op: OpContext, name: str) -> Net:
    return required_net(op, name) if op.has(name) else Net()


def _condition(op: OpContext, workspace: Workspace) -> Value:
    [flag] = _values(_read(op, workspace, [op.source.inputs[0]]))
    if flag.dtype.kind != "b":
        raise op.error(f"its condition is {flag.spec}, not a bool. Correct the net, or the dtype given with `inputs=`.")
    return flag


def _tensors_among(op: OpContext, names: Collection[str]) -> list[str]:
    inner_ops = (inner for net in op.source.nested_nets for inner in net.walk())
    scopes = {inner.outputs[-1] for inner in inner_ops if inner.type in ("Do", "CreateScope") and inner.outputs}
    return [name for name in dict.fromkeys(names) if name not in scopes]


def _all_write(nets: Sequence[Net], name: str) -> bool:
    return all(name in effects.writes and name not in effects.may_keep for effects in map(net_effects, nets))


def _with_placeholders(op: OpContext, workspace: Workspace, nets: Sequence[Net], names: Sequence[str]) -> Workspace:
    """ONNX needs a value on every path. Where Caffe2 would leave a blob unset, it is an empty tensor."""
    placeholders: dict[str, Blob] = {}
    for net in nets:
        unset = [name for name in names if name not in workspace and name in net_effects(net).writes]
        if not unset:
            continue
        with op.g.subgraph("trial") as trial:
            samples = _read(op, op.run(net, workspace, unset), unset)
        for node in trial:
            disconnect(node)
        empty = [op.g.full([0] * max(len(value.known_shape or ()), 1), 0, value.dtype) for value in _values(samples)]
        placeholders.update(_rewrapped(op, unset, empty, samples, samples))
    return {**workspace, **placeholders}


def _read(op: OpContext, workspace: Workspace, names: Sequence[str]) -> list[_Tensor]:
    inner = replace(op, workspace=workspace)
    return [read_blob(inner, name) for name in names]


def _values(tensors: Sequence[_Tensor]) -> list[Value]:
    return [tensor.integers if isinstance(tensor, Quantized) else tensor for tensor in tensors]


def _rewrapped(
    op: OpContext, names: Sequence[str], values: Sequence[Value], first: Sequence[_Tensor], second: Sequence[_Tensor]
) -> dict[str, Blob]:
    """`values` as blobs, with the Int8 scale that they have on both paths."""
    blobs: dict[str, Blob] = {}
    for name, value, *paths in zip(names, values, first, second, strict=True):
        forms = {replace(path, integers=value) if isinstance(path, Quantized) else value for path in paths}
        if len(forms) > 1:
            raise op.error(f"{name!r} has another Int8 scale on each path. Dequantise it inside the nested nets.")
        blobs[name] = forms.pop()
    return blobs
