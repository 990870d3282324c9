"""Cut a prompt that is too long, without cutting what frames it."""

from array import array
from collections.abc import Sequence

from batchgen.errors import RequestError
from batchgen.prompt import Chat
from batchgen.text.tokenizer import Tokenizer


def frame_of(tokenizer: Tokenizer, prompt: str | Chat) -> tuple[int, int]:
    """How many leading and trailing tokens to keep, found by varying the text between them.

    For text they are BOS and the like. For a conversation they are the system message with the
    first turn's opening, and the last turn's closing with the assistant's cue.
    """

    def encoded(filler: str) -> list[int]:
        if isinstance(prompt, str):
            return tokenizer.encode(filler)
        turns = [message["role"] != "system" for message in prompt.messages]
        ends = (turns.index(True) if any(turns) else 0, len(turns) - 1)
        messages = enumerate(prompt.messages)
        return tokenizer.encode(
            Chat([m | {"content": filler} if i in ends else m for i, m in messages])
        )

    one, other = encoded("a"), encoded("z")
    return _shared(one, other), _shared(one[::-1], other[::-1])


def truncated(tokens: "array[int]", length: int, side: str, frame: tuple[int, int]) -> "array[int]":
    head, tail = frame
    if head + tail >= length:
        raise RequestError(
            f"the system message and the template take {head + tail:,} tokens, and --truncate "
            f"must cut the whole prompt to {length:,}",
            "prompt_too_long",
        )
    if side == "left":
        return tokens[:head] + tokens[head - length :]
    return tokens[: length - tail] + tokens[len(tokens) - tail :]


def _shared(one: Sequence[int], other: Sequence[int]) -> int:
    return next((i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), 0)
