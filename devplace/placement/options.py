"""Reading and setting the device options of operators."""

from collections.abc import Callable
from dataclasses import fields, replace
from functools import lru_cache

from devplace.devices import Device, DeviceOption
from devplace.net import Model, Net, Op
from devplace.net.versions import nested_net

_REASON = "devplace_fallback:"
STEP_NETS = ("step_net", "backward_step_net")


def device_of(op: Op) -> Device:
    """Whose memory the operator uses, by its own option. Call `with_explicit_options` first."""
    return _memory(op.device_option)


def reason_of(op: Op) -> str | None:
    """Why a pass left the operator on the CPU. It travels in the option, so a saved net still explains itself."""
    notes = op.device_option.extra_info if op.device_option else ()
    return next((note.removeprefix(_REASON) for note in notes if note.startswith(_REASON)), None)


def on_device(op: Op, device: Device, reason: str | None = None) -> Op:
    """A copy that runs on `device`. Its seed, its node and the notes of other tools are kept."""
    option = _moved(op.device_option, device, reason)
    return op if option == op.device_option else replace(op, device_option=option)


def map_ops(net: Net, change: Callable[[Op], Op]) -> Net:
    """Change every operator, those of nested nets before the one that holds them."""
    return replace(net, ops=tuple(change(op.map_nets(lambda inner: map_ops(inner, change))) for op in net.ops))


def map_model_ops(model: Model, change: Callable[[Op], Op]) -> Model:
    return replace(model, init=map_ops(model.init, change), net=map_ops(model.net, change))


def with_explicit_options(model: Model) -> Model:
    """The same model with each net's option moved to its operators, and step nets held as nets and not as text."""
    return replace(model, init=_explicit(model.init), net=_explicit(model.net))


def _explicit(net: Net) -> Net:
    ops = []
    for op in net.ops:
        if op.type.startswith("RecurrentNetwork"):
            op = op.with_args(**{name: nested_net(op, name) for name in STEP_NETS})
        if net.device_option is not None:
            op = replace(op, device_option=_merged(net.device_option, op.device_option))
        ops.append(op.map_nets(_explicit))
    return replace(net, ops=tuple(ops), device_option=None)


@lru_cache(maxsize=1024)
def _memory(option: DeviceOption | None) -> Device:
    return replace(Device.from_option(option), node="")


@lru_cache(maxsize=1024)
def _moved(option: DeviceOption | None, device: Device, reason: str | None) -> DeviceOption:
    old, new = option or DeviceOption(), device.to_option()
    notes = [note for note in old.extra_info if not note.startswith(_REASON)]
    return replace(
        old,
        device_type=new.device_type,
        device_id=new.device_id,
        hip_gpu_id=None,
        node_name=new.node_name or old.node_name,
        extra_info=(*notes, _REASON + reason) if reason else tuple(notes),
    )


@lru_cache(maxsize=1024)
def _merged(of_net: DeviceOption, of_op: DeviceOption | None) -> DeviceOption:
    """Caffe2 lays the fields that an operator sets over those of its net."""
    own = {field.name: getattr(of_op or DeviceOption(), field.name) for field in fields(DeviceOption)}
    return replace(of_net, **{name: value for name, value in own.items() if value not in (None, (), b"")})
