"""`devplace run`."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from devplace.errors import UsageError

from . import data_options, options
from .console import can_draw, note, say, say_json, say_table
from .profiling import ProfileOption, say_totals

if TYPE_CHECKING:
    from devplace.runtime import Prediction

_PREVIEW_VALUES = 5

_speed = partial(typer.Option, rich_help_panel="Devices and speed")
_found = partial(typer.Option, rich_help_panel="Classes and detections")


def command(
    net: Annotated[Path, typer.Argument(metavar="NET", help="A net, a folder that holds one, or an .onnx file.")],
    data: Annotated[
        Path | None,
        typer.Option("--data", metavar="PATH", help="An .npz, .npy files, an LMDB, a minidb, an image or images."),
    ] = None,
    out: Annotated[Path | None, typer.Option("-o", "--out", metavar="OUT.npz", help="Write the results.")] = None,
    init: options.InitOption = None,
    inputs: options.InputsOption = None,
    outputs: options.OutputsOption = None,
    int8: options.Int8Option = "exact",
    rules: options.RulesOption = None,
    device: Annotated[
        str, _speed("--device", metavar="DEVICE", help="cpu, cuda:N or webgpu; cuda gives each rank its own GPU.")
    ] = "cpu",
    fallback: options.FallbackOption = None,
    batch_size: Annotated[int | None, _speed("--batch-size", metavar="N", min=1, help="Samples a call.")] = None,
    threads: Annotated[int | None, _speed("--threads", metavar="N", min=1, help="Threads a rank.")] = None,
    ranks: Annotated[int | None, _speed("--ranks", metavar="N", help="Share the data among N processes.")] = None,
    image_size: data_options.ImageSizeOption = None,
    image_resize: data_options.ImageResizeOption = None,
    channel_order: data_options.ChannelOrderOption = None,
    mean: data_options.MeanOption = None,
    scale: data_options.ScaleOption = None,
    top: Annotated[int, _found("--top", metavar="K", min=1, help="How many classes to show for an image.")] = 5,
    classes: Annotated[
        Path | None, _found("--classes", metavar="FILE", help="The names of the classes, one to a line; or coco.")
    ] = None,
    no_cache: Annotated[bool, _speed("--no-cache", help="Neither read nor write the disk cache.")] = False,
    profile: ProfileOption = None,
    json: options.JsonOption = False,
    background: data_options.BackgroundOption = None,
    draw: Annotated[
        Path | None,
        _found("--draw", metavar="PICTURE", help="Draw what a detector finds. For a folder of photos, give a folder."),
    ] = None,
    threshold: Annotated[
        float, _found("--threshold", metavar="SCORE", min=0, max=1, help="Show and draw objects from this score up.")
    ] = 0.5,
    roles: Annotated[
        list[str] | None,
        _found("--role", metavar="ROLE=OUTPUT", help="What a detector's output holds, such as boxes=dets. Repeatable."),
    ] = None,
    precision: Annotated[
        str, _speed("--precision", metavar="TYPE", help="Of products and convolutions: float32, tf32 or float16.")
    ] = "float32",
) -> None:
    """Run a net or an ONNX model on a dataset or a photo, and report where its operators ran.

    \b
    Examples:
      devplace run sample_nets/digits --data sample_nets/digits/test.npz -o results.npz
      devplace run trained/ --data cat.jpg
      devplace run squeezenet/ --data cat.jpg --image-size 227 --mean 128 --classes names.txt
      devplace run mask_rcnn/ --data street.jpg --classes coco --draw found.jpg
      devplace run model.onnx --data images/ -o results.npz --device cuda:0 --fallback TopK --profile trace.json
      mpiexec -n 4 devplace run model.onnx --data arrays/ -o results.npz --device cuda
    """
    from devplace.runtime import predict

    prediction = predict(
        net,
        data,
        out,
        keep=False,
        device=device,
        batch_size=batch_size,
        images=data_options.image_options(image_size, channel_order, mean, scale, image_resize, background),
        classes=classes,
        top=top,
        draw=draw,
        threshold=threshold,
        roles=_parse_roles(roles or ()),
        ranks=ranks,
        profile=profile,
        progress=_with_bar,
        init=init,
        inputs=options.parse_inputs(inputs),
        outputs=outputs,
        int8=int8,
        rules=rules or (),
        fallback=fallback or (),
        threads=threads,
        precision=precision,
        disk_cache=not no_cache,
    )
    if prediction is not None:
        report = _report(prediction, out, draw, threshold)
        say_json(report) if json else _say_report(report)
        if prediction.roles and not (image_resize or image_size):
            note("A detector does best at the size that it was trained on. Give that with --image-resize.")


def _parse_roles(texts: Iterable[str]) -> dict[str, str]:
    roles: dict[str, str] = {}
    for role, _, output in (text.partition("=") for text in texts):
        if not output or roles.setdefault(role, output) != output:
            raise UsageError(f"--role needs one output for {role!r}. Write ROLE=OUTPUT, such as boxes=bbox_nms.")
    return roles


def _with_bar(samples: Iterable[int], total: int) -> Iterator[int]:
    if can_draw():
        from rich.console import Console
        from rich.progress import MofNCompleteColumn, Progress

        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        with Progress(*columns, console=Console(stderr=True, force_terminal=True), transient=True) as bar:
            yield from bar.track(samples, total, description="running")


def _report(prediction: "Prediction", out: Path | None, draw: Path | None, threshold: float) -> dict[str, Any]:
    previews = {name: array.reshape(-1)[:_PREVIEW_VALUES].tolist() for name, array in prediction.first.items()}
    return {
        "samples": prediction.samples,
        "calls": prediction.calls,
        "ranks": prediction.ranks,
        "seconds": prediction.seconds,
        "file": out,
        "drawn": draw,
        "outputs": {
            name: {"dtype": spec.dtype.name, "shape": spec.shape, "first": list(map(_shown, previews.get(name, [])))}
            for name, spec in prediction.specs.items()
        },
        "images": None if prediction.images is None else asdict(prediction.images),
        "top": [{"output": x.output, "class": x.number, "score": x.score, "name": x.name} for x in prediction.top],
        "detections": None if prediction.detections is None else prediction.detections.to_json(threshold),
        "threshold": threshold,
        "roles": prediction.roles,
        "placement": prediction.assignment.to_json(),
        "profile": [total._asdict() for total in prediction.profile],
    }


def _shown(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _say_report(report: Mapping[str, Any]) -> None:
    if report["detections"] is not None:
        _say_detections(report["detections"], report["threshold"])
    elif report["top"]:
        guesses = ((guess["class"], _shown(guess["score"]), guess["name"] or "") for guess in report["top"])
        say_table(("CLASS", "SCORE", "NAME" if any(guess["name"] for guess in report["top"]) else ""), guesses)
    else:
        rows = (
            (name, f"{output['dtype']}{list(output['shape'])}", " ".join(output["first"]))
            for name, output in report["outputs"].items()
        )
        say_table(("OUTPUT", "TYPE", "FIRST VALUES"), rows)
    if report["placement"]["device"] != "cpu":
        _say_placement(report["placement"])
    say_totals(report["profile"])
    if images := report["images"]:
        mean, scale = (",".join(map(_shown, images[key])) for key in ("mean", "scale"))
        resized = f", shorter side {images['resize']}" if images["resize"] else ""
        size = "x".join(map(str, images["size"]))
        note(f"Image input: {size}{resized}, {images['channel_order']}, mean {mean}, scale {scale}.")
    if report["roles"]:
        note(f"Outputs: {', '.join(f'{role}={output}' for role, output in report['roles'].items())}.")
    calls = f"{report['calls']:,} call{'s' * (report['calls'] != 1)}"
    files = " and ".join(str(report[key]) for key in ("file", "drawn") if report[key])
    written = f"Wrote {files}." if files else "Pass -o FILE.npz to keep the results."
    note(f"Ran {calls} on {report['placement']['device']} in {report['seconds']:.2f} s. {written}")


def _say_detections(objects: list[dict[str, Any]], threshold: float) -> None:
    if not objects:
        note(f"No object has a score of {threshold:g} or more. Check the image options, or lower --threshold.")
        return
    sides = (
        ("LEFT", "TOP", "RIGHT", "BOTTOM") if len(objects[0]["box"]) == 4 else ("X", "Y", "WIDTH", "HEIGHT", "ANGLE")
    )
    rows = ((x["class"], f"{x['score']:.3f}", *(f"{side:.0f}" for side in x["box"]), x["name"]) for x in objects)
    say_table(("CLASS", "SCORE", *sides, "NAME"), rows)


def _say_placement(placement: Mapping[str, Any]) -> None:
    say()
    nodes, planned, actual = placement["nodes"], placement["planned"], placement["actual"]
    rows = [(device, planned.get(device, 0), actual.get(device, 0)) for device in (placement["device"], "cpu")]
    folded = len(nodes) - sum(actual.values())
    say_table(("NODES ON", "PLANNED", "ACTUAL"), rows + [("(optimised away)", "", folded)] * bool(folded))
    keys = ("source", "planned", "actual", "reason")
    notable = Counter(tuple(node[key] for key in keys) for node in nodes if node["reason"] and node["actual"])
    if notable:
        say()
        rows_by_operator = ((source, count, *rest) for (source, *rest), count in notable.items())
        say_table(("OPERATOR", "NODES", "PLANNED", "ACTUAL", "WHY"), rows_by_operator)
