import contextlib
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from devplace.distributed import RankLost, connect, launch, spawn
from devplace.distributed.environment import HYDRA, OPEN_MPI, Launcher, find_launcher, library_candidates
from devplace.distributed.launchers import must_launch
from devplace.errors import TrainingError, UsageError
from tests.support.mpi import PYTHON, Job, run_ranks, under_mpiexec
from tests.support.requirements import unavailable
from tests.support.strategy_scenarios import train_and_report

SIZE = "from devplace.distributed import connect; print(connect().size)"


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, None),
        ({"PMI_RANK": "0", "PMI_SIZE": "1"}, None),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}, None),
        ({"PMI_RANK": "2", "PMI_SIZE": "4"}, (HYDRA, 2, 4)),
        ({"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "3", "PMIX_RANK": "1"}, (OPEN_MPI, 1, 3)),
        ({"SLURM_PROCID": "5", "SLURM_STEP_NUM_TASKS": "8", "PMIX_RANK": "5"}, ("srun", 5, 8)),
        ({"SLURM_STEP_ID": "0", "PMI_RANK": "5", "PMI_SIZE": "8"}, ("srun", 5, 8)),
        ({"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "2", "PMI_RANK": "3", "PMI_SIZE": "8"}, (HYDRA, 3, 8)),
        ({"PMI_RANK": "2", "PMI_SIZE": "4", "DEVPLACE_ALONE": "1"}, None),
        ({"PMIX_RANK": "1"}, ("a PMIx launcher", 1, None)),
    ],
)
def test_launchers_are_recognised(environment, expected):
    assert find_launcher(environment) == expected


def test_the_library_beside_the_launcher_comes_first_and_the_bundled_one_last(tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/libmpi.so.40").touch()
    ancestors = [Path("/bin/sh"), tmp_path / "bin/prted", Path("/elsewhere/bin/mpirun")]
    found = library_candidates(Launcher(OPEN_MPI, 0, 2), ancestors)
    assert found[:2] == [str(tmp_path / "lib/libmpi.so.40"), "libmpi.so.40"]
    found = library_candidates(Launcher("srun", 0, 2), [])
    assert found.index("libmpi.so.12") < found.index(str(Path(sys.prefix, "lib")))


def test_under_srun_the_library_speaks_the_protocol_that_was_chosen(tmp_path):
    srun, bundled = Launcher("srun", 0, 2), str(Path(sys.prefix, "lib"))
    for_pmix = library_candidates(srun, [], {"PMIX_RANK": "0"})
    assert (for_pmix[0], {bundled, ""} & set(for_pmix)) == ("libmpi.so.40", set())
    pmi2 = {"PMI_FD": "9", "LD_LIBRARY_PATH": str(tmp_path)}
    assert {bundled, "libmpi.so", "libmpi.so.40"} & set(library_candidates(srun, [], pmi2)) == {bundled}
    (tmp_path / "openmpi").mkdir()
    (tmp_path / "openmpi/mca_pmix_s2.so").touch()
    assert library_candidates(srun, [], pmi2)[0] == str(tmp_path / "libmpi.so.40")


def test_ranks_start_inside_a_slurm_step_of_one_task_and_name_no_shared_memory(monkeypatch, capsys):
    slurm = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1", "PMIX_RANK": "0", "PMIX_NAMESPACE": "slurm.pmix.1.0"}
    for name, value in slurm.items():
        monkeypatch.setenv(name, value)
    program = """if True:
        from devplace.distributed import connect
        connect().host().barrier()
        named = [line for line in open("/proc/self/maps") if "/dev/shm" in line and "(deleted)" not in line]
        if connect().rank == 0:
            print(connect().size, named)"""
    assert (launch(2, ["-c", program]), capsys.readouterr().out) == (0, "2 []\n")


def test_one_process_never_loads_mpi():
    program = "import sys, devplace.distributed as d; d.connect(); print({'mpi4py', 'onnx'} & set(sys.modules))"
    assert subprocess.check_output([*PYTHON, "-c", program], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "4"}, "srun started 4 ranks, but the MPI library"),
        ({"PMI_RANK": "0", "PMI_SIZE": "2", "MPI4PY_LIBMPI": "/nowhere"}, "cannot load an MPI library"),
        (
            {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "2", "MPI4PY_LIBMPI": f"{sys.prefix}/lib"},
            "Open MPI's mpirun started this job, but the MPI library found is MPICH",
        ),
    ],
)
def test_a_mismatch_is_an_error_not_a_job_of_one(environment, message):
    with Job([*PYTHON, "-c", SIZE], environment) as job:
        result = job.finish()
    assert (result.status, result.out) == (1, "")
    assert f"TrainingError: {message}" in result.err


def test_a_rank_that_never_starts_does_not_hang_the_job():
    program = f"import os\nif os.environ['PMI_RANK'] == '0':\n {SIZE}"
    result = run_ranks(2, *PYTHON, "-c", program, environment={"DEVPLACE_STALL_SECONDS": "1"}, status=None)
    assert result.status != 0
    assert result.err.count("rank 0 waited 1 s for the other ranks to start") == 1


@pytest.mark.parametrize("delay", [0, 3])
def test_a_rank_that_exits_before_it_joins_ends_a_launch_at_once(delay, capfd):
    program = f"import os, sys, time\nif os.environ['PMI_RANK'] == '1': time.sleep({delay}); sys.exit(130)\n{SIZE}"
    with contextlib.suppress(TrainingError):
        assert launch(2, ["-c", program]) == 1
    assert "another has ended without joining this one" in capfd.readouterr().err


def test_ranks_option(monkeypatch):
    assert [must_launch(ranks) for ranks in (None, 1, 2)] == [False, False, True]
    with pytest.raises(UsageError, match="at least 1"):
        must_launch(0)
    with pytest.raises(UsageError, match="stall limit"):
        connect(stall_seconds=0)
    monkeypatch.setenv("PMI_RANK", "0")
    monkeypatch.setenv("PMI_SIZE", "4")
    assert not must_launch(4)
    with pytest.raises(UsageError, match="`ranks=` is 2, but mpiexec started 4"):
        must_launch(2)
    with pytest.raises(UsageError, match="already a rank"):
        launch(2, ["-c", "pass"])


def test_launch_passes_on_arguments_output_and_status(capsys):
    program = "import os, sys\nif os.environ['PMI_RANK'] == '0': print(*sys.argv[1:], sep='\\n'); sys.exit(3)"
    arguments = ["-n", "é, a b", "", "=" * 90, ":", "$HOME"]
    assert launch(2, ["-c", program, *arguments]) == 3
    assert capsys.readouterr().out.splitlines() == arguments


def test_spawn_returns_the_result_of_rank_0():
    assert spawn(3, train_and_report, 1000) == (3, 3, True)


def test_spawn_raises_a_ranks_exception():
    with pytest.raises(TrainingError, match=r"(?s)failed with ValueError.*negative dimensions"):
        spawn(2, train_and_report, -1)


def test_only_a_lost_rank_is_worth_another_try(tmp_path, monkeypatch):
    monkeypatch.setenv("DEVPLACE_FAULT_FILE", str(tmp_path / "fault"))
    with pytest.raises(RankLost, match="killed by signal 9"):
        spawn(2, signal.raise_signal, signal.SIGKILL)
    assert not (tmp_path / "fault").exists()
    with pytest.raises(TrainingError) as caught:
        spawn(2, int, "no number")
    assert (caught.type, (tmp_path / "fault").read_text()) == (TrainingError, "error\n")


def test_spawn_refuses_what_other_processes_cannot_import():
    with pytest.raises(UsageError, match="importable module"):
        spawn(2, lambda: 0)


def test_a_model_larger_than_dev_shm_trains():
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode:
        unavailable("mount namespaces are not allowed")
    program = "from tests.support.strategy_scenarios import *; print(train_and_report(3_000_000), end='', flush=True)"
    small = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=32m shm /dev/shm && exec "$@"', "-"]
    with Job([*small, *under_mpiexec(2, *PYTHON, "-c", program)]) as job:
        result = job.finish()
    assert result.out == "(2, 2, True)" * 2, result.err


def test_ranks_that_cannot_share_memory_send_messages():
    program = (
        "import os; del os.memfd_create; from tests.support.strategy_scenarios import *; "
        "print(train_and_report(1000), end='')"
    )
    result = run_ranks(2, *PYTHON, "-c", program)
    assert result.out == "(2, 1, True)" * 2
    assert result.err.count("cannot share memory") == 1


def test_ranks_bound_to_their_own_cores_keep_them():
    cores = sorted(os.sched_getaffinity(0))
    half = max(1, len(cores) // 2)
    program = (
        f"import os; os.sched_setaffinity(0, {[cores[:half], cores[-half:]]}[int(os.environ['PMI_RANK'])]); "
        "from devplace.distributed import connect; print(f'{connect().threads} ', end='')"
    )
    assert run_ranks(2, *PYTHON, "-c", program).out.split() == [str(half)] * 2
