"""The list of operators that stay on the CPU, for Caffe2 operators and ONNX nodes alike."""

import fnmatch
import re
from collections.abc import Iterable
from typing import NamedTuple

from devplace.arguments import as_names
from devplace.devices.device import Device, DeviceNameError
from devplace.errors import UsageError

DEFAULT_FALLBACK = ("GenerateProposals", "BoxWithNMSLimit", "BBoxTransform")
"""Detection steps that are sequential and work on little data."""


class _Entry(NamedTuple):
    text: str
    pattern: str
    glob: re.Pattern[str]
    reason: str | None
    """None for a removal."""


class FallbackList:
    """The default list followed by the user's entries. The last entry that matches an operator decides.

    An entry is `[DEVICE=][!]PATTERN`. The pattern is a type, a name or a glob; `!` takes its matches off the list;
    `cuda=` or `cuda:1=` limits the entry to that kind of device or that device.

    Args:
        entries: The user's entries.
        device: The device that the other operators go to.

    Raises:
        UsageError: An entry names no operator.
    """

    def __init__(self, entries: str | Iterable[str], device: str | Device) -> None:
        device = Device.parse(device)
        self._entries = [_entry(kind, kind, "on the default fallback list") for kind in DEFAULT_FALLBACK]
        for text in as_names("fallback", entries):
            if (pattern := _for_device(text, device)) is not None:
                self._entries.append(_entry(text, pattern, f"matches the fallback entry {text!r}"))
        self._unmatched = dict.fromkeys(entry.text for entry in self._entries[len(DEFAULT_FALLBACK) :])

    def reason(self, *labels: str) -> str | None:
        """Why an operator stays on the CPU.

        Args:
            *labels: Its type, and its name or else its first output.

        Returns:
            The reason, or None if it is not on the list.
        """
        entry = self._deciding(labels)
        return entry.reason if entry else None

    def frees(self, *labels: str) -> bool:
        """Whether a `!` entry takes an operator off the list.

        Args:
            *labels: Its type, and its name or else its first output.

        Returns:
            True if the last entry that matches it is such an entry.
        """
        entry = self._deciding(labels)
        return entry is not None and entry.reason is None

    @property
    def unmatched(self) -> list[str]:
        """The user's entries that no call of `reason` has matched so far, which are probably misspelt."""
        return list(self._unmatched)

    def _deciding(self, labels: tuple[str, ...]) -> _Entry | None:
        deciding = None
        for entry in self._entries:
            if any(label == entry.pattern or entry.glob.match(label) for label in labels if label):
                self._unmatched.pop(entry.text, None)
                deciding = entry
        return deciding


def _entry(text: str, pattern: str, reason: str) -> _Entry:
    bare = pattern.removeprefix("!")
    if not bare:
        raise UsageError(f"the fallback entry {text!r} names no operator. Give a type, a name or a glob.")
    return _Entry(text, bare, re.compile(fnmatch.translate(bare)), reason if bare == pattern else None)


def _for_device(text: str, device: Device) -> str | None:
    """The entry without its device, or None if it is meant for another device."""
    prefix, separator, rest = text.partition("=")
    if not separator:
        return text
    try:
        meant = Device.parse(prefix)
    except DeviceNameError:
        return text  # A name may hold an equals sign.
    applies = meant.kind == device.kind and (":" not in prefix or meant.index == device.index)
    return rest if applies else None
