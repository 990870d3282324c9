"""Keeps Python's garbage collector from slowing a job that makes many objects."""

import contextlib
import gc
from collections.abc import Iterator

_MANY_OBJECTS = 100_000
_WORTH_MOVING = 5000  # objects. Even so few can hold millions of tokens, which a scan would visit.


@contextlib.contextmanager
def rare_collections(objects: int = _MANY_OBJECTS) -> Iterator[None]:
    """Raise the garbage collector's threshold to this many new objects.

    A full collection also walks torch's and transformers' objects, and takes as long as many steps.
    """
    usual = gc.get_threshold()
    if not 0 < usual[0] < objects:
        yield
        return
    gc.set_threshold(objects)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


@contextlib.contextmanager
def making_lasting_objects() -> Iterator[None]:
    """Move the many acyclic results made in this block to the collector's oldest generation.

    Scanning them once in each generation can take a third of a job's host time.
    """
    with rare_collections(10 * _MANY_OBJECTS):
        yield
        # Python 3.12 freezes a few hundred objects itself. More mean the caller froze its own.
        if gc.get_count()[0] > _WORTH_MOVING and gc.get_freeze_count() < 1000:
            gc.freeze()
            gc.unfreeze()
