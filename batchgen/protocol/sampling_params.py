"""The sampling fields of a request. See schema.py for how a field is declared.

A check returns a value in its standard form. Journals hold a hash of that form, so it must never
change.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
from msgspec import Meta

from batchgen.protocol.constraints import checked_response_format, checked_structured_outputs
from batchgen.protocol.errors import RequestError, shown
from batchgen.protocol.schema import (
    REASONING,
    SAMPLING,
    SCORING,
    Flag,
    fields_of,
    plain,
    type_check,
)
from batchgen.protocol.vllm_arguments import set_keywords, unknown_argument

MAX_SAMPLES = 16384  # for one request
MAX_CHOICES = 1000
MAX_CHOICE_CHARACTERS = 100_000  # of all the choices together
MAX_BAD_WORDS = 1000
_MAX_BAD_WORD_CHARACTERS = 1000
_MAX_INTEGER = 2**63 - 1
_MAX_SEED = 2**64

_COUNT = Meta(ge=0, le=_MAX_INTEGER)
_PROBABILITY = Meta(ge=0, le=1)
_PENALTY = Meta(ge=-2, le=2)
_TOP_LOGPROBS = Meta(ge=0, le=100)
_integer = type_check(int)
_bias = type_check(float, Meta(ge=-100, le=100))


class _TokenIds(msgspec.Struct, array_like=True):
    """msgspec prepares a struct's type once, and a bare `tuple[int, ...]` at every call."""

    ids: tuple[int, ...]


def checked_text(name: str, value: object) -> str:
    if isinstance(value, bytes):
        raise RequestError(f"{name} is bytes, not text: decode it first")
    if not isinstance(value, str):
        raise RequestError(f"{name} must be a string, not {shown(value)}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        half = ord(value[error.start])
        raise RequestError(f"{name} is not valid Unicode: lone surrogate U+{half:04X}") from None
    return value


def checked_token_ids(name: str, value: object) -> tuple[int, ...]:
    value = plain(value)
    if not isinstance(value, list | tuple):
        raise RequestError(f"{name} must be a list of token ids, not {shown(value)}")
    try:
        return msgspec.convert((value,), _TokenIds).ids
    except (msgspec.ValidationError, UnicodeError):  # They may be NumPy's, or whole floats.
        return tuple(_integer(f"an id in {name}", plain(token)) for token in value)


def _some_token_ids(name: str, value: object) -> tuple[int, ...]:
    if not (tokens := checked_token_ids(name, value)):
        raise RequestError(f"{name} must not be empty")
    return tokens


def _seed(name: str, value: object) -> int:
    seed: int = _integer(name, value)
    if abs(seed) > _MAX_SEED:  # msgspec's own bounds end at 63 bits.
        raise RequestError(f"{name} must be between -2**64 and 2**64, not {shown(value)}")
    return seed


def _nonempty_text(name: str, value: object) -> str:
    if value == "":
        raise RequestError(f"{name} must not be an empty string")
    return checked_text(name, value)


def _stops(name: str, value: object) -> tuple[str, ...]:
    stops = value if isinstance(value, list | tuple) else [value]
    return tuple(_nonempty_text(name, stop) for stop in stops)


def _bad_words(name: str, value: object) -> tuple[str, ...]:
    if not isinstance(value, list | tuple) or len(value) > MAX_BAD_WORDS:
        raise RequestError(
            f"{name} must be a list of up to {MAX_BAD_WORDS:,} strings, not {shown(value)}"
        )
    for word in value:
        if not 0 < len(checked_text(f"a word in {name}", word)) <= _MAX_BAD_WORD_CHARACTERS:
            raise RequestError(
                f"a word in {name} must have 1 to {_MAX_BAD_WORD_CHARACTERS:,} characters"
            )
    return tuple(value)


def _continuation(name: str, value: object) -> object:
    if not isinstance(value, str | list | tuple) or not value:
        raise RequestError(f"{name} must be some text or token ids, not {shown(value)}")
    return (checked_text if isinstance(value, str) else checked_token_ids)(name, value)


def _prediction(name: str, value: object) -> str | tuple[int, ...]:
    """Text, token ids, or OpenAI's object, whose content is text or a list of text parts."""
    if isinstance(value, list | tuple):
        return checked_token_ids(name, value)
    if isinstance(value, str):
        return checked_text(name, value)
    if not isinstance(value, Mapping) or value.get("type") != "content":
        raise RequestError(
            f'{name} must be text, token ids or {{"type": "content", "content": ...}}, '
            f"not {shown(value)}"
        )
    content = value.get("content")
    if not isinstance(content, list | tuple):
        return checked_text(f"{name}.content", content)
    for part in content:
        if not isinstance(part, Mapping) or part.get("type") != "text":
            raise RequestError(f"{name}.content may have only text parts, not {shown(part)}")
    return "".join(checked_text(f"a text in {name}.content", part.get("text")) for part in content)


def _choices(name: str, value: object) -> tuple[str, ...]:
    if not (isinstance(value, list | tuple) and value and all(isinstance(x, str) for x in value)):
        raise RequestError(f"{name} must be a list of strings, not {shown(value)}")
    if len(value) > MAX_CHOICES or sum(map(len, value)) > MAX_CHOICE_CHARACTERS:
        raise RequestError(
            f"{name} may have {MAX_CHOICES:,} texts, of {MAX_CHOICE_CHARACTERS:,} characters in all"
        )
    if len(set(value)) < len(value):
        raise RequestError(f"{name} has {shown(max(value, key=value.count))} more than once")
    return tuple(_nonempty_text(name, text) for text in value)


def _biases(name: str, value: object) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise RequestError(f"{name} must map token ids to numbers, not {shown(value)}")
    biases = {}
    for key, bias in zip(map(plain, value), map(plain, value.values()), strict=True):
        if not (type(key) is int or (isinstance(key, str) and key.isdecimal() and len(key) < 20)):
            raise RequestError(f"a {name} key must be a token id, not {shown(key)}")
        biases[int(key)] = _bias(f"a {name}", bias)
    return biases


@dataclass(kw_only=True, unsafe_hash=True)
class SamplingParams:
    """How to generate for one request. `None` leaves a field to the model's defaults.

    docs/requests.md describes each field. A wrong value raises `ValueError`, whether it is given
    here or assigned later.
    """

    max_tokens: Annotated[
        int | None,
        _COUNT,
        Flag(SAMPLING, "Maximum tokens to generate. Default: 256, or no limit in a conversation."),
    ] = None
    min_tokens: Annotated[
        int | None, _COUNT, Flag(SAMPLING, "Generate at least this many tokens before stopping.")
    ] = None
    temperature: Annotated[
        float | None,
        Meta(ge=0, le=1e6),
        Flag(SAMPLING, "0 is greedy, and the default unless the model sets another.", "T"),
    ] = None
    top_p: Annotated[
        float | None,
        _PROBABILITY,
        Flag(SAMPLING, "Sample from the likeliest tokens whose probabilities sum to P.", "P"),
    ] = None
    top_k: Annotated[
        int | None,
        Meta(ge=-1, le=_MAX_INTEGER),
        Flag(SAMPLING, "Sample from the K likeliest tokens. 0 is off.", "K"),
    ] = None
    min_p: Annotated[
        float | None,
        _PROBABILITY,
        Flag(SAMPLING, "Sample from tokens at least P times as likely as the best.", "P"),
    ] = None
    n: Annotated[
        int | None,
        Meta(ge=1, le=MAX_SAMPLES),
        Flag(SAMPLING, "Outputs for each request.", names=("--n", "-n")),
    ] = None
    seed: Annotated[int | None, _seed] = None
    repetition_penalty: Annotated[
        float | None, Meta(ge=1e-6, le=1e6), Flag(SAMPLING, "Above 1 discourages repeats.", "X")
    ] = None
    frequency_penalty: Annotated[
        float | None, _PENALTY, Flag(SAMPLING, "Lower a token's logit by X for each use.", "X")
    ] = None
    presence_penalty: Annotated[
        float | None, _PENALTY, Flag(SAMPLING, "Lower a token's logit by X once it is used.", "X")
    ] = None
    logit_bias: Annotated[Mapping[int, float] | None, _biases] = None
    stop: Annotated[
        str | Sequence[str] | None,
        _stops,
        Flag(SAMPLING, "End an output at this text.", "TEXT", repeatable=True),
    ] = None
    stop_token_ids: Annotated[Sequence[int] | None, checked_token_ids] = None
    ignore_eos: Annotated[bool | None, Flag(SAMPLING, "Continue past end tokens.")] = None
    return_token_ids: Annotated[bool | None, Flag(SCORING, "Write token ids too.")] = None
    lora: Annotated[str | None, _nonempty_text] = None
    logprobs: Annotated[
        int | None,
        _TOP_LOGPROBS,
        Flag(SCORING, "Write each output token's logprob, and the K likeliest tokens.", "K"),
    ] = None
    prompt_logprobs: Annotated[
        int | None, _TOP_LOGPROBS, Flag(SCORING, "Like --logprobs, for the prompt's tokens.", "K")
    ] = None
    score_continuation: Annotated[str | Sequence[int] | None, _continuation] = None
    response_format: Annotated[
        Mapping[str, Any] | None,
        checked_response_format,
        Flag(SCORING, "OpenAI's response_format.", "JSON", reads_file=True),
    ] = None
    structured_outputs: Annotated[
        Mapping[str, Any] | None,
        checked_structured_outputs,
        Flag(SCORING, "An object with json, regex, choice or grammar.", "JSON", reads_file=True),
    ] = None
    skip_special_tokens: Annotated[
        bool | None,
        Flag(SAMPLING, "Leave special tokens out of the text. Default: on.", negatable=True),
    ] = None
    include_stop_str_in_output: Annotated[
        bool | None, Flag(SAMPLING, "Keep the stop string in the text.")
    ] = None
    allowed_token_ids: Annotated[Sequence[int] | None, _some_token_ids] = None
    bad_words: Annotated[Sequence[str] | None, _bad_words] = None
    thinking_token_budget: Annotated[
        int | None, _COUNT, Flag(REASONING, "End the reasoning after this many tokens, and answer.")
    ] = None
    score_choices: Annotated[
        Sequence[str] | None,
        _choices,
        Flag(
            SCORING,
            "A label to score as the continuation, instead of generating. It may contain {column}.",
            "TEXT",
            names=("--choice",),
            repeatable=True,
        ),
    ] = None
    prediction: Annotated[str | Sequence[int] | Mapping[str, Any] | None, _prediction] = None

    if not TYPE_CHECKING:  # The generated `__init__` would call `__setattr__` for every field.

        def __init__(self, **values: Any) -> None:
            self.__dict__.update(_UNSET)
            for name, value in values.items():
                setattr(self, name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in FIELDS:
            raise unknown_argument("SamplingParams", name, FIELDS)
        if value is not None:
            value = FIELDS[name].check(name, plain(value))
            if name in _EXCLUSIVE:
                refuse_clashes(vars(self) | {name: value})
        self.__dict__[name] = value


FIELDS = fields_of(SamplingParams)
_UNSET = dict.fromkeys(FIELDS)
_NOT_WITH_CHOICES = ("score_continuation", "prompt_logprobs")
_EXCLUSIVE = {"structured_outputs", "response_format", "score_choices", *_NOT_WITH_CHOICES}

set_keywords(SamplingParams.__init__, FIELDS.values())
# Requests that set nothing share this object, which the engine then resolves once. Never modify it.
NO_PARAMS = SamplingParams()


def refuse_clashes(values: Mapping[str, Any]) -> None:
    is_formatted = values.get("response_format") not in (None, {"type": "text"})
    if values.get("structured_outputs") and is_formatted:
        raise RequestError("structured_outputs cannot be combined with response_format")
    for name in _NOT_WITH_CHOICES:
        if values.get("score_choices") and values.get(name) is not None:
            raise RequestError(f"score_choices cannot be combined with {name}")


def needs_temperature(values: Mapping[str, Any]) -> str | None:
    """A field of `values` that asks for sampling, if none of them is a temperature."""
    if values.keys() & {"temperature", "score_choices", "score_continuation"}:
        return None
    greedy = {"n": (1,), "top_p": (0, 1), "top_k": (-1, 0, 1), "min_p": (0, 1)}
    return next((k for k in greedy if k in values and values[k] not in greedy[k]), None)


def given(params: SamplingParams) -> dict[str, Any]:
    if params is NO_PARAMS:
        return {}
    return {name: value for name, value in vars(params).items() if value is not None}
