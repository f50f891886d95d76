"""Train under seeded faults: `python -m tools.soak --faults 200`. Needs Linux and util-linux's `unshare`.

Each run meets ten faults, is resumed after each, and is then finished and held to an unbroken run. After every fault
the job must have ended in time with the right message, left nothing behind, and lost no step beyond its checkpoint.
The seed decides the faults. Their exact moments depend on the machine.
"""

import argparse
import os
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from tools.soak.jobs import enter_namespaces, mount_scratch
from tools.soak.runs import Run
from tools.soak.workloads import WORKLOADS

FAULTS_IN_A_RUN = 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--first", type=int, default=0, help="the number of the first run, which is its seed")
    arguments = parser.parse_args()
    if os.getpid() != 1:
        with tempfile.TemporaryDirectory(prefix="devplace-soak-") as folder:
            sys.exit(enter_namespaces([sys.executable, "-m", "tools.soak", *sys.argv[1:]], folder))
    root, met, failed, began = Path(os.environ["TMPDIR"]), Counter[str](), [], time.monotonic()
    mount_scratch(root)
    for number, done in enumerate(range(0, arguments.faults, FAULTS_IN_A_RUN), arguments.first):
        workload = WORKLOADS[number % len(WORKLOADS)]
        # Each workload has a constant number of ranks in one round, and a changing one in the next.
        run = Run(root, workload, random.Random(number), ranks_change=sum(divmod(number, len(WORKLOADS))) % 2 == 1)
        print(f"run {number}: {workload.name}", flush=True)
        try:
            for _ in range(min(FAULTS_IN_A_RUN, arguments.faults - done)):
                met[run.meet_a_fault()] += 1
            run.finish()
        except AssertionError as error:
            failed.append(number)
            print(f"FAILED: {error}\n{run.last_output()}\nRepeat it with --first {number} --faults 10", flush=True)
        finally:
            run.close()
            shutil.rmtree(run.folder, ignore_errors=True)
    counts = ", ".join(f"{count} x {name}" for name, count in met.most_common())
    print(f"{met.total()} faults in {(time.monotonic() - began) / 60:.0f} minutes: {counts}")
    sys.exit(f"these runs failed: {failed}" if failed else 0)


main()
