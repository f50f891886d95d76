"""The passes in their usual order."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import cast

from devplace.arguments import as_input_specs, as_names, wrong_type
from devplace.devices import Device
from devplace.errors import NetError, UsageError, suggestion
from devplace.files import PathLike
from devplace.garbage import rare_collections
from devplace.net import Model
from devplace.net.kinds import WANTED_MODEL, ModelT
from devplace.placement import assignment, hints, insertion, mincut, removal
from devplace.placement.request import BlobSpecs, Request, is_onnx_model
from devplace.placement.twins import names_in
from devplace.registry import Registry
from devplace.tensors import GivenInputs

Pass = Callable[[Model, Request], Model]

PASSES: Registry[Pass] = Registry("placement pass", "devplace.placement_passes")
_ORDER = (
    removal.remove_copies,
    assignment.assign_devices,
    assignment.fall_back,
    mincut.minimize_copies,
    assignment.place_fills,
    hints.fit_hints,
    insertion.insert_copies,
)
for _pass in _ORDER:
    PASSES.add(_pass.__name__, _pass)


@rare_collections()
def place(
    model: ModelT | PathLike,
    device: str | Device,
    fallback: str | Iterable[str] = (),
    *,
    inputs: GivenInputs | None = None,
    outputs: Sequence[str] = (),
    minimize_copies: bool = False,
    specs: BlobSpecs | None = None,
    passes: Sequence[str | Pass] | None = None,
) -> ModelT:
    """Plan a model for a device, and keep on the CPU whatever cannot or should not run there.

    A Caffe2 net gets device options and the copies between them. An ONNX model gets pins, which `Executor` and
    `Trainer` honour, and keeps the pins that it had. Inputs and outputs stay on the host, under their own names.

    Args:
        model: A Caffe2 `Model`, or an ONNX model as a `ModelProto`, an `onnx_ir.Model` or a path. It is not changed.
        device: Such as `cuda:0`. It need not be present.
        fallback: The operators to keep on the CPU, by type, name or glob. A leading `!` takes one off the list.
        inputs: Shapes, or dtypes and shapes, by name. In a Caffe2 net these blobs are fed even if the init net fills
            them.
        outputs: More blobs of a Caffe2 net to declare as outputs.
        minimize_copies: Move cheap operators to the CPU where fewer bytes are then copied.
        specs: Gives the shapes of a Caffe2 net's blobs, as `devplace.export.blob_specs` does. They weigh the copies,
            and show which sums can stay on `ideep`.
        passes: For a Caffe2 net, the passes to run in place of the usual ones, by name or as functions.

    Returns:
        A `Model` for a Caffe2 net, an `onnx_ir.Model` for one of those, and otherwise a `ModelProto`.

    Raises:
        DeviceError: The device is unknown, or this kind of model cannot name it.
        NetError: A Caffe2 net has no blob that `inputs` or `outputs` names.
        UsageError: An argument has the wrong type, or is for the other kind of model.
    """
    if is_onnx_model(model):
        from devplace.graph import user_models
        from devplace.placement.onnx_models import place_onnx

        if outputs:
            raise UsageError("placing leaves an ONNX model's outputs as they are. Choose them with `devplace edit`.")
        if specs is not None or passes is not None:
            raise UsageError("`specs=` and `passes=` are for Caffe2 nets. Leave them out for an ONNX model.")
        pinned = user_models.private_copy(model)
        place_onnx(
            pinned, Device.parse(device), as_names("fallback", fallback), as_input_specs(inputs), minimize_copies
        )
        return cast(ModelT, user_models.in_the_form_of(model, pinned))
    if not isinstance(model, Model):
        raise wrong_type("model", model, WANTED_MODEL)
    target = Device.parse(device)
    target.to_option()  # Raises for a device that a Caffe2 net cannot name.
    if not (specs is None or callable(specs)):
        raise wrong_type("specs", specs, "a function of a model, such as devplace.export.blob_specs")
    request = Request(target, as_names("fallback", fallback), as_input_specs(inputs), specs)
    outputs = as_names("outputs", outputs)
    if passes is None:
        passes = [step for step in _ORDER if minimize_copies or step is not mincut.minimize_copies]
    elif minimize_copies:
        raise UsageError("`minimize_copies=True` has no effect with `passes=`. List it among them.")
    placed: Model = _with_boundary(model, request, outputs) if outputs or inputs else model
    for step in [passes] if isinstance(passes, str) or callable(passes) else passes:
        placed = (step if callable(step) else PASSES.resolve(step))(placed, request)
    return cast(ModelT, placed)


def _with_boundary(model: Model, request: Request, outputs: Sequence[str]) -> Model:
    model = removal.remove_copies(model, request)
    known = names_in(model.init, model.net)
    for role, names in (("input", request.inputs), ("output", outputs)):
        for name in names:
            if name not in known:
                raise NetError(f"the net has no {role} blob {name!r}.{suggestion(name, known) or ' Check the name.'}")
    added = (name for name in dict.fromkeys(outputs) if name not in model.net.external_outputs)
    return replace(model, net=replace(model.net, external_outputs=(*model.net.external_outputs, *added)))
