"""Runs a net in Caffe2 for each line of standard input, and prints the seconds: caffe2_inference.py FOLDER.

FOLDER holds predict_net.pb, init_net.pb and inputs.npz.
"""

import sys
import time
from pathlib import Path

import numpy as np
from caffe2.proto import caffe2_pb2
from caffe2.python import workspace


def main(folder):
    workspace.GlobalInit(["caffe2", "--caffe2_log_level=3", "--caffe2_threadpool_force_inline=1"])
    init, net = (caffe2_pb2.NetDef.FromString((folder / f"{n}_net.pb").read_bytes()) for n in ("init", "predict"))
    workspace.RunNetOnce(init)
    for name, array in np.load(folder / "inputs.npz").items():
        workspace.FeedBlob(name, array)
    net.name, net.type = "measured", "simple"
    workspace.CreateNet(net)
    for _ in sys.stdin:
        start = time.perf_counter()
        workspace.RunNet(net.name)
        print(time.perf_counter() - start, flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
