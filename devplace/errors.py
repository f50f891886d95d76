"""The errors and warnings that devplace raises on purpose. Each names its subject and a remedy."""

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from difflib import get_close_matches

__all__ = [
    "ConversionError",
    "DataError",
    "DeviceError",
    "DevplaceError",
    "DevplaceWarning",
    "FileError",
    "GraphError",
    "NetError",
    "PluginError",
    "RunError",
    "TrainingError",
    "UsageError",
]

WORDING: ContextVar[Callable[[object], str]] = ContextVar("wording", default=str)
"""Makes the text of an error that a rank prints as it ends the job. The command line turns keywords into flags."""


class DevplaceError(Exception):
    """Base of every error that devplace raises on purpose."""


class UsageError(DevplaceError, ValueError):
    """The call itself is wrong: a malformed option, or options that exclude each other."""


class FileError(DevplaceError):
    """A file cannot be read or written, or does not hold what it should."""


class NetError(DevplaceError):
    """A Caffe2 net is malformed, or an edit would make it so."""


class GraphError(DevplaceError):
    """An ONNX graph is malformed, or cannot be transformed as asked."""


class ConversionError(DevplaceError):
    """A net cannot be converted. `problems` lists every reason that was found, and `operators` the types to blame."""

    def __init__(self, *problems: str, operators: Iterable[str] = ()) -> None:
        super().__init__(*problems)
        self.problems, self.operators = problems, tuple(dict.fromkeys(operators))

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return self.problems[0]
        return "\n  - ".join([f"the net cannot be converted, for {len(self.problems)} reasons:", *self.problems])


class DeviceError(DevplaceError):
    """A device is unknown or unavailable, or a placement cannot be honoured."""


class DataError(DevplaceError):
    """Input arrays or a dataset do not fit the model."""


class RunError(DevplaceError):
    """ONNX Runtime could not load or run a model."""


class TrainingError(DevplaceError):
    """A training run cannot start or go on."""


class PluginError(DevplaceError):
    """A plugin is unknown, registered twice or cannot be loaded."""


class DevplaceWarning(UserWarning):
    """The work went on, but the user should know something."""


def suggestion(name: str, known: Iterable[str]) -> str:
    """A "Did you mean" sentence to append to a message, with its leading space; empty if nothing is close."""
    close = get_close_matches(name, list(known), n=3)
    return f" Did you mean {' or '.join(map(repr, close))}?" if close else ""
