"""What is trained. The models are tiny, so that a fault costs little more than starting the ranks."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

from tests.support.training_runs import saved, small_data, small_net

DLRM = Path(__file__).parents[2] / "tests" / "training" / "stopped_runs" / "dlrm_sparse_adagrad"


class Workload(NamedTuple):
    name: str
    write: Callable[[Path], list[object]]
    """Gives the arguments that name the model and the data."""
    options: str
    repeats: bool = True
    """Whether equal ranks give equal bits."""
    ignores_ranks: bool = False
    """Whether other ranks give the same result within rounding."""


def _plain(folder: Path) -> list[object]:
    return saved(folder, small_net(), small_data(200))


def _stateful(folder: Path) -> list[object]:
    return saved(folder, small_net(batch_norm=True, dropout=True), small_data(200))


def _table(folder: Path) -> list[object]:
    """Its checkpoints are large enough to be written in the background."""
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21]>
        embedding (int64[N] ids) => (float[N, 3] logits) {
            rows = Gather(table, ids)
            hidden = Tanh(rows)
            logits = MatMul(hidden, weight)
        }""")
    random = np.random.default_rng(0)
    for name, shape in (("table", (1 << 16, 16)), ("weight", (16, 3))):
        model.graph.initializer.append(onnx.numpy_helper.from_array(random.standard_normal(shape, np.float32), name))
    onnx.save(model, folder / "table.onnx")
    np.savez(folder / "ids.npz", ids=random.integers(0, 1 << 16, 4000), label=random.integers(0, 3, 4000))
    return [folder / "table.onnx", "--data", folder / "ids.npz"]


def _stopped_in_caffe2(_: Path) -> list[object]:
    return [DLRM / "train_net.pb", "--init", DLRM / "checkpoint.minidb", "--data", DLRM / "data.npz"]


_ADAM = "--optimizer adam --lr 0.002"
WORKLOADS = [
    Workload("allreduce", _stateful, f"{_ADAM} --validation-split 0.2 --eval-every 30 --keep-best"),
    Workload("a sparse table", _table, "--optimizer adagrad --lr 0.05", ignores_ranks=True),
    Workload("parameter-server", _plain, "--strategy parameter-server --momentum 0.9", ignores_ranks=True),
    Workload("neighbors", _stateful, f"--strategy neighbors {_ADAM}"),
    Workload("local-sgd", _stateful, f"--strategy local-sgd --strategy-option k=3 {_ADAM}"),
    Workload("batched-server", _plain, "--strategy batched-server", repeats=False),
    Workload("a net's own sparse optimizer", _stopped_in_caffe2, "--optimizer net"),
    Workload("float16", _stateful, f"--precision float16 {_ADAM}"),
]
