"""Writing the operators of later opsets in those of the opset that our transformations read."""

import onnx
import onnx_ir as ir

from devplace.errors import GraphError
from devplace.graph.builder import OPSET, Builder
from devplace.graph.definitions import OWN_OPSET
from devplace.graph.definitions.newer import is_newer
from devplace.graph.nodes import describe


def inline_newer_operators(model: ir.Model, version: int) -> None:
    """Change `model`, which is sorted and in opset `version`, in place. Its weights stay the same initializers."""
    if version > onnx.defs.onnx_opset_version():
        raise GraphError(f"the installed onnx package does not know opset {version}. Upgrade it.")
    model.opset_imports[""] = OPSET
    for node in model.graph.all_nodes():
        node.meta[OWN_OPSET] = version
    if any(map(is_newer, model.graph.all_nodes())):
        Builder.from_model(model, inline=is_newer).finish()
    for node in model.graph.all_nodes():
        if is_newer(node):
            raise GraphError(f"{describe(node)} needs opset {version}. Export the model in opset {OPSET} or lower.")
        node.meta.pop(OWN_OPSET, None)
