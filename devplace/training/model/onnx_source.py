"""An ONNX model as the subject of training."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from devplace.data import ImageOptions
from devplace.data.samples import Samples
from devplace.errors import UsageError
from devplace.files import ONNX_MODEL
from devplace.graph import Builder, metadata
from devplace.graph.cleanup import remove_unused
from devplace.graph.files import save_onnx
from devplace.graph.nodes import describe
from devplace.graph.opsets import to_current_opset
from devplace.tensors import Array, InputSpecs, TensorSpec
from devplace.training.model.source import Forward, Labelled
from devplace.training.passes.untying import untie

_LOSS_OPERATORS = ("SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss")
_PYTORCH_KIND = "pkg.torch.export.graph_signature.InputSpec.kind"
# A float with one element is a weight in these operators, and elsewhere a constant such as attention's scale.
_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "PRelu")
_NORMALISATIONS = ("BatchNormalization", "InstanceNormalization", "LayerNormalization", "GroupNormalization")


class OnnxSource:
    def __init__(self, model: ir.Model, name: str, files: Sequence[Path] = ()) -> None:
        """`model` is consumed."""
        self.name, self.files = name, files
        self._model = model = to_current_opset(model)
        graph = model.graph
        for value in [value for value in graph.inputs if value.is_initializer()]:
            graph.inputs.remove(value)
        for node in graph:
            _set_inference_mode(node)
        remove_unused(graph)
        if model.producer_name == "pytorch":
            untie(graph, _is_weight)
        ShapeInferencePass(check_type=False, strict_mode=False)(model)
        self._values = ir.convenience.create_value_mapping(graph, include_subgraphs=False)
        self.outputs = [value.name or "" for value in graph.outputs]
        self.blobs: Collection[str] = self._values.keys()

    def losses(self) -> list[str]:
        outputs = (value for value in self._model.graph.outputs if value.dtype and value.dtype.is_floating_point())
        return [value.name or "" for value in outputs if value.name == "loss" or _is_from_loss_operator(value)]

    def labelled(self, loss: str) -> Labelled | None:
        node = self._values[loss].producer()
        if node is None or node.op_type not in _LOSS_OPERATORS or not node.inputs[0] or not node.inputs[1]:
            return None
        ignored = node.attributes.get_int("ignore_index")
        is_fed = node.inputs[1].is_graph_input()
        return Labelled(node.inputs[0].name or "", 1, node.inputs[1].name or "", ignored) if is_fed else None

    def inputs(self, outputs: Sequence[str], samples: Samples, given: InputSpecs) -> dict[str, TensorSpec]:
        if given:
            raise UsageError(f"{self.name} declares its own inputs. Leave --input out.")
        g = Builder()
        specs = {value.name or "": g.wrap(value).spec for value in self._cut(outputs).graph.inputs}
        return {name: TensorSpec(dtype, shape and ("N", *shape[1:])) for name, (dtype, shape) in specs.items()}

    def image_options(self, given: ImageOptions) -> ImageOptions:
        return given

    def forward(self, inputs: Mapping[str, TensorSpec], outputs: Sequence[str]) -> Forward:
        model = self._cut(outputs)
        for node in model.graph:
            if metadata.SOURCE_TYPE not in node.metadata_props:
                # Nodes that are derived from this one inherit these, for pins, messages and the timeline.
                node.metadata_props[metadata.SOURCE_TYPE] = node.op_type
                node.metadata_props[metadata.SOURCE_NAME] = node.name or ""
                node.metadata_props[metadata.SOURCE_OUTPUT] = node.outputs[0].name or ""
        return Forward(model, {name for name, value in model.graph.initializers.items() if _is_weight(value)})

    def save(self, folder: Path, weights: Mapping[str, Array], inputs: Mapping[str, TensorSpec]) -> None:
        model = self._model.clone()
        for name, array in weights.items():
            model.graph.initializers[name].const_value = ir.Tensor(array, name=name)
        save_onnx(model, folder / ONNX_MODEL)

    def _cut(self, outputs: Sequence[str]) -> ir.Model:
        model = self._model.clone()
        values = ir.convenience.create_value_mapping(model.graph, include_subgraphs=False)
        model.graph.outputs.clear()
        model.graph.outputs.extend(values[name] for name in outputs)
        used = remove_unused(model.graph)
        for value in [value for value in model.graph.inputs if value not in used]:
            model.graph.inputs.remove(value)
        return model


def _is_from_loss_operator(value: ir.Value) -> bool:
    return (node := value.producer()) is not None and node.op_type in _LOSS_OPERATORS and value.index() == 0


def _set_inference_mode(node: ir.Node) -> None:
    """Training decides these operators' modes itself, and its result is for inference."""
    if node.op_type == "Dropout" and len(node.inputs) > 2:
        node.resize_inputs(2)
    elif node.op_type == "BatchNormalization" and node.attributes.get_int("training_mode"):
        if any(value.uses() for value in node.outputs[1:]):
            raise UsageError(f"other nodes read the statistics of {describe(node)}. Export the model for inference.")
        for value in node.outputs[1:]:
            if value.is_graph_output() and node.graph is not None:
                node.graph.outputs.remove(value)
        del node.attributes["training_mode"]
        node.resize_outputs(1)


def _is_weight(value: ir.Value) -> bool:
    tensor = value.const_value
    if tensor is None or not tensor.dtype.is_floating_point():
        return False
    uses = value.uses()
    if any(node.op_type == "BatchNormalization" and position > 2 for node, position in uses):
        return True
    if kind := value.metadata_props.get(_PYTORCH_KIND):
        return kind == "PARAMETER"
    if tensor.size == 1:
        return any(node.op_type in _LAYERS + _NORMALISATIONS for node, _ in uses) or "bias" in (value.name or "")
    return bool(np.isfinite(tensor.numpy()).all())  # Attention masks hold infinities.
