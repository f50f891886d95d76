import sys

import pytest

from devplace.errors import PluginError
from devplace.registry import Registry
from tests.support.formats import written


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    """Installs the module `some_plugin`, with these entry points."""

    def install(*entries):
        written(tmp_path / "some_plugin.py", "good = 'loaded'\n")
        written(tmp_path / "some_plugin-1.dist-info" / "METADATA", "Name: some-plugin\nVersion: 1\n")
        written(tmp_path / "some_plugin-1.dist-info" / "entry_points.txt", "\n".join(["[test.things]", *entries]))
        monkeypatch.syspath_prepend(tmp_path)
        return Registry("thing", "test.things")

    yield install
    sys.modules.pop("some_plugin", None)


def test_a_name_is_taken_once():
    things = Registry("thing")
    assert things.register("b", "a")(len) is len
    assert (list(things), things["a"], things.get("c")) == (["a", "b"], len, None)
    with pytest.raises(PluginError, match="already registered"):
        things.add("a", abs)


@pytest.mark.parametrize(("name", "hint"), [("adan", "Did you mean 'adam'"), ("x", "Choose one of: adam")])
def test_an_unknown_name_gets_a_hint(name, hint):
    things = Registry("thing")
    things.add("adam", 1)
    with pytest.raises(PluginError, match=hint):
        things[name]


def test_a_plugin_is_imported_when_first_asked_for(plugin):
    things = plugin("good = some_plugin:good")
    assert "good" in things
    assert "some_plugin" not in sys.modules
    assert things["good"] == "loaded"


def test_a_broken_plugin_spoils_only_itself(plugin):
    things = plugin("good = some_plugin:good", "bad = some_plugin:absent")
    with pytest.raises(PluginError, match="cannot load the thing some_plugin:absent"):
        things["bad"]
    assert things["good"] == "loaded"


def test_a_plugin_cannot_take_a_built_in_name(plugin):
    things = plugin("good = some_plugin:good")
    things.add("good", "built in")
    with pytest.raises(PluginError, match="takes the name 'good'"):
        things["good"]


def test_only_resolve_imports_by_reference(plugin):
    things = plugin()
    assert things.get("some_plugin:good") is None
    assert "some_plugin" not in sys.modules
    assert things.resolve("some_plugin:good") == "loaded"
