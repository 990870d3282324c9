"""Guess a sequence's next tokens, from a draft of its output or from text that it repeats.

Both come down to finding the sequence's last few tokens elsewhere, and reading on from there. With
the draft "the cat sat on the mat all day", an output "the dog sat on" has missed at "dog". Two
tokens later it agrees with the draft again, and the guess is "the mat all day".

A guess is only ever checked, so nothing here can change an output. It decides only what is worth
the time. A right token saves its sequence a step, which is little if a thousand share that step,
and each guess costs the host some work. So there is a number of right tokens at which a guess
*breaks even*. The higher it is, the more evidence a guess needs, and the longer it is made.
A guess doubles while it is right, and a sequence whose guesses fail is left alone for ever longer.
"""

from array import array
from typing import NamedTuple

import numpy as np

from batchgen.scheduling.sequence import ScheduledSequence

_FIRST_OF_A_DRAFT, _SHORTEST, _LONGEST = 16, 4, 1024  # tokens in a guess
_LONGEST_PAUSE = 128  # A pause is in quarters of a token, and of what breaks even.
_LEAST_AGREEMENT = 2  # tokens, with a draft at the expected place. Anywhere else takes one more.
_LEAST_REPEAT, _MOST_REPEAT = 3, 12  # likewise, with earlier text
_REPEATS_BREAK_EVEN = 2  # They are seldom right for long.
_SEARCHES_AT_ONCE, _MOST_SEARCHES = 4, 256


class GuessCosts(NamedTuple):
    free_rows: int  # A step of so many tokens takes about twice as long as a step of one.
    host_work: float  # for one guess, in such short steps
    sits_out: bool  # whether the step after a guess is launched before the guess is checked
    searches: int  # for repeats: how many may fail in each step

    @classmethod
    def on_gpu(cls, weight_bytes: int) -> "GuessCosts":
        """As measured on an H100 with a slow host."""
        step_seconds = 1.5e-3 + weight_bytes / 3e12
        return cls(free_rows=256, host_work=0.15e-3 / step_seconds, sits_out=True, searches=1)

    def break_even(self, running: int) -> float:
        return self.sits_out + self.host_work * running / (1 + running / self.free_rows)


CPU_COSTS = GuessCosts(free_rows=16, host_work=0, sits_out=False, searches=16)


class Guesser:
    """With `uses_repeats`, it guesses from a sequence's own text as well as from its draft."""

    def __init__(self, slots: int, uses_repeats: bool, costs: GuessCosts) -> None:
        self._uses_repeats, self._costs = uses_repeats, costs
        self._has_draft, self._is_repeating = np.zeros((2, slots), bool)
        self._sizes, self._pauses, self._next_tries, self._shifts = np.zeros((4, slots), np.int64)
        self._searches = 0  # for repeats: how many may fail before more are earned
        self._repeat = float(_LEAST_REPEAT)  # how long one must be. It rises when they mislead.
        # Of the latest step:
        self._running, self._break_even, self._has_room = 1, 0.0, False

    def fill_slots(self, slots: np.ndarray, sequences: list[ScheduledSequence]) -> None:
        self._has_draft[slots] = has_draft = [bool(sequence.draft) for sequence in sequences]
        self._sizes[slots] = np.where(has_draft, _FIRST_OF_A_DRAFT, _SHORTEST)
        self._pauses[slots] = self._next_tries[slots] = self._shifts[slots] = 0

    def begin_step(self, running: int, tokens: int) -> bool:
        """Whether there may be anything to guess, for a step that has `tokens` of sure work."""
        self._running, self._break_even = running, self._costs.break_even(running)
        self._searches = min(self._searches + self._costs.searches, _MOST_SEARCHES)
        self._has_room = (
            self._uses_repeats
            and tokens <= self._costs.free_rows
            and self._break_even <= _REPEATS_BREAK_EVEN
            and self._searches >= _SEARCHES_AT_ONCE
        )
        return self._has_room or bool(self._has_draft.any())

    def worth_trying(self, slots: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Indices into `slots`. Those with drafts are in their own order, and come first."""
        waited, has_draft = lengths - self._next_tries[slots], self._has_draft[slots]
        drafted = np.flatnonzero((waited >= 0) & has_draft)
        if not self._has_room:
            return drafted
        others = np.flatnonzero((waited >= 0) & ~has_draft)
        on_a_run = self._is_repeating[slots[others]] & (self._pauses[slots[others]] == 0)
        others = others[np.lexsort((-waited[others], ~on_a_run))]
        return np.append(drafted, others[: self._searches])

    def guess(
        self, slot: int, sequence: ScheduledSequence, unknown: int, most: int
    ) -> "array[int]":
        """What follows the sequence's tokens and `unknown` more, which are still on the device."""
        self._sizes[slot] = size = max(int(self._sizes[slot]), int(4 * self._break_even))
        count = unknown + min(most, size, sequence.longest_guess)
        found = self._from_draft(slot, sequence, count)[unknown:]
        self._is_repeating[slot] = is_repeating = not found and self._has_room
        if is_repeating:
            found = _from_repeat(sequence.tokens, int(self._repeat), count)[unknown:]
            self._searches -= not found
        if not found:
            self._pause(slot, len(sequence.tokens))
        return found

    def learn(self, slot: int, length: int, guessed: int, accepted: int) -> None:
        """A guess has been checked, and has left its sequence at `length`."""
        grown = min(2 * int(self._sizes[slot]), _LONGEST)
        self._sizes[slot] = grown if accepted == guessed else max(_SHORTEST, accepted // 2)
        saved = (accepted - self._break_even) / self._running  # in steps of the whole batch
        has_paid = saved >= (guessed - accepted) / self._costs.free_rows
        if has_paid or accepted == guessed:
            self._pauses[slot], self._next_tries[slot] = 0, length
        else:
            self._pause(slot, length)
        if self._is_repeating[slot]:
            self._searches += accepted * has_paid
            change = -0.25 if has_paid else 0.5
            self._repeat = min(max(self._repeat + change, _LEAST_REPEAT), _MOST_REPEAT)

    def _pause(self, slot: int, length: int) -> None:
        pause, scale = int(self._pauses[slot]), max(1, self._break_even)
        self._next_tries[slot] = length + int((1 + pause / 4) * scale)
        self._pauses[slot] = min(1 + pause * 3 // 2, _LONGEST_PAUSE)

    def _from_draft(self, slot: int, sequence: ScheduledSequence, count: int) -> "array[int]":
        tokens, draft = sequence.tokens, sequence.draft
        if not draft:
            return array("i")
        made = len(tokens) - sequence.prompt_length
        place, enough = made + int(self._shifts[slot]), max(_LEAST_AGREEMENT, int(self._break_even))
        agreeing = min(made, enough)
        if draft[max(0, place - agreeing) : place] != tokens[len(tokens) - agreeing :]:
            text, tail = draft.tobytes(), tokens[-1 - enough :].tobytes()
            before = _end_of(text.rfind(tail, 0, 4 * place), tail)
            after = _end_of(text.find(tail, 4 * max(0, place - enough)), tail)
            if not (before or after):
                return array("i")
            place = min(filter(None, (before, after)), key=lambda end: abs(end - place))
            self._shifts[slot] = place - made
        return draft[place : place + count]


def _from_repeat(tokens: "array[int]", length: int, count: int) -> "array[int]":
    """What followed the last `length` tokens when they last came. A loop is taken to go on."""
    text, tail = tokens.tobytes(), tokens[-length:].tobytes()
    if not (place := _end_of(text.rfind(tail, 0, len(text) - 4), tail)):
        return array("i")
    following = tokens[place : place + count]
    return (following * -(-count // len(following)))[:count]


def _end_of(offset: int, tail: bytes) -> int:
    """Where a match ends, in tokens. It is 0 for none, or for one that straddles their bytes."""
    return 0 if offset < 0 or offset % 4 else (offset + len(tail)) // 4
