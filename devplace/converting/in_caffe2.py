"""The script that runs beside real Caffe2, whose Python may be as old as 2.7: in_caffe2.py FOLDER.

The folder holds the nets, the arrays in inputs.npz and job.json. Each value that is asked for goes to a numbered .npy.
"""

import glob
import json
import os
import sys

import numpy as np
from caffe2.proto import caffe2_pb2
from caffe2.python import dyndep, workspace


def operators(name):
    with open(name, "rb") as file:
        net = caffe2_pb2.NetDef.FromString(file.read())
    for op in net.op:
        if not op.HasField("device_option"):
            op.device_option.CopyFrom(net.device_option)
    return net.op


def run(op, is_needed):
    try:
        workspace.RunOperatorOnce(op)
    except Exception as error:
        if is_needed:
            reason = " ".join(str(error).split("frame #")[0].split())[:400]
            sys.exit("its {} that writes {} fails: {}".format(op.type, ", ".join(op.output), reason))


def main():
    os.chdir(sys.argv[1])
    workspace.GlobalInit(["caffe2", "--caffe2_log_level=3"])
    packages = os.path.join(os.path.dirname(dyndep.__file__), "..", "..")
    for library in glob.glob(os.path.join(packages, "torch", "lib", "libcaffe2_detectron_ops*.so")):
        dyndep.InitOpsLibrary(library)
    with open("job.json") as file:
        job = json.load(file)
    arrays = np.load("inputs.npz")
    for op in operators("init_net.pb"):
        run(op, is_needed=False)
    for op, step in zip(operators("predict_net.pb"), job):
        for blob, key in step["feed"].items():
            workspace.FeedBlob(str(blob), arrays[key], op.device_option)
        if step["run"]:
            run(op, step["is_needed"])
        for blob, file_name in step["record"].items():
            value = workspace.FetchBlob(str(blob))
            np.save(file_name, value if isinstance(value, np.ndarray) else value.data)  # The latter is an Int8 tensor.


if __name__ == "__main__":
    main()
