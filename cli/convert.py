"""`devplace convert`: a Caffe2 net, a tree of them or an ONNX model to the ONNX that a runtime needs."""

import dataclasses
import textwrap
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from devplace.errors import WORDING, UsageError

from .console import format_bytes, note, say, say_json, say_table
from .options import (
    FallbackOption,
    InitOption,
    InputsOption,
    Int8Option,
    JsonOption,
    OutputsOption,
    RulesOption,
    parse_inputs,
)

if TYPE_CHECKING:
    from devplace.converting import ConvertedFile, NetOutcome

_TARGET, _VERIFYING, _TREES = "Where it will run", "Verifying", "Many nets"
_PIN_ADVICE = (
    "Stock ONNX Runtime keeps the pinned nodes on the CPU if you call\n"
    '  options.add_session_config_entry("session.layer_assignment_settings", "cpu(=cpu)")\n'
    "devplace.Executor and `devplace run` do that for you."
)


def _option(panel: str, name: str, help: str, metavar: str | None = None, **settings: Any) -> Any:
    return typer.Option(*name.split(), help=help, metavar=metavar, rich_help_panel=panel, **settings)


def command(
    model: Annotated[
        Path, typer.Argument(metavar="NET", help="A net, its folder, a tree of folders, or an .onnx file.")
    ],
    out: Annotated[
        Path, typer.Option("-o", "--out", metavar="MODEL.onnx", help="The file to write; for a tree, the folder.")
    ],
    init: InitOption = None,
    net: Annotated[str | None, typer.Option("--net", metavar="NAME", help="The net to take from a PlanDef.")] = None,
    inputs: InputsOption = None,
    outputs: OutputsOption = None,
    opset: Annotated[int | None, _option(_TARGET, "--opset", "The opset, from 13 on. Default: 21.", "N")] = None,
    runtime: Annotated[
        str, _option(_TARGET, "--runtime", "onnxruntime, openvino or opencv: write what it computes right.", "NAME")
    ] = "onnxruntime",
    device: Annotated[
        str | None, _option(_TARGET, "--device", "Plan the nodes for this device, such as cuda:0.", "DEVICE")
    ] = None,
    fallback: FallbackOption = None,
    int8: Int8Option = "exact",
    rules: RulesOption = None,
    verify: Annotated[
        bool, _option(_VERIFYING, "--verify", "Run the result first, and compare it with a reference if there is one.")
    ] = False,
    data: Annotated[
        Path | None, _option(_VERIFYING, "--data", "The inputs. Default: NET's inputs.npz, or random ones.", "FILE")
    ] = None,
    expected: Annotated[
        Path | None, _option(_VERIFYING, "--expected", "Recorded blobs. Default: NET's expected.npz.", "FILE")
    ] = None,
    caffe2: Annotated[
        Path | None, _option(_VERIFYING, "--caffe2", "Compare with the real Caffe2 of this Python.", "PYTHON")
    ] = None,
    rtol: Annotated[float, _option(_VERIFYING, "--rtol", "The relative error that is allowed.", min=0)] = 1e-3,
    atol: Annotated[float, _option(_VERIFYING, "--atol", "The absolute error that is allowed.", min=0)] = 1e-4,
    recursive: Annotated[
        bool, _option(_TREES, "-r --recursive", "Convert every net below NET. Implied if NET holds only folders.")
    ] = False,
    jobs: Annotated[int | None, _option(_TREES, "-j --jobs", "Nets at once. Default: one to a processor.", "N")] = None,
    force: Annotated[bool, _option(_TREES, "--force", "Convert also the nets that are up to date.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Convert a Caffe2 net to standard ONNX, or lower an ONNX model. Inputs and outputs are inferred unless named.

    \b
    Examples:
      devplace convert model/ -o model.onnx --verify
      devplace convert predict_net.pb --init init_net.pb -o model.onnx --input data:Nx3x224x224 --output prob
      devplace convert model/ -o model.onnx --opset 17 --caffe2 ~/caffe2/bin/python
      devplace convert model.onnx -o for_openvino.onnx --runtime openvino --verify
      devplace convert models/ -o converted/ --recursive
      devplace convert detector/ -o detector.onnx --device cuda:0 --fallback TopK
    """
    from devplace.converting import convert, convert_tree
    from devplace.converting.trees import is_tree

    fed = parse_inputs(inputs)
    shared: dict[str, Any] = {"inputs": fed, "opset": opset, "runtime": runtime, "int8": int8, "rules": rules or ()}
    shared |= {"device": device, "fallback": fallback or (), "verify": verify, "caffe2": caffe2}
    shared |= {"rtol": rtol, "atol": atol}
    single: dict[str, Any] = {"init": init, "net": net, "outputs": outputs or None, "data": data, "expected": expected}
    if recursive or (out.suffix.lower() != ".onnx" and is_tree(model)):
        for name in (name for name, given in single.items() if given is not None):
            raise UsageError(f"`{name}=` is for one net, and {model} is a tree of them. Leave it out.")
        progress = None if as_json else lambda outcome: note(f"{outcome.net}: {outcome.status}")
        _print_tree(convert_tree(model, out, jobs=jobs, force=force, progress=progress, **shared), out, as_json)
        return
    if jobs is not None or force:
        raise UsageError("--jobs and --force are for a tree of nets, so they need --recursive.")
    report = _report(convert(model, out, **single, **shared), given_inputs=fed, are_outputs_given=bool(outputs))
    if as_json:
        say_json(report)
    else:
        _print(report)
    if len(report["devices"]) > 1:
        note(_PIN_ADVICE)


def _report(result: "ConvertedFile", given_inputs: Collection[str], are_outputs_given: bool) -> dict[str, Any]:
    ends = {
        role: [
            {"name": name, "dtype": spec.dtype.name, "shape": spec.shape, "inferred": name not in given}
            for name, spec in specs.items()
        ]
        for role, specs, given in (
            ("inputs", result.inputs, given_inputs),
            ("outputs", result.outputs, result.outputs if are_outputs_given else ()),
        )
    }
    facts = {name: getattr(result, name) for name in ("opset", "ir_version", "nodes", "devices")}
    verified = {"verified": result.verified._asdict()} if result.verified else {}
    return {"file": str(result.file), **ends, **facts, **verified, "bytes": result.file.stat().st_size}


def _print(report: dict[str, Any]) -> None:
    from devplace.tensors import format_shape

    rows = (
        (role[:-1], end["name"], end["dtype"] + format_shape(end["shape"]), "inferred" if end["inferred"] else "given")
        for role in ("inputs", "outputs")
        for end in report[role]
    )
    say_table(("ROLE", "BLOB", "TENSOR", "SOURCE"), rows)
    if verified := report.get("verified"):
        data, errors = verified["data"] or "random inputs", verified["largest_errors"]
        if errors:
            within = f"within {max(errors.values()):.2g} of {verified['expected']}"
            say(f"Verified: {', '.join(errors)} {within}. It ran in {verified['runtime']}, on {data}.")
        else:
            say(f"Verified that it runs on {data}. To compare values, pass --expected or --caffe2.")
    devices = "".join(f", {count} on {device}" for device, count in report["devices"].items())
    size = format_bytes(report["bytes"])
    say(f"Wrote {report['file']} ({size}, opset {report['opset']}, {report['nodes']} nodes{devices}).")


def _print_tree(outcomes: "list[NetOutcome]", out: Path, as_json: bool) -> None:
    from devplace.converting.trees import FAILED, REPORT, report_of

    def detail(outcome: "NetOutcome") -> str:
        if outcome.status != FAILED:
            return f"{outcome.file}" + (f" ({len(outcome.warnings)} warnings)" if outcome.warnings else "")
        return ", ".join(outcome.blocking_operators) or textwrap.shorten(WORDING.get()(outcome.problems[0]), 200)

    report = report_of(list(map(dataclasses.asdict, outcomes)))
    if as_json:
        say_json(report)
    else:
        say_table(("NET", "STATUS", "FILE OR OBSTACLE"), ((each.net, each.status, detail(each)) for each in outcomes))
        if blocking := report["blocking_operators"]:
            say("Operators that block nets: " + ", ".join(f"{name} ({len(nets)})" for name, nets in blocking.items()))
        totals = ", ".join(f"{count} {status}" for status, count in report["totals"].items())
        say(f"{totals}. Every reason and warning is in {out / REPORT}.")
    if report["totals"][FAILED]:
        raise typer.Exit(1)
