"""Find the plugins that are installed. Listing them imports none of them, and no torch."""

import importlib.metadata
import inspect
import logging
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Generic, TypeVar

from batchgen.protocol.errors import BatchgenError, brief

log = logging.getLogger("batchgen")

Kind = TypeVar("Kind")

PLATFORMS, BACKENDS = "batchgen.platforms", "batchgen.attention_backends"
FAULTS = (Exception, SystemExit)  # A vendor's library may end the process if it finds no driver.


@dataclass(frozen=True, order=True)
class PluginEntry:
    group: str
    name: str
    package: str  # with its version
    target: str  # module:Class


@dataclass(frozen=True)
class Plugin(Generic[Kind]):
    package: str
    loaded: type[Kind] | None = None
    fault: str | None = None  # why it was not loaded


def installed() -> list[PluginEntry]:
    entries: list[PluginEntry] = []
    seen: set[str] = set()
    for found in importlib.metadata.distributions():
        try:
            points = [p for p in found.entry_points if p.group in (PLATFORMS, BACKENDS)]
        except Exception as error:  # One package's damaged list must not hide the others'.
            log.warning("The entry points of %s cannot be read: %s", found.name, brief(error))
            continue
        # Of two copies of a package, Python imports the one that comes first on its path.
        if points and found.name not in seen:
            seen.add(found.name)
            package = f"{found.name} {found.version}"
            entries += [PluginEntry(p.group, p.name, package, p.value) for p in points]
    return sorted(entries)


def load(
    group: str, base: type[Kind], reserved: Collection[str], probe: Callable[[type[Kind]], object]
) -> dict[str, Plugin[Kind]]:
    """Import a group's plugins. One is broken if `probe` raises, and each broken one is logged."""
    entries = [entry for entry in installed() if entry.group == group]
    plugins: dict[str, Plugin[Kind]] = {}
    for entry in entries:
        fault = _name_fault(entry, entries, reserved)
        if fault is None:
            try:
                loaded = _imported(entry, base)
                probe(loaded)
            except FAULTS as error:
                fault = explained(error)
            else:
                plugins[entry.name] = Plugin(entry.package, loaded)
                continue
        log.warning("Skipping plugin %s of %s: %s", entry.name, entry.package, fault)
        if entry.name not in reserved:
            plugins[entry.name] = Plugin(entry.package, fault=fault)
    return plugins


def explained(error: BaseException) -> str:
    """A plugin raises `BatchgenError` on purpose. Any other error is named by its type."""
    if isinstance(error, BatchgenError):
        return str(error)
    return f"{type(error).__name__}: {brief(error)}"


def _name_fault(
    entry: PluginEntry, entries: list[PluginEntry], reserved: Collection[str]
) -> str | None:
    if entry.name in reserved:
        return "the name is one of batchgen's own"
    if not re.fullmatch(r"[\w.-]+", entry.name):
        return "a name may hold only letters, digits, '_', '.' and '-'"
    # If two packages claim a name, skip both: their order depends on how they were installed.
    rivals = [other.package for other in entries if other.name == entry.name and other is not entry]
    return f"{', '.join(rivals)} claims the same name" if rivals else None


def _imported(entry: PluginEntry, base: type[Kind]) -> type[Kind]:
    loaded = importlib.metadata.EntryPoint(entry.name, entry.target, entry.group).load()
    if not (isinstance(loaded, type) and issubclass(loaded, base)):
        raise TypeError(f"{entry.target} is not a subclass of batchgen.plugins.{base.__name__}")
    if inspect.isabstract(loaded):
        missing = ", ".join(sorted(vars(loaded)["__abstractmethods__"]))
        raise TypeError(f"{entry.target} does not define {missing}")
    return loaded
