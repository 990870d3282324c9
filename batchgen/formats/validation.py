"""Check the JSON that batchgen reads back, such as results and manifests, against a dataclass."""

import functools
from typing import Any, TypeVar, cast

from batchgen.protocol.errors import RequestError, shown

T = TypeVar("T")

_WANTED = {  # by pydantic's name for the fault
    "string_type": "a string",
    "int_type": "an integer",
    "float_type": "a number",
    "bool_type": "true or false",
    "list_type": "a list",
    "dict_type": "an object",
    "dataclass_type": "an object",
}


def validated(kind: type[T], value: object) -> T:
    """`value` as a `kind`, or an error that says in JSON's words where it is first wrong."""
    import pydantic  # `batchgen --help` should not wait for it.

    try:
        instance: T = _adapter(cast(type, kind)).validate_python(value)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        where, wanted = ".".join(map(str, fault["loc"])) or "it", _WANTED.get(fault["type"])
        if wanted:
            raise RequestError(f"{where} must be {wanted}, not {shown(fault['input'])}") from None
        cause = fault["msg"].removeprefix("Value error, ")
        is_missing = fault["type"] == "missing"
        raise RequestError(f"{where} is missing" if is_missing else f"{where}: {cause}") from None
    return instance


@functools.cache
def _adapter(kind: Any) -> Any:
    import pydantic

    return pydantic.TypeAdapter(kind)
