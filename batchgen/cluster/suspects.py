"""Find the request that kills workers, among the many that a dead worker held.

Most deaths are no request's fault, so after one a request just runs again. Those that have seen
two are split into groups, and each group gets a worker to itself. A group that kills its worker is
split again. A request is guilty only when it has twice killed a worker alone.
"""

from collections import Counter
from typing import NamedTuple

_GROUPS = 8  # Each death costs a model's loading, so this narrows faster than halving.
_DEATHS_ALONE = 2


class _Group(NamedTuple):
    numbers: list[int]
    seat: int  # where they last were


class Suspects:
    def __init__(self) -> None:
        self._groups: list[_Group] = []
        self._deaths_alone = Counter[int]()  # has a key for each request that has seen any death

    def __bool__(self) -> bool:
        return bool(self._groups)

    def judge(self, held: list[int], seat: int, on_trial: bool) -> tuple[list[int], list[int]]:
        """Of a dead worker's requests, those to run as usual and the guilty. It keeps the rest."""
        usual = [number for number in held if number not in self._deaths_alone]
        again = [number for number in held if number in self._deaths_alone]
        self._deaths_alone.update(dict.fromkeys(usual, 0))
        if on_trial and len(held) == 1:
            self._deaths_alone[held[0]] += 1
            if self._deaths_alone[held[0]] == _DEATHS_ALONE:
                return [], held
        self._groups += (_Group(again[i::_GROUPS], seat) for i in range(min(_GROUPS, len(again))))
        return usual, []

    def take(self, seat: int, has_others: bool) -> list[int]:
        """A group for an empty worker, or none. Groups move, in case a device is at fault."""
        for index, group in enumerate(self._groups):
            if group.seat != seat or not has_others:
                return self._groups.pop(index).numbers
        return []

    def forget(self, number: int) -> None:
        self._deaths_alone.pop(number, None)
