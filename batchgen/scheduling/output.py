"""One step, as the scheduler describes it to the runner.

It is plain data, and complete: the runner never looks at the scheduler or at a live sequence.
"""

from array import array
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import DTypeLike

from batchgen.protocol.core import CoreRequest, SamplingSettings

NO_DRAFT = -(2**31)  # It equals no drawn token, and no `device_token` either.


def device_token(slots: np.ndarray, turn: np.ndarray | int, all_slots: int) -> np.ndarray:
    """Stands for tokens still on the device: a slot's latest, or its draft of this turn."""
    return np.asarray(-1 - slots - turn * all_slots, np.int32)


class SlotContents(Struct, frozen=True, gc=False):
    """One of the sequences in `Fills`."""

    slot: int
    request: CoreRequest
    output: Sequence[int]


class Fills:
    """The sequences from which the runner must fill slots: sampling settings, penalties, grammars.

    Hundreds can start in one step. Equal requests share one `SamplingSettings` object, so each such
    object is read only once.

    Attributes:
        outputs: by slot, what any of them has generated already, as before a pre-emption.
    """

    def __init__(
        self, slots: list[int], requests: list[CoreRequest], outputs: dict[int, "array[int]"]
    ) -> None:
        self.slots = np.array(slots)
        self.requests = requests
        self.outputs = outputs
        self.prompt_lengths = np.array([len(request.prompt) for request in requests])
        places: dict[SamplingSettings, int] = {}
        self._places = np.array([places.setdefault(r.sampling, len(places)) for r in requests])
        self._settings = [*places]

    def setting(self, read: Callable[[SamplingSettings], object], dtype: DTypeLike) -> np.ndarray:
        """For each sequence, what `read` gives for its settings."""
        return np.asarray(np.fromiter(map(read, self._settings), dtype)[self._places])

    def select(self, chosen: np.ndarray) -> list[SlotContents]:
        """The sequences for which `chosen` is true."""
        return [
            SlotContents(slot, self.requests[index], self.outputs.get(slot, ()))
            for index, slot in zip(np.flatnonzero(chosen), self.slots[chosen].tolist(), strict=True)
        ]


class BlockTable(NamedTuple):
    """The pages of a step's chunks, for the layers that share one page table."""

    pages: np.ndarray  # [chunks, *]
    num_pages: np.ndarray  # [chunks]
    copies: list[tuple[int, int]]  # pages to copy before the step: from, and to


class Draws(NamedTuple):
    """The tokens to sample. A chunk that ends in draft tokens has one more draw for each."""

    slots: np.ndarray
    rows: np.ndarray  # among the step's tokens: the one whose logits it is drawn from
    lengths: np.ndarray  # of its sequence, with the drawn token
    draft_tokens: np.ndarray | None  # what was proposed in its place, if the step has any drafts


class ScoredSpan(NamedTuple):
    """Positions of one prompt whose logits score the tokens after them."""

    slot: int
    first_row: int  # among the step's tokens
    targets: "array[int]"  # for each position, the prompt's next token
    top: int  # how many of the likeliest tokens to report
    candidates: tuple[tuple[int, ...], ...]  # for each position, more tokens to report; or empty


class HeadPasses(NamedTuple):
    """A prediction head's runs after a step. Their draws are placed as if it accepted no draft."""

    first: "SchedulerOutput"  # over the step's own rows. A token of -1 - i is the step's draw i.
    hidden_rows: np.ndarray  # for each of those, the step's row whose hidden state it takes
    first_draws: np.ndarray  # for each sequence that gets drafts, its first draw in the step
    later: Sequence["SchedulerOutput"]  # They are all alike. Row i has the token -1 - i.
    later_draws: np.ndarray  # for each of their rows, the step's draw that it has at first


class SchedulerOutput(NamedTuple):
    # An entry for each chunk, which is tokens `start` to `end` of a slot's sequence:
    slots: np.ndarray
    starts: np.ndarray
    ends: np.ndarray
    completes: np.ndarray  # whether it reaches the end of its sequence
    num_drafts: np.ndarray  # how many of its last tokens are draft tokens
    states: np.ndarray | None  # [chunks, 4]: see `StateTable.advance`

    # All chunks' tokens, end to end. A negative one is a `device_token`.
    token_ids: np.ndarray
    draws: Draws
    scored_spans: list[ScoredSpan]
    fills: Fills | None

    tables: list[BlockTable]
    table_of: list[int]  # for each kind of attention, which of `tables` it uses
    capacities: list[int]  # the pages of each pool. If they change, the cache is divided anew.

    draft_passes: Sequence["SchedulerOutput"] = ()  # to run first. Each draws one turn's drafts.
    head_passes: HeadPasses | None = None  # to run afterwards
