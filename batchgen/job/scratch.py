"""Tables with an entry for every line of a job, in bounded memory."""

import sqlite3


class _Scratch(sqlite3.Connection):
    def __del__(self) -> None:
        self.close()


def scratch_table(definition: str) -> sqlite3.Connection:
    """SQLite keeps the table in memory while it is small, and then in a nameless temporary file."""
    database = sqlite3.connect("", factory=_Scratch, check_same_thread=False)
    database.execute("PRAGMA journal_mode = OFF")
    database.execute("PRAGMA cache_size = -32000")  # KiB
    database.execute(f"CREATE TABLE {definition} WITHOUT ROWID")
    return database
