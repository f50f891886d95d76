"""What users may rely on. A line of public_names.txt may grow, and lines may be added; nothing may go."""

import re
from pathlib import Path

import pytest

from tools.public_api import PINNED, REFERENCE, pinned_lines, reference


def parsed(lines):
    """Each name or command, with its parameters or flags."""
    matches = (re.fullmatch(r"(devplace(?:[.\w]+|(?: [a-z]+)*))[( ]?(.*?)\)?", line) for line in lines)
    return {match[1]: re.findall(r"[^ ,]+", match[2]) for match in matches}


def test_the_public_names_are_those_that_are_pinned():
    assert list(pinned_lines()) == PINNED.read_text().splitlines(), "run `make reference` if the change is meant"


def test_the_reference_is_that_of_the_code():
    assert reference() == REFERENCE.read_text(), "run `make reference`"


@pytest.mark.parametrize(
    "release",
    sorted(Path(__file__).with_name("releases").glob("*/public_names.txt")),
    ids=lambda path: path.parent.name,
)
def test_nothing_of_a_release_has_gone(release):
    now = parsed(PINNED.read_text().splitlines())
    for name, parameters in parsed(release.read_text().splitlines()).items():
        kept = [each for each in now[name] if each in parameters or each.removesuffix("=") in parameters]
        assert len(kept) == len(parameters), name
        required = {each for each in now[name] if re.fullmatch(r"\w+", each)}
        assert required <= set(parameters) or not parameters, name
