"""Giving back the idle working memory of pooled programs."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from devplace import tracing
from devplace.devices import CPU, Device
from devplace.graph import Builder
from devplace.runtime.ort.program import Program
from devplace.runtime.ort.tensors import Tensor


def trim_pool(device: Device, load: Callable[[ir.Model], Program], one_number: Tensor) -> None:
    g = Builder("trim")  # The arena can be reached only through a run.
    g.output("y", -g.input("x", np.float32, [1]))
    with tracing.paused():
        load(g.finish()).bind({"x": one_number}, {"y": device}).run(trims=True)


def trim_host_pool() -> None:
    trim_pool(CPU, lambda model: Program.of(model, threads=1, pooled=True), np.zeros(1, np.float32))
