"""Values as the bytes of JSON."""

import functools
import json
import uuid

from batchgen.protocol.logprobs import PackedLogprobs

# JSON allows these raw, but some programs take them for the end of a line.
_LINE_BREAKS = {chr(code): f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}
_STAND_IN = uuid.uuid4().hex  # holds the place of logprobs, and is in nobody's text


def json_bytes(value: object) -> bytes:
    packed: list[PackedLogprobs] = []

    def stand_in(logprobs: PackedLogprobs) -> str:
        packed.append(logprobs)
        return _STAND_IN

    text = json.dumps(
        value, ensure_ascii=False, allow_nan=False, check_circular=False, default=stand_in
    )
    if not text.isascii():
        for raw, escaped in _LINE_BREAKS.items():
            text = text.replace(raw, escaped)
    data = text.encode(errors="replace")  # An error's message may quote broken text.
    if not packed:
        return data
    parts = [b""] * (2 * len(packed) + 1)
    parts[::2] = data.split(f'"{_STAND_IN}"'.encode())
    parts[1::2] = map(_logprobs_json, packed)
    return b"".join(parts)


def json_line(value: object) -> bytes:
    return json_bytes(value) + b"\n"


def _logprobs_json(packed: PackedLogprobs) -> bytes:
    """The bytes that `json` would give its list, from three pieces for each entry:

    {"token_id": 7, "token": " a", "logprob":     -0.25     , "top": [
    {"token_id": 9, "token": " the", "logprob":   -0.125    }]},
    """
    if packed.json is None:
        width, size = packed.width, len(packed.tokens)
        ends = [b', "top": [', *[b"}, "] * (width - 1)]
        ends[-1] = ends[-1].removesuffix(b", ") + b"]}, "
        pieces = [b""] * (3 * size)
        pieces[::3] = map(_opening, packed.token_ids.tolist(), packed.tokens)
        pieces[1::3] = _numbers(packed) if size else ()
        pieces[2::3] = ends * (size // width)
        pieces.insert(0, b"[null, " if packed.is_prompt else b"[")
        pieces[-1] = pieces[-1].removesuffix(b", ") + b"]"
        packed.json = b"".join(pieces)
    return packed.json


@functools.lru_cache(2**16)
def _opening(token_id: int, token: str | None) -> bytes:
    return b'{"token_id": %d, "token": %b, "logprob": ' % (token_id, json_bytes(token))


def _numbers(packed: PackedLogprobs) -> list[bytes]:
    """pydantic prints floats four times as fast as Python, and alike but for those with an e."""
    from pydantic_core import to_json

    values = packed.logprobs.tolist()
    numbers = to_json(values)[1:-1].split(b",")
    for place in (abs(packed.logprobs) < 1e-4).nonzero()[0].tolist():
        numbers[place] = b"%r" % values[place]
    return numbers
