"""Run a generator in a new Python process.

Such a process starts as cold as a user's job does, keeps an engine's global settings to itself,
and gives back all of its memory when it ends.
"""

import contextlib
import logging
import logging.handlers
import os
import pickle
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from typing import IO, Any, TypeVar

from batchgen.protocol.errors import BatchgenError

T = TypeVar("T")
log = logging.getLogger("batchgen")


def in_new_process(name: str, work: Callable[..., Iterator[T]], *arguments: Any) -> Iterator[T]:
    """Yield what `work(*arguments)` yields there. Its log and its `BatchgenError` come here too.

    What else it prints shows with `--verbose`, or if it fails.
    """
    verbose = log.isEnabledFor(logging.DEBUG)
    with tempfile.TemporaryFile() as task, tempfile.TemporaryFile() as printed:
        pickle.dump((log.getEffectiveLevel(), work, arguments), task)
        task.seek(0)
        reading, writing = os.pipe()
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(writing)],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            stdin=task,
            stdout=2 if verbose else printed,
            stderr=subprocess.STDOUT,
            pass_fds=[writing],
        )
        os.close(writing)
        try:
            with open(reading, "rb") as pipe, contextlib.suppress(EOFError):
                while not isinstance(message := pickle.load(pipe), StopIteration):
                    if isinstance(message, logging.LogRecord):
                        log.handle(message)
                    elif isinstance(message, BatchgenError):
                        raise message
                    else:
                        yield message
                return
        except BaseException:
            process.terminate()
            raise
        finally:
            process.wait()
        printed.seek(0)
        last = "\n".join(printed.read().decode(errors="replace").splitlines()[-20:])
        raise BatchgenError(f"{name} ended with status {process.returncode}\n{last}".strip())


class _Sender:
    """The new process's end of the pipe, with the one method that `QueueHandler` needs."""

    def __init__(self, pipe: IO[bytes]) -> None:
        self._pipe, self._lock = pipe, threading.Lock()

    def put_nowait(self, message: object) -> None:
        with self._lock:
            pickle.dump(message, self._pipe)
            self._pipe.flush()


def _serve(pipe: IO[bytes]) -> None:
    level, work, arguments = pickle.load(sys.stdin.buffer)
    sender: Any = _Sender(pipe)
    handler = logging.handlers.QueueHandler(sender)
    log.setLevel(level)
    log.addHandler(handler)
    try:
        for message in work(*arguments):
            sender.put_nowait(message)
        sender.put_nowait(StopIteration())
    except BatchgenError as error:
        sender.put_nowait(error)
    finally:
        log.removeHandler(handler)


if __name__ == "__main__":
    with open(int(sys.argv[1]), "wb") as _pipe:
        _serve(_pipe)
