"""Grammar masks, computed on another thread as soon as the tokens that they depend on are drawn.

The device runs the next step's model meanwhile, and the main thread plans the step after that.
"""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch

from batchgen.ops.interface import Ops
from batchgen.platforms.base import Platform
from batchgen.runner.sequence import Sequence
from batchgen.text.grammars import Matcher, advance, fill_masks


class GrammarBitmask:
    def __init__(self, platform: Platform, ops: Ops) -> None:
        self._platform, self._ops = platform, ops
        self._thread = ThreadPoolExecutor(1)
        self._masks: np.ndarray = np.empty((0, 0), np.int32)  # megabytes, so kept between steps
        self._ahead: Future[list[Matcher]] | None = None  # whose masks those will be, in order

    def apply(self, logits: torch.Tensor, sequences: list[Sequence]) -> None:
        """Leave each guided row only the tokens that its grammar allows."""
        for sequence in sequences:
            if sequence.sampling.grammar and not sequence.matcher:
                sequence.matcher = Matcher(sequence.sampling.grammar)
        row_of = {s.matcher: row for row, s in enumerate(sequences) if s.matcher}
        ahead, self._ahead = self._ahead, None
        ready = ahead.result() if ahead else []
        known = set(ready)
        matchers = ready + [matcher for matcher in row_of if matcher not in known]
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

    def follow(self, sequences: list[Sequence], drawn: torch.Tensor) -> None:
        """Start on the masks that come after these draws."""
        matchers = [(s.matcher, s.sampling.end_tokens) for s in sequences]
        self._ahead = self._thread.submit(self._next, matchers, self._platform.download(drawn))

    def _next(
        self, matchers: list[tuple[Matcher | None, frozenset[int]]], drawn: Callable[[], list[int]]
    ) -> list[Matcher]:
        moves = {
            matcher: token
            for (matcher, ends), token in zip(matchers, drawn(), strict=True)
            if matcher and token >= 0 and token not in ends
        }
        advance(moves)
        fill_masks(self._masks[: len(moves)], list(moves))
        return list(moves)
