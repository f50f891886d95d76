"""What an export is made of, and carrying that out."""

from collections.abc import Collection
from dataclasses import dataclass, field

from devplace.errors import NetError
from devplace.export.context import Absent, Blob, Quantized, Workspace
from devplace.export.converter import Converter
from devplace.graph import Value
from devplace.net import Model, Net, fills
from devplace.net.versions import Dataflow, Version
from devplace.tensors import TensorSpec


@dataclass
class ExportPlan:
    net: Net
    outputs: list[str]
    inputs: dict[str, TensorSpec] = field(default_factory=dict)
    unknown_inputs: list[str] = field(default_factory=list)
    weights: list[str] = field(default_factory=list)
    """The blobs that the init net must make."""
    fed_at: dict[int, tuple[str, ...]] = field(default_factory=dict)
    """The positions at which inputs take the place of an operator's outputs."""
    problems: list[str] = field(default_factory=list)

    def run(self, converter: Converter, model: Model, versions: dict[Version, Blob] | None = None) -> Workspace:
        """Convert what the outputs need; or with `versions`, which receives every value, the whole net."""
        g = converter.g
        workspace: dict[str, Blob] = dict.fromkeys(self.unknown_inputs, Absent())
        workspace.update({name: g.input(name, *spec) for name, spec in self.inputs.items()})
        made = _run_init(converter, model, self.weights)
        for name in self.weights:
            blob = workspace[name] = made[name]
            array = blob.constant if isinstance(blob, Value) else None
            if converter.options.training and array is not None and array.dtype.kind == "f":
                workspace[name] = g.parameter(name, array)
        if versions is not None:
            versions.update({Version(name, 0): blob for name, blob in workspace.items()})
        given = {position: {blob: workspace[blob] for blob in blobs} for position, blobs in self.fed_at.items()}
        wanted = self.outputs if versions is None else None
        return converter.run(self.net, workspace, wanted, given=given, versions=versions)


def _run_init(converter: Converter, model: Model, wanted: Collection[str]) -> Workspace:
    flow = Dataflow(model.init.ops)
    given: dict[int, Workspace] = {}
    for position in flow.needed_for(map(flow.final, wanted)):
        if fills.is_fill(op := model.init.ops[position]):
            try:
                given[position] = {op.outputs[0]: _weight(converter, model, position)}
            except NetError as error:
                given[position] = {op.outputs[0]: Absent(str(error))}
    return converter.run(model.init, {}, wanted, given=given)


def _weight(converter: Converter, model: Model, position: int) -> Blob:
    op, array = model.init.ops[position], model.filled(position)
    if array.dtype.kind == "O":
        return Absent(f"{op} holds strings, which are not supported. Choose outputs that do not need it.")
    value = converter.g.constant(array, name=op.outputs[0])
    if fills.is_quantized(op):
        return Quantized(value, op.args.get("Y_scale", 1.0), op.args.get("Y_zero_point", 0))
    return value
