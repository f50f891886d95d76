"""`devplace inspect`: what a model holds."""

from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from devplace.errors import WORDING

from .console import format_bytes, say, say_json, say_table
from .model_options import ModelArgument, PlanNetOption
from .options import InitOption, InputsOption, JsonOption, OutputsOption, RulesOption, parse_inputs

if TYPE_CHECKING:
    from devplace.editing import Summary
    from devplace.tensors import TensorSpec

_listing = partial(typer.Option, rich_help_panel="Listings")


def command(
    path: ModelArgument,
    init: InitOption = None,
    net: PlanNetOption = None,
    inputs: InputsOption = None,
    outputs: OutputsOption = None,
    list_ops: Annotated[bool, _listing("--ops", help="List each operator, with the shapes that it writes.")] = False,
    list_weights: Annotated[bool, _listing("--weights", help="List each weight.")] = False,
    rules: RulesOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show a model's inputs, outputs, operators, parameters and devices, and anything that would stop it.

    \b
    Examples:
      devplace inspect model/
      devplace inspect model.onnx --ops --weights
      devplace inspect predict_net.pbtxt --init init_net.pb --input data:1x3x224x224 --ops
    """
    from devplace.editing import inspect
    from devplace.editing.models import open_model

    fed = parse_inputs(inputs)
    summary = inspect(open_model(path, init, net=net), fed, outputs or (), rules=rules or ())
    if as_json:
        say_json(_report(summary))
        return
    ends = (("input", summary.inputs), ("output", summary.outputs), ("weight", summary.weights if list_weights else {}))
    say_table(("ROLE", "BLOB", "TENSOR"), ((role, n, s or "?") for role, specs in ends for n, s in specs.items()))
    say()
    if list_ops:
        rows = (
            (op.type, device, ", ".join(op.inputs), ", ".join(op.outputs), ", ".join(str(s or "?") for s in results))
            for op, device, results in summary.operators
        )
        say_table(("OPERATOR", "DEVICE", "READS", "WRITES", "TENSORS"), rows)
        say()
    if summary.facts:
        say(f"Model:      {', '.join(f'{name} {text}' for name, text in summary.facts.items())}")
    say(f"Operators:  {_listed(summary.op_counts)}")
    say(f"Devices:    {_listed(summary.devices)}")
    size = format_bytes(summary.parameter_bytes)
    say(f"Parameters: {summary.parameters:,} in {len(summary.weights)} weights ({size})")
    if summary.recipe:
        say("\n  - ".join(["\nTraining recipe:", *map(WORDING.get(), summary.recipe)]))
    trouble = "ONNX's checker finds fault with it" if summary.facts else "It does not convert as it is"
    for title, findings in (("Misplaced blobs", summary.misplaced), (trouble, summary.problems)):
        if findings:
            say("\n  - ".join([f"\n{title}:", *map(WORDING.get(), findings)]))


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.most_common()) or "none"


def _tensors(specs: Mapping[str, "TensorSpec | None"]) -> list[dict[str, object]]:
    return [
        {"name": name, "dtype": spec and spec.dtype.name, "shape": spec and spec.shape} for name, spec in specs.items()
    ]


def _report(summary: "Summary") -> dict[str, object]:
    operators = [
        {
            "type": op.type,
            "name": op.name,
            "device": device,
            "inputs": op.inputs,
            "outputs": _tensors(dict(zip(op.outputs, results, strict=False))),
        }
        for op, device, results in summary.operators
    ]
    return {
        "inputs": _tensors(summary.inputs),
        "outputs": _tensors(summary.outputs),
        "weights": _tensors(summary.weights),
        "parameters": summary.parameters,
        "parameter_bytes": summary.parameter_bytes,
        "operator_counts": summary.op_counts,
        "devices": summary.devices,
        "operators": operators,
        "misplaced": summary.misplaced,
        "problems": list(map(WORDING.get(), summary.problems)),
        "facts": summary.facts,
        "recipe": list(map(WORDING.get(), summary.recipe)),
    }
