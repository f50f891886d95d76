"""What users may rely on, read from the code. As a program, it writes tests/public_names.txt and docs/reference.md.

    make reference

A name is public if a package's `__all__` has it. A member of its class is public if it has a docstring.
"""

import ast
import inspect
import re
import textwrap
from functools import cached_property
from importlib import import_module
from itertools import pairwise
from pathlib import Path

import typer
from devplace.cli.app import build_app

import devplace

ROOT = Path(__file__).resolve().parents[1]
PINNED, REFERENCE = ROOT / "tests" / "public_names.txt", ROOT / "docs" / "reference.md"
PACKAGES = """autodiff checking converting data devices distributed editing errors export graph lowering net placement
    runtime tensors tracing training training.losses""".split()
# Users receive these and do not construct them.
HANDED_OUT = """Assignment Communicator ConvertedFile Dataset Detections DeviceTensor Difference Evaluation Event
    Explanation Export Finding KernelTable NetOutcome Node OpContext Part Prediction Progress Result Run Signature Site
    Step Summary Total Traced TrainState Value Verified""".split()
INTERNAL = "Internal to devplace"
SECTIONS = {
    "Args": "Arguments",
    "Attributes": "Attributes",
    "Returns": "Returns",
    "Yields": "Yields",
    "Raises": "Raises",
}


def public_names():
    """Each with its module, and whether it stands under `devplace` too."""
    for module in (devplace, *(import_module(f"devplace.{name}") for name in PACKAGES)):
        for name in module.__all__:
            yield module, name, module is not devplace and getattr(devplace, name, None) is getattr(module, name)


def members_of(kind):
    """Its public methods and properties, also those that it inherits from our other classes."""
    found = {}
    for base in reversed(kind.__mro__) if inspect.isclass(kind) else ():
        for name, member in vars(base).items() if base.__module__.startswith("devplace") else ():
            function = getattr(member, "__func__", member)
            if inspect.isfunction(function) or isinstance(member, property | cached_property):
                text = function.__doc__ or INTERNAL
                if (name == "__call__" or not name.startswith("_")) and not text.startswith(INTERNAL):
                    found[name] = function
    return found


def parameters_of(thing, *, in_full=False):
    if not (inspect.isfunction(thing) or (inspect.isclass(thing) and not issubclass(thing, BaseException))):
        return ""
    listed = []
    for parameter in inspect.signature(thing).parameters.values():
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        if in_full and parameter.kind == parameter.KEYWORD_ONLY and not any(x.startswith("*") for x in listed):
            listed.append("*")
        default = "" if parameter.default is parameter.empty else "=" + (_shown(parameter.default) if in_full else "")
        listed += [] if parameter.name in ("self", "cls") else [stars + parameter.name + default]
    return f"({', '.join(listed)})"


def pinned_lines():
    for module, name, is_repeated in public_names():
        thing = getattr(module, name)
        yield f"{module.__name__}.{name}{'' if is_repeated or name in HANDED_OUT else parameters_of(thing)}"
        for member, function in () if is_repeated else members_of(thing).items():
            yield f"{module.__name__}.{name}.{member}{parameters_of(function)}"
    yield from _command_lines("devplace", typer.main.get_command(build_app()))


def reference():
    parts = [
        "# Reference",
        "Every public function and class, with its arguments, results and errors. `make reference` writes this page "
        "from the docstrings. For the commands, see `devplace COMMAND --help`.",
    ]
    heading = None
    for module, name, is_repeated in public_names():
        thing = getattr(module, name)
        if module is not heading:
            parts += [f"## {(heading := module).__name__}", module.__doc__]
        if is_repeated:
            continue
        parts.append(f"### {name}")
        if inspect.isfunction(thing) or inspect.isclass(thing):
            call = "" if name in HANDED_OUT else parameters_of(thing, in_full=True)
            parts += [f"`{module.__name__}.{name}{call}`", *_markdown(thing.__doc__), _fields(thing)]
        else:
            parts.append(f"`{module.__name__}.{name}` is {_kind_of(thing)}.")
        for member, function in members_of(thing).items():
            parts += [f"#### `{name}.{member}{parameters_of(function, in_full=True)}`", *_markdown(function.__doc__)]
    return "\n\n".join(filter(None, parts)) + "\n"


def _kind_of(thing):
    if hasattr(thing, "kind") and hasattr(thing, "resolve"):
        return f"the [registry](plugins.md) of each {thing.kind}"
    return (
        f"a `{type(thing).__name__}`"
        if type(thing).__module__ in ("builtins",) or "devplace" in type(thing).__module__
        else "a type"
    )


def _shown(default):
    text = repr(default)
    return "..." if len(text) > 30 or "<" in text else text


def _markdown(docstring):
    text, *sections = re.split(rf"^({'|'.join(SECTIONS)}):$", inspect.cleandoc(docstring or ""), flags=re.MULTILINE)
    yield text.strip()
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        entries = [" ".join(entry.split()) for entry in re.split(r"\n(?=\S)", textwrap.dedent(body).strip())]
        if title in ("Returns", "Yields"):
            yield f"**{title}:** {' '.join(entries)}"
        else:
            yield f"**{SECTIONS[title]}:**\n\n" + "\n".join(
                re.sub(r"^([^:]+):", r"- `\1`:", entry) for entry in entries
            )


def _fields(thing):
    """The attributes that a class declares with a docstring below them."""
    if not inspect.isclass(thing):
        return ""
    body = ast.parse(textwrap.dedent(inspect.getsource(thing))).body[0].body
    return "\n".join(
        f"- `{field.target.id}`: {' '.join(text.value.value.split())}"
        for field, text in pairwise(body)
        if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr) and isinstance(text.value, ast.Constant)
    )


def _command_lines(path, command):
    yield " ".join([path, *(flag for option in command.params for flag in option.opts if flag.startswith("-"))])
    for name, inner in getattr(command, "commands", {}).items():
        yield from _command_lines(f"{path} {name}", inner)


if __name__ == "__main__":
    PINNED.write_text("\n".join(pinned_lines()) + "\n")
    REFERENCE.write_text(reference())
