"""Grammar masks, computed on another thread as soon as the tokens that they depend on are drawn.

The device runs the next step's model meanwhile, and the main thread schedules the step after that.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol, cast

import numpy as np
import torch

from batchgen.ops.interface import Ops
from batchgen.platforms.base import Platform
from batchgen.protocol.grammar import GrammarSpec
from batchgen.runner.input_buffers import to_host
from batchgen.runner.slots import SampledRows
from batchgen.scheduling.output import Fills


class GrammarState(Protocol):
    """One output's place in its grammar."""

    mask_words: int
    restricts: bool  # whether the next token needs a mask
    problem: str | None  # why the latest mask could not be made


class GrammarBackend(Protocol):
    """Makes masks. It knows each token's text, which the runner does not."""

    def matcher(self, spec: GrammarSpec) -> GrammarState: ...

    def advance(self, moves: Mapping[Any, int]) -> None:
        """Move each of its states past a token."""

    def fill_masks(self, masks: np.ndarray, matchers: Sequence[Any]) -> None:
        """Write a row of `masks` for each state. All of them must be `restricts`."""


class GrammarBitmask:
    def __init__(self, platform: Platform, ops: Ops, grammars: GrammarBackend, slots: int) -> None:
        self._platform, self._ops, self._grammars = platform, ops, grammars
        self._has_grammar = np.zeros(slots, bool)
        self._matchers, self._end_tokens = np.full((2, slots), None, object)
        self.errors: dict[int, str] = {}  # by a draw's place in its step
        self._thread = ThreadPoolExecutor(1)
        self._masks: np.ndarray = np.empty((0, 0), np.int32)  # megabytes, so kept between steps
        self._ahead: Future[list[GrammarState]] | None = None  # whose masks those will be, in order

    def fill_slots(self, fills: Fills) -> None:
        has_grammar = fills.setting(lambda s: s.grammar is not None, bool)
        self._has_grammar[fills.slots] = has_grammar
        for fill in fills.select(has_grammar):
            sampling = fill.request.sampling
            matcher = self._grammars.matcher(cast(GrammarSpec, sampling.grammar))
            self._matchers[fill.slot] = matcher
            self._end_tokens[fill.slot] = sampling.stop.end_tokens
            for token in fill.output:
                self._grammars.advance({matcher: token})

    def apply(
        self, logits: torch.Tensor, rows: SampledRows
    ) -> Callable[[torch.Tensor], None] | None:
        """Leave each row only what its grammar allows. The result takes the drawn tokens."""
        guided = np.flatnonzero(self._has_grammar[rows.slots])
        if not len(guided):
            return None
        row_of = dict(zip(self._matchers[rows.slots[guided]], guided.tolist(), strict=True))
        ahead, self._ahead = self._ahead, None
        ready = ahead.result() if ahead else []
        known = set(ready)
        matchers = ready + [m for m in row_of if m not in known and m.restricts]
        if matchers:  # A budget for reasoning needs a mask only when it is spent.
            self._mask(logits, row_of, ready, matchers)
        self.errors |= {int(rows.places[row]): m.problem for m, row in row_of.items() if m.problem}
        ends = self._end_tokens[rows.slots[guided]].tolist()
        return functools.partial(self._follow, row_of, ends)

    def _mask(
        self,
        logits: torch.Tensor,
        row_of: dict[GrammarState, int],
        ready: list[GrammarState],
        matchers: list[GrammarState],
    ) -> None:
        """`matchers` begin with the `ready` ones, whose masks have been computed ahead."""
        count, words = len(matchers), matchers[0].mask_words
        if len(self._masks) < 2 * count:
            before, self._masks = self._masks, self._platform.lasting_array(4 * count, words)
            if ready:
                self._masks[: len(ready)] = before[: len(ready)]
        self._grammars.fill_masks(self._masks[len(ready) : count], matchers[len(ready) :])

        # One copy takes the masks and, after them, the row that each is for. The array is next
        # written once this step's draws have arrived, and by then the copy is over.
        both = self._masks.reshape(-1)[: count * (words + 1)]
        both[-count:] = [row_of.get(matcher, -1) for matcher in matchers]
        both_gpu = self._platform.upload_lasting(both)
        self._ops.mask(logits, both_gpu[-count:], both_gpu[:-count].view(count, words))

    def _follow(
        self, row_of: dict[GrammarState, int], ends: list[frozenset[int]], drawn: torch.Tensor
    ) -> None:
        """Start on the masks that come after these draws."""
        download = to_host(self._platform, drawn)

        def next_masks() -> list[GrammarState]:
            tokens = download().tolist()
            moves = {
                matcher: tokens[row]
                for (matcher, row), own_ends in zip(row_of.items(), ends, strict=True)
                if tokens[row] >= 0 and tokens[row] not in own_ends
            }
            self._grammars.advance(moves)
            matchers = [matcher for matcher in moves if matcher.restricts]
            matchers = matchers[: len(self._masks) // 2]  # `_mask` makes room for any others.
            self._grammars.fill_masks(self._masks[: len(matchers)], matchers)
            return matchers

        self._ahead = self._thread.submit(next_masks)
