"""What `place` does with operators, weights, inputs and outputs."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import devplace
from devplace.devices import Device, DeviceOption
from devplace.errors import DeviceError, DevplaceWarning, NetError
from devplace.net import Net, Op
from devplace.net.versions import Dataflow
from devplace.placement import PASSES, Request, explain, insert_copies, misplaced, place
from devplace.tensors import TensorSpec
from tests.support.placement_nets import device_name, fill, model_of, on, outline

SAMPLES = Path(__file__).parents[2] / "sample_nets"


def reasons(model):
    return {step.op.type: step.reason for step in explain(model).fallbacks}


def test_the_detector_keeps_the_default_operators_on_the_cpu_with_six_copies():
    model = devplace.load(SAMPLES / "detector")
    placed = place(model, "cuda:0")
    on_cpu = [op.type for op in placed.net.ops if device_name(op) == "cpu"]
    assert on_cpu == ["GenerateProposals", "BBoxTransform", "BoxWithNMSLimit"]
    assert len(placed.net.ops) - len(model.net.ops) == 6
    assert len(placed.init.ops) == len(model.init.ops)
    assert misplaced(placed, host_boundary=True) == []
    for before, after in zip(model.init.ops, placed.init.ops, strict=True):
        assert after.argument("values") is before.argument("values"), "weights are not copied"


@pytest.mark.parametrize("name", ["detector", "digits", "int8", "lstm"])
@pytest.mark.parametrize("device", ["cuda:1", "hip:0", "ideep"])
def test_a_saved_placement_is_stable_and_moves_back(name, device, tmp_path):
    model = devplace.load(SAMPLES / name)
    place(model, device).save(tmp_path)
    placed = devplace.load(tmp_path)
    assert misplaced(placed, host_boundary=True) == []
    assert place(placed, device).net == placed.net
    assert outline(place(placed, "cpu").net) == outline(model.net)


def test_an_in_place_write_is_copied_again():
    ops = (
        Op.make("Relu", "x", "a"),
        Op.make("Tanh", "a", "b"),
        Op.make("Relu", "a", "a"),
        Op.make("Max", ("a", "b"), "y"),
    )
    assert outline(place(model_of(*ops, outputs=["y"]), "cuda", ["Tanh", "Max"]).net) == [
        "cuda:0 CopyCPUToGPU x > x_cuda0",
        "cuda:0 Relu x_cuda0 > a",
        "cuda:0 CopyGPUToCPU a > a_cpu",
        "cpu Tanh a_cpu > b",
        "cuda:0 Relu a > a",
        "cuda:0 CopyGPUToCPU a > a_cpu",
        "cpu Max a_cpu b > y",
    ]


def test_a_blobs_own_name_holds_its_last_value():
    ops = Op.make("Tanh", "x", "a"), Op.make("Relu", "a", "a"), Op.make("Sigmoid", "a", "y")
    assert "cpu Relu a > a" in outline(place(model_of(*ops, outputs=["y"]), "cuda", ["Relu"]).net)


def test_a_new_name_avoids_the_nets_own():
    model = model_of(Op.make("Sum", ("x", "x_cuda0"), "y"))
    placed = place(model, "cuda")
    assert "cuda:0 Sum x_cuda0_ x_cuda0_cuda0 > y_cuda0" in outline(placed.net)
    assert place(placed, "cuda") == placed


def test_host_only_inputs_and_outputs_are_not_copied():
    ops = Op.make("Concat", ("x", "x"), ("both", "sizes")), Op.make("Split", ("both", "sizes"), ("a", "b"))
    assert outline(place(model_of(*ops, outputs=["sizes"]), "cuda").net)[1:] == [
        "cuda:0 Concat x_cuda0 x_cuda0 > both sizes",
        "cuda:0 Split both sizes > a b",
    ]


def test_weights_are_filled_where_they_are_read_and_shared_ones_copied_once():
    ops = Op.make("FC", ("x", "w", "b"), "h"), Op.make("Max", ("h", "w", "floor"), "y")
    init = [fill(name) for name in ("w", "b", "floor", "unread")]
    placed = place(model_of(*ops, inputs=("x", "w", "b", "floor"), init=init), "cuda", ["Max"])
    assert outline(placed.init) == [
        "cuda:0 GivenTensorFill > w",
        "cuda:0 GivenTensorFill > b",
        "cpu GivenTensorFill > floor",
        "cpu GivenTensorFill > unread",
        "cuda:0 CopyGPUToCPU w > w_cpu",
    ]
    assert placed.net.external_inputs == ("x", "w", "b", "floor", "w_cpu")
    assert list(placed.weights) == ["w", "b", "floor", "unread"]


@pytest.mark.parametrize(
    ("reader", "stand_in", "inputs"),
    [
        ("Conv", fill("data", shape=(1, 1, 4, 4)), None),
        ("Mul", Op.make("ConstantFill", (), "data", shape=[1]), None),
        ("Mul", fill("data"), {"data": (None, None)}),
    ],
)
def test_an_input_that_the_init_net_fills_stays_on_the_host(reader, stand_in, inputs):
    model = model_of(Op.make(reader, ("data", "w"), "y"), init=[stand_in, fill("w")])
    placed = place(model, "cuda", inputs=inputs)
    assert [device_name(op) for op in placed.init.ops] == ["cpu", "cuda:0"]
    assert outline(placed.net)[0] == "cuda:0 CopyCPUToGPU data > data_cuda0"


def test_a_training_net_keeps_its_state_on_the_device_and_returns_its_loss():
    ops = (
        Op.make("FC", ("x", "w", "b"), "logits"),
        Op.make("SoftmaxWithLoss", ("logits", "label"), ("prob", "loss")),
        Op.make("ConstantFill", "loss", "loss_autogen_grad", value=1.0),
        Op.make("SoftmaxWithLossGradient", ("logits", "label", "prob", "loss_autogen_grad"), "logits_grad"),
        Op.make("FCGradient", ("x", "w", "logits_grad"), ("w_grad", "b_grad")),
        Op.make("AtomicIter", ("mutex", "step"), "step"),
        Op.make("LearningRate", "step", "lr"),
        *(Op.make("MomentumSGDUpdate", (f"{p}_grad", f"{p}m", "lr", p), (f"{p}_grad", f"{p}m", p)) for p in "wb"),
    )
    counter = Op.make("ConstantFill", (), "step", shape=[1], value=0, dtype=10)
    init = [*map(fill, ("w", "b", "wm", "bm")), Op.make("CreateMutex", (), "mutex"), counter]
    explanation = explain(place(model_of(*ops, init=init), "cuda"))
    assert sorted(step.label for step in explanation.copies) == ["label", "logits", "loss", "prob", "x"]
    assert [step.op.type for step in explanation.fallbacks] == ["AtomicIter"]
    assert not any(step.transfer for step in explanation.init)


def test_an_unset_dropout_mask_is_never_copied():
    placed = place(model_of(Op.make("Dropout", "x", ("y", "mask"), is_test=1), outputs=["y", "mask"]), "cuda")
    assert [step.label for step in explain(placed).copies] == ["x", "y"]


def test_each_fallback_has_its_reason():
    ops = (
        Op.make("MyOp", "x", "a"),
        replace(Op.make("FC", ("a", "w", "b"), "c"), engine="DNNLOWP"),
        Op.make("Int8Quantize", "c", "q"),
        Op.make("Alias", "q", "same"),
        Op.make("Save", "c", (), db="out"),
        replace(Op.make("Relu", "c", "y"), name="last"),
    )
    assert reasons(place(model_of(*ops), "cuda", ["la*"])) == {
        "MyOp": "no cuda kernel",
        "FC": "its results depend on the CPU's DNNLOWP engine",
        "Int8Quantize": "no cuda kernel",
        "Alias": "works on strings, a quantised tensor or a handle",
        "Save": "works on the host's files, queues or counters",
        "Relu": "matches the fallback entry 'la*'",
    }


def test_a_saved_blob_keeps_its_name():
    ops = Op.make("Relu", "x", "a"), Op.make("Save", "a", (), db="out"), Op.make("Tanh", "a", "y")
    assert "cpu Save a >" in outline(place(model_of(*ops, outputs=["y"]), "cuda").net)


@pytest.mark.parametrize(
    ("device", "engine", "arguments"),
    [
        ("cpu", "NNPACK", ["kernel", "algo"]),
        ("cuda", "CUDNN", ["kernel", "ws_nbytes_limit"]),
        ("hip", "", ["kernel", "ws_nbytes_limit"]),
        ("ideep", "", ["kernel", "training_mode"]),
    ],
)
def test_engines_and_arguments_fit_the_device(device, engine, arguments):
    conv = replace(Op.make("Conv", ("x", "w"), "y", kernel=1, algo="AUTO", ws_nbytes_limit=9), engine="NNPACK,CUDNN")
    (placed,) = (op for op in place(model_of(conv), device).net.ops if op.type == "Conv")
    assert (placed.engine, list(placed.args)) == (engine, arguments)


def test_the_nets_seed_and_an_operators_node_survive():
    model = model_of(replace(Op.make("Dropout", "x", "y"), device_option=DeviceOption(node_name="far")))
    model = replace(model, net=replace(model.net, device_option=DeviceOption(1, 3, random_seed=7)))
    assert place(model, "cpu").net.ops[0].device_option == DeviceOption(0, random_seed=7, node_name="far")


def test_another_tools_copies_are_removed():
    ops = (
        on("cuda:0", Op.make("CopyCPUToGPU", "x", "x_gpu_0")),
        on("cuda:0", Op.make("Relu", "x_gpu_0", "y_gpu_0")),
        on("cuda:0", Op.make("EnsureCPUOutput", "y_gpu_0", "y")),
    )
    assert outline(place(model_of(*ops), "cpu").net) == ["cpu Relu x > y"]


def test_a_copy_is_hoisted_out_of_a_branch_unless_its_blob_may_be_unset():
    def branch(*ops):
        return Op.make("If", "test", (), then_net=Net(ops))

    ops = branch(Op.make("Tanh", "x", "maybe")), branch(Op.make("Sum", ("x", "maybe"), "y"))
    placed = place(model_of(*ops, outputs=["y"]), "cuda", ["Tanh"])
    assert outline(placed.net) == ["cpu If test >", "cuda:0 CopyCPUToGPU x > x_cuda0", "cpu If test >"]
    assert outline(placed.net.ops[2].args["then_net"]) == [
        "cuda:0 CopyCPUToGPU maybe > maybe_cuda0",
        "cuda:0 Sum x_cuda0 maybe_cuda0 > y_cuda0",
        "cuda:0 CopyGPUToCPU y_cuda0 > y",
    ]


def test_a_recurrent_network_moves_whole():
    model = devplace.load(SAMPLES / "lstm")
    for fallback, device in (([], "cuda:0"), (["LSTMUnit"], "cpu")):
        (rnn,) = (op for op in place(model, "cuda", fallback).net.ops if op.type == "RecurrentNetwork")
        assert {device_name(op) for op in Net((rnn,)).walk()} == {device}
        assert set(rnn.args["alias_dst"]) <= set(rnn.outputs)
        assert set(Dataflow(rnn.args["step_net"].ops).free()) <= {*rnn.inputs, *rnn.args["link_internal"], "timestep"}


@pytest.mark.parametrize(("gathered", "moved"), [(10, False), (10_000_000, True)])
def test_a_cheap_operator_moves_only_if_that_saves_bytes(gathered, moved):
    """Tile, between the CPU and a Conv, makes its input larger or smaller."""
    ops = Op.make("Tanh", "x", "a"), Op.make("Tile", "a", "b"), Op.make("Conv", ("b", "w"), "y")
    sizes = {"a": gathered, "b": 1000}

    def specs(model):
        versions = (version for writes in Dataflow(model.net.ops).writes for version in writes)
        return {version: TensorSpec(np.dtype("f4"), ("N", sizes.get(version.blob, 1))) for version in versions}

    placed = place(model_of(*ops, init=[fill("w")]), "cuda", ["Tanh"], minimize_copies=True, specs=specs)
    assert ("Tile" in reasons(placed)) == moved


def test_only_stranded_cheap_operators_move():
    types = ("Softsign", "Relu", "Sigmoid", "Softsign", "LRN", "Tanh")
    ops = [Op.make(op_type, f"b{index}", f"b{index + 1}") for index, op_type in enumerate(types)]
    assert set(reasons(place(model_of(*ops), "cuda", ["Softsign"], minimize_copies=True))) == set(types[:3])


def test_copies_can_be_inserted_alone_between_any_devices():
    ops = on("cuda:0", Op.make("Relu", "x", "a")), on("cuda:1", Op.make("Relu", "a", "y"))
    assert outline(insert_copies(model_of(*ops), Request(Device("cpu"))).net)[2:5] == [
        "cuda:0 CopyGPUToCPU a > a_cpu",
        "cuda:1 CopyCPUToGPU a_cpu > a_cuda1",
        "cuda:1 Relu a_cuda1 > y_cuda1",
    ]


def test_passes_compose_by_name_and_as_functions():
    model = model_of(Op.make("Relu", "x", "y"))
    placed = place(model, "cuda", passes=["assign_devices", lambda model, request: replace(model, source="mine")])
    assert (outline(placed.net), placed.source) == (["cuda:0 Relu x > y"], "mine")
    for name in PASSES:
        assert place(model, "cuda", passes=[name]).net.ops[-1].type == "Relu"


def test_mistakes_are_named():
    model = model_of(Op.make("Relu", "x", "result"))
    with pytest.warns(DevplaceWarning, match="'relu' matches no operator. Did you mean 'Relu'"):
        place(model, "cuda", ["relu"])
    with pytest.warns(DevplaceWarning, match="no CPU kernel for MaxPoolWithIndex"):
        place(model_of(Op.make("MaxPoolWithIndex", "x", "y")), "cpu")
    with pytest.raises(NetError, match=r"no output blob 'results'\. Did you mean 'result'"):
        place(model, "cuda", outputs=["results"])
    for device, remedy in (("webgpu", "convert --device webgpu"), ("mkldnn", "Use ideep"), ("fpga", "Choose one of")):
        with pytest.raises(DeviceError, match=remedy):
            place(model, device)
