"""Exporting for a device."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from devplace.devices import Device
from devplace.export.exporter import Export, export
from devplace.export.signature import make_plan
from devplace.files import PathLike
from devplace.graph.pins import pin_nodes
from devplace.net import Model
from devplace.placement import place
from devplace.tensors import InputSpecs

_CAFFE2_TARGETS = ("cpu", "cuda", "hip", "ideep")


def export_for(
    model: Model,
    device: str | Device | None,
    fallback: Iterable[str],
    inputs: InputSpecs,
    outputs: Sequence[str] | None,
    *,
    int8: str,
    rules: Iterable[PathLike],
) -> Export:
    """Place the net and export it; for a device that Caffe2 cannot name, export it and pin the nodes."""
    if device is not None and Device.parse(device).kind in _CAFFE2_TARGETS:
        plan = make_plan(model, inputs, outputs)
        if not plan.problems:  # Otherwise the export lists them together with those of the operators.
            inputs, outputs = plan.inputs, plan.outputs
            undeclared = replace(model, net=replace(model.net, external_outputs=()))
            model = place(undeclared, device, fallback, inputs=inputs, outputs=outputs)
        return export(model, inputs, outputs, int8=int8, rules=rules)
    exported = export(model, inputs, outputs, int8=int8, rules=rules)
    if device is not None:
        pin_nodes(exported.model, device, fallback)
    return exported
