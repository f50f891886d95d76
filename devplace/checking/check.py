"""`check_device`."""

import math
from collections.abc import Callable, Iterator
from numbers import Real

from devplace.arguments import require
from devplace.checking.findings import Finding
from devplace.checking.installation import examine
from devplace.checking.trials import trials
from devplace.devices import Device
from devplace.distributed import connect
from devplace.errors import DevplaceError, UsageError
from devplace.runtime.ort import providers


def check_device(
    device: str | Device = "cuda", *, seconds: float = 30, report: Callable[[Finding], object] | None = None
) -> list[Finding]:
    """Check what is installed for a device, and then convert, run and train small nets on it and on the CPU.

    It ends with the rate of training and, where there are several GPUs, with an exchange among all of them.

    Args:
        device: What to check.
        seconds: How long the rate is measured.
        report: Is called with each finding as it is made, so that a crash in a driver does not lose the earlier ones.

    Returns:
        The findings. Nothing is computed after a failure of the installation, nor timed after a wrong result.

    Raises:
        DeviceError: No backend is installed for that kind of device.
        UsageError: An argument is wrong, or this process is one of several ranks.
    """
    require("seconds", seconds, Real, "a number")
    if not 0 <= seconds < math.inf:
        raise UsageError(f"`seconds=` must be a number from 0 up, not {seconds}.")
    if connect().size > 1:
        raise UsageError("the check starts ranks of its own. Run it in one process, without a launcher.")
    findings: list[Finding] = []
    for finding in _findings(Device.parse(device), seconds, lambda: any(x.status == "failed" for x in findings)):
        findings.append(finding)
        if report is not None:
            report(finding)
    return findings


def _findings(device: Device, seconds: float, has_failed: Callable[[], bool]) -> Iterator[Finding]:
    yield from examine(device)
    if has_failed():
        return
    for subject, trial in trials(providers.require(device), seconds):
        if subject == "rate" and has_failed():
            continue
        try:
            finding = trial(subject)
        except DevplaceError as error:
            problem, _, remedy = str(error).partition(". ")
            finding = Finding(subject, "failed", problem, remedy or "Report this output.")
        yield finding
