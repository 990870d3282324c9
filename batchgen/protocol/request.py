"""Requests and results, as plain data.

The result classes are the schema of every output format. To add a field, declare it on `Result` or
`Output` with `_optional`. JSON lines, the journal, table columns and their readers all follow from
that declaration, in its order.
"""
# ruff: noqa: RUF009 (`_optional` returns a `field`, and no shared default)

import functools
import math
from array import array
from collections.abc import ItemsView, Iterator, KeysView, Sequence, ValuesView
from dataclasses import MISSING, dataclass, field, fields
from typing import Any, Literal, NamedTuple

import msgspec

from batchgen.protocol.errors import RequestError
from batchgen.protocol.images import ImageInput
from batchgen.protocol.options import HARMLESS
from batchgen.protocol.prompt import Prompt
from batchgen.protocol.sampling_params import SamplingParams

FinishReason = Literal["stop", "length", "tool_calls", "repetition"]
ReplyWarning = Literal["unfinished_reasoning", "unparsed_tool_call"]
UNLIMITED = 2**62  # as `max_tokens`: the model, the context or a loop ends the output


class Draft(NamedTuple):
    """A predicted output, for speculative decoding. `token_ids`, if given, cover all of it."""

    text: str | None = None
    token_ids: Sequence[int] = ()
    reasoning: str | None = None
    tool_calls: "tuple[ToolCall, ...]" = ()


class ProgramCall(NamedTuple):
    """Marks a request that a row's program has made. The request has the row's id."""

    key: str  # of its content, and of how often the row has made it before
    is_follow_up: bool  # whether the row has had a result, whose prefix this may share


@dataclass(frozen=True)
class Api:
    """What a request's result can hold, if it is written in the shape of another API."""

    name: str  # for messages and journal keys
    gives: Literal["text", "embeddings", "scores"] = "text"
    splits_reasoning: bool | None = None  # None leaves that to the job.
    defaults: SamplingParams | None = field(default=None, compare=False)  # below the model's own


@dataclass(slots=True, weakref_slot=True)
class Request:
    """Never changed once made. It is not frozen, since that makes it five times as slow to make."""

    id: str | int
    prompt: Prompt | RequestError  # the error, if the request could not be read
    params: SamplingParams = field(default_factory=SamplingParams)
    occurrence: int = 0  # how many earlier requests had this id
    metadata: dict[str, Any] = field(default_factory=dict)
    line: int | None = None
    size: int = 0  # of its text in the file
    api: Api | None = None  # set for a line of an OpenAI Batch file
    echo: bool = False  # whether its outputs begin with the prompt, as OpenAI's completions can
    declined: frozenset[str] = frozenset()  # fields that it turns off, whatever the flags say
    file: str | None = None  # set unless the input is one file, given by its own name
    repeated: dict[str, Any] = field(default_factory=dict)  # from an OpenAI body, for its result
    dimensions: int | None = None  # how many of its embeddings' numbers to keep
    returns_prompt: bool = False  # whether its result is to have the prompt's text
    call: ProgramCall | None = None
    drafts: tuple[Draft, ...] = field(default=(), metadata=HARMLESS)  # an earlier run's outputs
    images: tuple[ImageInput, ...] = ()  # in the order of the prompt's placeholders


def _optional(*options: str) -> Any:
    """A field that is written unless it is None. Any of `options` gives a table its column."""
    return field(default=None, metadata={"asked_by": options})


def _python_only(default: Any) -> Any:
    """A field of vLLM's Python API, which no file has."""
    return field(default=default, compare=False)


class RankedLogprob(NamedTuple):
    """What vLLM's dicts of logprobs hold."""

    logprob: float | None
    rank: int | None  # from 1, or None for a token that is not in `top`
    decoded_token: str | None


class Logprob(msgspec.Struct, gc=False, omit_defaults=True):
    """A token's log-probability. `top` has the likeliest tokens there, and is None in those.

    As in vLLM, it can also be read as a dict by token id, of its own token and then those in `top`.
    """

    token_id: int
    token: str | None  # None with no tokenizer
    logprob: float | None  # None only for the first token of an echoed prompt
    top: "list[Logprob] | None" = None

    def _by_id(self) -> dict[int, RankedLogprob]:
        ranked = [(None, self), *enumerate(self.top or (), 1)]
        return {one.token_id: RankedLogprob(one.logprob, rank, one.token) for rank, one in ranked}

    def __getitem__(self, token_id: int) -> RankedLogprob:
        return self._by_id()[token_id]

    def __iter__(self) -> Iterator[int]:
        return iter(self._by_id())

    def __len__(self) -> int:
        return len(self._by_id())

    def __bool__(self) -> bool:
        return True

    def get(self, token_id: int, default: Any = None) -> Any:
        return self._by_id().get(token_id, default)

    def keys(self) -> KeysView[int]:
        return self._by_id().keys()

    def values(self) -> ValuesView[RankedLogprob]:
        return self._by_id().values()

    def items(self) -> ItemsView[int, RankedLogprob]:
        return self._by_id().items()


@dataclass(frozen=True, kw_only=True)
class Score:
    """A continuation's summed log-probability, and whether greedy decoding would write it."""

    logprob: float
    tokens: int
    is_greedy: bool


@dataclass(frozen=True, kw_only=True)
class ScoredChoice:
    """One of `score_choices`: its summed log-probability, and its share among them all."""

    text: str
    logprob: float
    probability: float


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    """A call of one of the request's tools, as the model wrote it."""

    name: str
    arguments: dict[str, Any]


@dataclass(kw_only=True, slots=True)
class Output:
    """One generation. `text` is None when the model has no tokenizer.

    `reasoning` is None unless it is split from `text`. `warning` says that the reply ended inside
    its reasoning, or that `text` holds a tool call that could not be read.
    """

    text: str | None
    finish_reason: FinishReason
    reasoning: str | None = _optional("reasoning_parser", "tools")
    tool_calls: list[ToolCall] | None = _optional("tools")
    warning: ReplyWarning | None = _optional()
    token_ids: list[int] | None = _optional("return_token_ids")
    logprobs: list[Logprob] | None = _optional("logprobs")
    turns: list[str] | None = _optional("turns_field")  # every answer. `text` is the last.
    index: int = _python_only(0)
    stop_reason: str | int | None = _python_only(None)  # None at the model's end-of-sequence token

    @property
    def cumulative_logprob(self) -> float | None:
        """The sum of its tokens' logprobs, if those were asked for."""
        if self.logprobs is None:
            return None
        return math.fsum(one.logprob or 0 for one in self.logprobs)


@dataclass(kw_only=True, slots=True)
class Usage:
    """Token counts. The prompt counts once, and the completions of all outputs are summed."""

    prompt_tokens: int
    completion_tokens: int
    truncated_tokens: int = 0  # cut from the prompt, and not among `prompt_tokens`
    reasoning_tokens: int = 0  # among `completion_tokens`, where the reasoning is split off


@dataclass(frozen=True, kw_only=True)
class Failure:
    """Why a request failed. `line` is its line in the input file, if it came from one.

    `file` names that file when the job has several, or was given a folder or a glob.
    """

    code: str
    message: str
    line: int | None
    file: str | None = None


@dataclass(kw_only=True, slots=True)
class Result:
    """The result of one request: `outputs` and `usage`, or else `error`."""

    id: str | int
    outputs: list[Output] = field(default_factory=list)
    usage: Usage | None = field(default=None, metadata={"always_written": True})
    error: Failure | None = field(default=None, metadata={"always_written": True})
    prompt_token_ids: list[int] | None = _optional("return_token_ids")
    prompt_logprobs: list[Logprob | None] | None = _optional("prompt_logprobs")
    score: Score | float | None = _optional("score_continuation")  # A float is a classifier's.
    choice: str | None = _optional("score_choices")  # the likeliest of `choices`
    choices: list[ScoredChoice] | None = _optional("score_choices")
    rows: list[dict[str, Any]] | None = None  # what a program has returned. No file shows it so.
    label: str | None = _optional()  # the likeliest of `probs`
    probs: dict[str, float] | None = _optional()
    scores: list[float] | None = _optional()  # for each pair of a /v1/score or /v1/rerank line
    vectors: list[bytes] | None = None  # each prompt's embedding, as float32 in the journal too
    metadata: dict[str, Any] = field(default_factory=dict)
    prompt: str | None = _python_only(None)

    @property
    def embedding(self) -> list[float] | None:
        return array("f", self.vectors[0]).tolist() if self.vectors else None


def failure_of(request: Request, error: RequestError) -> Result:
    failure = Failure(code=error.code, message=str(error), line=request.line, file=request.file)
    return Result(id=request.id, error=failure, metadata=request.metadata)


def json_object(part: Any) -> dict[str, Any]:
    """A result, or a part of one, as a dict. Fields that have their default value are left out.

    `Logprob`s are not converted: there can be millions, and msgspec encodes them directly.
    """
    found = {}
    for name, default in _written_fields(part.__class__):
        value = getattr(part, name)
        if value == default:
            continue
        if type(value) is list and value and _is_part(value[0]):
            value = [json_object(item) for item in value]
        elif _is_part(value):
            value = json_object(value)
        found[name] = value
    return found


def _is_part(value: object) -> bool:
    return hasattr(value, "__dataclass_fields__")  # `is_dataclass`, at a third of its cost


@functools.cache
def _written_fields(kind: Any) -> list[tuple[str, object]]:
    """Each field's name, and the value at which it is left out."""
    return [
        (one.name, MISSING if one.metadata.get("always_written") else one.default)
        for one in fields(kind)
        if one.compare
    ]
