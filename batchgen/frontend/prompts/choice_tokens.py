"""The tokens of each choice, as the continuation of one prompt.

A choice is tokenised joined to the prompt, since tokens can span the boundary. After "It is " the
choices "yes" and "no" take the prompt's last token, the space, and become " yes" and " no". So the
prompt keeps only the tokens that all the joined texts begin with, and every later one is scored.

Only the prompt's end is tokenised again. Most lines of a job end alike, so that is cached.
"""

import functools
from collections.abc import Sequence
from os.path import commonprefix
from typing import NamedTuple

from batchgen.frontend.tokenizer import Tokenizer
from batchgen.protocol.errors import RequestError

_MIN_END = 16  # characters
_MAX_JOINED = 2**21  # characters of the end, times the choices
_AGREEING = 3  # tokens before the boundary that must be the same in the end as in the whole prompt

Tokens = tuple[int, ...]


class _Joined(NamedTuple):
    end: Tokens  # of the prompt's end alone
    taken: int  # how many of those have gone to the choices
    lead: Tokens
    choices: tuple[Tokens, ...]


def tokenise_choices(
    tokenizer: Tokenizer, text: str, tokens: Sequence[int], choices: tuple[str, ...], lead: str = ""
) -> tuple[int, Tokens, tuple[Tokens, ...]]:
    """How many of the prompt's `tokens` are kept, the tokens of `lead`, and those of each choice.

    `lead` is markup between the prompt and the choices. It is not scored.
    """
    size = _MIN_END
    while size * len(choices) <= _MAX_JOINED:
        end, taken, lead_tokens, scored = _join(tokenizer, text[-size:], lead, choices)
        checked = taken + _AGREEING
        if size >= len(text) or (len(end) > checked and end[-checked:] == (*tokens[-checked:],)):
            return len(tokens) - taken, lead_tokens, scored
        size *= 2
    raise RequestError(
        "the prompt ends in too long a run of like characters to tokenise with each choice: "
        "end it with a word or a newline"
    )


@functools.lru_cache(maxsize=32)
def _join(tokenizer: Tokenizer, end: str, lead: str, choices: tuple[str, ...]) -> _Joined:
    alone = tuple(tokenizer.encode_bare(end))
    led, *joined = (tuple(tokenizer.encode_bare(end + lead + text)) for text in ("", *choices))
    shared = len(commonprefix([led, *joined]))  # noqa: RUF071
    kept = len(commonprefix([alone, led[:shared]]))  # noqa: RUF071
    scored = tuple(tokens[shared:] for tokens in joined)
    return _Joined(alone, len(alone) - kept, led[kept:shared], scored)
