"""Copying a model into a new builder, which offers each node to the forms before it adds it."""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

from devplace.errors import GraphError
from devplace.graph import Builder, Value, metadata
from devplace.graph.cleanup import subgraphs
from devplace.graph.nodes import operator_of
from devplace.lowering.forms import Form, Forms, NoFormError, Site
from devplace.tensors import Dim, TensorSpec


class Remarks(NamedTuple):
    """Each clause that a form raised or warned with, and the first node that it is about."""

    refusals: dict[str, ir.Node]
    warnings: dict[str, ir.Node]


def rebuild(model: ir.Model, forms: Forms) -> tuple[ir.Model, Remarks]:
    """A copy of an opset 21 model in which the forms have had their say."""
    g = Rebuilder(model.graph.name or "main", forms)
    g.copy_graph(model.graph)
    result = g.finish()
    for name in ("producer_name", "producer_version", "domain", "model_version", "doc_string"):
        setattr(result, name, getattr(model, name))
    result.metadata_props.update(model.metadata_props)
    result.opset_imports.update(model.opset_imports)
    remarks = Remarks({}, {})
    for node in result.graph.all_nodes():
        for is_refusal, clause, subject in g.remarks.get(node, ()):
            (remarks.refusals if is_refusal else remarks.warnings).setdefault(clause, subject or node)
    return result, remarks


class Rebuilder(Builder):
    def __init__(self, name: str, forms: Forms) -> None:
        super().__init__(name)
        self.remarks: dict[ir.Node | None, list[tuple[bool, str, ir.Node | None]]] = {}
        """A refused node is built all the same, as the outputs may turn out not to need it."""
        self._forms = forms
        self._busy: list[tuple[Form, str]] = []
        self._copies: dict[ir.Value, ir.Value] = {}
        self._subject: ir.Node | None = None

    def node(
        self, op_type: str, inputs: Sequence[Value | None], attributes: Sequence[ir.Attr], specs: Sequence[TensorSpec]
    ) -> list[Value]:
        settings = {attribute.name: _plain(attribute) for attribute in attributes}
        site = Site(self, op_type, inputs, settings, specs, self._annotations.get(metadata.SOURCE_TYPE, ""))
        refusals = []
        try:
            results = self._lowered(site)
        except (NoFormError, GraphError) as error:
            results, refusals = None, [str(error)]
        results = results or super().node(op_type, inputs, attributes, specs)
        for is_refusal, clauses in ((True, refusals), (False, site.warnings)):
            for clause in clauses:
                self.remarks.setdefault(results[0].ir.producer(), []).append((is_refusal, clause, self._subject))
        return results

    def _lowered(self, site: Site) -> list[Value] | None:
        for form in self._forms[site.op_type]:
            if (form, site.op_type) not in self._busy:
                self._busy.append((form, site.op_type))
                try:
                    results = form(site, *site.inputs)
                finally:
                    self._busy.pop()
                if results is not None:
                    values = [results] if isinstance(results, Value) else results
                    return [self._refined(value, spec.shape) for value, spec in zip(values, site.results, strict=False)]
        return None

    def copy_graph(self, source: ir.Graph) -> None:
        for value in source.inputs:
            self._copies[value] = self._copy_input(value)
        for name, value in zip([value.name for value in source.outputs], self._copy_body(source), strict=True):
            if isinstance(value.type, ir.TensorType):
                self.output(name or "", self.wrap(value))
            else:
                self.graph.outputs.append(value)
        for old, new in zip(source.outputs, self.graph.outputs, strict=True):
            if self.graph is self.model.graph and new in self._values and self._values[new].known_shape is None:
                new.shape = old.shape or new.shape

    def inline(self, source: ir.Graph, inputs: Sequence[Value] = ()) -> list[Value]:
        """Build a subgraph's nodes in the current graph."""
        self._copies.update(zip(source.inputs, (value.ir for value in inputs), strict=True))
        return [self.wrap(value) for value in self._copy_body(source)]

    def _copy_body(self, source: ir.Graph) -> list[ir.Value]:
        for name, value in source.initializers.items():
            if value not in source.inputs and value.const_value is not None:
                self._copies[value] = self._copy_constant(value.const_value, name)
        for node in source:
            outer, self._subject = self._subject, node
            with self.annotated(dict.fromkeys(self._annotations, "") | node.metadata_props):
                self._copies.update(zip(node.outputs, self._copy_node(node), strict=False))
            self._subject = outer
        return [self._copy_of(value) for value in source.outputs]

    def _copy_of(self, value: ir.Value) -> ir.Value:
        """A subgraph that is built a second time reads values that are copies already."""
        return self._copies.get(value, value)

    def _copy_input(self, value: ir.Value) -> ir.Value:
        if isinstance(value.type, ir.TensorType):
            copy = self.input(value.name or "", value.type.dtype.numpy(), _shape_of(value)).ir
        else:
            self.graph.inputs.append(copy := self._untyped(value))
        if value.const_value is not None:
            copy.const_value = value.const_value
            self.graph.register_initializer(copy)
        return copy

    def _copy_constant(self, tensor: ir.TensorProtocol, name: str | None) -> ir.Value:
        if tensor.dtype != ir.DataType.STRING and tensor.dtype.bitwidth >= 8:
            return self.constant(tensor.numpy(), name=name).ir
        value = ir.Value(
            name=name, const_value=tensor, type=ir.TensorType(tensor.dtype), shape=ir.Shape(tensor.shape.numpy())
        )
        self.name(value, name or "const")
        return value

    def _copy_node(self, node: ir.Node) -> Sequence[ir.Value]:
        inputs = [None if value is None else self._copy_of(value) for value in node.inputs]
        if operator_of(node) == "Constant" and (tensor := ir.convenience.get_const_tensor(node.outputs[0])) is not None:
            return [self._copy_constant(tensor, node.outputs[0].name)]
        is_typed = all(
            isinstance(value.type, ir.TensorType) for value in (*inputs, *node.outputs) if value and value.name
        )
        if operator_of(node) != node.op_type or not is_typed:
            return self._copy_unchecked(node, inputs)
        values = [None if value is None else self.wrap(value) for value in inputs]
        if any(attribute.type == ir.AttributeType.GRAPH for attribute in node.attributes.values()):
            results = self._copy_control_flow(node, values)
        else:
            settings = {name: _plain(attribute) for name, attribute in node.attributes.items()}
            count = max(place + 1 for place, value in enumerate(node.outputs) if value.name)
            results = self.ops(node.op_type, *values, outputs=count, **settings)
        for old, new in zip(node.outputs, results, strict=False):
            self.label(self._refined(new, _known_shape(old)), old.name or "")
        last = results[0].ir.producer()
        if (
            node.name
            and last is not None
            and last.op_type == node.op_type
            and metadata.SOURCE_TYPE not in self._annotations
        ):
            last.name = self._node_names.take(node.name, last)
        return [value.ir for value in results]

    def _copy_control_flow(self, node: ir.Node, values: Sequence[Value | None]) -> list[Value]:
        if node.op_type == "If" and values[0] is not None and (condition := values[0].constant) is not None:
            return self.inline(node.attributes["then_branch" if condition.item() else "else_branch"].as_graph())
        attributes = list(map(self._copy_attribute, node.attributes.values()))
        specs = [TensorSpec(value.dtype.numpy(), _known_shape(value)) for value in node.outputs if value.dtype]
        return self.node(node.op_type, values, attributes, specs)

    def _copy_unchecked(self, node: ir.Node, inputs: Sequence[ir.Value | None]) -> Sequence[ir.Value]:
        """A node of another domain, or on sequences or values of no known type."""
        attributes = list(map(self._copy_attribute, node.attributes.values()))
        outputs = list(map(self._untyped, node.outputs))
        copy = ir.Node(node.domain, node.op_type, inputs, attributes, outputs=outputs)
        copy.name = self._node_names.take(node.name or node.op_type, copy)
        copy.metadata_props.update(node.metadata_props)
        self.graph.append(copy)
        return outputs

    def _copy_attribute(self, attribute: ir.Attr) -> ir.Attr:
        if attribute.type != ir.AttributeType.GRAPH:
            return attribute
        with self.subgraph(attribute.as_graph().name or attribute.name) as graph:
            self.copy_graph(attribute.as_graph())
        return ir.AttrGraph(attribute.name, graph)

    def _untyped(self, value: ir.Value) -> ir.Value:
        copy = ir.Value(name=value.name, type=value.type, shape=value.shape)
        if value.name:
            self.name(copy, value.name)
        return copy

    def _refined(self, value: Value, shape: Sequence[Dim] | None) -> Value:
        if shape is not None and value.constant is None:
            with contextlib.suppress(GraphError):
                self.refine(value, shape)
        return value


def _plain(attribute: ir.Attr) -> Any:
    return attribute.as_tensor().numpy() if attribute.type == ir.AttributeType.TENSOR else attribute.value


def _known_shape(value: ir.Value) -> tuple[Dim, ...] | None:
    """An output of the model must declare a rank, even where an If or a Loop gives it more than one."""
    node = value.producer()
    while node is not None and node.op_type == "Identity" and node.inputs[0] is not None:
        node = (value := node.inputs[0]).producer()
    if node is not None and node.op_type in ("If", "Loop"):
        place = node.outputs.index(value) + (node.op_type == "Loop")
        paths = [graph.outputs[place] for graph in subgraphs(node)]
        paths += filter(None, node.inputs[place + 1 : place + 2]) if node.op_type == "Loop" else ()
        if len({None if path.shape is None else len(path.shape) for path in paths}) > 1:
            return None
    return _shape_of(value)


def _shape_of(value: ir.Value) -> tuple[Dim, ...] | None:
    if value.shape is None:
        return None
    dims = (dim if isinstance(dim, int) else dim.value for dim in value.shape)
    return tuple(None if dim in (-1, "") or str(dim).startswith(("?", "unk__")) else dim for dim in dims)
