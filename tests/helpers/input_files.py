"""The same three rows, in each layout that people save, and ways to read them back."""

import contextlib
import csv
import io
import json

from batchgen.formats.readers.source import Input, Source
from batchgen.job.request_parser import RequestParser
from batchgen.job.rows import Rows
from batchgen.protocol.errors import RequestError

ROWS = [
    {"id": "1", "prompt": 'Café, "au lait"; {x} [y] \\', "answer": "€5"},
    {"id": "2", "prompt": "two\nlines", "answer": ""},
    {"id": "3", "prompt": "plain", "answer": "007"},
]
CLEAN = [(row["id"], row["prompt"], {"answer": row["answer"]}) for row in ROWS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
ARRAY = json.dumps(ROWS, indent=2, ensure_ascii=False)
SPREAD = "\n".join(json.dumps(row, indent=4) for row in ROWS)


def table(delimiter=",", header=("id", "prompt", "answer"), before=(), between=(), **options):
    out = io.StringIO()
    rows = [line for row in ROWS for line in (row.values(), *between)]
    csv.writer(out, delimiter=delimiter, **options).writerows([*before, header, *rows])
    return out.getvalue()


LAYOUTS = {
    "lines": ("a.jsonl", JSONL),
    "lines called json": ("a.json", JSONL),
    "lines with commas": ("a.jsonl", JSONL.replace("}\n", "},\n")),
    "array": ("a.json", ARRAY),
    "array on one line": ("a.jsonl", json.dumps(ROWS) + "\n"),
    "array with no indent": ("a.json", json.dumps(ROWS, indent=0)),
    "spread objects": ("a", SPREAD),
    "csv": ("a.csv", table(lineterminator="\n")),
    "tsv": ("a.TSV", table("\t", lineterminator="\n")),
    "semicolons": ("a.csv", "sep=;\n" + table(";", lineterminator="\n", quoting=csv.QUOTE_ALL)),
    "title": ("a.csv", table(before=[["Questions, May", "", ""], []], lineterminator="\n")),
    "empty rows": ("a.csv", table(between=[[], ["", "", ""]], lineterminator="\n")),
    "header case": ("a.csv", table(header=("ID", "Prompt ", "answer"), lineterminator="\n")),
}


def requests_in(*arguments, format=None, encoding=None, allowed_folder=None, **flags):
    """What a job makes of these `-i`."""
    rows = Rows(**flags)
    given = Input(
        files=tuple(map(str, arguments)),
        format=format,
        encoding=encoding,
        allowed_folder=allowed_folder,
    )
    with contextlib.closing(Source(given, rows.is_prompt)) as source:
        return list(map(RequestParser(rows, given=given), source.records()))


def essence(requests):
    return [(request.id, request.prompt, request.metadata) for request in requests]


def outcomes(requests):
    return [r.prompt.code if isinstance(r.prompt, RequestError) else r.id for r in requests]


def prompts(requests):
    """None stands for a request that fails."""
    return [None if isinstance(r.prompt, RequestError) else r.prompt for r in requests]
