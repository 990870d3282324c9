"""A result as a JSON line, and back.

An *outcome* is a result's JSON object without the `id` and `metadata` that come from its request.
The journal stores outcomes, and tables are written from them.
"""

from typing import Any

from batchgen.formats.openai.results import result_object
from batchgen.formats.validation import validated
from batchgen.formats.vectors import with_embedding
from batchgen.formats.writers.encoding import json_bytes, json_line
from batchgen.protocol.request import Request, Result, json_object


def outcome_of(result: Result) -> dict[str, Any]:
    outcome = json_object(result)
    del outcome["id"], outcome["metadata"]
    return outcome


def result_from(request: Request, outcome: dict[str, Any]) -> Result:
    """Raises `KeyError` or `RequestError` if `outcome` is not one."""
    error = outcome["error"] and outcome["error"] | {"line": request.line, "file": request.file}
    copied = {"id": request.id, "metadata": request.metadata}
    return validated(Result, outcome | copied | {"outputs": outcome["outputs"], "error": error})


def result_line(request: Request, result: Result, model: str, outcome: bytes = b"") -> bytes:
    """`outcome` is the JSON of `outcome_of(result)`, if the journal has had it encoded already."""
    if request.api:
        line = result_object(request, result, model)
        return json_line(line | {"metadata": result.metadata} if result.metadata else line)
    if result.vectors:
        return nested_line(result.id, with_embedding(outcome_of(result)), result.metadata)
    if not outcome:
        return nested_line(result.id, outcome_of(result), result.metadata)
    metadata = b', "metadata": ' + json_bytes(result.metadata) if result.metadata else b""
    return b'{"id": %b, %b%b}\n' % (json_bytes(result.id), outcome[1:-1], metadata)


def nested_line(identity: str | int, outcome: dict[str, Any], metadata: dict[str, Any]) -> bytes:
    """A line of the default format: the id, the outcome's fields, and any metadata."""
    line = {"id": identity, **outcome}
    return json_line(line | {"metadata": metadata} if metadata else line)
