"""Stand-in hosts: network namespaces on a switch of their own, with no route to anywhere else.

Needs root, iproute2 and util-linux. The namespaces have no names, and go with the last process in them.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

BUNDLED_MPIEXEC = Path(sysconfig.get_path("scripts"), "mpiexec")


@dataclass(frozen=True)
class Cluster:
    switch: int
    hosts: Sequence[int]
    """The process that holds each host's namespaces."""
    remote_shell: Path

    def launcher(self, ranks_per_host: int = 1, mpiexec: Path = BUNDLED_MPIEXEC) -> list[str]:
        """The start of a command that runs a program on every host, from the first, over TCP."""
        slots = ",".join(f"{_address(host)}:{ranks_per_host}" for host in range(len(self.hosts)))
        if mpiexec.with_name("ompi_info").exists():
            # In the names of Open MPI 4, which 5 still takes.
            options = (
                f"--allow-run-as-root --bind-to none --host {slots} --mca pml ob1 --mca btl self,vader,tcp".split()
            )
            options += ["--mca", "plm_rsh_agent", str(self.remote_shell)]
        else:
            options = f"-hosts {slots} -iface eth0 -genv UCX_TLS tcp,self -launcher ssh".split()
            options += ["-launcher-exec", str(self.remote_shell)]
        return [*_enter(self.hosts[0]), str(mpiexec), *options, "-n", str(ranks_per_host * len(self.hosts))]

    def unplug(self, host: int) -> None:
        """Drop the host's packets in silence, as a failed switch does."""
        _run(self.switch, f"ip link set port{host} nomaster")

    def plug(self, host: int) -> None:
        _run(self.switch, f"ip link set port{host} master switch")
        for process in self.hosts:
            _run(process, "ip neighbour flush all")

    def bytes_sent(self, host: int) -> int:
        return json.loads(_run(self.hosts[host], "ip -json -stats link show eth0"))[0]["stats64"]["tx"]["bytes"]


@contextlib.contextmanager
def cluster(hosts: int) -> Iterator[Cluster]:
    with contextlib.ExitStack() as stack:
        switch, *holders = (stack.enter_context(_namespaces()) for _ in range(1 + hosts))
        _run(switch, "ip link add switch up type bridge")
        for host, holder in enumerate(holders):
            _run(switch, f"ip link add port{host} master switch up type veth peer name eth0 netns {holder}")
            _run(holder, f"hostname {_address(host)} && mount -t tmpfs shm /dev/shm && ip link set lo up")
            _run(holder, f"ip address add {_address(host)}/24 dev eth0 && ip link set eth0 up")
        remote_shell = Path(stack.enter_context(tempfile.TemporaryDirectory()), "remote-shell")
        cases = "".join(
            f'{_address(host)}) shift; exec nsenter -t {holder} -n -u -i -m --wd="$PWD" sh -c "$*";;\n'
            for host, holder in enumerate(holders)
        )
        remote_shell.write_text(
            f'#!/bin/sh\nwhile [ "${{1#-}}" != "$1" ]; do shift; done\ncase $1 in\n{cases}esac\nexit 1\n'
        )
        remote_shell.chmod(0o700)
        yield Cluster(switch, holders, remote_shell)


@contextlib.contextmanager
def _namespaces() -> Iterator[int]:
    command = ["unshare", "--net", "--uts", "--ipc", "--mount", "sh", "-c", "echo made; exec cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            sys.exit("cannot make network namespaces. Run this as root on Linux.")
        network = Path(f"/proc/{holder.pid}/ns/net").readlink()
        try:
            yield holder.pid
        finally:
            # Only what was started on this host is in its namespace. A launcher's daemon that was cut off lingers.
            for process in Path("/proc").glob("[0-9]*"):
                with contextlib.suppress(OSError):
                    if (process / "ns/net").readlink() == network:
                        os.kill(int(process.name), signal.SIGKILL)


def _address(host: int) -> str:
    return f"10.77.0.{host + 1}"


def _enter(process: int) -> list[str]:
    return ["nsenter", "-t", str(process), "-n", "-u", "-i", "-m", f"--wd={Path.cwd()}"]


def _run(process: int, script: str) -> str:
    return subprocess.run([*_enter(process), "sh", "-c", script], check=True, stdout=subprocess.PIPE, text=True).stdout
