"""Explaining a placed model."""

from collections.abc import Iterator, Mapping

from devplace.arguments import as_input_specs, wrong_type
from devplace.devices import CPU
from devplace.errors import UsageError
from devplace.net import Model, Net
from devplace.net.copies import COPY_OPS
from devplace.net.fills import fill_spec, is_fill
from devplace.net.kinds import WANTED_MODEL, AnyModel
from devplace.net.versions import Dataflow, Version
from devplace.placement.boundary import host_inputs, host_outputs
from devplace.placement.explanation import Explanation, PlacedOp, Transfer
from devplace.placement.options import device_of, reason_of, with_explicit_options
from devplace.placement.request import Request, is_onnx_model
from devplace.placement.twins import twins_of
from devplace.tensors import GivenInputs, TensorSpec

_TO_HOST = ("CopyGPUToCPU", "CopyIDEEPToCPU", "CopyMKLToCPU", "EnsureCPUOutput")


def explain(
    placed: AnyModel, specs: Mapping[Version, TensorSpec] | None = None, *, inputs: GivenInputs | None = None
) -> Explanation:
    """Describe a placed model: the device of each operator, the reason for each fallback and the size of each copy.

    Args:
        placed: What `place` returned, or a model that was saved from that.
        specs: For a Caffe2 net, `devplace.export.blob_specs(placed)`, which gives the copies their sizes.
        inputs: For an ONNX model, shapes by name for inputs whose sizes are dynamic.

    Returns:
        The steps in running order. An ONNX model's copies are those that ONNX Runtime is expected to add.

    Raises:
        UsageError: `placed` is not a model, or `specs` or `inputs` is given for the other kind.
    """
    if is_onnx_model(placed):
        from devplace.graph.user_models import private_copy
        from devplace.placement.onnx_models import explain_onnx

        if specs is not None:
            raise UsageError("`specs=` is for Caffe2 nets. Give an ONNX model's shapes with `inputs=`.")
        return explain_onnx(private_copy(placed), as_input_specs(inputs))
    if not isinstance(placed, Model):
        raise wrong_type("placed", placed, WANTED_MODEL)
    if inputs:
        raise UsageError("`inputs=` is for ONNX models. Give a Caffe2 net's shapes with `specs=`.")
    placed = with_explicit_options(placed)
    fed = host_inputs(placed, Request(CPU))
    twins = twins_of(placed.net)
    flow = Dataflow(placed.init.ops)
    fills = {flow.writes[position][0]: fill_spec(op) for position, op in enumerate(placed.init.ops) if is_fill(op)}
    return Explanation(
        placed.net.name or placed.source,
        sorted(fed),
        [blob for blob in host_outputs(placed, fed) if blob not in twins],
        list(_steps(placed.init, twins, fills, 0)),
        list(_steps(placed.net, twins, specs or {}, 0)),
    )


def _steps(net: Net, twins: Mapping[str, str], specs: Mapping[Version, TensorSpec], depth: int) -> Iterator[PlacedOp]:
    flow = Dataflow(net.ops)
    for op, reads, writes in zip(net.ops, flow.reads, flow.writes, strict=True):
        device, blob, transfer = device_of(op), next(iter(op.outputs), ""), None
        if op.type in COPY_OPS:
            spec = next((specs[version] for version in reads + writes if version in specs), None)
            transfer = Transfer(device, CPU, spec) if op.type in _TO_HOST else Transfer(CPU, device, spec)
        yield PlacedOp(op, op.name or twins.get(blob, blob), device, reason_of(op), transfer, depth)
        for inner in op.nested_nets:
            yield from _steps(inner, twins_of(inner) if op.type == "Do" else twins, {}, depth + 1)
