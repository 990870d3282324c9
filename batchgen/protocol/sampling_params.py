"""Sampling parameters. Each field is declared with the check that its value must pass.

A check takes the field's name and value, and returns the value in one standard form. That form is
hashed into journals, so it must not change.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

from batchgen.protocol.constraints import checked_response_format, checked_structured_outputs
from batchgen.protocol.errors import RequestError, shown
from batchgen.protocol.vllm_arguments import refuses_vllm_arguments, unknown_argument

MOST_SAMPLES = 16384  # for one request
MOST_CHOICES, MOST_CHOICE_CHARACTERS = 1000, 100_000


def plain(value: Any) -> Any:
    """A NumPy or torch value as Python's own."""
    return value.tolist() if hasattr(value, "tolist") else value


class _Range(NamedTuple):
    kind: type
    least: float
    most: float = 2**63

    def __call__(self, name: str, value: Any) -> Any:
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        # Tables with gaps hold their integers as floats, so 5.0 counts as an integer.
        if not is_number or (self.kind is int and value % 1 != 0):
            wanted = "an integer" if self.kind is int else "a number"
        elif self.least <= value <= self.most:
            return self.kind(value)
        else:
            wanted = f"at most {self.most:g}" if value > self.most else f"at least {self.least:g}"
        raise RequestError(f"{name} must be {wanted}, not {shown(value)}")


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
    if set(map(type, value)) == {int}:
        return tuple(value)
    return tuple(_Range(int, -(2**63))(f"an id in {name}", plain(x)) for x in value)


def _some_token_ids(name: str, value: object) -> tuple[int, ...]:
    if not (tokens := checked_token_ids(name, value)):
        raise RequestError(f"{name} must not be empty")
    return tokens


def _switch(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise RequestError(f"{name} must be true or false, not {shown(value)}")
    return value


def _nonempty_text(name: str, value: object) -> str:
    if value == "":
        raise RequestError(f"{name} must not be an empty string")
    return checked_text(name, value)


def _stops(name: str, value: object) -> tuple[str, ...]:
    stops = value if isinstance(value, list | tuple) else [value]
    return tuple(_nonempty_text(name, stop) for stop in stops)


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
    if len(value) > MOST_CHOICES or sum(map(len, value)) > MOST_CHOICE_CHARACTERS:
        raise RequestError(
            f"{name} may have {MOST_CHOICES:,} texts, "
            f"of {MOST_CHOICE_CHARACTERS:,} characters in all"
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
        biases[int(key)] = _Range(float, -100, 100)(f"a {name}", bias)
    return biases


@dataclass(kw_only=True, unsafe_hash=True)
class SamplingParams:
    """How to generate for one request. `None` leaves a field to the model's defaults.

    docs/requests.md describes each field. A wrong value raises `ValueError`, whether it is given
    here or assigned later.
    """

    max_tokens: Annotated[int | None, _Range(int, 0)] = None
    min_tokens: Annotated[int | None, _Range(int, 0)] = None
    temperature: Annotated[float | None, _Range(float, 0, 1e6)] = None
    top_p: Annotated[float | None, _Range(float, 0, 1)] = None
    top_k: Annotated[int | None, _Range(int, -1)] = None
    min_p: Annotated[float | None, _Range(float, 0, 1)] = None
    n: Annotated[int | None, _Range(int, 1, MOST_SAMPLES)] = None
    seed: Annotated[int | None, _Range(int, -(2**64), 2**64)] = None
    repetition_penalty: Annotated[float | None, _Range(float, 1e-6, 1e6)] = None
    frequency_penalty: Annotated[float | None, _Range(float, -2, 2)] = None
    presence_penalty: Annotated[float | None, _Range(float, -2, 2)] = None
    logit_bias: Annotated[Mapping[int, float] | None, _biases] = None
    stop: Annotated[str | Sequence[str] | None, _stops] = None
    stop_token_ids: Annotated[Sequence[int] | None, checked_token_ids] = None
    ignore_eos: Annotated[bool | None, _switch] = None
    return_token_ids: Annotated[bool | None, _switch] = None
    lora: Annotated[str | None, _nonempty_text] = None
    logprobs: Annotated[int | None, _Range(int, 0, 100)] = None
    prompt_logprobs: Annotated[int | None, _Range(int, 0, 100)] = None
    score_continuation: Annotated[str | Sequence[int] | None, _continuation] = None
    response_format: Annotated[Mapping[str, Any] | None, checked_response_format] = None
    structured_outputs: Annotated[Mapping[str, Any] | None, checked_structured_outputs] = None
    skip_special_tokens: Annotated[bool | None, _switch] = None
    include_stop_str_in_output: Annotated[bool | None, _switch] = None
    allowed_token_ids: Annotated[Sequence[int] | None, _some_token_ids] = None
    thinking_token_budget: Annotated[int | None, _Range(int, 0)] = None
    score_choices: Annotated[Sequence[str] | None, _choices] = None
    prediction: Annotated[str | Sequence[int] | Mapping[str, Any] | None, _prediction] = None

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in _CHECKS:
            raise unknown_argument("SamplingParams", name, _CHECKS)
        if value is not None:
            value = _CHECKS[name](name, plain(value))
            if name in _EXCLUSIVE:
                refuse_clashes(vars(self) | {name: value})
        self.__dict__[name] = value


_CHECKS = {name: hint.__metadata__[0] for name, hint in SamplingParams.__annotations__.items()}
FIELDS = tuple(_CHECKS)
_NOT_WITH_CHOICES = ("score_continuation", "prompt_logprobs")
_EXCLUSIVE = {"structured_outputs", "response_format", "score_choices", *_NOT_WITH_CHOICES}

SamplingParams.__init__ = refuses_vllm_arguments(SamplingParams.__init__)  # type: ignore[method-assign]


def refuse_clashes(values: Mapping[str, Any]) -> None:
    is_formatted = values.get("response_format") not in (None, {"type": "text"})
    if values.get("structured_outputs") and is_formatted:
        raise RequestError("structured_outputs cannot be combined with response_format")
    for name in _NOT_WITH_CHOICES:
        if values.get("score_choices") and values.get(name) is not None:
            raise RequestError(f"score_choices cannot be combined with {name}")


def given(params: SamplingParams) -> dict[str, Any]:
    return {name: value for name, value in vars(params).items() if value is not None}
