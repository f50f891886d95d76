"""A child that is forked from a process with executors, batchers and streams."""

import os
import subprocess
import sys

import pytest

from tests.support.mpi import ROOT

# The child ends as a program does, so that all it inherited is freed.
PROGRAM = """
import gc, os, signal, threading
import numpy as np
import devplace
from tests.support.onnx_models import parse

model = parse("(float[N] x) => (float[N] y) { y = Add(x, x) }")
closed, left_open = (devplace.Executor(model, threads=2, cache=False, max_delay=3600, max_batch=2) for _ in range(2))
stream, gate, x = devplace.Stream(), threading.Event(), np.ones(2, np.float32)
stream.submit(gate.wait)
with devplace.stream(stream):
    on_stream = closed.submit({"x": x})
waiting = closed.submit({"x": x[:1]})

if os.fork() == 0:
    signal.alarm(60)
    print(closed.submit({"x": x}).result()["y"], stream.submit(left_open.run, {"x": x}).result()["y"])
    closed.close()
    gc.collect()
else:
    status = os.wait()[1]
    gate.set()
    closed.close()
    print(status, waiting.result()["y"], on_stream.result()["y"])
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork here")
def test_a_child_can_submit_close_and_exit_while_its_parent_has_calls_waiting():
    output = subprocess.check_output([sys.executable, "-c", PROGRAM], cwd=ROOT, text=True)
    assert output.splitlines() == ["[2. 2.] [2. 2.]", "0 [2.] [2. 2.]"]
