"""The rows that `LLM.map` takes and gives, which are those of `--program` with no files."""

import dataclasses
from collections import Counter
from collections.abc import Mapping
from typing import Any

from batchgen.formats.fields import checked_id
from batchgen.formats.writers.derived import TableLayout
from batchgen.formats.writers.flat import COUNTS, Entry, flat_objects
from batchgen.formats.writers.results import outcome_of
from batchgen.protocol.errors import UsageError, shown
from batchgen.protocol.prompt import Chat
from batchgen.protocol.request import Request, Result

_LAYOUT = TableLayout()


def row_requests(rows: Any) -> list[Request]:
    """As in a file, a row is known by its `id` or else its position, and its noise follows that."""
    if hasattr(rows, "to_pylist"):
        rows = rows.to_pylist()
    elif hasattr(rows, "iloc"):
        rows = rows.to_dict("records")
    requests, seen = [], Counter[str]()
    for position, row in enumerate(rows):
        if not (isinstance(row, Mapping) and all(isinstance(name, str) for name in row)):
            raise UsageError(f"each row must be a dict by column name, not {shown(row)}")
        identity = checked_id(row.get("id"))
        identity = position if identity is None else identity
        requests.append(
            Request(identity, Chat([]), occurrence=seen[str(identity)], metadata={**row})
        )
        seen[str(identity)] += 1
    return requests


def output_rows(result: Result) -> list[dict[str, Any]]:
    outcome = outcome_of(dataclasses.replace(result, rows=None))
    return [
        row
        for added in ([{}] if result.rows is None else result.rows)
        for row in flat_objects(Entry(result.id, result.metadata | added, outcome, COUNTS), _LAYOUT)
    ]
