"""Result lines, batchgen's or OpenAI's, read into one form. None is what a line does not give."""

from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import AliasChoices, BeforeValidator, Field, StrictBool, StrictFloat, StrictInt

from batchgen.formats.validation import validated
from batchgen.formats.writers.flat import Entry
from batchgen.job.earlier_output import earlier_output
from batchgen.protocol.errors import BatchgenError, RequestError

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


def _unless_unscored(token: object) -> object:
    is_echoed = (
        isinstance(token, dict) and token.get("logprob", 0) is None and token.get("top") == []
    )
    return None if is_echoed else token


# A prompt's first token has no logprob. It is null, or with `echo` a token whose logprob is null.
Tokens = list[Annotated[Token | None, BeforeValidator(_unless_unscored)]]


@dataclass
class Generation:
    text: str | None = None
    finish_reason: str | None = None
    logprobs: Tokens | None = None
    token_ids: list[Whole] | None = None
    reasoning: str | None = None
    tool_calls: list[dict[str, Any]] | None = None

    def __post_init__(self) -> None:
        if self.text is None and self.token_ids is None:
            raise ValueError("it has neither text nor token_ids")


@dataclass
class ContinuationScore:
    logprob: StrictFloat
    tokens: Whole
    is_greedy: StrictBool


@dataclass
class ChoiceScore:
    text: str
    logprob: StrictFloat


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
    choice: str | None = None
    choices: list[ChoiceScore] | None = None


def read_outcomes(name: str, id_field: str | None = None) -> Generator[Outcome, None, None]:
    """A line that is no result ends the comparison: skipping it could hide a difference."""
    with earlier_output(name, id_field) as earlier:
        for entry in earlier.entries:
            try:
                outcome = _outcome(entry)
            except RequestError as error:
                raise BatchgenError(f"{earlier.name}:{entry.line}: {error}") from None
            yield outcome


def _outcome(entry: Entry) -> Outcome:
    error = entry.outcome["error"]
    if isinstance(error, dict):
        error = error.get("code") or error.get("type") or "unknown"
    found = {"id": entry.id, "line": entry.line, "error": str(error) if error else None}
    return validated(Outcome, entry.outcome | found | {"usage": entry.outcome["usage"] or {}})


def _is_whole(value: object) -> bool:
    return isinstance(value, float) and value.is_integer()
