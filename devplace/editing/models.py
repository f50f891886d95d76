"""Opening either kind of model. ONNX's modules are imported only for an ONNX model."""

import os
from typing import TYPE_CHECKING

from devplace.arguments import as_path, wrong_type
from devplace.errors import UsageError
from devplace.files import PathLike, find_onnx_file
from devplace.net import Model, load
from devplace.net.kinds import WANTED_MODEL

if TYPE_CHECKING:
    import onnx_ir as ir


def open_model(
    given: object, init: PathLike | None = None, *, net: str | None = None, seed: int | None = None
) -> "Model | ir.Model":
    """As `own_model`, but also from the files of a Caffe2 net."""
    if isinstance(given, str | os.PathLike) and find_onnx_file(as_path("model", given)) is None:
        return load(given, init, seed=seed, net=net)
    for keyword, value in (("init", init), ("net", net)):
        if value is not None:
            raise UsageError(f"`{keyword}=` goes with the path of a Caffe2 net, and this model is whole. Leave it out.")
    return own_model(given)


def own_model(given: object, name: str = "model") -> "Model | ir.Model":
    """A Caffe2 model, which is immutable, or a private copy of an ONNX model."""
    if isinstance(given, Model):
        return given
    from devplace.graph import user_models

    if not user_models.is_onnx(given):
        raise wrong_type(name, given, WANTED_MODEL)
    return user_models.private_copy(given)
