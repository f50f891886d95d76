"""What a placement is asked to do."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from devplace.devices import Device
from devplace.net import Model
from devplace.net.versions import Version
from devplace.tensors import InputSpecs, TensorSpec

BlobSpecs = Callable[[Model], Mapping[Version, TensorSpec]]


@dataclass(frozen=True)
class Request:
    """What the placement of a Caffe2 net is asked to do. Every pass takes a model and one of these.

    Attributes:
        device: Where the operators should run.
        fallback: Entries for `devplace.devices.FallbackList`.
        inputs: The dtypes and shapes of blobs that the caller feeds, even if the init net fills them.
        specs: Gives the types and shapes of a model's blobs, for the passes that look at sizes.
    """

    device: Device
    fallback: Sequence[str] = ()
    inputs: InputSpecs = field(default_factory=dict)
    specs: BlobSpecs | None = None


def is_onnx_model(given: object) -> bool:
    if isinstance(given, Model):
        return False
    from devplace.graph.user_models import is_onnx  # Importing onnx takes a second.

    return is_onnx(given)
