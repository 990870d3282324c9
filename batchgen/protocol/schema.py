"""How an option or a request field is declared: once, as an annotated field of its class.

    top_p: Annotated[float | None, Meta(ge=0, le=1), Flag(SAMPLING, "Keep ...", "P")] = None

msgspec checks a value against the type and its `Meta`. A field that needs more than that has a
function in its annotation instead, which takes the field's name and a value, and returns the value
in its standard form. A `Flag` puts the field on the command line.
"""

import dataclasses
import functools
import inspect
import os
import types
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
import msgspec.inspect

from batchgen.protocol.errors import RequestError, shown

Check = Callable[[str, Any], Any]

# The sections of `--help`, in order.
SECTIONS = (
    OPTIONS := "Options",
    INPUT := "Input",
    PROMPTS := "From columns to prompts",
    OUTPUT := "Output",
    MODEL := "Model",
    POOLING := "Embeddings and classifiers",
    SAMPLING := "Sampling",
    SCORING := "Logprobs and structured output",
    REASONING := "Reasoning and tool calls",
    ENGINE := "Engine",
    SCALING := "Scaling",
    GENERAL := "General",
)
_TYPE_NAMES: dict[type, str] = {
    msgspec.inspect.BoolType: "true or false",
    msgspec.inspect.IntType: "an integer",
    msgspec.inspect.FloatType: "a number",
    msgspec.inspect.StrType: "a string",
    msgspec.inspect.DictType: "a JSON object",
}


@dataclass(frozen=True)
class Flag:
    """A field's form on the command line and in `--config`."""

    section: str
    help: str
    metavar: str = "N"  # stands for the value in `--help`
    names: tuple[str, ...] = ()  # if they are not just the field's name with hyphens
    repeatable: bool = False
    negatable: bool = False  # whether a switch also has a --no- form
    reads_file: bool = False  # whether the value @path stands for that file's text


@dataclass(frozen=True)
class Field:
    name: str
    type: Any  # as declared, without the annotations
    default: Any  # `inspect.Parameter.empty` if it is required, and None if a factory makes it
    flag: Flag | None
    check: Check

    @property
    def optional(self) -> bool:
        return types.NoneType in typing.get_args(self.type)

    @property
    def value_type(self) -> Any:
        return _without_none(self.type)

    def keyword(self, annotation: Any) -> inspect.Parameter:
        """The field as a keyword parameter, for the signature of a method or a command."""
        kind = inspect.Parameter.KEYWORD_ONLY
        return inspect.Parameter(self.name, kind, default=self.default, annotation=annotation)


@functools.cache
def fields_of(schema: type) -> Mapping[str, Field]:
    """The declared fields of a dataclass or a named tuple, by name."""
    fields = {}
    for name, hint in typing.get_type_hints(schema, include_extras=True).items():
        kind, *notes = typing.get_args(hint) if typing.get_origin(hint) is Annotated else [hint]
        flag = next((note for note in notes if isinstance(note, Flag)), None)
        bounds = next((note for note in notes if isinstance(note, msgspec.Meta)), msgspec.Meta())
        check = next(filter(callable, notes), None) or type_check(_without_none(kind), bounds)
        fields[name] = Field(name, kind, _default(schema, name), flag, check)
    return fields


def _default(schema: Any, name: str) -> Any:
    if not dataclasses.is_dataclass(schema):
        return schema._field_defaults.get(name, inspect.Parameter.empty)
    has_factory = callable(schema.__dataclass_fields__[name].default_factory)
    return None if has_factory else getattr(schema, name, inspect.Parameter.empty)


def check_fields(instance: Any) -> None:
    """Checks every field of a dataclass, and replaces its value with the standard form."""
    for name, field in fields_of(instance.__class__).items():
        value = getattr(instance, name)
        if value is not None or not field.optional:
            value = os.fspath(value) if isinstance(value, os.PathLike) else plain(value)
            object.__setattr__(instance, name, field.check(name, value))


def type_check(kind: Any, bounds: msgspec.Meta | None = None) -> Check:
    """A check that a value has this type, and is within these bounds."""
    bounded = Annotated[kind, bounds] if bounds else kind

    def check(name: str, value: Any) -> Any:
        # Tables with gaps hold their integers as floats, so 5.0 counts as an integer.
        is_whole = kind is int and isinstance(value, float) and value.is_integer()
        number = int(value) if is_whole else value
        try:
            return msgspec.convert(number, bounded)
        except (msgspec.ValidationError, UnicodeError):
            wanted = _expectation(msgspec.inspect.type_info(bounded), number)
            raise RequestError(f"{name} must be {wanted} not {shown(value)}") from None

    return check


def _expectation(info: Any, value: Any) -> str:
    """What `value` should have been, in words, with the punctuation that follows."""
    if isinstance(info, msgspec.inspect.LiteralType):
        return f"one of {', '.join(map(str, info.values))};"
    numbers = {msgspec.inspect.IntType: (int,), msgspec.inspect.FloatType: (int, float)}
    if type(value) in numbers.get(type(info), ()):
        if info.le is not None and value > info.le:
            return f"at most {info.le:g},"
        return f"at least {info.ge:g}," if info.gt is None else f"above {info.gt:g},"
    return _TYPE_NAMES.get(type(info), "of another type") + ","


def _without_none(kind: Any) -> Any:
    members = typing.get_args(kind)
    if types.NoneType not in members:
        return kind
    return typing.Union[tuple(one for one in members if one is not types.NoneType)]  # noqa: UP007


def plain(value: Any) -> Any:
    """Converts a NumPy or torch value to Python's own types."""
    return value.tolist() if hasattr(value, "tolist") else value
