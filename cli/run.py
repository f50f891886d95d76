"""`devplace run`."""

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from devplace.errors import UsageError

from . import data_options, options
from .console import can_draw, note, say, say_json, say_table
from .profiling import ProfileOption, profiled, say_totals

if TYPE_CHECKING:
    from devplace.data import ImageOptions
    from devplace.tensors import Array

_PREVIEW_VALUES = 5
_PROGRESS_SECONDS = 10


@dataclass(frozen=True)
class _RunJob:
    net: Path
    data: Path | None
    out: Path | None
    device: str
    batch_size: int | None
    threads: int | None
    images: "ImageOptions"
    top: int
    profile: Path | None
    executor: Mapping[str, Any]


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
        str, typer.Option("--device", metavar="DEVICE", help="cpu, cuda:N or webgpu; cuda gives each rank its own GPU.")
    ] = "cpu",
    fallback: options.FallbackOption = None,
    batch_size: Annotated[int | None, typer.Option("--batch-size", metavar="N", min=1, help="Samples a call.")] = None,
    threads: Annotated[int | None, typer.Option("--threads", metavar="N", min=1, help="Threads a rank.")] = None,
    ranks: Annotated[int | None, typer.Option("--ranks", metavar="N", help="Share the data among N processes.")] = None,
    image_size: data_options.ImageSizeOption = None,
    image_resize: data_options.ImageResizeOption = None,
    channel_order: data_options.ChannelOrderOption = None,
    mean: data_options.MeanOption = None,
    scale: data_options.ScaleOption = None,
    top: Annotated[int, typer.Option("--top", metavar="K", min=1, help="How many classes to show for an image.")] = 5,
    classes: Annotated[
        Path | None, typer.Option("--classes", metavar="FILE", help="The names of the classes, one to a line.")
    ] = None,
    no_cache: Annotated[bool, typer.Option("--no-cache", help="Neither read nor write the disk cache.")] = False,
    profile: ProfileOption = None,
    json: options.JsonOption = False,
) -> None:
    """Run a net or an ONNX model on a dataset, in batches, and report where its operators ran.

    \b
    Examples:
      devplace run sample_nets/digits --data sample_nets/digits/test.npz -o results.npz
      devplace run squeezenet/ --data cat.jpg --image-size 227 --mean 128 --classes names.txt
      devplace run model.onnx --data images/ -o results.npz --device cuda:0 --fallback TopK --profile trace.json
      mpiexec -n 4 devplace run model.onnx --data arrays/ -o results.npz --device cuda
    """
    from devplace.distributed import spawn
    from devplace.distributed.launchers import must_launch
    from devplace.files import read_text
    from devplace.net.loading import model_files
    from devplace.runtime.sources import find_onnx_file

    models = model_files(find_onnx_file(net) or net, init)
    options.refuse_overwriting([out, profile], [*models, data, classes, *(rules or ())])
    if out and profile and out.resolve() == profile.resolve():
        raise UsageError(f"-o and --profile both name {out}. Give two files.")
    names = [line.strip() for line in read_text(classes).splitlines()] if classes else []
    model = {"init": init, "inputs": options.parse_inputs(inputs), "outputs": outputs, "int8": int8}
    images = data_options.image_options(image_size, channel_order, mean, scale, image_resize)
    executor = {**model, "rules": rules or (), "fallback": fallback or (), "disk_cache": not no_cache}
    job = _RunJob(net, data, out, device, batch_size, threads, images, top, profile, executor)
    report = spawn(ranks or 1, perform, job) if must_launch(ranks) else perform(job)
    if report is not None:
        for guess in report["top"]:
            guess["name"] = names[guess["class"]] if guess["class"] < len(names) else None
        say_json(report) if json else _say_report(report)


def perform(job: _RunJob) -> dict[str, Any] | None:
    """One rank's part. Rank 0 gives the report."""
    from devplace.distributed import connect
    from devplace.runtime import Executor
    from devplace.runtime.feeds import open_feed
    from devplace.runtime.ort.providers import device_for_rank
    from devplace.runtime.results import Results
    from devplace.runtime.streaming import run_feed

    communicator = connect()
    is_root, is_alone = communicator.rank == 0, communicator.local_size == 1
    threads = job.threads or (None if is_alone else communicator.threads)
    with (
        communicator.guard(),
        profiled(job.profile, communicator) as totals,
        Results(job.out if is_root else None) as results,
    ):
        device = device_for_rank(job.device, communicator.local_rank)
        with Executor(job.net, device, threads=threads, spin=is_alone, **job.executor) as executor:
            feed = open_feed(executor.variants, job.data, job.batch_size, job.images)
            if feed.remark and is_root:
                note(feed.remark)
            first: Mapping[str, Array] = {}
            start = time.perf_counter()
            with _progress(feed.samples, is_shown=is_root and feed.calls > 1) as advance:
                for rows, outputs in run_feed(executor, feed, communicator):
                    results.add(len(rows), outputs)
                    first = first or outputs
                    advance(rows.stop)
            seconds, assignment = time.perf_counter() - start, executor.assignment
    if not is_root:
        return None
    previews = {name: array.reshape(-1)[:_PREVIEW_VALUES].tolist() for name, array in first.items()}
    return {
        "samples": feed.samples,
        "calls": feed.calls,
        "ranks": communicator.size,
        "seconds": seconds,
        "file": job.out,
        "outputs": {
            name: {"dtype": spec.dtype.name, "shape": spec.shape, "first": list(map(_shown, previews.get(name, [])))}
            for name, spec in results.specs.items()
        },
        "top": _top_classes(first, job.top) if feed.samples == 1 and not feed.is_arrays else [],
        "placement": assignment.to_json(),
        "profile": totals,
    }


@contextlib.contextmanager
def _progress(total: int, is_shown: bool) -> Iterator[Callable[[int], object]]:
    if is_shown and can_draw():
        from rich.console import Console
        from rich.progress import MofNCompleteColumn, Progress

        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        with Progress(*columns, console=Console(stderr=True, force_terminal=True), transient=True) as bar:
            task = bar.add_task("running", total=total)
            yield lambda done: bar.update(task, completed=done)
        return
    last = time.monotonic()

    def log(done: int) -> None:
        nonlocal last
        if is_shown and time.monotonic() - last > _PROGRESS_SECONDS:
            last = time.monotonic()
            note(f"{done:,} of {total:,} samples")

    yield log


def _shown(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _top_classes(outputs: Mapping[str, "Array"], count: int) -> list[dict[str, Any]]:
    for name, array in outputs.items():
        if array.dtype.kind == "f" and array.ndim > 1 and array.size == array.shape[1] > 1:
            scores = array.reshape(-1)
            best = (-scores).argsort(kind="stable")[:count]
            return [{"output": name, "class": int(index), "score": float(scores[index])} for index in best]
    return []


def _say_report(report: Mapping[str, Any]) -> None:
    if report["top"]:
        guesses = ((guess["class"], _shown(guess["score"]), guess["name"] or "") for guess in report["top"])
        say_table(("CLASS", "SCORE", "NAME" if report["top"][0]["name"] else ""), guesses)
    else:
        rows = (
            (name, f"{output['dtype']}{list(output['shape'])}", " ".join(output["first"]))
            for name, output in report["outputs"].items()
        )
        say_table(("OUTPUT", "TYPE", "FIRST VALUES"), rows)
    if report["placement"]["device"] != "cpu":
        _say_placement(report["placement"])
    say_totals(report["profile"])
    calls = f"{report['calls']:,} call{'s' * (report['calls'] != 1)}"
    written = f"Wrote {report['file']}." if report["file"] else "Pass -o FILE.npz to keep the results."
    note(f"Ran {calls} on {report['placement']['device']} in {report['seconds']:.2f} s. {written}")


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
