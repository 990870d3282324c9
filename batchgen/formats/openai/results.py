"""The result lines of OpenAI's Batch format."""

import codecs
import hashlib
import json
from typing import Any

from batchgen.formats.openai.endpoints import CHAT, RESPONSES
from batchgen.formats.openai.parts import call_objects, finish_reason_of, logprob_entries
from batchgen.formats.openai.pooling import pooled_body
from batchgen.formats.openai.responses import response_body
from batchgen.protocol.request import Logprob, Output, Request, Result, Usage, json_object
from batchgen.protocol.token_spelling import token_bytes


def result_object(request: Request, result: Result, model: str) -> dict[str, Any]:
    identity = json.dumps([str(request.id), request.occurrence])
    tag = hashlib.sha256(identity.encode()).hexdigest()[:24]
    error = json_object(result.error) if result.error else {}
    if error or result.usage is None:
        status = 400
        details = {"message": error["message"], "type": "invalid_request_error", "param": None}
        body: dict[str, Any] = {"error": details | {"code": error["code"]}}
    elif request.api and request.api.gives != "text":
        status = 200
        body = {"id": f"pool-{tag}", "model": model} | pooled_body(request, result, result.usage)
    elif request.api == RESPONSES:
        status = 200
        body = {"id": f"resp_{tag}", "object": "response", "created_at": 0, "model": model}
        body |= response_body(request, result.outputs[0], result.usage, tag) | request.repeated
    else:
        status, is_chat = 200, request.api == CHAT
        body = {
            "id": f"chatcmpl-{tag}" if is_chat else f"cmpl-{tag}",
            "object": "chat.completion" if is_chat else "text_completion",
            "created": 0,
            "model": model,
            "choices": [
                _choice(index, output, is_chat, tag) for index, output in enumerate(result.outputs)
            ],
            "usage": _usage(result.usage),
        } | request.repeated
    return {
        "id": f"batch_req_{tag}",
        "custom_id": str(request.id),
        "response": {"status_code": status, "request_id": f"req_{tag}", "body": body},
        "error": error or None,
    }


def _usage(usage: Usage) -> dict[str, Any]:
    counts = json_object(usage)
    counts["total_tokens"] = usage.prompt_tokens + usage.completion_tokens
    if reasoning := counts.pop("reasoning_tokens", 0):
        counts["completion_tokens_details"] = {"reasoning_tokens": reasoning}
    return counts


def _choice(index: int, output: Output, is_chat: bool, tag: str) -> dict[str, Any]:
    text, logprobs = output.text or "", None
    if output.logprobs is not None:
        logprobs = (
            {"content": logprob_entries(output.logprobs), "refusal": None}
            if is_chat
            else _completion_logprobs(output.logprobs, text)
        )
    return {
        "index": index,
        **({"message": _message(output, f"{tag}{index}")} if is_chat else {"text": text}),
        "logprobs": logprobs,
        "finish_reason": finish_reason_of(output),
        **({"warning": output.warning} if output.warning else {}),
    }


def _message(output: Output, tag: str) -> dict[str, Any]:
    message: dict[str, Any] = {"role": "assistant", "content": output.text or ""}
    if output.reasoning is not None:
        message["reasoning"] = output.reasoning or None
    if output.tool_calls:
        message |= {"content": output.text or None, "tool_calls": call_objects(output, tag)}
    return message


def _completion_logprobs(logprobs: list[Logprob], text: str) -> dict[str, Any]:
    """The likeliest tokens include the chosen one. An echoed prompt's first token has nulls."""

    def likeliest(one: Logprob) -> dict[str | None, float | None] | None:
        found: dict[str | None, float | None] = {}
        for other in (*(one.top or ()), one):
            found.setdefault(other.token, other.logprob)  # Two tokens can have the same text.
        return None if one.logprob is None else found

    return {
        "text_offset": _offsets([one.token or "" for one in logprobs], text),
        "token_logprobs": [one.logprob for one in logprobs],
        "tokens": [one.token for one in logprobs],
        "top_logprobs": [likeliest(one) for one in logprobs],
    }


def _offsets(tokens: list[str], text: str) -> list[int]:
    """Special tokens and a stop string are not in the text, and a first space may not be."""
    decoder, offsets, place = codecs.getincrementaldecoder("utf-8")("replace"), [], 0
    for token in tokens:
        offsets.append(place)
        piece = decoder.decode(token_bytes(token))
        forms = (
            piece,
            piece.removeprefix(" "),
            text[place:] if piece.startswith(text[place:]) else "",
        )
        place += len(next(form for form in forms if text.startswith(form, place)))
    return offsets
