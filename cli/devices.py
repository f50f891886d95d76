"""`devplace devices`."""

from .console import say_json, say_table
from .options import JsonOption


def command(json: JsonOption = False) -> None:
    """List the devices that models can run on here, and why the others cannot be used.

    Each is tried with a small model. Placing a net for a device, or converting it, needs no such device.

    \b
    Examples:
      devplace devices
      devplace devices --json
    """
    from devplace.runtime.survey import survey

    statuses = survey()
    if json:
        say_json([status._asdict() for status in statuses])
        return
    rows = ((device, "yes" if usable else "no", provider or "-", why) for device, usable, provider, why in statuses)
    say_table(("DEVICE", "USABLE", "PROVIDER", "WHY NOT"), rows)
