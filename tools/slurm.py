"""Debian's real Slurm on this one machine, for trying launches by hand or from `tools.under_slurm`. Needs root.

apt-get install --no-install-recommends slurmctld slurmd slurm-client munge libpmix-dev
python -m tools.slurm bash    # A shell in which sbatch and srun work.
"""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

# The node claims more cores than it may have, so that steps of several tasks fit anywhere.
CONFIGURATION = """
ClusterName=devplace
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=2,batch_sched_delay=0
SlurmdParameters=config_overrides
KillWait=10
MailProg=/bin/true
NodeName={host} NodeAddr=127.0.0.1 CPUs=8
PartitionName=main Nodes=ALL Default=YES State=UP
"""


def output_of(*command: object) -> str:
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False).stdout.strip()


def wait_for(condition: Callable[[], object], what: str, seconds: float = 60) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"waited {seconds:g} s for {what}")
        time.sleep(0.2)


@contextlib.contextmanager
def slurm(folder: Path) -> Iterator[None]:
    """A cluster of this one machine, whose daemons, keys and state are its own. Slurm's commands reach it meanwhile."""
    host = socket.gethostname().partition(".")[0]
    with socket.socket() as first, socket.socket() as second:
        first.bind(("127.0.0.1", 0))
        second.bind(("127.0.0.1", 0))
        ports = first.getsockname()[1], second.getsockname()[1]
    (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder, host=host, ports=ports))
    (folder / "key").write_bytes(os.urandom(128))
    (folder / "key").chmod(0o600)
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
    files = [f"--{name}={folder}/munge.{name}" for name in ("socket", "pid-file", "seed-file", "log-file")]
    daemons = (["munged", "-F", "-f", f"--key-file={folder}/key", *files], ["slurmctld", "-D"], ["slurmd", "-D"])
    with contextlib.ExitStack() as stack, (folder / "daemons.log").open("w") as log:
        for command in daemons:
            daemon = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
            stack.callback(daemon.terminate)
            wait_for((folder / "munge.socket").exists, "munged to start")
        wait_for(lambda: output_of("sinfo", "-h", "-o", "%t") == "idle", f"an idle node: see {log.name}")
        try:
            yield
        finally:
            output_of("scancel", "--partition=main")
            wait_for(lambda: not output_of("squeue", "-h"), "the jobs to end")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="devplace-slurm-") as name, slurm(Path(name)):
        sys.exit(subprocess.call(sys.argv[1:] or ["bash"]))
