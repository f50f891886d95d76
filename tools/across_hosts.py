"""Train on two stand-in hosts, cut the link between them, and resume. Needs root.

    python -m tools.across_hosts [--mpiexec /path/to/open-mpi/bin/mpirun]

It fails unless the cut ends every rank within the stall limit, with one message that names the missing ranks, and the
resumed run ends with the same bits as an unbroken one.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.harness import DEVPLACE, ROOT
from benchmarks.namespaces import BUNDLED_MPIEXEC, Cluster, cluster

RANKS_PER_HOST, STEPS, STALL_SECONDS = 2, 400, 20
PATIENCE_SECONDS = 300


@contextlib.contextmanager
def training(launcher: list[str], folder: Path, *options: str) -> Iterator[subprocess.Popen]:
    digits = ROOT / "sample_nets" / "digits"
    command = [*launcher, *DEVPLACE, "train", digits, "--init", digits / "untrained_init_net.pbtxt", "-o", folder]
    command += ["--data", digits / "train.npz", "--steps", STEPS, "--checkpoint-every", 20, "--momentum", 0.9, *options]
    environment = {**os.environ, "DEVPLACE_STALL_SECONDS": str(STALL_SECONDS)}
    with folder.with_suffix(".log").open("w") as log:
        job = subprocess.Popen(
            list(map(str, command)), stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment
        )
    try:
        yield job
    finally:
        job.kill()
        job.wait()


def require(holds: object, claim: str, folder: Path) -> None:
    if not holds:
        sys.exit(f"FAILED: {claim}\n{folder.with_suffix('.log').read_text()}")
    print(f"ok: {claim}", flush=True)


def wait_for(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def ranks_writing_to(folder: Path) -> int:
    count = 0
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            arguments = (process / "cmdline").read_text(errors="replace").split("\0")
            count += arguments[: len(DEVPLACE)] == list(DEVPLACE) and str(folder) in arguments
    return count


def cut_during_training(hosts: Cluster, launcher: list[str], folder: Path) -> None:
    with training(launcher, folder) as job:
        wait_for(lambda: any(folder.glob("checkpoint*")) or job.poll() is not None, PATIENCE_SECONDS)
        hosts.unplug(1)
        cut_at = time.monotonic()
        require(ranks_writing_to(folder) == 2 * RANKS_PER_HOST, "the link is cut while all ranks train", folder)
        ended = wait_for(lambda: not ranks_writing_to(folder), STALL_SECONDS)
        require(ended, f"all ranks end after {time.monotonic() - cut_at:.1f} s (limit {STALL_SECONDS} s)", folder)
        messages = [line for line in folder.with_suffix(".log").read_text().splitlines() if line.startswith("error:")]
        require(len(messages) == 1 and "ranks 2, 3 (not answering)" in messages[0], f"one message: {messages}", folder)
        hosts.plug(1)
        require(job.wait(PATIENCE_SECONDS) != 0, "the launcher's exit status is not 0", folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--mpiexec", type=Path, default=BUNDLED_MPIEXEC, help="the default is the bundled MPICH's")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, cluster(2) as hosts:
        launcher = hosts.launcher(RANKS_PER_HOST, options.mpiexec.absolute())
        unbroken, broken = Path(scratch, "unbroken"), Path(scratch, "broken")
        with training(launcher, unbroken) as job:
            require(job.wait(PATIENCE_SECONDS) == 0, "an unbroken run ends well", unbroken)
        sent = hosts.bytes_sent(1)
        require(sent > STEPS * 4000, f"its gradients crossed the link ({sent / 1e6:.0f} MB)", unbroken)
        cut_during_training(hosts, launcher, broken)
        with training(launcher, broken, "--resume") as job:
            require(job.wait(PATIENCE_SECONDS) == 0, "--resume finishes the run", broken)
        same = (broken / "init_net.pb").read_bytes() == (unbroken / "init_net.pb").read_bytes()
        require(same, "its weights equal the unbroken run's, bit for bit", broken)


if __name__ == "__main__":
    main()
