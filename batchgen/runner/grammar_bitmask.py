"""Grammar masks, computed on another thread as soon as the tokens that they depend on are drawn.

The device runs the next step's model meanwhile, and the main thread schedules the step after that.
"""

import functools
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch

from batchgen.ops.interface import Ops
from batchgen.platforms.base import Platform
from batchgen.runner.input_buffers import to_host
from batchgen.runner.sequence import SampledRows, Sequence
from batchgen.text.grammars import Matcher, advance, fill_masks


class GrammarBitmask:
    def __init__(self, platform: Platform, ops: Ops, slots: int) -> None:
        self._platform, self._ops = platform, ops
        self._has_grammar = np.zeros(slots, bool)
        self._thread = ThreadPoolExecutor(1)
        self._masks: np.ndarray = np.empty((0, 0), np.int32)  # megabytes, so kept between steps
        self._ahead: Future[list[Matcher]] | None = None  # whose masks those will be, in order

    def fill_slots(self, slots: np.ndarray, sequences: list[Sequence]) -> None:
        """A pre-empted sequence's old matcher may have taken a token that was then dropped."""
        self._has_grammar[slots] = [sequence.sampling.grammar is not None for sequence in sequences]
        for sequence in sequences:
            if sequence.sampling.grammar:
                sequence.matcher = matcher = Matcher(sequence.sampling.grammar)
                for token in sequence.output:
                    advance({matcher: token})

    def apply(
        self, logits: torch.Tensor, rows: SampledRows
    ) -> Callable[[torch.Tensor], None] | None:
        """Leave each row only what its grammar allows. The result takes the drawn tokens."""
        guided = np.flatnonzero(self._has_grammar[rows.slots])
        if not len(guided):
            return None
        sequences = rows.sequences[guided].tolist()
        row_of = {s.matcher: row for s, row in zip(sequences, guided.tolist(), strict=True)}
        ahead, self._ahead = self._ahead, None
        ready = ahead.result() if ahead else []
        known = set(ready)
        matchers = ready + [m for m in row_of if m not in known and m.restricts]
        if matchers:  # A budget for reasoning needs a mask only when it is spent.
            self._mask(logits, row_of, ready, matchers)
        ends = [sequence.sampling.stop_filter.end_tokens for sequence in sequences]
        return functools.partial(self._follow, row_of, ends)

    def _mask(
        self,
        logits: torch.Tensor,
        row_of: dict[Matcher, int],
        ready: list[Matcher],
        matchers: list[Matcher],
    ) -> None:
        """`matchers` begin with the `ready` ones, whose masks have been computed ahead."""
        count, words = len(matchers), matchers[0].mask_words
        if len(self._masks) < 2 * count:
            before, self._masks = self._masks, self._platform.lasting_array(4 * count, words)
            if ready:
                self._masks[: len(ready)] = before[: len(ready)]
        fill_masks(self._masks[len(ready) : count], matchers[len(ready) :])

        # One copy takes the masks and, after them, the row that each is for. The array is next
        # written once this step's draws have arrived, and by then the copy is over.
        both = self._masks.reshape(-1)[: count * (words + 1)]
        both[-count:] = [row_of.get(matcher, -1) for matcher in matchers]
        there = self._platform.upload_lasting(both)
        self._ops.mask(logits, there[-count:], there[:-count].view(count, words))

    def _follow(
        self, row_of: dict[Matcher, int], ends: list[frozenset[int]], drawn: torch.Tensor
    ) -> None:
        """Start on the masks that come after these draws."""
        download = to_host(self._platform, drawn)

        def next_masks() -> list[Matcher]:
            tokens = download().tolist()
            moves = {
                matcher: tokens[row]
                for (matcher, row), own_ends in zip(row_of.items(), ends, strict=True)
                if tokens[row] >= 0 and tokens[row] not in own_ends
            }
            advance(moves)
            matchers = [matcher for matcher in moves if matcher.restricts]
            matchers = matchers[: len(self._masks) // 2]  # `_mask` makes room for any others.
            fill_masks(self._masks[: len(matchers)], matchers)
            return matchers

        self._ahead = self._thread.submit(next_masks)
