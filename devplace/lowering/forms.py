"""What a lowering pass is: a function that gives one kind of node another form."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

from devplace.graph import Builder, Value
from devplace.tensors import TensorSpec

Function = TypeVar("Function", bound=Callable[..., Any])

ANY_OPERATOR = "*"


class NoFormError(Exception):
    """Raised by a form for a node that the target cannot take. The message is a clause that says why."""


@dataclass(frozen=True)
class Site:
    """A node that is about to be added to the lowered graph.

    Attributes:
        g: The builder, in opset 21. What a form builds with it is lowered in turn, by every other form.
        op_type: The ONNX operator.
        inputs: Its inputs, with None for one that is left out.
        attributes: Its attributes, as Python values.
        results: The type and shape of each output.
        origin: The type of the operator that it was converted from, or an empty text.
        warnings: A form adds a clause here to warn the user, which happens if the outputs need the node.
    """

    g: Builder
    op_type: str
    inputs: Sequence[Value | None]
    attributes: Mapping[str, Any]
    results: Sequence[TensorSpec]
    origin: str = ""
    warnings: list[str] = field(default_factory=list)

    def again(self, *inputs: Any, **changes: Any) -> list[Value]:
        """Build the same operator anew.

        Args:
            *inputs: Its inputs. By default they stay.
            **changes: Attributes to set, or with None to leave out.

        Returns:
            Its outputs.
        """
        attributes = {**self.attributes, **changes}
        return self.g.ops(self.op_type, *(inputs or self.inputs), outputs=len(self.results), **attributes)


Lowered: TypeAlias = Value | Sequence[Value] | None
Form: TypeAlias = Callable[..., Lowered]


@dataclass
class Forms:
    """A table of forms by operator, in the order in which they are tried. `a | b` tries those of `a` first.

    Attributes:
        table: The forms of each operator.
    """

    table: dict[str, list[Form]] = field(default_factory=dict)

    def add(self, *op_types: str) -> Callable[[Function], Function]:
        """Register a form.

        A form takes a `Site` and then the node's inputs. It returns the values that replace the node's outputs, or
        None to leave the node to the next form. It raises `NoFormError` to refuse the model.

        Args:
            *op_types: The ONNX operators that it is for, or `"*"` for all.

        Returns:
            A decorator.
        """

        def register(form: Function) -> Function:
            for op_type in op_types:
                self.table.setdefault(op_type, []).append(form)
            return form

        return register

    def __or__(self, other: "Forms") -> "Forms":
        names = dict.fromkeys([*self.table, *other.table])
        return Forms({name: [*self.table.get(name, ()), *other.table.get(name, ())] for name in names})

    def __getitem__(self, op_type: str) -> list[Form]:
        return [*self.table.get(op_type, ()), *self.table.get(ANY_OPERATOR, ())]
