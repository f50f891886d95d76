"""Lowering a whole model."""

import warnings

import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from devplace.errors import ConversionError, DevplaceWarning, GraphError, UsageError
from devplace.graph import files
from devplace.graph.builder import OPSET
from devplace.graph.nodes import describe, operator_of
from devplace.graph.opsets import to_current_opset
from devplace.graph.pins import source_operator
from devplace.lowering import opsets
from devplace.lowering.rebuilding import rebuild
from devplace.lowering.targets import DEFAULT_RUNTIME, RUNTIMES, Runtime


def choose(opset: int | None, runtime: str) -> tuple[int | None, Runtime]:
    """Check the two options, before any work is done."""
    target = RUNTIMES.resolve(runtime)
    if not isinstance(target, Runtime):
        raise UsageError(f"{runtime} is not a devplace.lowering.Runtime. Name one with `runtime=`.")
    if opset is not None:
        opsets.check_opset(opset)
        if opset > (target.newest_opset or opset):
            raise UsageError(f"{target.title} reads no opset above {target.newest_opset}. Lower `opset=`.")
    return target.opset if opset is None else opset, target


def lower(model: ir.Model, opset: int | None = None, runtime: str = DEFAULT_RUNTIME) -> ir.Model:
    """Rewrite an ONNX model for another opset or runtime, so that it computes the same there.

    Args:
        model: Any ONNX model. It is left as it is, and shares its weights with the result.
        opset: From 13 to the newest that ONNX Runtime loads. By default it stays, unless the runtime needs another.
        runtime: `onnxruntime`, `openvino`, `opencv`, the name of a plugin's `Runtime`, or its `module:attribute`.

    Returns:
        A model with the oldest IR version that its opset allows; `model` itself if nothing needs to change.

    Raises:
        ConversionError: The opset cannot say a node, or the runtime would refuse it or get it wrong.
        GraphError: The model has an operator of a later opset that opset 21 cannot express.
        UsageError: There is no such opset.
        PluginError: There is no such runtime.
    """
    opset, target = choose(opset, runtime)
    own = model.opset_imports.get("", OPSET)
    opset = opset or max(own, opsets.OLDEST_OPSET) if opset or target.forms.table else own
    if opset == own and not target.forms.table and target.operators is None:
        return model
    lowered, (refusals, cautions) = rebuild(
        _typed(to_current_opset(model.clone())), target.forms | opsets.forms_for(opset)
    )
    for node in lowered.graph.all_nodes() if target.operators is not None else ():
        if operator_of(node) not in (target.operators or ()):
            refusals.setdefault(f"it is not known to compute {operator_of(node)} right", node)
    remedy = "Choose another `runtime=`, or outputs before it with `outputs=`."
    problems = {
        f"{describe(node)} cannot run on {target.title}: {why}. {remedy}": node for why, node in refusals.items()
    }
    if problems := problems | opsets.relabel(lowered, opset):
        raise ConversionError(*problems, operators=(source_operator(node)[0] for node in problems.values()))
    try:
        files.check(lowered)
    except GraphError as error:
        raise ConversionError(f"{error}. Choose another `opset=` or `runtime=`.") from error
    for clause, node in cautions.items():
        warnings.warn(f"on {target.title}, {clause} (first in {describe(node)}).", DevplaceWarning, stacklevel=2)
    return lowered


def _typed(model: ir.Model) -> ir.Model:
    if any(value.name and value.type is None for node in model.graph.all_nodes() for value in node.outputs):
        ShapeInferencePass(check_type=False, strict_mode=False)(model)
    return model
