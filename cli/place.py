"""`devplace place`: plan a model for a device, and explain the result."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from devplace.errors import DevplaceError, UsageError

from .console import format_bytes, note, say, say_json, say_table, warn
from .model_options import ModelArgument, PlanNetOption, TextOption, files_to_write, write_model
from .options import (
    FallbackOption,
    InitOption,
    InputsOption,
    InputSpecs,
    JsonOption,
    OutputsOption,
    RulesOption,
    parse_inputs,
    refuse_overwriting,
)

if TYPE_CHECKING:
    from devplace.net import Model
    from devplace.placement import Explanation
    from devplace.placement.explanation import PlacedOp
    from devplace.placement.request import BlobSpecs


_where = partial(typer.Option, rich_help_panel="Placement")
_result = partial(typer.Option, rich_help_panel="Result")


def command(
    path: ModelArgument,
    device: Annotated[
        str,
        _where("--device", metavar="DEVICE", help="cpu or cuda:N; for Caffe2 also hip:N or ideep, for ONNX webgpu."),
    ],
    out: Annotated[
        Path | None,
        _result("-o", "--out", metavar="PATH", help="The folder or .onnx file to write. Without it, only explain."),
    ] = None,
    init: InitOption = None,
    net: PlanNetOption = None,
    fallback: FallbackOption = None,
    inputs: InputsOption = None,
    outputs: OutputsOption = None,
    minimize_copies: Annotated[
        bool, _where("--minimize-copies", help="Move cheap operators to the CPU where that saves traffic.")
    ] = False,
    picture: Annotated[Path | None, _result("--draw", metavar="FILE", help="Draw the result as an SVG.")] = None,
    text: TextOption = False,
    rules: RulesOption = None,
    as_json: JsonOption = False,
) -> None:
    """Plan a Caffe2 net or an ONNX model for a device, and explain each fallback and copy. The device may be absent.

    \b
    Examples:
      devplace place model/ --device cuda:0 -o on_gpu/ --draw placed.svg
      devplace place model/ --device cuda:0 --fallback TopK --fallback '!GenerateProposals' --minimize-copies
      devplace place model.onnx --device cuda:0 --fallback NonMaxSuppression -o placed.onnx
      devplace place on_gpu/ --device cpu -o on_cpu/
    """
    from devplace.devices import Device
    from devplace.editing.models import open_model
    from devplace.files import Outputs
    from devplace.net import Model
    from devplace.placement import draw, explain, place

    target, fed = Device.parse(device), parse_inputs(inputs)
    if picture is not None and picture.suffix.lower() != ".svg":
        raise UsageError(f"--draw writes SVG, so name the file {picture.stem}.svg.")
    model = open_model(path, init, net=net)
    nets = files_to_write(model, path, out, text, rules or ())
    refuse_overwriting([picture], [path, init, *(rules or ())])
    specs = _specs_finder(fed, rules or []) if isinstance(model, Model) else None
    if rules and specs is None:
        raise UsageError("--rules converts a Caffe2 net's operators, and this is an ONNX model. Leave it out.")
    placed = place(
        model, target, fallback or (), inputs=fed, outputs=outputs or (), minimize_copies=minimize_copies, specs=specs
    )
    explanation = explain(placed, specs(placed)) if specs and isinstance(placed, Model) else explain(placed, inputs=fed)
    with Outputs() as files:
        if picture is not None:
            with files.open(picture) as file:
                file.write(draw(explanation, format_bytes).encode())
        if nets:
            write_model(placed, nets, text)
    if as_json:
        say_json({"device": str(target), **_report(explanation)})
    else:
        _print(explanation)
    if written := [str(each) for each in (*nets, picture) if each]:
        note(f"wrote {', '.join(written)}")


def _specs_finder(inputs: InputSpecs, rules: list[Path]) -> "BlobSpecs":
    from devplace.net.versions import Version
    from devplace.tensors import TensorSpec

    def find(model: "Model") -> dict[Version, TensorSpec]:
        from devplace.export import blob_specs

        read = {blob for op in model.net.ops for blob in op.inputs}
        declared = {name: spec for name, spec in model.value_info.items() if name in read}
        try:
            return blob_specs(model, {**declared, **inputs}, rules=rules)
        except DevplaceError as error:
            # Placement needs no conversion rule, so a net that cannot be converted is placed all the same.
            warn(f"the sizes of the tensors are unknown: {error}")
            return {}

    return find


def _report(explanation: "Explanation") -> dict[str, object]:
    def copies(steps: "list[PlacedOp]") -> list[dict[str, object]]:
        return [
            {
                "blob": step.label,
                "from": str(copy.source),
                "to": str(copy.destination),
                "dtype": copy.spec and copy.spec.dtype.name,
                "shape": copy.spec and copy.spec.shape,
                "bytes": copy.bytes,
                "times": copy.free_sizes,
            }
            for step in steps
            if (copy := step.transfer)
        ]

    return {
        "inputs": explanation.inputs,
        "outputs": explanation.outputs,
        "operators": {str(device): count for device, count in explanation.operators_by_device.items()},
        "fallbacks": [
            {"type": step.op.type, "name": step.label, "reason": step.reason} for step in explanation.fallbacks
        ],
        "copies": copies(explanation.steps),
        "init_copies": copies(explanation.init),
    }


def _print(explanation: "Explanation") -> None:
    counts = ", ".join(f"{count:,} on {device}" for device, count in explanation.operators_by_device.items())
    say(f"operators: {counts or 'none'}")
    say(f"on the host: inputs {', '.join(explanation.inputs) or '-'}; outputs {', '.join(explanation.outputs) or '-'}")
    if explanation.fallbacks:
        say()
        rows = ((step.op.type, step.label, step.reason) for step in explanation.fallbacks)
        say_table(("ON THE CPU", "NAME", "REASON"), rows)
    copies = [
        (step.label, copy.source, copy.destination, copy.size_text(format_bytes), copy.spec or "", when)
        for steps, when in ((explanation.init, "once"), (explanation.steps, "each run"))
        for step in steps
        if (copy := step.transfer)
    ]
    if copies:
        say()
        say_table(("COPY OF", "FROM", "TO", "SIZE", "TENSOR", "WHEN"), copies)
    if any(step.transfer and (step.transfer.bytes is None or step.transfer.free_sizes) for step in explanation.copies):
        note("Some sizes depend on the input. --input NAME:SHAPE fixes those that do not depend on its values.")
