"""Encodes JSON at msgspec's speed, with the bytes of `json.dumps(value, ensure_ascii=False)`.

Users keep golden files, so the spacing and the spelling of floats must never change.
"""

import json
import re
from collections.abc import Callable

import msgspec

# JSON allows these unescaped, but some programs take them for the end of a line.
_LINE_BREAKS = {chr(code).encode(): b"\\u%04x" % code for code in (0x85, 0x2028, 0x2029)}
# Where msgspec and Python spell a float differently. Each pattern starts with a literal, which
# `re` finds quickly.
_EXPONENT = re.compile(rb"e(?:-\d(?!\d)|\d\d+)")  # 1e-7 for 1e-07, and 1e16 for 1e+16
_SMALL = re.compile(rb"0\.0000(?<!\d0\.0000)\d+")  # 0.00001 for 1e-05
_REST_OF_STRING = re.compile(rb'(?:[^"\\]++|\\.)*+"')


def json_bytes(value: object) -> bytes:
    try:
        data = msgspec.json.encode(value)
    except (UnicodeEncodeError, TypeError):  # msgspec refuses lone surrogates, and None as a key.
        text = json.dumps(value, ensure_ascii=False, allow_nan=False, default=msgspec.to_builtins)
        data = text.encode(errors="replace")
    else:
        if not isinstance(value, str):  # Every line's id comes here, and needs none of this.
            data = msgspec.json.format(data, indent=0)
            data = _respelt(data, _EXPONENT, lambda exponent: b"e%+03d" % int(exponent[1:]))
            data = _respelt(data, _SMALL, lambda number: b"%r" % float(number))
    if not data.isascii():
        for raw, escaped in _LINE_BREAKS.items():
            if raw[-1] in data:  # One byte is found far faster than several.
                data = data.replace(raw, escaped)
    return data


def json_line(value: object) -> bytes:
    return json_bytes(value) + b"\n"


def _respelt(data: bytes, pattern: re.Pattern[bytes], spell: Callable[[bytes], bytes]) -> bytes:
    """Replaces the matches that are outside strings, where an even number of quotes precede."""
    pieces: list[bytes] = []
    copied = searched = 0  # Neither place is inside a string.
    while found := pattern.search(data, searched):
        start, end = found.span()
        before = data[searched:start]
        if b"\\" in before:
            before = before.replace(b"\\\\", b"").replace(b'\\"', b"")
        if before.count(b'"') % 2:  # A hash or base64 may have thousands of matches.
            searched = _REST_OF_STRING.match(data, end).end()  # type: ignore[union-attr]
        else:
            pieces += data[copied:start], spell(found[0])
            copied = searched = end
    return b"".join([*pieces, data[copied:]]) if pieces else data
