"""A user's program: loading it, the `llm` that it is given, and what it returns."""

import contextlib
import copy
import functools
import hashlib
import inspect
import sys
import traceback
import types
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import msgspec

from batchgen.formats.readers.source import Input
from batchgen.job.images import ImageReader
from batchgen.job.programs.engine import RowState
from batchgen.job.rows import Rows
from batchgen.protocol.errors import RequestError, UsageError, brief, shown
from batchgen.protocol.prompt import Chat
from batchgen.protocol.python_arguments import check_params
from batchgen.protocol.request import Result
from batchgen.protocol.sampling_params import NO_PARAMS, SamplingParams

Main = Callable[[Any, "RowLLM"], Awaitable[Any]]
_MODULE_NAME = "batchgen_program"
_PACKAGE = str(Path(__file__).parents[2])


class RowLLM:
    """A program's `llm`. A request that fails raises `BatchgenError`, with the failure's `code`."""

    def __init__(self, row: RowState, program: "UserProgram") -> None:
        self._row, self._flags = row, program.flags
        self._images = program.image_reader(row.request.file)
        opening = cast(Chat, row.request.prompt).messages
        self._system: str | None = opening[0]["content"] if opening else None

    async def generate(self, prompt: Any, sampling_params: SamplingParams | None = None) -> Result:
        """For one prompt, in any form that `LLM.generate` takes."""
        check_params(sampling_params)
        checked, images = self._images.from_python(prompt)
        own = {}
        if isinstance(checked, Chat):
            own = checked.options
            if isinstance(prompt, Mapping) and prompt.get("tools") == []:  # It turns --tools off.
                own["tools"] = []
        checked = self._flags.with_flags(checked, own, self._system, data={})
        # The program may change its own parameters while the call is waiting.
        params = copy.copy(sampling_params) if sampling_params else NO_PARAMS
        return await self._row.call(checked, params, images)

    async def chat(
        self, messages: Any, sampling_params: SamplingParams | None = None, **chat_options: Any
    ) -> Result:
        """For one conversation. The options are those of `LLM.chat`."""
        return await self.generate({"messages": messages, **chat_options}, sampling_params)


@dataclass(frozen=True)
class UserProgram:
    """A `RowFunction`. Its row's data is the request's `metadata`."""

    main: Main
    flags: Rows
    image_reader: Callable[[str | None], ImageReader]  # for the rows of an input file
    digest: str = ""  # of its file, if it came from one. What it returns must then be JSON.

    def __post_init__(self) -> None:
        name = getattr(self.main, "__name__", "the program")
        try:
            inspect.signature(self.main).bind("row", "llm")
        except (TypeError, ValueError):
            raise UsageError(f"{name} must be a function of two arguments: row and llm") from None
        if inspect.isasyncgenfunction(self.main):
            raise UsageError(f"{name} must not yield: return a list for several rows")
        if not inspect.iscoroutinefunction(self.main):
            raise UsageError(f"{name} must be defined with `async def`")

    async def __call__(self, row: RowState) -> Result:
        columns = dict(row.request.metadata)
        if row.request.images:  # The row is a file, or a page of one.
            columns["image"] = row.request.images[0]
        try:  # The program may change its row, but the output repeats the original.
            returned = await self.main(copy.deepcopy(columns), RowLLM(row, self))
        except (Exception, SystemExit) as error:
            raise RequestError(_described(error), "program_error") from None
        rows = _rows_in(returned)
        if self.digest:
            rows = [_changes(one, columns) for one in rows]
        return Result(id=row.request.id, usage=row.usage, rows=rows)


def _rows_in(returned: Any) -> list[dict[str, Any]]:
    rows = [] if returned is None else returned if isinstance(returned, list) else [returned]
    for row in rows:
        if not isinstance(row, Mapping):
            fault = f"must return a dict, a list of dicts or None, not {type(row).__name__}"
            raise RequestError(f"the program {fault}", "program_error")
        if wrong := [name for name in row if not isinstance(name, str)]:
            fault = f"returned the key {shown(wrong[0])}, but a column's name must be a string"
            raise RequestError(f"the program {fault}", "program_error")
    return [*map(dict, rows)]


def _changes(row: dict[str, Any], columns: Mapping[str, Any]) -> dict[str, Any]:
    """As JSON's types. What the program has only passed on keeps its type in the input."""
    try:
        changed = {
            name: cell
            for name, cell in row.items()
            if not (name in columns and type(cell) is type(columns[name]) and cell == columns[name])
        }
        return dict(msgspec.json.decode(msgspec.json.encode(changed, enc_hook=_from_numpy)))
    except (TypeError, ValueError, RecursionError) as error:
        message = f"the program returned what JSON cannot hold: {brief(error)}"
        raise RequestError(message, "program_error") from None


def _from_numpy(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"a value of type {type(value).__name__}")
    return value.tolist()


def _described(error: BaseException) -> str:
    """The exception, and the last line of the program that it passed through."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    kind = error.code if isinstance(error, RequestError) else type(error).__name__
    text = f"{kind}: {brief(error)}" if str(error) else kind
    frames = traceback.extract_tb(error.__traceback__)
    if not (outside := [one for one in frames if not one.filename.startswith(_PACKAGE + "/")]):
        return text
    last = [one for one in outside if one.filename == outside[0].filename][-1]
    return f"{text}, at {Path(last.filename).name}:{last.lineno}: {last.line}"


def load_program(flags: Rows, source_of_rows: Input) -> UserProgram:
    """--program is FILE or FILE:NAME. As with a script, the file can import its neighbours."""
    given = flags.program or ""
    file, _, name = given.rpartition(":")
    if not (file and name.isidentifier()):
        file, name = given, "main"
    path = Path(file).absolute()
    try:
        source = path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read --program {file}: {error.strerror}") from None

    module = sys.modules[_MODULE_NAME] = types.ModuleType(_MODULE_NAME)
    module.__file__ = str(path)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # last, so that a neighbour hides no library
    try:  # A cached .pyc could be stale after a quick edit, so the source is compiled.
        with contextlib.redirect_stdout(sys.stderr):
            exec(compile(source, path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise UsageError(f"cannot load --program {file}: {_described(error)}") from None
    if not hasattr(module, name):
        raise UsageError(f"{file} defines no {name}: write `async def {name}(row, llm)`")
    readers = functools.partial(ImageReader.for_file, given=source_of_rows, dpi=flags.pdf_dpi)
    digest = hashlib.sha256(source + name.encode()).hexdigest()
    return UserProgram(getattr(module, name), flags, functools.lru_cache(readers), digest)
