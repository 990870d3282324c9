"""Reads an OpenAI Batch result line back into an outcome, for `compare` and for tables."""

import contextlib
import json
from typing import Any

from msgspec import Struct

from batchgen.formats.openai.pooling import pooled_outcome
from batchgen.formats.validation import validated
from batchgen.protocol.errors import RequestError


class _TokenLogprob(Struct):
    logprob: Any
    token: Any = None
    top_logprobs: "list[_TokenLogprob] | None" = None

    def plain(self) -> dict[str, Any]:
        found = {"token": self.token, "logprob": self.logprob}
        top = self.top_logprobs
        return found if top is None else found | {"top": [one.plain() for one in top]}


class _Logprobs(Struct):
    """A chat has `content`. A completion has parallel lists, with the top as a map from text."""

    content: list[_TokenLogprob] | None = None
    tokens: list[str] | None = None
    token_logprobs: list[Any] | None = None
    top_logprobs: list[dict[str, Any] | None] | None = None

    def plain(self, is_chat: bool) -> list[dict[str, Any] | None] | None:
        if is_chat:
            return None if self.content is None else [one.plain() for one in self.content]
        texts, values = self.tokens or [], self.token_logprobs or []
        tops = self.top_logprobs or [None] * len(texts)
        if not len(texts) == len(values) == len(tops):
            raise RequestError("tokens, token_logprobs and top_logprobs have different lengths")
        others = (
            [_TokenLogprob(value, text) for text, value in (top or {}).items()] for top in tops
        )
        rows = zip(values, texts, others, strict=True)
        return [None if row[0] is None else _TokenLogprob(*row).plain() for row in rows]


class _Function(Struct):
    name: str
    arguments: str

    def plain(self) -> dict[str, Any]:
        arguments: Any = self.arguments
        with contextlib.suppress(ValueError):  # Other servers pass on whatever the model wrote.
            arguments = json.loads(arguments)
        return {"name": self.name, "arguments": arguments}


class _ToolCall(Struct):
    function: _Function


class _Message(Struct):
    content: Any = None
    reasoning: Any = None
    tool_calls: list[_ToolCall] | None = None


class _Choice(Struct):
    index: int | None = None
    text: Any = None
    message: _Message | None = None
    finish_reason: str | None = None
    logprobs: _Logprobs | None = None
    warning: Any = None

    def plain(self) -> dict[str, Any]:
        message = self.message or _Message(self.text)
        return _output(
            message.content,
            self.finish_reason,
            reasoning=message.reasoning,
            tool_calls=[call.function.plain() for call in message.tool_calls or ()] or None,
            warning=self.warning,
            logprobs=self.logprobs and self.logprobs.plain(is_chat=self.message is not None),
        )


class _Completion(Struct):
    choices: list[_Choice]
    usage: Any = None

    def plain(self) -> tuple[list[dict[str, Any]], Any]:
        choices = sorted(self.choices, key=lambda choice: choice.index or 0)
        return [choice.plain() for choice in choices], self.usage


class _ContentPart(Struct):
    text: str = ""
    logprobs: list[_TokenLogprob] | None = None


class _Item(Struct):
    type: str
    content: list[_ContentPart] | None = None
    name: str = ""
    arguments: str = ""


class _Response(Struct):
    """A /v1/responses body, which spreads one output over several items."""

    output: list[_Item]
    status: str | None = None
    usage: dict[str, Any] | None = None
    warning: Any = None

    def plain(self) -> tuple[list[dict[str, Any]], Any]:
        said, thought = (
            [part for item in self.output if item.type == kind for part in item.content or ()]
            for kind in ("message", "reasoning")
        )
        calls = [item for item in self.output if item.type == "function_call"]
        output = _output(
            "".join(part.text for part in said),
            "length" if self.status == "incomplete" else "tool_calls" if calls else "stop",
            reasoning="".join(part.text for part in thought) or None,
            tool_calls=[_Function(call.name, call.arguments).plain() for call in calls] or None,
            warning=self.warning,
            logprobs=[one.plain() for part in said for one in part.logprobs or ()] or None,
        )
        return [output], self.usage and {
            "prompt_tokens": self.usage.get("input_tokens"),
            "completion_tokens": self.usage.get("output_tokens"),
        }


def is_openai_result(line: dict[str, Any]) -> bool:
    return "custom_id" in line and ("response" in line or "error" in line)


def outcome_from_openai(line: dict[str, Any]) -> dict[str, Any]:
    body = validated(dict, validated(dict, line.get("response") or {}).get("body") or {})
    if error := line.get("error") or body.get("error"):
        details = error if isinstance(error, dict) else {"code": error}
        code = details.get("code") or details.get("type") or "unknown"
        return {"outputs": [], "usage": None, "error": details | {"code": code}}
    if "data" in body or "results" in body:
        return pooled_outcome(body)
    kind: Any = _Response if body.get("object") == "response" else _Completion
    outputs, usage = validated(kind, body).plain()
    return {"outputs": outputs, "usage": usage, "error": None}


def _output(text: Any, finish_reason: str | None, **others: Any) -> dict[str, Any]:
    given = {name: value for name, value in others.items() if value is not None}
    if text is None and given.keys() & {"reasoning", "tool_calls"}:
        text = ""
    return {"text": text, "finish_reason": finish_reason, **given}
