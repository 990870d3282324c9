"""Repetition, frequency and presence penalties, from state that stays on the device.

Each slot has a *history*, which lists every token of its prompt and output at least once, and a
count of each token in its output. A step touches only the logits that a history names, and then
appends the token that was drawn. A token that is listed twice writes the same result twice.
"""

from collections import Counter
from collections.abc import Callable

import numpy as np
import torch

from batchgen.platforms.base import Platform
from batchgen.protocol.core import NO_PENALTIES
from batchgen.runner.input_buffers import to_device
from batchgen.scheduling.output import Fills, SlotContents
from batchgen_kernels.ragged import ranges

_MAX_SLICE_ENTRIES = 2**22  # of histories, penalised at once. Each needs about 40 working bytes.


def state_bytes(slots: int, context: int, vocabulary: int) -> int:
    """The device memory that histories and counts take, once a request has a penalty."""
    return 4 * slots * (context + 1 + vocabulary)


class Penalties:
    def __init__(self, platform: Platform, slots: int, context: int) -> None:
        self._platform, self._context = platform, context
        self._penalties = np.zeros((slots, 3), np.float32)  # repetition, frequency, presence
        self._sizes = np.zeros(slots, np.int64)  # of each history, or 0 with no penalty
        self._to_upload: dict[int, SlotContents] = {}  # by slot
        # A history is filled up with copies of its first token.
        self._histories = torch.zeros((slots, 0), dtype=torch.int32, device=platform.device)
        self._counts: torch.Tensor | None = None  # [slots, vocabulary], once a request needs them

    def fill_slots(self, fills: Fills) -> None:
        self._sizes[fills.slots] = 0
        for slot in self._to_upload.keys() & fills.slots.tolist():
            del self._to_upload[slot]
        for fill in fills.select(fills.setting(lambda s: s.penalties != NO_PENALTIES, bool)):
            self._to_upload[fill.slot] = fill

    def apply(
        self, logits: torch.Tensor, slots: np.ndarray
    ) -> Callable[[torch.Tensor], None] | None:
        """Penalise the rows that ask for it. The result must then be given the drawn tokens."""
        if self._to_upload:
            self._upload(logits.shape[1])
        rows = np.flatnonzero(self._sizes[slots])
        if not len(rows):
            return None
        slots = slots[rows]
        sizes, penalties = self._sizes[slots], self._penalties[slots]
        self._sizes[slots] += 1
        longest = int(sizes.max())
        counts = self._counts if penalties[:, 1:].any() else None
        arrays = to_device(self._platform, rows[:, None], slots[:, None], sizes[:, None], penalties)
        row, slot, size, penalty = arrays

        by_row = (x.split(max(1, _MAX_SLICE_ENTRIES // longest)) for x in (row, slot, penalty))
        for own_row, own_slot, own_penalty in zip(*by_row, strict=True):
            repetition, frequency, presence = own_penalty.split(1, 1)
            seen = self._histories[:, :longest].index_select(0, own_slot[:, 0]).long()
            x = logits[own_row, seen]
            x = torch.where(x > 0, x / repetition, x * repetition)
            if counts is not None:
                count = counts[own_slot, seen]
                x = x - frequency * count - presence * (count > 0)
            logits[own_row, seen] = x

        def count_drawn(drawn: torch.Tensor) -> None:
            token = drawn[row].clamp_(min=0)
            self._histories[slot, size] = token
            if counts is not None:
                counts[slot, token] += 1

        return count_drawn

    def _upload(self, vocabulary: int) -> None:
        """Put on the device the slots that have been given a sequence since the last draw."""
        fills, self._to_upload = list(self._to_upload.values()), {}
        slots = np.array([fill.slot for fill in fills])
        histories = [*map(_history, fills)]
        self._sizes[slots] = sizes = np.array([*map(len, histories)])
        self._penalties[slots] = [fill.request.sampling.penalties for fill in fills]
        if not self._histories.shape[1]:
            self._histories = self._histories.new_empty((len(self._sizes), self._context + 1))

        owner, index = ranges(sizes)
        tokens = np.concatenate([np.fromiter(history, np.int32) for history in histories])
        new, firsts, slot, place, token = to_device(
            self._platform, slots, tokens[index == 0, None], slots[owner], index, tokens
        )
        self._histories[new] = firsts
        self._histories[slot, place] = token
        if self._penalties[slots, 1:].any():
            if self._counts is None:
                self._counts = new.new_zeros((len(self._sizes), vocabulary), dtype=torch.int32)
            counts = np.concatenate([np.fromiter(h.values(), np.int32) for h in histories])
            self._counts.index_fill_(0, new, 0)
            (self._counts[slot, token],) = to_device(self._platform, counts)


def _history(fill: SlotContents) -> dict[int, int]:
    """Each token of a sequence, and how often it is in the output."""
    history = dict.fromkeys(fill.request.prompt, 0)
    return history | Counter(fill.output) if fill.output else history
