"""`devplace place`: rewrite a net for a device, and explain the result."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from devplace.errors import DevplaceError, UsageError

from .console import format_bytes, note, say, say_json, say_table, warn
from .options import (
    FallbackOption,
    InitOption,
    InputsOption,
    InputSpecs,
    JsonOption,
    NetArgument,
    OutputsOption,
    RulesOption,
    parse_inputs,
    refuse_overwriting,
)

if TYPE_CHECKING:
    from devplace.net import Model
    from devplace.placement import Explanation
    from devplace.placement.report import Step
    from devplace.placement.request import BlobSpecs


def command(
    net: NetArgument,
    device: Annotated[str, typer.Option("--device", metavar="DEVICE", help="cpu, cuda:N, hip:N or ideep.")],
    out: Annotated[
        Path | None, typer.Option("-o", "--out", metavar="DIR", help="Write the nets here. Without it, only explain.")
    ] = None,
    init: InitOption = None,
    fallback: FallbackOption = None,
    inputs: InputsOption = None,
    outputs: OutputsOption = None,
    minimize_copies: Annotated[
        bool, typer.Option("--minimize-copies", help="Move cheap operators to the CPU where that saves traffic.")
    ] = False,
    picture: Annotated[Path | None, typer.Option("--draw", metavar="FILE", help="Draw the result as an SVG.")] = None,
    text: Annotated[bool, typer.Option("--text", help="Write the nets as text.")] = False,
    rules: RulesOption = None,
    as_json: JsonOption = False,
) -> None:
    """Rewrite a Caffe2 net for a device, and explain each fallback and copy. The device need not be present.

    \b
    Examples:
      devplace place model/ --device cuda:0 -o on_gpu/ --draw placed.svg
      devplace place model/ --device cuda:0 --fallback TopK --fallback '!GenerateProposals' --minimize-copies
      devplace place on_gpu/ --device cpu -o on_cpu/
    """
    from devplace.devices import Device
    from devplace.files import Outputs
    from devplace.net import load
    from devplace.placement import draw, explain, place

    target, fed = Device.parse(device), parse_inputs(inputs)
    if picture is not None and picture.suffix.lower() != ".svg":
        raise UsageError(f"--draw writes SVG, so name the file {picture.stem}.svg.")
    model = load(net, init)
    nets = [out / f"{name}_net.{'pbtxt' if text else 'pb'}" for name in ("predict", "init")] if out else []
    refuse_overwriting([*nets, picture, out and out / "value_info.json"], [*model.files, *(rules or ())])
    specs = _specs_finder(fed, rules or [])
    placed = place(
        model, target, fallback or (), inputs=fed, outputs=outputs or (), minimize_copies=minimize_copies, specs=specs
    )
    explanation = explain(placed, specs(placed))
    with Outputs() as files:
        if picture is not None:
            with files.open(picture) as file:
                file.write(draw(explanation, format_bytes).encode())
        if out is not None:
            placed.save(out, text=text)
    if as_json:
        say_json({"device": str(target), **_report(explanation)})
    else:
        _print(explanation)
    if written := [str(path) for path in (*nets, picture) if path]:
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
    def copies(steps: "list[Step]") -> list[dict[str, object]]:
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
