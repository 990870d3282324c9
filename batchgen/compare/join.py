"""Pairs of results with the same id, in bounded memory."""

import json
import pickle
from collections.abc import Iterator

from batchgen.compare.outcomes import Outcome
from batchgen.job.scratch import scratch_table


def joined(
    a: Iterator[Outcome], b: Iterator[Outcome]
) -> Iterator[tuple[Outcome | None, Outcome | None]]:
    """In A's order, and then what only B has. A repeated id is paired first with first.

    B is read just as far as the next partner, so files in the same order set nothing aside.
    """
    passed = _Passed()
    for outcome in a:
        partner = passed.take(outcome)
        while partner is None and (other := next(b, None)):
            if _key(other) == _key(outcome):
                partner = other
            else:
                passed.add(other)
        yield outcome, partner
    yield from ((None, other) for other in passed.rest())
    yield from ((None, other) for other in b)


class _Passed:
    """B's results that came before their partners."""

    def __init__(self) -> None:
        self._table = scratch_table("passed (id, number, outcome, PRIMARY KEY (id, number))")
        self._added = 0

    def add(self, outcome: Outcome) -> None:
        row = _key(outcome), self._added, pickle.dumps(outcome)
        self._table.execute("INSERT INTO passed VALUES (?, ?, ?)", row)
        self._added += 1

    def take(self, like: Outcome) -> Outcome | None:
        query = "SELECT number, outcome FROM passed WHERE id = ? ORDER BY number LIMIT 1"
        row = self._table.execute(query, (_key(like),)).fetchone()
        if row is None:
            return None
        self._table.execute("DELETE FROM passed WHERE id = ? AND number = ?", (_key(like), row[0]))
        outcome: Outcome = pickle.loads(row[1])
        return outcome

    def rest(self) -> Iterator[Outcome]:
        rows = self._table.execute("SELECT outcome FROM passed ORDER BY number")
        return (pickle.loads(outcome) for (outcome,) in rows)


def _key(outcome: Outcome) -> str:
    return json.dumps(str(outcome.id))  # Escaped, because SQLite refuses a lone surrogate.
