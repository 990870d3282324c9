"""Result lines, batchgen's or OpenAI's, read into one form. None is what a line does not give."""

import contextlib
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import AliasChoices, BeforeValidator, Field, StrictBool, StrictFloat, StrictInt

from batchgen.data.errors import BatchgenError, RequestError, shown
from batchgen.job.readers.source import Input, Source
from batchgen.job.validation import validated

STDIN = "-"
# Tables with gaps turn 5 into 5.0.
Whole = Annotated[StrictInt, BeforeValidator(lambda x: int(x) if _is_whole(x) else x)]
_TOP = Field(validation_alias=AliasChoices("top", "top_logprobs"))


@dataclass(slots=True)
class Token:
    """The token at one position, with the likeliest ones there in order."""

    logprob: StrictFloat
    token: str | None = None
    token_id: Whole | None = None  # OpenAI's formats have none.
    top: Annotated["list[Token] | None", _TOP] = field(default=None, compare=False)

    def __post_init__(self) -> None:
        if self.token is None and self.token_id is None:
            raise ValueError("it has neither token nor token_id")
        if self.top:
            self.top.sort(key=lambda token: -token.logprob)


Tokens = list[Token | None]  # A prompt's first token has no logprob.


@dataclass
class Generation:
    text: str | None = None
    finish_reason: str | None = None
    logprobs: Tokens | None = None
    token_ids: list[Whole] | None = None

    def __post_init__(self) -> None:
        if self.text is None and self.token_ids is None:
            raise ValueError("it has neither text nor token_ids")


@dataclass
class ContinuationScore:
    logprob: StrictFloat
    tokens: Whole
    is_greedy: StrictBool


@dataclass
class TokenCounts:
    prompt_tokens: Whole | None = None
    completion_tokens: Whole | None = None


@dataclass
class Outcome:
    """What `compare` looks at in a result."""

    id: str | int
    line: int | None
    error: str | None  # only its code, since a message may name a line or a path
    outputs: list[Generation]
    usage: TokenCounts
    prompt_token_ids: list[Whole] | None = None
    prompt_logprobs: Tokens | None = None
    score: ContinuationScore | None = None


@dataclass
class _ChoiceLogprobs:
    """A chat has `content`. A completion has parallel lists, with the top as a map from text."""

    content: Tokens | None = None
    tokens: list[str] | None = None
    token_logprobs: list[StrictFloat | None] | None = None
    top_logprobs: list[dict[str, StrictFloat] | None] | None = None

    def of_completion(self) -> Tokens:
        texts, values = self.tokens or [], self.token_logprobs or []
        tops = self.top_logprobs or [None] * len(texts)
        if not len(texts) == len(values) == len(tops):
            raise RequestError("tokens, token_logprobs and top_logprobs have different lengths")
        others = ([Token(logprob, text) for text, logprob in (top or {}).items()] for top in tops)
        rows = zip(values, texts, others, strict=True)
        return [None if value is None else Token(value, text, top=top) for value, text, top in rows]


@dataclass
class _OpenAIChoice:
    index: Whole | None = None
    text: Any = None
    message: dict[str, Any] | None = None
    finish_reason: str | None = None
    logprobs: _ChoiceLogprobs | None = None

    def as_output(self) -> dict[str, Any]:
        found, chat = self.logprobs, self.message
        logprobs = found and (found.of_completion() if chat is None else found.content)
        text = self.text if chat is None else chat.get("content")
        return {"text": text, "finish_reason": self.finish_reason, "logprobs": logprobs}


@dataclass
class _OpenAIBody:
    choices: list[_OpenAIChoice]


def read_outcomes(name: str) -> Generator[Outcome, None, None]:
    """A line that is no result ends the comparison: skipping it could hide a difference."""
    given = Input(files=(name,), format="jsonl")
    with contextlib.closing(Source(given, is_prompt=lambda column: False)) as source:
        for record in source.records():
            try:
                outcome = _outcome(validated(dict, record.read()), record.line)
            except RequestError as error:
                raise BatchgenError(f"{given.name}:{record.line}: {error}") from None
            yield outcome
        source.require_unchanged()


def _outcome(fields: dict[str, Any], line: int | None) -> Outcome:
    if "outputs" in fields:
        name, body, error, outputs = "id", fields, fields.get("error"), fields["outputs"] or []
    elif "custom_id" in fields and ("response" in fields or "error" in fields):
        response = validated(dict, fields.get("response") or {})
        name, body = "custom_id", validated(dict, response.get("body") or {})
        error = fields.get("error") or body.get("error")
        choices = [] if error else validated(_OpenAIBody, body).choices
        outputs = [one.as_output() for one in sorted(choices, key=lambda one: one.index or 0)]
    else:
        raise RequestError("not a result, since it has no outputs: give files that `run` wrote")

    if type(fields.get(name)) not in (str, int):
        raise RequestError(f"{name} must be a string or an integer, not {shown(fields.get(name))}")
    if isinstance(error, dict):
        error = error.get("code") or error.get("type") or "unknown"
    found = {"id": fields[name], "line": line, "error": str(error) if error else None}
    return validated(Outcome, body | found | {"outputs": outputs, "usage": body.get("usage") or {}})


def _is_whole(value: object) -> bool:
    return isinstance(value, float) and value.is_integer()
