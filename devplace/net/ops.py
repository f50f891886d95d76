"""Caffe2's nets, operators and arguments, as immutable values. Change them with `dataclasses.replace`.

Each keeps the protobuf fields that devplace does not model in `other_fields`, so that saving loses nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from devplace.devices.option import DeviceOption
from devplace.errors import NetError
from devplace.tensors import Array


@dataclass(frozen=True, slots=True, eq=False)
class Argument:
    """A named value. The fields are Caffe2's, and one of them is normally set. The arrays may be views of a file.

    Attributes:
        name: What the operator calls it.
        f: A float.
        i: An integer.
        s: A string, as bytes.
        floats: A float32 array.
        ints: An int64 array.
        strings: Several strings, as bytes.
        n: A nested net.
        nets: Several nested nets.
        other_fields: The protobuf fields that devplace does not model, kept so that saving loses nothing.
    """

    name: str
    f: float | None = None
    i: int | None = None
    s: bytes | None = None
    floats: Array | None = None
    ints: Array | None = None
    strings: tuple[bytes, ...] = ()
    n: Net | None = None
    nets: tuple[Net, ...] = ()
    other_fields: bytes = b""

    @classmethod
    def of(cls, name: str, value: object) -> Argument:
        """Store a value in the field that fits it.

        Args:
            name: The argument's name.
            value: A number, a string, a net, or a sequence or array of one of these.

        Returns:
            The argument.

        Raises:
            NetError: No field can hold the value.
        """
        if isinstance(value, int | float | np.number | np.bool_) and (single := _numbers([value])) is not None:
            return cls(name, f=single.item()) if single.dtype.kind == "f" else cls(name, i=single.item())
        if isinstance(value, str | bytes):
            return cls(name, s=_encode(value))
        if isinstance(value, Net):
            return cls(name, n=value)
        if isinstance(value, list | tuple) and all(isinstance(item, str | bytes) for item in value):
            return cls(name, strings=tuple(map(_encode, value)))
        if isinstance(value, list | tuple) and all(isinstance(item, Net) for item in value):
            return cls(name, nets=tuple(value))
        if isinstance(value, list | tuple | range | np.ndarray) and (flat := _numbers(value)) is not None:
            if flat.size == 0:
                return cls(name)
            return cls(name, floats=flat) if flat.dtype.kind == "f" else cls(name, ints=flat)
        raise NetError(
            f"the argument {name!r} cannot hold {value!r}. Give a number, a string, a net or a list of them."
        )

    @property
    def value(self) -> Any:
        """The content as a Python value: a number, a string (bytes if it is not UTF-8), a net, or a list."""
        for single in (self.i, self.f, self.n):
            if single is not None:
                return single
        if self.s is not None:
            return _decode(self.s)
        for array in (self.ints, self.floats):
            if array is not None:
                return array.tolist()
        return [*map(_decode, self.strings), *self.nets]

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Argument)
            and self._plain_fields() == other._plain_fields()
            and _same_bits(self.floats, other.floats)
            and _same_bits(self.ints, other.ints)
        )

    def __hash__(self) -> int:
        return hash(self._plain_fields())

    def _plain_fields(self) -> tuple[object, ...]:
        # repr makes NaN equal to itself.
        return self.name, repr(self.f), self.i, self.s, self.strings, self.n, self.nets, self.other_fields


@dataclass(frozen=True, slots=True)
class Op:
    """One operator. `Op.make` is the short way to write one.

    Attributes:
        type: Such as `Conv`.
        inputs: The blobs that it reads.
        outputs: The blobs that it writes.
        arguments: Its settings. `args` gives them as Python values.
        name: Its own name, which is mostly empty.
        engine: The implementation that Caffe2 should prefer.
        device_option: Where it runs. Without one it takes its net's.
        control_inputs: Blobs that must be written before it runs.
        is_gradient_op: Whether it belongs to a backward pass.
        other_fields: The protobuf fields that devplace does not model, kept so that saving loses nothing.
    """

    type: str
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    arguments: tuple[Argument, ...] = ()
    name: str = ""
    engine: str = ""
    device_option: DeviceOption | None = None
    control_inputs: tuple[str, ...] = ()
    is_gradient_op: bool = False
    other_fields: bytes = field(default=b"", repr=False)

    @classmethod
    def make(cls, type: str, inputs: str | Sequence[str], outputs: str | Sequence[str], /, **args: object) -> Op:
        """Make an operator, as in `Op.make("Conv", ["x", "w"], "y", kernel=3)`.

        Args:
            type: Caffe2's type.
            inputs: One blob's name, or several.
            outputs: One blob's name, or several.
            **args: Its arguments: numbers, strings, nets or lists of them.

        Returns:
            The operator.

        Raises:
            NetError: An argument cannot be stored.
        """
        return cls(type, _names(inputs), _names(outputs), tuple(Argument.of(*item) for item in args.items()))

    @property
    def args(self) -> Mapping[str, Any]:
        """The arguments as Python values, each converted when it is read."""
        return _ArgumentValues({argument.name: argument for argument in self.arguments})

    def argument(self, name: str) -> Argument | None:
        """Look up an argument as it is stored.

        Args:
            name: The argument's name.

        Returns:
            The last of that name, or None.
        """
        return next((argument for argument in reversed(self.arguments) if argument.name == name), None)

    def with_args(self, **args: object) -> Op:
        """Set or drop arguments.

        Args:
            **args: The new values by name. None drops an argument.

        Returns:
            A changed copy.

        Raises:
            NetError: A value cannot be stored.
        """
        changed = {name: Argument.of(name, value) for name, value in args.items() if value is not None}
        kept = [changed.get(old.name, old) for old in self.arguments if old.name in changed or old.name not in args]
        added = [new for name, new in changed.items() if self.argument(name) is None]
        return replace(self, arguments=(*kept, *added))

    @property
    def nested_nets(self) -> tuple[Net, ...]:
        """The nets that its arguments hold, such as the branches of an If."""
        return tuple(net for argument in self.arguments for net in (argument.n, *argument.nets) if net is not None)

    def map_nets(self, change: Callable[[Net], Net]) -> Op:
        """Change each directly nested net.

        Args:
            change: Gives the new net for an old one.

        Returns:
            A changed copy.
        """
        if not self.nested_nets:
            return self
        arguments = (
            replace(old, n=None if old.n is None else change(old.n), nets=tuple(map(change, old.nets)))
            for old in self.arguments
        )
        return replace(self, arguments=tuple(arguments))

    def __str__(self) -> str:
        """How messages name an operator. Most have no name, so its outputs identify it."""
        name = f" {self.name!r}" if self.name else ""
        more = ", ..." if len(self.outputs) > 3 else ""
        return f"{self.type}{name} (writes {', '.join(map(repr, self.outputs[:3])) or 'nothing'}{more})"


@dataclass(frozen=True, slots=True)
class Net:
    """Operators that run in order, over blobs that they find by name.

    Attributes:
        ops: The operators.
        name: The net's name.
        external_inputs: The blobs that it declares it reads, weights included.
        external_outputs: The blobs that it declares as its results.
        device_option: The device of the operators that have none.
        arguments: The net's own settings.
        other_fields: The protobuf fields that devplace does not model, kept so that saving loses nothing.
    """

    ops: tuple[Op, ...] = ()
    name: str = ""
    external_inputs: tuple[str, ...] = ()
    external_outputs: tuple[str, ...] = ()
    device_option: DeviceOption | None = None
    arguments: tuple[Argument, ...] = ()
    other_fields: bytes = field(default=b"", repr=False)

    def walk(self) -> Iterator[Op]:
        """Go through all the operators.

        Yields:
            Each operator, and after it those of its nested nets.
        """
        for op in self.ops:
            yield op
            for net in op.nested_nets:
                yield from net.walk()


class _ArgumentValues(Mapping[str, Any]):
    def __init__(self, arguments: dict[str, Argument]) -> None:
        self._arguments = arguments

    def __getitem__(self, name: str) -> Any:
        return self._arguments[name].value

    def __contains__(self, name: object) -> bool:
        return name in self._arguments

    def __iter__(self) -> Iterator[str]:
        return iter(self._arguments)

    def __len__(self) -> int:
        return len(self._arguments)

    def __repr__(self) -> str:
        return repr(dict(self))


def _numbers(values: object) -> Array | None:
    """A flat, read-only float32 or int64 array; None if neither can hold the values."""
    try:
        array = np.asarray(values)
    except ValueError:
        return None
    if array.size and (array.dtype.kind not in "fiub" or (array.dtype == np.uint64 and array.max() >= 2**63)):
        return None
    try:
        with np.errstate(over="raise", invalid="ignore"):
            flat = array.astype(np.float32 if array.dtype.kind == "f" else np.int64, copy=False).reshape(-1)
    except FloatingPointError:
        return None
    # A caller's array is copied, or their later writes would change this value.
    if np.may_share_memory(flat, array) and _can_change(array):
        flat = flat.copy()
    flat.flags.writeable = False
    return flat


def _can_change(array: Array) -> bool:
    if array.flags.writeable or array.base is None:
        return array.flags.writeable
    if isinstance(array.base, np.ndarray):
        return _can_change(array.base)
    return not (isinstance(array.base, bytes) or (isinstance(array.base, memoryview) and array.base.readonly))


def _names(names: str | Sequence[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def _encode(text: str | bytes) -> bytes:
    return text.encode() if isinstance(text, str) else text


def _decode(content: bytes) -> str | bytes:
    try:
        return content.decode()
    except UnicodeDecodeError:
        return content


def _same_bits(first: Array | None, second: Array | None) -> bool:
    if first is None or second is None or first is second:
        return first is second
    return np.array_equal(first.view(f"u{first.itemsize}"), second.view(f"u{second.itemsize}"))
