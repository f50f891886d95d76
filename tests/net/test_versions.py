from devplace.net import Net, Op
from devplace.net.versions import Dataflow, Effects, Version, effects


def net(*steps):
    """Each step is "inputs>outputs", with a letter for each blob."""
    return Net(tuple(Op.make("X", *map(list, step.split(">"))) for step in steps))


def test_a_read_sees_the_latest_write():
    flow = Dataflow(net("x>a", "a>a", "aa>b", "w>a").ops)
    assert flow.reads[1:3] == [(Version("a", 1),), (Version("a", 2),) * 2]
    assert flow.consumers[Version("a", 2)] == [2]
    assert flow.producer[flow.final("a")] == 3
    assert (flow.free(), flow.written) == (["x", "w"], ["a", "b"])
    assert flow.needed_for([flow.final("b")]) == [0, 1, 2]
    assert flow.free(flow.needed_for([flow.final("a")])) == ["w"]


def test_an_if_has_the_effects_of_its_branches_whatever_it_declares():
    op = Op.make("If", "c", (), then_net=net("x>t", "t>y"), else_net=net("z>y"))
    assert effects(op) == Effects(("c", "x", "z"), ("t", "y"), may_keep=("t",))


def test_a_value_that_a_branch_may_keep_is_needed():
    flow = Dataflow([*net("x>y").ops, Op.make("If", "c", "y", then_net=net("z>y"))])
    assert flow.needed_for([flow.final("y")]) == [0, 1]


def test_a_loops_condition_always_runs_and_its_body_may_not():
    op = Op.make("While", "c", (), cond_net=net("i>ct"), loop_net=net("tx>i"))
    assert effects(op) == Effects(("c", "i", "x"), ("c", "t", "i"), may_keep=("i",))


def test_a_step_net_in_text_reads_outer_blobs_but_not_its_links():
    step = 'op { type: "FC" input: "h" input: "w" input: "timestep" output: "next" }'
    op = Op.make("RecurrentNetwork", "x", "y", step_net=step, link_internal=["h"])
    assert effects(op) == Effects(("x", "w"), ("y",))


def test_a_counted_loop_reads_outer_blobs_but_not_its_states():
    body = Net(net("sw>t").ops, external_inputs=("i", "c", "s", "w"), external_outputs=("c", "t", "row"))
    op = Op.make("ONNXWhile", ["n", "go", "x"], "y", body=body)
    assert effects(op) == Effects(("n", "go", "x", "w", "row"), ("y",))
