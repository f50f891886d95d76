"""Asking a real Caffe2, in its own Python, what each operator of a net gives."""

import json
import subprocess
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from devplace.devices import Device
from devplace.errors import DevplaceWarning, RunError
from devplace.export.rules import find_rule
from devplace.export.sharing import SHARED_WRITE
from devplace.export.signature import make_plan
from devplace.files import PathLike
from devplace.net import Model, Net, Op, fills
from devplace.net.versions import Dataflow
from devplace.placement import place
from devplace.tensors import Array, TensorSpec

_SCRIPT = Path(__file__).with_name("in_caffe2.py")


class Caffe2:
    """A net as far as its outputs go. Operators that they do not need run too, in case they matter after all."""

    def __init__(self, python: PathLike, model: Model, feeds: Mapping[str, Array], outputs: Sequence[str]) -> None:
        self._python, self._feeds = python, feeds
        specs = {name: TensorSpec.of(array) for name, array in feeds.items()}
        options = {model.net.device_option, *(op.device_option for op in model.net.walk())}
        with warnings.catch_warnings(action="ignore", category=DevplaceWarning):
            if any(Device.from_option(option).kind in ("cuda", "hip") for option in options):
                model = place(model, "cpu")
            plan = make_plan(model, specs, outputs)
        flow = Dataflow(plan.net.ops)
        self._needed = set(flow.needed_for(map(flow.final, outputs)))
        self._fed_at, self._all_ops = plan.fed_at, plan.net.ops[: max(self._needed, default=-1) + 1]
        self.model = replace(model, net=replace(plan.net, ops=self._all_ops))
        self.steps = {
            position: op
            for position, op in enumerate(self._all_ops)
            if position in self._needed and position not in plan.fed_at and op.type != SHARED_WRITE
        }
        """The operators on which the outputs depend, by their positions in `model`."""

    def outputs(self, names: Sequence[str]) -> dict[str, Array]:
        return {blob: array for (_, blob), array in self.record([(len(self._all_ops), blob) for blob in names]).items()}

    def record(self, wanted: Sequence[tuple[int, str]]) -> dict[tuple[int, str], Array]:
        """Each of these blobs, just after the operator at that position."""
        model, ops = self.model, (*self._all_ops, Op("End"))
        # Caffe2 would draw other random weights.
        drawn = [op.outputs[0] for op in model.init.ops if fills.is_random(op) and op.outputs[0] in model.weights]
        arrays = {**{name: model.weights[name] for name in drawn}, **self._feeds}
        keys = {name: f"arr_{number}" for number, name in enumerate(arrays)}
        steps: list[dict[str, Any]] = [
            {
                "feed": {name: keys[name] for name in (*self._fed_at.get(position, ()), *(() if position else keys))},
                "run": position in self.steps or (position not in self._fed_at and _is_harmless(op)),
                "is_needed": position in self.steps,
                "record": {},
            }
            for position, op in enumerate(ops)
        ]
        for number, (position, blob) in enumerate(wanted):
            steps[position]["record"][blob] = f"{number}.npy"
        init = replace(model.init, ops=tuple(filter(_is_harmless, model.init.ops)))
        with tempfile.TemporaryDirectory(prefix="devplace-") as folder:
            Model(Net(ops, device_option=model.net.device_option), init).save(folder)
            np.savez(Path(folder, "inputs.npz"), *arrays.values())
            Path(folder, "job.json").write_text(json.dumps(steps))
            self._run(folder)
            return {key: np.load(Path(folder, f"{number}.npy")) for number, key in enumerate(wanted)}

    def _run(self, folder: str) -> None:
        remedy = "Check that `caffe2=` is a Python in which `import caffe2.python.core` works and this net runs."
        try:
            # As text, so that the modules beside the script cannot hide that Python's own.
            command = [self._python, "-c", _SCRIPT.read_text(), folder]
            done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        except OSError as error:
            raise RunError(f"cannot start {self._python}: {error.strerror}. {remedy}") from error
        if done.returncode:
            last_line = (done.stderr.strip().splitlines() or [f"it ended with status {done.returncode}"])[-1]
            raise RunError(f"Caffe2 cannot run the net: {last_line.rstrip('.')}. {remedy}")


def _is_harmless(op: Op) -> bool:
    """What has a rule only computes. The rest may write files, or wait for other processes."""
    rule = find_rule(op.type)
    return fills.is_fill(op) or (rule is not None and rule.convert is not None and rule.family != "user")
