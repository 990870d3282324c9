"""The memory of the KV cache. `scheduling.kv_cache_manager` decides who holds which page."""

import math
from collections import Counter
from typing import NamedTuple

import numpy as np
import torch

from batchgen.attention.backend import Backend
from batchgen.ops.interface import Ops
from batchgen.platforms.base import Platform
from batchgen.runner.input_buffers import to_device


class LayerShape(NamedTuple):
    """One attention layer's part of the cache."""

    kind: int  # which of the layout's windows it has
    backend: Backend  # the one for its shape of heads, which also gives a page's shape

    def page_bytes(self) -> int:
        """What `KVCache.divide` takes for each of this layer's pages."""
        numbers = self.backend.cache_parts * math.prod(self.backend.page_shape())
        index_bytes = math.prod(self.backend.index_shape() or [0]) * self.backend.dtype.itemsize
        return numbers * self.backend.page_dtype().itemsize + index_bytes


class KVCache:
    """One allocation, which `divide` cuts up.

    Attributes:
        layers: each attention layer's cache, [parts, pages, ...]: usually keys and values.
        states: each recurrent layer's, float32 [states, size].
        index_keys: each sparse attention layer's, [pages, ...]. A model that has them also has
            states, so its pages are never copied.
    """

    def __init__(
        self,
        platform: Platform,
        ops: Ops,
        shapes: list[LayerShape],
        state_sizes: tuple[int, ...],
        nbytes: int,
    ) -> None:
        self._platform, self._ops = platform, ops
        self.shapes, self._state_sizes = shapes, state_sizes
        self.allocate(nbytes)

    def allocate(self, nbytes: int) -> None:
        """Replace the memory with so many bytes, which `divide` must then cut up."""
        self._memory = torch.empty(nbytes, dtype=torch.uint8, device=self._platform.device)
        self.nbytes = nbytes
        self.capacities: list[int] = []
        self.layers: list[torch.Tensor] = []
        self.states: list[torch.Tensor] = []
        self.index_keys: list[torch.Tensor] = []
        self._stacks: dict[LayerShape, torch.Tensor] = {}

    def divide(self, capacities: list[int]) -> None:
        """Give each kind of layer so many pages, with the states last. All contents are lost."""
        self.capacities, rest = [], self._memory  # If this is interrupted, it is done again.

        def take(dtype: torch.dtype, *shape: int) -> torch.Tensor:
            nonlocal rest
            part, rest = rest.tensor_split([math.prod(shape) * dtype.itemsize])
            return part.view(dtype).view(shape)

        # Layers of one shape lie in one tensor, so that one operation copies a page of them all.
        self._stacks = {}
        for shape, count in Counter(self.shapes).items():
            layer = shape.backend.cache_parts, capacities[shape.kind], *shape.backend.page_shape()
            self._stacks[shape] = take(shape.backend.page_dtype(), count, *layer)
        unused = {shape: iter(stack) for shape, stack in self._stacks.items()}
        self.layers = [next(unused[shape]) for shape in self.shapes]
        self.states = [take(torch.float32, capacities[-1], size) for size in self._state_sizes]
        self.index_keys = [
            take(self._ops.dtype, capacities[kind], *page)
            for kind, backend in self.shapes
            if (page := backend.index_shape())
        ]
        self.capacities = capacities

    def copy_pages(self, kind: int, copies: list[tuple[int, int]]) -> None:
        """Each pair is a source and a destination. A source may be a later destination."""
        if copies:
            (pairs,) = to_device(self._platform, np.array(copies, np.int64))
            for shape, stack in self._stacks.items():
                if shape.kind == kind:
                    self._ops.copy_pages(stack.flatten(0, 1).flatten(2), pairs)
