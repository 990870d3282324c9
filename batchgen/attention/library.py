"""What the backends that call another package's kernels have in common."""

import contextlib
import importlib.metadata
import logging
import threading
import warnings
from collections.abc import Iterator
from types import ModuleType

log = logging.getLogger("batchgen")

_SLOW_SECONDS = 2.0  # Loading an already compiled kernel takes less.


def installed_package(name: str) -> str | None:
    """The package with its version, found without importing it."""
    try:
        return f"{name} {importlib.metadata.version(name)}"
    except importlib.metadata.PackageNotFoundError:
        return None


def import_quietly(name: str) -> ModuleType:
    """Hide the deprecation warnings that NVIDIA's compiler package enables on import."""
    with warnings.catch_warnings(record=True):
        return importlib.import_module(name)


@contextlib.contextmanager
def log_if_slow(message: str) -> Iterator[None]:
    """Log `message` if the block is slow, which means that a kernel is being compiled."""
    timer = threading.Timer(_SLOW_SECONDS, log.info, [message])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
