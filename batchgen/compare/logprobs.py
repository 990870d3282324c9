"""Two runs' logprobs at positions where both saw the same tokens before."""

from collections.abc import Iterator
from dataclasses import dataclass

from batchgen.compare.outcomes import Step, Steps, Token

Key = int | str | None


@dataclass(frozen=True)
class Gap:
    """How far two logprobs of one token are apart. If one is None, `size` is a lower bound."""

    size: float
    of: str  # output, prompt or score
    output: int | None
    position: int | None
    token: Key
    a: float | None
    b: float | None


@dataclass(frozen=True)
class Choice:
    """How one run saw the position where the two part."""

    token: Key
    logprob: float
    other_logprob: float | None  # of the other run's token, if it is among the top
    top_two_margin: float | None

    def is_tied(self, tolerance: float) -> bool:
        other = self.other_logprob
        return other is not None and abs(self.logprob - other) <= tolerance


def first_parting(a: Steps, b: Steps) -> int | None:
    for position, (x, y) in enumerate(zip(a, b, strict=False)):
        if not (_is_same(x.chosen, y.chosen) if x and y else x is y):
            return position
    return None if len(a) == len(b) else min(len(a), len(b))


def largest_gap(a: Steps, b: Steps, last: int | None, of: str, output: int | None) -> Gap | None:
    """Up to position `last`. Past a parting the contexts differ, so a gap would mean nothing."""
    largest, shared = None, a if last is None else a[: last + 1]
    for position, (x, y) in enumerate(zip(shared, b, strict=False)):
        for size, token, in_a, in_b in _gaps(x, y) if x and y else ():
            if largest is None or size > largest.size:
                largest = Gap(size, of, output, position, _name(token), in_a, in_b)
    return largest


def choice_of(own: Step, other: Step) -> Choice:
    rival = next((token for token in own.top if _is_same(token, other.chosen)), None)
    margin = own.top[0].logprob - own.top[1].logprob if len(own.top) > 1 else None
    return Choice(_name(own.chosen), own.chosen.logprob, rival and rival.logprob, margin)


def _gaps(a: Step, b: Step) -> Iterator[tuple[float, Token, float | None, float | None]]:
    by_id = a.chosen.id is not None and b.chosen.id is not None
    in_a, in_b = _listed(a, by_id), _listed(b, by_id)
    for key, token in (in_b | in_a).items():
        x, y = in_a.get(key), in_b.get(key)
        if x and y:
            yield abs(x.logprob - y.logprob), token, x.logprob, y.logprob
        elif (excess := token.logprob - _ceiling(b if x else a)) > 0:
            yield excess, token, x and x.logprob, y and y.logprob


def _listed(step: Step, by_id: bool) -> dict[Key, Token]:
    # Parts of characters can share a text. The chosen token then wins, or else the likeliest.
    return {t.id if by_id else t.text: t for t in [*reversed(step.top), step.chosen]}


def _ceiling(step: Step) -> float:
    """No unlisted token is likelier than this. OpenAI may list the chosen one at any rank."""
    return min((token.logprob for token in step.top if token != step.chosen), default=0)


def _is_same(a: Token, b: Token) -> bool:
    return a.text == b.text if a.id is None or b.id is None else a.id == b.id


def _name(token: Token) -> Key:
    return token.text if token.text or token.id is None else token.id
