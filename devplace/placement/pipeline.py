"""The passes in their usual order."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from devplace.arguments import as_input_specs, as_names, wrong_type
from devplace.devices import Device
from devplace.errors import NetError, UsageError, suggestion
from devplace.garbage import rare_collections
from devplace.net import Model
from devplace.net.model import require_model
from devplace.placement import assignment, hints, insertion, mincut, removal
from devplace.placement.request import BlobSpecs, Request
from devplace.placement.twins import names_in
from devplace.registry import Registry
from devplace.tensors import InputSpecs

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
    model: Model,
    device: str | Device,
    fallback: str | Iterable[str] = (),
    *,
    inputs: InputSpecs | None = None,
    outputs: Sequence[str] = (),
    minimize_copies: bool = False,
    specs: BlobSpecs | None = None,
    passes: Sequence[str | Pass] | None = None,
) -> Model:
    """A model that computes the same on `device`. Its inputs and outputs are on the host, under their own names.

    `fallback` adds to and removes from the operators that stay on the CPU. `inputs` names blobs that are fed although
    the init net fills them, and `outputs` declares more outputs. `minimize_copies` weighs tensors by `specs`, for which
    `devplace.export.blob_specs` serves. `passes` replaces the usual ones, by name or as functions.
    """
    require_model(model)
    target = Device.parse(device)
    target.to_option()  # Raises for a device that a Caffe2 net cannot name.
    if not (specs is None or callable(specs)):
        raise wrong_type("specs", specs, "a function of a model, such as devplace.export.blob_specs")
    request = Request(target, as_names("fallback", fallback), as_input_specs(inputs), specs)
    outputs = as_names("outputs", outputs)
    if passes is None:
        passes = [step for step in _ORDER if minimize_copies or step is not mincut.minimize_copies]
    elif minimize_copies:
        raise UsageError("minimize_copies has no effect when the passes are given. List it among them.")
    if outputs or inputs:
        model = _with_boundary(model, request, outputs)
    for step in [passes] if isinstance(passes, str) or callable(passes) else passes:
        model = (step if callable(step) else PASSES.resolve(step))(model, request)
    return model


def _with_boundary(model: Model, request: Request, outputs: Sequence[str]) -> Model:
    model = removal.remove_copies(model, request)
    known = names_in(model.init, model.net)
    for role, names in (("input", request.inputs), ("output", outputs)):
        for name in names:
            if name not in known:
                raise NetError(f"the net has no {role} blob {name!r}.{suggestion(name, known) or ' Check the name.'}")
    added = (name for name in dict.fromkeys(outputs) if name not in model.net.external_outputs)
    return replace(model, net=replace(model.net, external_outputs=(*model.net.external_outputs, *added)))
