"""Caffe2's kernels on each kind of device."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.resources import files

from devplace.errors import DeviceError

TO_DEVICE = {"cuda": "CopyCPUToGPU", "hip": "CopyCPUToGPU", "ideep": "CopyCPUToIDEEP"}
TO_HOST = {"cuda": "CopyGPUToCPU", "hip": "CopyGPUToCPU", "ideep": "CopyIDEEPToCPU"}

Positions = Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class Kernels:
    """Positions are listed by operator type. Negative ones count from the end."""

    kernels: frozenset[str]
    wrapped: frozenset[str]
    """Kernels that run the CPU's code behind copies of their own, and so read their inputs from either side."""
    engines: Mapping[str, Sequence[str]]
    host_inputs: Positions = field(default_factory=dict)
    host_outputs: Positions = field(default_factory=dict)
    either_inputs: Positions = field(default_factory=dict)


def find_kernels(kind: str) -> Kernels | None:
    return _tables().get(kind)


def kernels_of(kind: str) -> Kernels:
    kernels = find_kernels(kind)
    if kernels is None:
        remedy = "Use ideep, which replaced it" if kind == "mkldnn" else f"Choose one of: {', '.join(_tables())}"
        raise DeviceError(f"a Caffe2 net cannot be placed on {kind}, for which there is no kernel table. {remedy}.")
    return kernels


@cache
def _tables() -> dict[str, Kernels]:
    devices = json.loads(files("devplace.schemas").joinpath("caffe2_kernels.json").read_bytes())["devices"]
    tables = {
        kind: Kernels(**{**table, "kernels": frozenset(table["kernels"]), "wrapped": frozenset(table["wrapped"])})
        for kind, table in devices.items()
    }
    # Caffe2's HIP kernels are generated from its CUDA sources, and MIOpen stands in for cuDNN.
    miopen = {op_type: ["MIOPEN"] for op_type, engines in tables["cuda"].engines.items() if "CUDNN" in engines}
    return {**tables, "hip": replace(tables["cuda"], engines=miopen)}
