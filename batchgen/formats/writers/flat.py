"""Flat rows: one for each output, with the input's columns first. docs/output.md lists the rest.

    {"id": "q1", "outputs": [{"text": "4", ...}, {"text": "Four", ...}], "metadata": {"answer": 4}}

    id  prompt   answer  response  finish_reason  error  output_index
    q1  2 + 2 =  4       4         stop                  0
    q1  2 + 2 =  4       Four      stop                  1

All columns from `response` on belong to the result. Readers split a row there.
"""

import itertools
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, fields
from types import NoneType
from typing import Any, Literal, NamedTuple, get_args, get_origin

from batchgen.formats.readers.arrow import row_at
from batchgen.protocol.errors import RequestError
from batchgen.protocol.request import Output, Result


class ResultColumn(NamedTuple):
    kind: Any = str  # the Python type of its cells
    asked_by: tuple[str, ...] = ()  # options that add the column even if every request fails

    @property
    def is_text(self) -> bool:
        """CSV holds the cells of other columns as JSON."""
        return self.kind is str or get_origin(self.kind) is Literal


def without_none(kind: Any) -> Any:
    """`X` for `X | None`."""
    return get_args(kind)[0] if NoneType in get_args(kind) else kind


def _optional_columns(part: Any) -> dict[str, ResultColumn]:
    return {
        field.name: ResultColumn(without_none(field.type), field.metadata["asked_by"])
        for field in fields(part)
        if "asked_by" in field.metadata
    }


ALWAYS = ("response", "finish_reason", "error")
_PER_REQUEST = _optional_columns(Result)  # repeated in the row of each output
RESULT_COLUMNS = {  # in a table's order
    **dict.fromkeys(ALWAYS, ResultColumn()),
    "output_index": ResultColumn(int),
    **_optional_columns(Output),
    **_PER_REQUEST,
    "truncated_tokens": ResultColumn(int, ("truncate",)),
    "id": ResultColumn(),
}
_COLUMN_OPTIONS = {option for column in RESULT_COLUMNS.values() for option in column.asked_by}
_RANK = {name: rank for rank, name in enumerate(RESULT_COLUMNS)}


class ArrowRow(NamedTuple):
    """A row of Parquet or Arrow input, left in its batch so that it keeps its types."""

    batch: Any
    number: int
    size: int  # in bytes


Columns = dict[str, Any] | ArrowRow


@dataclass(slots=True)
class Entry:
    """One request's input and result, in the form that every format is written from."""

    id: str | int
    columns: Columns
    outcome: dict[str, Any]  # as `outcome_of` gives it
    asked: Collection[str] = ()  # columns that its rows have even if it failed
    line: int | None = None  # of the output that it was read back from
    id_column: str = "id"  # Any other column is the user's data.


def as_dict(columns: Columns) -> dict[str, Any]:
    if isinstance(columns, dict):
        return columns
    try:
        return row_at(columns.batch, columns.number)
    except RequestError:  # The request has failed with this error, so its result reports it.
        return {}


def asked_by(options: Mapping[str, Any]) -> list[str]:
    """The columns that these flags and sampling fields ask for."""
    is_on = {
        name
        for name in options.keys() & _COLUMN_OPTIONS
        if (value := options[name]) is not None
        and value is not False
        and value not in ("none", (), [])
    }
    asked = [name for name, column in RESULT_COLUMNS.items() if is_on.intersection(column.asked_by)]
    return ["output_index", *asked] if options.get("n", 1) > 1 else asked


def in_order(names: Iterable[str]) -> list[str]:
    return sorted({*ALWAYS, *names}, key=lambda name: (_RANK.get(name, len(_RANK)), name))


def result_names(entry: Entry) -> list[str]:
    outputs = entry.outcome["outputs"]
    names = {*entry.asked, *entry.outcome, *itertools.chain.from_iterable(outputs)}
    if len(outputs) > 1:
        names.add("output_index")
    return in_order(names - {"outputs", "usage", "text"})


def result_cells(entry: Entry) -> list[dict[str, Any]]:
    """The result columns of each row. A request with no outputs still has a row."""
    outcome = entry.outcome
    shared = outcome | {"error": _error_text(outcome["error"])}
    if usage := outcome["usage"]:
        shared["truncated_tokens"] = usage.get("truncated_tokens", 0)
    del shared["outputs"], shared["usage"]
    return [
        {**shared, **output, "response": output.get("text"), "output_index": index}
        for index, output in enumerate(outcome["outputs"] or [{}])
    ]


def outcome_from(rows: list[dict[str, Any]]) -> dict[str, Any]:
    """The reverse of `result_cells`. Token counts are not among the columns, so they are lost."""
    first = rows[0]
    code, _, message = str(first.get("error") or "").partition(": ")
    truncated = first.get("truncated_tokens")
    others = {*ALWAYS, *_PER_REQUEST, "output_index", "truncated_tokens", "id"}
    outputs = [
        {"text": row["response"], "finish_reason": row["finish_reason"]}
        | {name: cell for name, cell in row.items() if cell is not None and name not in others}
        for row in rows
        if row["finish_reason"]
    ]
    return {
        "outputs": outputs,
        "usage": None if truncated is None else {"truncated_tokens": truncated},
        "error": {"code": code, "message": message, "line": None} if code else None,
        **{name: first[name] for name in _PER_REQUEST if first.get(name) is not None},
    }


def _error_text(error: dict[str, Any] | None) -> str | None:
    if not error:
        return None
    place = ", ".join(
        filter(None, [error.get("file"), error.get("line") and f"line {error['line']}"])
    )
    return f"{error['code']}: {error.get('message', '')}" + (place and f" ({place})")


def new_names(inputs: Collection[str], results: Iterable[str]) -> dict[str, str]:
    """Renames input columns that clash with a result column: `response` becomes `response_1`.

    Names that differ only in case clash too, since many table readers ignore case.
    """
    ours, renamed = set(results), {}
    if clashes := [name for name in inputs if name.casefold() in ours]:
        taken = {name.casefold() for name in inputs}
        for name in clashes:
            numbered = (f"{name}_{number}" for number in itertools.count(1))
            renamed[name] = next(new for new in numbered if new.casefold() not in taken)
            taken.add(renamed[name].casefold())
    return renamed


def flat_objects(entry: Entry) -> Iterable[dict[str, Any]]:
    """Rows for JSON Lines, where each request has just its own columns."""
    columns, names = as_dict(entry.columns), result_names(entry)
    if renamed := new_names(columns, names):
        columns = {renamed.get(name, name): cell for name, cell in columns.items()}
    return (columns | {name: cells.get(name) for name in names} for cells in result_cells(entry))
