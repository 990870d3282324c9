"""Sampling parameters, and the values that each may take."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from batchgen.data.constraints import checked_response_format, checked_structured_outputs
from batchgen.data.errors import RequestError, shown

MOST_SAMPLES = 16384  # for one request

# The type, least value and greatest value of each numeric field.
_RANGES: dict[str, tuple[type, float, float]] = {
    "max_tokens": (int, 0, 2**63),
    "min_tokens": (int, 0, 2**63),
    "temperature": (float, 0, 1e6),
    "top_p": (float, 0, 1),
    "top_k": (int, -1, 2**63),
    "min_p": (float, 0, 1),
    "n": (int, 1, MOST_SAMPLES),
    "seed": (int, -(2**64), 2**64),
    "repetition_penalty": (float, 1e-6, 1e6),
    "frequency_penalty": (float, -2, 2),
    "presence_penalty": (float, -2, 2),
    "logprobs": (int, 0, 100),
    "prompt_logprobs": (int, 0, 100),
}


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to generate for one request. `None` leaves a field to the model's defaults.

    docs/requests.md describes each field. A wrong value raises `ValueError`.
    """

    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    n: int | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool | None = None
    return_token_ids: bool | None = None
    lora: str | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    score_continuation: str | Sequence[int] | None = None
    response_format: Mapping[str, Any] | None = None
    structured_outputs: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        for name, value in given(self).items():
            object.__setattr__(self, name, _checked(name, plain(value)))
        if self.structured_outputs and self.response_format not in (None, {"type": "text"}):
            raise RequestError("structured_outputs cannot be combined with response_format")


FIELDS = tuple(field.name for field in dataclasses.fields(SamplingParams))


def given(params: SamplingParams) -> dict[str, Any]:
    return {name: value for name, value in vars(params).items() if value is not None}


def plain(value: Any) -> Any:
    """A NumPy or torch value as Python's own."""
    return value.tolist() if hasattr(value, "tolist") else value


def checked_text(name: str, value: object) -> str:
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
    if set(map(type, value)) == {int}:
        return tuple(value)
    return tuple(_number(f"an id in {name}", plain(x), int, -(2**63), 2**63) for x in value)


def _checked(name: str, value: object) -> object:
    if name in _RANGES:
        return _number(name, value, *_RANGES[name])
    if name == "stop":
        stops = value if isinstance(value, list | tuple) else [value]
        if "" in stops:
            raise RequestError("stop must not be an empty string")
        return tuple(checked_text(name, stop) for stop in stops)
    if name == "lora":
        if value == "":
            raise RequestError("lora must not be an empty string")
        return checked_text(name, value)
    if name == "response_format":
        return checked_response_format(value)
    if name == "structured_outputs":
        return checked_structured_outputs(value)
    if name == "score_continuation":
        if not isinstance(value, str | list | tuple) or not value:
            raise RequestError(f"{name} must be some text or token ids, not {shown(value)}")
        return (checked_text if isinstance(value, str) else checked_token_ids)(name, value)
    if name == "stop_token_ids":
        return checked_token_ids(name, value)
    if name == "logit_bias":
        if not isinstance(value, Mapping):
            raise RequestError(f"logit_bias must map token ids to numbers, not {shown(value)}")
        return {
            _bias_token(k): _number("a logit_bias", plain(v), float, -100, 100)
            for k, v in value.items()
        }
    if not isinstance(value, bool):
        raise RequestError(f"{name} must be true or false, not {shown(value)}")
    return value


def _number(name: str, value: object, kind: type, least: float, most: float) -> Any:
    # Tables with gaps hold their integers as floats, so 5.0 counts as an integer.
    if (
        isinstance(value, bool)
        or not isinstance(value, int | float)
        or (kind is int and isinstance(value, float) and not value.is_integer())
    ):
        wanted = "an integer" if kind is int else "a number"
        raise RequestError(f"{name} must be {wanted}, not {shown(value)}")
    if not least <= value <= most:
        bound = f"at most {most:g}" if value > most else f"at least {least:g}"
        raise RequestError(f"{name} must be {bound}, not {shown(value)}")
    return kind(value)


def _bias_token(key: object) -> int:
    key = plain(key)
    if type(key) is int or (isinstance(key, str) and key.isdecimal() and len(key) < 20):
        return int(key)
    raise RequestError(f"a logit_bias key must be a token id, not {shown(key)}")
