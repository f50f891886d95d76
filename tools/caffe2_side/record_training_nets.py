"""Build small training nets with Caffe2's own helpers, for the tests of the ready-made edits.

Usage: record_training_nets.py tests/editing/recorded (Caffe2's helpers need networkx)

Each net is trained for a few steps. Its folder holds the training net, the trained workspace as an init net,
inputs.npz, and in expected.npz what the same layers compute when Caffe2's helpers build them in test mode.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from caffe2.proto import caffe2_pb2
from caffe2.python import brew, core, data_parallel_model, memonger, model_helper, optimizer, rnn_cell, utils, workspace

RANDOM = np.random.default_rng(0)
IMAGES = RANDOM.normal(size=(4, 2, 6, 6)).astype(np.float32)
LABELS = np.array([0, 2, 1, 2], np.int32)
TARGETS = (RANDOM.random((4, 3)) > 0.5).astype(np.float32)


def trunk(model, data, is_test):
    x = brew.conv(model, data, "conv1", 2, 4, kernel=3, pad=1, no_bias=True)
    x = brew.spatial_bn(model, x, "bn1", 4, is_test=is_test, momentum=0.5)
    x = brew.dropout(model, brew.relu(model, x, x), "drop1", ratio=0.3, is_test=is_test)
    return brew.conv(model, x, "conv2", 4, 3, kernel=3, stride=2)


def logits(model, data, is_test):
    return brew.fc(model, trunk(model, data, is_test), "logits", 12, 3)


def fused_softmax(model, is_test):
    x = logits(model, "data", is_test)
    if is_test:
        return [model.Softmax(x, "prob")]
    prob, loss = model.SoftmaxWithLoss([x, "label"], ["prob", "loss"])
    brew.accuracy(model, [prob, "label"], "accuracy")
    model.AddGradientOperators([loss])
    optimizer.add_weight_decay(model, 1e-3)
    optimizer.build_adam(model, 0.01, max_gradient_norm=5.0)
    shared = memonger.share_grad_blobs(
        model.net, ["loss"], set(model.param_to_grad.values()), "", share_activations=False
    )
    model.net.Proto().CopyFrom(shared)
    return {"data": IMAGES, "label": LABELS}


def database(model, is_test):
    """As Caffe2's MNIST tutorial has it: a reader, and updates made of WeightedSum."""
    if not is_test:
        brew.db_input(model, ["pixels", "label"], batch_size=4, db=write_database(), db_type="minidb")
    data = model.Cast("pixels", "data", to=core.DataType.FLOAT)
    data = model.StopGradient(model.Scale(data, data, scale=1 / 256), data)
    prob = brew.softmax(model, logits(model, data, is_test), "prob")
    if is_test:
        return [prob]
    model.AddGradientOperators([model.AveragedLoss(model.LabelCrossEntropy([prob, "label"], "xent"), "loss")])
    rate = model.LearningRate(brew.iter(model, "iter"), "rate", base_lr=-0.1, policy="fixed")
    one = model.param_init_net.ConstantFill([], "ONE", shape=[1], value=1.0)
    for param in model.params:
        model.WeightedSum([param, one, model.param_to_grad[param], rate], param)
        model.Summarize(param, f"{param}_summary")
    return {"pixels": (IMAGES * 40 + 128).astype(np.uint8)}


def write_database():
    path = str(Path(tempfile.mkdtemp(), "data.minidb"))
    db = core.C.create_db("minidb", path, core.C.Mode.write)
    transaction = db.new_transaction()
    for index, (image, label) in enumerate(zip(IMAGES, LABELS)):
        tensors = [
            utils.NumpyArrayToCaffe2Tensor(array) for array in ((image * 40 + 128).astype(np.uint8), np.array(label))
        ]
        transaction.put(str(index), caffe2_pb2.TensorProtos(protos=tensors).SerializeToString())
    del transaction, db
    return path


def fused_sigmoid(model, is_test):
    x = logits(model, "data", is_test)
    if is_test:
        return [model.Sigmoid(x, "logits_sigmoid")]
    model.AddGradientOperators([model.AveragedLoss(model.SigmoidCrossEntropyWithLogits([x, "label"], "xent"), "loss")])
    optimizer.build_adagrad(model, 0.1)
    return {"data": IMAGES, "label": TARGETS}


def spatial_softmax(model, is_test):
    x = trunk(model, "data", is_test)
    label = model.param_init_net.GivenTensorIntFill([], "label", shape=[4, 2, 2], values=np.arange(16) % 3)
    prob, loss = model.SpatialSoftmaxWithLoss([x, label], ["prob", "loss"])
    if is_test:
        return [prob]
    model.AddGradientOperators([loss])
    optimizer.build_rms_prop(model, 0.001)
    return {"data": IMAGES}


def hand_made_loss(model, is_test):
    """Two heads: a squared error spelt out, and a distance with the label first; and a penalty on a weight."""
    x = logits(model, "data", is_test)
    other = brew.fc(model, "bn1", "other", 144, 3)
    if is_test:
        return [x, other]
    error = model.Sqr(model.Sub([x, "label"], "error"), "squared")
    first = model.AveragedLoss(model.ReduceBackSum(error, "summed"), "first")
    second = model.AveragedLoss(model.SquaredL2Distance(["label", other], "distance"), "second")
    penalty = model.Scale(model.SumElements(model.Sqr("other_w", "w_squared"), "norm"), "penalty", scale=0.01)
    model.AddGradientOperators([model.Sum([first, second, penalty], "loss")])
    optimizer.build_sgd(model, 0.01, momentum=0.9)
    return {"data": IMAGES, "label": TARGETS}


def recurrent(model, is_test):
    states = [model.param_init_net.ConstantFill([], name, shape=[1, 4, 5]) for name in ("hidden", "cell")]
    last = rnn_cell.LSTM(model, "data", "lengths", states, 3, 5, "lstm", outputs_with_grads=[1])[1]
    x = brew.fc(model, model.Squeeze(last, "last", dims=[0]), "logits", 5, 3)
    if is_test:
        return [model.Softmax(x, "prob")]
    model.AddGradientOperators([model.SoftmaxWithLoss([x, "label"], ["prob", "loss"])[1]])
    optimizer.build_sgd(model, 0.1)
    return {"data": IMAGES.reshape(-1, 4, 3)[:5], "lengths": np.array([5, 3, 4, 1], np.int32), "label": LABELS}


def data_parallel(model, is_test):
    """Two replicas on the CPU. Their scopes are then renamed to those that a run on GPUs has."""
    if is_test:
        with core.NameScope("cpu_0"):
            return [model.Softmax(logits(model, "data", True), "prob")]

    def forward(model, scale):
        loss = model.SoftmaxWithLoss([logits(model, "data", False), "label"], ["prob", "loss"])[1]
        return [model.Scale(loss, "scaled_loss", scale=scale)]

    data_parallel_model.Parallelize_CPU(
        model,
        lambda model: None,
        forward,
        optimizer_builder_fun=lambda model: optimizer.build_sgd(model, 0.1, momentum=0.9),
        devices=[0, 1],
    )
    return {"cpu_0/data": IMAGES, "cpu_0/label": LABELS, "cpu_1/data": -IMAGES, "cpu_1/label": LABELS[::-1].copy()}


def trained_init(model):
    """The helper's init net, with each random or constant fill of a tensor replaced by its trained value."""
    init = caffe2_pb2.NetDef(name="init")
    for op in model.param_init_net.Proto().op:
        if op.type.endswith("Fill"):
            array = workspace.FetchBlob(op.output[0])
            fill = {"float32": "GivenTensorFill", "int32": "GivenTensorIntFill", "int64": "GivenTensorInt64Fill"}
            op = core.CreateOperator(fill[array.dtype.name], [], op.output[0], shape=array.shape, values=array)
        elif op.type == "CreateDB":
            op = core.CreateOperator("CreateDB", [], list(op.output), db="absent.minidb", db_type="minidb")
        init.op.append(op)
    return init


def on_gpus(name):
    return name.replace("cpu_0/", "gpu_0/").replace("cpu_1/", "gpu_1/")


def record(build, folder):
    workspace.ResetWorkspace()
    model = model_helper.ModelHelper(build.__name__, arg_scope={"use_cudnn": False})
    inputs = build(model, is_test=False)
    for name, array in inputs.items():
        workspace.FeedBlob(name, array)
    model.param_init_net.Proto().device_option.random_seed = 1
    workspace.RunNetOnce(model.param_init_net)
    for _ in range(3):
        workspace.RunNetOnce(model.net)
    folder.mkdir(parents=True, exist_ok=True)
    for name, net in (("predict_net", model.net.Proto()), ("init_net", trained_init(model))):
        renamed = net.SerializeToString().replace(b"cpu_0/", b"gpu_0/").replace(b"cpu_1/", b"gpu_1/")
        (folder / f"{name}.pb").write_bytes(renamed)
    deployed = model_helper.ModelHelper("deployed", arg_scope={"use_cudnn": False})
    outputs = [str(blob) for blob in build(deployed, is_test=True)]
    for name, array in inputs.items():
        workspace.FeedBlob(name, array)
    workspace.RunNetOnce(deployed.net)
    np.savez_compressed(folder / "inputs.npz", **{on_gpus(name): array for name, array in inputs.items()})
    np.savez_compressed(folder / "expected.npz", **{on_gpus(name): workspace.FetchBlob(name) for name in outputs})


if __name__ == "__main__":
    for build in (fused_softmax, database, fused_sigmoid, spatial_softmax, hand_made_loss, recurrent, data_parallel):
        record(build, Path(sys.argv[1], build.__name__))
