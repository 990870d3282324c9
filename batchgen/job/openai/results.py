"""The result lines of OpenAI's Batch format."""

import codecs
import hashlib
import json
from typing import Any

from batchgen.data.request import Logprob, Output, Request, Result, failure_object, usage_counts
from batchgen.job.openai.requests import CHAT
from batchgen.text.tokenizer import token_bytes


def result_object(request: Request, result: Result, model: str) -> dict[str, Any]:
    identity = json.dumps([str(request.id), request.occurrence])
    tag = hashlib.sha256(identity.encode()).hexdigest()[:24]
    if result.error or result.usage is None:
        error = vars(result.error)
        status = 400
        details = {"message": error["message"], "type": "invalid_request_error", "param": None}
        body: dict[str, Any] = {"error": details | {"code": error["code"]}}
    else:
        status, is_chat, usage = 200, request.endpoint == CHAT, result.usage
        choices = [_choice(index, output, is_chat) for index, output in enumerate(result.outputs)]
        body = {
            "id": f"chatcmpl-{tag}" if is_chat else f"cmpl-{tag}",
            "object": "chat.completion" if is_chat else "text_completion",
            "created": 0,
            "model": model,
            "choices": choices,
            "usage": usage_counts(usage)
            | {"total_tokens": usage.prompt_tokens + usage.completion_tokens},
        }
    return {
        "id": f"batch_req_{tag}",
        "custom_id": str(request.id),
        "response": {"status_code": status, "request_id": f"req_{tag}", "body": body},
        "error": result.error and failure_object(result.error),
    }


def _choice(index: int, output: Output, is_chat: bool) -> dict[str, Any]:
    text, logprobs = output.text or "", None
    if output.logprobs is not None:
        logprobs = (
            _chat_logprobs(output.logprobs)
            if is_chat
            else _completion_logprobs(output.logprobs, text)
        )
    content = {"message": {"role": "assistant", "content": text}} if is_chat else {"text": text}
    return {"index": index, **content, "logprobs": logprobs, "finish_reason": output.finish_reason}


def _chat_logprobs(logprobs: list[Logprob]) -> dict[str, Any]:
    def entry(one: Logprob) -> dict[str, Any]:
        return {
            "token": one.token,
            "logprob": one.logprob,
            "bytes": [*token_bytes(one.token or "")],
        }

    content = [entry(one) | {"top_logprobs": [*map(entry, one.top or ())]} for one in logprobs]
    return {"content": content, "refusal": None}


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
