"""Putting a few nodes into the middle of a graph of any opset, or of one of its subgraphs."""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from devplace.graph.names import Names
from devplace.graph.nodes import lineage


class Splicer:
    """New values have no types until shapes are inferred again."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._names: Names[object] = Names()
        self._names.holders.update(ir.convenience.create_value_mapping(model.graph))

    def fresh(self, name: str) -> str:
        return self._names.take(name, object())

    def initializer(self, name: str, content: ArrayLike) -> ir.Value:
        """It gets `name`, with a number behind it if that is taken."""
        tensor = ir.Tensor(np.asarray(content), name=self.fresh(name))
        value = ir.val(tensor.name, tensor.dtype, tensor.shape, const_value=tensor)
        self._model.graph.register_initializer(value)
        if self._model.ir_version < 4:  # Until then, every initializer had to be an input too.
            self._model.graph.inputs.append(value)
        return value

    def before(self, anchor: ir.Node, op_type: str, *inputs: ir.Value | ArrayLike, **attributes: Any) -> ir.Value:
        """The output of a new node in front of `anchor`, from which it inherits its source and its pin."""
        name = self.fresh(f"{anchor.name or anchor.outputs[0].name}/{op_type}")
        values = [each if isinstance(each, ir.Value) else self.initializer(f"{name}/operand", each) for each in inputs]
        node = ir.node(op_type, values, attributes, name=name, metadata_props=lineage(anchor))
        node.outputs[0].name = name
        anchor.prepend(node)
        return node.outputs[0]

    def reopen(self, node: ir.Node, index: int = 0) -> ir.Node:
        """An Identity behind `node` that takes over an output. Splice in front of it, and set its input."""
        old = node.outputs[index]
        name, old.name = old.name, self.fresh(f"{old.name}/inner")
        end = ir.node("Identity", [None], name=self.fresh(f"{name}/end"), metadata_props=lineage(node))
        new = end.outputs[0]
        new.name, new.type, new.shape = name, old.type, old.shape
        node.append(end)
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        end.replace_input_with(0, old)
        return end
