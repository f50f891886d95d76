"""`devplace inspect`: what a net holds."""

from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated

import typer

from .console import format_bytes, say, say_json, say_table
from .options import InitOption, InputsOption, JsonOption, NetArgument, OutputsOption, RulesOption, parse_inputs

if TYPE_CHECKING:
    from devplace.export.summary import Summary
    from devplace.tensors import TensorSpec


def command(
    net: NetArgument,
    init: InitOption = None,
    inputs: InputsOption = None,
    outputs: OutputsOption = None,
    list_ops: Annotated[
        bool, typer.Option("--ops", help="List each operator, with the shapes that it writes.")
    ] = False,
    list_weights: Annotated[bool, typer.Option("--weights", help="List each weight.")] = False,
    rules: RulesOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show a net's inputs, outputs, operators, parameters and devices, and anything that would stop it.

    \b
    Examples:
      devplace inspect model/
      devplace inspect predict_net.pbtxt --init init_net.pb --input data:1x3x224x224 --ops
    """
    from devplace.net import load

    fed = parse_inputs(inputs)
    model = load(net, init)

    from devplace.export.summary import summarize

    summary = summarize(model, fed, outputs, rules or ())
    if as_json:
        say_json(_report(summary))
        return
    ends = (("input", summary.inputs), ("output", summary.outputs), ("weight", summary.weights if list_weights else {}))
    say_table(("ROLE", "BLOB", "TENSOR"), ((role, n, s or "?") for role, specs in ends for n, s in specs.items()))
    say()
    if list_ops:
        rows = (
            (op.type, device, ", ".join(op.inputs), ", ".join(op.outputs), ", ".join(str(s or "?") for s in results))
            for op, device, results in summary.steps
        )
        say_table(("OPERATOR", "DEVICE", "READS", "WRITES", "TENSORS"), rows)
        say()
    count, size = _parameters(summary)
    say(f"Operators:  {_listed(summary.op_counts)}")
    say(f"Devices:    {_listed(Counter(step.device for step in summary.steps))}")
    say(f"Parameters: {count:,} in {len(summary.weights)} weights ({format_bytes(size)})")
    for title, findings in (("Misplaced blobs", summary.misplaced), ("It does not convert as it is", summary.problems)):
        if findings:
            say("\n  - ".join([f"\n{title}:", *findings]))


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.most_common()) or "none"


def _parameters(summary: "Summary") -> tuple[int, int]:
    sizes = [(spec.nbytes or 0, spec.dtype.itemsize) for spec in summary.weights.values()]
    return sum(size // item for size, item in sizes), sum(size for size, _ in sizes)


def _tensors(specs: Mapping[str, "TensorSpec | None"]) -> list[dict[str, object]]:
    return [
        {"name": name, "dtype": spec and spec.dtype.name, "shape": spec and spec.shape} for name, spec in specs.items()
    ]


def _report(summary: "Summary") -> dict[str, object]:
    count, size = _parameters(summary)
    operators = [
        {
            "type": op.type,
            "name": op.name,
            "device": device,
            "inputs": op.inputs,
            "outputs": _tensors(dict(zip(op.outputs, results, strict=False))),
        }
        for op, device, results in summary.steps
    ]
    return {
        "inputs": _tensors(summary.inputs),
        "outputs": _tensors(summary.outputs),
        "weights": _tensors(summary.weights),
        "parameters": count,
        "parameter_bytes": size,
        "operator_counts": summary.op_counts,
        "devices": Counter(step.device for step in summary.steps),
        "operators": operators,
        "misplaced": summary.misplaced,
        "problems": summary.problems,
    }
