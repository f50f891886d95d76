"""New nodes and weights for a user's graph, in its own opset and under names that it does not use."""

import numpy as np
import onnx_ir as ir

from devplace.graph import metadata
from devplace.graph.names import Names
from devplace.tensors import Array

# The opset from which each of these takes its axes as an input.
_AXES_AS_INPUT = {"ReduceMean": 18, "ReduceSum": 13, "Unsqueeze": 13}
_WEIGHTS_NEED_NOT_BE_INPUTS = 4


class Additions:
    def __init__(self, model: ir.Model) -> None:
        self.opset = model.opset_imports.get("") or model.opset_imports.get("ai.onnx") or 13
        self._model = model
        self._names: Names[object] = Names()
        for graph in model.graphs():
            values = (*graph.inputs, *graph.initializers.values(), *(value for node in graph for value in node.outputs))
            names = (*(value.name for value in values), *(node.name for node in graph))
            self._names.holders.update((name, model) for name in names if name)

    def fresh_name(self, stem: str) -> str:
        return self._names.take(stem, object())

    def weight(self, name: str, array: Array) -> ir.Value:
        name = self.fresh_name(name)
        value = ir.val(name, const_value=ir.tensor(array, name=name))
        value.type, value.shape = ir.TensorType(ir.DataType.from_numpy(array.dtype)), ir.Shape(array.shape)
        self._model.graph.register_initializer(value)
        if self._model.ir_version < _WEIGHTS_NEED_NOT_BE_INPUTS:
            self._model.graph.inputs.append(value)
        return value

    def node(
        self, op_type: str, inputs: list[ir.Value], name: str, before: ir.Node | None = None, **attributes: object
    ) -> ir.Value:
        """The node goes at the end by default, and on the device of whatever made its first input."""
        if "axes" in attributes and self.opset >= _AXES_AS_INPUT[op_type]:
            inputs = [*inputs, self.weight(f"{name}_axes", np.array(attributes.pop("axes"), np.int64))]
        name = self.fresh_name(name)
        node = ir.node(op_type, inputs, attributes, name=name)  # type: ignore[arg-type]
        node.outputs[0].name = name
        beside = inputs[0].producer() or before
        notes = beside.metadata_props if beside else {}
        node.metadata_props.update({key: notes[key] for key in metadata.PIN_KEYS if key in notes})
        if "ai.onnx" not in self._model.opset_imports:
            self._model.opset_imports[""] = self.opset
        if before is None:
            self._model.graph.append(node)
        else:
            self._model.graph.insert_before(before, node)
        return node.outputs[0]
