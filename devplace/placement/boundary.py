"""The blobs through which a net meets its caller. They keep their names, and live on the host."""

from devplace.net import Model, Net, Op
from devplace.net.fills import is_fill
from devplace.net.layers import layer_weights
from devplace.net.loads import loads_everything
from devplace.net.roles.expectations import expectations
from devplace.net.roles.inputs import find_dummies, is_bare, weight_shapes
from devplace.net.roles.outputs import find_outputs, tensorless_blobs, tensorless_outputs
from devplace.net.roles.training_nets import TrainingNet
from devplace.net.versions import Dataflow, effects, net_effects
from devplace.placement.request import Request

_OBSERVERS = frozenset({"Checkpoint", "Print", "Save", "Summarize"})
_NAMING_OPS = frozenset({"Load", "Save", "Checkpoint"})
_RENAMEABLE_NESTS = frozenset({"If", "While", "Do", "RecurrentNetwork", "RecurrentNetworkGradient"})


def host_inputs(model: Model, request: Request) -> set[str]:
    """What the caller feeds: blobs that nothing writes first, and those for which the init net only has a stand-in."""
    read = net_effects(model.net).reads
    writers = {blob: op for op in model.init.ops for blob in effects(op).writes}
    inputs = {blob for blob in read if blob not in writers or blob in request.inputs or blob in model.value_info}
    fills = {blob: writers[blob] for blob in read if blob in writers and is_fill(writers[blob])}
    parameters = {*layer_weights(model.net), *net_effects(model.net).writes}
    expected = expectations(model.net.ops, weight_shapes(model))
    dummies = find_dummies(model, read, expected, has_input=any(blob not in writers for blob in read))
    inputs.update(dummies.certain, dummies.likely)
    inputs.update(blob for blob, fill in fills.items() if is_bare(fill) and blob not in parameters)
    if not inputs:
        inputs.update(blob for blob in model.net.external_inputs[:1] if blob in fills)
    return inputs


def host_outputs(model: Model, inputs: set[str]) -> list[str]:
    """The declared outputs, or else every result that nothing reads. State that is fed and updated goes back too."""
    unread = _unread(model.net)
    if model.net.external_outputs:
        no_tensors = tensorless_blobs(model.net)
        declared = (blob for blob in model.net.external_outputs if blob not in no_tensors)
        return list(dict.fromkeys([*declared, *find_outputs(model), *(blob for blob in unread if blob in inputs)]))
    state = set(net_effects(model.init).writes).intersection(net_effects(model.net).reads) - inputs
    # An optimizer leaves its step in the gradient's blob, beside the weight that it updates.
    state.update(*(set(op.outputs) & set(op.inputs) for op in model.net.ops if not state.isdisjoint(op.outputs)))
    return [blob for blob in dict.fromkeys(_forward_results(model) + unread) if blob not in state]


def depends_on_names(op: Op) -> bool:
    """Whether the operator's blobs must keep their names: it stores them, or holds a net of unknown meaning."""
    return op.type in _NAMING_OPS or (op.type not in _RENAMEABLE_NESTS and bool(op.nested_nets))


def fixed_names(*nets: Net) -> set[str]:
    """The blobs of the operators that depend on names. A Load of everything may write any weight, on the host."""
    holders = [op for net in nets for op in net.walk() if depends_on_names(op)]
    fixed = {blob for op in Net(tuple(holders)).walk() for blob in effects(op).reads + op.outputs}
    if any(map(loads_everything, holders)):
        fixed.update(*(net_effects(net).reads for net in nets))
        fixed.update(op.outputs[0] for net in nets for op in net.ops if is_fill(op))
    return fixed


def _forward_results(model: Model) -> list[str]:
    """What a training net computes before its gradients: the losses and metrics, and the predictions under them."""
    roles = TrainingNet(model.net.ops, model.weights)
    forward = Net(tuple(roles.ops[position] for position in roles.forward))
    judged = [version.blob for version in roles.predictions()[0]]
    return [*_unread(forward), *judged, *find_outputs(model)] if roles.backward else []


def _unread(net: Net) -> list[str]:
    flow = Dataflow(net.ops)
    unread = []
    for op, versions in zip(net.ops, flow.writes, strict=True):
        finals = (version for version in versions if version == flow.final(version.blob))
        blobs = [v.blob for v in finals if all(net.ops[at].type in _OBSERVERS for at in flow.consumers.get(v, ()))]
        if blobs and op.type in ("If", "While"):
            results = set(op.outputs).union(*map(_unread, op.nested_nets))
            blobs = [blob for blob in blobs if blob in results]
        unread += [blob for blob in blobs if blob not in tensorless_outputs(op)]
    return unread
