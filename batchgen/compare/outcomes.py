"""The schema that `compare` reads results into. None means that the file does not give a value.

It is looser than `Result`, because a file may come from another server or through pandas.
"""

from collections.abc import Generator
from typing import Annotated, Any

from msgspec import Meta, Struct

from batchgen.formats.validation import validated
from batchgen.formats.writers.flat import COUNTS, Entry, as_dict
from batchgen.job.earlier_output import earlier_output
from batchgen.protocol.errors import BatchgenError, RequestError

Whole = int | Annotated[float, Meta(multiple_of=1)]  # In a column with nulls, pandas makes 5 5.0.


class Token(Struct, gc=False):
    """The token at one position. `top` has the likeliest tokens there, in descending order."""

    logprob: Any  # a number, in every token that `_scored` keeps
    token: str | None = None
    token_id: Whole | None = None  # OpenAI's formats have none.
    top: "list[Token] | None" = None

    def __post_init__(self) -> None:
        if self.logprob is not None or self.top != []:
            if type(self.logprob) not in (int, float):
                raise ValueError("logprob must be a number")
            self.logprob = float(self.logprob)
        if self.token is None and self.token_id is None:
            raise ValueError("a logprob has neither token nor token_id")
        self.top = sorted(self.top or (), key=lambda token: -token.logprob)


Tokens = list[Token | None]


def _scored(tokens: Tokens | None) -> Tokens | None:
    """A prompt's first token is null, or with `echo` has a null logprob. Both become None."""
    return tokens and [token if token and token.logprob is not None else None for token in tokens]


class Generation(Struct):
    text: str | None = None
    reasoning: str | None = None
    finish_reason: str | None = None
    logprobs: Tokens | None = None
    token_ids: list[Whole] | None = None
    tool_calls: list[dict[str, Any]] | None = None
    turns: list[str] | None = None

    def __post_init__(self) -> None:
        if self.text is None and self.token_ids is None:
            raise ValueError("an output has neither text nor token_ids")
        self.logprobs = _scored(self.logprobs)


class ContinuationScore(Struct):
    logprob: float
    tokens: Whole
    is_greedy: bool


class ChoiceLogprob(Struct):
    text: str
    logprob: float


class TokenCounts(Struct):
    prompt_tokens: Whole | None = None
    completion_tokens: Whole | None = None


class Outcome(Struct):
    """The parts of a result that `compare` looks at."""

    id: str | int
    line: int | None
    error: str | None  # only the code, since a message may name a line or a path
    outputs: list[Generation]
    usage: TokenCounts
    prompt_token_ids: list[Whole] | None = None
    prompt_logprobs: Tokens | None = None
    score: ContinuationScore | float | None = None
    choice: str | None = None
    choices: list[ChoiceLogprob] | None = None
    label: str | None = None
    probs: dict[str, float] | None = None
    scores: list[float] | None = None
    embedding: list[float] | None = None
    embeddings: list[list[float]] | None = None
    columns: dict[str, Any] | None = None  # of a program's row, which has no other result

    def __post_init__(self) -> None:
        self.prompt_logprobs = _scored(self.prompt_logprobs)

    @property
    def is_pooled(self) -> bool:
        """Whether it is an embedding or a classifier's result."""
        numbers = self.probs or self.scores or self.embedding or self.embeddings
        return bool(numbers) or isinstance(self.score, float)


def read_outcomes(name: str, id_field: str | None = None) -> Generator[Outcome, None, None]:
    """An invalid line ends the comparison, since skipping it could hide a difference."""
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
    found: dict[str, Any] = {"id": entry.id, "line": entry.line}
    found["error"] = str(error) if error else None
    outcome = validated(Outcome, entry.outcome | found | {"usage": entry.outcome["usage"] or {}})
    if {*entry.asked} - {"id"} == {"error", *COUNTS}:
        outcome.columns = as_dict(entry.columns)  # Validation would lose the row's class.
    return outcome
