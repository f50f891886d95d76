"""The parts of a model that comparing and reporting look at, in one form for Caffe2 and for ONNX."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from devplace.net import Model, Net
from devplace.net.versions import Dataflow
from devplace.tensors import Array

if TYPE_CHECKING:
    import onnx_ir as ir


class Outline(NamedTuple):
    net: Net
    """An ONNX node stands as an operator of its own type, with its attributes as arguments."""
    inputs: list[str]
    """Each with its type and shape, where the model declares them."""
    outputs: list[str]
    weights: Mapping[str, Array]


def outline(model: "Model | ir.Model") -> Outline:
    if not isinstance(model, Model):
        from devplace.editing.onnx.outlines import graph_outline

        return Outline(*graph_outline(model.graph))
    made, specs = set(Dataflow(model.init.ops).written), model.value_info
    free = Dataflow(model.net.ops).free()
    inputs = [f"{blob} {specs[blob]}" if blob in specs else blob for blob in free if blob in specs or blob not in made]
    return Outline(model.net, inputs, list(model.net.external_outputs), model.weights)
