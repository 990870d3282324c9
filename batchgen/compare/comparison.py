"""Joins two files by id, counts the results that differ, and keeps the first few of them."""

import contextlib
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from batchgen.compare.differences import Difference, Gap, examine
from batchgen.compare.outcomes import Outcome, read_outcomes
from batchgen.formats.readers.files import STDIN
from batchgen.job.earlier_output import ById
from batchgen.protocol.errors import UsageError

FORMAT = 1


@dataclass(frozen=True)
class DifferingResult:
    """A result that differs, and its first difference."""

    id: str | int
    line_a: int | None
    line_b: int | None
    difference: Difference
    other_differences: int = 0
    gap: Gap | None = None  # the largest in this result


@dataclass
class Comparison:
    a: str
    b: str
    tolerance: float
    allow_near_ties: bool
    show: int
    results: int = 0
    failed_in_both: int = 0
    near_ties: int = 0  # results with no other difference
    kinds: Counter[str] = field(default_factory=Counter)
    not_compared: Counter[str] = field(default_factory=Counter)
    largest_gap: tuple[str | int, Gap] | None = None
    entries: list[DifferingResult] = field(default_factory=list)

    @property
    def different(self) -> int:
        return self.kinds.total()

    def add(self, a: Outcome | None, b: Outcome | None) -> None:
        self.results += 1
        if a and b:
            self._add_pair(a, b)
        elif a:
            self._record(DifferingResult(a.id, a.line, None, Difference(kind="only_in_a")))
        elif b:
            self._record(DifferingResult(b.id, None, b.line, Difference(kind="only_in_b")))

    def _add_pair(self, a: Outcome, b: Outcome) -> None:
        found = examine(a, b, self.tolerance)
        self.failed_in_both += bool(a.error and b.error)
        self.not_compared.update(sorted(found.one_sided))
        gap = max(found.gaps, key=lambda gap: gap.size, default=None)
        if gap and (self.largest_gap is None or gap.size > self.largest_gap[1].size):
            self.largest_gap = a.id, gap

        # A near tie must hide nothing: no other difference, and no gap that is too large.
        differences = sorted(found.differences, key=lambda difference: difference.near_tie)
        if gap and gap.size > self.tolerance:
            kind = "values" if a.is_pooled else "logprobs"
            first = differences[0] if differences else Difference(kind=kind)
            differences[:1] = [replace(first, near_tie=False)]
        if differences and differences[0].near_tie:
            self.near_ties += 1
            if self.allow_near_ties:
                return
        if differences:
            self._record(
                DifferingResult(a.id, a.line, b.line, differences[0], len(differences) - 1, gap)
            )

    def _record(self, entry: DifferingResult) -> None:
        self.kinds[entry.difference.kind] += 1
        if len(self.entries) < self.show:
            self.entries.append(entry)

    def as_json(self) -> dict[str, Any]:
        largest = self.largest_gap
        entries = map(asdict, self.entries)
        return {
            "batchgen_compare": FORMAT,
            "a": self.a,
            "b": self.b,
            "tolerance": self.tolerance,
            "allow_near_ties": self.allow_near_ties,
            "results": self.results,
            "different": self.different,
            "kinds": dict(self.kinds),
            "near_ties": self.near_ties,
            "failed_in_both": self.failed_in_both,
            "not_compared": dict(self.not_compared),
            "largest_gap": largest and {"id": largest[0], **asdict(largest[1])},
            "differences": [{"id": e["id"], **e.pop("difference"), **e} for e in entries],
        }


def compare_files(
    a: str, b: str, tolerance: float, allow_near_ties: bool, show: int, id_field: str | None = None
) -> Comparison:
    if not 0 <= tolerance < math.inf:
        raise UsageError(f"--tolerance must be a finite number from 0, not {tolerance}")
    if a == b == STDIN:
        raise UsageError("only one of the two files can be stdin")
    comparison = Comparison(a, b, tolerance, allow_near_ties, show)
    x, y = read_outcomes(a, id_field), read_outcomes(b, id_field)
    with contextlib.closing(x), contextlib.closing(y):
        for pair in joined(x, y):
            comparison.add(*pair)
    return comparison


def joined(
    a: Iterator[Outcome], b: Iterator[Outcome]
) -> Iterator[tuple[Outcome | None, Outcome | None]]:
    """In A's order, and then what only B has. A repeated id is paired first with first."""
    partners = ById((other.id, other) for other in b)
    yield from ((outcome, partners.take(outcome.id)) for outcome in a)
    yield from ((None, other) for other in partners.rest())
