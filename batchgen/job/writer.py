"""Write result lines. A file appears under its name only when it is whole."""

import contextlib
import fcntl
import json
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from batchgen.errors import BatchgenError
from batchgen.request import Result

# JSON allows these raw, but some programs take them for the end of a line.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


def result_line(result: Result) -> bytes:
    line: dict[str, Any] = {
        "id": result.id,
        "outputs": [
            {name: value for name, value in vars(output).items() if value or name != "token_ids"}
            for output in result.outputs
        ],
        "usage": result.usage and vars(result.usage),
        "error": result.error and vars(result.error),
    }
    if result.prompt_token_ids:
        line["prompt_token_ids"] = result.prompt_token_ids
    if result.metadata:
        line["metadata"] = result.metadata
    text = json.dumps(line, ensure_ascii=False, allow_nan=False).translate(_LINE_BREAKS)
    return text.encode(errors="replace") + b"\n"  # An error's message may quote broken text.


def partial_path(path: Path) -> Path:
    target = path.resolve()
    return target.with_name(target.name + ".partial")


@contextlib.contextmanager
def open_output(
    path: Path | None, overwrite: bool, source: Path | None
) -> Iterator[Callable[[Result], None]]:
    """`None` is stdout. `source` is the input, which must not be replaced."""
    with contextlib.ExitStack() as stack:

        def write(result: Result) -> None:
            line = memoryview(result_line(result))
            with _named_errors(path):
                while line:
                    line = line[os.write(descriptor, line) :]

        with _named_errors(path):
            if path is None:
                descriptor = sys.stdout.fileno()
            elif _is_stream(path):
                descriptor = stack.enter_context(open(path, "ab")).fileno()
            else:
                descriptor = stack.enter_context(_whole_file(path, overwrite, source))
        yield write
        with _named_errors(path):
            stack.close()


def _is_stream(path: Path) -> bool:
    """/dev/stdout is one even when the shell has pointed it at a file."""
    if path.absolute().parent in (Path("/dev"), Path("/dev/fd"), Path("/proc/self/fd")):
        return path.exists()
    return path.exists() and not path.is_file()


@contextlib.contextmanager
def _whole_file(path: Path, overwrite: bool, source: Path | None) -> Iterator[int]:
    partial = partial_path(path)
    for existing in filter(os.path.exists, (path, partial)):
        if source and source.exists() and source.samefile(existing):
            raise BatchgenError(f"{existing} is the input file: choose another output")
        if not overwrite:
            raise BatchgenError(f"{existing} exists: move it, or pass --overwrite to replace it")
    with open(partial, "ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BatchgenError(f"another process is writing {path}") from None
        try:
            file.truncate(0)
            yield file.fileno()
            os.fsync(file)
            partial.replace(path.resolve())
        except BaseException:
            if not os.fstat(file.fileno()).st_size:
                partial.unlink(missing_ok=True)
            raise


@contextlib.contextmanager
def _named_errors(path: Path | None) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise BatchgenError(f"cannot write {path or 'to stdout'}: {error.strerror}") from None
