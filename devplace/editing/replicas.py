"""Taking one replica out of a data-parallel net, whose blobs start with `gpu_0/`, `gpu_1/` and so on."""

import re
from dataclasses import replace

from devplace.editing.editor import Editor
from devplace.editing.renaming import mentioned_blobs, rename_blobs
from devplace.errors import NetError
from devplace.net import Model, Op
from devplace.net.model import require_model
from devplace.net.roles.training_nets import TrainingNet
from devplace.net.versions import Dataflow, Version

# Caffe2 puts an underscore before the names of partial gradients.
_SCOPE = re.compile(r"_?(?:gpu|cpu|ideep)_([0-9]{1,9})/")


def take_replica(model: Model, index: int = 0, *, keep_scope: bool = False) -> Model:
    """Take the operators and weights of one replica out of a data-parallel net.

    Weights that only another replica has, as in Caffe2's checkpoints, are taken from it. In a training net the
    operators that exchange gradients go, so the replica learns from its own batch alone.

    Args:
        model: A Caffe2 model. It is not changed.
        index: The N of its scope, such as `gpu_N/`.
        keep_scope: Leave the scope in the names.

    Returns:
        That replica, on the device that it had.

    Raises:
        NetError: There is no such replica, or it reads another's results.
    """
    require_model(model)
    scopes = {_replica(blob): _scope(blob) for op in model.net.ops for blob in op.outputs if blob[:1] != "_"}
    found = sorted(number for number in scopes if number is not None)
    if index not in found:
        has = f"Choose one of: {', '.join(map(str, found))}." if found else "No blob starts with gpu_N/ or cpu_N/."
        raise NetError(f"{model.source or 'the net'} has no replica {index}. {has}")
    net = replace(
        model.net,
        ops=_own_ops(model, index),
        external_inputs=tuple(blob for blob in model.net.external_inputs if _replica(blob) in (None, index)),
    )
    flow = Dataflow(net.ops)
    net = replace(net, external_outputs=tuple(blob for blob in net.external_outputs if flow.final(blob).number))
    editor = Editor(replace(model, net=net, init=replace(model.init, ops=_own_init(model, flow.free(), index))))
    if not keep_scope:
        for blob in dict.fromkeys(blob for op in net.ops for blob in mentioned_blobs(op)):
            if _replica(blob) == index:
                editor.rename(blob, editor.fresh_name(blob.replace(_scope(blob).lstrip("_"), "")))
    editor.set_outputs(*(editor.outputs if net.external_outputs else ()))
    return editor.model()


def _own_ops(model: Model, index: int) -> tuple[Op, ...]:
    ops = _without_joined_slices(model.net.ops)
    training = TrainingNet(ops, model.weights)
    flow = training.flow
    own = [all(_replica(blob) in (None, index) for blob in mentioned_blobs(op)) for op in ops]
    for position, op in enumerate(ops):
        if own[position] and op.type in ("Add", "Sum") and position in training.backward:
            # A sum over the replicas, of copies of their gradients or of their norms, keeps this one's terms.
            terms = [v.blob for v in flow.reads[position] if _is_own(flow, own, v) or _has_own_value(flow, own, v)]
            if terms and len(terms) < len(op.inputs):
                op = ops[position] = replace(op, type="Sum", inputs=tuple(terms), arguments=())
                own[position] = op.inputs != op.outputs
                continue
        for version in flow.reads[position] if own[position] else ():
            source = flow.producer.get(version)
            if source is None or own[source]:
                continue
            if not any(_replica(blob) == index for blob in mentioned_blobs(op)):
                own[position] = False  # It belongs to no replica, and sums up them all.
            elif source not in training.backward or not _has_own_value(flow, own, version):
                raise NetError(
                    f"replica {index} cannot stand alone: {op} reads {version.blob!r} from {ops[source]}, which "
                    "involves another replica. Strip the training parts first, with `strip_training=True`."
                )
    return tuple(op for op, is_own in zip(ops, own, strict=True) if is_own)


def _without_joined_slices(ops: tuple[Op, ...]) -> list[Op]:
    """data_parallel_model joins the replicas' sparse gradients, and copies the result over each one's own."""
    joined = {blob for op in ops if op.name == "note:data_parallel_model" for blob in op.outputs}
    return [op for op in ops if joined.isdisjoint((*op.inputs, *op.outputs))]


def _is_own(flow: Dataflow, own: list[bool], version: Version) -> bool:
    return version not in flow.producer or own[flow.producer[version]]


def _has_own_value(flow: Dataflow, own: list[bool], version: Version) -> bool:
    """Whether the replica computed the blob itself before an exchange overwrote it."""
    return any(own[flow.producer[Version(version.blob, number)]] for number in range(1, version.number))


def _own_init(model: Model, free: list[str], index: int) -> tuple[Op, ...]:
    """The init operators that make the `free` blobs. A weight that is copied from a twin takes the twin's fill."""
    ops = list(model.init.ops)
    flow = Dataflow(ops)
    twins = {_unscoped(blob): blob for blob in reversed(flow.written) if _replica(blob) is not None}
    for blob in free:
        version = flow.final(blob)
        if version.number == 0 and _replica(blob) == index:
            version = flow.final(twins.get(_unscoped(blob), blob))
        while (position := flow.producer.get(version)) is not None and _is_copy(ops[position], flow, position):
            version = flow.reads[position][0]
        if position is None or version.blob == blob:
            continue
        old = flow.producer.get(flow.final(blob))
        for needed in flow.needed_for([version]):
            moved = _rescoped(ops[needed], _scope(version.blob), _scope(blob))
            ops.append(moved if old is None else replace(moved, device_option=ops[old].device_option))
    flow = Dataflow(ops)
    return tuple(ops[position] for position in flow.needed_for(map(flow.final, free)))


def _rescoped(op: Op, old: str, new: str) -> Op:
    return rename_blobs(op, lambda blob: blob.replace(old, new))


def _is_copy(op: Op, flow: Dataflow, position: int) -> bool:
    """Whether `op` copies a blob of one replica to the same blob of another."""
    between_twins = len(op.inputs) == len(op.outputs) == 1 and _unscoped(op.inputs[0]) == _unscoped(op.outputs[0])
    return op.type == "Copy" and between_twins and flow.reads[position][0].number > 0


def _replica(blob: str) -> int | None:
    match = _SCOPE.match(blob)
    return int(match[1]) if match else None


def _scope(blob: str) -> str:
    match = _SCOPE.match(blob)
    return match[0] if match else ""


def _unscoped(blob: str) -> str:
    return blob.removeprefix(_scope(blob))
