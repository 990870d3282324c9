"""Flat rows: one for each output, with the input's columns first. docs/output.md lists the rest.

    {"id": "q1", "outputs": [{"text": "4", ...}, {"text": "Four", ...}], "metadata": {"answer": 4}}

    id  prompt   answer  response  finish_reason  error  output_index  prompt_tokens  ...
    q1  2 + 2 =  4       4         stop                  0             5
    q1  2 + 2 =  4       Four      stop                  1             5

A table may have no manifest, so readers split a row by position. The result begins with the column
before `finish_reason`, whatever its name, or with `error` if nothing was generated. It ends with
the token counts, which release 0.3.0 did not write. Any later columns are derived from it.
"""

import itertools
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, fields
from types import NoneType
from typing import Any, Literal, NamedTuple, get_args, get_origin

from batchgen.formats.readers.arrow import row_at
from batchgen.formats.writers.derived import TableLayout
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


GENERATED = ("response", "finish_reason")
COUNTS = ("prompt_tokens", "completion_tokens")
DERIVED = "derived:"  # begins the key of a derived column, which may have a result column's name
_INSTEAD_OF_GENERATING = {"score_choices", "score_continuation"}
_PER_REQUEST = _optional_columns(Result) | {  # repeated in the row of each output
    "embedding": ResultColumn(list[float]),
    "embeddings": ResultColumn(list[list[float]]),  # of a /v1/embeddings line with several inputs
}
RESULT_COLUMNS = {  # in a table's order
    **dict.fromkeys((*GENERATED, "error"), ResultColumn()),
    "output_index": ResultColumn(int),
    **_optional_columns(Output),
    **_PER_REQUEST,
    "truncated_tokens": ResultColumn(int, ("truncate",)),
    "id": ResultColumn(),
    **dict.fromkeys(COUNTS, ResultColumn(int)),
}
_COLUMN_OPTIONS = {option for column in RESULT_COLUMNS.values() for option in column.asked_by}
_RANK = {name: rank for rank, name in enumerate(RESULT_COLUMNS)}
_USAGE = (*COUNTS, "truncated_tokens")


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
    added: dict[str, Any] | None = None  # by a program, to `columns` or in place of some


def as_dict(columns: Columns) -> dict[str, Any]:
    if isinstance(columns, dict):
        return columns
    try:
        return row_at(columns.batch, columns.number)
    except RequestError:  # The request has failed with this error, so its result reports it.
        return {}


def asked_by(options: Mapping[str, Any], layout: TableLayout) -> list[str]:
    """The columns that these flags and sampling fields ask for."""
    if options.get("program"):
        return [*COUNTS]
    is_on = {
        name
        for name in options.keys() & _COLUMN_OPTIONS
        if (value := options[name]) is not None
        and value is not False
        and value not in ("none", (), [])
    }
    asked = [name for name, column in RESULT_COLUMNS.items() if is_on.intersection(column.asked_by)]
    if not is_on & _INSTEAD_OF_GENERATING:
        asked += layout.pooled_columns or GENERATED
    return [*asked, *COUNTS] + ["output_index"] * (options.get("n", 1) > 1)


def in_order(names: Iterable[str], layout: TableLayout) -> list[str]:
    """The keys of the result columns. One that batchgen does not know goes before the counts."""
    names = {"error", *names, *(COUNTS if layout.properties else ())}
    ordered = sorted(names, key=lambda name: (_RANK.get(name, _RANK["id"]), name))
    return ordered + [DERIVED + name for name in layout.derived if "completion_tokens" in names]


def result_names(entry: Entry, layout: TableLayout) -> set[str]:
    outputs = entry.outcome["outputs"]
    names = {*entry.asked, *entry.outcome, *itertools.chain.from_iterable(outputs)}
    if "response" not in entry.asked and "completion_tokens" not in entry.asked:
        # Its options are not known, as in a nested result.
        names.update(COUNTS)
        if entry.outcome["error"] and not layout.choices:
            names.update(layout.pooled_columns or GENERATED)
    if outputs:
        names.update(GENERATED)
    if len(outputs) > 1:
        names.add("output_index")
    return names - {"outputs", "usage", "text"}


def result_cells(entry: Entry, layout: TableLayout) -> list[dict[str, Any]]:
    """The result columns of each row, by key. A request with no outputs still has a row."""
    outcome = entry.outcome
    shared = outcome | {"error": _error_text(outcome["error"])}
    if usage := outcome["usage"]:
        shared |= {"truncated_tokens": 0} | {name: usage[name] for name in _USAGE if name in usage}
    del shared["outputs"], shared["usage"]
    rows = [
        {**shared, **output, "response": output.get("text"), "output_index": index}
        for index, output in enumerate(outcome["outputs"] or [{}])
    ]
    for row in rows:
        row |= {DERIVED + name: cell for name, cell in layout.derived_cells(row).items()}
    return rows


def split_row(names: list[str]) -> tuple[int, list[str]]:
    """Where a flat row's result begins, and the keys of its columns up to the derived ones."""
    start = names.index("error") if "error" in names else len(names)
    keys = names[start:]
    if start >= 2 and names[start - 1] == "finish_reason":
        start, keys = start - 2, [*GENERATED, *keys]
    elif "completion_tokens" not in keys:
        raise RequestError(
            "not a result, since it lacks the columns response, finish_reason, error"
        )
    end = keys.index("completion_tokens") + 1 if "completion_tokens" in keys else None
    return start, keys[:end]


def outcome_from(rows: list[dict[str, Any]]) -> dict[str, Any]:
    """The reverse of `result_cells`."""
    first = rows[0]
    code, _, message = str(first.get("error") or "").partition(": ")
    others = {*GENERATED, *_PER_REQUEST, *_USAGE, "error", "output_index", "id"}
    outputs = [
        {"text": row["response"], "finish_reason": row["finish_reason"]}
        | {name: cell for name, cell in row.items() if cell is not None and name not in others}
        for row in rows
        if row.get("finish_reason")
    ]
    return {
        "outputs": outputs,
        "usage": {name: first[name] for name in _USAGE if first.get(name) is not None} or None,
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


def new_names(names: Collection[str], reserved: Iterable[str]) -> dict[str, str]:
    """Renames the columns that clash with a reserved name: `response` becomes `response_1`.

    Names that differ only in case clash too, since many table readers ignore case.
    """
    taken, renamed = set(map(str.casefold, reserved)), {}
    if clashes := [name for name in names if name.casefold() in taken]:
        taken.update(map(str.casefold, names))
        for name in clashes:
            numbered = (f"{name}_{number}" for number in itertools.count(1))
            renamed[name] = next(new for new in numbered if new.casefold() not in taken)
            taken.add(renamed[name].casefold())
    return renamed


def header(
    inputs: Collection[str], results: Iterable[str], layout: TableLayout
) -> tuple[list[str], dict[str, str]]:
    """The input columns' names, and each result column's name by its key. No two are the same.

    An input column gives way to any other, except that the id keeps its name.
    """
    titles = {key: key for key in in_order(results, layout)}
    if layout.flags.output_field and "response" in titles:
        titles["response"] = layout.flags.output_field
    if derived := [key.removeprefix(DERIVED) for key in titles if key.startswith(DERIVED)]:
        id_names = {"custom_id", (layout.id_field or "id").casefold()}
        ids = [name for name in inputs if name.casefold() in id_names]
        moved = new_names(derived, ["finish_reason", *titles.values(), *ids])
        titles |= {DERIVED + name: moved.get(name, name) for name in derived}
    renamed = new_names(inputs, ["finish_reason", *titles.values()])
    return [renamed.get(name, name) for name in inputs], titles


def flat_objects(entry: Entry, layout: TableLayout) -> Iterable[dict[str, Any]]:
    """Rows for JSON Lines, where each request has just its own columns."""
    columns = as_dict(entry.columns) | (entry.added or {})
    names, titles = header(columns, result_names(entry, layout), layout)
    columns = dict(zip(names, columns.values(), strict=True))
    for cells in result_cells(entry, layout):
        yield columns | {title: cells.get(key) for key, title in titles.items()}
