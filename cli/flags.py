"""What all commands do alike with their options, and how they spell the keywords in the library's messages."""

import copy
import re
from collections.abc import Collection
from typing import Any

from typer.core import TyperCommand

from devplace.errors import UsageError

_KEYWORD = re.compile(r"`(?P<name>[a-z][a-z0-9_]*)=(?P<value>[^`\n]*)`")


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """The parser would let the last of two values win."""
        single = [option for option in self.params if _takes_one_value(option)]
        collecting = copy.copy(self)
        collecting.params = [_repeatable(option) if option in single else option for option in self.params]
        given = collecting.make_parser(ctx).parse_args(list(args))[0]
        for option in single if not ctx.resilient_parsing else ():
            texts = given.get(option.name or "") or ()
            if len(set(map(_meaning, texts))) > 1:
                listed = " and ".join(repr(text if isinstance(text, str) else " ".join(text)) for text in texts)
                raise UsageError(f"{option.opts[-1]} takes one value, and is given {listed}. Give it once.")
        return super().parse_args(ctx, args)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        groups: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                usual = "Arguments" if parameter.param_type_name == "argument" else "Options"
                groups.setdefault(getattr(parameter, "rich_help_panel", None) or usual, []).append(record)
        for title, records in groups.items():
            with formatter.section(title):
                formatter.write_dl(records)


def with_flags(message: str, flags: Collection[str]) -> str:
    """`message` with each keyword, such as `freeze=` or `loss="mse"`, as the one of `flags` that stands for it."""

    def spell(match: re.Match[str]) -> str:
        name, value = match["name"].replace("_", "-"), match["value"]
        spellings = [f"--no-{name}"] if value == "False" else [f"--{name}", f"--{name.removesuffix('s')}"]
        flag = next((each for each in [*spellings, f"--no-{name}"] if each in flags), None)
        if flag is None:
            return match[0]
        return flag if value in ("", "True", "False") else f"{flag} {value.strip(chr(34) + chr(39))}"

    return _KEYWORD.sub(spell, message)


def _takes_one_value(parameter: Any) -> bool:
    return parameter.param_type_name == "option" and not (parameter.multiple or parameter.is_flag or parameter.count)


def _repeatable(option: Any) -> Any:
    option = copy.copy(option)
    option.multiple = True
    return option


def _meaning(text: str | tuple[str, ...]) -> object:
    """0.1 and 1e-1 are one value."""
    if not isinstance(text, str):
        return tuple(map(_meaning, text))
    try:
        return float(text)
    except ValueError:
        return text
