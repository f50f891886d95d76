"""Train a classifier of the digits in Caffe2 for one epoch, and keep what such a run leaves: stop_a_run.py FOLDER.

This makes sample_nets/stopped_run. losses.json has the losses of the next epoch in Caffe2.
"""

import json
import os
import sys
from pathlib import Path

import numpy as np
from caffe2.proto import caffe2_pb2
from caffe2.python import brew, core, model_helper, optimizer, utils, workspace

SAMPLES, BATCH = 256, 32


def write_database(digits):
    database = core.C.create_db("minidb", "train.minidb", core.C.Mode.write)
    transaction = database.new_transaction()
    for index in range(SAMPLES):
        arrays = (digits["data"][index], np.asarray(digits["label"][index]))
        record = caffe2_pb2.TensorProtos(protos=map(utils.NumpyArrayToCaffe2Tensor, arrays))
        transaction.put(f"{index:04}", record.SerializeToString())
    del transaction, database


def main(folder):
    digits = dict(np.load(folder.parent / "digits" / "train.npz"))
    folder.mkdir(exist_ok=True)
    os.chdir(folder)
    write_database(digits)
    model = model_helper.ModelHelper("digits")
    model.param_init_net.Proto().device_option.random_seed = 1
    data, label = brew.db_input(model, ["data", "label"], batch_size=BATCH, db="train.minidb", db_type="minidb")
    x = brew.relu(model, brew.conv(model, data, "conv", 1, 8, kernel=3, pad=1), "conv")
    x = brew.fc(model, brew.max_pool(model, x, "pool", kernel=2, stride=2), "logits", 8 * 4 * 4, 10)
    model.AddGradientOperators([model.SoftmaxWithLoss([x, label], ["prob", "loss"])[1]])
    optimizer.add_weight_decay(model, 1e-4)
    optimizer.build_sgd(model, 0.2, policy="step", stepsize=12, gamma=0.5, momentum=0.9)
    workspace.RunNetOnce(model.param_init_net)
    workspace.CreateNet(model.net)
    workspace.RunNet(model.net.Name(), SAMPLES // BATCH)
    blobs = [op.output[0] for op in model.param_init_net.Proto().op if op.type != "CreateDB"]
    save = core.CreateOperator(
        "Save", sorted(set(blobs)), [], db="checkpoint.minidb", db_type="minidb", absolute_path=1
    )
    workspace.RunOperatorOnce(save)
    Path("train_net.pbtxt").write_text(str(model.net.Proto()))
    losses = [
        workspace.RunNet(model.net.Name()) and float(workspace.FetchBlob("loss")) for _ in range(SAMPLES // BATCH)
    ]
    Path("losses.json").write_text(json.dumps(losses) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
