"""Naming what an export leaves out although Caffe2's run depends on it, or shows it."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence

from devplace.errors import DevplaceWarning
from devplace.export.context import Blob, Quantized
from devplace.export.plan import ExportPlan
from devplace.export.sharing import changes_values
from devplace.net import Op
from devplace.net.roles.outputs import tensorless_blobs
from devplace.net.versions import Dataflow, Version

_PREPROCESSING_READERS = ("ImageInput", "VideoInput")
_ABOUT_READING = ("batch_size", "decode_threads", "is_test", "label_type", "order", "use_gpu_transform", "use_cudnn")
_ABOUT_CUDNN = ("cudnn_exhaustive_search", "ws_nbytes_limit")


def warn_of_omissions(plan: ExportPlan, declared: Sequence[str], outputs: Mapping[str, Blob]) -> None:
    for message in (
        *_declared_outputs(plan, declared),
        *_side_effects(plan),
        *_preprocessing(plan),
        *_state(plan),
        *_scales(outputs),
    ):
        warnings.warn(message, DevplaceWarning, stacklevel=3)


def _declared_outputs(plan: ExportPlan, declared: Sequence[str]) -> Iterator[str]:
    kept = {*plan.outputs, *plan.inputs, *tensorless_blobs(plan.net)}
    if dropped := [blob for blob in dict.fromkeys(declared) if blob not in kept]:
        yield f"the declared outputs {_some(dropped)} belong to the backward pass, and are left out."


def _some(blobs: Sequence[str]) -> str:
    return ", ".join(map(repr, blobs[:3])) + (f" and {len(blobs) - 3} more" if len(blobs) > 3 else "")


def _side_effects(plan: ExportPlan) -> Iterator[str]:
    """Nothing can need an operator with no outputs: it checks, prints or saves."""
    types = {op.type: None for op in plan.net.walk() if not op.outputs and not op.nested_nets}
    if types:
        yield f"the ONNX model leaves out the operators that write no blob, and so what they do: {', '.join(types)}."


def _preprocessing(plan: ExportPlan) -> Iterator[str]:
    for position, blobs in plan.fed_at.items():
        op = plan.net.ops[position]
        if op.type in _PREPROCESSING_READERS and op.outputs[0] in blobs:
            settings = (f"{k}={v!r:.60}" for k, v in op.args.items() if k not in (*_ABOUT_READING, *_ABOUT_CUDNN))
            yield (
                f"the input {op.outputs[0]!r} takes the place of {op.type}, so feed it images that are decoded and "
                f"preprocessed as that did it ({', '.join(settings) or 'with no arguments'})."
            )


def _state(plan: ExportPlan) -> Iterator[str]:
    """Training is expected to change weights. Any other net that does so gives new results on each run."""
    ops = plan.net.ops
    if any(op.is_gradient_op or ("Gradient" in op.type and op.type != "StopGradient") for op in plan.net.walk()):
        return
    flow = Dataflow(ops)
    changed = [blob for blob in plan.weights if _is_read(flow, blob) and any(_changers(ops, flow, blob))]
    if changed:
        yield (
            f"the net changes {_some(changed)}, which its next run would read. An ONNX model keeps no state, so "
            "each run is like the first. To carry the state yourself, name it in both `inputs=` and `outputs=`."
        )


def _is_read(flow: Dataflow, blob: str) -> bool:
    """A branch that merely may keep a placeholder does not read it."""
    return any(Version(blob, 0) in flow.reads[position] for position in flow.consumers.get(Version(blob, 0), ()))


def _changers(ops: tuple[Op, ...], flow: Dataflow, blob: str) -> Iterable[Op]:
    writers = (ops[flow.producer[Version(blob, number)]] for number in range(1, flow.final(blob).number + 1))
    # SpatialBN in training mode has a warning of its own.
    return (op for op in writers if changes_values(op, blob) and op.type != "SpatialBN")


def _scales(outputs: Mapping[str, Blob]) -> Iterator[str]:
    for name, blob in outputs.items():
        if isinstance(blob, Quantized):
            yield (
                f"the output {name!r} is an Int8 tensor, of which ONNX holds only the integers. "
                f"It stands for {blob.scale:.9g} * ({name} - {blob.zero_point})."
            )
