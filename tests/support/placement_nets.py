"""Seeded random Caffe2 nets, and a strict model of Caffe2's devices to run them in.

The simulator computes no numbers. A value is a digest of the operators that made it, so two nets give equal values only
if they do the same work on the same versions of the same blobs.
"""

import hashlib
import random
from collections import Counter
from dataclasses import replace

import numpy as np

from devplace.devices import Device
from devplace.net import Model, Net, Op

# Every blob of a random net is a float32 matrix of this shape.
SHAPE = (2, 3)
UNARY = ("Relu", "Sigmoid", "Tanh", "Negative", "Softsign", "Copy")
BINARY = ("Sum", "Mul", "Sub", "Max")
COPIES = {
    "CopyCPUToGPU": (False, True),
    "CopyGPUToCPU": (True, False),
    "CopyCPUToIDEEP": (False, True),
    "CopyIDEEPToCPU": (True, False),
}


def on(device, op):
    return replace(op, device_option=Device.parse(device).to_option())


def model_of(*ops, outputs=(), inputs=(), init=()):
    return Model(Net(ops, "net", tuple(inputs), tuple(outputs)), Net(tuple(init), "init"))


def fill(name, value=0.5, shape=SHAPE):
    return Op.make("GivenTensorFill", (), name, shape=shape, values=np.linspace(-value, value, int(np.prod(shape))))


def device_name(op):
    return str(Device.from_option(op.device_option))


def outline(net):
    """A line for each operator, such as `cuda:0 Relu x_cuda0 > y`."""
    return [" ".join([device_name(op), op.type, *op.inputs, ">", *op.outputs]) for op in net.ops]


class _Maker:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.count = 0

    def fresh(self, prefix):
        self.count += 1
        return f"{prefix}{self.count}"

    def ops(self, blobs, length, depth):
        """Operators over `blobs`, to which the new ones are added."""
        ops = []
        for _ in range(length):
            choice = self.random.random() if depth < 2 else 1
            make = self.branch if choice < 0.14 else self.loop if choice < 0.2 else self.do if choice < 0.25 else None
            ops += make(blobs, depth) if make else [self.plain(blobs)]
        return ops

    def plain(self, blobs):
        op_type = self.random.choice(UNARY + BINARY)
        inputs = self.random.sample(blobs, 2 if op_type in BINARY else 1)
        unrelated = [blob for blob in blobs if blob not in inputs]
        in_place = inputs[:1] if op_type != "Copy" else []
        output = self.random.choice(
            [self.fresh("b"), *in_place, *self.random.sample(unrelated, min(1, len(unrelated)))]
        )
        if output not in blobs:
            blobs.append(output)
        return replace(Op.make(op_type, inputs, output), name=self.fresh("op"))

    def body(self, blobs, depth):
        return Net(tuple(self.ops(list(blobs), self.random.randint(1, 4), depth + 1)), self.fresh("body"))

    def branch(self, blobs, depth):
        total, zero, test = self.fresh("total"), self.fresh("zero"), self.fresh("test")
        nets = {"then_net": self.body(blobs, depth)}
        if self.random.random() < 0.6:
            nets["else_net"] = self.body(blobs, depth)
        return [
            Op.make("SumElements", self.random.choice(blobs), total),
            Op.make("ConstantFill", (), zero, shape=[1], value=0.3),
            Op.make("GT", (total, zero), test),
            Op.make("If", test, (), **nets),
        ]

    def loop(self, blobs, depth):
        left, one, go = self.fresh("left"), self.fresh("one"), self.fresh("go")
        count_down = (Op.make("Sub", (left, one), left), Op.make("GT", (left, one), go))
        condition = Net((*self.body(blobs, 2).ops, *count_down), self.fresh("condition"))
        return [
            Op.make("ConstantFill", (), left, shape=[1], value=self.random.randint(1, 4) + 0.5),
            Op.make("ConstantFill", (), one, shape=[1], value=1.0),
            Op.make("ConstantFill", (), go, shape=[1], value=True, dtype=5),
            Op.make("While", go, (), cond_net=condition, loop_net=self.body(blobs, depth)),
        ]

    def do(self, blobs, depth):
        read, scope, result = self.random.sample(blobs, 2), self.fresh("scope"), self.fresh("b")
        inside = ["p", "q"]
        ops = (*self.ops(inside, 3, depth + 1), Op.make("Sigmoid", inside[-1], "r"))
        blobs.append(result)
        arguments = {"net": Net(ops, self.fresh("do")), "inner_blobs": ["p", "q", "r"], "outer_blobs_idx": [0, 1, 4]}
        return [Op.make("CreateScope", (), scope), Op.make("Do", (*read, scope), (*read, result, scope), **arguments)]


def random_model(seed, nested=True):
    """A net with the input `x`, in-place writes, reused names and weights that change; and a fallback list for it."""
    maker = _Maker(seed)
    blobs = ["x", "w0", "w1"]
    init = [fill("w0"), fill("w1", 0.9), Op.make("Tanh", "w1", "w1")]
    ops = [Op.make("Mul", ("x", "w0"), "first")]
    blobs.append("first")
    ops += maker.ops(blobs, maker.random.randint(3, 14), 0 if nested else 2)
    written = [blob for blob in blobs if blob not in ("x", "w0", "w1")]
    outputs = maker.random.sample(written, min(3, len(written)))
    inputs = ("x", "w0", "w1") if not nested and seed % 2 else ()
    model = model_of(*ops, outputs=outputs, inputs=inputs, init=init)
    return model, [op.name for op in model.net.walk() if op.name and maker.random.random() < 0.35]


class Simulator:
    """Runs a model, and fails where an operator reads a blob that is unset or on another device."""

    def __init__(self, model):
        self.model, self.blobs, self.copies = model, {}, Counter()
        self._run(model.init, self.blobs)

    def run(self, feeds, outputs):
        self.copies.clear()
        self.blobs.update({name: ("cpu", value) for name, value in feeds.items()})
        self._run(self.model.net, self.blobs)
        return {name: self._read(self.blobs, name, "cpu") for name in outputs}

    def _read(self, blobs, name, device):
        assert name in blobs, f"{name} is unset"
        assert blobs[name][0] == device, f"{name} is read on {device}, but is on {blobs[name][0]}"
        return blobs[name][1]

    def _run(self, net, blobs):
        for op in net.ops:
            device = str(Device.from_option(op.device_option or net.device_option))
            if op.type in COPIES:
                source, destination = (device if far else "cpu" for far in COPIES[op.type])
                blobs[op.outputs[0]] = (destination, self._read(blobs, op.inputs[0], source))
                self.copies[op.inputs[0], *blobs[op.outputs[0]]] += 1
            elif op.type == "If":
                self._run(op.args.get("then_net" if self._test(op, blobs, device) else "else_net", Net()), blobs)
            elif op.type == "While":
                for _ in range(3):
                    self._run(op.args["cond_net"], blobs)
                    if not self._test(op, blobs, device):
                        break
                    self._run(op.args["loop_net"], blobs)
                else:
                    self._run(op.args["cond_net"], blobs)
            elif op.type == "Do":
                outer = op.inputs[:-1] + op.outputs[:-1]
                bound = dict(zip(op.args["inner_blobs"], (outer[i] for i in op.args["outer_blobs_idx"]), strict=True))
                inside = {inner: blobs[name] for inner, name in bound.items() if name in blobs}
                self._run(op.args["net"], inside)
                blobs.update({name: inside[inner] for inner, name in bound.items() if inner in inside})
            else:
                values = [self._read(blobs, name, device) for name in op.inputs]
                digest = hashlib.md5(repr((op.type, values, dict(op.args))).encode()).hexdigest()
                blobs.update(dict.fromkeys(op.outputs, (device, values[0] if op.type == "Copy" else digest)))

    def _test(self, op, blobs, device):
        return int(self._read(blobs, op.inputs[0], device), 16) % 3 > 0
