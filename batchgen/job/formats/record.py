"""What every format yields, and the limits on one."""

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from batchgen.data.errors import RequestError

LONGEST = 64 * 2**20  # characters
DEEPEST = 100  # levels of nesting


class Record(NamedTuple):
    line: int | None  # where it starts, as an editor counts; in Parquet, its row
    read: Callable[[], Any]  # Gives its value or raises `RequestError`. Counting needs neither.
    size: int = 0
    start: str = ""  # of a JSON record's text

    @classmethod
    def holding(cls, line: int | None, value: Any, size: int = 0) -> "Record":
        return cls(line, lambda: value, size)

    @classmethod
    def broken(cls, line: int, message: str, code: str) -> "Record":
        def fail() -> NoReturn:
            raise RequestError(message, code)

        return cls(line, fail)

    @classmethod
    def too_large(cls, line: int) -> "Record":
        return cls.broken(line, f"the request is over {LONGEST // 2**20} MiB", "line_too_long")


class Row(dict[str, Any]):
    """A table's row. Its columns are found in any letter case, and are never sampling fields."""
