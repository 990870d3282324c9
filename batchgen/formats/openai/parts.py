"""The parts of requests and results that several endpoints have in common."""

import hashlib
import json
from typing import Any

from batchgen.formats.fields import typed
from batchgen.protocol.prompt import Several, prompt_of
from batchgen.protocol.request import Logprob, Output
from batchgen.protocol.token_spelling import token_bytes


def prompts_of(given: Any) -> Several:
    """Text, token ids, or a list of either."""
    is_many = isinstance(given, list) and given and isinstance(given[0], str | list)
    fields = (
        {"prompt_token_ids": typed(one)} if isinstance(one, list) else {"prompt": one}
        for one in (given if is_many else [given])
    )
    return Several(tuple(map(prompt_of, fields)))


def finish_reason_of(output: Output) -> str:
    """OpenAI has no finish reason for a reply that was cut because it repeated itself."""
    return "length" if output.finish_reason == "repetition" else output.finish_reason


def call_objects(output: Output, tag: str) -> list[dict[str, Any]]:
    """`tag` is unique to this output.

    An id also depends on the call's content, so the next turn of a `custom_id` gets new ids.
    """
    calls = []
    for number, call in enumerate(output.tool_calls or ()):
        function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
        digest = hashlib.sha256(json.dumps([tag, number, function]).encode()).hexdigest()
        calls.append({"id": f"call_{digest[:24]}", "type": "function", "function": function})
    return calls


def logprob_entries(logprobs: list[Logprob]) -> list[dict[str, Any]]:
    def entry(one: Logprob) -> dict[str, Any]:
        return {
            "token": one.token,
            "logprob": one.logprob,
            "bytes": [*token_bytes(one.token or "")],
        }

    return [entry(one) | {"top_logprobs": [*map(entry, one.top or ())]} for one in logprobs]
