"""Each token's view of the few tokens before it, wherever its sequence was cut into chunks.

A sequence's state keeps a *window*: the rows of its last few tokens, oldest first. With a window
of two, a chunk C, D, E that follows A, B sees this, and leaves D, E for the next chunk:

    token C    A B C
    token D    B C D
    token E    C D E

Rows before a sequence's start are zeros. Numbers are only moved, so their bits are the same on any
device, and nothing is read back, so a step can be recorded as a graph.
"""

import torch


def window_size(rows: int, width: int) -> int:
    """The float32 numbers in a state that holds a window, rounded up to whole 128-byte lines."""
    return -(-rows * width // 32) * 32


class History:
    """One step's chunks: see `ForwardBatch.chunks`."""

    def __init__(self, chunks: torch.Tensor, tokens: int) -> None:
        # A padding row becomes a copy of the first, and so writes the same numbers a second time.
        chunks = torch.where(chunks[:, 1:2] > 0, chunks, chunks[:1]).long()
        firsts, counts, sources, self._destinations = chunks.T[:4].contiguous()
        self._sources, self._is_new = sources.clamp(min=0), sources[:, None, None] < 0
        self._lasts = firsts + counts - 1

        self._tokens = torch.arange(tokens, device=chunks.device)
        starts, by_start = firsts.sort()
        self._owners = by_start[torch.searchsorted(starts, self._tokens, right=True) - 1]
        self._offsets = self._tokens - firsts[self._owners]
        self._rows: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def look_back(
        self, x: torch.Tensor, states: torch.Tensor, past: int, step: int = 1
    ) -> torch.Tensor:
        """Every `step`th of a token's `past` earlier rows and its own. It moves the windows on.

        `x` is float32 [tokens, width], and the result is [tokens, past / step + 1, width].
        """
        if past not in self._rows:
            self._rows[past] = self._rows_within(past)
        seen, kept = self._rows[past]
        windows = states[:, : past * x.shape[1]].unflatten(1, (past, x.shape[1]))
        earlier = windows[self._sources].masked_fill_(self._is_new, 0)
        rows = torch.cat([x, earlier.flatten(0, 1)])
        del earlier  # It is as large as the windows that are written next.
        windows.index_copy_(0, self._destinations, rows[kept])
        return rows[seen[:, ::step]]

    def _rows_within(self, past: int) -> tuple[torch.Tensor, torch.Tensor]:
        """What each token sees and each chunk keeps, among the tokens and then the windows."""
        back = torch.arange(past, -1, -1, device=self._tokens.device)
        in_chunk = self._offsets[:, None] - back
        in_window = len(self._tokens) + (self._owners[:, None] + 1) * past + in_chunk
        seen = torch.where(in_chunk >= 0, self._tokens[:, None] - back, in_window)
        return seen, seen[self._lasts, 1:]
