"""Builds a training net with Caffe2's own helpers, and times its steps: caffe2_training.py FOLDER ROWS.

The net is a recommender with a table of so many rows or, with 0, a character LSTM. FOLDER gets train_net.pb,
checkpoint.minidb and a file for each batch. Each line of standard input then runs all the batches, and prints the
seconds of a step.
"""

import sys
import time
from pathlib import Path

import numpy as np
from caffe2.python import brew, core, model_helper, optimizer, rnn_cell, workspace
from caffe2.python.modeling.initializers import Initializer

BATCHES = 50
RANDOM = np.random.default_rng(0)


def recommender(model, rows, size=128, bag=20, width=32):
    table = model.create_param("table", [rows, width], Initializer("UniformFill", min=-0.1, max=0.1))
    bottom = brew.relu(model, brew.fc(model, "dense", "bottom", 13, width), "bottom")
    joined = brew.concat(model, [bottom, model.SparseLengthsSum([table, "ids", "lengths"], "bag")], "joined")
    logit = brew.fc(model, brew.relu(model, brew.fc(model, joined, "top", 2 * width, 64), "top"), "logit", 64, 1)
    loss = model.AveragedLoss(model.SigmoidCrossEntropyWithLogits([logit, "label"], "xent"), "loss")
    model.AddGradientOperators([loss])
    optimizer.build_adagrad(model, 0.05)
    for _ in range(BATCHES):
        lengths = RANDOM.integers(1, 2 * bag, size, np.int32)
        yield {
            "dense": RANDOM.standard_normal((size, 13), np.float32),
            "ids": RANDOM.integers(0, rows, lengths.sum()),
            "lengths": lengths,
            "label": RANDOM.integers(0, 2, (size, 1)).astype(np.float32),
        }


def character_lstm(model, size=32, length=25, letters=64, width=100):
    states = ("hidden_init", "cell_init")
    hidden = rnn_cell.LSTM(model, "input", "seq_lengths", states, letters, width, scope="lstm")[0]
    scores = model.net.Softmax(brew.fc(model, hidden, "out", width, letters, axis=2), "softmax", axis=2)
    flat = model.net.Reshape(scores, ["flat", "old_shape"], shape=[-1, letters])[0]
    entropy = model.LabelCrossEntropy([flat, model.FlattenToVec("target", "flat_target")], "xent")
    model.AddGradientOperators([model.AveragedLoss(entropy, "loss")])
    optimizer.build_sgd(model, 0.1, policy="step", stepsize=1, gamma=0.9999)
    for _ in range(BATCHES):
        text = RANDOM.integers(0, letters, (length + 1, size), np.int32)
        yield {
            "input": np.eye(letters, dtype=np.float32)[text[:-1]],
            "seq_lengths": np.full(size, length, np.int32),
            "target": text[1:],
            **dict.fromkeys(states, np.zeros((1, size, width), np.float32)),
        }


def main(folder, rows):
    workspace.GlobalInit(["caffe2", "--caffe2_log_level=3", "--caffe2_threadpool_force_inline=1"])
    model = model_helper.ModelHelper("measured")
    batches = list(recommender(model, rows) if rows else character_lstm(model))
    workspace.RunNetOnce(model.param_init_net)
    path = str(folder / "checkpoint.minidb")
    workspace.RunOperatorOnce(
        core.CreateOperator("Save", workspace.Blobs(), [], db=path, db_type="minidb", absolute_path=1)
    )
    (folder / "train_net.pb").write_bytes(model.net.Proto().SerializeToString())
    for number, batch in enumerate(batches):
        np.savez(folder / f"batch{number:02}.npz", **batch)
    for name, array in batches[0].items():
        workspace.FeedBlob(name, array)
    workspace.CreateNet(model.net)
    for _ in sys.stdin:
        start = time.perf_counter()
        for batch in batches:
            for name, array in batch.items():
                workspace.FeedBlob(name, array)
            workspace.RunNet(model.net.Name())
        print((time.perf_counter() - start) / len(batches), flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
