"""`devplace devices`."""

import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from devplace.errors import DeviceError, UsageError

from .console import say, say_json, say_table
from .options import JsonOption

if TYPE_CHECKING:
    from devplace.checking import Finding


def command(
    check: Annotated[
        bool, typer.Option("--check", help="Check one device's installation, its results and its rate.")
    ] = False,
    device: Annotated[
        str | None, typer.Option("--device", metavar="DEVICE", help="The device to check. By default cuda.")
    ] = None,
    seconds: Annotated[
        float | None,
        typer.Option("--seconds", metavar="S", help="How long the check measures the rate. By default 30."),
    ] = None,
    json: JsonOption = False,
) -> None:
    """List the devices that models can run on here, and why the others cannot be used.

    Each is tried with a small model. Placing a net for a device, or converting it, needs no such device.

    --check takes about a minute: it gives the versions of the driver and the libraries, and converts, runs and trains
    small nets on the device and on the CPU. It exits with 1 after a failure. Paste its output into a bug report.

    \b
    Examples:
      devplace devices
      devplace devices --json
      devplace devices --check
      devplace devices --check --device webgpu --seconds 5
    """
    if check:
        _check(device or "cuda", {} if seconds is None else {"seconds": seconds}, json)
        return
    if device is not None or seconds is not None:
        raise UsageError("--device and --seconds belong to --check. Add that, or leave them out.")
    from devplace.runtime.survey import survey

    statuses = survey()
    if json:
        say_json([status._asdict() for status in statuses])
        return
    rows = ((name, "yes" if usable else "no", provider or "-", why) for name, usable, provider, why in statuses)
    say_table(("DEVICE", "USABLE", "PROVIDER", "WHY NOT"), rows)


def _check(device: str, options: dict[str, float], json: bool) -> None:
    from devplace.checking import check_device

    findings = check_device(device, **options, report=None if json else _show)
    if json:
        say_json([asdict(finding) for finding in findings])
    if failed := [finding.subject for finding in findings if finding.status == "failed"]:
        raise DeviceError(f"{device} failed the check ({', '.join(failed)}). `devplace devices` lists the others.")


def _show(finding: "Finding") -> None:
    status = finding.status if finding.status == "ok" else finding.status.upper()
    say(f"{status:9}{finding.subject:20}{finding.detail}")
    if finding.remedy:
        say(f"{'':29}{finding.remedy}")
    sys.stdout.flush()
