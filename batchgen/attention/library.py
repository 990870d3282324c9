"""What the backends that call another package's kernels have in common."""

import contextlib
import importlib.metadata
import logging
import threading
import warnings
from collections.abc import Iterator
from types import ModuleType

log = logging.getLogger("batchgen")

_PATIENCE = 2.0  # seconds. Loading a compiled kernel takes less.


def installed_package(name: str) -> str | None:
    """The package with its version, found without importing it."""
    try:
        return f"{name} {importlib.metadata.version(name)}"
    except importlib.metadata.PackageNotFoundError:
        return None


def import_quietly(name: str) -> ModuleType:
    """NVIDIA's compiler package turns on its own deprecation warnings, and these earn dozens."""
    with warnings.catch_warnings(record=True):
        return importlib.import_module(name)


@contextlib.contextmanager
def saying_if_slow(message: str) -> Iterator[None]:
    """For a call that compiles unless the package finds the kernel in a cache of its own."""
    timer = threading.Timer(_PATIENCE, log.info, [message])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
