"""Generators of random cases, one module to a family of operators. `record_cases.py` runs them in real Caffe2."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
from caffe2.python import core

GENERATORS = defaultdict(list)


class Case(NamedTuple):
    ops: list
    inputs: dict
    outputs: list
    init_ops: tuple = ()
    rtol: float = 1e-4
    atol: float = 1e-5


def cases(*op_types):
    """Register `generate(draw, op_type) -> Case` for these operator types."""

    def register(generate):
        for op_type in op_types:
            GENERATORS[generate.__module__.rpartition(".")[2]].append((op_type, generate))
        return generate

    return register


def operator(op_type, inputs, outputs, **args):
    """An operator. Arguments that are None are left out."""
    return core.CreateOperator(op_type, inputs, outputs, **{name: v for name, v in args.items() if v is not None})


def single(op_type, inputs, outputs=1, **args):
    """The case of one operator, given its input arrays and its number of outputs."""
    feeds = {f"in{index}": np.asarray(array) for index, array in enumerate(inputs)}
    names = [f"out{index}" for index in range(outputs)]
    return Case([operator(op_type, list(feeds), names, **args)], feeds, names)


class Draw:
    """Random choices, as Python values and small arrays."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def int(self, low, high):
        """From `low` to `high`, both included."""
        return int(self.rng.integers(low, high + 1))

    def ints(self, count, low, high):
        return [self.int(low, high) for _ in range(count)]

    def float(self, low, high):
        return float(self.rng.uniform(low, high))

    def flag(self):
        return self.int(0, 1)

    def pick(self, *choices):
        return choices[self.int(0, len(choices) - 1)]

    def maybe(self, value):
        return self.pick(value, None)

    def shape(self, fewest=1, most=4, largest=4):
        return self.ints(self.int(fewest, most), 1, largest)

    def floats(self, shape, low=-2.0, high=2.0):
        return np.asarray(self.rng.uniform(low, high, shape), np.float32)

    def integers(self, shape, low, high, dtype=np.int32):
        return np.asarray(self.rng.integers(low, high + 1, shape), dtype)

    def array(self, shape, dtype):
        if np.dtype(dtype).kind == "f":
            return self.floats(shape).astype(dtype)
        return self.integers(shape, 0 if np.dtype(dtype).kind in "ub" else -9, 1 if dtype is bool else 9, dtype)

    def number_type(self):
        return self.pick(np.float32, np.float64, np.int32, np.int64)

    def any_type(self):
        return self.pick(np.float32, np.float64, np.int32, np.int64, np.uint8, bool)
