"""What a placement is asked to do. Every pass takes a model and one of these."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from numpy.typing import DTypeLike

from devplace.devices import Device
from devplace.net import Model
from devplace.net.versions import Version
from devplace.tensors import Dim, TensorSpec

Inputs = Mapping[str, tuple[DTypeLike | None, Sequence[Dim] | None]]
BlobSpecs = Callable[[Model], Mapping[Version, TensorSpec]]


@dataclass(frozen=True)
class Request:
    device: Device
    fallback: Sequence[str] = ()
    """Entries for `devplace.devices.FallbackList`."""
    inputs: Inputs = field(default_factory=dict)
    """Blobs that the caller feeds even if the init net fills them, as `to_onnx` takes them."""
    specs: BlobSpecs | None = None
    """Gives the types and shapes of a model's blobs, for the passes that weigh sizes."""
