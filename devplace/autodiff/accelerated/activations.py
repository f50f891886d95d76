"""Gelu, whose tensors are a transformer's largest."""

import math

import numpy as np

from devplace.autodiff.accelerated.table import form_of
from devplace.autodiff.rules import activations as plain
from devplace.graph import Value
from devplace.graph.derivatives import Gradients, Step


@form_of(plain.gelu)
def gelu(step: Step, x: Value, *, approximate: str = "none") -> Gradients | None:
    if approximate != "none" or x.dtype != np.float32:
        return None
    g, scaled = step.g, x * math.sqrt(0.5)
    # HardSigmoid is `x / 2 + 1 / 2` in one kernel here, and the density's factor goes into its exponent.
    below = g.op("HardSigmoid", g.op("Erf", scaled), alpha=0.5, beta=0.5)
    return [step.dy * (below + scaled * g.op("Exp", -math.log(math.pi) / 2 - scaled * scaled))]
