"""Proposes draft tokens from a prediction of the output, or from text that a sequence repeats.

Both come down to finding the sequence's last few tokens elsewhere, and reading on from there. With
the prediction "the cat sat on the mat all day", an output "the dog sat on" has missed at "dog". Two
tokens later it agrees with the prediction again, and the proposal is "the mat all day".

Draft tokens are always checked, so nothing here can change an output. It decides only what is worth
the time. An accepted token saves its sequence a step, which is little if a thousand share it,
and each proposal costs the host some work. So there is a number of accepted tokens at which a
proposal *breaks even*. The higher it is, the more evidence a proposal needs, and the longer it is.
Proposals double in length while they are accepted, and back off while they are rejected.
"""

import sys
from array import array
from typing import NamedTuple

import numpy as np

from batchgen.protocol.core import CoreRequest

# Tokens in a proposal:
_MIN_SIZE = 4
_MAX_SIZE = 1024
_FIRST_SIZE_FROM_A_PREDICTION = 16
_MAX_STATEFUL_SIZE = 16  # With penalties or a grammar, each token takes a turn of the sampler.

_MAX_BACKOFF = 128  # in units of `break_even / 4` tokens
_MIN_AGREEMENT = 2  # tokens that must match a prediction at the expected place; elsewhere one more
_MIN_NGRAM, _MAX_NGRAM = 3, 12  # tokens that must match earlier text
_MAX_BREAK_EVEN_FOR_REPEATS = 2  # Repeats are seldom right for longer.
# Searches for repeats are rationed, since most fail. They run in bursts, from a bounded allowance.
_MIN_SEARCHES, _MAX_SEARCHES = 4, 256


class DraftCosts(NamedTuple):
    free_rows: int  # A step of this many tokens takes about twice as long as a step of one.
    host_work: float  # for one proposal, in steps of one token
    skips_a_step: bool  # whether the next step is launched before the drafts are checked
    searches: int  # for repeats: how many may fail in each step

    @classmethod
    def on_gpu(cls, weight_bytes: int) -> "DraftCosts":
        """As measured on an H100 with a slow host."""
        step_seconds = 1.5e-3 + weight_bytes / 3e12
        return cls(free_rows=256, host_work=0.15e-3 / step_seconds, skips_a_step=True, searches=1)

    def break_even(self, running: int) -> float:
        return self.skips_a_step + self.host_work * running / (1 + running / self.free_rows)


CPU_COSTS = DraftCosts(free_rows=16, host_work=0, skips_a_step=False, searches=16)


class NgramProposer:
    """A `scheduler.Proposer`. With `uses_repeats`, it also searches a sequence's own text."""

    def __init__(self, slots: int, uses_repeats: bool, costs: DraftCosts) -> None:
        self._uses_repeats, self._costs = uses_repeats, costs
        self._requests = np.full(slots, None, object)
        self._has_prediction = np.zeros(slots, bool)
        self._is_repeating = np.zeros(slots, bool)  # whether its last proposal was a repeat
        self._sizes = np.zeros(slots, np.int64)  # of its next proposal
        self._backoffs = np.zeros(slots, np.int64)
        self._next_tries = np.zeros(slots, np.int64)  # the length at which to propose again
        self._shifts = np.zeros(slots, np.int64)  # from a place in its output to its prediction's
        self._searches = 0  # what is left of the allowance
        self._ngram = float(_MIN_NGRAM)  # It rises when repeats mislead.
        # Of the latest step:
        self._running, self._break_even, self._searches_repeats = 1, 0.0, False

    def fill_slots(self, slots: np.ndarray, requests: list[CoreRequest]) -> None:
        self._requests[slots] = np.fromiter(requests, object)
        self._has_prediction[slots] = has_prediction = [bool(one.draft) for one in requests]
        self._sizes[slots] = np.where(has_prediction, _FIRST_SIZE_FROM_A_PREDICTION, _MIN_SIZE)
        self._backoffs[slots] = self._next_tries[slots] = self._shifts[slots] = 0

    def begin_step(self, running: int, tokens: int) -> bool:
        self._running, self._break_even = running, self._costs.break_even(running)
        self._searches = min(self._searches + self._costs.searches, _MAX_SEARCHES)
        self._searches_repeats = (
            self._uses_repeats
            and tokens <= self._costs.free_rows
            and self._break_even <= _MAX_BREAK_EVEN_FOR_REPEATS
            and self._searches >= _MIN_SEARCHES
        )
        return self._searches_repeats or bool(self._has_prediction.any())

    def choose(self, slots: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Sequences with predictions come first, then those that are repeating themselves."""
        waited, has_prediction = lengths - self._next_tries[slots], self._has_prediction[slots]
        predicted = np.flatnonzero((waited >= 0) & has_prediction)
        if not self._searches_repeats:
            return predicted
        others = np.flatnonzero((waited >= 0) & ~has_prediction)
        on_a_run = self._is_repeating[slots[others]] & (self._backoffs[slots[others]] == 0)
        others = others[np.lexsort((-waited[others], ~on_a_run))]
        return np.append(predicted, others[: self._searches])

    def propose(self, slot: int, tokens: "array[int]", unseen: int, room: int) -> "array[int]":
        request: CoreRequest = self._requests[slot]
        self._sizes[slot] = size = max(int(self._sizes[slot]), int(4 * self._break_even))
        longest = _MAX_STATEFUL_SIZE if request.sampling.is_stateful else sys.maxsize
        count = unseen + min(room, size, longest)
        found = self._from_prediction(slot, request, tokens, count)[unseen:]
        self._is_repeating[slot] = is_repeating = not found and self._searches_repeats
        if is_repeating:
            found = _from_repeat(tokens, int(self._ngram), count)[unseen:]
            self._searches -= not found
        if not found:
            self._back_off(slot, len(tokens))
        return found

    def observe(self, slot: int, length: int, proposed: int, accepted: int) -> None:
        doubled = min(2 * int(self._sizes[slot]), _MAX_SIZE)
        self._sizes[slot] = doubled if accepted == proposed else max(_MIN_SIZE, accepted // 2)
        saved = (accepted - self._break_even) / self._running  # in steps of the whole batch
        wasted = (proposed - accepted) / self._costs.free_rows
        has_paid = saved >= wasted
        if has_paid or accepted == proposed:
            self._backoffs[slot], self._next_tries[slot] = 0, length
        else:
            self._back_off(slot, length)
        if self._is_repeating[slot]:
            self._searches += accepted * has_paid
            change = -0.25 if has_paid else 0.5
            self._ngram = min(max(self._ngram + change, _MIN_NGRAM), _MAX_NGRAM)

    def _back_off(self, slot: int, length: int) -> None:
        backoff, scale = int(self._backoffs[slot]), max(1, self._break_even)
        self._next_tries[slot] = length + int((1 + backoff / 4) * scale)
        self._backoffs[slot] = min(1 + backoff * 3 // 2, _MAX_BACKOFF)

    def _from_prediction(
        self, slot: int, request: CoreRequest, tokens: "array[int]", count: int
    ) -> "array[int]":
        if not (prediction := request.draft):
            return array("i")
        generated = len(tokens) - len(request.prompt)
        place = generated + int(self._shifts[slot])
        enough = max(_MIN_AGREEMENT, int(self._break_even))
        agreeing = min(generated, enough)
        if prediction[max(0, place - agreeing) : place] != tokens[len(tokens) - agreeing :]:
            text, tail = prediction.tobytes(), tokens[-1 - enough :].tobytes()
            before = _end_of(text.rfind(tail, 0, 4 * place), tail)
            after = _end_of(text.find(tail, 4 * max(0, place - enough)), tail)
            if not (before or after):
                return array("i")
            place = min(filter(None, (before, after)), key=lambda end: abs(end - place))
            self._shifts[slot] = place - generated
        return prediction[place : place + count]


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
