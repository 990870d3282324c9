"""Requests and results, as plain data."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from batchgen.errors import RequestError, shown
from batchgen.params import SamplingParams, checked_text, checked_token_ids

PROMPT_FIELDS = ("prompt", "messages", "prompt_token_ids")


class Chat(NamedTuple):
    messages: list[dict[str, Any]]


@dataclass(frozen=True)
class Several:
    """Prompts that share one result. Each gets its `n` outputs, in order."""

    prompts: "tuple[Prompt, ...]"


Prompt = str | Chat | tuple[int, ...] | Several


@dataclass(frozen=True)
class Request:
    id: str | int
    prompt: Prompt | RequestError  # the error, if the request could not be read
    params: SamplingParams = field(default_factory=SamplingParams)
    occurrence: int = 0  # how many earlier requests had this id
    metadata: dict[str, Any] = field(default_factory=dict)
    line: int | None = None
    size: int = 0  # of its text in the file
    fallback: SamplingParams | None = None  # for what neither a flag nor the model sets
    endpoint: str | None = None  # set if it is an OpenAI Batch request
    echo: bool = False  # whether its outputs begin with the prompt, as OpenAI's completions can
    declined: frozenset[str] = frozenset()  # fields that it turns off, whatever the flags say


@dataclass(frozen=True, kw_only=True, slots=True)
class Logprob:
    """A token's log-probability. `top` has the likeliest tokens there, and is None in those."""

    token_id: int
    token: str | None  # None with no tokenizer
    logprob: float | None  # None only for the first token of an echoed prompt
    top: "list[Logprob] | None" = None


@dataclass(frozen=True, kw_only=True)
class Score:
    """A continuation's summed log-probability, and whether greedy decoding would write it."""

    logprob: float
    tokens: int
    is_greedy: bool


@dataclass(frozen=True, kw_only=True)
class Output:
    """One generation. `text` is None when the model has no tokenizer."""

    text: str | None
    finish_reason: Literal["stop", "length"]
    token_ids: list[int] | None
    logprobs: list[Logprob] | None = None


@dataclass(frozen=True, kw_only=True)
class Usage:
    """Token counts. The prompt counts once, and the completions of all outputs are summed."""

    prompt_tokens: int
    completion_tokens: int
    truncated_tokens: int = 0  # cut from the prompt, and not among `prompt_tokens`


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
    prompt_logprobs: list[Logprob | None] | None = None
    score: Score | None = None


@dataclass
class Tally:
    """How far a run has come."""

    done: int = 0  # requests, the failed ones included
    failed: int = 0
    prompt_tokens: int = 0
    output_tokens: int = 0


class Memory(Protocol):
    """Where results are kept from one run to the next."""

    def recall(self, request: Request) -> Result | None: ...
    def record(self, request: Request, result: Result) -> None:
        """Called as soon as a request ends, in any order."""


def usage_counts(usage: Usage) -> dict[str, int]:
    return {name: n for name, n in vars(usage).items() if n or name != "truncated_tokens"}


def token_text(data: bytes) -> str:
    """A token that holds only part of a character is spelt out, in the way that OpenAI does it."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def token_bytes(text: str) -> bytes:
    spelt = re.fullmatch(r"bytes:((?:\\x[0-9a-f]{2})+)", text)
    return bytes.fromhex(spelt[1].replace("\\x", "")) if spelt else text.encode()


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
    message = {
        k: v for k, v in message.items() if v is not None
    }  # Parquet gives all the same keys.
    if content is None and message.get("tool_calls"):
        return {**message, "content": None}
    if isinstance(content, list):  # OpenAI's content parts
        for part in content:
            kind = part.get("type") if isinstance(part, Mapping) else part
            if kind != "text" or not isinstance(part, Mapping):
                raise RequestError(
                    f"a content part must be of type text, not {shown(kind)}", "unsupported"
                )
        content = "\n".join(checked_text("a part's text", part.get("text")) for part in content)
    return {**message, "content": checked_text("a message's content", content)}
