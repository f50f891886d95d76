"""Record the gradients that Caffe2 gives at kinks and ties, where finite differences cannot judge.

Usage: record_gradient_kinks.py tests/autodiff/caffe2_kinks.jsonl
"""

import json
import sys
from pathlib import Path

import numpy as np
from caffe2.python import core, workspace

LINE = [-2, -1, 0, 1, 2, 6]
TIED = [[1, 3, 3], [2, 2, 2]]
IMAGE = [[[[1, 1, 0, 2], [1, 0, 2, 2], [0, 3, 3, 0], [0, 0, 3, 1]]]]

CASES = [
    *((op_type, [LINE], {}) for op_type in ("Relu", "Abs", "Selu", "Softsign", "NegateGradient")),
    ("LeakyRelu", [LINE], {"alpha": 0.25}),
    ("Elu", [LINE], {"alpha": 0.25}),
    ("ReluN", [LINE], {"n": 6.0}),
    ("Clip", [LINE], {"min": -1.0, "max": 2.0}),
    ("HardSigmoid", [LINE], {"alpha": 0.25, "beta": 0.5}),
    ("PRelu", [[[LINE]], [0.25]], {}),
    ("SigmoidCrossEntropyWithLogits", [[LINE], [[0, 1, 1, 0, 1, 0]]], {}),
    *((op_type, [LINE, [0, -1, 0, 0, 2, 7]], {}) for op_type in ("Max", "Min")),
    *((op_type, [TIED], {"axes": [1]}) for op_type in ("ReduceMax", "ReduceMin")),
    *((op_type, [TIED], {}) for op_type in ("ReduceBackMax", "ReduceFrontMax")),
    ("MaxPool", [IMAGE], {"kernel": 2, "stride": 2}),
    ("MaxPool", [IMAGE], {"kernel": 3, "stride": 1, "pad": 1}),
    ("MaxPool", [IMAGE], {"global_pooling": 1}),
]


def record(op_type, contents, arguments):
    inputs = {f"x{position}": content for position, content in enumerate(contents)}
    for name, content in inputs.items():
        workspace.FeedBlob(name, np.array(content, np.float32))
    forward = core.CreateOperator(op_type, list(inputs), "y", **arguments)
    workspace.RunOperatorOnce(forward)
    y = workspace.FetchBlob("y")
    seed = np.arange(1, y.size + 1, dtype=np.float32).reshape(y.shape)
    workspace.FeedBlob("y_grad", seed)
    backward, gradients = core.GradientRegistry.GetBackwardPass([forward], {"y": "y_grad"})
    workspace.RunOperatorsOnce(backward)
    return {
        "net": " ".join(f"op {{ {forward} }}".split()),
        "op": op_type,
        "inputs": inputs,
        "seed": seed.tolist(),
        "gradients": {name: workspace.FetchBlob(gradients[name]).tolist() for name in inputs if name in gradients},
    }


if __name__ == "__main__":
    Path(sys.argv[1]).write_text("".join(json.dumps(record(*case)) + "\n" for case in CASES))
