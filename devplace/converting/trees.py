"""Converting every net in a tree of folders."""

import contextlib
import itertools
import json
import multiprocessing
import os
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from devplace.arguments import as_input_specs, as_names, as_path, as_paths
from devplace.converting.conversion import convert, recordings
from devplace.devices import Device
from devplace.errors import DevplaceError, DevplaceWarning, FileError, UsageError
from devplace.export.exporter import check_options
from devplace.files import PathLike, atomic_write
from devplace.lowering.targets import DEFAULT_RUNTIME
from devplace.net import load
from devplace.net.loading import model_files
from devplace.runtime.cache.keys import digest, file_digest, library_versions
from devplace.tensors import GivenInputs

REPORT = "report.json"
REPORT_VERSION = 1
CONVERTED, UP_TO_DATE, FAILED = "converted", "up to date", "failed"

_NET_SUFFIXES = (".pb", ".pbtxt", ".prototxt", ".netdef", ".minidb")
_SERVER_SETTINGS = "config.pbtxt"


@dataclass(frozen=True)
class NetOutcome:
    """What became of one net of a tree.

    Attributes:
        net: Its folder or file, relative to the tree.
        status: `converted`, `up to date` or `failed`.
        file: Its ONNX file, relative to the output folder; None after a failure.
        blocking_operators: The types of the operators that could not be converted.
        problems: Every reason for the failure.
        warnings: What the conversion warned of.
        seconds: How long it took.
        fingerprint: A digest of the files, the options and the result, by which a later run knows it is up to date.
    """

    net: str
    status: str
    file: str | None = None
    blocking_operators: Sequence[str] = ()
    problems: Sequence[str] = ()
    warnings: Sequence[str] = ()
    seconds: float = 0.0
    fingerprint: str = field(default="", repr=False)


class _Job(NamedTuple):
    name: str
    net: Path
    init: Path | None
    file: str
    out: Path
    options: Mapping[str, Any]
    earlier: Mapping[str, Any]


def convert_tree(
    tree: PathLike,
    out: PathLike,
    *,
    jobs: int | None = None,
    force: bool = False,
    inputs: GivenInputs | None = None,
    opset: int | None = None,
    runtime: str = DEFAULT_RUNTIME,
    device: str | Device | None = None,
    fallback: Iterable[str] = (),
    int8: str = "exact",
    rules: Iterable[PathLike] = (),
    verify: bool = False,
    caffe2: PathLike | None = None,
    rtol: float = 1e-3,
    atol: float = 1e-4,
    progress: Callable[[NetOutcome], object] | None = None,
) -> list[NetOutcome]:
    """Convert every Caffe2 net below a folder, going on after a failure, and write report.json beside the results.

    With several jobs the work is done in new processes, so a script needs `if __name__ == "__main__":`.

    Args:
        tree: The folder to search. A net is a folder that `load` reads, or one of several NAME_predict_net files.
        out: The folder for the results. The net in `a/b` becomes `a/b.onnx`.
        jobs: How many nets to convert at once. By default, one for each processor.
        force: Whether to convert also the nets whose files, options and result are as the last report has them.
        inputs: As for `convert`. Each entry holds for the nets that read a blob of its name.
        opset: As for `convert`.
        runtime: As for `convert`.
        device: As for `convert`.
        fallback: As for `convert`.
        int8: As for `convert`.
        rules: As for `convert`.
        verify: As for `convert`, with each net's own inputs.npz and expected.npz.
        caffe2: As for `convert`.
        rtol: As for `convert`.
        atol: As for `convert`.
        progress: Called with each outcome as soon as it is known.

    Returns:
        The outcome for each net, in the order of their paths.

    Raises:
        FileError: The tree holds no net, or the report cannot be written.
        UsageError: An option is wrong.
    """
    tree, out = as_path("tree", tree), as_path("out", out)
    options = {
        "inputs": as_input_specs(inputs),
        "opset": opset,
        "runtime": runtime,
        "int8": int8,
        "verify": verify,
        "device": device and str(device),
        "fallback": as_names("fallback", fallback),
        "rtol": rtol,
        "atol": atol,
        "rules": list(map(str, as_paths("rules", rules))),
        "caffe2": caffe2 and str(caffe2),
    }
    check_options(opset, runtime, device, as_names("fallback", options["fallback"]), int8)
    if jobs is not None and jobs < 1:
        raise UsageError(f"`jobs=` cannot be {jobs}. Give 1 or more.")
    earlier = _read_report(out / REPORT)
    work = [
        _Job(name, net, init, f"{stem}.onnx", out, options, {} if force else earlier.get(name, {}))
        for name, stem, net, init in _find_nets(tree)
    ]
    if not work:
        raise FileError(f"found no Caffe2 net in {tree} or below it. Check the path.")
    done: dict[str, NetOutcome] = {}
    try:
        for outcome in _run(work, min(jobs or os.cpu_count() or 1, len(work))):
            done[outcome.net] = outcome
            if progress is not None:
                progress(outcome)
    finally:
        # After an interruption, the next run goes on from here.
        rows = [asdict(done[job.name]) if job.name in done else earlier.get(job.name) for job in work]
        with atomic_write(out / REPORT) as file:
            file.write(json.dumps(report_of([row for row in rows if row]), indent=2).encode())
    return [done[job.name] for job in work]


def report_of(rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The operators that block the most nets come first."""
    blocked = defaultdict(list)
    for row in rows:
        for op_type in row["blocking_operators"]:
            blocked[op_type].append(row["net"])
    ranked = dict(sorted(blocked.items(), key=lambda item: (-len(item[1]), item[0])))
    totals = {status: sum(row["status"] == status for row in rows) for status in (CONVERTED, UP_TO_DATE, FAILED)}
    return {"version": REPORT_VERSION, "totals": totals, "blocking_operators": ranked, "nets": list(rows)}


def is_tree(path: Path) -> bool:
    """Whether it is a folder that is not itself one net."""
    return path.is_dir() and any(name != "." for name, *_ in itertools.islice(_find_nets(path), 1))


def _read_report(path: Path) -> dict[str, Mapping[str, Any]]:
    if not path.exists():
        return {}
    with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
        report = json.loads(path.read_bytes())
        if report["version"] <= REPORT_VERSION and report_of(report["nets"]):
            return {row["net"]: row for row in report["nets"]}
    raise FileError(f"{path} is not a report of this devplace, and would be overwritten. Move it, or change `out=`.")


def _net_files(folder: Path, names: Iterable[str]) -> list[Path]:
    visible = (name for name in sorted(names) if not name.startswith(".") and name != _SERVER_SETTINGS)
    return [folder / name for name in visible if name.lower().endswith(_NET_SUFFIXES)]


def _find_nets(tree: Path) -> Iterator[tuple[str, str, Path, Path | None]]:
    """Each net's name, the name of its result, and what `load` takes."""

    def unreadable(error: OSError) -> None:
        warnings.warn(f"cannot search {error.filename}: {error.strerror}.", DevplaceWarning, stacklevel=2)

    seen = set()
    for parent, folders, names in os.walk(tree, onerror=unreadable, followlinks=True):
        folder = Path(parent)
        is_new = folder.resolve() not in seen
        seen.add(folder.resolve())
        folders[:] = sorted(name for name in folders if is_new and not name.startswith("."))
        files, place = _net_files(folder, names if is_new else ()), folder.relative_to(tree)
        nets = {path.stem: path for path in reversed(files) if "predict" in path.stem}
        if len(nets) > 1:
            for stem, net in sorted(nets.items()):
                init = next((path for path in files if path.stem == stem.replace("predict", "init")), None)
                yield (place / net.name).as_posix(), (place / stem).as_posix(), net, init
        elif files:
            yield place.as_posix(), place.as_posix() if place.parts else tree.resolve().name, folder, None


def _run(work: Sequence[_Job], processes: int) -> Iterator[NetOutcome]:
    if processes == 1:
        yield from map(_convert_one, work)
        return
    lost = yield from _run_in_pool(work, processes)
    # A net that kills its process takes the pool with it, so each of the rest gets one of its own.
    for job in lost:
        if (yield from _run_in_pool([job], 1)):
            yield NetOutcome(job.name, FAILED, problems=["its process died. Convert it alone to see why."])


def _run_in_pool(work: Sequence[_Job], processes: int) -> Generator[NetOutcome, None, list[_Job]]:
    pool, lost = ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")), []
    try:
        futures = {pool.submit(_convert_one, job): job for job in work}
        for future in as_completed(futures):
            try:
                yield future.result()
            except BrokenProcessPool:
                lost.append(futures[future])
    finally:
        pool.shutdown(cancel_futures=True)
    return lost


def _convert_one(job: _Job) -> NetOutcome:
    start, target = time.perf_counter(), job.out / job.file
    with warnings.catch_warnings(record=True, action="always", category=DevplaceWarning) as caught:
        try:
            read = [*model_files(job.net, job.init), *recordings(job.net), *map(Path, job.options["rules"])]
            contents = [file_digest(path, None) for path in read if path is not None]
            source = digest(contents, repr(job.options), library_versions())
            if target.is_file() and job.earlier.get("fingerprint") == digest(source, file_digest(target, None)):
                earlier = job.earlier["warnings"]
                return NetOutcome(job.name, UP_TO_DATE, job.file, (), (), earlier, 0.0, job.earlier["fingerprint"])
            options = dict(job.options)
            if options["inputs"]:
                blobs = {blob for op in load(job.net, job.init).net.walk() for blob in op.inputs}
                options["inputs"] = {name: spec for name, spec in options["inputs"].items() if name in blobs}
            convert(job.net, target, init=job.init, **options)
            result: dict[str, Any] = {"status": CONVERTED, "file": job.file}
            result["fingerprint"] = digest(source, file_digest(target, None))
        except Exception as error:
            text = str(error) if isinstance(error, DevplaceError) else repr(error)
            result = {"status": FAILED, "problems": list(getattr(error, "problems", [text]))}
            result["blocking_operators"] = list(getattr(error, "operators", ()))
    messages = list(dict.fromkeys(str(warning.message) for warning in caught or ()))
    return NetOutcome(job.name, warnings=messages, seconds=round(time.perf_counter() - start, 3), **result)
