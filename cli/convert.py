"""`devplace convert`: a Caffe2 net to a standard ONNX model."""

import functools
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from devplace.errors import RunError, UsageError

from .console import format_bytes, note, say, say_json, say_table
from .options import (
    FallbackOption,
    InitOption,
    InputsOption,
    Int8Option,
    JsonOption,
    NetArgument,
    OutputsOption,
    RulesOption,
    parse_inputs,
    refuse_overwriting,
)

if TYPE_CHECKING:
    from devplace.export import Export
    from devplace.net import Model
    from devplace.runtime.verify import Convert

_PIN_ADVICE = (
    "Stock ONNX Runtime keeps the pinned nodes on the CPU if you call\n"
    '  options.add_session_config_entry("session.layer_assignment_settings", "cpu(=cpu)")\n'
    "devplace.Executor and `devplace run` do that for you."
)


def command(
    net: NetArgument,
    out: Annotated[Path, typer.Option("-o", "--out", metavar="MODEL.onnx", help="The file to write.")],
    init: InitOption = None,
    inputs: InputsOption = None,
    outputs: OutputsOption = None,
    device: Annotated[
        str | None, typer.Option("--device", metavar="DEVICE", help="Plan the nodes for this device, such as cuda:0.")
    ] = None,
    fallback: FallbackOption = None,
    int8: Int8Option = "exact",
    rules: RulesOption = None,
    verify: Annotated[
        bool,
        typer.Option("--verify", help="Run the result first, and compare it with recorded blobs if there are any."),
    ] = False,
    data: Annotated[
        Path | None, typer.Option("--data", metavar="FILE", help="Inputs to verify with. Default: NET's inputs.npz.")
    ] = None,
    expected: Annotated[
        Path | None,
        typer.Option("--expected", metavar="FILE", help="Blobs recorded from Caffe2. Default: NET's expected.npz."),
    ] = None,
    rtol: Annotated[float, typer.Option(min=0, help="The relative error that --verify allows.")] = 1e-3,
    atol: Annotated[float, typer.Option(min=0, help="The absolute error that --verify allows.")] = 1e-4,
    as_json: JsonOption = False,
) -> None:
    """Convert a Caffe2 net to standard ONNX. Inputs and outputs are inferred unless you name them.

    \b
    Examples:
      devplace convert model/ -o model.onnx --verify
      devplace convert predict_net.pb --init init_net.pb -o model.onnx --input data:Nx3x224x224 --output prob
      devplace convert detector/ -o detector.onnx --device cuda:0 --fallback TopK
    """
    from devplace.net import load

    fed = parse_inputs(inputs)
    if fallback and device is None:
        raise UsageError("--fallback keeps operators off a device, so it needs --device.")
    model = load(net, init)
    refuse_overwriting([out], [*model.files, *(rules or ()), data, expected])

    from devplace.export import export
    from devplace.export.devices import export_for

    convert = functools.partial(export, model, int8=int8, rules=rules or ())
    exported = export_for(model, device, fallback or (), fed, outputs, int8=int8, rules=rules or ())
    report = _report(exported, out, given_inputs=fed, are_outputs_given=bool(outputs))
    if verify or data or expected:
        folder = net if net.is_dir() else net.parent
        if data is None and (folder / "inputs.npz").is_file():
            data = folder / "inputs.npz"
            expected = expected or (path if (path := folder / "expected.npz").is_file() else None)
        report["verified"] = _verify(model, exported, convert, data, expected, rtol, atol)
    exported.save(out)
    report["bytes"] = out.stat().st_size
    if as_json:
        say_json(report)
    else:
        _print(report)
    if len(report["devices"]) > 1:
        note(_PIN_ADVICE)


def _report(exported: "Export", out: Path, given_inputs: Collection[str], are_outputs_given: bool) -> dict[str, Any]:
    from devplace.graph.metadata import DEVICE

    nodes = list(exported.model.graph.all_nodes())
    ends = {
        role: [
            {"name": name, "dtype": spec.dtype.name, "shape": spec.shape, "inferred": name not in given}
            for name, spec in specs.items()
        ]
        for role, specs, given in (
            ("inputs", exported.inputs, given_inputs),
            ("outputs", exported.outputs, exported.outputs if are_outputs_given else ()),
        )
    }
    devices = Counter(node.metadata_props[DEVICE] for node in nodes if DEVICE in node.metadata_props)
    return {"file": str(out), **ends, "nodes": len(nodes), "devices": dict(devices)}


def _verify(
    model: "Model",
    exported: "Export",
    convert: "Convert",
    data: Path | None,
    expected: Path | None,
    rtol: float,
    atol: float,
) -> dict[str, Any]:
    from devplace.data import read_arrays
    from devplace.runtime import verify as verification

    if data is None and expected is not None:
        raise UsageError("--expected needs the inputs from which it was recorded. Pass them with --data.")
    outputs = exported.output_blobs
    inputs = verification.made_up_inputs(model, exported, convert, outputs) if data is None else read_arrays(data)
    if expected is None:
        verification.run_export(exported, inputs)
        return {"data": data, "expected": None, "largest_errors": {}}
    results = verification.compare(model, exported, convert, outputs, inputs, read_arrays(expected), rtol, atol)
    if wrong := [result for result in results if result.fault]:
        lines = [f"  {result.blob!r} {result.fault}" for result in wrong[:10]]
        agreeing = results[: results.index(wrong[0])]
        raise RunError(
            f"the result differs from {expected}, so nothing was written. "
            f"The first recorded blob to diverge comes from {wrong[0].producer or 'the init net'}"
            + (f", after {agreeing[-1].blob!r} agreed:\n" if agreeing else ":\n")
            + "\n".join(lines)
            + "\nRecord more of the blobs before it to narrow this down, and check the weights, --rtol and --atol."
        )
    return {"data": data, "expected": expected, "largest_errors": {r.blob: r.largest_error for r in results}}


def _print(report: dict[str, Any]) -> None:
    from devplace.tensors import format_shape

    rows = (
        (role[:-1], end["name"], end["dtype"] + format_shape(end["shape"]), "inferred" if end["inferred"] else "given")
        for role in ("inputs", "outputs")
        for end in report[role]
    )
    say_table(("ROLE", "BLOB", "TENSOR", "SOURCE"), rows)
    if (verified := report.get("verified")) and (errors := verified["largest_errors"]):
        say(f"Verified: {', '.join(errors)} within {max(errors.values()):.2g} of {verified['expected']}.")
    elif verified:
        say(f"Verified that it runs on {verified['data'] or 'random inputs'}. To compare values, pass --expected.")
    devices = "".join(f", {count} on {device}" for device, count in report["devices"].items())
    say(f"Wrote {report['file']} ({format_bytes(report['bytes'])}, {report['nodes']} nodes{devices}).")
