"""Bad words of several tokens: the last token is forbidden right after the others.

The host may not have a sequence's latest token yet, so each slot's recent tokens stay on the
device. A word of one token needs none of this, and is a bias of -inf.
"""

import functools
import math
from collections.abc import Callable

import numpy as np
import torch

from batchgen.platforms.base import Platform
from batchgen.protocol.core import MAX_BAD_WORD_TOKENS
from batchgen.runner.input_buffers import to_device
from batchgen.scheduling.output import Fills

_RECENT = MAX_BAD_WORD_TOKENS - 1
_PADDING = -1  # before a short word or a short sequence


class BadWords:
    def __init__(self, platform: Platform, slots: int) -> None:
        self._platform = platform
        self._tables: dict[int, np.ndarray] = {}  # for each slot that has bad words
        self._recent = torch.zeros((slots, _RECENT), dtype=torch.int32, device=platform.device)

    def fill_slots(self, fills: Fills) -> None:
        for slot in self._tables.keys() & fills.slots.tolist():
            del self._tables[slot]
        recent = {}
        for fill in fills.select(fills.setting(lambda s: bool(s.bad_words), bool)):
            self._tables[fill.slot] = _table(fill.request.sampling.bad_words)
            tokens = [*fill.request.prompt[-_RECENT:], *fill.output[-_RECENT:]]
            recent[fill.slot] = ([_PADDING] * _RECENT + tokens)[-_RECENT:]
        if recent:
            arrays = np.array([*recent]), np.array([*recent.values()], np.int32)
            slots_gpu, recent_gpu = to_device(self._platform, *arrays)
            self._recent[slots_gpu] = recent_gpu

    def apply(
        self, logits: torch.Tensor, slots: np.ndarray
    ) -> Callable[[torch.Tensor], None] | None:
        """Forbid tokens that would complete a word. The result must be given the drawn tokens."""
        if not self._tables:
            return None
        rows_by_table: dict[int, list[int]] = {}
        for row, slot in enumerate(slots.tolist()):
            if slot in self._tables:
                rows_by_table.setdefault(id(self._tables[slot]), []).append(row)

        groups = []
        for rows in map(np.array, rows_by_table.values()):
            table = self._tables[slots[rows[0]]]
            rows_gpu, slots_gpu, words = to_device(self._platform, rows, slots[rows], table)
            starts, ends = words[:, :-1], words[:, -1]
            recent = self._recent[slots_gpu][:, None, -starts.shape[1] :]
            is_begun = ((recent == starts) | (starts == _PADDING)).all(2)  # [rows, words]
            places = rows_gpu[:, None] * logits.shape[1] + ends
            amounts = torch.zeros_like(is_begun, dtype=logits.dtype).masked_fill_(
                is_begun, -math.inf
            )
            logits.view(-1).index_add_(0, places.flatten(), amounts.flatten())
            groups.append((rows_gpu, slots_gpu))

        def follow_drawn(drawn: torch.Tensor) -> None:
            for rows_gpu, slots_gpu in groups:
                kept = self._recent[slots_gpu][:, 1:]
                self._recent[slots_gpu] = torch.cat([kept, drawn[rows_gpu][:, None]], 1)

        return follow_drawn


@functools.lru_cache(maxsize=64)
def _table(words: tuple[tuple[int, ...], ...]) -> np.ndarray:
    """int32 [words, longest], aligned at their ends. Rows that share one are handled together."""
    longest = max(map(len, words))
    return np.array([(_PADDING,) * (longest - len(word)) + word for word in words], np.int32)
