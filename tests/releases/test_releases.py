"""What was written against a release goes on working. `tools/record_release.py` records each."""

import dataclasses
import inspect
import json
import pkgutil
from pathlib import Path

import pytest

from tests.support.examples import ROOT, run_examples
from tools.record_release import examples, parameters

HERE = Path(__file__).parent


def is_still_a_page(release_page):
    """Then the test of today's docs runs these very examples."""
    page = ROOT / ("README.md" if release_page.stem == "README" else f"docs/{release_page.stem}.md")
    then = examples(release_page)
    return page.exists() and examples(page)[: len(then)] == then


@pytest.mark.parametrize(
    "page",
    [page for page in sorted(HERE.glob("*/examples/*.txt")) if not is_still_a_page(page)],
    ids=lambda page: f"{page.parents[1].name}/{page.stem}",
)
def test_its_examples_run(page, tmp_path):
    run_examples(page, tmp_path)


def takes_every_call_of(then, now):
    (positional, named), (positional_now, named_now) = (
        (a.split(), b.split()) for a, _, b in (x.partition("*") for x in (then, now))
    )
    old, new = ({word.strip("*=") for word in words} for words in (positional + named, positional_now + named_now))
    keeps_order = [x.rstrip("=") for x in positional_now[: len(positional)]] == [x.rstrip("=") for x in positional]
    required = {word for word in now.split() if word.isidentifier()}
    return keeps_order and (old <= new or "**" in now) and required <= set(then.split())


@pytest.mark.parametrize("recorded", sorted(HERE.glob("*/signatures.json")), ids=lambda path: path.parent.name)
def test_its_calls_and_attributes_are_there(recorded):
    broken = {}
    for name, then in json.loads(recorded.read_text()).items():
        owner, _, key = name.rpartition(".")
        owner = pkgutil.resolve_name(owner)
        fields = [each.name for each in dataclasses.fields(owner)] if dataclasses.is_dataclass(owner) else []
        member = inspect.getattr_static(owner, key, None) if inspect.isclass(owner) else getattr(owner, key, None)
        if member is None and key not in fields:
            broken[name] = "is gone"
        elif then is not None and not takes_every_call_of(then, now := parameters(getattr(member, "__func__", member))):
            broken[name] = f"took {then}, and takes {now}"
    assert broken == {}


def test_a_changed_signature_is_noticed():
    assert takes_every_call_of("a b= * c=", "a b= d= * e= c=")
    for now in ("b= a= * c=", "a b * c=", "a * b= c=", "a b=", "a b= * c= d"):
        assert not takes_every_call_of("a b= * c=", now), now
