"""`optimizer="net"`, beside runs of real Caffe2."""

import json
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import devplace
from devplace import Op, Trainer
from devplace.errors import DevplaceWarning, TrainingError, UsageError
from devplace.net.recipes.rates import policy_of
from devplace.training import TrainStep
from tests.support.caffe2_recipes import CASES, TOLERANCE, arguments, assert_like_caffe2, net_of, unpacked
from tests.support.command_line import devplace_command
from tests.support.real_caffe2 import CAFFE2_SIDE, caffe2_python
from tests.support.training_runs import (
    assert_close,
    assert_same_run,
    changed,
    losses_in,
    metrics_in,
    small_data,
    small_net,
    train_on_ranks,
    weights_in,
)
from tests.support.webgpu import use_webgpu

STOPPED_RUNS = Path(__file__).parent / "stopped_runs"


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    return unpacked(tmp_path_factory.mktemp("recipes"))


@pytest.mark.parametrize("name", CASES)
def test_a_run_goes_on_as_in_caffe2(name, cases, tmp_path):
    devplace_command("train", *arguments(cases / name), "-o", tmp_path)

    assert_like_caffe2(cases / name, tmp_path)


@pytest.mark.parametrize("case", sorted(STOPPED_RUNS.glob("*/")), ids=lambda case: case.name)
def test_whole_nets_go_on_with_a_break_in_the_middle(case, tmp_path):
    record = json.loads((case / "run.json").read_text())
    given = [
        case / "train_net.pb",
        "--init",
        case / "checkpoint.minidb",
        "--data",
        *case.glob("data.*"),
        *record["args"],
    ]

    for steps in (5, len(record["losses"])):
        devplace_command("train", *changed(given, "--steps", steps), "--resume", "-o", tmp_path)

    np.testing.assert_allclose(losses_in(tmp_path), record["losses"], 0, TOLERANCE)
    assert_close(weights_in(tmp_path), np.load(case / "trained.npz"), TOLERANCE)


def test_a_checkpoint_of_version_2_still_opens(cases, tmp_path):
    shutil.copy(STOPPED_RUNS.parent / "checkpoint_v2.npz", tmp_path / "checkpoint.npz")

    result = devplace_command("train", *arguments(cases / "adam"), "--resume", "--json", "-o", tmp_path)

    assert result.json["resumed_from"] == 3
    assert_like_caffe2(cases / "adam", tmp_path)


@pytest.mark.parametrize("name", ["ftrl", "adam_rowwise", "three_replicas"])
def test_a_run_starts_from_the_init_net(name, cases, tmp_path):
    devplace_command("train", *arguments(cases / name, "init_net.pb", epochs=3), "-o", tmp_path)

    assert_like_caffe2(cases / name, tmp_path)


def test_each_policy_gives_caffe2s_rates(cases):
    for each in json.loads((cases / "rates.json").read_text()):
        policy, base = policy_of(each["arguments"]), each["arguments"]["base_lr"]
        rates = [base * policy(iteration) for iteration in range(1, len(each["rates"]) + 1)]
        np.testing.assert_allclose(rates, each["rates"], 1e-5, 1e-7, err_msg=str(each["arguments"]))


@pytest.mark.parametrize(
    ("ranks", "names"), [(2, ["batch_norm_replicas"]), (3, ["batch_norm_replicas", "only_a_table", "time_major"])]
)
def test_ranks_go_on_as_caffe2_and_resuming_changes_nothing(ranks, names, cases, tmp_path):
    runs = {tmp_path / name: arguments(cases / name) for name in names}
    adam = [*arguments(cases / "adam"), "--resume"]
    # With these shares, a rank of three has no sample.
    runs[tmp_path / "accumulated"] = [*changed(adam, "--batch-size", 2), "--accumulate", 3]
    runs |= {
        tmp_path / "unbroken": adam,
        tmp_path / "broken": changed(adam, "--steps", 3),
        f"{tmp_path}/broken/.": adam,
    }
    devplace_command("train", *changed(adam, "--steps", 2), "-o", tmp_path / "handed on")
    runs[tmp_path / "handed on"] = changed(adam, "--steps", 5)

    train_on_ranks(ranks, runs)

    devplace_command("train", *adam, "-o", tmp_path / "handed on")
    for name in names:
        assert_like_caffe2(cases / name, tmp_path / name)
    for name in ("accumulated", "unbroken", "handed on"):
        assert_like_caffe2(cases / "adam", tmp_path / name)
    assert_same_run(tmp_path / "broken", tmp_path / "unbroken", tolerance=0)


def test_real_caffe2_goes_on_from_our_checkpoint(cases, tmp_path):
    python, names = caffe2_python(), ("adam_rowwise", "by_hand", "rmsprop", "two_replicas")
    for name in names:
        devplace_command("train", *arguments(cases / name, epochs=1), "-o", tmp_path / name)
        for file in (cases / name / "train_net.pb", cases / "data.npz"):
            shutil.copy(file, tmp_path / name)

    command = [python, CAFFE2_SIDE / "record_recipes.py", "--go-on", *(tmp_path / name for name in names)]
    subprocess.run(command, check=True, capture_output=True)

    for name in names:
        expected = {blob: array for blob, array in np.load(cases / name / "expected.npz").items() if blob != "losses"}
        assert_close(np.load(tmp_path / name / "went_on.npz"), expected, TOLERANCE)


def edited(model, change):
    """`change` gives the operators that take the place of each."""
    return replace(model, net=replace(model.net, ops=tuple(new for op in model.net.ops for new in change(op))))


def with_arguments(op, **arguments):
    return Op.make(op.type, op.inputs, op.outputs, **{**op.args, **arguments})


def without(model, *blobs):
    return replace(
        model, init=replace(model.init, ops=tuple(op for op in model.init.ops if op.outputs[0] not in blobs))
    )


def fit(model, cases, folder, **settings):
    settings = {"optimizer": "net", "shuffle": False, "batch_size": 6, "steps": 8} | settings
    Trainer(model, cases / "data.npz", **settings).fit(folder)
    return devplace.load(folder).weights


def assert_weights_like_caffe2(weights, case):
    expected = np.load(case / "expected.npz")
    assert_close({name: expected[name] for name in weights}, weights, TOLERANCE)


def test_the_machines_of_an_allreduce_are_told_from_the_scale_of_the_loss(cases, tmp_path):
    def on_one_of_four_machines(op):
        yield with_arguments(op, scale=0.25) if op.type == "SoftmaxWithLoss" else op
        for gradient in op.outputs[:2] if op.type == "FCGradient" else ():
            yield Op.make("Allreduce", ["world", gradient], gradient)

    model = edited(net_of(cases / "momentum"), on_one_of_four_machines)

    assert_weights_like_caffe2(fit(model, cases, tmp_path), cases / "momentum")


def test_a_placed_net_goes_on_too(cases, tmp_path):
    placed = devplace.place(net_of(cases / "adam"), "cuda", fallback=["Adam", "Gather"])

    assert_weights_like_caffe2(fit(placed, cases, tmp_path, device="cpu"), cases / "adam")


def test_the_batch_size_is_that_of_all_readers_unless_given(cases):
    def with_readers(op):
        if op.type == "FC" and op.inputs[0].endswith("data"):
            yield Op.make("TensorProtosDBInput", "reader", [op.inputs[0], op.inputs[0][:6] + "label"], batch_size=4)
        yield op

    model = edited(net_of(cases / "three_replicas"), with_readers)

    with pytest.warns(DevplaceWarning, match="3 replicas"):
        plans = [Trainer(model, cases / "data.npz", optimizer="net", **x).plan() for x in ({}, {"batch_size": 64})]
    assert [plan["ranks"][0]["samples"] for plan in plans] == [12, 24]


def test_a_rate_that_a_script_fed_must_be_given(cases, tmp_path):
    model = without(net_of(cases / "detectron"), "lr")

    with pytest.raises(TrainingError, match=r"'lr'.*Give `lr=`"):
        fit(model, cases, tmp_path)
    assert_weights_like_caffe2(fit(model, cases, tmp_path, lr=0.1), cases / "detectron")


def test_a_given_rate_takes_the_place_of_the_base_and_keeps_the_policy(cases, tmp_path):
    model = edited(net_of(cases / "sgd"), lambda op: [with_arguments(op, base_lr=-7.0) if "base_lr" in op.args else op])

    assert_weights_like_caffe2(fit(model, cases, tmp_path, lr=0.2), cases / "sgd")
    assert [line["lr"] for line in metrics_in(tmp_path)] == pytest.approx([0.2 * 0.7 ** (i // 3) for i in range(5, 13)])


def test_a_loop_of_ones_own_sees_and_restores_the_state(cases, tmp_path):
    data, case = dict(np.load(cases / "data.npz")), cases / "nesterov"
    for epoch in range(2):
        with TrainStep(net_of(case), optimizer="net") as step:
            if epoch:
                step.restore(tmp_path)
            for start in range(0, 24, 6):
                step({name: array[start : start + 6] for name, array in data.items()})
            step.save(tmp_path)

    assert set(step.state.slots["net"]) == {"optimizer_iteration", "table_momentum", "out_w_momentum", "out_b_momentum"}
    assert_weights_like_caffe2({"table": step.state.weights["table"], **step.state.slots["net"]}, case)


def test_a_frozen_weight_keeps_its_values_and_its_state(cases, tmp_path):
    model = net_of(cases / "global_norm")

    fit(model, cases, tmp_path, freeze=["out_w"])

    saved = devplace.load(cases / "global_norm" / "train_net.pb", tmp_path / "for_caffe2.minidb").weights
    kept = {
        name for name in ("out_w", "out_w_momentum", "out_b", "table") if (saved[name] == model.weights[name]).all()
    }
    assert kept == {"out_w", "out_w_momentum"}


def before(kind, *ops):
    return lambda op: [*ops, op] if op.type == kind else [op]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("adam", lambda op: [replace(op, type="YellowFin") if op.type == "Adam" else op], "at YellowFin.*no rule"),
        ("adam", lambda op: [replace(op, inputs=op.inputs * 2) if op.type == "Adam" else op], "with 12 inputs"),
        ("adam", lambda op: [with_arguments(op, policy="mine") if "policy" in op.args else op], "'mine'"),
        ("adam", lambda op: [with_arguments(op, max_iter=7) if "policy" in op.args else op], "past its max_iter of 7"),
        ("adam", lambda op: [with_arguments(op, beta1="x") if op.type == "Adam" else op], "a number as 'beta1'"),
        ("adam", lambda op: [] if "Adam" in op.type else [op], "no operators that update its weights"),
        ("adam", before("Adam", Op.make("Mul", ["out_b_grad", "loss"], "out_b_grad")), "at SoftmaxWithLoss"),
        (
            "adam",
            before("SoftmaxWithLoss", Op.make("Add", ["out", "out_b_first_moment"], "out", broadcast=1)),
            "depends on 'out_b_first_moment'",
        ),
        (
            "two_replicas",
            lambda op: [] if op.outputs[0].endswith("fc_b_grad") and len(op.outputs) == 1 else [op],
            "before all replicas",
        ),
    ],
)
def test_an_update_that_cannot_be_followed_is_refused_by_name(name, change, message, cases, tmp_path):
    with pytest.raises(TrainingError, match=message):
        fit(edited(net_of(cases / name), change), cases, tmp_path)


def test_a_loss_that_caffe2_adds_up_over_the_samples_is_refused(cases, tmp_path):
    def unreduced(op):
        if op.type != "SoftmaxWithLoss":
            return [op]
        return [Op.make("Softmax", "out", "prob"), Op.make("LabelCrossEntropy", ["prob", "label"], "loss")]

    with pytest.raises(TrainingError, match="'loss' has many values"):
        fit(edited(net_of(cases / "momentum"), unreduced), cases, tmp_path)


def test_a_checkpoint_can_be_put_on_top_of_the_init_net(cases, tmp_path):
    case = cases / "momentum"
    lacking = without(net_of(case), "ONE_0_0", "wd_0_0")
    net_of(case, "init_net.pb").with_weights(lacking.weights).save(tmp_path / "merged")

    assert_weights_like_caffe2(fit(tmp_path / "merged", cases, tmp_path / "run"), case)


def test_state_that_the_checkpoint_lacks_is_named(cases, tmp_path):
    with pytest.raises(TrainingError, match=r"out_w_momentum.*which its weights lack"):
        fit(without(net_of(cases / "momentum"), "out_w_momentum"), cases, tmp_path)


def test_what_has_no_recipe_or_no_whole_gradient_is_refused(tmp_path):
    with pytest.raises(UsageError, match="an ONNX model has no optimizer"):
        Trainer(devplace.to_onnx(small_net()), small_data(), optimizer="net").plan()
    with pytest.raises(UsageError, match="Use allreduce"):
        Trainer(small_net(), small_data(), optimizer="net", strategy="local-sgd")


def test_another_optimizer_is_told_what_it_replaces(cases):
    with pytest.warns(DevplaceWarning, match=r"of its own \(SparseAdam, Adam\)\. sgd takes its place"):
        Trainer(net_of(cases / "adam"), cases / "data.npz").plan()


def test_inspect_shows_the_recipe(cases):
    files = cases / "momentum" / "train_net.pb", "--init", cases / "momentum" / "checkpoint.minidb"

    assert devplace_command("inspect", *files, "--json").json["recipe"] == [
        "WeightedSum(1, 0.01), MomentumSGDUpdate(rate, momentum=0.9, nesterov=0) on fc_w, out_w",
        "MomentumSGDUpdate(rate, momentum=0.9, nesterov=0) on fc_b, out_b",
        "the rate is LearningRate(base_lr=0.2, policy=step, stepsize=3, gamma=0.7)",
        "4 iterations are done",
    ]


def test_tables_stay_on_the_host_while_the_rest_runs_on_a_device(cases, tmp_path):
    names, device = ("adagrad", "only_a_table"), use_webgpu()
    for name in names:
        devplace_command("train", *arguments(cases / name), "--device", device, "-o", tmp_path / name)
        assert_like_caffe2(cases / name, tmp_path / name)
