"""OpenAI's Responses API. A request is turned into a chat's, and the result is turned back.

Where a chat has one assistant message, Responses has a run of items: `reasoning`, a `message`,
and a `function_call` for each call. A response's `output` can be put in the next request's `input`.
"""

import json
from typing import Any

from batchgen.formats.fields import typed
from batchgen.formats.openai.parts import call_objects, finish_reason_of, logprob_entries
from batchgen.protocol.constraints import refuse_other_keys
from batchgen.protocol.conversation import Message, checked_messages, without_nulls
from batchgen.protocol.errors import RequestError, shown
from batchgen.protocol.prompt import Chat
from batchgen.protocol.request import Output, Request, Usage
from batchgen.protocol.sampling_params import SamplingParams, checked_text

_LOGPROBS = "message.output_text.logprobs"
# These are accepted and need no work: the reasoning is always returned in full, as plain text.
_ENCRYPTED, _SUMMARIES = "reasoning.encrypted_content", ("summary", "generate_summary")


def as_chat_body(given: dict[str, Any]) -> dict[str, Any]:
    """Fields that the two APIs share pass through, and so do unknown ones, to be refused."""
    body = without_nulls(given)
    body.pop("max_tool_calls", None)  # It limits only OpenAI's built-in tools.
    if "messages" in body:
        raise RequestError("a /v1/responses request has input, not messages")
    if typed(body.pop("n", 1)) != 1:
        raise RequestError("a response has one output, so n must be 1", "unsupported")
    renamed = {
        "messages": _messages(body.pop("instructions", ""), body.pop("input")),
        "max_tokens": body.pop("max_output_tokens", None),
        **_reasoning(_object("reasoning", body.pop("reasoning", {}))),
        **_text(_object("text", body.pop("text", {}))),
    }
    include = body.pop("include", [])
    for asked in include if isinstance(include, list) else [include]:
        if asked not in (_LOGPROBS, _ENCRYPTED):
            raise RequestError(f"include cannot have {shown(asked)}", "unsupported")
    if _LOGPROBS in include or typed(body.get("top_logprobs")):
        renamed["logprobs"] = True
    for name, value in without_nulls(renamed).items():
        if body.setdefault(name, value) != value:
            raise RequestError(f"{name} clashes with the field that /v1/responses has for it")
    return body


def repeated(body: dict[str, Any], params: SamplingParams) -> dict[str, Any]:
    """The fields of a checked request that its response repeats, other than the tools."""
    fields = {name: body.get(name) for name in ("instructions", "metadata", "reasoning", "text")}
    checked_text("the body", json.dumps(fields, ensure_ascii=False))
    numbers = {"temperature": params.temperature, "top_p": params.top_p}
    return without_nulls(fields | numbers | {"max_output_tokens": params.max_tokens})


def response_body(request: Request, output: Output, usage: Usage, tag: str) -> dict[str, Any]:
    """All of a `Response` but its model."""
    chat = request.prompt if isinstance(request.prompt, Chat) else Chat([])
    choice = chat.tool_choice or "auto"
    if isinstance(choice, dict):
        choice = {"type": "function", **choice["function"]}
    is_cut = finish_reason_of(output) == "length"
    status = "incomplete" if is_cut else "completed"
    tools = [{"type": "function", **tool["function"]} for tool in chat.tools or ()]
    return {
        "status": status,
        "error": None,
        "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
        "output": _items(output, status, tag),
        "parallel_tool_calls": chat.parallel_tool_calls is not False,
        "tool_choice": choice,
        "tools": tools,
        "usage": {
            "input_tokens": usage.prompt_tokens,
            # What the cache held depends on the batch, and a result must not.
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            **({"truncated_tokens": usage.truncated_tokens} if usage.truncated_tokens else {}),
        },
        **({"warning": output.warning} if output.warning else {}),
    }


def _items(output: Output, status: str, tag: str) -> list[dict[str, Any]]:
    items: list[dict[str, Any]] = []
    if output.reasoning:
        thought = {"type": "reasoning_text", "text": output.reasoning}
        items.append({"id": f"rs_{tag}", "type": "reasoning", "summary": [], "content": [thought]})
    if output.text or output.logprobs or not (items or output.tool_calls):
        part = {"type": "output_text", "text": output.text or "", "annotations": []}
        logprobs = {} if output.logprobs is None else {"logprobs": logprob_entries(output.logprobs)}
        message = {"role": "assistant", "status": status, "content": [part | logprobs]}
        items.append({"id": f"msg_{tag}", "type": "message", **message})
    for number, call in enumerate(call_objects(output, tag)):
        fields = {"status": "completed", "call_id": call["id"], **call["function"]}
        items.append({"id": f"fc_{tag}{number}", "type": "function_call", **fields})
    return items


def _messages(instructions: object, given: object) -> list[Message]:
    if not isinstance(given, str | list):
        raise RequestError(f"input must be text or a list of items, not {shown(given)}")
    if not given:
        raise RequestError("input is empty", "empty_prompt")
    system = [checked_text("instructions", instructions)] if instructions != "" else []
    messages: list[Message] = []
    for item in [{"role": "user", "content": given}] if isinstance(given, str) else given:
        message = _message(_object("an item of input", item))
        if message["role"] == "system" and not messages:  # Few templates allow two system messages.
            system.append(message["content"])
        elif messages and _continues_turn(messages[-1], message):
            calls = messages[-1].get("tool_calls", []) + message.get("tool_calls", [])
            messages[-1] |= message | ({"tool_calls": calls} if calls else {})
        else:
            messages.append(message)
    return [{"role": "system", "content": "\n\n".join(system)}] * bool(system) + messages


def _continues_turn(last: Message, message: Message) -> bool:
    """Whether `message` belongs to the same assistant turn as `last`."""
    if not last["role"] == message["role"] == "assistant":
        return False
    return not any(key in last and key in message for key in ("content", "reasoning_content"))


def _message(item: dict[str, Any]) -> Message:
    kind = item.get("type", "message")
    if kind == "message":
        kept = {key: value for key, value in item.items() if key not in ("type", "id", "status")}
        return checked_messages("input", [kept])[0]
    if kind == "function_call":
        function = {"name": item.get("name"), "arguments": item.get("arguments")}
        call = {"id": item.get("call_id"), "type": "function", "function": function}
        return {"role": "assistant", "tool_calls": [call]}
    if kind == "function_call_output":
        if "output" not in item:
            raise RequestError("a function_call_output item needs output")
        return {"role": "tool", "tool_call_id": item.get("call_id"), "content": item["output"]}
    if kind == "reasoning":
        parts = item.get("content") or item.get("summary") or []
        texts = (
            checked_text(
                "a reasoning item's text", _object("a part of reasoning", part).get("text")
            )
            for part in (parts if isinstance(parts, list) else [parts])
        )
        return {"role": "assistant", "reasoning_content": "\n".join(texts)}
    raise RequestError(f"input cannot have an item of type {shown(kind)}", "unsupported")


def _reasoning(reasoning: dict[str, Any]) -> dict[str, Any]:
    refuse_other_keys("reasoning", reasoning, "effort", *_SUMMARIES)
    return {"reasoning_effort": reasoning.get("effort")}


def _text(text: dict[str, Any]) -> dict[str, Any]:
    refuse_other_keys("text", text, "format", "verbosity")
    form = _object("text.format", text["format"]) if "format" in text else None
    if form and form.get("type") == "json_schema":
        if "schema" not in form:
            raise RequestError("text.format of type json_schema needs schema")
        form = {"type": form.pop("type"), "json_schema": form}
    return {"response_format": form, "verbosity": text.get("verbosity")}


def _object(name: str, value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise RequestError(f"{name} must be an object, not {shown(value)}")
    return without_nulls(value)
