"""What a conversion rule is given: the operator, its arguments and the graph being built."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias, TypeVar

from devplace.errors import ConversionError, DevplaceWarning
from devplace.graph import Builder, Size, Value
from devplace.net import Net, Op
from devplace.tensors import Array

T = TypeVar("T", int, float, bool, str)

REQUIRED: Any = object()
_KIND_NAMES = {int: "whole number", float: "number", bool: "flag (0 or 1)", str: "string"}


@dataclass(frozen=True)
class Quantized:
    """One of Caffe2's Int8 tensors: it stands for `scale * (integers - zero_point)`.

    Attributes:
        integers: The stored values.
        scale: The size of one step.
        zero_point: The integer that stands for 0.
    """

    integers: Value
    scale: float
    zero_point: int


class Absent(NamedTuple):
    """A blob with no ONNX value. Reading it is a problem with this reason; an empty one is already reported."""

    reason: str = ""


Blob: TypeAlias = Value | Quantized | Absent
Workspace: TypeAlias = Mapping[str, Blob]


class Options(NamedTuple):
    int8: str = "exact"
    training: bool = False


@dataclass
class OpContext:
    """One operator under conversion. An argument counts as handled once the rule has read it."""

    source: Op
    type: str
    """The operator's type, or the one that a rule file says it converts as."""
    g: Builder
    options: Options
    workspace: Workspace
    """The blobs as they are before the operator."""
    wanted: Collection[str]
    """The blobs that it writes and that the export needs."""
    run: Callable[[Net, Workspace, Collection[str]], Workspace]
    """Converts as much of a nested net as the named blobs need, and gives the workspace after it."""
    handled: set[str] = field(default_factory=set)

    @property
    def output_count(self) -> int:
        """How many outputs the operator has."""
        return len(self.source.outputs)

    def wants(self, output: int) -> bool:
        """Tell whether the export needs an output.

        Args:
            output: Its position.

        Returns:
            False also if the operator does not have it.
        """
        return output < self.output_count and self.source.outputs[output] in self.wanted

    def has(self, name: str) -> bool:
        """Look for an argument, which then counts as handled.

        Args:
            name: Its name.

        Returns:
            Whether the operator has it.
        """
        self.handled.add(name)
        return self.source.argument(name) is not None

    def arg(self, name: str, kind: Callable[[Any], T], default: T = REQUIRED) -> T:
        """Read a single argument.

        Args:
            name: Its name.
            kind: `int`, `float`, `bool` or `str`.
            default: Its value if it is absent. Without one, it is required.

        Returns:
            Its value.

        Raises:
            ConversionError: It is required and absent, or of another kind.
        """
        if not self.has(name):
            fallback: T = self._default(name, default)
            return fallback
        return self._checked(name, kind, self.source.args[name])

    def args(self, name: str, kind: Callable[[Any], T], default: Collection[T] = ()) -> list[T]:
        """Read a repeated argument.

        Args:
            name: Its name.
            kind: `int`, `float`, `bool` or `str`.
            default: Its values if it is absent.

        Returns:
            Its values.

        Raises:
            ConversionError: It is no list, or of another kind.
        """
        if not self.has(name):
            return list(self._default(name, default))
        given = self.source.args[name]
        if not isinstance(given, list):
            raise self.error(f"its argument {name!r} is {given!r:.60}, but must be a list. Correct the net.")
        return [self._checked(name, kind, item) for item in given]

    def known(self, size: Size | str, what: str) -> int:
        """Require a size that the ONNX form depends on.

        Args:
            size: The size.
            what: What the error calls it.

        Returns:
            The size as a number.

        Raises:
            ConversionError: It is dynamic.
        """
        if not isinstance(size, int):
            raise self.error(f"{what} must be known at conversion. Fix the sizes with `inputs=`.")
        return size

    def constant(self, value: Value, what: str) -> Array:
        """Require the content of an input that the ONNX form depends on.

        Args:
            value: The input.
            what: What the error calls it.

        Returns:
            Its content.

        Raises:
            ConversionError: It is only known at run time.
        """
        if value.constant is None:
            raise self.error(f"{what} must be known at conversion. Fill that blob in the init net.")
        return value.constant

    def error(self, message: str) -> ConversionError:
        """Make an error that names the operator.

        Args:
            message: What is wrong, and then what to do.

        Returns:
            The error to raise.
        """
        return ConversionError(f"{self.source}: {message}")

    def warn(self, message: str) -> None:
        """Give a warning that names the operator's type.

        Args:
            message: What the user should know.
        """
        warnings.warn(f"{self.source.type}: {message}", DevplaceWarning, stacklevel=2)

    def _default(self, name: str, default: Any) -> Any:
        if default is REQUIRED:
            raise self.error(f"it lacks the argument {name!r}. Add it to the net.")
        return default

    def _checked(self, name: str, kind: Callable[[Any], T], given: object) -> T:
        expected: Any = kind
        is_number = isinstance(given, int) or (isinstance(given, float) and (expected is float or given.is_integer()))
        if not (isinstance(given, str) if expected is str else is_number):
            raise self.error(
                f"its argument {name!r} has {given!r:.60}, not a {_KIND_NAMES[expected]}. Correct the net."
            )
        return kind(given)
