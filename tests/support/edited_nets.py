"""Small nets for the tests of editing, and an independent check that a net is valid."""

from pathlib import Path

import numpy as np

from devplace import Model, Net, Op
from devplace.net.fills import fill_ops
from devplace.net.versions import Dataflow

SAMPLE_NETS = Path(__file__).parents[2] / "sample_nets"


def op(text, **args):
    """An operator from `Type input input > output`."""
    left, _, right = text.partition(">")
    type, *inputs = left.split()
    return Op.make(type, inputs, right.split(), **args)


def model_of(*ops, outputs="", **weights):
    ops = tuple(op(each) if isinstance(each, str) else each for each in ops)
    init = Net(tuple(fill for name, array in weights.items() for fill in fill_ops(name, as_weight(array))))
    net = Net(ops, external_inputs=tuple(Dataflow(ops).free()), external_outputs=tuple(outputs.split()))
    return Model(net, init)


def as_weight(array):
    return array if isinstance(array, np.ndarray) else np.array(array, np.float32)


def lines(model):
    """Each operator as `op` reads it."""
    return [" ".join([each.type, *each.inputs, ">", *each.outputs]) for each in model.net.ops]


def assert_valid(model, inputs):
    flow = Dataflow(model.net.ops)
    given = {*inputs, *Dataflow(model.init.ops).written}
    assert set(flow.free()) <= given
    assert set(flow.free()) <= set(model.net.external_inputs) <= given
    assert len(set(model.net.external_inputs)) == len(model.net.external_inputs)
    declared = {blob for each in model.net.ops for blob in each.outputs} | set(model.net.external_inputs)
    assert set(model.net.external_outputs) <= declared
    assert not Dataflow(model.init.ops).free()
