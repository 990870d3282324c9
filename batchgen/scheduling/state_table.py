"""Which recurrent states each running sequence has.

A state sums up all the tokens before it, and cannot be taken back to any earlier one. So a prefix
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

A GPU's states keep their last few updates apart, and can *undo* them. So few drafts need no spare,
and nothing is computed twice: the next chunk says how many of them were rejected.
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

    def __init__(self, pool: PagePool, slots: int, max_undone: int) -> None:
        self.pool, self.max_undone = pool, max_undone
        self.next_branch = np.full(slots, _NEVER)
        # The state that has its computed tokens, the one that it may write, and one for drafts.
        self._current, self._own, self._spare = np.full((3, slots), NO_STATE)
        # Its drafts in flight that can be undone, and the rejected ones that its state still has.
        self._undoable, self._rejected = np.zeros((2, slots), np.int64)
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

    def begin_drafts(self, slots: np.ndarray, counts: np.ndarray) -> None:
        """A state must be available for each that has more than `max_undone`."""
        needs_spare = counts > self.max_undone
        self._undoable[slots] = np.where(needs_spare, 0, counts)
        self._spare[slots[needs_spare]] = [self.pool.allocate() for _ in range(needs_spare.sum())]

    def end_drafts(self, slots: np.ndarray, rejected: np.ndarray) -> np.ndarray:
        """Returns the slots whose state is still the one from before their chunk."""
        has_spare = self._spare[slots] != NO_STATE
        is_behind = has_spare & (rejected > 0)
        kept = slots[has_spare & ~is_behind]
        self._own[kept], self._spare[kept] = self._spare[kept], self._own[kept]
        self._current[kept] = self._own[kept]
        self._rejected[slots[~is_behind]] = rejected[~is_behind]
        self.pool.free(self._spare[slots[has_spare]].tolist())
        self._spare[slots], self._undoable[slots] = NO_STATE, 0
        behind: np.ndarray = slots[is_behind]
        return behind

    def advance(self, slots: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """For each of a step's chunks, the last four columns of `ForwardBatch.chunks`."""
        reads, writes, spares = self._current[slots], self._own[slots], self._spare[slots]
        for index in np.flatnonzero(ends == self.next_branch[slots]):
            writes[index] = self._keep_checkpoint(int(slots[index]))
        has_spare, rejected = spares != NO_STATE, self._rejected[slots]
        self._current[slots] = np.where(has_spare, reads, writes)
        self._rejected[slots[~has_spare]] = 0
        writes = np.where(has_spare, spares, writes)
        return np.stack([reads, writes, self._undoable[slots], rejected], 1)

    def free(self, slot: int) -> None:
        self.pool.free(self.pages_of(slot))
        self._promised.difference_update(self._branches.get(slot, {}).values())
        self._head_for(slot, {})
        self._spare[slot] = NO_STATE
        self._undoable[slot] = self._rejected[slot] = 0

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
