"""A training loop in which something goes wrong: `faulty_rank.py FAULT STRATEGY FOLDER`."""

import os
import resource
import signal
import sys
import time
from pathlib import Path

import numpy as np

from devplace.distributed import StopSignals, connect
from devplace.errors import DataError, UsageError
from tests.support.toy_training import Toy


def strike(fault, world):
    if fault == "all raise":
        raise UsageError("everyone's mistake")
    if fault == "disagree":
        world.require_agreement({"--seed": 0, "--lr": 0.2 if world.rank == 1 else 0.1})
    if fault == "freeze the root" and world.rank == 0:
        os.kill(os.getpid(), signal.SIGSTOP)
    if world.rank != 1:
        return
    match fault:
        case "raise":
            raise DataError("a bad \x1b[2Jsample")
        case "bug":
            [].pop()
        case "exit":
            sys.exit(3)
        case "leave":
            sys.exit(0)
        case "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        case "crash":
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            signal.signal(signal.SIGSEGV, signal.SIG_DFL)
            signal.raise_signal(signal.SIGSEGV)
        case "vanish":
            os._exit(7)
        case "hang":
            time.sleep(600)


def main(fault, name, folder):
    world, toy = connect(), Toy()
    if fault == "unguarded":
        strike("bug", world)
    with world.guard(), StopSignals() as signals:
        strategy = toy.start(world, name)
        toy.train(strategy, 3)
        connect(stall_seconds=6 if fault in ("hang", "leave", "freeze the root") else None)
        strike(fault, world)
        if fault == "nan":
            strategy.gradient[:] = 0
            strategy.gradient[0] = np.nan if world.rank == 1 else 0
            strategy.step(1.0)
        Path(folder, f"scratch-{world.rank}").write_text(str(os.getpid()))
        Path(folder, f"scratch-{world.rank}").rename(Path(folder, f"pid-{world.rank}"))
        while not toy.step(strategy, signals.received is not None).stop:
            time.sleep(0.005)
        with strategy.consensus():
            Path(folder, f"saved-{world.rank}").write_text(str(strategy.steps))


if __name__ == "__main__":
    main(*sys.argv[1:])
