"""How a command ends: one line on stderr, and an exit status."""

import contextlib
import signal
import sys
from collections.abc import Iterator
from typing import NoReturn

import typer

from batchgen.data.errors import BatchgenError, UsageError

FAILED, WRONG_USAGE, SOME_LINES_FAILED = 1, 2, 3


class _Terminated(KeyboardInterrupt):
    pass


def _terminate(number: int, frame: object) -> NoReturn:
    raise _Terminated


@contextlib.contextmanager
def reported() -> Iterator[None]:
    """Turn expected failures into their exit status. Anything else is a bug, with a traceback."""
    before = signal.signal(signal.SIGTERM, _terminate)
    try:
        yield
    except BatchgenError as error:
        print(f"Error: {error}", file=sys.stderr)
        raise typer.Exit(WRONG_USAGE if isinstance(error, UsageError) else FAILED) from None
    except BrokenPipeError:  # The reader has what it wanted, as with `| head`.
        raise typer.Exit(128 + signal.SIGPIPE) from None
    except KeyboardInterrupt as error:
        number = signal.SIGTERM if isinstance(error, _Terminated) else signal.SIGINT
        print(f"Stopped by {number.name}.", file=sys.stderr)
        raise typer.Exit(128 + number) from None
    finally:
        signal.signal(signal.SIGTERM, before)
