"""What a placement did: the device of each operator, the reason for each fallback and the size of each copy."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from devplace.devices import CPU, Device
from devplace.net import Model, Net, Op
from devplace.net.copies import COPY_OPS
from devplace.net.fills import fill_spec, is_fill
from devplace.net.model import require_model
from devplace.net.versions import Dataflow, Version
from devplace.placement.boundary import host_inputs, host_outputs
from devplace.placement.options import device_of, reason_of, with_explicit_options
from devplace.placement.request import Request
from devplace.placement.twins import twins_of
from devplace.tensors import TensorSpec

_TO_HOST = ("CopyGPUToCPU", "CopyIDEEPToCPU", "CopyMKLToCPU", "EnsureCPUOutput")


@dataclass(frozen=True)
class Transfer:
    source: Device
    destination: Device
    spec: TensorSpec | None

    @property
    def bytes(self) -> int | None:
        """The size, to be multiplied by `free_sizes`. None where even the rank is unknown."""
        if self.spec is None or self.spec.shape is None:
            return None
        return math.prod(dim for dim in self.spec.shape if isinstance(dim, int)) * self.spec.dtype.itemsize

    @property
    def free_sizes(self) -> list[str]:
        return [dim or "?" for dim in (self.spec and self.spec.shape) or () if not isinstance(dim, int)]

    def size_text(self, format_bytes: Callable[[int], str]) -> str:
        """Such as `602 kB x N`."""
        return "unknown size" if self.bytes is None else " x ".join([format_bytes(self.bytes), *self.free_sizes])


@dataclass(frozen=True)
class Step:
    """One operator of a placed model."""

    op: Op
    label: str
    """Its name, or else the blob that it writes or copies, as the unplaced net calls it."""
    device: Device
    reason: str | None
    transfer: Transfer | None
    """Set for a copy."""
    depth: int
    """The number of nets around its own."""


@dataclass(frozen=True)
class Explanation:
    name: str
    inputs: list[str]
    outputs: list[str]
    init: list[Step]
    steps: list[Step]
    """Those of a nested net follow the operator that holds it."""

    @property
    def operators_by_device(self) -> dict[Device, int]:
        return dict(Counter(step.device for step in self.steps if step.transfer is None).most_common())

    @property
    def copies(self) -> list[Step]:
        """Those made in each run."""
        return [step for step in self.steps if step.transfer]

    @property
    def fallbacks(self) -> list[Step]:
        return [step for step in self.steps if step.reason]


def explain(placed: Model, specs: Mapping[Version, TensorSpec] | None = None) -> Explanation:
    """Describe a placed model. `specs`, from `devplace.export.blob_specs(placed)`, gives the copies their sizes."""
    require_model(placed, "placed")
    placed = with_explicit_options(placed)
    inputs = host_inputs(placed, Request(CPU))
    twins = twins_of(placed.net)
    flow = Dataflow(placed.init.ops)
    fills = {flow.writes[position][0]: fill_spec(op) for position, op in enumerate(placed.init.ops) if is_fill(op)}
    return Explanation(
        placed.net.name or placed.source,
        sorted(inputs),
        [blob for blob in host_outputs(placed, inputs) if blob not in twins],
        list(_steps(placed.init, twins, fills, 0)),
        list(_steps(placed.net, twins, specs or {}, 0)),
    )


def _steps(net: Net, twins: Mapping[str, str], specs: Mapping[Version, TensorSpec], depth: int) -> Iterator[Step]:
    flow = Dataflow(net.ops)
    for op, reads, writes in zip(net.ops, flow.reads, flow.writes, strict=True):
        device, blob, transfer = device_of(op), next(iter(op.outputs), ""), None
        if op.type in COPY_OPS:
            spec = next((specs[version] for version in reads + writes if version in specs), None)
            transfer = Transfer(device, CPU, spec) if op.type in _TO_HOST else Transfer(CPU, device, spec)
        yield Step(op, op.name or twins.get(blob, blob), device, reason_of(op), transfer, depth)
        for inner in op.nested_nets:
            yield from _steps(inner, twins_of(inner) if op.type == "Do" else twins, {}, depth + 1)
