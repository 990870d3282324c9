"""The memory of the KV cache. `scheduling.kv_cache_manager` decides who holds which page."""

from collections import Counter

import numpy as np
import torch

from batchgen.ops.interface import Ops
from batchgen.platforms.base import Platform
from batchgen.runner.input_buffers import to_device


class KVCache:
    """`layers` has each layer's keys and values, [2, pages, ...]."""

    def __init__(self, platform: Platform, ops: Ops, shapes: list[tuple[int, ...]]) -> None:
        self._platform, self._ops = platform, ops
        # Layers of one shape lie in one tensor, so that one operation copies a page of them all.
        stacks = {
            shape: torch.empty((count, *shape), dtype=ops.dtype, device=platform.device)
            for shape, count in Counter(shapes).items()
        }
        unused = {shape: iter(stack) for shape, stack in stacks.items()}
        self.layers = [next(unused[shape]) for shape in shapes]
        self.nbytes = sum(stack.nbytes for stack in stacks.values())
        self._stacks = [stack.flatten(0, 1).flatten(2) for stack in stacks.values()]

    def copy_pages(self, copies: list[tuple[int, int]]) -> None:
        """Each pair is a source and a destination. A source may be a later destination."""
        if copies:
            (pairs,) = to_device(self._platform, np.array(copies, np.int64))
            for stack in self._stacks:
                self._ops.copy_pages(stack, pairs)
