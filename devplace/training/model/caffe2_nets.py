"""The changes to a Caffe2 model before it trains, and after."""

import re
import warnings
from collections.abc import Mapping
from dataclasses import replace

from devplace.editing import take_replica
from devplace.errors import DevplaceWarning, NetError
from devplace.net import Model, Op, fills
from devplace.net.copies import originals
from devplace.net.roles.training_nets import is_backward
from devplace.tensors import Array

_REPLICA = re.compile(r"(?:gpu|cpu|ideep)_([0-9]{1,9})/")
_BLIND = ("ConstantFill", "Shape")  # To the values of their inputs.


def one_replica(model: Model, blob: str | None) -> tuple[Model, int]:
    """Of a training net from data_parallel_model, the replica that has `blob` or the first, and how many there are."""
    written = {name for op in model.net.ops for name in op.outputs}
    found = sorted({int(match[1]) for match in map(_REPLICA.match, written) if match})
    named = _REPLICA.match(blob or "")
    if len(found) < 2 or not any(map(is_backward, model.net.ops)) or (blob in written and not named):
        return model, 1
    index = int(named[1]) if named and blob in written else found[0]
    try:
        replica = take_replica(model, index, keep_scope=True)
    except NetError:
        return model, 1  # Its devices hold parts of one net, not copies of it.
    message = (
        f"{model.source or 'the net'} has {len(found)} replicas, of which number {index} trains on the whole batch and "
        f"is saved. Ranks take the place of the others: `ranks={len(found)}` splits the batch as the net did."
    )
    warnings.warn(message, DevplaceWarning, stacklevel=2)
    return replace(replica, source=model.source, files=model.files), len(found)


def with_shared_states(model: Model) -> Model:
    """An initial state that the init net repeats for each sample, as the one row that serves any number of them."""
    written, rows = {blob for op in model.net.ops for blob in op.outputs}, {}
    for op in (op for op in model.net.ops if op.type == "RecurrentNetwork"):
        for place, blob in enumerate(op.inputs):
            if (
                place in op.args.get("initial_recurrent_state_ids", ())
                and blob in model.weights
                and blob not in written
            ):
                state = model.weights[blob]
                if state.ndim > 1 and state.size > state.shape[-1] and (state == state[(0,) * (state.ndim - 1)]).all():
                    rows[blob] = state[(0,) * (state.ndim - 1)]
    return model.with_weights(rows) if rows else model


def with_trained_weights(model: Model, weights: Mapping[str, Array], copies: Mapping[str, str]) -> Model:
    """All other blobs of the init net keep the values that they had in training, but `copies` follow their weights."""
    model = _without_random_fills(model)
    reads = (op for op in model.init.ops if op.type not in _BLIND and not copies.keys() & op.outputs)
    read = {copies.get(blob, blob) for op in reads for blob in op.inputs} | (
        originals(model.init).keys() - copies.keys()
    )
    model = model.with_weights({name: array for name, array in weights.items() if name not in read})
    # The init net makes other blobs of these, so their old values stay until it has.
    devices = {blob: op.device_option for op in model.init.ops for blob in op.outputs}
    late = [
        replace(op, device_option=device)
        for blob, device in devices.items()
        if (name := copies.get(blob, blob)) in read and name in weights
        for op in fills.fill_ops(blob, weights[name])
    ]
    return replace(model, init=replace(model.init, ops=(*model.init.ops, *late)))


def _without_random_fills(model: Model) -> Model:
    """The rest was trained beside the values that these gave, and a later run of the init net would draw others."""
    ops: list[Op] = []
    for position, op in enumerate(model.init.ops):
        if fills.is_fill(op) and fills.is_random(op):
            given = fills.fill_ops(op.outputs[0], model.filled(position))
            ops += (replace(each, device_option=op.device_option) for each in given)
        else:
            ops.append(op)
    return replace(model, init=replace(model.init, ops=tuple(ops)))
