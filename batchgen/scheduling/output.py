"""One step, as the scheduler describes it to the runner.

It is plain data, and complete: the runner never looks at the scheduler or at a live sequence.
"""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from batchgen.protocol.core import CoreRequest

NO_DRAFT = -(2**31)  # It equals no drawn token, and no `device_token` either.


def device_token(slots: np.ndarray, turn: np.ndarray | int, all_slots: int) -> np.ndarray:
    """Stands for tokens still on the device: a slot's latest, or its draft of this turn."""
    return np.asarray(-1 - slots - turn * all_slots, np.int32)


class SlotContents(Struct, frozen=True, gc=False):
    """A sequence from which the runner must fill a slot: sampling settings, penalties, grammar."""

    slot: int
    request: CoreRequest
    output: "array[int]"  # what it has generated already, as before a pre-emption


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


class DraftPass(NamedTuple):
    """One run of a draft model. Pass i draws the drafts of turn i + 1."""

    step: "SchedulerOutput"  # in the draft model's own pages and positions
    # For a prediction head, each token's input: a row of the target's last step, or in a later
    # pass one of the draws of the pass before.
    hidden_rows: np.ndarray | None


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
    fills: list[SlotContents]

    tables: list[BlockTable]
    table_of: list[int]  # for each kind of attention, which of `tables` it uses
    capacities: list[int]  # the pages of each pool. If they change, the cache is divided anew.

    draft_passes: Sequence[DraftPass] = ()  # to run first
    keeps_hidden: bool = False  # whether the next step's passes read this one's hidden states
