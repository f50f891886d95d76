"""Running a model on OpenVINO, on OpenCV, or on the old ONNX Runtime whose Python DEVPLACE_OLD_ORT_PYTHON names."""

import importlib.util
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from devplace.lowering import RUNTIMES
from tests.support.requirements import unavailable

_MODULES = {"openvino": "openvino", "opencv": "cv2"}
_IN_OLD_ORT = """
import sys, numpy, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"])
numpy.savez(sys.argv[3], *session.run(None, dict(numpy.load(sys.argv[2]))))
"""


def require(runtime):
    if importlib.util.find_spec(_MODULES[runtime]) is None:
        unavailable(f"{runtime} is not installed: run `make runtimes`")


def run_on(runtime, exported, feeds):
    """The outputs of an `Export` in their order. `runtime` may also be `old`."""
    feeds = {name: feeds[name] for name in exported.inputs}
    with tempfile.TemporaryDirectory() as folder:
        model, inputs, results = (Path(folder, name) for name in ("model.onnx", "inputs.npz", "results.npz"))
        exported.save(model)
        if runtime != "old":
            require(runtime)
            return RUNTIMES[runtime].run(model, feeds)
        python = os.environ.get("DEVPLACE_OLD_ORT_PYTHON") or unavailable(
            "ONNX Runtime 1.16 is not set up: run `make runtimes` and set DEVPLACE_OLD_ORT_PYTHON"
        )
        np.savez(inputs, **feeds)
        done = subprocess.run([python, "-c", _IN_OLD_ORT, model, inputs, results], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-1000:]
        return list(np.load(results).values())
