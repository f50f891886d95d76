"""Whatever goes wrong, the whole job ends, non-zero, with one message."""

import os
import re
import signal
import time
from pathlib import Path

import pytest

from tests.support.mpi import PYTHON, Job, run_ranks, under_mpiexec

PROGRAM = ("-m", "tests.support.faulty_rank")
LAUNCH = """
import sys
from devplace import DevplaceError
from devplace.distributed import launch
try:
    sys.exit(launch(3, sys.argv[1:]))
except DevplaceError as error:
    sys.exit(f"{type(error).__name__}: {error}")
"""


def launched(fault, folder, strategy="allreduce"):
    return Job([*PYTHON, "-c", LAUNCH, *PROGRAM, fault, strategy, folder])


def running_ranks(job, folder):
    files = [folder / f"pid-{rank}" for rank in range(3)]
    job.wait_until(lambda: all(file.exists() for file in files))
    return [int(file.read_text()) for file in files]


@pytest.mark.parametrize(
    ("fault", "strategy", "status", "message"),
    [
        ("raise", "allreduce", 1, r"error: rank 1: a bad \x1b[2Jsample"),
        ("all raise", "allreduce", 2, "everyone's mistake"),
        ("disagree", "allreduce", 1, "the ranks disagree on --lr: 0.1 on ranks 0, 2; 0.2 on rank 1."),
        ("nan", "allreduce", 1, "the gradient is not finite at step 4"),
        ("nan", "batched-server", 1, "the gradient is not finite at step"),
        ("hang", "allreduce", 1, "for rank 1 (running, but not arriving)."),
        ("hang", "batched-server", 1, "for rank 1 (running, but not arriving)."),
        ("leave", "neighbors", 1, "for rank 1 (already ended)."),
        ("freeze the root", "parameter-server", 1, "for rank 0 (not answering)."),
    ],
)
def test_a_fault_gives_one_line(fault, strategy, status, message, tmp_path):
    result = run_ranks(3, *PYTHON, *PROGRAM, fault, strategy, tmp_path, status=status)
    (line,) = result.err.splitlines()
    assert message in line


@pytest.mark.parametrize(
    ("fault", "name"), [("bug", "IndexError"), ("unguarded", "IndexError"), ("exit", "SystemExit")]
)
def test_an_unexpected_exception_gives_one_traceback(fault, name, tmp_path):
    result = run_ranks(2, *PYTHON, *PROGRAM, fault, "allreduce", tmp_path, status=1)
    assert result.err.startswith(f"error: rank 1 failed with {name}")
    assert result.err.count("Traceback") == 1


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise", "TrainingError: rank 1: a bad"),
        ("all raise", "UsageError: "),
        ("crash", "RankLost: rank 1 was killed by signal 11"),
        ("vanish", "TrainingError: rank 1 exited with status 7"),
        ("kill", "RankLost: (rank 1|one of ranks (0, 1|1, 2|0-2)) was killed by signal 9"),
    ],
)
def test_launch_raises_the_fault(fault, message, tmp_path):
    with launched(fault, tmp_path) as job:
        result = job.finish()
    (line,) = result.err.splitlines()
    assert re.match(message, line)
    assert result.out == ""


@pytest.mark.parametrize(
    ("target", "number", "strategy"),
    [
        ("launch", signal.SIGTERM, "allreduce"),
        ("terminal", signal.SIGINT, "batched-server"),
        ("mpiexec", signal.SIGTERM, "local-sgd"),
        ("mpiexec", signal.SIGINT, "parameter-server"),
        ("one rank", signal.SIGTERM, "neighbors"),
    ],
)
def test_a_signal_lets_all_ranks_save_at_one_step(target, number, strategy, tmp_path):
    direct = under_mpiexec(3, *PYTHON, *PROGRAM, "none", strategy, tmp_path)
    with Job(direct) if target == "mpiexec" else launched("none", tmp_path, strategy) as job:
        ranks = running_ranks(job, tmp_path)
        os.kill({"one rank": ranks[2], "terminal": -job.process.pid}.get(target, job.process.pid), number)
        result = job.finish()
    assert result.status == 0, result.err
    assert len({(tmp_path / f"saved-{rank}").read_text() for rank in range(3)}) == 1


def test_a_second_ctrl_c_kills_a_job_that_cannot_save(tmp_path):
    with launched("none", tmp_path) as job:
        ranks = running_ranks(job, tmp_path)
        os.kill(ranks[1], signal.SIGSTOP)
        job.wait_until(lambda: job.process.send_signal(signal.SIGINT) or job.process.poll() is not None)
        assert job.finish().status != 0
    assert_ended(ranks)


def test_ranks_do_not_outlive_a_killed_launcher(tmp_path):
    with launched("none", tmp_path) as job:
        ranks = running_ranks(job, tmp_path)
        job.process.kill()
    assert_ended(ranks)


def assert_ended(processes):
    def alive(process):
        try:
            return ") Z" not in Path(f"/proc/{process}/stat").read_text()
        except OSError:
            return False

    deadline = time.monotonic() + 60
    while (left := list(filter(alive, processes))) and time.monotonic() < deadline:
        time.sleep(0.05)
    for process in left:
        os.kill(process, signal.SIGKILL)
    assert not left
