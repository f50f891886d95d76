"""The recorded nets come from tools/caffe2_side/record_training_nets.py."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import devplace
from devplace import Net
from devplace.editing import fold_batch_norm, strip_training, take_replica
from devplace.errors import NetError
from devplace.placement import place
from tests.support.edited_nets import SAMPLE_NETS, assert_valid, lines, model_of, op
from tests.support.real_caffe2 import run_all_in_caffe2
from tests.support.training_runs import small_net

RECORDED = Path(__file__).with_name("recorded")
TRUNK = "Conv SpatialBN Relu Dropout Conv"
DEPLOYED = {
    "fused_softmax": ("data", f"{TRUNK} FC Softmax"),
    "database": ("pixels", f"Cast Scale {TRUNK} FC Softmax"),
    "fused_sigmoid": ("data", f"{TRUNK} FC Sigmoid"),
    "spatial_softmax": ("data", f"{TRUNK} NCHW2NHWC Softmax NHWC2NCHW"),
    "hand_made_loss": ("data", f"{TRUNK} FC FC"),
    "recurrent": ("data lengths", "FC RecurrentNetwork Squeeze FC Softmax"),
}


def recorded(name):
    folder = RECORDED / name
    return devplace.load(folder), dict(np.load(folder / "inputs.npz")), dict(np.load(folder / "expected.npz"))


def assert_caffe2_computes(runs):
    results = run_all_in_caffe2([(model, inputs, list(expected)) for model, inputs, expected in runs])
    for result, (_, _, expected) in zip(results, runs, strict=True):
        for blob, array in expected.items():
            np.testing.assert_allclose(result[blob], array, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("name", DEPLOYED)
def test_only_the_forward_pass_and_its_weights_stay(name):
    model, _, expected = recorded(name)
    inputs, types = (text.split() for text in DEPLOYED[name])
    deployed = strip_training(model)
    assert [each.type for each in deployed.net.ops] == types
    assert deployed.net.external_outputs == tuple(expected)
    assert deployed.net.external_inputs[0] == inputs[0]
    assert set(deployed.net.external_inputs) == {*inputs, *deployed.weights}
    assert len(deployed.init.ops) == len(deployed.weights)
    assert not any("Gradient" in each.type for each in deployed.net.walk())
    assert strip_training(deployed) == deployed
    assert_valid(deployed, inputs)


@pytest.mark.parametrize("name", DEPLOYED)
def test_a_net_strips_the_same_without_its_weights(name):
    model = recorded(name)[0]
    assert lines(strip_training(replace(model, init=Net()))) == lines(strip_training(model))


def test_caffe2_computes_what_its_own_test_mode_nets_do():
    runs = []
    for name, (wanted, _) in DEPLOYED.items():
        model, inputs, expected = recorded(name)
        inputs = {blob: inputs[blob] for blob in wanted.split()}
        runs += [(strip_training(model), inputs, expected), (fold_batch_norm(strip_training(model)), inputs, expected)]
    assert_caffe2_computes(runs)


def test_chosen_outputs_win_even_if_one_is_the_loss():
    model = recorded("fused_softmax")[0]
    assert lines(strip_training(model, ["bn1"]))[-1] == "Relu bn1 > bn1"
    assert lines(strip_training(model, ["loss"]))[-1] == "SoftmaxWithLoss logits label > prob loss"
    with pytest.raises(NetError, match="backward pass"):
        strip_training(model, ["conv1_w_grad"])


def test_a_deploy_net_stays_as_it_is():
    for name in ("digits", "detector", "int8", "lstm"):
        model = devplace.load(SAMPLE_NETS / name)
        assert strip_training(model) == model


def test_side_results_stay_unless_they_need_labels():
    model = model_of(
        "FC x w b > logits",
        "Sigmoid logits > prob",
        "Tanh logits > embedding",
        "SigmoidCrossEntropyWithLogits logits label > xent",
        "AveragedLoss xent > loss",
        "Sub prob label > error",
    )
    assert strip_training(model).net.external_outputs == ("prob", "embedding")


def test_what_only_an_unmarked_backward_pass_reads_is_no_output():
    forward = ("FC x w b > h", "ReduceFrontMean h > y", "L1Distance y label > d", "AveragedLoss d > loss")
    model = model_of(*forward, "Shape h > h_dims", "ReduceFrontMeanGradient y_grad h_dims > h_grad")
    assert strip_training(model).net.external_outputs == ("y",)


def test_a_distance_between_two_predictions_is_a_prediction():
    model = model_of(
        "FC left w b > a",
        "FC right w b > c",
        "SquaredL2Distance a c > d",
        "L1Distance d label > e",
        "AveragedLoss e > l",
    )
    assert strip_training(model).net.external_outputs == ("d",)


def test_dropout_in_a_branch_goes_into_test_mode():
    branch = Net((op("Dropout x > y mask", is_test=0),), external_outputs=("y", "mask"))
    (deployed,) = strip_training(model_of(op("If go > y", then_net=branch), outputs="y")).net.ops
    assert deployed.args["then_net"] == Net((op("Dropout x > y", is_test=1),), external_outputs=("y",))


def test_a_mask_that_is_used_is_not_dropped_silently():
    with pytest.raises(NetError, match=r"test mode.*'mask'"):
        strip_training(model_of(op("Dropout x > y mask", is_test=0), outputs="y mask"))


def test_each_replica_computes_what_the_first_does():
    model, inputs, expected = recorded("data_parallel")
    first_only = Net(tuple(each for each in model.init.ops if not each.outputs[0].startswith("gpu_1/")))
    replicas = [
        take_replica(strip_training(model)),
        take_replica(strip_training(model), 1),
        strip_training(take_replica(model, 1)),
        take_replica(strip_training(replace(model, init=first_only)), 1),
    ]
    for replica in replicas:
        assert lines(replica) == lines(replicas[0])
        assert set(replica.net.external_inputs) == {"data", *replica.weights}
    assert_caffe2_computes(
        [(each, {"data": inputs["gpu_0/data"]}, {"prob": expected["gpu_0/prob"]}) for each in replicas]
    )


def test_norms_fold_in_a_replica_whose_weights_are_copies():
    model, inputs, expected = recorded("data_parallel")
    folded = fold_batch_norm(strip_training(model))
    assert not any(each.type == "SpatialBN" for each in folded.net.ops)
    batches = dict.fromkeys(("gpu_0/data", "gpu_1/data"), inputs["gpu_0/data"])
    assert_caffe2_computes([(folded, batches, dict.fromkeys(("gpu_0/prob", "gpu_1/prob"), expected["gpu_0/prob"]))])


def test_a_replica_of_a_training_net_learns_from_its_own_batch():
    """Two replicas that get one batch each add half of a gradient, so one alone moves half as far."""
    model, inputs, _ = recorded("data_parallel")
    batch = {blob: inputs[f"gpu_0/{blob}"] for blob in ("data", "label")}
    both = {f"gpu_{index}/{blob}": array for index in (0, 1) for blob, array in batch.items()}
    ops = tuple(each.with_args(ratio=0.0) if each.type.startswith("Dropout") else each for each in model.net.ops)
    model = replace(model, net=replace(model.net, ops=ops))
    model = model.with_weights({f"gpu_{index}/logits_w_momentum": np.zeros((3, 12), "f") for index in (0, 1)})
    whole, alone = run_all_in_caffe2([(model, both, ["gpu_0/logits_w"]), (take_replica(model, 1), batch, ["logits_w"])])
    start = model.weights["gpu_0/logits_w"]
    assert np.abs(alone["logits_w"] - start).max() > 1e-3
    np.testing.assert_allclose(2 * (alone["logits_w"] - start), whole["gpu_0/logits_w"] - start, atol=1e-6)


def test_a_replica_that_is_absent_or_not_separable_is_refused():
    model = model_of("Relu gpu_0/x > gpu_0/y", "Copy gpu_0/y > gpu_1/y", "Relu gpu_1/y > gpu_1/z")
    assert lines(take_replica(model, keep_scope=True)) == ["Relu gpu_0/x > gpu_0/y"]
    with pytest.raises(NetError, match="cannot stand alone"):
        take_replica(model, 1)
    with pytest.raises(NetError, match="Choose one of: 0, 1"):
        take_replica(model, 2)


def test_a_placed_net_keeps_the_name_of_its_prediction():
    deployed = strip_training(place(small_net(head="SoftmaxWithLoss"), "cuda:0"))
    assert deployed.net.external_outputs == ("out",)
    assert [op.type for op in deployed.net.ops[-2:]] == ["Softmax", "CopyGPUToCPU"]
