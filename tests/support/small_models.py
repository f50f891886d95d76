"""Small Caffe2 models, written in a line or two."""

from pathlib import Path

import numpy as np

from devplace import Model, Net, Op
from devplace.net.fills import fill_ops

SAMPLE_NETS = Path(__file__).parents[2] / "sample_nets"


def model_of(*ops, init=(), outputs=(), **weights):
    """A weight is an array, or a shape to fill with random numbers."""
    random = np.random.default_rng(0)
    arrays = {
        name: given if isinstance(given, np.ndarray) else random.normal(size=given).astype(np.float32)
        for name, given in weights.items()
    }
    fills = (op for name, array in arrays.items() for op in fill_ops(name, array))
    return Model(Net(ops, external_outputs=tuple(outputs)), Net((*fills, *init)))


def blank(name, *shape):
    return Op.make("ConstantFill", [], name, shape=list(shape))
