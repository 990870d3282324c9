"""A result as JSON, and back."""

import json
from typing import Any

from batchgen.job import openai_batch
from batchgen.request import Failure, Output, Request, Result, Usage, usage_counts

# JSON allows these raw, but some programs take them for the end of a line.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


def result_line(request: Request, result: Result, model: str) -> bytes:
    if request.endpoint:
        line = openai_batch.result_object(request, result, model)
    else:
        line = {"id": result.id, **outcome_of(result)}
    if result.metadata:
        line["metadata"] = result.metadata
    text = json.dumps(line, ensure_ascii=False, allow_nan=False)
    if not text.isascii():
        text = text.translate(_LINE_BREAKS)
    return text.encode(errors="replace") + b"\n"  # An error's message may quote broken text.


def outcome_of(result: Result) -> dict[str, Any]:
    """All of a result but what it copies from its request. The journal stores this."""
    outcome: dict[str, Any] = {
        "outputs": [
            {name: value for name, value in vars(output).items() if value or name != "token_ids"}
            for output in result.outputs
        ],
        "usage": result.usage and usage_counts(result.usage),
        "error": result.error and vars(result.error),
    }
    if result.prompt_token_ids:
        outcome["prompt_token_ids"] = result.prompt_token_ids
    return outcome


def result_from(request: Request, outcome: dict[str, Any]) -> Result:
    usage, error = outcome["usage"], outcome["error"]
    return Result(
        id=request.id,
        outputs=[Output(**{"token_ids": None} | output) for output in outcome["outputs"]],
        usage=usage and Usage(**usage),
        error=error and Failure(**error | {"line": request.line}),
        prompt_token_ids=outcome.get("prompt_token_ids"),
        metadata=request.metadata,
    )
