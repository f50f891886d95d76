"""Inputs for verifying a model that came with none."""

import numpy as np

from devplace.converting.sources import Subject
from devplace.errors import DevplaceError, RunError
from devplace.export import Export
from devplace.net import Model
from devplace.net.roles.expectations import IMAGE_INFO, expectations
from devplace.net.roles.inputs import weight_shapes
from devplace.tensors import Array, TensorSpec

_IMAGE_SIZES = (64, 224, 227, 32, 28, 299, *range(1, 321))
_SPATIAL = ("D", "H", "W")


def made_up_inputs(subject: Subject, exported: Export) -> dict[str, Array]:
    """One random sample, at the first image size that the net's weights allow."""
    model, specs = subject.model, exported.inputs
    if not isinstance(model, Model):
        return {name: _sample(_with_spatial_names(spec), _IMAGE_SIZES[1]) for name, spec in specs.items()}
    declared = [spec.shape[-2] for spec in model.value_info.values() if spec.shape and len(spec.shape) > 3]
    has_image = any({"H", "W"} & set(spec.shape or ()) for spec in specs.values())
    for side in (*declared, *_IMAGE_SIZES) if has_image else (1,):
        samples = {name: _sample(spec, side if isinstance(side, int) else 1) for name, spec in specs.items()}
        try:
            subject.plain().export_again({k: TensorSpec.of(x) for k, x in samples.items()}, exported.output_blobs)
        except DevplaceError:
            continue
        return _with_image_info(model, samples)
    raise RunError("found no input size with which to verify the result. Pass `data=`, or fix sizes with `inputs=`.")


def _with_spatial_names(spec: TensorSpec) -> TensorSpec:
    shape = spec.shape or ()
    named = ("H" if axis > 1 and len(shape) == 4 and not isinstance(n, int) else n for axis, n in enumerate(shape))
    return TensorSpec(spec.dtype, tuple(named))


def _sample(spec: TensorSpec, side: int) -> Array:
    """Pixels take any byte. Other integers are 1, which serves as a length, an index and a label."""
    shape = [size if isinstance(size, int) else side if size in _SPATIAL else 1 for size in spec.shape or ()]
    low, high = (0, 256) if spec.dtype == np.uint8 and len(shape) == 4 else (1, 1.9)
    return np.asarray(np.random.default_rng(0).uniform(low, high, shape), spec.dtype)


def _with_image_info(model: Model, samples: dict[str, Array]) -> dict[str, Array]:
    """With a random height and width, a detector would clip every box to nothing."""
    expected = expectations(model.net.ops, weight_shapes(model))
    for image in [sample for sample in samples.values() if sample.ndim == 4][:1]:
        for name, sample in samples.items():
            if expected.get(name) == IMAGE_INFO:
                sample[:] = (*image.shape[2:], 1)
    return samples
