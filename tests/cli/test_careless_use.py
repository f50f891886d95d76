"""Malformed nets and thoughtless calls get a result or a message, within bounds."""

import onnx
import pytest

import devplace
from devplace import DevplaceError, Net, Op
from devplace.editing import new_head
from tests.support.command_line import devplace_command
from tests.support.small_models import SAMPLE_NETS, model_of

FC = Op.make("FC", ["x", "w", "b"], "y")
WEIGHTS = {"w": (4, 3), "b": (4,)}


@pytest.mark.parametrize(
    "op",
    [
        Op.make("RecurrentNetwork", "x", ["y", "steps"], step_net=Net(), link_internal=3),
        Op.make("RecurrentNetwork", "x", ["y", "steps"], step_net=Net(), link_external=[1.5]),
        Op.make("RecurrentNetwork", "x", ["y", "steps"], step_net=Net(), timestep=[1]),
        Op.make("Do", ["x", "scope"], ["y", "scope"], net=Net(), inner_blobs=3),
    ],
)
def test_malformed_bindings_are_named(op, tmp_path):
    model_of(op).save(tmp_path)
    with pytest.raises(DevplaceError, match=rf"the argument '{op.arguments[-1].name}' of {op.type}"):
        devplace.load(tmp_path)


@pytest.mark.parametrize("group", [[1], 1.5, 0])
def test_a_malformed_group_is_reported(group):
    with pytest.raises(DevplaceError, match="Conv"):
        devplace.to_onnx(model_of(Op.make("Conv", ["x", "w"], "y", kernel=3, group=group), w=(2, 3, 3, 3)))


@pytest.mark.parametrize("layer", [Op.make("FC", "x", "y"), FC.with_args(axis_w="last")])
def test_a_malformed_last_layer_gets_no_new_head(layer):
    with pytest.raises(DevplaceError, match="Correct the net"):
        new_head(model_of(layer, **WEIGHTS), 3)


def test_constants_that_keep_doubling_are_left_to_run_time(monkeypatch):
    monkeypatch.setattr("devplace.graph.folding._MOST_GROWTH_BYTES", 1 << 20)
    doubling = [Op.make("Concat", [f"a{step}"] * 2, [f"a{step + 1}", "sizes"], axis=0) for step in range(14)]
    proto = devplace.to_onnx(model_of(Op.make("Relu", "a14", "y"), init=doubling, a0=(1024,)))
    assert proto.ByteSize() < 2 << 20
    assert proto.graph.output[0].type.tensor_type.shape.dim[0].dim_value == 1024 << 14


def test_an_empty_name_is_refused_only_for_an_input_or_an_output():
    first = Op.make("FC", ["x", "w", "b"], [""])
    assert len(devplace.to_onnx(model_of(first, Op.make("Relu", [""], "y"), **WEIGHTS)).graph.node) == 2
    with pytest.raises(DevplaceError, match="empty name"):
        devplace.to_onnx(model_of(first, **WEIGHTS))


@pytest.mark.parametrize("device", [[], ["--device", "cuda:0"]])
def test_a_net_is_cut_at_an_input_that_it_declares_as_an_output(device, tmp_path):
    model_of(FC, Op.make("Relu", "y", "z"), outputs=["y", "z"], **WEIGHTS).save(tmp_path)
    devplace_command("convert", tmp_path, "-o", tmp_path / "cut.onnx", "--input", "y:Nx4", *device)
    graph = onnx.load(tmp_path / "cut.onnx").graph
    assert [(node.op_type, *node.input, *node.output) for node in graph.node] == [("Relu", "y", "z")]
    assert [value.name for value in graph.input] == ["y"]


def test_an_output_that_is_named_twice_is_exported_once():
    assert len(devplace.to_onnx(model_of(FC, **WEIGHTS), outputs=["y", "y"]).graph.output) == 1


def test_a_path_that_the_system_refuses_gets_a_message(tmp_path):
    with pytest.raises(DevplaceError, match="too long"):
        devplace.load("n" * 300)
    result = devplace_command("convert", SAMPLE_NETS / "digits", "-o", tmp_path / ("n" * 300), status=1)
    assert "too long" in result.err


def test_all_problems_are_listed_when_converting_for_a_device(tmp_path):
    model_of(Op.make("Sigmoid", "x", "y"), Op.make("Unheard", "y", "z")).save(tmp_path)
    result = devplace_command("convert", tmp_path, "-o", tmp_path / "net.onnx", "--device", "cuda:0", status=1)
    assert "--input x:" in result.err
    assert "Unheard" in result.err


def test_an_init_net_that_loads_a_checkpoint_points_to_init():
    load = Op.make("Load", (), ["w", "b"], db="weights.minidb", db_type="minidb")
    with pytest.raises(DevplaceError, match="Pass the checkpoint itself with `init=`"):
        devplace.to_onnx(model_of(FC, init=[load]), {"x": ("float32", ("N", 3))})


def test_a_quoted_version_of_a_rule_file_is_not_taken_for_a_later_one(tmp_path):
    (tmp_path / "rules.json").write_text('{"version": "1", "rules": {}}')
    assert "not a number" in devplace_command("ops", "--rules", tmp_path / "rules.json", status=1).err
