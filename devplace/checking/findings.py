"""One line of a check."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    """What `check_device` found out about one thing."""

    subject: str
    """Such as "driver"."""
    status: Literal["ok", "warning", "failed"]
    """With a warning the device works, but not at its best."""
    detail: str
    """A version, a measure, or what is wrong."""
    remedy: str = ""
    """What to do about a warning or a failure."""
