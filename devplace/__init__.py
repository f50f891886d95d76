"""Read, edit, place, convert, run and train Caffe2 nets on ONNX Runtime."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from devplace.checking import check_device
    from devplace.converting import convert
    from devplace.devices import Device, Generator, Stream, device_scope, stream
    from devplace.editing import Editor, NetBuilder, inspect
    from devplace.errors import DevplaceError, DevplaceWarning
    from devplace.export import to_onnx
    from devplace.net import Model, Net, Op, load
    from devplace.placement import place
    from devplace.runtime import Executor, batched, predict
    from devplace.training import Trainer, TrainStep

__version__ = "0.1.0"

__all__ = [
    "Device",
    "DevplaceError",
    "DevplaceWarning",
    "Editor",
    "Executor",
    "Generator",
    "Model",
    "Net",
    "NetBuilder",
    "Op",
    "Stream",
    "TrainStep",
    "Trainer",
    "batched",
    "check_device",
    "convert",
    "device_scope",
    "inspect",
    "load",
    "place",
    "predict",
    "stream",
    "to_onnx",
]

# Resolved on first use: importing onnx alone takes about a second.
_NAMES_BY_PACKAGE = {
    "checking": ("check_device",),
    "converting": ("convert",),
    "devices": ("Device", "Generator", "Stream", "device_scope", "stream"),
    "editing": ("Editor", "NetBuilder", "inspect"),
    "errors": ("DevplaceError", "DevplaceWarning"),
    "export": ("to_onnx",),
    "net": ("Model", "Net", "Op", "load"),
    "placement": ("place",),
    "runtime": ("Executor", "batched", "predict"),
    "training": ("Trainer", "TrainStep"),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for package, names in _NAMES_BY_PACKAGE.items():
            if name in names:
                globals()[name] = getattr(import_module(f"devplace.{package}"), name)
                return globals()[name]
        raise AttributeError(f"module 'devplace' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
