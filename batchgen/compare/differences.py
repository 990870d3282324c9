"""What differs between two results of one request: their texts, tokens and logprobs."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from msgspec import to_builtins

from batchgen.compare.outcomes import Generation, Outcome, Token, Tokens, Whole
from batchgen.formats.readers.jsons import parse_json
from batchgen.formats.writers.stored import TextRow
from batchgen.formats.writers.tables import as_text
from batchgen.protocol.errors import RequestError

Key = Whole | str | None
_BEFORE, _AFTER = 30, 40  # characters of text to keep on each side of a divergence


@dataclass(frozen=True)
class Gap:
    """How far two logprobs of one token are apart. If one is None, `size` is a lower bound."""

    size: float
    of: str  # output, prompt, score, choice, label, embedding or column
    output: int | None
    position: int | None
    token: Key
    a: float | None
    b: float | None


@dataclass(frozen=True)
class TokenChoice:
    """The token that one run chose at the position where the two runs diverge."""

    token: Key
    logprob: float
    other_logprob: float | None  # of the other run's token, if it is among the top
    top_two_margin: float | None

    def is_tied(self, tolerance: float) -> bool:
        other = self.other_logprob
        return other is not None and abs(self.logprob - other) <= tolerance


def first_divergent_token(a: Tokens, b: Tokens) -> int | None:
    for position, (x, y) in enumerate(zip(a, b, strict=False)):
        if not (_is_same(x, y) if x and y else x is y):
            return position
    return None if len(a) == len(b) else min(len(a), len(b))


def largest_gap(a: Tokens, b: Tokens, last: int | None, of: str, output: int | None) -> Gap | None:
    """Up to position `last`. After a divergence the contexts differ, so gaps mean nothing."""
    largest, shared = None, a if last is None else a[: last + 1]
    for position, (x, y) in enumerate(zip(shared, b, strict=False)):
        for size, token, in_a, in_b in _gaps(x, y) if x and y else ():
            if largest is None or size > largest.size:
                largest = Gap(size, of, output, position, _name(token), in_a, in_b)
    return largest


def token_choice(own: Token, other: Token) -> TokenChoice:
    top = own.top or []
    rival = next((token for token in top if _is_same(token, other)), None)
    margin = top[0].logprob - top[1].logprob if len(top) > 1 else None
    return TokenChoice(_name(own), own.logprob, rival.logprob if rival else None, margin)


def _gaps(a: Token, b: Token) -> Iterator[tuple[float, Token, float | None, float | None]]:
    by_id = a.token_id is not None and b.token_id is not None
    in_a, in_b = _listed(a, by_id), _listed(b, by_id)
    for key, token in (in_b | in_a).items():
        x, y = in_a.get(key), in_b.get(key)
        if x and y:
            yield abs(x.logprob - y.logprob), token, x.logprob, y.logprob
        elif (excess := token.logprob - _ceiling(b if x else a)) > 0:
            yield excess, token, x.logprob if x else None, y.logprob if y else None


def _listed(step: Token, by_id: bool) -> dict[Key, Token]:
    # Parts of characters can share a text. The chosen token then wins, or else the likeliest.
    return {t.token_id if by_id else t.token: t for t in [*reversed(step.top or []), step]}


def _ceiling(step: Token) -> float:
    """No unlisted token is likelier than this. OpenAI may list the chosen one at any rank."""
    chosen = step.logprob, step.token, step.token_id
    others = (one for one in step.top or [] if (one.logprob, one.token, one.token_id) != chosen)
    return min((one.logprob for one in others), default=0)


def _is_same(a: Token, b: Token) -> bool:
    return (
        a.token == b.token if a.token_id is None or b.token_id is None else a.token_id == b.token_id
    )


def _name(token: Token) -> Key:
    return token.token if token.token or token.token_id is None else token.token_id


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
    choice_a: TokenChoice | None = None
    choice_b: TokenChoice | None = None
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
        """The pair, or None. A field that only one run was asked for is no difference."""
        if (a is None) != (b is None):
            self.one_sided.add(name)
        return None if a is None or b is None else (a, b)

    def measure(self, steps: tuple[Tokens, Tokens], last: int | None, output: int | None) -> None:
        if gap := largest_gap(*steps, last, "prompt" if output is None else "output", output):
            self.gaps.append(gap)


def examine(a: Outcome, b: Outcome, tolerance: float) -> Findings:
    found = Findings()
    found.check("error", a.error, b.error)
    if a.error or b.error:
        return found
    _columns(a.columns or {}, b.columns or {}, tolerance, found)
    _prompts(a, b, found)
    if found.differences:  # A different row or prompt explains every other difference.
        return found

    _scores(a, b, found)
    _choices(a, b, tolerance, found)
    _pooled(a, b, tolerance, found)
    found.check("output_count", len(a.outputs), len(b.outputs))
    for index, (x, y) in enumerate(zip(a.outputs, b.outputs, strict=False)):
        _generations(x, y, index, tolerance, found)
    # Without token ids, only the count shows that the same text was made from other tokens.
    counts = found.both_have("usage", a.usage.completion_tokens, b.usage.completion_tokens)
    if counts and not found.differences:
        found.check("completion_tokens", *counts)
    return found


def _columns(a: dict[str, Any], b: dict[str, Any], tolerance: float, found: Findings) -> None:
    """A CSV has every cell as text, with nothing for a null."""
    for name in a | b:
        x, y = a.get(name), b.get(name)
        if x == y or (as_text(x) or "") == (as_text(y) or ""):
            continue
        pairs = list(_unequal_parts(_decoded(x, a), _decoded(y, b)))
        if pairs and all(map(_are_floats, pairs)):
            in_a, in_b = max(pairs, key=lambda pair: abs(pair[0] - pair[1]))
            found.gaps.append(gap := Gap(abs(in_a - in_b), "column", None, None, name, in_a, in_b))
            if gap.size <= tolerance:
                continue
        found.check("columns", {name: x}, {name: y})


def _decoded(cell: Any, row: dict[str, Any]) -> Any:
    """A CSV holds numbers, lists and objects as JSON."""
    if isinstance(row, TextRow) and cell:
        with contextlib.suppress(RequestError):
            return parse_json(cell)
    return cell


def _unequal_parts(a: Any, b: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(a, dict) and isinstance(b, dict) and a.keys() == b.keys():
        for key in a:
            yield from _unequal_parts(a[key], b[key])
    elif isinstance(a, list) and isinstance(b, list) and len(a) == len(b):
        for pair in zip(a, b, strict=True):
            yield from _unequal_parts(*pair)
    elif a != b:
        yield a, b


def _are_floats(pair: tuple[Any, Any]) -> bool:
    """Integers are counts or ids, which no rounding changes."""
    return type(pair[0]) is float and type(pair[1]) is float


def _prompts(a: Outcome, b: Outcome, found: Findings) -> None:
    if counts := found.both_have("usage", a.usage.prompt_tokens, b.usage.prompt_tokens):
        found.check("prompt_tokens", *counts)
    ids = found.both_have("prompt_token_ids", a.prompt_token_ids, b.prompt_token_ids)
    steps = found.both_have("prompt_logprobs", a.prompt_logprobs, b.prompt_logprobs)
    if found.differences:
        return
    position = _divergence(ids, steps)
    if position is not None:
        found.differences.append(Difference(kind="prompt", position=position))
    elif steps:
        found.measure(steps, None, None)


def _scores(a: Outcome, b: Outcome, found: Findings) -> None:
    x, y = (None if isinstance(side.score, float) else side.score for side in (a, b))
    if x and y and x.tokens == y.tokens:
        size = abs(x.logprob - y.logprob)
        found.gaps.append(Gap(size, "score", None, None, None, x.logprob, y.logprob))
        if x.is_greedy == y.is_greedy:
            return
    found.check("score", to_builtins(x), to_builtins(y))


def _choices(a: Outcome, b: Outcome, tolerance: float, found: Findings) -> None:
    x, y = ({one.text: one.logprob for one in side.choices or ()} for side in (a, b))
    if x.keys() != y.keys():
        found.check("choices", [*x] or None, [*y] or None)
        return
    found.gaps += (
        Gap(abs(x[text] - y[text]), "choice", None, None, text, x[text], y[text]) for text in x
    )
    if a.choice != b.choice:
        is_tied = a.choice in x and b.choice in x
        is_tied = is_tied and all(
            abs(s[a.choice or ""] - s[b.choice or ""]) <= tolerance for s in (x, y)
        )
        found.check("choice", a.choice, b.choice, near_tie=is_tied)


def _pooled(a: Outcome, b: Outcome, tolerance: float, found: Findings) -> None:
    """The largest gap among an embedding's numbers, a classifier's scores or its probabilities."""
    (of, x), (other, y) = _numbers(a), _numbers(b)
    labels = list(a.probs or ())
    if (of, len(x), labels) != (other, len(y), list(b.probs or ())):
        found.check("shape", [of, labels or len(x)], [other, list(b.probs or ()) or len(y)])
    elif len(x):
        gaps = abs(x.astype(float) - y)
        at = int(gaps.argmax())
        name, position = (labels[at], None) if labels else (None, at if len(x) > 1 else None)
        found.gaps.append(
            Gap(gaps[at].item(), of, None, position, name, x[at].item(), y[at].item())
        )
        found.check("label", a.label, b.label, near_tie=bool(gaps[at] <= tolerance))


def _numbers(side: Outcome) -> tuple[str, np.ndarray]:
    """As float32, since Parquet holds an embedding's bits and JSON only enough digits for them."""
    if side.probs:
        return "label", np.array([*side.probs.values()], np.float32)
    if vectors := [side.embedding] if side.embedding else side.embeddings:
        return "embedding", np.concatenate(vectors, dtype=np.float32)
    scores = [side.score] if isinstance(side.score, float) else side.scores or []
    return "score", np.array(scores, np.float32)


def _generations(
    a: Generation, b: Generation, index: int, tolerance: float, found: Findings
) -> None:
    earlier = [(side.turns or [])[:-1] for side in (a, b)]  # The last turn is the text.
    if (turn := _first_difference(*earlier)) is not None:
        found.check("turns", *(turns[: turn + 1] for turns in earlier), output=index)
        return
    texts = found.both_have("text", a.text, b.text)
    ids = found.both_have("token_ids", a.token_ids, b.token_ids)
    steps = found.both_have("logprobs", a.logprobs, b.logprobs)
    position, character = _divergence(ids, steps), _first_difference(*texts) if texts else None
    if steps:
        found.measure(steps, position, index)
    # Reasoning comes before the text, so it is where two such outputs first diverge.
    thoughts, kind = (a.reasoning or "", b.reasoning or ""), "output"
    if thoughts[0] != thoughts[1]:
        texts, character, kind = thoughts, _first_difference(*thoughts), "reasoning"
    if position is None and character is None and (texts or ids or steps):
        found.check("tool_calls", a.tool_calls or None, b.tool_calls or None, output=index)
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
            choices = facts["choice_a"], facts["choice_b"] = token_choice(x, y), token_choice(y, x)
            facts["near_tie"] = all(choice.is_tied(tolerance) for choice in choices)
    found.differences.append(Difference(kind=kind, **facts))


def _divergence(
    ids: tuple[list[Whole], list[Whole]] | None, steps: tuple[Tokens, Tokens] | None
) -> int | None:
    places = ids and _first_difference(*ids), steps and first_divergent_token(*steps)
    return min((place for place in places if isinstance(place, int)), default=None)


def _first_difference(a: Sequence[Any], b: Sequence[Any]) -> int | None:
    if a == b:
        return None
    unequal = (at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(unequal, min(len(a), len(b)))
