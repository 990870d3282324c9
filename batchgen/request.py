"""Requests and results, as plain data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from batchgen.errors import RequestError, shown
from batchgen.params import SamplingParams, checked_text, checked_token_ids

PROMPT_FIELDS = ("prompt", "messages", "prompt_token_ids")


class Chat(NamedTuple):
    messages: list[dict[str, Any]]


Prompt = str | Chat | tuple[int, ...]


@dataclass(frozen=True)
class Request:
    id: str | int
    prompt: Prompt | RequestError  # the error, if the request could not be read
    params: SamplingParams = field(default_factory=SamplingParams)
    occurrence: int = 0  # how many earlier requests had this id
    metadata: dict[str, Any] = field(default_factory=dict)
    line: int | None = None


@dataclass(frozen=True, kw_only=True)
class Output:
    """One generation. `text` is None when the model has no tokenizer."""

    text: str | None
    finish_reason: Literal["stop", "length"]
    token_ids: list[int] | None


@dataclass(frozen=True, kw_only=True)
class Usage:
    """Token counts. The prompt counts once, and the completions of all outputs are summed."""

    prompt_tokens: int
    completion_tokens: int


@dataclass(frozen=True, kw_only=True)
class Failure:
    """Why a request failed. `line` is its line in the input file, if it came from one."""

    code: str
    message: str
    line: int | None


@dataclass(frozen=True, kw_only=True)
class Result:
    """What came of one request: `outputs` and `usage`, or else `error`."""

    id: str | int
    outputs: list[Output] = field(default_factory=list)
    usage: Usage | None = None
    error: Failure | None = None
    prompt_token_ids: list[int] | None = None
    metadata: dict[str, Any] = field(default_factory=dict)


@dataclass
class Tally:
    """How far a run has come."""

    done: int = 0  # requests, the failed ones included
    failed: int = 0
    cut: int = 0  # outputs that ended by length
    prompt_tokens: int = 0
    output_tokens: int = 0


def prompt_of(fields: Mapping[str, Any]) -> Prompt:
    """The checked prompt of a mapping that sets exactly one of `PROMPT_FIELDS`."""
    present = [name for name in PROMPT_FIELDS if fields.get(name) is not None]
    if len(present) != 1:
        found = " and ".join(present) or "none"
        raise RequestError(f"a request needs one of {', '.join(PROMPT_FIELDS)}; this has {found}")
    name, value = present[0], fields[present[0]]
    if name == "messages":
        if not isinstance(value, list | tuple):
            raise RequestError(f"messages must be a list, not {shown(value)}")
        prompt: Prompt = Chat([_message(message) for message in value])
    else:
        prompt = checked_text(name, value) if name == "prompt" else checked_token_ids(name, value)
    if not len(value):
        raise RequestError(f"{name} is empty", "empty_prompt")
    return prompt


def _message(message: object) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError(f"a message must be an object with a role, not {shown(message)}")
    content = message.get("content")
    if content is None and message.get("tool_calls"):
        return dict(message)
    if isinstance(content, list):  # OpenAI's content parts
        if any(not isinstance(part, Mapping) or part.get("type") != "text" for part in content):
            raise RequestError("a message's content parts must all be of type text", "unsupported")
        content = "\n".join(checked_text("a part's text", part.get("text")) for part in content)
    return {**message, "content": checked_text("a message's content", content)}
