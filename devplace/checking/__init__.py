"""Finding out whether a device can be trusted: its installation, and its results beside those of the CPU."""

from devplace.checking.check import check_device
from devplace.checking.findings import Finding

__all__ = ["Finding", "check_device"]
