"""What training asks of the model that it was given, be it a Caffe2 net or an ONNX model."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import onnx_ir as ir

from devplace.data import ImageOptions
from devplace.data.samples import Samples
from devplace.tensors import Array, InputSpecs, TensorSpec


class Forward(NamedTuple):
    model: ir.Model
    """In inference mode."""
    weights: Collection[str]
    """The initializers that training may change, as opposed to constants."""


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
    outputs: list[str]
    blobs: Collection[str]

    def losses(self) -> list[str]:
        """The blobs that look like the model's own loss."""

    def labelled(self, loss: str) -> Labelled | None: ...

    def inputs(self, outputs: Sequence[str], samples: Samples, given: InputSpecs) -> dict[str, TensorSpec]:
        """What `outputs` need to be fed with. `given` and `samples` tell what the model leaves open."""

    def image_options(self, given: ImageOptions) -> ImageOptions:
        """With what the model itself says about its images."""

    def forward(self, inputs: Mapping[str, TensorSpec], outputs: Sequence[str]) -> Forward: ...

    def save(self, folder: Path, weights: Mapping[str, Array], inputs: Mapping[str, TensorSpec]) -> None:
        """Write the model with these weights, ready for inference."""
