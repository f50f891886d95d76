"""What is converted: a Caffe2 net or an ONNX model, with the options that every export of it shares."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from devplace.devices import Device
from devplace.editing.onnx.cutting import cut
from devplace.errors import DevplaceWarning
from devplace.export import Export, export
from devplace.files import PathLike
from devplace.graph.pins import pin_nodes
from devplace.graph.user_models import spec_of
from devplace.lowering import lower
from devplace.lowering.targets import DEFAULT_RUNTIME
from devplace.net import Model
from devplace.tensors import InputSpecs


@dataclass(frozen=True)
class Subject:
    model: Model | ir.Model
    opset: int | None = None
    runtime: str = DEFAULT_RUNTIME
    device: str | Device | None = None
    fallback: Sequence[str] = ()
    int8: str = "exact"
    rules: Sequence[PathLike] = ()

    @property
    def is_lowered(self) -> bool:
        return self.opset is not None or self.runtime != DEFAULT_RUNTIME

    def plain(self) -> "Subject":
        """The same before any lowering or placing."""
        return replace(self, opset=None, runtime=DEFAULT_RUNTIME, device=None, fallback=())

    def export(self, inputs: InputSpecs, outputs: Sequence[str]) -> Export:
        if isinstance(self.model, Model):
            where = {"opset": self.opset, "runtime": self.runtime, "device": self.device, "fallback": self.fallback}
            return export(self.model, inputs, outputs, int8=self.int8, rules=self.rules, **where)  # type: ignore[arg-type]
        model = self.model.clone()
        if inputs or outputs:
            cut(model, inputs, outputs)
        model = lower(model, self.opset, self.runtime)
        if self.device is not None:
            pin_nodes(model, self.device, self.fallback)
        fed, given = (
            {value.name or "": spec for value in values if not value.is_initializer() and (spec := spec_of(value))}
            for values in (model.graph.inputs, model.graph.outputs)
        )
        return Export(model, fed, given, [value.name or "" for value in model.graph.outputs])

    def export_again(self, inputs: InputSpecs, outputs: Sequence[str]) -> Export:
        """The user has seen the warnings of the first export."""
        with warnings.catch_warnings(action="ignore", category=DevplaceWarning):
            return self.export(inputs, outputs)
