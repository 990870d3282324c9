"""Log-probabilities in the two forms that OpenAI's results have."""

import codecs
from typing import Any

from batchgen.request import Logprob, token_bytes


def for_chat(logprobs: list[Logprob]) -> dict[str, Any]:
    def entry(one: Logprob) -> dict[str, Any]:
        return {
            "token": one.token,
            "logprob": one.logprob,
            "bytes": [*token_bytes(one.token or "")],
        }

    content = [entry(one) | {"top_logprobs": [*map(entry, one.top or ())]} for one in logprobs]
    return {"content": content, "refusal": None}


def for_completion(logprobs: list[Logprob], text: str) -> dict[str, Any]:
    """The likeliest tokens include the chosen one. An echoed prompt's first token has nulls."""

    def likeliest(one: Logprob) -> dict[str | None, float | None] | None:
        found: dict[str | None, float | None] = {}
        for other in (*(one.top or ()), one):
            found.setdefault(other.token, other.logprob)  # Two tokens can have the same text.
        return None if one.logprob is None else found

    return {
        "text_offset": _offsets([one.token or "" for one in logprobs], text),
        "token_logprobs": [one.logprob for one in logprobs],
        "tokens": [one.token for one in logprobs],
        "top_logprobs": [likeliest(one) for one in logprobs],
    }


def _offsets(tokens: list[str], text: str) -> list[int]:
    """Special tokens and a stop string are not in the text, and a first space may not be."""
    decoder, offsets, place = codecs.getincrementaldecoder("utf-8")("replace"), [], 0
    for token in tokens:
        offsets.append(place)
        piece = decoder.decode(token_bytes(token))
        forms = (
            piece,
            piece.removeprefix(" "),
            text[place:] if piece.startswith(text[place:]) else "",
        )
        place += len(next(form for form in forms if text.startswith(form, place)))
    return offsets
