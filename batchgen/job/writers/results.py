"""A result as JSON, and back."""

import json
from typing import Any

from batchgen.data.request import (
    Logprob,
    Output,
    Request,
    Result,
    failure_object,
    usage_counts,
)
from batchgen.job.openai.results import result_object
from batchgen.job.validation import validated

# JSON allows these raw, but some programs take them for the end of a line.
_LINE_BREAKS = {chr(code): f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}
_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, check_circular=False).encode


def json_bytes(value: object) -> bytes:
    text = _encode(value)
    if not text.isascii():
        for raw, escaped in _LINE_BREAKS.items():
            text = text.replace(raw, escaped)
    return text.encode(errors="replace")  # An error's message may quote broken text.


def json_line(value: object) -> bytes:
    return json_bytes(value) + b"\n"


def result_line(
    request: Request, result: Result, model: str, encoded: bytes | None = None
) -> bytes:
    """`encoded` is the outcome's JSON, if that has been made already."""
    if request.endpoint:
        line = result_object(request, result, model)
        return json_line(line | {"metadata": result.metadata} if result.metadata else line)
    members = (encoded or json_bytes(outcome_of(result)))[1:-1]
    data = b', "metadata": ' + json_bytes(result.metadata) if result.metadata else b""
    return b'{"id": %b, %b%b}\n' % (json_bytes(result.id), members, data)


def outcome_of(result: Result) -> dict[str, Any]:
    """All of a result but what it copies from its request. The journal stores this."""
    outcome: dict[str, Any] = {
        "outputs": [_output_object(output) for output in result.outputs],
        "usage": result.usage and usage_counts(result.usage),
        "error": result.error and failure_object(result.error),
    }
    if result.prompt_token_ids:
        outcome["prompt_token_ids"] = result.prompt_token_ids
    if result.prompt_logprobs is not None:
        outcome["prompt_logprobs"] = [
            one and _logprob_object(one) for one in result.prompt_logprobs
        ]
    if result.score:
        outcome["score"] = vars(result.score)
    if result.choices:
        outcome |= {"choice": result.choice, "choices": [*map(vars, result.choices)]}
    return outcome


def _output_object(output: Output) -> dict[str, Any]:
    found: dict[str, Any] = {"text": output.text, "finish_reason": output.finish_reason}
    if output.reasoning is not None:
        found["reasoning"] = output.reasoning
    if output.tool_calls:
        found["tool_calls"] = [*map(vars, output.tool_calls)]
    if output.warning:
        found["warning"] = output.warning
    if output.token_ids is not None:
        found["token_ids"] = output.token_ids
    if output.logprobs is not None:
        found["logprobs"] = [_logprob_object(one) for one in output.logprobs]
    return found


def _logprob_object(one: Logprob) -> dict[str, Any]:
    found = {"token_id": one.token_id, "token": one.token, "logprob": one.logprob}
    return found if one.top is None else {**found, "top": [*map(_logprob_object, one.top)]}


def result_from(request: Request, outcome: dict[str, Any]) -> Result:
    outputs = [{"token_ids": None} | output for output in outcome["outputs"]]
    error = outcome["error"] and outcome["error"] | {"line": request.line, "file": request.file}
    copied = {"id": request.id, "metadata": request.metadata}
    return validated(Result, outcome | copied | {"outputs": outputs, "error": error})
