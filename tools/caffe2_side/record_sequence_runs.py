"""Train small recurrent, branching and ragged nets in Caffe2, for the tests of training on such data.

Usage: record_sequence_runs.py tests/training/sequence_runs

Each run's folder holds the training net, its first weights, all its data as Caffe2 is fed, the loss of each step of
plain SGD, and the weights after them.
"""

import json
import sys
from pathlib import Path

import numpy as np
from caffe2.python import brew, core, gru_cell, model_helper, optimizer, rnn_cell, utils, workspace

RANDOM = np.random.default_rng(0)
# As many time steps as a batch has samples, so that no shape gives the batch axis away. The last batch is short.
SAMPLES, BATCH, TIME, WIDTH, HIDDEN, CLASSES = 14, 5, 5, 3, 4, 6
STEPS, RATE = 6, 0.5


def floats(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def wholes(end, *shape, start=0):
    return RANDOM.integers(start, end, shape).astype(np.int32)


def table(model, name):
    start = model.param_init_net.GaussianFill([], name, shape=[9, WIDTH])
    model.AddParameter(start)
    return start


def classify(model, x, width=HIDDEN):
    return model.SoftmaxWithLoss([brew.fc(model, x, "logits", width, CLASSES), "label"], ["prob", "loss"])[1]


def classify_each_step(model, x, width=HIDDEN):
    rows, _ = model.Reshape(brew.fc(model, x, "logits", width, CLASSES, axis=2), ["rows", "shape"], shape=[-1, CLASSES])
    return model.SoftmaxWithLoss([rows, model.FlattenToVec("target", "label")], ["prob", "loss"])[1]


def last(model, state):
    return model.Squeeze(state, "last", dims=[0])


def sequences():
    return {"input": (floats(TIME, SAMPLES, WIDTH), 1), "steps": (wholes(TIME + 1, SAMPLES, start=1), 0)}


def labels():
    return {"label": (wholes(CLASSES, SAMPLES), 0)}


def targets():
    return {"target": (wholes(CLASSES, TIME, SAMPLES), 1)}


def stacked_lstm(model):
    states = ["h0", "c0", "h1", "c1"]
    model.net.AddExternalInputs("input", "steps", *states)
    hidden = rnn_cell.LSTM(model, "input", "steps", states, WIDTH, [HIDDEN, HIDDEN], "lstm", forget_bias=1.0)[0]
    given = {name: (floats(1, SAMPLES, HIDDEN), 1) for name in states}
    return classify_each_step(model, hidden), {**sequences(), **given, **targets()}


def embedded_gru(model):
    """With an initial state that has no axis of time, and a loss on the last state."""
    model.net.AddExternalInputs("steps", "h0")
    x = model.Gather([table(model, "words"), "tokens"], "embedded")
    state = gru_cell.GRU(model, x, "steps", ["h0"], WIDTH, HIDDEN, "gru", outputs_with_grads=(1,))[1]
    data = {"tokens": (wholes(9, TIME, SAMPLES), 1), "steps": sequences()["steps"], "h0": (floats(SAMPLES, HIDDEN), 0)}
    return classify(model, last(model, state)), {**data, **labels()}


def bidirectional(model):
    """Two other cells, whose initial states are learned."""
    model.net.AddExternalInputs("input", "steps")
    ahead = rnn_cell.MILSTM(model, "input", "steps", None, WIDTH, HIDDEN, "ahead")[0]
    reverse = model.ReversePackedSegs(["input", "steps"], "reversed")
    back = rnn_cell.LayerNormLSTM(model, reverse, "steps", None, WIDTH, HIDDEN, "back")[0]
    both, _ = model.net.Concat([ahead, model.ReversePackedSegs([back, "steps"], "turned")], ["both", "sizes"], axis=2)
    return classify_each_step(model, both, 2 * HIDDEN), {**sequences(), **targets()}


def batch_first_rnn(model):
    """With no lengths, for which Caffe2 has no gradient in this cell."""
    model.net.AddExternalInputs("h0")
    x = model.Transpose("input", "time_major", axes=[1, 0, 2])
    hidden = rnn_cell.BasicRNN(model, x, None, ["h0"], WIDTH, HIDDEN, "rnn", activation="tanh")[0]
    data = {"input": (floats(SAMPLES, TIME, WIDTH), 0), "h0": (floats(1, SAMPLES, HIDDEN), 1)}
    turned = model.Transpose(hidden, "batch_first", axes=[1, 0, 2])
    return classify_each_step(model, turned), {**data, "target": (wholes(CLASSES, SAMPLES, TIME), 0)}


def branches(model):
    """The net takes one branch and then the other, as a weight grows."""
    x = brew.fc(model, "input", "first", WIDTH, HIDDEN)
    gain = model.param_init_net.ConstantFill([], "gain", shape=[1], value=1.0)
    model.AddParameter(gain)
    is_one = model.net.EQ(
        [model.Cast(model.Scale(gain, "scaled", scale=1000.0), "whole", to="int32"), "thousand"], "is"
    )
    model.param_init_net.ConstantFill([], "thousand", shape=[1], value=1000, dtype=core.DataType.INT32)
    then, otherwise = (model_helper.ModelHelper(name, param_model=model) for name in ("then", "else"))
    then.net.Tanh(x, "chosen")
    otherwise.net.Mul([otherwise.net.Sigmoid(x, "squashed"), x], "chosen")
    model.net.ConstantFill(x, "chosen", value=0.0)
    brew.cond(model, is_one, [x, "chosen"], then, otherwise)
    loss = classify(model, model.Mul(["chosen", gain], "gained", broadcast=1))
    return loss, {"input": (floats(SAMPLES, WIDTH), 0), **labels()}


def bags(model):
    """Two features with the same total, some empty bags, and values that are not ids."""
    first = wholes(4, SAMPLES)
    second, count = first[::-1].copy(), first.sum()
    parts = [
        model.SparseLengthsWeightedSum([table(model, "pages"), "weights", "ids", "lengths"], "weighted"),
        model.SparseLengthsMean([table(model, "tags"), "other_ids", "other_lengths"], "mean"),
        model.LengthsSum([model.Tanh(brew.fc(model, "points", "each", 2, WIDTH), "bent"), "other_lengths"], "sum"),
    ]
    data = {"ids": (wholes(9, count).astype(np.int64), "lengths"), "weights": (floats(count), "lengths")}
    data.update(other_ids=(wholes(9, count), "other_lengths"), points=(floats(count, 2), "other_lengths"))
    data.update(lengths=(first, 0), other_lengths=(second, 0), **labels())
    return classify(model, model.net.Concat(parts, ["joined", "sizes"], axis=1)[0], 3 * WIDTH), data


def packed_lstm(model):
    """Ragged tokens, which the net pads itself."""
    model.net.AddExternalInputs("lengths")
    packed = model.PackSegments(["lengths", model.Gather([table(model, "words"), "tokens"], "embedded")], "packed")
    x = model.Transpose(packed, "time_major", axes=[1, 0, 2])
    state = rnn_cell.LSTM(model, x, "lengths", None, WIDTH, HIDDEN, "lstm", outputs_with_grads=(1,))[1]
    lengths = wholes(TIME + 1, SAMPLES, start=1)
    data = {"tokens": (wholes(9, lengths.sum()), "lengths"), "lengths": (lengths, 0), **labels()}
    return classify(model, last(model, state)), data


def cut(data, name, start, stop):
    array, place = data[name]
    if isinstance(place, str):
        return array[data[place][0][:start].sum() : data[place][0][:stop].sum()]
    return array.take(range(start, min(stop, SAMPLES)), place)


def record(build, folder):
    workspace.ResetWorkspace()
    model = model_helper.ModelHelper(build.__name__)
    model.param_init_net.Proto().device_option.random_seed = 1
    loss, data = build(model)
    model.AddGradientOperators([loss])
    optimizer.build_sgd(model, RATE)
    workspace.RunNetOnce(model.param_init_net)
    start = core.Net("init")
    for name in dict.fromkeys(blob for op in model.param_init_net.Proto().op for blob in op.output):
        if isinstance(value := workspace.FetchBlob(name), np.ndarray):
            fill = {"f4": "GivenTensorFill", "i4": "GivenTensorIntFill", "i8": "GivenTensorInt64Fill"}[
                value.dtype.str[1:]
            ]
            arguments = [utils.MakeArgument("values", value.ravel()), utils.MakeArgument("shape", value.shape)]
            start.Proto().op.extend([core.CreateOperator(fill, [], name, arg=arguments)])
    losses = []
    for step in range(STEPS):
        first = step % -(-SAMPLES // BATCH) * BATCH
        for name in data:
            workspace.FeedBlob(name, cut(data, name, first, first + BATCH))
        workspace.RunNetOnce(model.net)
        losses.append(round(float(workspace.FetchBlob(loss)), 7))
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "train_net.pb").write_bytes(model.net.Proto().SerializeToString())
    (folder / "init_net.pb").write_bytes(start.Proto().SerializeToString())
    np.savez(folder / "data.npz", **{name: array for name, (array, _) in data.items()})
    np.savez(folder / "trained.npz", **{str(name): workspace.FetchBlob(name) for name in model.params})
    run = {"lr": RATE, "batch_size": BATCH, "layouts": {name: x[1] for name, x in data.items()}, "losses": losses}
    (folder / "run.json").write_text(json.dumps(run) + "\n")


if __name__ == "__main__":
    for build in (stacked_lstm, embedded_gru, bidirectional, batch_first_rnn, branches, bags, packed_lstm):
        record(build, Path(sys.argv[1], build.__name__))
