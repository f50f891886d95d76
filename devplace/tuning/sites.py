"""What a form sees of the node that it rewrites, and of the nodes before it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import onnx_ir as ir

from devplace.graph import Value
from devplace.tensors import Array, Dim
from devplace.tuning.kernel_nodes import kernel, node_of

TO_LAST, TO_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)


class Successor(NamedTuple):
    """What takes the place of a value."""

    value: Value
    is_channels_last: bool = False
    """It is an image with its channels last, where the old value has them second."""
    is_own: bool = True
    """It stands for that value alone, so the kernel that writes it may take over the work of its only reader."""

    def plain(self) -> Value:
        return self.value.transpose(*TO_FIRST) if self.is_channels_last else self.value


@dataclass
class Findings:
    threads: int
    successors: dict[ir.Value, Successor] = field(default_factory=dict)
    curves: dict[ir.Value, tuple[Value, Array]] = field(default_factory=dict)
    """For a value that is a smooth function of each element of another: that other, and samples of the function."""


@dataclass(frozen=True)
class NodeSite:
    node: ir.Node
    y: Value
    findings: Findings

    def kernel(
        self, op_type: str, inputs: Sequence[Value | None], shapes: Sequence[Sequence[Dim]], **settings: Any
    ) -> list[Value]:
        return kernel(op_type, inputs, shapes, threads=self.findings.threads, **settings)

    def is_channels_last(self, x: Value | None) -> bool:
        """Whether `x` is to be had that way with no work."""
        return x is not None and x.ir in self.findings.successors and self.findings.successors[x.ir].is_channels_last

    def plain(self, x: Value) -> Value:
        return self.findings.successors[x.ir].plain() if x.ir in self.findings.successors else x

    def channels_last(self, x: Value) -> Value:
        """An image, or an operand that broadcasts against one."""
        x = self.plain(x)
        return x.unsqueeze(*range(4 - x.rank)).transpose(*TO_LAST) if x.rank else x

    def laid_out(self, x: Value, is_channels_last: bool) -> Value:
        return self.channels_last(x) if is_channels_last else self.plain(x)

    @property
    def last_shape(self) -> list[Dim]:
        """Of the node's output, with its channels last."""
        return [self.y.shape[axis] for axis in TO_LAST]

    def open_kernel(self, x: Value) -> tuple[Successor, ir.Node] | None:
        """The node that now writes `x`, if this site is all that reads it."""
        successor = self.findings.successors.get(x.ir)
        if successor is None or not successor.is_own or not is_read_once(x):
            return None
        return successor, node_of(successor.value)


def is_read_once(x: Value) -> bool:
    return len(x.ir.uses()) == 1 and not x.ir.is_graph_output()


def is_image(x: Value) -> bool:
    """With a fixed number of channels, and not empty by its shape."""
    sizes = x.known_shape or ()
    return len(sizes) == 4 and isinstance(sizes[1], int) and 0 not in sizes[1:]
