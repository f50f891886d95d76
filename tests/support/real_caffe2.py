"""Asking real Caffe2, in the Python that DEVPLACE_CAFFE2_PYTHON names."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from tests.support.requirements import unavailable

CAFFE2_SIDE = Path(__file__).parents[2] / "tools" / "caffe2_side"


def caffe2_python():
    return os.environ.get("DEVPLACE_CAFFE2_PYTHON") or unavailable(
        "real Caffe2 is not set up: run `make caffe2` and set DEVPLACE_CAFFE2_PYTHON"
    )


def run_in_caffe2(model, inputs, outputs):
    """The named blobs after real Caffe2 has run `model`."""
    return run_all_in_caffe2([(model, inputs, outputs)])[0]


def run_all_in_caffe2(runs):
    """The same for several (model, inputs, outputs) in one process, as Caffe2 takes seconds to start."""
    python = caffe2_python()
    with tempfile.TemporaryDirectory() as scratch:
        jobs = []
        for index, (model, inputs, outputs) in enumerate(runs):
            folder = Path(scratch, str(index))
            model.save(folder)
            np.savez(folder / "inputs.npz", **inputs)
            files = {"folder": folder, "inputs": folder / "inputs.npz", "result": folder / "result.npz"}
            jobs.append({"outputs": list(outputs), **files})
        listing = Path(scratch, "jobs.json")
        listing.write_text(json.dumps(jobs, default=str))
        done = subprocess.run([python, CAFFE2_SIDE / "run_net.py", listing], capture_output=True, text=True)
        assert done.returncode == 0, f"Caffe2 failed:\n{without_frames(done.stderr)[-3000:]}"
        return [dict(np.load(job["result"])) for job in jobs]


def without_frames(message):
    return "\n".join(line for line in message.splitlines() if not line.startswith("frame #"))
