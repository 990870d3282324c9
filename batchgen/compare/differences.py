"""What differs between two results of one request."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from batchgen.compare.logprobs import Choice, Gap, choice_of, first_parting, largest_gap
from batchgen.compare.outcomes import Generation, Outcome, Steps

_BEFORE, _AFTER = 30, 40  # characters of text to keep on each side of a divergence


@dataclass(frozen=True, kw_only=True)
class Difference:
    """`a` and `b` are what each run has. docs/compare.md lists the kinds."""

    kind: str
    a: Any = None
    b: Any = None
    output: int | None = None
    position: int | None = None  # of the first token that differs
    character: int | None = None
    before: str | None = None  # the end of the text that both share
    choice_a: Choice | None = None
    choice_b: Choice | None = None
    near_tie: bool = False


@dataclass
class Findings:
    differences: list[Difference] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    one_sided: set[str] = field(default_factory=set)  # fields that only one of the two has

    def check(self, kind: str, a: Any, b: Any, **place: Any) -> None:
        if a != b:
            self.differences.append(Difference(kind=kind, a=a, b=b, **place))

    def both_have(self, name: str, a: Any, b: Any) -> Any:
        """The pair, or None. A run that was asked for less detail is not thereby different."""
        if (a is None) != (b is None):
            self.one_sided.add(name)
        return None if a is None or b is None else (a, b)

    def measure(self, steps: tuple[Steps, Steps], last: int | None, output: int | None) -> None:
        if gap := largest_gap(*steps, last, "prompt" if output is None else "output", output):
            self.gaps.append(gap)


def examine(a: Outcome, b: Outcome, tolerance: float) -> Findings:
    found = Findings()
    found.check("error", a.error, b.error)
    if a.error or b.error:
        return found
    _prompts(a, b, found)
    if found.differences:  # It explains whatever else differs.
        return found

    _scores(a, b, found)
    found.check("output_count", len(a.outputs), len(b.outputs))
    for index, (x, y) in enumerate(zip(a.outputs, b.outputs, strict=False)):
        _generations(x, y, index, tolerance, found)
    # Without token ids, only the count shows that the same text was made from other tokens.
    counts = found.both_have("usage", a.completion_tokens, b.completion_tokens)
    if counts and not found.differences:
        found.check("completion_tokens", *counts)
    return found


def _prompts(a: Outcome, b: Outcome, found: Findings) -> None:
    if counts := found.both_have("usage", a.prompt_tokens, b.prompt_tokens):
        found.check("prompt_tokens", *counts)
    ids = found.both_have("prompt_token_ids", a.prompt_token_ids, b.prompt_token_ids)
    steps = found.both_have("prompt_logprobs", a.prompt_logprobs, b.prompt_logprobs)
    if found.differences:
        return
    position = _parting(ids, steps)
    if position is not None:
        found.differences.append(Difference(kind="prompt", position=position))
    elif steps:
        found.measure(steps, None, None)


def _scores(a: Outcome, b: Outcome, found: Findings) -> None:
    x, y = a.score, b.score
    if x and y and x.tokens == y.tokens:
        size = abs(x.logprob - y.logprob)
        found.gaps.append(Gap(size, "score", None, None, None, x.logprob, y.logprob))
        if x.is_greedy == y.is_greedy:
            return
    found.check("score", x and x._asdict(), y and y._asdict())


def _generations(
    a: Generation, b: Generation, index: int, tolerance: float, found: Findings
) -> None:
    texts = found.both_have("text", a.text, b.text)
    ids = found.both_have("token_ids", a.token_ids, b.token_ids)
    steps = found.both_have("logprobs", a.logprobs, b.logprobs)
    position, character = _parting(ids, steps), _first_difference(*texts) if texts else None
    if steps:
        found.measure(steps, position, index)
    if position is None and character is None and (texts or ids or steps):
        found.check("finish_reason", a.finish_reason, b.finish_reason, output=index)
        return

    facts: dict[str, Any] = {"output": index, "position": position, "character": character}
    if character is not None:
        facts["before"] = texts[0][max(0, character - _BEFORE) : character]
        facts["a"], facts["b"] = (text[character : character + _AFTER] for text in texts)
    elif ids:
        facts["a"], facts["b"] = (tokens[position:][:8] for tokens in ids)
    if steps and position is not None and position < min(map(len, steps)):
        x, y = (side[position] for side in steps)
        if x and y:
            choices = facts["choice_a"], facts["choice_b"] = choice_of(x, y), choice_of(y, x)
            facts["near_tie"] = all(choice.is_tied(tolerance) for choice in choices)
    found.differences.append(Difference(kind="output", **facts))


def _parting(
    ids: tuple[list[int], list[int]] | None, steps: tuple[Steps, Steps] | None
) -> int | None:
    places = ids and _first_difference(*ids), steps and first_parting(*steps)
    return min((place for place in places if isinstance(place, int)), default=None)


def _first_difference(a: Sequence[Any], b: Sequence[Any]) -> int | None:
    if a == b:
        return None
    unequal = (at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(unequal, min(len(a), len(b)))
