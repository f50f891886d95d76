"""Checks where each blob is when it is read. It shares the kernel tables with the passes, and none of their logic."""

from collections import ChainMap
from dataclasses import replace

from devplace.devices import CPU, Device
from devplace.net import Model, Net, Op
from devplace.net.model import require_model
from devplace.net.versions import nested_net
from devplace.placement.kernels import find_kernels

_Places = ChainMap[str, frozenset[Device]]
"""Where each blob may be. There are several answers after branches that disagree."""


def misplaced(model: Model, *, host_boundary: bool = False) -> list[str]:
    """Find each blob that is read on another device than it is on, and each operator with no kernel on its device.

    Args:
        model: A Caffe2 model.
        host_boundary: Inputs are fed on the host, and the declared outputs must end there. Otherwise an input is taken
            to be fed where it is first read.

    Returns:
        A sentence for each fault. The list is empty if Caffe2 can run the net as it is placed.
    """
    require_model(model)
    walk = _Audit(host_boundary)
    places: _Places = ChainMap()
    walk.net(model.init, places)
    after_init = dict(places)
    walk.net(model.net, places)
    for blob in model.net.external_outputs if host_boundary else ():
        for device in places.get(blob, frozenset()) - {CPU}:
            walk.problems[f"the output {blob!r} is left on {device}. Copy it to the CPU."] = None
    # A second run starts with the weights wherever the first one left them.
    walk.net(model.net, ChainMap({blob: places[blob] for blob in after_init}))
    return list(walk.problems)


class _Audit:
    def __init__(self, host_boundary: bool) -> None:
        self.problems: dict[str, None] = {}
        self._host_boundary = host_boundary

    def net(self, net: Net, places: _Places) -> None:
        for op in net.ops:
            device = _device(op, net)
            table = find_kernels(device.kind)
            if device != CPU and table and op.type not in table.kernels and _is_caffe2s(op.type):
                self.problems[f"{op} is on {device}, which has no kernel for it. Move it to the CPU."] = None
            if op.type == "If":
                self._if(op, device, places)
            elif op.type == "While":
                self._while(op, device, places)
            elif op.type == "Do":
                self._do(op, places)
            else:
                self._plain(op, device, places)

    def _expect(self, op: Op, blob: str, allowed: list[Device], places: _Places) -> None:
        if blob not in places:
            places.maps[-1][blob] = frozenset([CPU if self._host_boundary else allowed[0]])
        for device in sorted(places[blob].difference(allowed), key=str):
            verb = "is" if len(places[blob]) == 1 else "may be"
            self.problems[f"{op} reads {blob!r} on {allowed[0]}, but it {verb} on {device}. Copy it first."] = None

    def _plain(self, op: Op, device: Device, places: _Places) -> None:
        table = find_kernels(device.kind)

        def listed(key: str, position: int, count: int) -> bool:
            positions = getattr(table, key, {}).get(op.type, ())
            return position in positions or position - count in positions

        for position, blob in enumerate(op.inputs):
            is_shape = position == 0 and op.type.endswith("Fill") and op.args.get("input_as_shape")
            if is_shape or listed("either_inputs", position, len(op.inputs)) or (table and op.type in table.wrapped):
                allowed = [device, CPU]
            elif listed("host_inputs", position, len(op.inputs)) or op.type == "CopyCPUToMKL":
                allowed = [CPU]
            elif op.type in ("Copy", "CopyOnDeviceLike") or op.type.startswith("NCCL"):
                allowed = [device, *(peer for peer in places.get(blob, ()) if peer.kind == device.kind)]
            else:
                allowed = [device]
            self._expect(op, blob, allowed, places)
            if op.type.startswith("Copy") and not places[blob]:
                self.problems[f"{op} copies {blob!r}, which holds no tensor. Remove the copy."] = None
        if op.type == "RecurrentNetwork":
            self._steps(op, device, places)
        gives_integers = device.kind == "ideep" and op.type == "Cast" and op.args.get("to", 1) not in (1, "float")
        unset = op.type == "Dropout" and op.args.get("is_test")
        for position, blob in enumerate(op.outputs):
            if op.type == "Free" or (unset and position) or (op.type == "RecurrentNetwork" and blob == op.outputs[-1]):
                places[blob] = frozenset()  # No tensor, and so on no device.
            elif gives_integers or listed("host_outputs", position, len(op.outputs)) or op.type == "CopyMKLToCPU":
                places[blob] = frozenset([CPU])
            elif not (op.type.startswith("NCCL") and blob in op.inputs):
                places[blob] = frozenset([CPU if op.type.startswith("Create") else device])

    def _steps(self, op: Op, device: Device, places: _Places) -> None:
        step = places.new_child(dict.fromkeys(op.args.get("link_internal", []), frozenset([device])))
        step[op.args.get("timestep", "timestep")] = frozenset([CPU])
        self.net(nested_net(op, "step_net") or Net(), step)
        for blob in op.args.get("link_internal", []):
            self._expect(op, blob, [device], step)

    def _if(self, op: Op, device: Device, places: _Places) -> None:
        for blob in op.inputs[:1]:
            self._expect(op, blob, [device], places)
        ends = [places.new_child(), places.new_child()]
        for name, end in zip(("then_net", "else_net"), ends, strict=True):
            self.net(nested_net(op, name) or Net(), end)
        for blob in {**ends[0].maps[0], **ends[1].maps[0]}:
            places[blob] = ends[0].get(blob, frozenset()) | ends[1].get(blob, frozenset())

    def _while(self, op: Op, device: Device, places: _Places) -> None:
        for blob in op.inputs[:1]:
            self._expect(op, blob, [device], places)
        while True:
            self.net(nested_net(op, "cond_net") or Net(), turn := places.new_child())
            for blob in op.inputs[:1]:
                self._expect(op, blob, [device], turn)
            at_exit = dict(turn.maps[0])
            self.net(nested_net(op, "loop_net") or Net(), turn)
            grown = {b: new | places[b] for b, new in turn.maps[0].items() if b in places and not new <= places[b]}
            places.update({**{b: new for b, new in turn.maps[0].items() if b not in places}, **grown})
            if not grown:
                places.update(at_exit)
                return

    def _do(self, op: Op, places: _Places) -> None:
        outer = dict(enumerate(op.inputs[:-1] + op.outputs[:-1]))
        pairs = zip(op.args.get("inner_blobs", []), op.args.get("outer_blobs_idx", []), strict=False)
        bound = {inner: outer[index] for inner, index in pairs if index in outer}
        inside: _Places = ChainMap({inner: places[blob] for inner, blob in bound.items() if blob in places})
        self.net(nested_net(op, "net") or Net(), inside)
        places.update({blob: inside[inner] for inner, blob in bound.items() if inner in inside})


def _device(op: Op, net: Net) -> Device:
    own, inherited = op.device_option, net.device_option
    if own and inherited:
        own = replace(
            own,
            device_type=inherited.device_type if own.device_type is None else own.device_type,
            device_id=inherited.device_id if own.device_id is None else own.device_id,
        )
    device = Device.from_option(own or inherited)
    return Device(device.kind, device.index)


def _is_caffe2s(op_type: str) -> bool:
    """False for a user's own operator, of whose kernels nothing is known."""
    return any(table and op_type in table.kernels for table in map(find_kernels, ("cpu", "cuda", "ideep")))
