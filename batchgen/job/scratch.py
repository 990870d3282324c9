"""Tables with an entry for every line of a job, in bounded memory."""

import sqlite3
from typing import Any

from batchgen.data.errors import BatchgenError


class _Scratch(sqlite3.Connection):
    def execute(self, *query: Any) -> sqlite3.Cursor:
        try:
            return super().execute(*query)
        except sqlite3.OperationalError as error:
            raise BatchgenError(f"cannot write a temporary file ({error}): set TMPDIR") from None

    def __del__(self) -> None:
        self.close()


def scratch_table(definition: str) -> sqlite3.Connection:
    """SQLite keeps the table in memory while it is small, and then in a nameless temporary file."""
    database = sqlite3.connect("", factory=_Scratch, check_same_thread=False)
    database.execute("PRAGMA journal_mode = OFF")
    database.execute("PRAGMA cache_size = -32000")  # KiB
    database.execute(f"CREATE TABLE {definition} WITHOUT ROWID")
    return database
