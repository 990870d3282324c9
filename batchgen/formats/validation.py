"""Checks the JSON that batchgen reads back, such as results and manifests, against a type."""

from typing import TypeVar

import msgspec

from batchgen.protocol.errors import RequestError, shown

T = TypeVar("T")


def validated(kind: type[T], value: object) -> T:
    """`value` as a `kind`, or a `RequestError` that names the first wrong field."""
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise RequestError(str(error)) from None
    except UnicodeEncodeError as error:  # A key has a lone surrogate.
        raise RequestError(f"{shown(error.object)} is not valid Unicode") from None
