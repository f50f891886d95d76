"""The one registry type, behind rules, passes, backends, optimizers and strategies."""

import sys
import threading
from collections.abc import Callable, Iterator
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Generic, TypeVar, cast

from devplace.arguments import require
from devplace.errors import DevplaceError, PluginError, suggestion

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

T = TypeVar("T")
Entry = TypeVar("Entry")


class Registry(Generic[T]):
    """Named entries of one kind. A name can be taken once, and a plugin is imported when first asked for."""

    def __init__(self, kind: str, entry_point_group: str | None = None) -> None:
        self.kind = kind
        self._group = entry_point_group
        self._entries: dict[str, T] = {}
        self._unloaded: dict[str, EntryPoint] = {}
        self._lock = threading.RLock()

    def add(self, name: str, entry: T) -> None:
        with self._lock:
            if name in self._entries:
                raise PluginError(f"the {self.kind} {name!r} is already registered. Give yours another name.")
            self._entries[name] = entry

    def register(self, *names: str) -> Callable[[Entry], Entry]:
        """A decorator that adds its subject under each of `names`."""

        def decorate(entry: Entry) -> Entry:
            for name in names:
                self.add(name, cast(T, entry))
            return entry

        return decorate

    def get(self, name: str) -> T | None:
        """The entry, or None. Safe for names that come from a file: only installed plugins are imported."""
        with self._lock:
            self._discover()
            if plugin := self._unloaded.get(name):
                if name not in self._entries:
                    loaded = self._load(plugin.value)
                    # The plugin's module may have registered it on import.
                    self._entries.setdefault(name, loaded)
                del self._unloaded[name]
            return self._entries.get(name)

    def resolve(self, reference: str) -> T:
        """The entry with this name, or the object at `module:attribute`. For what the user typed, never a file."""
        require(f"the {self.kind}", reference, str, "its name, or module:attribute")
        if ":" not in reference:
            return self[reference]
        # A module beside the user's data is found too, after all that are installed.
        if (here := str(Path.cwd())) not in sys.path:
            sys.path.append(here)
        return self._load(reference)

    def __getitem__(self, name: str) -> T:
        entry = self.get(name)
        if entry is None:
            hint = suggestion(name, self) or f" Choose one of: {', '.join(self)}."
            raise PluginError(f"there is no {self.kind} named {name!r}.{hint}")
        return entry

    def __contains__(self, name: object) -> bool:
        with self._lock:
            self._discover()
            return name in self._entries or name in self._unloaded

    def __iter__(self) -> Iterator[str]:
        with self._lock:
            self._discover()
            return iter(sorted({*self._entries, *self._unloaded}))

    def _discover(self) -> None:
        if self._group is None:
            return
        from importlib.metadata import entry_points

        found: dict[str, EntryPoint] = {}
        for plugin in entry_points(group=self._group):
            taken = self._entries.get(plugin.name)
            clashes = taken is not None and self._load(plugin.value) is not taken
            if clashes or found.setdefault(plugin.name, plugin).value != plugin.value:
                raise PluginError(
                    f"the plugin {plugin.value} takes the name {plugin.name!r}, which another {self.kind} has. "
                    "Uninstall it or rename its entry point."
                )
        self._unloaded, self._group = found, None

    def _load(self, reference: str) -> T:
        module, _, path = reference.partition(":")
        try:
            found: object = import_module(module)
            for attribute in filter(None, path.split(".")):
                found = getattr(found, attribute)
        except DevplaceError:
            raise
        except Exception as error:
            raise PluginError(
                f"cannot load the {self.kind} {reference}: {type(error).__name__}: {error}. "
                "Check the name, and that its module is installed or on PYTHONPATH."
            ) from error
        return cast(T, found)
