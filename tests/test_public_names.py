"""What users may rely on. A line of public_names.txt may grow, and lines may be added; nothing may go."""

import inspect
from importlib import import_module
from pathlib import Path

import typer
from devplace.cli.app import build_app

import devplace

PINNED = Path(__file__).with_name("public_names.txt")
PACKAGES = """autodiff converting data devices distributed editing errors export graph lowering net placement runtime
    tensors tracing training training.losses""".split()
# Users receive these and do not construct them.
HANDED_OUT = """Assignment Communicator ConvertedFile Dataset Detections DeviceTensor Difference Evaluation Event
    Explanation Export KernelTable NetOutcome Node OpContext Part Prediction Progress Result Run Signature Site Step
    Summary Total Traced
    TrainState Value Verified""".split()


def parameters_of(thing):
    if not (inspect.isfunction(thing) or (inspect.isclass(thing) and not issubclass(thing, BaseException))):
        return ""
    listed = []
    for parameter in inspect.signature(thing).parameters.values():
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        listed.append(stars + parameter.name + "=" * (parameter.default is not parameter.empty))
    return f"({', '.join(listed)})"


def library_lines():
    for module in (devplace, *(import_module(f"devplace.{name}") for name in PACKAGES)):
        for name in module.__all__:
            is_bare = name in HANDED_OUT or (module is not devplace and name in devplace.__all__)
            yield f"{module.__name__}.{name}{'' if is_bare else parameters_of(getattr(module, name))}"


def command_lines(path, command):
    yield " ".join([path, *(flag for option in command.params for flag in option.opts if flag.startswith("-"))])
    for name, inner in getattr(command, "commands", {}).items():
        yield from command_lines(f"{path} {name}", inner)


def current_lines():
    return [*library_lines(), *command_lines("devplace", typer.main.get_command(build_app()))]


def test_the_public_names_are_those_that_are_pinned():
    assert current_lines() == PINNED.read_text().splitlines()
