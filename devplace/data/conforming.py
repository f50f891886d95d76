"""Making an array what a net takes, where that changes no meaning."""

from typing import cast

import numpy as np

from devplace.data.ragged import Ragged
from devplace.errors import DataError
from devplace.tensors import Array, Dim, DType, TensorSpec, format_shape

Shape = tuple[Dim, ...]


def conform(name: str, array: Array, spec: TensorSpec) -> Array:
    """`array` with the type of `spec`, in C order, and as (N,) or (N, 1) if `spec` has the other.

    Floats may be rounded. Anything else that would change a value, and any other shape, is a DataError.
    """
    if isinstance(ragged := cast(object, array), Ragged):
        fitted_shape(name, ragged.shape, spec.shape)
        return cast(Array, Ragged(convert(name, ragged.values, np.dtype(spec.dtype)), ragged.offsets))
    try:
        array = np.asarray(array)
    except ValueError as error:
        raise DataError(f"{name!r} is not an array: its rows differ in length. Pad them to one shape.") from error
    if fitted_shape(name, array.shape, spec.shape) != array.shape:
        array = array[:, 0] if array.ndim == 2 else array[:, None]
    return convert(name, array, np.dtype(spec.dtype))


def fitted_shape(name: str, shape: Shape, wanted: Shape | None) -> Shape:
    """What `conform` makes of `shape`."""
    if wanted is None:
        return shape
    fitted = shape
    if len(wanted) == 1 and shape[1:] == (1,):
        fitted = shape[:1]
    elif len(shape) == 1 and wanted[1:] == (1,):
        fitted = (*shape, 1)
    if _fits(fitted, wanted):
        return fitted
    remedy = "Reshape the data, or give the net's input another shape with `inputs=`."
    if len(shape) == 4 and _fits((shape[0], shape[3], *shape[1:3]), wanted):
        remedy = "Its channels come last: move them with array.transpose(0, 3, 1, 2)."
    elif len(shape) == 4 and _fits((shape[0], *shape[2:], shape[1]), wanted):
        remedy = "Its channels come first: move them with array.transpose(0, 2, 3, 1)."
    elif len(shape) == 3 and not isinstance(shape[0], int) and _fits((shape[0], 1, *shape[1:]), wanted):
        remedy = "Its samples lack the axis of the channels: add one with array[:, None]."
    elif _fits((None, *shape), wanted):
        remedy = "It lacks an axis, such as the batch's: add one with array[None]."
    raise DataError(f"{name!r} has the shape {format_shape(shape)}, but the net takes {format_shape(wanted)}. {remedy}")


def _fits(shape: Shape, wanted: Shape) -> bool:
    return len(shape) == len(wanted) and all(
        have == want or not (isinstance(have, int) and isinstance(want, int))
        for have, want in zip(shape, wanted, strict=True)
    )


def check_convertible(name: str, have: DType, wanted: DType) -> None:
    kinds = {have.kind, wanted.kind}
    if not (kinds <= set("biuf") or kinds <= set("OSU") or have == wanted):
        held = "text or Python objects" if have.kind in "OSU" else have.name
        raise DataError(f"{name!r} holds {held}, but the net takes {wanted.name}. Convert the data.")


def convert(name: str, array: Array, dtype: DType) -> Array:
    if array.dtype == dtype:
        return array if array.flags.c_contiguous and array.flags.aligned else array.copy()
    check_convertible(name, array.dtype, dtype)
    with np.errstate(all="ignore"):
        converted = array.astype(dtype, order="C")
        if dtype.kind in "OSU" or np.can_cast(array.dtype, dtype):
            return converted
        if dtype.kind == "f" and not np.isinf(converted).any():
            return converted
        changed = np.isinf(converted) & np.isfinite(array) if dtype.kind == "f" else converted != array
    if changed.any():
        raise DataError(
            f"{name!r} holds the value {array[changed].flat[0]}, but the net takes {dtype.name}, which cannot hold it. "
            "Check that this is the right array."
        )
    return converted
