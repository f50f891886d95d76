"""What training asks of the model that it was given, be it a Caffe2 net or an ONNX model."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import onnx
import onnx_ir as ir

from devplace.data import ImageOptions
from devplace.data.layouts import SampleLayout
from devplace.data.samples import Samples
from devplace.files import ONNX_MODEL
from devplace.net import Model, Net
from devplace.tensors import Array, InputSpecs, TensorSpec
from devplace.training.model.trainable import Trainable
from devplace.training.model.weights import Weight

ADAPTERS = "adapters.npz"
SAVED_FILES = (ONNX_MODEL, f"{ONNX_MODEL}.data", ADAPTERS, "predict_net.pb", "init_net.pb", "value_info.json")
"""All that a source may write."""


class Forward(NamedTuple):
    model: ir.Model
    """In inference mode and opset 21, with no half precision. The batch axis of each input is `N`."""
    weights: Mapping[str, Weight]
    """What is known of its float initializers. Any other is a constant."""
    fixed_batch: tuple[int, str] | None = None
    """The one batch size that the model takes, if it could not be made dynamic, and why."""


class Labelled(NamedTuple):
    """The classification that one of the model's own losses measures."""

    scores: str
    axis: int
    labels: str
    """An input."""
    ignored: int | None = None
    """A label that the loss leaves out."""


class Source(Protocol):
    name: str
    files: Sequence[Path]
    net: Net | None
    """The Caffe2 net that trains. None for an ONNX model."""
    as_released: bool
    """Whether it goes on with a run that the first release began."""
    outputs: list[str]
    blobs: Collection[str]
    written: Sequence[str]
    """The files that `save` writes."""

    @property
    def weights(self) -> Mapping[str, Array]:
        """As stored, and read only when asked for."""

    @property
    def catalogue(self) -> Mapping[str, Weight]:
        """What is known of each weight, whichever outputs are trained."""

    def losses(self) -> list[str]:
        """The blobs that look like the model's own loss."""

    def labelled(self, loss: str) -> Labelled | None: ...

    def input_ranks(self, outputs: Sequence[str]) -> dict[str, int | None]:
        """The inputs that `outputs` need, in the model's order, with their ranks where the model tells them."""

    def layouts(self) -> dict[str, SampleLayout]:
        """How the samples lie in its inputs, where the model tells."""

    def inputs(self, outputs: Sequence[str], samples: Samples, given: InputSpecs) -> dict[str, TensorSpec]:
        """What `outputs` need to be fed with. `given` and `samples` tell what the model leaves open."""

    def image_options(self, given: ImageOptions) -> ImageOptions:
        """With what the model itself says about its images."""

    def forward(self, inputs: Mapping[str, TensorSpec], outputs: Sequence[str]) -> Forward:
        """The graph of `outputs`. The model is later saved for the inputs and outputs of the last call."""

    def require_savable(self, trainable: Trainable, outputs: Sequence[str]) -> None:
        """Raise now if the trained model could not be written, and warn of what it will lack."""

    def result(self, weights: Mapping[str, Array], notes: Mapping[str, str] | None = None) -> Model | onnx.ModelProto:
        """The model with these weights of the forward graph, ready for inference. `notes` are ONNX metadata."""

    def save(self, folder: Path, weights: Mapping[str, Array], notes: Mapping[str, str] | None = None) -> None:
        """Write `result`."""

    def verify(self, folder: Path, batch: Mapping[str, Array], outputs: Mapping[str, Array]) -> None:
        """Load what `save` wrote and run it. Raise unless it gives `outputs`, the trainer's own for `batch`."""
