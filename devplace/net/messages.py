"""Between protobuf messages and `Net`, `Op` and `Argument`, with nothing lost either way."""

from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from devplace import wire
from devplace.devices.option import DeviceOption
from devplace.errors import FileError, NetError
from devplace.net import limits
from devplace.net.counting import holds_too_many, is_too_deep
from devplace.net.ops import Argument, Net, Op
from devplace.net.schema import ARG_FLOATS, Message
from devplace.tensors import Array

_OP_FIELDS = {
    "type": "type",
    "input": "inputs",
    "output": "outputs",
    "arg": "arguments",
    "name": "name",
    "engine": "engine",
    "device_option": "device_option",
    "control_input": "control_inputs",
    "is_gradient_op": "is_gradient_op",
}
_NET_FIELDS = {
    "op": "ops",
    "name": "name",
    "external_input": "external_inputs",
    "external_output": "external_outputs",
    "device_option": "device_option",
    "arg": "arguments",
}
_ARGUMENT_FIELDS = {name: name for name in ("name", "f", "i", "s", "floats", "ints", "strings", "n", "nets")}
_OPTION_FIELDS = {
    name: name
    for name in ("device_type", "device_id", "random_seed", "node_name", "numa_node_id", "hip_gpu_id", "extra_info")
}
_FIELDS: dict[type, dict[str, str]] = {
    Net: _NET_FIELDS,
    Op: _OP_FIELDS,
    Argument: _ARGUMENT_FIELDS,
    DeviceOption: _OPTION_FIELDS,
}
"""For each value type, the attribute that holds each protobuf field."""

_NAME_LISTS = {"input", "output", "control_input", "external_input", "external_output", "extra_info"}
# These attributes cannot tell an empty value from an absent one, so an empty one stays among the other fields.
_NEVER_NONE = {"name", "type", "engine", "is_gradient_op"}


class MessageReader:
    """Turns the messages of one file into values, within the limits. It empties the messages that it is given."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._parts = 0

    def parse(self, message_class: Any, content: bytes) -> Message:
        if holds_too_many(content, message_class.DESCRIPTOR):
            raise too_many_parts(self._what)
        try:
            return message_class.FromString(content)
        except DecodeError:
            if is_too_deep(content, message_class.DESCRIPTOR):
                raise too_deep(self._what) from None
            raise

    def net(self, message: Message, depth: int = 0) -> Net:
        if depth > limits.MAX_NESTING:
            raise too_deep(self._what)
        return Net(**self._attributes(message, _NET_FIELDS, depth))

    def op(self, message: Message, depth: int = 0) -> Op:
        return Op(**{"type": "", **self._attributes(message, _OP_FIELDS, depth)})

    def _argument(self, message: Message, depth: int) -> Argument:
        return Argument(**{"name": "", **self._attributes(message, _ARGUMENT_FIELDS, depth)})

    def _attributes(self, message: Message, names: dict[str, str], depth: int) -> dict[str, Any]:
        attributes = {}
        for field, content in message.ListFields():
            name = field.name
            if name in names and (content or name not in _NEVER_NONE):
                attributes[names[name]] = self._value(name, content, depth)
                message.ClearField(name)
        attributes["other_fields"] = message.SerializePartialToString()
        return attributes

    def _value(self, name: str, content: Any, depth: int) -> object:
        if name in ("name", "type", "engine", "node_name"):
            return self._text(content)
        if name in _NAME_LISTS:
            return tuple(map(self._text, content))
        if name in ("op", "arg", "nets"):
            self.count(len(content))
            read = self.op if name == "op" else self._argument if name == "arg" else self.net
            return tuple(read(item, depth + (name == "nets")) for item in content)
        if name in ("ints", "floats"):
            return read_only(np.array(content, np.int64 if name == "ints" else np.float32))
        if name == "n":
            return self.net(content, depth + 1)
        if name == "device_option":
            return DeviceOption(**self._attributes(content, _OPTION_FIELDS, depth))
        return tuple(content) if name == "strings" else content

    def _text(self, content: str | bytes) -> str:
        if isinstance(content, bytes):
            raise FileError(
                f"{self._what} is damaged or in another encoding: the name {content[:40]!r} is not UTF-8. "
                "Download it again, or export it with UTF-8 names."
            )
        return content

    def count(self, parts: int) -> None:
        self._parts += parts
        if self._parts > limits.MAX_PARTS:
            raise too_many_parts(self._what)


def too_deep(what: str) -> FileError:
    return FileError(f"{what} nests nets more than {limits.MAX_NESTING} deep, which is the limit. Flatten the net.")


def too_many_parts(what: str) -> FileError:
    return FileError(
        f"{what} has more than {limits.MAX_PARTS:,} operators and arguments, which is the limit. Split the net."
    )


def read_only(array: Array) -> Array:
    array.flags.writeable = False
    return array


def to_message(value: Net | Op | Argument | DeviceOption, message: Message) -> Message:
    """Fill the empty `message` from `value`, and return it."""
    message.MergeFromString(value.other_fields)
    for name, attribute in _FIELDS[type(value)].items():
        content = getattr(value, attribute)
        try:
            if name == "floats" and content is not None:
                # As a packed list, since Python's floats would change the bits of some NaNs.
                message.MergeFromString(wire.header(ARG_FLOATS, 4 * content.size) + content.astype("<f4").tobytes())
            elif isinstance(content, np.ndarray):
                getattr(message, name).extend(content.tolist())
            elif content is None or (not content and (name in _NEVER_NONE or content == ())):
                continue
            elif name in ("op", "arg", "nets"):
                for item in content:
                    to_message(item, getattr(message, name).add())
            elif name in ("n", "device_option"):
                to_message(content, getattr(message, name)).SetInParent()
            elif name in _NAME_LISTS or name == "strings":
                getattr(message, name).extend(content)
            else:
                setattr(message, name, content)
        except (TypeError, ValueError) as error:
            raise NetError(f"a net's file cannot hold {attribute}={content!r:.200}: {error}. Change it.") from error
    return message
