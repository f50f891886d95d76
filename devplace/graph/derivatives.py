"""What a gradient rule sees. It lies below both `autodiff` and the rewrites that bring rules of their own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import onnx_ir as ir

from devplace.errors import GraphError
from devplace.graph import metadata
from devplace.graph.value import Value

if TYPE_CHECKING:
    from devplace.graph.builder import Builder

Gradients = Sequence[Value | None]
"""One for each input of a node. None, or no entry, stands for no gradient."""

Rule = Callable[..., Gradients]
"""Called as `rule(step, *inputs, **attributes)`. The outer values that a subgraph reads count as further inputs."""

_OWN_RULE = "devplace.gradient_rule"

# Their slope is infinite at the edge of their domain, which is where Relu or Clip before them puts values.
_STEEP = ("Acos", "Acosh", "Asin", "Atanh", "Log", "Pow", "Sqrt")


@dataclass(frozen=True)
class Step:
    """One forward node on the way back, as a gradient rule sees it.

    Attributes:
        g: The builder that gradient nodes are added with.
        node: The forward node.
        gradients: The gradient of each of its outputs, or None where the result does not depend on that.
        needed: For each input, whether its gradient is asked for. Others may be built all the same, and are removed.
    """

    g: Builder
    node: ir.Node
    gradients: Gradients
    needed: Sequence[bool]

    @property
    def y(self) -> Value:
        """The node's first output."""
        return self.g.wrap(self.node.outputs[0])

    @property
    def dy(self) -> Value:
        """The gradient of the first output. It raises GraphError if another has one, which would be lost."""
        first, *others = self.gradients
        if first is None or any(other is not None for other in others):
            raise GraphError("only its first output has a gradient. Freeze the weights before it")
        return first


def may_be_infinite(value: ir.Value) -> bool:
    """Whether its gradient may be."""
    return any(node.op_type in _STEEP for node in value.consumers())


def shares_ties(step: Step) -> bool:
    """Whether equal maxima divide a gradient. In a converted net each gets all of it, as where the net came from."""
    return step.g.model.producer_name != "devplace" or metadata.SOURCE_TYPE not in step.node.metadata_props


def without_empty_rows(step: Step) -> tuple[Value, Value]:
    """Softmax's output and its gradient. A row of -inf gives NaN, which counts as 0 where the graph replaces it."""
    g, y, dy = step.g, step.y, step.dy
    replacements = [node for node in y.ir.consumers() if node.op_type == "Where" and node.inputs[0] is not y.ir]
    for node in replacements:
        test, fill = (g.wrap(value) for value in node.inputs[:2] if value is not None)
        tester, chooser = test.ir.producer(), dy.ir.producer()
        is_nan_test = tester is not None and tester.op_type == "IsNaN" and tester.inputs[0] is y.ir
        if is_nan_test and fill.constant is not None and not fill.constant.any() and fill.rank <= y.rank:
            # PyTorch's exporters write this. Its result is at hand, and its zeros do the work of its own gradient.
            is_its_own = chooser is not None and chooser.op_type == "Where" and chooser.inputs[0] is test.ir
            kept = chooser.inputs[2] if chooser is not None and is_its_own else None
            if (result := g.wrap(node.outputs[0])).known_shape == y.known_shape:
                return result, dy if kept is None else g.wrap(kept)
    cast = [node.outputs[0] for node in y.ir.consumers() if node.op_type in ("Cast", "Identity")]
    if replacements or any(node.op_type == "Where" for value in cast for node in value.consumers()):
        return g.where(g.op("IsNaN", y), 0, y), dy
    return y, dy


def attach_rule(value: Value, rule: Rule) -> Value:
    """Give the node that makes `value` a rule of its own, in place of its operator's. Files do not keep it."""
    if (node := value.ir.producer()) is not None:
        node.meta[_OWN_RULE] = rule
    return value


def attached_rule(node: ir.Node) -> Rule | None:
    rule: Rule | None = node.meta.get(_OWN_RULE)
    return rule
