from dataclasses import replace

from devplace.devices import DeviceOption
from devplace.net import Net, Op
from devplace.placement import misplaced
from tests.support.placement_nets import fill, model_of, on


def gpu(*arguments, **args):
    return on("cuda:0", Op.make(*arguments, **args))


def test_a_missing_copy_is_named():
    assert misplaced(model_of(gpu("Relu", "x", "a"), Op.make("Tanh", "a", "y"))) == [
        "Tanh (writes 'y') reads 'a' on cpu, but it is on cuda:0. Copy it first."
    ]


def test_a_net_moved_by_its_option_alone_leaves_its_weights_behind():
    model = model_of(Op.make("Mul", ("x", "w"), "y"), init=[fill("w")])
    (problem,) = misplaced(replace(model, net=replace(model.net, device_option=DeviceOption(1, 2))))
    assert "reads 'w' on cuda:2, but it is on cpu" in problem


def test_the_boundary_is_on_the_host_only_if_asked():
    model = model_of(gpu("Relu", "x", "y"), outputs=["y"])
    assert misplaced(model) == []
    first, second = misplaced(model, host_boundary=True)
    assert "reads 'x' on cuda:0" in first
    assert "the output 'y' is left on cuda:0" in second


def test_host_only_blobs_and_peer_copies():
    concat = gpu("Concat", "x", ("y", "sizes"))
    assert misplaced(model_of(concat, gpu("Split", ("y", "sizes"), "z"), on("cuda:1", Op.make("Copy", "z", "c")))) == []
    assert "reads 'sizes' on cuda:0" in misplaced(model_of(concat, gpu("Cast", "sizes", "z")))[0]


def test_a_missing_kernel_is_named_but_a_users_operator_is_trusted():
    (problem,) = misplaced(model_of(gpu("BBoxTransform", "x", "a"), gpu("MyOp", "a", "y")))
    assert "BBoxTransform (writes 'a') is on cuda:0, which has no kernel" in problem


def test_branches_that_disagree():
    branch = Op.make("If", "test", (), then_net=Net((gpu("ConstantFill", (), "a"),)))
    (problem,) = misplaced(model_of(Op.make("ConstantFill", (), "a"), branch, Op.make("Relu", "a", "y")))
    assert "reads 'a' on cpu, but it may be on cuda:0" in problem


def test_a_fault_that_only_the_next_turn_or_run_meets():
    turn = Op.make("Relu", "a", "b"), gpu("CopyCPUToGPU", "b", "a")
    in_loop = model_of(Op.make("ConstantFill", (), "a"), Op.make("While", "go", (), loop_net=Net(turn)))
    for model in (in_loop, model_of(*turn, init=[fill("a")])):
        assert "Relu (writes 'b') reads 'a' on cpu" in misplaced(model)[0]


def test_a_fault_inside_a_do():
    inside = {"net": Net((Op.make("Relu", "p", "q"),)), "inner_blobs": ["p", "q"], "outer_blobs_idx": [0, 1]}
    (problem,) = misplaced(model_of(gpu("Relu", "x", "a"), Op.make("Do", ("a", "scope"), ("y", "scope"), **inside)))
    assert "reads 'p' on cpu, but it is on cuda:0" in problem
