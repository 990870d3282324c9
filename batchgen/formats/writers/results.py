"""A result as JSON, and back."""

from collections.abc import Iterable
from typing import Any

from batchgen.formats.openai.results import result_object
from batchgen.formats.validation import validated
from batchgen.formats.writers.encoding import json_line
from batchgen.protocol.logprobs import PackedLogprobs, unpacked
from batchgen.protocol.request import (
    Logprob,
    Output,
    Request,
    Result,
    failure_object,
    usage_counts,
)


def result_line(request: Request, result: Result, model: str) -> bytes:
    if request.endpoint:
        line = result_object(request, unpacked(result), model)
    else:
        line = {"id": result.id, **outcome_of(result)}
    return json_line(line | {"metadata": result.metadata} if result.metadata else line)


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
        outcome["prompt_logprobs"] = _logprob_objects(result.prompt_logprobs)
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
        found["logprobs"] = _logprob_objects(output.logprobs)
    return found


def _logprob_objects(logprobs: Any) -> Any:
    """Packed ones stay so, since every format is written faster from their columns."""
    return logprobs if isinstance(logprobs, PackedLogprobs) else as_objects(logprobs)


def as_objects(logprobs: Iterable[Logprob | None]) -> list[dict[str, Any] | None]:
    return [None if one is None else _logprob_object(one) for one in logprobs]


def _logprob_object(one: Logprob) -> dict[str, Any]:
    found = {"token_id": one.token_id, "token": one.token, "logprob": one.logprob}
    return found if one.top is None else {**found, "top": [*map(_logprob_object, one.top)]}


def result_from(request: Request, outcome: dict[str, Any]) -> Result:
    outputs = [{"token_ids": None} | output for output in outcome["outputs"]]
    error = outcome["error"] and outcome["error"] | {"line": request.line, "file": request.file}
    copied = {"id": request.id, "metadata": request.metadata}
    return validated(Result, outcome | copied | {"outputs": outputs, "error": error})
