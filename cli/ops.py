"""`devplace ops`: which operators convert."""

from fnmatch import fnmatch
from typing import Annotated

import typer

from devplace.errors import DevplaceError, suggestion

from .console import say_json, say_table
from .options import JsonOption, RulesOption


def command(
    patterns: Annotated[list[str] | None, typer.Argument(metavar="[TYPE]...", help="Operator types or globs.")] = None,
    rules: RulesOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the Caffe2 operators that convert, and those that are refused with the reason.

    \b
    Examples:
      devplace ops
      devplace ops 'Int8*' RoIAlign --json
    """
    from devplace.export.support import support_table

    table = support_table(rules or ())
    rows = [row for row in table if any(fnmatch(row.op_type.lower(), glob.lower()) for glob in patterns or ["*"])]
    if patterns and not rows:
        hint = suggestion(patterns[0], (row.op_type for row in table))
        raise DevplaceError(f"no rule matches {' or '.join(patterns)}.{hint} You can add one with --rules.")
    if as_json:
        say_json([row._asdict() for row in rows])
    else:
        cells = ((row.op_type, row.family, "converts" if row.converts else "refused", row.note) for row in rows)
        say_table(("OPERATOR", "FAMILY", "STATUS", "NOTE"), cells)
