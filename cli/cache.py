"""`devplace cache`."""

import time

import typer

from .console import format_bytes, say, say_json, say_table
from .options import JsonOption

command = typer.Typer(invoke_without_command=True)


@command.callback()
def show(context: typer.Context, json: JsonOption = False) -> None:
    """Show the disk cache of converted and optimised models, or clear it.

    DEVPLACE_CACHE_DIR moves it, DEVPLACE_CACHE_SIZE bounds it and DEVPLACE_NO_CACHE=1 turns it off.

    \b
    Examples:
      devplace cache
      devplace cache clear
    """
    if context.invoked_subcommand is not None:
        return
    from devplace.runtime import DiskCache

    cache = DiskCache()
    entries = cache.entries()
    used = sum(entry.bytes for entry in entries)
    if json:
        listed = [entry._asdict() for entry in entries]
        say_json({"folder": cache.folder, "bytes": used, "max_bytes": cache.max_bytes, "entries": listed})
        return
    say(f"{cache.folder}: {_models(len(entries))}, {format_bytes(used)} of {format_bytes(cache.max_bytes)}")
    if entries:
        rows = (
            (model, device, format_bytes(size), time.strftime("%Y-%m-%d %H:%M", time.localtime(last_used)))
            for _, model, device, size, last_used in entries
        )
        say_table(("MODEL", "DEVICE", "SIZE", "LAST USED"), rows)


@command.command()
def clear(context: typer.Context, json: JsonOption = False) -> None:
    """Remove every cached model. Programs that are running go on unharmed.

    \b
    Example:
      devplace cache clear
    """
    from devplace.runtime import DiskCache

    cache = DiskCache()
    entries = cache.entries()
    cache.clear()
    freed = sum(entry.bytes for entry in entries)
    if json or (context.parent and context.parent.params["json"]):
        say_json({"folder": cache.folder, "removed": len(entries), "bytes": freed})
    else:
        say(f"Removed {_models(len(entries))} ({format_bytes(freed)}) from {cache.folder}.")


def _models(count: int) -> str:
    return f"{count} model{'s' * (count != 1)}"
