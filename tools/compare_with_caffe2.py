"""Compare conversion rules with real Caffe2 on fresh random arguments and shapes.

Run `python -m tools.compare_with_caffe2 [FAMILY...] [--op TYPE] [--count N] [--seed N]`, with DEVPLACE_CAFFE2_PYTHON
set. The families are the modules of tools/caffe2_side/cases.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from tests.support.recorded_cases import check_case, model_of, read_cases

RECORDER = Path(__file__).parent / "caffe2_side" / "record_cases.py"
SHOWN_PER_OPERATOR = 2


def describe(case: dict, error: Exception) -> str:
    ops = [f"{op.type} {dict(op.args)!s:.400}" for op in model_of(case).net.ops if op.type == case["op"]]
    shapes = {name: (array["dtype"], array["shape"]) for name, array in case["inputs"].items()}
    return f"{case['name']}: {'; '.join(ops)} on {shapes}\n    {' '.join(str(error).split()):.500}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", default="25", help="cases from each generator")
    parser.add_argument("--seed", default=str(random.randrange(1, 1 << 30)))
    options, rest = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        settings = ["--count", options.count, "--seed", options.seed, "--out", folder]
        recorder = subprocess.run([os.environ["DEVPLACE_CAFFE2_PYTHON"], RECORDER, *rest, *settings], check=False)
        cases = read_cases(Path(folder))
    failures: Counter[str] = Counter()
    for case in cases:
        try:
            check_case(case)
        except Exception as error:
            failures[case["op"]] += 1
            if failures[case["op"]] <= SHOWN_PER_OPERATOR:
                print(describe(case, error), flush=True)
    print(f"seed {options.seed}: {len(cases) - failures.total()} of {len(cases)} cases agree", dict(failures) or "")
    return 1 if failures or recorder.returncode or not cases else 0


if __name__ == "__main__":
    sys.exit(main())
