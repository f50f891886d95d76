"""What a killed launcher would leave behind."""

import mmap
import os
import signal
import sys
import time
from pathlib import Path

import pytest

from tests.support.mpi import PYTHON, Job

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs /proc and Linux's leases")

RANK = "import os, sys, time; open(f'{sys.argv[1]}/{os.getpid()}.{os.getppid()}', 'w'); time.sleep(600)"


def is_alive(process):
    try:
        return bool(Path(f"/proc/{process}/cmdline").read_bytes())
    except OSError:
        return False


@pytest.mark.parametrize("victim", ["the caller", "the proxy"])
def test_ranks_and_their_folder_go_with_a_killed_launcher(victim, tmp_path):
    (started := tmp_path / "started").mkdir()
    (temporary := tmp_path / "tmp").mkdir()
    script = f"import devplace.distributed as d; raise SystemExit(d.launch(2, ['-c', {RANK!r}, {str(started)!r}]))"
    with Job([*PYTHON, "-c", script], {"TMPDIR": str(temporary)}) as job:
        job.wait_until(lambda: len(list(started.iterdir())) == 2)
        assert list(temporary.iterdir())
        ranks, proxies = zip(*(map(int, file.name.split(".")) for file in started.iterdir()), strict=True)
        os.kill(job.process.pid if victim == "the caller" else proxies[0], signal.SIGKILL)
        assert job.finish().status
    deadline = time.monotonic() + 60
    while any(map(is_alive, ranks)) or any(temporary.iterdir()):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_shared_memory_is_swept_only_if_it_is_new_and_nobody_has_it_mapped(tmp_path):
    from devplace.distributed.sweeper import _remove_if_abandoned

    (path := tmp_path / "mpich_shm").write_bytes(b"1")
    with path.open("rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    with memory:
        _remove_if_abandoned(path, 0)
    _remove_if_abandoned(path, time.time() + 60)
    assert path.exists()
    _remove_if_abandoned(path, 0)
    assert not path.exists()
