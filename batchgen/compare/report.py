"""The text report of a comparison."""

from collections.abc import Iterator

from rich.cells import cell_len

from batchgen.compare.comparison import Comparison, DifferingResult
from batchgen.compare.differences import Difference, Gap, Key, TokenChoice
from batchgen.protocol.errors import shown

_KINDS = {
    "only_in_a": "only in A",
    "only_in_b": "only in B",
    "error": "the error differs",
    "columns": "a column of the program's row differs",
    "prompt_tokens": "the prompt's length differs",
    "prompt": "the prompt differs",
    "score": "the score differs",
    "choices": "the choices on offer differ",
    "choice": "the likeliest choice differs",
    "shape": "the kind or size of the result differs",
    "label": "the label differs",
    "values": "the embedding or scores are over the tolerance",
    "output_count": "the number of outputs differs",
    "turns": "an earlier turn differs",
    "reasoning": "the reasoning diverges",
    "output": "the output diverges",
    "tool_calls": "the tool calls differ",
    "finish_reason": "the finish reason differs",
    "completion_tokens": "the number of output tokens differs",
    "logprobs": "logprobs are over the tolerance",
}


def report_lines(comparison: Comparison) -> Iterator[str]:
    for entry in comparison.entries:
        yield from _entry(entry)
        yield ""
    different, listed = comparison.different, len(comparison.entries)
    yield f"Different: {different:,} of {comparison.results:,} results."
    for kind, count in comparison.kinds.most_common():
        yield f"  {count:,}: {_KINDS[kind]}"
    if 0 < listed < different:
        yield f"Shown above: {listed:,}. Raise --show for more."
    if comparison.near_ties:
        verdict = "allowed" if comparison.allow_near_ties else "--allow-near-ties would pass them"
        yield f"Near ties: {comparison.near_ties:,} ({verdict})."
    if comparison.failed_in_both:
        yield f"Failed in both: {comparison.failed_in_both:,}."
    if comparison.not_compared:
        fields = ", ".join(f"{name} ({n:,})" for name, n in comparison.not_compared.items())
        yield f"In one file only, so not compared: {fields}."
    if comparison.largest_gap:
        identity, gap = comparison.largest_gap
        where = f"{_gap(gap)} of id {shown(identity)}" if gap.size else "0"
        measure = "gap" if gap.of in ("embedding", "label", "column") else "logprob gap"
        yield f"Largest {measure}: {where}. The tolerance is {comparison.tolerance:g}."
    elif comparison.kinds["output"] or comparison.tolerance:
        yield "No logprobs were compared. To tell a near tie from a bug, run with --logprobs 2."


def _entry(entry: DifferingResult) -> Iterator[str]:
    found, gap = entry.difference, entry.gap
    lines = {"A": entry.line_a, "B": entry.line_b}
    where = ", ".join(f"{side} line {line}" for side, line in lines.items() if line)
    places = {"output": found.output, "token": found.position, "character": found.character}
    place = ", ".join(f"{name} {index}" for name, index in places.items() if index is not None)
    yield f"id {shown(entry.id)} ({where}): {_KINDS[found.kind]}" + (place and f" at {place}")
    yield from _sides(found)
    if found.choice_a and found.choice_b:
        yield _choice("A", found.choice_a, found.choice_b)
        yield _choice("B", found.choice_b, found.choice_a)
    if found.near_tie:
        yield "  A near tie: in both runs, these tokens are within the tolerance."
    if gap and gap.size:
        a, b = ("not in the top" if x is None else f"{x:.9g}" for x in (gap.a, gap.b))
        yield f"  Largest gap: {_gap(gap)} (A {a}, B {b})"
    if entry.other_differences:
        yield f"  Other differences in this result: {entry.other_differences:,}"


def _sides(found: Difference) -> Iterator[str]:
    if found.before is not None:
        start = ('..."' if found.character != len(found.before) else '"') + _escaped(found.before)
        yield f'  A: {start}{_escaped(found.a)}"'
        yield f'  B: {start}{_escaped(found.b)}"'
        yield " " * cell_len(f"  B: {start}") + "^"
    elif found.a != found.b:
        yield f"  A: {'none' if found.a is None else _escaped(str(found.a))}"
        yield f"  B: {'none' if found.b is None else _escaped(str(found.b))}"


def _choice(side: str, own: TokenChoice, other: TokenChoice) -> str:
    rival = "not in its top" if own.other_logprob is None else f"{own.other_logprob:.6g}"
    margin = own.top_two_margin
    return (
        f"  {side} chose {_token(own.token)} ({own.logprob:.6g}) over {_token(other.token)} "
        f"({rival})" + ("" if margin is None else f"; its top two are {margin:.3g} apart")
    )


def _gap(gap: Gap) -> str:
    size = ("at least " if gap.a is None or gap.b is None else "") + f"{gap.size:.3g}"
    if gap.of in ("choice", "label", "column"):
        return f"{size}, for the {gap.of} {_token(gap.token)}"
    if gap.of in ("embedding", "score") and gap.position is not None:
        return f"{size}, at place {gap.position} of the {gap.of}s"
    if gap.position is None:
        return f"{size}, in the score"
    owner = "the prompt" if gap.output is None else f"output {gap.output}"
    return f"{size}, for {_token(gap.token)} at token {gap.position} of {owner}"


def _token(token: Key) -> str:
    return f'"{_escaped(token)}"' if isinstance(token, str) else f"token id {token}"


def _escaped(text: str) -> str:
    """A model can write anything, such as a terminal's escape codes or an invisible space."""
    return "".join(c if c.isprintable() and c != "\\" else repr(c)[1:-1] for c in text)
