"""Hold `vjp` to the gradients that record_pytorch_gradients.py wrote: `python -m tools.compare_gradients OUT`."""

import sys
from collections import Counter
from pathlib import Path

import numpy as np
import onnx

from devplace.autodiff import vjp
from devplace.errors import GraphError
from tests.support.gradients import in_onnx_runtime


def differs(found, recorded, scale):
    return found.shape != recorded.shape or not np.abs(found - recorded).max() <= 2e-4 * scale


def verdict(folder):
    model, recorded = onnx.load(folder / "model.onnx"), dict(np.load(folder / "recorded.npz"))
    try:
        y = in_onnx_runtime(model)(recorded)["y"]
    except Exception as error:
        return "badly exported", str(error)[-120:]
    if differs(y, recorded["y"], np.abs(recorded["y"]).max()):
        return "badly exported", "its output is not PyTorch's"
    wrt = ["x", *(weight.name for weight in model.graph.initializer if f"{weight.name}_grad" in recorded)]
    try:
        results = in_onnx_runtime(vjp(model, output="y", wrt=wrt))(recorded)
    except GraphError as error:
        return "refused", str(error)
    names = [f"{name}_grad" for name in wrt]
    scale = max(np.abs(recorded[name]).max() for name in names)
    wrong = [name for name in names if differs(results[name], recorded[name], scale)]
    return ("WRONG", " ".join(wrong)) if wrong else ("right", f"{len(names)} gradients")


if __name__ == "__main__":
    tally = Counter()
    for path in sorted(Path(sys.argv[1]).glob("*/recorded.npz")):
        kind, detail = verdict(path.parent)
        tally[kind] += 1
        print(f"{path.parent.name:32}{kind}: {detail}")
    print(dict(tally))
    sys.exit(bool(tally["WRONG"] or tally["refused"] or not tally))
