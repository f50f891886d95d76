"""Trying each kind of device that devplace knows."""

import warnings
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from devplace.devices import BACKENDS, Device, backend_of
from devplace.errors import DevplaceError, DevplaceWarning
from devplace.runtime.ort import Program
from devplace.runtime.ort.providers import UNCOUNTED, availability

# Nets can be placed on these with no backend.
_CAFFE2_DEVICES = ("hip", "ideep")
_PROBE = """<ir_version: 10, opset_import: ["": 21]> probe (float[4] x) => (float[4] y) { y = Relu(x) }"""


class DeviceStatus(NamedTuple):
    device: str
    usable: bool
    provider: str
    problem: str


def survey() -> list[DeviceStatus]:
    """One status for each device, or for each kind that has none. A broken plugin spoils only its own line."""
    return [status for kind in dict.fromkeys([*BACKENDS, *_CAFFE2_DEVICES]) for status in _statuses(kind)]


def _statuses(kind: str) -> Iterator[DeviceStatus]:
    try:
        backend = backend_of(Device(kind))
    except DevplaceError as error:
        yield DeviceStatus(kind, False, "", str(error))
        return
    count, problem = availability(backend)
    if not count:
        yield DeviceStatus(kind, False, backend.provider, f"{problem}. {backend.remedy}".strip())
    for index in range(1 if count == UNCOUNTED else count):
        problem = _try(Device(kind, index))
        yield DeviceStatus(str(Device(kind, index)), not problem, backend.provider, problem)


def _try(device: Device) -> str:
    import onnx.parser

    try:
        with warnings.catch_warnings(action="ignore", category=DevplaceWarning):
            Program.of(onnx.parser.parse_model(_PROBE), device, threads=1).run({"x": np.zeros(4, np.float32)})
    except DevplaceError as error:
        return str(error)
    return ""
