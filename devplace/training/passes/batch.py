"""Making a fixed batch size dynamic. An exporter that was given one writes it into shapes and constants.

The batch is followed from the inputs through every node, also where it shares an axis with heads or positions.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import ClassVar, NamedTuple

import numpy as np
import onnx_ir as ir

from devplace.errors import GraphError
from devplace.graph import Builder
from devplace.graph.cleanup import remove_unused, subgraphs
from devplace.graph.nodes import describe, operator_of, values_read
from devplace.graph.row_rules import RULES
from devplace.graph.row_tracking import Rows, Unproved, dims, rank, require
from devplace.graph.splicing import Splicer
from devplace.tensors import Array

BATCH = "N"

_LOSSES = ("SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss")
_INDEXING = ("ScatterND", "ScatterElements", "Compress", "NonZero", "Size", "RoiAlign", "MaxUnpool", "Unique")
_TO_THE_END = np.iinfo(np.int32).max

Axes = Sequence[int | None]
"""The batch axis of each output of a node."""
BatchAxes = Mapping[str, int | None]
"""That of each input, by default 0. None for ragged values, whose number is not in step with the samples."""
Evaluate = Callable[[ir.Model, ir.Value], Array | None]
"""The content of a value of the model, if it needs no input."""


class Freed(NamedTuple):
    model: ir.Model
    mixes_samples: bool = False
    obstacle: str = ""
    """Why the batch must stay fixed, in which case `model` is the one that was given."""


def declared_batch(model: ir.Model, axes: BatchAxes) -> int | None:
    sizes = (dims(value)[axis] for value, axis in _batched(model, axes).items())
    return next((size for size in sizes if isinstance(size, int) and size > 0), None)


def _batched(model: ir.Model, axes: BatchAxes) -> dict[ir.Value, int]:
    inputs = (value for value in model.graph.inputs if value.shape and not value.is_initializer())
    return {value: axis % rank(value) for value in inputs if (axis := axes.get(value.name or "", 0)) is not None}


def free_batch(model: ir.Model, weights: Collection[str], evaluate: Evaluate, axes: BatchAxes) -> Freed:
    """The model with the batch axis of every input named `BATCH`. `weights` may change, so they repeat nothing."""
    if (size := declared_batch(model, axes)) is None:
        _name_batch(model, _batched(model, axes))
        return Freed(model)
    walk = _Walk(model.clone(), size, weights, evaluate, axes)
    for node in walk.nodes:
        try:
            walk.follow(node)
        except (Unproved, GraphError):
            return Freed(model, obstacle=describe(node))
    return Freed(walk.finish(), walk.mixes_samples)


def _name_batch(model: ir.Model, inputs: Mapping[ir.Value, int]) -> None:
    renamed = {BATCH: f"{BATCH}_"} | {str(dims(x)[axis]): BATCH for x, axis in inputs.items() if dims(x)[axis]}
    for graph in model.graphs():
        for value in (*graph.inputs, *(output for node in graph for output in node.outputs)):
            if value.shape:
                value.shape = ir.Shape([renamed.get(str(size), size) for size in value.shape])
    for value, axis in inputs.items():
        _set_size(value, axis, BATCH)


def _set_size(value: ir.Value, axis: int, size: int | str | None) -> None:
    if value.shape is not None:
        value.shape = ir.Shape([size if place == axis else dim for place, dim in enumerate(value.shape)])


class _Walk:
    """Values keep the shapes of the fixed batch until `finish`."""

    def __init__(
        self, model: ir.Model, size: int, weights: Collection[str], evaluate: Evaluate, axes: BatchAxes
    ) -> None:
        self._model, self._size, self._weights, self._evaluate = model, size, weights, evaluate
        inputs = _batched(model, axes)
        for value, axis in inputs.items():
            _set_size(value, axis, size)
        self._g, self._splicer = Builder.from_model(model), Splicer(model)
        self.nodes = list(model.graph)
        self._rows = Rows(model.opset_imports[""], {value: inputs[value] for value in inputs})
        self._outer: dict[ir.Value | None, int] = dict.fromkeys(inputs, 1)
        """How often the whole batch is repeated along its axis: 1, unless positions and samples share the axis."""
        self._sums: set[ir.Value | None] = set()
        """Sums over the batch, and what came of them."""
        first, axis = next(iter(inputs.items()))
        self._count = self._splicer.before(self.nodes[0], "Shape", first, start=axis, end=axis + 1)
        self.mixes_samples = False

    def follow(self, node: ir.Node) -> None:
        read = values_read(node)
        if not self._sums.isdisjoint(read):
            # A number that scales a sum over the batch may well be the batch size.
            is_scaled = node.op_type in ("Mul", "Div") and any(self._constant(value) is not None for value in read)
            require(not is_scaled)
            self._sums.update(node.outputs)
        batched = [value for value in read if value is not None and value in self._rows.axes]
        if not batched:
            return
        for value in node.inputs:
            if (constant := self._constant(value)) is not None and constant.ndim <= 1 and constant.size <= 64:
                self._rows.sizes[value] = constant.ravel().tolist()
        outer = self._outer[batched[0]]
        require(all(self._outer[value] == outer for value in batched))
        rule = self._RULES.get(operator_of(node), _Walk._usual)
        for output, axis in zip(node.outputs, rule(self, node, batched[0]), strict=False):
            if axis is not None:
                self._rows.axes[output] = axis
                self._outer.setdefault(output, outer)

    def finish(self) -> ir.Model:
        for value, axis in self._rows.axes.items():
            if value is not None and value.shape is not None:
                _set_size(value, axis, BATCH if value.shape[axis] == self._size else None)
        for graph in self._model.graph.subgraphs():
            for value in (*graph.inputs, *(output for node in graph for output in node.outputs)):
                value.shape = value.shape and ir.Shape([None] * len(value.shape))
        remove_unused(self._model.graph)
        return self._model

    def _usual(self, node: ir.Node, x: ir.Value) -> Axes:
        operator, axis = operator_of(node), self._rows.axes[x]
        if operator in _LOSSES or (operator.startswith("Reduce") and self._reduces(node, x)):
            require(operator not in _LOSSES or all(self._rows.axes.get(value) == 0 for value in node.inputs[:2]))
            if node.attributes.get_string("reduction") == "none":
                return [0, 0]
            self.mixes_samples = True
            if "Sum" in operator or node.attributes.get_string("reduction") == "sum":
                self._sums.add(node.outputs[0])
            return [None, 0]
        if (rule := RULES.get(operator)) is None:
            return self._by_shape(node, x)
        if rule is RULES.get("Add") or operator in ("MatMul", "Concat", "Gemm", "GatherElements"):
            is_joined = operator in ("Concat", "GatherElements")
            for position, value in enumerate(node.inputs):
                is_factor = (operator == "Gemm" and position < 2) or (operator == "MatMul" and axis >= rank(x) - 2)
                if value is not None and len(node.inputs) > 1 and not is_factor:
                    self._spread(node, position, axis - rank(x) + rank(value), x, expand=is_joined)
        return [rule(self._rows, node)] * len(node.outputs)

    def _by_shape(self, node: ir.Node, x: ir.Value) -> Axes:
        """An operator with no rule takes the batch where it has it first, in and out, and no index can count it."""
        if "Sequence" in node.op_type and node.op_type != "ConcatFromSequence":
            if node.op_type == "SplitToSequence":
                require(node.attributes.get_int("axis", 0) % rank(x) > self._rows.axes[x])
            return [self._rows.axes[x]]
        inner = [each.op_type for graph in subgraphs(node) for each in graph.all_nodes()]
        require(node.op_type not in _INDEXING and {"Reshape", "Expand", "ConstantOfShape"}.isdisjoint(inner))
        require(all(self._rows.axes.get(value, 0) == 0 for value in values_read(node)))
        outputs = [value for value in node.outputs if value.uses() or value.is_graph_output()]
        require(all(dims(value)[:1] == dims(x)[:1] for value in outputs))
        for position, value in enumerate(node.inputs):
            if value is not None and value.producer() and rank(value) > 2 and dims(value)[0] == dims(x)[0] != 1:
                self._spread(node, position, 0, x, expand=True)
        return [0 if value in outputs else None for value in node.outputs]

    def _reduces(self, node: ir.Node, x: ir.Value) -> bool:
        axes = self._rows.setting(node, "axes", 1, [])
        return not axes or self._rows.axes[x] in (axis % rank(x) for axis in axes)

    def _shape(self, node: ir.Node, x: ir.Value) -> Axes:
        """It goes on giving the fixed size, which each reader that makes a shape of it then scales."""
        result = node.outputs[0]
        if (known := self._constant(result)) is not None:
            fixed = self._splicer.initializer(f"{result.name}/fixed", known)
            result.replace_all_uses_with(fixed)
        else:
            window = slice(node.attributes.get_int("start"), node.attributes.get_int("end"))
            is_batch = (np.arange(rank(x)) == self._rows.axes[x])[window]
            end = self._splicer.reopen(node)
            each = self._splicer.before(end, "Div", result, self._count)
            whole = self._splicer.before(end, "Mul", each, self._size)
            end.replace_input_with(0, self._splicer.before(end, "Where", is_batch, whole, result))
        return []

    def _reshape(self, node: ir.Node, x: ir.Value) -> Axes:
        require(x is node.inputs[0])
        axis, new = self._rows.axes[x], dims(node.outputs[0])
        before = _product(dims(x)[:axis]) * self._outer[x]
        places = [
            place
            for place, size in enumerate(new)
            if all(isinstance(each, int) for each in new[:place])
            and before % (start := _product(new[:place])) == 0
            and (start * size % (before * self._size) == 0 if isinstance(size, int) else start == before)
        ]
        if node.op_type == "Flatten":
            places = [int(axis >= node.attributes.get_int("axis", 1) % (rank(x) + 1))]
        require(places)
        # A batch of one fits in several places. Any that the later nodes accept keeps the samples apart.
        inner = [place for place in places if place < len(new) - 1]
        place = next((place for place in places if new[place] == 1), (inner or places)[-1])
        self._outer[node.outputs[0]] = before // _product(new[:place])
        if node.op_type == "Reshape" and all(isinstance(size, int) and size for size in new):
            sizes = [-1 if index == place else size for index, size in enumerate(new)]
            node.replace_input_with(1, self._splicer.initializer(f"{node.outputs[0].name}/sizes", np.array(sizes)))
            node.attributes.pop("allowzero", None)
        elif node.op_type == "Reshape":
            self._scale(node, 1, place)
        return [place]

    def _expand(self, node: ir.Node, x: ir.Value) -> Axes:
        target = node.inputs[1]
        require(x is node.inputs[0])
        assert target is not None
        back = self._rows.axes[x] - rank(x)
        require(dims(node.outputs[0])[back] == dims(x)[back])
        is_batch = np.arange(-_product(dims(target)), 0) == back
        if (known := self._constant(target)) is None:
            node.replace_input_with(1, self._splicer.before(node, "Where", is_batch, 1, target))
        else:
            node.replace_input_with(1, self._splicer.initializer(f"{target.name}/sizes", np.where(is_batch, 1, known)))
        return [rank(node.outputs[0]) + back]

    def _resize(self, node: ir.Node, x: ir.Value) -> Axes:
        axis = self._rows.axis(node)
        require(dims(node.outputs[0])[axis] == dims(x)[axis])
        axes = [each % rank(x) for each in self._rows.setting(node, "axes", None, range(rank(x)))]
        if len(node.inputs) == 4 and node.inputs[3] is not None and axis in axes:
            self._scale(node, 3, axes.index(axis))
        return [axis]

    def _affine_grid(self, node: ir.Node, x: ir.Value) -> Axes:
        require(self._rows.axis(node) == 0)
        self._scale(node, 1, 0)
        return [0]

    def _cast_like(self, node: ir.Node, x: ir.Value) -> Axes:
        return [self._rows.axes.get(node.inputs[0])]

    def _slice(self, node: ir.Node, x: ir.Value) -> Axes:
        axis, starts = self._rows.axis(node), self._rows.elements(node.inputs[1])
        axes = [each % rank(x) for each in self._rows.setting(node, "axes", 3, range(len(starts)))]
        if axis in axes:
            end, step = (
                self._rows.setting(node, "", position, [1] * len(axes))[axes.index(axis)] for position in (2, 4)
            )
            require(starts[axes.index(axis)] == 0 and end >= _TO_THE_END and step == 1)
        return [axis]

    def _gather_nd(self, node: ir.Node, x: ir.Value) -> Axes:
        """`x[arange(batch), ...]`, with which transformers look up their masks."""
        require(self._rows.axes[x] == 0)
        if node.attributes.get_int("batch_dims", 0):
            self._spread(node, 1, 0, x, expand=True)
            require(node.inputs[0] in self._rows.axes)
            return [0]
        require(self._rows.axis(node) == 0 and self._outer[x] == 1)
        indices = self._content(node.inputs[1])
        require(indices.ndim > 1 and indices.shape[-1] > 1 and len(indices) == self._size == dims(x)[0])
        require((np.moveaxis(indices[..., 0], 0, -1) == np.arange(self._size)).all())
        node.replace_input_with(1, self._splicer.initializer(f"{node.name}/indices", indices[..., 1:].copy()))
        node.attributes["batch_dims"] = ir.AttrInt64("batch_dims", 1)
        return self._gather_nd(node, x)

    def _einsum(self, node: ir.Node, x: ir.Value) -> Axes:
        operands, _, result = node.attributes["equation"].as_string().replace(" ", "").partition("->")
        terms = dict(zip(node.inputs, operands.split(","), strict=True))
        letter = terms[x][self._rows.axes[x] : self._rows.axes[x] + 1]
        require(letter and letter in result and ("." not in operands or self._rows.axes[x] == 0))
        require(all(term.find(letter) == self._rows.axes.get(value, -1) for value, term in terms.items()))
        return [result.index(letter)]

    def _recurrent(self, node: ir.Node, x: ir.Value) -> Axes:
        axis = 1 - node.attributes.get_int("layout", 0)
        require(self._rows.axes.get(node.inputs[0]) == axis)
        for position, place in ((4, 0), (5, axis), (6, axis)):
            if position < len(node.inputs) and node.inputs[position] is not None:
                self._spread(node, position, place, x, expand=True)
        return [2 * axis, axis, axis]

    def _spread(self, node: ir.Node, position: int, axis: int, like: ir.Value, *, expand: bool) -> None:
        """Let an input that does not come from the samples, and is the same for each, serve any number of them."""
        value, size = node.inputs[position], dims(like)[self._rows.axes[like]]
        assert value is not None
        if value in self._rows.axes:
            require(axis >= 0 and self._rows.axes[value] == axis and dims(value)[axis] == size)
            return
        if axis < 0 or (dims(value)[axis] == 1 and not expand):
            return
        require(dims(value)[axis] == size and isinstance(size, int))
        result = value
        if size != 1:
            require(value.name not in self._weights)
            content = self._content(value)
            require((content == content.take([0], axis)).all())
            result = self._splicer.before(node, "Slice", value, [0], [1], [axis])
            result.type, result.shape = value.type, value.shape
            _set_size(result, axis, 1)
        if expand:
            rows = self._splicer.before(node, "Shape", like, start=self._rows.axes[like], end=self._rows.axes[like] + 1)
            sizes = self._splicer.before(node, "Concat", rows, np.ones(rank(value) - axis - 1, np.int64), axis=0)
            result = self._splicer.before(node, "Expand", result, sizes)
            result.type, result.shape = value.type, value.shape
            self._rows.axes[result], self._outer[result] = axis, self._outer[like]
        node.replace_input_with(position, result)

    def _scale(self, node: ir.Node, position: int, place: int) -> None:
        """Make one entry of an input of sizes grow with the batch, unless it is 0 or -1 and so does by itself."""
        sizes, splice = node.inputs[position], self._splicer.before
        assert sizes is not None
        is_batch = splice(node, "And", np.arange(_product(dims(sizes))) == place, splice(node, "Greater", sizes, 0))
        scaled = splice(node, "Mul", splice(node, "Div", sizes, self._size), self._count)
        node.replace_input_with(position, splice(node, "Where", is_batch, scaled, sizes))

    def _constant(self, value: ir.Value | None) -> Array | None:
        if value is None or value.name in self._weights or not isinstance(value.type, ir.TensorType):
            return None
        return self._g.wrap(value).constant

    def _content(self, value: ir.Value | None) -> Array:
        assert value is not None
        content = self._constant(value)
        content = self._evaluate(self._model, value) if content is None else content
        if content is None:
            raise Unproved
        return content

    _RULES: ClassVar[dict[str, Callable[["_Walk", ir.Node, ir.Value], Axes]]] = {
        **dict.fromkeys(("Reshape", "Flatten"), _reshape),
        **dict.fromkeys(("LSTM", "GRU", "RNN"), _recurrent),
        "AffineGrid": _affine_grid,
        "CastLike": _cast_like,
        "Einsum": _einsum,
        "Expand": _expand,
        "GatherND": _gather_nd,
        "Resize": _resize,
        "Shape": _shape,
        "Slice": _slice,
    }


def _product(sizes: Sequence[object]) -> int:
    known = [size for size in sizes if isinstance(size, int)]
    require(len(known) == len(sizes) and all(known))
    return math.prod(known)
