"""Exporting a whole model: its inputs, the weights that it needs, its operators and its outputs."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx
import onnx_ir as ir

from devplace.arguments import as_names
from devplace.devices import Device
from devplace.errors import ConversionError, DevplaceWarning, GraphError, UsageError
from devplace.export.context import Absent, Blob, Options
from devplace.export.converter import Converter, tensor_of
from devplace.export.omissions import warn_of_omissions
from devplace.export.signature import make_plan
from devplace.export.table import read_tables
from devplace.files import PathLike
from devplace.garbage import rare_collections
from devplace.graph import Builder, files
from devplace.graph.builder import OPSET
from devplace.graph.empty_axes import keep_empty_axes
from devplace.graph.peepholes import sink_transposes
from devplace.graph.pins import pin_nodes
from devplace.net import Model
from devplace.net.model import require_model
from devplace.net.versions import Version
from devplace.placement import place
from devplace.tensors import GivenInputs, TensorSpec

INT8_MODES = ("exact", "qdq")

_ONNX_RUNTIME = "onnxruntime"
_CAFFE2_DEVICES = ("cpu", "cuda", "hip", "ideep")


@dataclass(frozen=True)
class Export:
    """A checked ONNX model, whose weights are still views of the files that they came from.

    Attributes:
        model: The model, in ONNX's in-memory form.
        inputs: The type and shape of each input.
        outputs: Those of each output, by its ONNX name: its blob's, with a suffix if that overwrites an input.
        output_blobs: The blob behind each output.
    """

    model: ir.Model
    inputs: Mapping[str, TensorSpec]
    outputs: Mapping[str, TensorSpec]
    output_blobs: Sequence[str]

    def save(self, path: PathLike) -> None:
        """Write the model atomically and in constant memory.

        Args:
            path: The .onnx file. Weights of over 2 GB in all go to `path` + `.data`.

        Raises:
            FileError: The file cannot be written.
        """
        files.save_onnx(self.model, path)

    def proto(self) -> onnx.ModelProto:
        """Put the model and its weights into one message.

        Returns:
            The message.

        Raises:
            GraphError: The model is larger than the 2 GB that a message can hold.
        """
        return files.to_proto(self.model)


def to_onnx(
    model: Model,
    inputs: GivenInputs | None = None,
    outputs: Sequence[str] | None = None,
    *,
    int8: str = "exact",
    rules: Iterable[PathLike] = (),
    training: bool = False,
    opset: int | None = None,
    runtime: str = _ONNX_RUNTIME,
    device: str | Device | None = None,
    fallback: Iterable[str] = (),
) -> onnx.ModelProto:
    """Convert as much of a Caffe2 model as its outputs need to a standard ONNX message.

    Args:
        model: The net and its weights.
        inputs: For each input that should not be inferred: a shape, a (dtype, shape), or the (elem_type, shape) of
            Caffe2's own exporter. A size may be a name or None, to leave it dynamic.
        outputs: The blobs to compute. By default they are inferred.
        int8: `exact` for Caffe2's Int8 arithmetic bit for bit, or `qdq` for QuantizeLinear and DequantizeLinear.
        rules: Rule files for operators of your own.
        training: Whether each float weight stays an initializer with its blob's name and layout, and SpatialBN and
            Dropout become one inference-mode node each.
        opset: The opset to write, from 13 on, with the oldest IR version that allows it. By default 21.
        runtime: The runtime that must compute the result right: `onnxruntime`, `openvino`, `opencv` or a plugin's.
        device: A device to plan the nodes for, such as `cuda:0`.
        fallback: The operators to keep off that device, by type, name or glob.

    Returns:
        The checked model.

    Raises:
        ConversionError: An operator cannot be converted, or not for this opset or runtime, or an input is not known.
        NetError: A name is not a blob of the net.
        UsageError: An option is wrong.
    """
    where: dict[str, Any] = {"opset": opset, "runtime": runtime, "device": device, "fallback": fallback}
    return export(model, inputs, outputs, int8=int8, rules=rules, training=training, **where).proto()


@rare_collections()
def export(
    model: Model,
    inputs: GivenInputs | None = None,
    outputs: Sequence[str] | None = None,
    *,
    int8: str = "exact",
    rules: Iterable[PathLike] = (),
    training: bool = False,
    opset: int | None = None,
    runtime: str = _ONNX_RUNTIME,
    device: str | Device | None = None,
    fallback: Iterable[str] = (),
) -> Export:
    """Like `to_onnx`, but leave the weights in their files, so that a model of any size can be saved.

    Args:
        model: As for `to_onnx`.
        inputs: As for `to_onnx`.
        outputs: As for `to_onnx`.
        int8: As for `to_onnx`.
        rules: As for `to_onnx`.
        training: As for `to_onnx`.
        opset: As for `to_onnx`.
        runtime: As for `to_onnx`.
        device: As for `to_onnx`.
        fallback: As for `to_onnx`.

    Returns:
        The checked model, with its inputs and outputs.

    Raises:
        ConversionError: An operator cannot be converted, or not for this opset or runtime, or an input is not known.
        NetError: A name is not a blob of the net.
        UsageError: An option is wrong.
    """
    require_model(model)
    fallback = as_names("fallback", fallback)
    check_options(opset, runtime, device, fallback, int8)
    if training and (opset not in (None, OPSET) or runtime != _ONNX_RUNTIME):
        raise UsageError("lowering folds the weights that `training=True` keeps. Leave `opset=` and `runtime=` out.")
    is_caffe2_device = device is not None and Device.parse(device).kind in _CAFFE2_DEVICES
    if device is not None and is_caffe2_device and not (plan := make_plan(model, inputs, outputs)).problems:
        inputs, outputs = plan.inputs, plan.outputs
        undeclared = replace(model, net=replace(model.net, external_outputs=()))
        model = place(undeclared, device, fallback, inputs=plan.inputs, outputs=outputs)
    exported = _convert(model, inputs, outputs, Options(int8, training), rules)
    if runtime == _ONNX_RUNTIME and not training:
        keep_empty_axes(exported.model)
    if opset is not None or runtime != _ONNX_RUNTIME:
        from devplace.lowering import lower  # Training and running are spared its import.

        exported = replace(exported, model=lower(exported.model, opset, runtime))
    if device is not None and not is_caffe2_device:
        pin_nodes(exported.model, device, fallback)
    return exported


def check_options(
    opset: int | None, runtime: str, device: str | Device | None, fallback: Sequence[str], int8: str
) -> None:
    """Refuse a wrong call before any file is read."""
    if opset is not None or runtime != _ONNX_RUNTIME:
        from devplace.lowering.pipeline import choose

        choose(opset, runtime)
    if int8 not in INT8_MODES:
        raise UsageError(f"there is no int8 mode {int8!r}. Choose one of: {', '.join(INT8_MODES)}.")
    if fallback and device is None:
        raise UsageError("`fallback=` keeps operators off a device, so it needs `device=`.")
    if device is not None and Device.parse(device).kind != "cpu" and runtime != _ONNX_RUNTIME:
        raise UsageError("only ONNX Runtime obeys the plan that `device=` makes. Leave it out, or `runtime=`.")


def _convert(
    model: Model, inputs: GivenInputs | None, outputs: Sequence[str] | None, options: Options, rules: Iterable[PathLike]
) -> Export:
    plan = make_plan(model, inputs, outputs)
    g = Builder(model.net.name or "main", rewrites=[sink_transposes])
    converter = Converter(g, options, read_tables(rules), pins=_is_placed(model))
    converter.problems += plan.problems
    after = plan.run(converter, model)

    results = {}
    for name in plan.outputs:
        blob = after.get(name, Absent(f"nothing writes the output {name!r} on every path. Choose another."))
        if (value := tensor_of(blob)) is not None:
            value = g.output(name, value)
            results[value.ir.name or name] = value.spec
        elif isinstance(blob, Absent) and blob.reason:
            converter.problems.append(blob.reason)
    converter.raise_problems()
    try:
        files.check(g.finish())
    except GraphError as error:
        raise ConversionError(f"{error}. Check the shapes given with `inputs=`.") from error
    if not options.training:
        warn_of_omissions(
            plan, () if outputs else model.net.external_outputs, {name: after[name] for name in plan.outputs}
        )
    return Export(g.model, plan.inputs, results, plan.outputs)


def blob_specs(
    model: Model, inputs: GivenInputs | None = None, *, rules: Iterable[PathLike] = ()
) -> dict[Version, TensorSpec]:
    """Find the type and shape of each value of each blob of a net, also where it cannot be converted as a whole.

    Args:
        model: The net and its weights.
        inputs: As for `to_onnx`.
        rules: As for `to_onnx`.

    Returns:
        The type and shape by blob and number of writes, as far as they can be found.

    Raises:
        NetError: An input is not a blob of the net.
    """
    require_model(model)
    plan = make_plan(model, inputs, whole_net=True)
    versions: dict[Version, Blob] = {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DevplaceWarning)
        plan.run(Converter(Builder(), Options(), read_tables(rules), pins=False), model, versions)
    return {version: value.spec for version, blob in versions.items() if (value := tensor_of(blob)) is not None}


def _is_placed(model: Model) -> bool:
    options = {model.net.device_option, *(op.device_option for op in model.net.walk())}
    return any(Device.from_option(option).kind != "cpu" for option in options)
