"""The memory of the KV cache. `scheduling.kv_cache_manager` decides who holds which page."""

from collections import Counter

import numpy as np
import torch

from batchgen.platforms.base import Platform
from batchgen.runner.input_buffers import to_device

_COPY_BYTES = 2**28  # Copied pages pass through a buffer of this size, within the plan's slack.


class KVCache:
    """`layers` has each layer's keys and values, [2, pages, ...]."""

    def __init__(
        self, platform: Platform, shapes: list[tuple[int, ...]], dtype: torch.dtype
    ) -> None:
        self._platform = platform
        # Layers of one shape lie in one tensor, so that one operation copies a page of them all.
        stacks = {
            shape: torch.empty((count, *shape), dtype=dtype, device=platform.device)
            for shape, count in Counter(shapes).items()
        }
        unused = {shape: iter(stack) for shape, stack in stacks.items()}
        self.layers = [next(unused[shape]) for shape in shapes]
        self.nbytes = sum(stack.nbytes for stack in stacks.values())
        self._stacks = [_as_words(stack.flatten(0, 1).flatten(2)) for stack in stacks.values()]
        self._pages_at_once = max(1, _COPY_BYTES * shapes[0][1] // self.nbytes)

    def copy_pages(self, copies: list[tuple[int, int]]) -> None:
        """Each pair is a source and a destination. A source may be a later destination."""
        for start in range(0, len(copies), self._pages_at_once):
            pairs = np.array(copies[start : start + self._pages_at_once])
            sources, destinations = to_device(self._platform, *pairs.T)
            for stack in self._stacks:
                stack[:, destinations] = stack[:, sources]


def _as_words(pages: torch.Tensor) -> torch.Tensor:
    """A GPU gathers wide elements faster."""
    return pages if pages[0, 0].nbytes % 8 else pages.view(torch.int64)
