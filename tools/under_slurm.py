"""Train under a real Slurm, with the batch script of docs/long-runs.md. Needs root: see tools/slurm.py.

    python -m tools.under_slurm [--open-mpi /path/to/open-mpi/lib]

It fails unless a time limit, a killed task and a stalled one each requeue the job, which ends with the same bits as an
unbroken run, and an error does not. With an Open MPI, the killed task is tried under PMIx too. It takes five minutes.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from tools.slurm import output_of, slurm, wait_for

ROOT = Path(__file__).parents[1]
DIGITS = ROOT / "sample_nets" / "digits"
PLUGIN = """
import os, signal, time
from devplace.distributed import STRATEGIES

class Troubled(STRATEGIES["allreduce"]):
    taken = 0

    def exchange(self, loss, stop):
        self.taken += 1
        trouble = os.environ["TROUBLE"]
        time.sleep(0.4 * (trouble == "slow"))
        if (self.taken, self.communicator.rank, os.environ.get("SLURM_RESTART_COUNT")) == (70, 1, None):
            if trouble == "error":
                raise ValueError("a fault of the user's")
            if trouble in ("SIGKILL", "SIGSTOP"):
                signal.raise_signal(signal.Signals[trouble])
        return super().exchange(loss, stop)
"""


def training(name: str) -> list[object]:
    data = ["--init", DIGITS / "untrained_init_net.pbtxt", "--data", DIGITS / "train.npz", "--momentum", 0.9]
    return [DIGITS, *data, "-o", name, "--steps", 200, "--checkpoint-every", 20, "--strategy", "troubled:Troubled"]


def submit(name: str, trouble: str, *options: str, **variables: str) -> str:
    settings = {"TROUBLE": trouble, "SLURM_MPI_TYPE": "pmi2", "DEVPLACE_STALL_SECONDS": "30", **variables}
    command = ["sbatch", "--parsable", "-n2", f"--output={name}.log", *options, "train.sbatch", *training(name)]
    return output_of("env", *(f"{key}={value}" for key, value in settings.items()), *command)


def outcome(job: str, name: str) -> tuple[str, bool, bool]:
    """The job's last state, whether it was requeued, and whether it has the weights of an unbroken run."""
    wait_for(lambda: not output_of("squeue", "-h", "-j", job), f"the job {name}", 900)
    facts = dict(re.findall(r"(\w+)=(\S*)", output_of("scontrol", "show", "job", job)))
    return facts["JobState"], facts["Restarts"] != "0", has_the_weights(name)


def has_the_weights(name: str) -> bool:
    weights = Path(name, "init_net.pb")
    return weights.exists() and weights.read_bytes() == Path("unbroken/init_net.pb").read_bytes()


def check(name: str, found: object, expected: object) -> bool:
    print(f"{name}: {'ok' if found == expected else f'{found}, but should be {expected}'}", flush=True)
    if found != expected and Path(f"{name}.log").exists():
        print(Path(f"{name}.log").read_text()[-3000:])
    return found == expected


def try_all(open_mpi: str | None) -> list[bool]:
    def srun(*arguments: object) -> subprocess.CompletedProcess[str]:
        return subprocess.run(["srun", *map(str, arguments)], capture_output=True, text=True, timeout=200, check=False)

    srun("--mpi=pmi2", "-n2", "devplace", "train", *training("unbroken")).check_returncode()
    srun("--mpi=pmix", "-n1", "devplace", "train", *training("inside"), "--ranks", 2)
    first_only = '[ "$SLURM_PROCID" = 1 ] || python -c "import devplace.distributed as d; d.connect()"'
    results = [
        check("ranks inside a step", has_the_weights("inside"), True),
        check("a task alone", "DEVPLACE_ALONE" in srun("--mpi=pmi2", "-n2", "sh", "-c", first_only).stderr, True),
    ]
    jobs = {
        "error": submit("error", "error"),
        "killed": submit("killed", "SIGKILL"),
        "stalled": submit("stalled", "SIGSTOP"),
        "limited": submit("limited", "slow", "--time=1", "--signal=B:USR1@25"),
    }
    if open_mpi:
        jobs["pmix"] = submit("pmix", "SIGKILL", SLURM_MPI_TYPE="pmix", LD_LIBRARY_PATH=open_mpi)
    for name, job in jobs.items():
        expected = ("FAILED", False, False) if name == "error" else ("COMPLETED", True, True)
        results.append(check(name, outcome(job, name), expected))
    return [*results, check("saved at the limit", "stopped by a signal" in Path("limited.log").read_text(), True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--open-mpi", help="The folder of an Open MPI's libmpi.so.40.")
    open_mpi = parser.parse_args().open_mpi
    script = (ROOT / "docs/long-runs.md").read_text().split('title="train.sbatch"\n')[1].split("```")[0]
    with tempfile.TemporaryDirectory(prefix="devplace-slurm-") as folder, slurm(Path(folder)):
        os.chdir(folder)
        Path("train.sbatch").write_text(script)
        Path("troubled.py").write_text(PLUGIN)
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        os.environ.update(PATH=path, PYTHONPATH=folder, TROUBLE="none")
        sys.exit(not all(try_all(open_mpi)))


if __name__ == "__main__":
    main()
