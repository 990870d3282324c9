"""Upload an image and run the tower on it, as a graph where the family allows.

A small tower's kernels take as long to launch as to run, and every launch must win the GIL back
from the threads that prepare images.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch

from batchgen.models.vision.tower import Tower
from batchgen.platforms.base import Platform
from batchgen.protocol.core import PromptImage

_MAX_GRAPHS = 4  # Each keeps its memory. A page in tiles of 512 pixels has one of four shapes.


class _TowerGraph(NamedTuple):
    pixels: torch.Tensor
    features: torch.Tensor
    replay: Callable[[], object]


class TowerRunner:
    def __init__(self, platform: Platform, tower: Tower, uses_graphs: bool) -> None:
        self.platform, self.tower = platform, tower
        self._records = uses_graphs and tower.family.can_replay
        self._seen: set[tuple[int, ...]] = set()
        self.graphs: dict[tuple[int, ...], _TowerGraph] = {}  # by the shape of the pixels

    def run(self, image: PromptImage) -> torch.Tensor:
        """The features. A shape is recorded when it comes for the second time."""
        shape = image.pixels.shape
        if shape in self._seen and shape not in self.graphs and len(self.graphs) < _MAX_GRAPHS:
            self.graphs[shape] = self._record(image)
        if graph := self.graphs.get(shape):
            self.platform.upload(image.pixels, graph.pixels)
            graph.replay()
            return graph.features.clone()
        if self._records:
            self._seen.add(shape)
        self.platform.upload(image.pixels, pixels := self._empty_pixels(image))
        return self.tower(pixels, image.grid)

    def _record(self, image: PromptImage) -> _TowerGraph:
        pixels, grid = self._empty_pixels(image), image.grid
        features = self.tower.empty_features(len(image.places))
        replay = self.platform.record(lambda: features.copy_(self.tower(pixels, grid)))
        return _TowerGraph(pixels, features, replay)

    def _empty_pixels(self, image: PromptImage) -> torch.Tensor:
        return torch.empty(image.pixels.shape, dtype=torch.uint8, device=self.platform.device)
