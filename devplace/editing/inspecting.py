"""What a model holds, as far as can be told without running it."""

import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from devplace.arguments import as_input_specs, as_names, as_paths
from devplace.devices import Device
from devplace.editing.models import open_model
from devplace.errors import ConversionError, DevplaceWarning, GraphError, UsageError
from devplace.files import PathLike
from devplace.net import Model, Op
from devplace.net.kinds import AnyModel
from devplace.net.versions import Dataflow, Version
from devplace.tensors import GivenInputs, InputSpecs, TensorSpec

if TYPE_CHECKING:
    import onnx_ir as ir


class OpSummary(NamedTuple):
    op: Op
    device: str
    results: list[TensorSpec | None]


@dataclass(frozen=True)
class Summary:
    """What `inspect` found. None stands for a type and shape that are not known.

    Attributes:
        inputs: The type and shape of each blob that the caller feeds.
        outputs: The same for each result.
        weights: The same for each weight that the model reads.
        operators: The main graph's, in order. Each has its `op`, its `device` and the specs of its `results`.
        op_counts: How many operators of each type there are, with those of nested graphs.
        misplaced: Each place where a Caffe2 operator would find a blob on the wrong device.
        problems: Why a Caffe2 net would not convert as it is, or why an ONNX model is not valid.
        facts: What an ONNX model says of itself, such as its opset and its producer. Empty for a Caffe2 net.
        recipe: How a Caffe2 training net updates its weights, or why `optimizer="net"` cannot follow it.
    """

    inputs: dict[str, TensorSpec | None]
    outputs: dict[str, TensorSpec | None]
    weights: dict[str, TensorSpec]
    operators: list[OpSummary]
    op_counts: Counter[str]
    misplaced: list[str]
    problems: Sequence[str]
    facts: dict[str, str] = field(default_factory=dict)
    recipe: Sequence[str] = ()

    @property
    def parameters(self) -> int:
        """The number of values in the weights."""
        return sum((spec.nbytes or 0) // spec.dtype.itemsize for spec in self.weights.values())

    @property
    def parameter_bytes(self) -> int:
        """The size of the weights in memory."""
        return sum(spec.nbytes or 0 for spec in self.weights.values())

    @property
    def devices(self) -> Counter[str]:
        """How many of `operators` are planned for each device."""
        return Counter(operator.device for operator in self.operators)


def inspect(
    model: AnyModel, inputs: GivenInputs | None = None, outputs: Sequence[str] = (), *, rules: Iterable[PathLike] = ()
) -> Summary:
    """List a model's inputs, outputs, operators and weights with their shapes, and find what would stop it.

    Args:
        model: A Caffe2 `Model`, an ONNX `ModelProto` or `onnx_ir.Model`, or the path of either kind.
        inputs: Shapes, or dtypes and shapes, of inputs by name, from which the other shapes are inferred.
        outputs: The blobs to take as the outputs, in place of the model's own.
        rules: Rule files for a Caffe2 net's own operators.

    Returns:
        The findings. A model that does not convert, or is not valid, is described all the same.

    Raises:
        FileError: The path does not hold a model.
        NetError: A Caffe2 net has no blob that `inputs` or `outputs` names.
        GraphError: The same for an ONNX model.
        UsageError: A shape contradicts the one that an ONNX model declares.
    """
    given, outputs, rules = as_input_specs(inputs), as_names("outputs", outputs), as_paths("rules", rules)
    opened = open_model(model)
    if isinstance(opened, Model):
        return _of_net(opened, given, outputs, rules)
    if rules:
        raise UsageError("`rules=` converts a Caffe2 net's operators, and this is an ONNX model. Leave it out.")
    return _of_onnx(opened, given, outputs)


def _of_net(model: Model, inputs: InputSpecs, outputs: Sequence[str], rules: Sequence[PathLike]) -> Summary:
    from devplace.export import blob_specs, export  # Importing onnx takes a second.
    from devplace.export.signature import make_plan
    from devplace.net.recipes.describing import describe_net
    from devplace.placement import misplaced

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DevplaceWarning)
        plan, whole = make_plan(model, inputs, outputs), make_plan(model, inputs, whole_net=True)
        specs = blob_specs(model, inputs, rules=rules)
    try:
        export(model, inputs, outputs, rules=rules)
        problems: Sequence[str] = ()
    except ConversionError as error:
        problems = error.problems
    flow = Dataflow(model.net.ops)
    steps = [
        OpSummary(
            op, str(Device.from_option(op.device_option or model.net.device_option)), list(map(specs.get, writes))
        )
        for op, writes in zip(model.net.ops, flow.writes, strict=True)
    ]
    return Summary(
        inputs={**plan.inputs, **dict.fromkeys(plan.unknown_inputs)},
        outputs={name: specs.get(flow.final(name)) for name in plan.outputs},
        weights={name: specs[Version(name, 0)] for name in whole.weights if Version(name, 0) in specs},
        operators=steps,
        op_counts=Counter(op.type for op in model.net.walk()),
        misplaced=misplaced(model),
        problems=problems,
        recipe=describe_net(model),
    )


def _of_onnx(model: "ir.Model", inputs: InputSpecs, outputs: Sequence[str]) -> Summary:
    from devplace.editing.onnx.outlines import facts_of, op_of
    from devplace.graph import files, nodes, pins
    from devplace.graph.user_models import fed_inputs, find_value, spec_of, with_shapes

    try:
        files.check(model)
        problems = []
    except GraphError as error:
        problems = [str(error)]
    graph = with_shapes(model, inputs).graph
    results = [find_value(graph, name) for name in outputs] or graph.outputs
    return Summary(
        inputs={value.name or "": spec_of(value) for value in fed_inputs(graph)},
        outputs={value.name or "": spec_of(value) for value in results},
        weights={name: spec for name, value in graph.initializers.items() if (spec := spec_of(value))},
        operators=[
            OpSummary(op_of(node), str(pins.device_of(node)), list(map(spec_of, node.outputs))) for node in graph
        ],
        op_counts=Counter(map(nodes.operator_of, graph.all_nodes())),
        misplaced=[],
        problems=problems,
        facts=facts_of(model),
    )
