"""Converting one model to a file."""

import os
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx

from devplace.arguments import as_input_specs, as_names, as_path, as_paths
from devplace.converting import verifying
from devplace.converting.sources import Subject
from devplace.converting.verifying import Arrays, Verified
from devplace.devices import Device
from devplace.editing.models import open_model
from devplace.errors import DevplaceWarning, UsageError
from devplace.export.exporter import check_options
from devplace.export.signature import make_plan
from devplace.files import PathLike, find_onnx_file
from devplace.graph import metadata
from devplace.graph.files import external_files
from devplace.lowering.targets import DEFAULT_RUNTIME
from devplace.net import Model
from devplace.tensors import GivenInputs, InputSpecs, TensorSpec


@dataclass(frozen=True)
class ConvertedFile:
    """An ONNX file that was written.

    Attributes:
        file: Its path.
        inputs: The type and shape of each input.
        outputs: Those of each output.
        opset: Its opset.
        ir_version: Its IR version.
        nodes: How many nodes it has.
        devices: How many of them are planned for each device.
        verified: What the verification did, if one was asked for.
    """

    file: Path
    inputs: Mapping[str, TensorSpec]
    outputs: Mapping[str, TensorSpec]
    opset: int
    ir_version: int
    nodes: int
    devices: Mapping[str, int]
    verified: Verified | None


def convert(
    model: Model | onnx.ModelProto | PathLike,
    out: PathLike,
    *,
    init: PathLike | None = None,
    net: str | None = None,
    inputs: GivenInputs | None = None,
    outputs: Sequence[str] | None = None,
    opset: int | None = None,
    runtime: str = DEFAULT_RUNTIME,
    device: str | Device | None = None,
    fallback: Iterable[str] = (),
    int8: str = "exact",
    rules: Iterable[PathLike] = (),
    verify: bool = False,
    data: Arrays | None = None,
    expected: Arrays | None = None,
    caffe2: PathLike | None = None,
    rtol: float = 1e-3,
    atol: float = 1e-4,
) -> ConvertedFile:
    """Convert a Caffe2 net, or lower an ONNX model, and write the result. Nothing is written unless all goes well.

    Args:
        model: A Caffe2 model or an ONNX model, loaded or as a path.
        out: The .onnx file to write.
        init: The init net or the file of weights, where `model` is the path of a Caffe2 net.
        net: The net to take from a PlanDef.
        inputs: A shape, or a dtype and a shape, for each input that should not be inferred.
        outputs: The blobs to compute. By default they are inferred.
        opset: The opset to write, from 13 on. By default 21, or an ONNX model's own.
        runtime: The runtime that must compute the result right: `onnxruntime`, `openvino`, `opencv` or a plugin's.
        device: A device to plan the nodes for, such as `cuda:0`.
        fallback: The operators to keep off that device, by type, name or glob.
        int8: `exact` for Caffe2's Int8 arithmetic bit for bit, or `qdq`.
        rules: Rule files for operators of your own.
        verify: Whether to run the result first, in `runtime` where that is installed. It is compared with the
            reference that is given, or with expected.npz beside the net, or else with the model before lowering.
            `data`, `expected` and `caffe2` each imply it.
        data: The inputs to verify with, as arrays or as a file. By default inputs.npz beside the net, or random ones.
        expected: Blobs that were recorded for those inputs, as arrays or as a file.
        caffe2: The Python of a real Caffe2, which then computes the reference.
        rtol: The relative error that verifying allows.
        atol: The absolute error that verifying allows.

    Returns:
        What was written, and how it was verified.

    Raises:
        ConversionError: An operator cannot be converted, or not for this opset or runtime.
        RunError: The result does not run, or differs from the reference.
        FileError: A file cannot be read or written.
        UsageError: The options do not fit together, or `out` is one of the inputs.
    """
    out, rule_files, kept_off = as_path("out", out), as_paths("rules", rules), as_names("fallback", fallback)
    check_options(opset, runtime, device, kept_off, int8)
    if caffe2 is not None and expected is not None:
        raise UsageError("`caffe2=` and `expected=` are two references. Give one of them.")
    opened = open_model(model, init, net=net)
    onnx_file = find_onnx_file(Path(model)) if isinstance(model, str | os.PathLike) else None
    if not isinstance(opened, Model) and (rule_files or int8 != "exact"):
        raise UsageError("`rules=` and `int8=` are for Caffe2 nets, and this is an ONNX model. Leave them out.")
    read = opened.files if isinstance(opened, Model) else (onnx_file, *external_files(opened))
    _refuse_overwriting(out, [*read, *rule_files, data, expected])
    subject = Subject(opened, opset, runtime, device, kept_off, int8, rule_files)
    verify = verify or any(given is not None for given in (data, expected, caffe2))
    if verify and data is None and isinstance(opened, Model) and isinstance(model, str | os.PathLike):
        data, recorded = recordings(Path(model))
        expected = recorded if expected is None else expected
    if data is None and expected is not None:
        raise UsageError("`expected=` needs the inputs from which it was recorded. Pass them with `data=`.")
    specs, wanted = as_input_specs(inputs), as_names("outputs", outputs)
    if data is not None and isinstance(opened, Model):
        specs = {**_told_by_data(opened, specs, wanted, data), **specs}
    exported = subject.export(specs, wanted)
    verified = verifying.verify(subject, exported, data, expected, caffe2, rtol, atol) if verify else None
    exported.save(out)
    result, nodes = exported.model, list(exported.model.graph.all_nodes())
    devices = Counter(node.metadata_props[metadata.DEVICE] for node in nodes if metadata.DEVICE in node.metadata_props)
    versions = result.opset_imports.get("", 0), result.ir_version
    return ConvertedFile(out, exported.inputs, exported.outputs, *versions, len(nodes), dict(devices), verified)


def recordings(net: Path) -> tuple[Path | None, Path | None]:
    """The inputs that lie beside a net, and the blobs that were recorded for them."""
    data, expected = ((net if net.is_dir() else net.parent) / name for name in ("inputs.npz", "expected.npz"))
    return (data, expected if expected.is_file() else None) if data.is_file() else (None, None)


def _told_by_data(model: Model, inputs: InputSpecs, outputs: Sequence[str], data: Arrays) -> InputSpecs:
    """The type and the rank of each input that the net does not describe."""
    with warnings.catch_warnings(action="ignore", category=DevplaceWarning):
        unknown = make_plan(model, inputs, outputs).unknown_inputs
    arrays = verifying.as_arrays(data) if unknown else {}
    return {name: (arrays[name].dtype, (None,) * arrays[name].ndim) for name in unknown if name in arrays}


def _refuse_overwriting(out: Path, read: Iterable[object]) -> None:
    paths = [Path(path) for path in read if isinstance(path, str | os.PathLike)]
    if out.exists() and any(path.exists() and out.samefile(path) for path in paths):
        raise UsageError(f"{out} is one of the inputs, and would be overwritten. Choose another output.")
