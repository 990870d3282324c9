"""Result lines, batchgen's or OpenAI's, read into one form."""

import contextlib
from collections.abc import Generator
from pathlib import Path
from typing import Any, NamedTuple

from batchgen.data.errors import BatchgenError, RequestError, shown
from batchgen.job.readers.source import Input, Source

STDIN = "-"
_KINDS = {
    str: "a string",
    int: "an integer",
    float: "a number",
    bool: "true or false",
    list: "a list",
    dict: "an object",
}


class Token(NamedTuple):
    id: int | None  # OpenAI's formats have none
    text: str | None
    logprob: float


class Position(NamedTuple):
    """One position: the token that stands there, and the likeliest ones, in order."""

    chosen: Token
    top: list[Token]


Positions = list[Position | None]  # A prompt's first token has no logprob.


class Generation(NamedTuple):
    text: str | None
    finish_reason: str | None
    token_ids: list[int] | None
    logprobs: Positions | None


class ContinuationScore(NamedTuple):
    logprob: float
    tokens: int
    is_greedy: bool


class Outcome(NamedTuple):
    """What `compare` looks at in a result. None is something that the line does not give."""

    id: str | int
    line: int | None
    error: str | None  # only its code, since a message may name a line or a path
    outputs: list[Generation]
    prompt_tokens: int | None
    completion_tokens: int | None
    prompt_token_ids: list[int] | None
    prompt_logprobs: Positions | None
    score: ContinuationScore | None


def read_outcomes(name: str) -> Generator[Outcome, None, None]:
    """A line that is no result ends the comparison: skipping it could hide a difference."""
    given = Input(file=None if name == STDIN else Path(name), format="jsonl")
    with contextlib.closing(Source(given, is_prompt=lambda column: False)) as source:
        for record in source.records():
            try:
                outcome = _outcome(record.read(), record.line)
            except RequestError as error:
                raise BatchgenError(f"{given.file or 'stdin'}:{record.line}: {error}") from None
            yield outcome
        source.require_unchanged()


def _outcome(value: Any, line: int | None) -> Outcome:
    fields = _checked("a result", value, dict)
    if "outputs" in fields:
        name, body, error = "id", fields, fields.get("error")
        outputs = [_output(output) for output in _items(fields, "outputs", dict) or []]
    elif "custom_id" in fields and ("response" in fields or "error" in fields):
        name, body = "custom_id", _get(_get(fields, "response", dict) or {}, "body", dict) or {}
        error = fields.get("error") or body.get("error")
        choices = [] if error else _checked("choices", _items(body, "choices", dict), list)
        choices.sort(key=lambda choice: _get(choice, "index", int) or 0)
        outputs = [_choice(choice) for choice in choices]
    else:
        raise RequestError("not a result, since it has no outputs: give files that `run` wrote")

    if type(fields.get(name)) not in (str, int):
        raise RequestError(f"{name} must be a string or an integer, not {shown(fields.get(name))}")
    if isinstance(error, dict):
        error = error.get("code") or error.get("type") or "unknown"
    usage, score = _get(body, "usage", dict) or {}, _get(body, "score", dict)
    return Outcome(
        id=fields[name],
        line=line,
        error=str(error) if error else None,
        outputs=outputs,
        prompt_tokens=_get(usage, "prompt_tokens", int),
        completion_tokens=_get(usage, "completion_tokens", int),
        prompt_token_ids=_items(body, "prompt_token_ids", int),
        prompt_logprobs=_steps(body, "prompt_logprobs", "top"),
        score=None if score is None else _score(score),
    )


def _score(score: dict[str, Any]) -> ContinuationScore:
    kinds = zip(ContinuationScore._fields, (float, int, bool), strict=True)
    return ContinuationScore(
        *(_checked(f"score.{name}", score.get(name), kind) for name, kind in kinds)
    )


def _output(output: dict[str, Any]) -> Generation:
    text, ids = _get(output, "text", str), _items(output, "token_ids", int)
    if text is None and ids is None:
        raise RequestError("an output has neither text nor token_ids")
    reason = _get(output, "finish_reason", str)
    return Generation(text, reason, ids, _steps(output, "logprobs", "top"))


def _choice(choice: dict[str, Any]) -> Generation:
    message, logprobs = _get(choice, "message", dict), _get(choice, "logprobs", dict)
    if message is None:
        text = _checked("a choice's text", choice.get("text"), str)
        steps = _completion_steps(logprobs) if logprobs else None
    else:
        text = _checked("a message's content", message.get("content"), str)
        steps = _steps(logprobs or {}, "content", "top_logprobs")
    return Generation(text, _get(choice, "finish_reason", str), None, steps)


def _steps(owner: dict[str, Any], name: str, top: str) -> Positions | None:
    entries = _get(owner, name, list)
    if entries is None:
        return None
    return [
        None if e is None else _step(_token(e), [_token(t) for t in _get(e, top, list) or []])
        for e in entries
    ]


def _completion_steps(logprobs: dict[str, Any]) -> Positions:
    """OpenAI's completions have parallel lists, and a map from text to logprob for the top."""
    texts = _items(logprobs, "tokens", str) or []
    values = _get(logprobs, "token_logprobs", list) or []
    tops = _get(logprobs, "top_logprobs", list) or [None] * len(texts)
    if not len(texts) == len(values) == len(tops):
        raise RequestError("tokens, token_logprobs and top_logprobs have different lengths")

    def token(text: str, value: Any) -> Token:
        return Token(None, text, _checked("a logprob", value, float))

    steps: Positions = []
    for text, value, top in zip(texts, values, tops, strict=True):
        others = [token(*pair) for pair in _checked("top_logprobs", top or {}, dict).items()]
        steps.append(None if value is None else _step(token(text, value), others))
    return steps


def _step(chosen: Token, top: list[Token]) -> Position:
    return Position(chosen, sorted(top, key=lambda token: -token.logprob))


def _token(entry: Any) -> Token:
    logprob = _checked("a logprob", _checked("a token", entry, dict).get("logprob"), float)
    token = Token(_get(entry, "token_id", int), _get(entry, "token", str), logprob)
    if token.id is None and token.text is None:
        raise RequestError("a logprob has neither token nor token_id")
    return token


def _get(owner: dict[str, Any], name: str, kind: type) -> Any:
    value = owner.get(name)
    return None if value is None else _checked(name, value, kind)


def _items(owner: dict[str, Any], name: str, kind: type) -> Any:
    items = _get(owner, name, list)
    return items and [_checked(f"an item of {name}", item, kind) for item in items]


def _checked(name: str, value: Any, kind: type) -> Any:
    if type(value) is kind:
        return value
    # Tools that rewrite JSON turn 0.0 into 0, and tables with gaps turn 5 into 5.0.
    is_whole = type(value) in (int, float) and abs(value) < 2**53 and value == int(value)
    if kind in (int, float) and is_whole:
        return kind(value)
    raise RequestError(f"{name} must be {_KINDS[kind]}, not {shown(value)}")
