"""Running parts of a graph on the CPU, to check a conclusion about it on a few samples."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from devplace import tracing
from devplace.runtime.ort import Program
from devplace.tensors import Array
from devplace.training.passes.shapes import as_inputs, large_weights
from devplace.training.passes.stages import part_of


class Probe:
    """`take` gives some of the same few samples as the graph is fed, and `example` is all of them."""

    def __init__(self, take: Callable[[Array], dict[str, Array]], size: int, threads: int | None) -> None:
        self.take, self.size, self._threads = take, size, threads
        self.example = take(np.arange(size))

    def with_first_replaced(self) -> dict[str, Array]:
        return self.take(np.array([self.size - 1, *range(1, self.size)]))

    def of(
        self, model: ir.Model, values: Sequence[ir.Value], weights: Mapping[str, Array] | None = None
    ) -> Callable[[Mapping[str, Array]], dict[str, Array]]:
        """A function from the inputs to these values. `weights` take the place of the model's."""
        part = part_of(model, model.graph.inputs, values)
        for value in [value for value in part.graph.inputs if not value.uses() and not value.is_graph_output()]:
            part.graph.inputs.remove(value)
        given = {name: array for name, array in (weights or {}).items() if name in part.graph.initializers}
        bound = {
            name: np.require(array, requirements=["C", "A"]) for name, array in (large_weights(part) | given).items()
        }
        as_inputs(part, bound)
        with tracing.paused():
            program = Program.of(part, threads=self._threads, spin=False, pooled=True)
        return lambda inputs: program.run(
            {name: bound[name] if name in bound else inputs[name] for name in program.inputs}
        )
