"""What a placement is asked to do. Every pass takes a model and one of these."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from devplace.devices import Device
from devplace.net import Model
from devplace.net.versions import Version
from devplace.tensors import InputSpecs, TensorSpec

BlobSpecs = Callable[[Model], Mapping[Version, TensorSpec]]


@dataclass(frozen=True)
class Request:
    device: Device
    fallback: Sequence[str] = ()
    """Entries for `devplace.devices.FallbackList`."""
    inputs: InputSpecs = field(default_factory=dict)
    """Blobs that the caller feeds even if the init net fills them, as `to_onnx` takes them."""
    specs: BlobSpecs | None = None
    """Gives the types and shapes of a model's blobs, for the passes that weigh sizes."""


def is_onnx_model(given: object) -> bool:
    if isinstance(given, Model):
        return False
    from devplace.graph.user_models import is_onnx  # Importing onnx takes a second.

    return is_onnx(given)
