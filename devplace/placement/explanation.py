"""What a placement did: the device of each operator, the reason for each fallback and the size of each copy."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from devplace.devices import Device
from devplace.net import Op
from devplace.tensors import TensorSpec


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
class PlacedOp:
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
    """Where a placed model runs each operator, and what it copies. `explain` makes one, and `draw` draws it.

    Each step has its `op`, a `label`, its `device`, the `reason` why it fell back and, for a copy, a `transfer` with
    its `source`, `destination`, `spec` and `bytes`.

    Attributes:
        name: The model's.
        inputs: The blobs that the caller feeds, on the host.
        outputs: The blobs that the caller gets, on the host.
        init: The steps of a Caffe2 net's init net, which run once.
        steps: The steps of each run. Those of a nested graph follow the operator that holds it.
    """

    name: str
    inputs: list[str]
    outputs: list[str]
    init: list[PlacedOp]
    steps: list[PlacedOp]

    @property
    def operators_by_device(self) -> dict[Device, int]:
        """How many steps other than copies each device has, the most first."""
        return dict(Counter(step.device for step in self.steps if step.transfer is None).most_common())

    @property
    def copies(self) -> list[PlacedOp]:
        """The copies that are made in each run."""
        return [step for step in self.steps if step.transfer]

    @property
    def fallbacks(self) -> list[PlacedOp]:
        """The steps that were left on the CPU for a reason."""
        return [step for step in self.steps if step.reason]
