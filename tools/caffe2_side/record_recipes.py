"""Record how Caffe2 goes on from a checkpoint, under each optimizer and each policy for the learning rate.

Usage: record_recipes.py tests/training/caffe2_recipes.zip (Caffe2's helpers need networkx)
       record_recipes.py --go-on FOLDER...

The archive has data.npz, rates.json and a folder for each case. That holds train_net.pb, init_net.pb (with the weights
as they began), checkpoint.minidb after one epoch, and expected.npz: the loss of all three epochs, and each blob of
the checkpoint at their end. With --go-on, Caffe2 loads each folder's for_caffe2.minidb, runs its train_net.pb for one
epoch on its data.npz, and writes went_on.npz.
"""

import io
import json
import sys
import tempfile
import zipfile
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
from caffe2.proto import caffe2_pb2
from caffe2.python import brew, core, model_helper, muji, optimizer, utils, workspace
from caffe2.python.modeling.gradient_clipping import GradientClipping
from caffe2.python.modeling.initializers import Initializer

BATCH, STEPS_IN_AN_EPOCH = 6, 4


def make_data():
    random, count = np.random.default_rng(0), BATCH * STEPS_IN_AN_EPOCH
    return {
        "data": random.normal(size=(count, 5)).astype(np.float32),
        "ids": np.minimum(random.geometric(0.2, (count, 3)), 9).astype(np.int64),
        "other_ids": random.integers(0, 20, (count, 3)).astype(np.int32),
        "lengths": np.full(count, 3, np.int32),
        "label": random.integers(0, 3, count).astype(np.int32),
    }


def table(model, name):
    return model.create_param(name, [20, 4], Initializer("UniformFill", min=-0.5, max=0.5))


def head(model, x, width, scale=1.0):
    return model.SoftmaxWithLoss([brew.fc(model, x, "out", width, 3), "label"], ["prob", "loss"], scale=scale)[1]


def dense(model, scale=1.0):
    return head(model, model.Tanh(brew.fc(model, "data", "fc", 5, 8), "hidden"), 8, scale)


def normalized(model, scale=1.0):
    image = model.Reshape(brew.fc(model, "data", "fc", 5, 8), ["image", "old_shape"], shape=[0, 2, 2, 2])[0]
    return head(model, model.Tanh(brew.spatial_bn(model, image, "bn", 2, is_test=False), "hidden"), 8, scale)


def gathered(model, scale=1.0):
    return head(model, model.Tanh(model.Gather([table(model, "table"), "ids"], "rows"), "hidden"), 12, scale)


def bags(model):
    ids = model.FlattenToVec("ids", "flat_ids")
    return head(model, model.SparseLengthsSum([table(model, "table"), ids, "lengths"], "bag"), 4)


def one_table_thrice(model):
    shared, ids = table(model, "table"), model.FlattenToVec("ids", "flat_ids")
    other = model.Cast(model.FlattenToVec("other_ids", "flat_other_ids"), "long_ids", to=core.DataType.INT64)
    parts = [model.SparseLengthsSum([shared, x, "lengths"], name) for x, name in ((ids, "a"), (other, "b"))]
    parts.append(model.Tanh(model.SparseLengthsMean([shared, ids, "lengths"], "c"), "c"))
    return head(model, model.Concat(parts, ["joined", "sizes"])[0], 12)


def summed_tables(model):
    """Sum hands one gradient blob to both lookups."""
    rows = [model.Gather([table(model, f"{ids}_table"), ids], f"{ids}_rows") for ids in ("ids", "other_ids")]
    return head(model, model.Tanh(model.Sum(rows, "sum"), "hidden"), 12)


def only_a_table(model):
    rows = model.Gather([table(model, "table"), "ids"], "rows")
    return model.SoftmaxWithLoss([model.Flatten(rows, "flat"), "label"], ["prob", "loss"])[1]


def tied(model):
    """A table that is also a layer's weight has a dense gradient."""
    shared = table(model, "table")
    ids = model.FlattenToVec("ids", "flat_ids")
    bag = model.SparseLengthsSum([model.net.EnsureDense(shared, "dense_table"), ids, "lengths"], "bag")
    return head(model, model.MatMul([bag, shared], "scores", trans_b=1), 20)


def weighted_bags(model):
    weights = model.FlattenToVec(model.Slice("data", "three", starts=[0, 0], ends=[-1, 3]), "weights")
    inputs = [
        table(model, "table"),
        model.StopGradient(weights, weights),
        model.FlattenToVec("ids", "flat_ids"),
        "lengths",
    ]
    return head(model, model.SparseLengthsWeightedSum(inputs, "bag"), 4)


def time_major(model):
    """The samples take turns among the ids, which decides the order of a repeated id's updates."""
    rows = model.Gather([table(model, "table"), model.Transpose("ids", "ids_by_time")], "rows")
    return head(model, model.Transpose(model.Tanh(rows, "hidden"), "by_sample", axes=[1, 0, 2]), 12)


def scaled_afterwards(model, scale):
    return model.Scale(dense(model), "scaled_loss", scale=scale)


def two_losses(model):
    loss = dense(model)
    penalty = model.Scale(model.net.LpNorm("fc_w", "squares"), "penalty", scale=0.1)
    model.AddGradientOperators([loss, penalty])
    MOMENTUM(model)


def as_in_2017(build):
    """Nothing marks the gradient operators, and they share their blobs."""

    def unmarked(model):
        from caffe2.python import memonger

        build(model)
        kept = {x.values if isinstance(x, core.GradientSlice) else x for x in model.param_to_grad.values()}
        model.net.Proto().CopyFrom(memonger.share_grad_blobs(model.net, ["loss"], kept, "", share_activations=False))
        for op in model.net.Proto().op:
            op.ClearField("is_gradient_op")

    return unmarked


def scaled_weight(model):
    brew.fc(model, "data", "fc", 5, 8)
    again = model.net.FC(["data", model.Scale("fc_w", "twice", scale=2.0), "fc_b"], "again")
    return head(model, model.Tanh(model.Mul(["fc", again], "product"), "hidden"), 8)


def built(forward, *updates, seed=None):
    def build(model):
        loss = forward(model)
        model.AddGradientOperators({loss: model.ConstantFill(loss, "loss_grad", value=seed)} if seed else [loss])
        for update in updates:
            update(model)

    return build


def parallel(forward, replicas, **options):
    def build(model):
        from caffe2.python import data_parallel_model

        data_parallel_model.Parallelize_CPU(
            model, lambda _: None, lambda m, scale: [forward(m, scale)], devices=list(range(replicas)), **options
        )

    return build


def as_on_gpus(build):
    """data_parallel_model joins sparse gradients only between GPUs. The operators that it writes run anywhere."""

    def on_the_cpu(model):
        always = mock.Mock(return_value=True)
        with mock.patch.multiple("caffe2.python.data_parallel_model", _IsGPUBlob=always, _AnalyzeOperators=always):
            build(model)
        for op in (*model.net.Proto().op, *model.param_init_net.Proto().op):
            op.ClearField("device_option")

    return on_the_cpu


def detectron(model):
    """Biases learn twice as fast and do not decay. A script feeds the rate."""
    lr, one, decay = (
        model.param_init_net.ConstantFill([], name, shape=[1], value=value)
        for name, value in (("lr", 0.1), ("one", 1.0), ("wd", 0.01))
    )
    for weight in model.GetParams():
        gradient = model.param_to_grad[weight]
        momentum = model.param_init_net.ConstantFill([weight], weight + "_momentum", value=0.0)
        if weight in model.biases:
            model.Scale(gradient, gradient, scale=2.0)
        else:
            model.WeightedSum([gradient, one, weight, decay], gradient)
        model.net.MomentumSGDUpdate([gradient, momentum, lr, weight], [gradient, momentum, weight], momentum=0.9)


def detectron_on_four(model):
    losses = []
    for index in range(4):
        with core.NameScope(f"gpu_{index}"):
            losses.append(dense(model, 0.25))
    model.AddGradientOperators(losses)
    for name in ("fc_w", "fc_b", "out_w", "out_b"):
        muji.AllreduceFallback(model.net, [f"gpu_{index}/{name}_grad" for index in range(4)], "", list(range(4)))
        for index in range(1, 4):
            model.param_init_net.Copy(f"gpu_0/{name}", f"gpu_{index}/{name}")
    for index in range(4):
        with core.NameScope(f"gpu_{index}"):
            detectron(model)
    for op in model.net.Proto().op:
        op.ClearField("device_option")


def by_hand(model):
    """The older MomentumSGD, the sign of the gradient, and an average of the weights that lags behind them."""
    rate = model.LearningRate(brew.iter(model, "iter"), "rate", base_lr=0.02, policy="inv", gamma=0.1, power=0.75)
    half = model.param_init_net.ConstantFill([], "half", shape=[1], value=0.5)
    for weight in model.params:
        momentum, mean = (
            model.param_init_net.ConstantFill([weight], weight + end, value=0.0) for end in ("_m", "_mean")
        )
        model.net.WeightedSum([mean, half, weight, half], mean)
        gradient = model.param_to_grad[weight]
        root = model.net.Sqrt(model.net.Sqrt(model.net.Sqr(gradient, gradient + "_square"), gradient + "_abs"))
        signed = model.net.Mul([root, model.net.Sign(gradient)])
        step = model.net.MomentumSGD([signed, momentum, rate], [signed, momentum], momentum=0.5)[0]
        model.net.Sub([weight, step], weight)


def clipped(**options):
    def clip(model):
        GradientClipping(**options).modify_net(model.net, grad_map=model.param_to_grad)

    return clip


def sgd(**options):
    return partial(optimizer.build_sgd, base_learning_rate=0.2, policy="step", stepsize=3, gamma=0.7, **options)


def of(name, **options):
    return partial(getattr(optimizer, f"build_{name}"), base_learning_rate=0.05, **options)


def per_kind(sparse, other):
    def update(model):
        for info in model.GetOptimizationParamInfo():
            (sparse if isinstance(info.grad, core.GradientSlice) else other)(model.net, model.param_init_net, info)

    return update


def decay_then(update):
    def both(model):
        optimizer.add_weight_decay(model, 0.01)
        return update(model)

    return both


class Scaling:
    stepsize, upper_bound_iter, scale, to_aux = 3, 11, 0.9, True


MOMENTUM, ADAGRAD = sgd(momentum=0.9, nesterov=False), of("adagrad")
CASES = {
    "sgd": built(gathered, sgd()),
    "momentum": built(dense, decay_then(MOMENTUM)),
    "nesterov": built(gathered, sgd(momentum=0.8)),
    "lars": built(dense, decay_then(sgd(momentum=0.9, lars=0.5))),
    "global_norm": built(gathered, sgd(momentum=0.5, max_gradient_norm=0.5, allow_lr_injection=True)),
    "clip_by_norm": built(dense, clipped(grad_clip_method="by_norm", clip_threshold=0.3), MOMENTUM),
    "clip_by_l1": built(dense, clipped(grad_clip_method="by_norm", clip_norm_type="l1_norm"), MOMENTUM),
    "clip_by_value": built(dense, clipped(grad_clip_method="by_value", clip_min=-0.05, clip_max=0.1), MOMENTUM),
    "scaled_seed": built(dense, sgd(), seed=0.5),
    "by_hand": built(dense, by_hand),
    "detectron": built(dense, detectron),
    "adagrad": built(bags, of("adagrad", weight_decay=0.05, weight_scale=Scaling)),
    "adagrad_decay": built(dense, of("adagrad", decay=0.9, lars=0.1, output_effective_lr_and_update=True)),
    "adagrad_sum": built(bags, of("adagrad", sparse_dedup_aggregator="sum")),
    "adagrad_mean": built(bags, of("adagrad", sparse_dedup_aggregator="mean")),
    "adagrad_rowwise": built(
        bags, per_kind(optimizer.AdagradOptimizer(0.1, rowWise=True, weight_decay=0.05), optimizer.SgdOptimizer(0.1))
    ),
    "decay_adagrad": built(dense, of("decay_adagrad", beta1=0.5, weight_decay=0.1)),
    "adam": built(gathered, of("adam", policy="poly", power=0.5, max_iter=20)),
    "adam_rowwise": built(bags, per_kind(optimizer.AdamOptimizer(0.05, rowWise=True), optimizer.AdamOptimizer())),
    "radam": built(gathered, of("adam", enableRAdam=True, beta2=0.8)),
    "rmsprop": built(dense, of("rms_prop", momentum=0.5, epsilon=0.01)),
    "adadelta": built(gathered, partial(optimizer.build_adadelta, base_learning_rate=1.0)),
    "wngrad": built(dense, of("wngrad", moment_init=1.0)),
    "ftrl": built(gathered, partial(optimizer.build_ftrl, engine="", alpha=0.5, beta=1.0, lambda1=0.01, lambda2=0.1)),
    "one_table_thrice": built(one_table_thrice, ADAGRAD),
    "summed_tables": built(summed_tables, MOMENTUM),
    "only_a_table": built(only_a_table, ADAGRAD),
    "tied": built(tied, ADAGRAD),
    "weighted_bags": built(weighted_bags, of("adam")),
    "time_major": built(time_major, ADAGRAD),
    "two_losses": two_losses,
    "unmarked": as_in_2017(built(scaled_weight, decay_then(MOMENTUM))),
    "two_replicas": parallel(dense, 2, optimizer_builder_fun=decay_then(sgd(momentum=0.9, max_gradient_norm=0.5))),
    "batch_norm": built(normalized, MOMENTUM),
    "batch_norm_replicas": parallel(normalized, 2, optimizer_builder_fun=MOMENTUM),
    "memonger_replicas": parallel(scaled_afterwards, 2, optimizer_builder_fun=MOMENTUM, optimize_gradient_memory=True),
    "three_replicas": parallel(dense, 3, param_update_builder_fun=detectron),
    "shared_replicas": parallel(dense, 2, optimizer_builder_fun=of("adam"), shared_model=True),
    "sparse_replicas": as_on_gpus(parallel(gathered, 2, optimizer_builder_fun=ADAGRAD)),
    "detectron_on_four": detectron_on_four,
}

WARM_UP = {"start_warmup_multiplier": 0.2, "constant_warmup_num_iter": 4, "linear_warmup_num_iter": 5}
POLICIES = [
    {"policy": "fixed"},
    {"policy": "step", "stepsize": 7, "gamma": 0.5},
    {"policy": "exp", "gamma": 0.9},
    {"policy": "inv", "gamma": 0.1, "power": 0.75},
    {"policy": "poly", "max_iter": 40, "power": 0.5},
    {"policy": "alter", "active_period": 3, "inactive_period": 2},
    {"policy": "alter", "active_period": 3, "inactive_period": 2, "active_first": False},
    {"policy": "gate", "multiplier_1": 0.1, "multiplier_2": 2.0, "num_iter": 9},
    {"policy": "linearWarmup", "start_multiplier": 0.1, "num_iter": 9},
    {"policy": "constantWarmup", "num_iter": 9},
    {"policy": "pieceWarmup", "m1": 0.1, "n1": 4, "m2": 0.3, "n2": 9},
    {"policy": "hill", "num_iter": 6, "start_multiplier": 0.1, "gamma": 0.2, "power": 1.5, "end_multiplier": 0.2},
    {"policy": "slope", "num_iter_1": 5, "multiplier_1": 1.0, "num_iter_2": 20, "multiplier_2": 0.1},
    {"policy": "cyclical", "max_lr": 0.9, "stepsize": 5, "decay": 0.8},
    {"policy": "cosine", "period": 9},
    {"policy": "cosine", "period": 5, "t_mult": 1.5, "min_lr": 0.2, "max_lr": 1.0, "lr_shrink": 0.7},
    {"policy": "constantThenLinearWarmup", **WARM_UP},
    {"policy": "compositeCyclical", "cyclical_max_lr": 0.9, "cyclical_step_size": 4, "cyclical_decay": 0.5, **WARM_UP},
    {"policy": "compositeCosine", "cosine_period": 7, "cosine_t_mult": 2.0, **WARM_UP},
    {
        "policy": "composite",
        "sub_policy_num_iters": [5, 10, 3],
        "sub_policy_0_policy": "linearWarmup",
        "sub_policy_0_num_iter": 6,
        "sub_policy_1_policy": "fixed",
        "sub_policy_1_lr_scale": 0.5,
        "sub_policy_2_policy": "exp",
        "sub_policy_2_gamma": 0.95,
    },
]


def rates(arguments):
    found = []
    for iteration in range(1, 41):
        workspace.FeedBlob("iteration", np.array([iteration]))
        workspace.RunOperatorOnce(core.CreateOperator("LearningRate", "iteration", "rate", **arguments))
        found.append(float(workspace.FetchBlob("rate")))
    return {"arguments": arguments, "rates": found}


def epoch(net, data):
    """Each step's loss. Replicas share the batch; four cannot share six samples, so they get two batches."""
    scopes = sorted(blob[: -len("loss")] for op in net.op if op.type == "SoftmaxWithLoss" for blob in op.output[1:])
    size, losses = BATCH * (2 if len(scopes) == 4 else 1), []
    seeded = [op.input[0] for op in net.op if op.type == "ConstantFill" and op.input]
    for step in range(STEPS_IN_AN_EPOCH):
        rows = np.arange(step * size, (step + 1) * size) % len(data["label"])
        for scope, share in zip(scopes, np.split(rows, len(scopes))):
            for name, array in data.items():
                workspace.FeedBlob(scope + name, array[share])
        workspace.RunNetOnce(net)
        losses.append(sum(float(workspace.FetchBlob(blob).sum()) for blob in seeded))
    return losses


def tensors(names):
    return {name: value for name in names if isinstance(value := workspace.FetchBlob(name), np.ndarray)}


def npz(arrays):
    np.savez(buffer := io.BytesIO(), **arrays)
    return buffer.getvalue()


def record(build, data):
    workspace.ResetWorkspace()
    model = model_helper.ModelHelper("recipe")
    build(model)
    net, init = model.net.Proto(), model.param_init_net.Proto()
    net.type, init.device_option.random_seed = "simple", 1
    workspace.RunNetOnce(init)
    blobs = list(dict.fromkeys(blob for op in init.op for blob in op.output))
    for op in init.op:
        if op.type in ("XavierFill", "UniformFill"):
            value = workspace.FetchBlob(op.output[0])
            given = utils.MakeArgument("values", value.ravel()), utils.MakeArgument("shape", value.shape)
            op.CopyFrom(core.CreateOperator("GivenTensorFill", [], op.output[0], arg=given))
    losses = epoch(net, data)
    with tempfile.NamedTemporaryFile() as file:
        workspace.RunOperatorOnce(
            core.CreateOperator("Save", blobs, [], db=file.name, db_type="minidb", absolute_path=1)
        )
        checkpoint = file.read()
    losses += epoch(net, data) + epoch(net, data)
    return {
        "train_net.pb": net.SerializeToString(),
        "init_net.pb": init.SerializeToString(),
        "checkpoint.minidb": checkpoint,
        "expected.npz": npz({**tensors(blobs), "losses": losses}),
    }


def go_on(folder):
    workspace.ResetWorkspace()
    path = str(folder / "for_caffe2.minidb")
    workspace.RunOperatorOnce(
        core.CreateOperator("Load", [], [], db=path, db_type="minidb", absolute_path=1, load_all=1)
    )
    blobs = workspace.Blobs()
    epoch(caffe2_pb2.NetDef.FromString((folder / "train_net.pb").read_bytes()), dict(np.load(folder / "data.npz")))
    np.savez(folder / "went_on.npz", **tensors(blobs))


def main(path):
    data = make_data()
    files = {"data.npz": npz(data), "rates.json": json.dumps([rates({"base_lr": -0.3, **each}) for each in POLICIES])}
    for name, build in CASES.items():
        files.update({f"{name}/{file}": content for file, content in record(build, data).items()})
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)


if __name__ == "__main__":
    workspace.GlobalInit(["caffe2", "--caffe2_log_level=3"])
    if sys.argv[1] == "--go-on":
        for folder in sys.argv[2:]:
            go_on(Path(folder))
    else:
        main(sys.argv[1])
