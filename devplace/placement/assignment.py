"""The passes that choose each operator's device."""

import warnings
from collections import ChainMap
from dataclasses import replace

from devplace.devices import CPU, Device, FallbackList
from devplace.errors import DevplaceWarning, suggestion
from devplace.net import Model, Net, Op
from devplace.net.copies import COPY_OPS
from devplace.net.fills import is_fill
from devplace.net.versions import effects
from devplace.placement.access import do_bindings, first_accesses
from devplace.placement.boundary import fixed_names, host_inputs, host_outputs
from devplace.placement.contents import Content, Contents, input_contents, join, record_writes
from devplace.placement.ideep import Surroundings
from devplace.placement.kernels import kernels_of
from devplace.placement.limits import obstacle
from devplace.placement.options import device_of, map_model_ops, map_ops, on_device, with_explicit_options
from devplace.placement.request import Request

_CONTROL_FLOW = "control flow is decided on the host"


def assign_devices(model: Model, request: Request) -> Model:
    """Put every operator on the requested device, whether or not it can run there. Copies keep their devices.

    Args:
        model: A Caffe2 model. It is not changed.
        request: What the placement is asked to do.

    Returns:
        The model with an option on each operator, and no copies added.

    Raises:
        DeviceError: Caffe2 has no such kind of device.
    """
    kernels_of(request.device.kind)
    return map_model_ops(
        with_explicit_options(model), lambda op: op if op.type in COPY_OPS else on_device(op, request.device)
    )


def fall_back(model: Model, request: Request) -> Model:
    """Move to the CPU each operator that the fallback list names or that its device cannot run, and note why.

    Args:
        model: A Caffe2 model. It is not changed.
        request: What the placement is asked to do.

    Returns:
        The model with those operators on the CPU, and no copies added.
    """
    model = with_explicit_options(model)
    inputs = host_inputs(model, request)
    walker = _Fallback(model, request, host_outputs(model, inputs))
    contents: Contents = ChainMap()
    init = walker.net(model.init, contents)
    contents.update(dict.fromkeys(inputs, Content.OTHER) | input_contents(model, request))
    placed = replace(model, init=init, net=walker.net(model.net, contents))
    for entry in walker.listed.unmatched:
        hint = suggestion(entry, {label for op in model.net.walk() for label in (op.type, op.name)})
        warnings.warn(f"the fallback entry {entry!r} matches no operator.{hint}", DevplaceWarning, stacklevel=2)
    for op_type in walker.stranded:
        message = f"Caffe2 has no CPU kernel for {op_type}, so it cannot run this net as placed. Edit the operator out."
        warnings.warn(message, DevplaceWarning, stacklevel=2)
    return placed


def place_fills(model: Model, request: Request) -> Model:
    """Fill each weight on the device that reads it first. Inputs, outputs and unread blobs are filled on the host.

    Args:
        model: A Caffe2 model. It is not changed.
        request: What the placement is asked to do.

    Returns:
        The model with its init net's fills moved.
    """
    model = with_explicit_options(model)
    on_host = host_inputs(model, request) | set(model.net.external_outputs) | fixed_names(model.init, model.net)
    wanted = {blob: access.device for blob, access in first_accesses(model.net).items() if blob not in on_host}
    ops = []
    for op in reversed(model.init.ops):
        if is_fill(op) and op.outputs:
            device = wanted.get(op.outputs[0], CPU)
            reason = None if device == CPU else obstacle(op, device.kind, {})
            op = on_device(op, CPU if reason else device, reason)
        for blob in effects(op).writes:
            wanted.pop(blob, None)
        accesses = first_accesses(Net((op,))).items()
        wanted.update((blob, access.device) for blob, access in accesses if access.reads and blob not in on_host)
        ops.append(op)
    return replace(model, init=replace(model.init, ops=tuple(reversed(ops))))


class _Fallback:
    def __init__(self, model: Model, request: Request, outputs: list[str]) -> None:
        self.listed = FallbackList(request.fallback, request.device)
        self.stranded: dict[str, None] = {}
        self._around = Surroundings.of(model, outputs, request.specs if request.device.kind == "ideep" else None)
        self._host = Device("cpu", node=request.device.node)
        # A gradient finds the blobs of its forward pass by name, in a workspace that the two share.
        self._differentiated = {
            op.type.removesuffix("Gradient")
            for op in model.net.walk()
            if op.type == "RecurrentNetworkGradient" or (op.type == "Do" and op.is_gradient_op)
        }

    def net(self, net: Net, contents: Contents) -> Net:
        return replace(net, ops=tuple(self._op(op, contents) for op in net.ops))

    def _op(self, op: Op, contents: Contents) -> Op:
        reason = self.listed.reason(op.type, op.name or next(iter(op.outputs), ""))
        if op.nested_nets:
            return self._holder(op, contents, reason)
        kind = device_of(op).kind
        if kind != "cpu" and op.type not in COPY_OPS:
            reason = reason or obstacle(op, kind, contents, self._around)
            op = on_device(op, self._host, reason) if reason else op
        only_on_gpus = op.type in kernels_of("cuda").kernels and op.type not in kernels_of("cpu").kernels
        if only_on_gpus and device_of(op) == CPU:
            self.stranded[op.type] = None
        record_writes(op, contents)
        return op

    def _holder(self, op: Op, contents: Contents, reason: str | None) -> Op:
        """An operator with nested nets. If it is listed, its nets go to the CPU with it."""
        kind = device_of(op).kind
        if op.type.removesuffix("Gradient") in self._differentiated:
            reason = reason or "shares its workspace with a gradient"
        op = self._nested(op, contents)
        if op.type not in ("If", "While", "Do") and kind != "cpu":
            # Such an operator hands its nets views of its own blobs, so all must be on one device.
            held_back = (f"its {inner.type} is on the CPU" for inner in Net((op,)).walk() if device_of(inner) == CPU)
            reason = reason or obstacle(op, kind, contents) or next(held_back, None)
        elif not reason and kind != "cpu":
            # Their CUDA kernels read the condition through a device pointer.
            return on_device(op, self._host, _CONTROL_FLOW)
        if kind == "cpu" or not reason:
            return op
        inside = f"inside {op.type}, which is on the CPU"
        op = op.map_nets(lambda net: map_ops(net, lambda inner: on_device(inner, self._host, inside)))
        return on_device(op, self._host, reason)

    def _nested(self, op: Op, contents: Contents) -> Op:
        if op.type == "Do":
            bindings = do_bindings(op)
            inside = ChainMap({inner: contents[outer] for outer, inner in bindings.items() if outer in contents})
            op = op.map_nets(lambda net: self.net(net, inside))
            contents.update({outer: inside[inner] for outer, inner in bindings.items() if inner in inside})
            return op
        branches = [] if op.argument("else_net") else [contents.new_child()]

        def visit(net: Net) -> Net:
            branches.append(contents.new_child())
            return self.net(net, branches[-1])

        op = op.map_nets(visit)
        if op.type in ("If", "While"):
            join(contents, branches)
        else:
            contents.update(dict.fromkeys(op.outputs, Content.OTHER))
        return op
