"""Encodes JSON at msgspec's speed, with the bytes of `json.dumps(value, ensure_ascii=False)`.

Users keep golden files, so the spacing and the spelling of floats must never change.
"""

import json
import re
from collections.abc import Iterable

import msgspec

# JSON allows these unescaped, but some programs take them for the end of a line.
_LINE_BREAKS = {chr(code).encode(): b"\\u%04x" % code for code in (0x85, 0x2028, 0x2029)}
# Where msgspec and Python spell a float differently. Each pattern starts with a literal, which
# `re` finds quickly.
_EXPONENT = re.compile(rb"e(?:-\d(?!\d)|\d\d+)")  # 1e-7 for 1e-07, and 1e16 for 1e+16
_SMALL = re.compile(rb"0\.0000(?<!\d0\.0000)\d+")  # 0.00001 for 1e-05


def json_bytes(value: object) -> bytes:
    return _respelt(_encoded(value))


def json_line(value: object) -> bytes:
    return json_bytes(value) + b"\n"


def json_block(values: Iterable[object]) -> list[bytes]:
    """The JSON of each value. This is faster than `json_bytes` for many small ones."""
    return _respelt(b"\n".join(map(_encoded, values))).splitlines()


def _encoded(value: object) -> bytes:
    try:
        return msgspec.json.format(msgspec.json.encode(value), indent=0)
    except (UnicodeEncodeError, TypeError):  # msgspec refuses lone surrogates, and None as a key.
        text = json.dumps(value, ensure_ascii=False, allow_nan=False, default=msgspec.to_builtins)
        return text.encode(errors="replace")


def _respelt(data: bytes) -> bytes:
    if not data.isascii():
        for raw, escaped in _LINE_BREAKS.items():
            data = data.replace(raw, escaped)
    if not (_SMALL.search(data) or _EXPONENT.search(data)):
        return data

    # Strings must not change. Once escaped quotes are masked, every second piece is a string.
    # The masks are control characters, which JSON never holds unescaped.
    pieces = data.replace(b"\\\\", b"\1").replace(b'\\"', b"\2").split(b'"')
    outside = b'"'.join(pieces[::2])
    outside = _EXPONENT.sub(lambda found: b"e%+03d" % int(found[0][1:]), outside)
    outside = _SMALL.sub(lambda found: b"%r" % float(found[0]), outside)
    pieces[::2] = outside.split(b'"')
    return b'"'.join(pieces).replace(b"\2", b'\\"').replace(b"\1", b"\\\\")
