"""Which recurrent states each running sequence has.

A state sums up all the tokens before it, and cannot be taken back to an earlier one. So a prefix
can be shared only if a state was kept at its very end: a *checkpoint*. The request queue marks
where prompts branch. The first sequence to reach one ends a chunk there, and the others wait.

A chunk reads one state and writes one, so nothing is ever copied:

    chunk                              reads             writes
    up to a branch                     nothing           a new checkpoint
    after it, in each sequence         the checkpoint    the sequence's own state
    a decoded token                    its own           its own
    tokens, and drafts after them      its own           a spare, kept if all are accepted

After a miss the sequence still has the state from before that chunk. Its next chunk begins with the
tokens since then, and may end in drafts again.
"""

import numpy as np

from batchgen.scheduling.page_pool import PagePool

NO_STATE = -1
_NEVER = 2**62
_MAX_CHECKPOINTS = 2  # that a sequence holds: where its group's prefix ends, and the one before


class StateTable:
    """
    Attributes:
        next_branch: [slots], the length at which each sequence is next to keep a checkpoint.
    """

    def __init__(self, pool: PagePool, slots: int) -> None:
        self.pool = pool
        self.next_branch = np.full(slots, _NEVER)
        # The state that has its computed tokens, the one that it may write, and one for drafts.
        self._current, self._own, self._spare = np.full((3, slots), NO_STATE)
        self._checkpoints: list[list[int]] = [[] for _ in range(slots)]
        self._branches: dict[int, dict[int, bytes]] = {}  # by slot and length: hashes, in order
        self._promised: set[bytes] = set()  # all of those

    def pages_of(self, slot: int) -> list[int]:
        held = [*self._checkpoints[slot], int(self._own[slot]), int(self._spare[slot])]
        return [state for state in held if state != NO_STATE]

    def is_promised(self, branches: dict[int, bytes]) -> bool:
        """Whether a running sequence is on its way to one of these."""
        return not self._promised.isdisjoint(branches.values())

    def wanted(self) -> int:
        """How many more states the running sequences will take."""
        return len(self._branches)

    def start(self, slot: int, checkpoint: list[int], branches: dict[int, bytes]) -> None:
        """Give a slot its own state, and the checkpoint, if any, that it starts from."""
        self.pool.share(checkpoint)
        self._checkpoints[slot] = list(checkpoint)
        self._current[slot] = checkpoint[0] if checkpoint else NO_STATE
        self._own[slot] = self.pool.allocate()
        self._promised.update(branches.values())
        self._head_for(slot, branches)

    def begin_drafts(self, slots: np.ndarray) -> None:
        """A state must be available for each."""
        self._spare[slots] = [self.pool.allocate() for _ in range(len(slots))]

    def end_drafts(self, slots: np.ndarray, all_accepted: np.ndarray) -> None:
        kept = slots[all_accepted]
        self._own[kept], self._spare[kept] = self._spare[kept], self._own[kept]
        self._current[kept] = self._own[kept]
        self.pool.free(self._spare[slots].tolist())
        self._spare[slots] = NO_STATE

    def advance(self, slots: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """[chunks, 2]: the states that a step's chunks read and write."""
        reads, writes, spares = self._current[slots], self._own[slots], self._spare[slots]
        for index in np.flatnonzero(ends == self.next_branch[slots]):
            writes[index] = self._keep_checkpoint(int(slots[index]))
        has_drafts = spares != NO_STATE
        self._current[slots] = np.where(has_drafts, reads, writes)
        return np.stack([reads, np.where(has_drafts, spares, writes)], 1)

    def free(self, slot: int) -> None:
        self.pool.free(self.pages_of(slot))
        self._promised.difference_update(self._branches.get(slot, {}).values())
        self._head_for(slot, {})
        self._spare[slot] = NO_STATE

    def _keep_checkpoint(self, slot: int) -> int:
        """Returns the state to write: a new checkpoint, or its own if there is no room."""
        branches, checkpoints = self._branches[slot], self._checkpoints[slot]
        block_hash = branches.pop(int(self.next_branch[slot]))
        self._promised.remove(block_hash)
        self._head_for(slot, branches)
        if len(checkpoints) == _MAX_CHECKPOINTS:
            self.pool.free([checkpoints.pop(0)])
        if not self.pool.available:
            return int(self._own[slot])
        checkpoints.append(self.pool.allocate())
        self.pool.publish(checkpoints[-1], block_hash)
        return checkpoints[-1]

    def _head_for(self, slot: int, branches: dict[int, bytes]) -> None:
        self.next_branch[slot] = next(iter(branches), _NEVER)
        if branches:
            self._branches[slot] = branches
        else:
            self._branches.pop(slot, None)
