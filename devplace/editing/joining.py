"""Joining nets into one, each under a name scope."""

from collections.abc import Mapping
from dataclasses import replace

from devplace.editing.editor import Editor
from devplace.editing.renaming import Rename, mentioned_blobs, rename_in_net
from devplace.errors import NetError, UsageError, suggestion
from devplace.net import Model, Net, Op
from devplace.net.model import require_model
from devplace.net.versions import Dataflow


def join(parts: Mapping[str, Model], connect: Mapping[str, str] | None = None) -> Model:
    """Make one model that runs several in order.

    Args:
        parts: Caffe2 models by scope. Each one's names get `scope/` before them, and the scope `""` leaves them alone.
        connect: The blob that feeds each input, by their new names: `{"head/data": "trunk/pool5"}`. Mapping one input
            to another shares it.

    Returns:
        A model with the outputs of all the parts, less the ones that now feed an input.

    Raises:
        NetError: Two parts use one name, or a connection names no input or no earlier blob.
        UsageError: There are no parts.
    """
    if not (isinstance(parts, Mapping) and parts):
        raise UsageError("there is nothing to join. Give the models by scope, such as {'a': first, 'b': second}.")
    scoped = [_under_scope(model, scope) for scope, model in parts.items()]
    owners = _owners(scoped, list(parts))
    copies = _connections(scoped, owners, connect or {})
    fed = {copy.outputs[0] for row in copies for copy in row}
    feeding = {copy.inputs[0] for row in copies[1:] for copy in row}  # The first row only shares inputs.
    net = Net(
        tuple(op for row, part in zip(copies, scoped, strict=True) for op in (*row, *part.net.ops)),
        name="_".join(filter(None, parts)),
        external_outputs=tuple(blob for part in scoped for blob in part.net.external_outputs if blob not in feeding),
    )
    # An input that is now computed needs neither its dummy fill nor its shape.
    init = Net(tuple(op for part in scoped for op in part.init.ops if fed.isdisjoint(op.outputs)))
    value_info = {blob: spec for part in scoped for blob, spec in part.value_info.items() if blob not in fed}
    files = tuple(file for part in scoped for file in part.files)
    editor = Editor(replace(scoped[0], net=net, init=init, value_info=value_info, source="", files=files))
    joints = {id(copy) for row in copies for copy in row}
    editor.remove(*(node for node in editor if id(node.op) in joints))
    editor.set_outputs(*editor.outputs)
    return editor.model()


def _under_scope(model: Model, scope: str) -> Model:
    require_model(model, f"the part {scope!r}")
    prefix = scope and f"{scope.rstrip('/')}/"

    def rename(blob: str) -> str:
        return prefix + blob

    declared = replace(model.net, external_outputs=Editor(model).outputs)
    value_info = {rename(blob): spec for blob, spec in model.value_info.items()}
    return replace(
        model, net=_standalone(declared, rename), init=_standalone(model.init, rename), value_info=value_info
    )


def _standalone(net: Net, rename: Rename) -> Net:
    """The net renamed, with its device on each operator, since the joined net has none of its own."""
    ops = tuple(replace(op, device_option=op.device_option or net.device_option) for op in net.ops)
    return rename_in_net(replace(net, ops=ops), rename)


def _owners(parts: list[Model], scopes: list[str]) -> dict[str, int]:
    owners: dict[str, int] = {}
    for index, part in enumerate(parts):
        for blob in (blob for op in (*part.net.ops, *part.init.ops) for blob in mentioned_blobs(op)):
            if owners.setdefault(blob, index) != index:
                first, second = scopes[owners[blob]], scopes[index]
                raise NetError(f"the parts {first!r} and {second!r} would both have a blob {blob!r}. Change a scope.")
    return owners


def _connections(parts: list[Model], owners: dict[str, int], connect: Mapping[str, str]) -> list[list[Op]]:
    """The Copy operators that go before each part."""
    free = {blob for part in parts for blob in Dataflow(part.net.ops).free()}
    copies: list[list[Op]] = [[] for _ in parts]
    for target, source in connect.items():
        for blob in (target, source):
            if blob not in owners:
                raise NetError(f"no part has a blob {blob!r}. Put its scope before it.{suggestion(blob, owners)}")
        if target not in free:
            raise NetError(f"cannot feed {target!r}: its own net computes it. Cut that net there first.")
        is_result = owners[source] < owners[target] and source in parts[owners[source]].net.external_outputs
        if source in connect and not is_result:
            raise NetError(f"cannot feed {target!r} from {source!r}, which is fed too. Name {connect[source]!r}.")
        if source in free and not is_result:
            place = 0  # Before any part can overwrite the shared input.
        elif owners[source] < owners[target]:
            place = owners[target]
        else:
            raise NetError(f"cannot feed {target!r} from {source!r}, which is computed later. Reorder the parts.")
        copies[place].append(Op.make("Copy", source, target))
    return copies
