"""Run saved nets in real Caffe2.

Usage: run_net.py JOBS.json, a list of {"folder", "inputs", "outputs", "result"}. A folder holds predict_net.pb and
init_net.pb; "inputs" and "result" are .npz files.
"""

import json
import sys
from pathlib import Path

import numpy as np
from caffe2.proto import caffe2_pb2
from caffe2.python import workspace


def read_net(path):
    return caffe2_pb2.NetDef.FromString(path.read_bytes())


def run(folder, inputs, outputs):
    workspace.ResetWorkspace()
    workspace.RunNetOnce(read_net(folder / "init_net.pb"))
    for name, array in inputs.items():
        workspace.FeedBlob(name, array)
    workspace.RunNetOnce(read_net(folder / "predict_net.pb"))
    return {name: workspace.FetchBlob(name) for name in outputs}


if __name__ == "__main__":
    for job in json.loads(Path(sys.argv[1]).read_text()):
        with np.load(job["inputs"]) as inputs:
            np.savez(job["result"], **run(Path(job["folder"]), dict(inputs), job["outputs"]))
