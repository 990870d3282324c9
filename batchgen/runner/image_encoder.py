"""A step's images: their features, for the rows that are placeholders, and M-RoPE's positions.

An image is encoded whole when a chunk first reaches it, and each chunk takes its own rows of the
result. So where a chunk ends changes nothing, and an image inside a cached prefix is never encoded.

Under M-RoPE an image of 2 x 3 tokens that begins at position 5 has time 5, heights 5 to 6 and
widths 5 to 7. The text after it goes on at 8, which is 3 less than its place in the sequence.
"""

from collections import OrderedDict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from batchgen.models.base import ImageRows, ImageSpan
from batchgen.protocol.core import CoreRequest, PromptImage
from batchgen.runner.input_buffers import to_device
from batchgen.runner.tower_runner import TowerRunner
from batchgen.scheduling.image_ids import FIRST_IMAGE_ID
from batchgen.scheduling.output import SchedulerOutput

_MAX_CACHED_IMAGES = 128  # Thousands of small tensors would fragment a CPU's heap.


class _ImageChunk(NamedTuple):
    images: tuple[PromptImage, ...]  # all of its sequence's
    start: int
    end: int
    row: int  # its first, among the step's tokens
    chunk: int  # its place among the step's chunks


class StepImages(NamedTuple):
    """A step's tokens that stand for parts of images. The encoder holds their features."""

    rows: np.ndarray  # among the step's tokens
    positions: np.ndarray | None  # with M-RoPE, [rows, 3]
    spans: list[ImageSpan]

    def arrays(self, size: int) -> list[np.ndarray]:
        """For `ImageEncoder.rows_in`. The last row is repeated up to `size`, to suit a graph."""
        index = np.arange(size).clip(max=len(self.rows) - 1)
        places = np.stack([self.rows[index], index])
        return [places] if self.positions is None else [places, self.positions[index]]


class ImageEncoder:
    def __init__(
        self, tower_runner: TowerRunner, slots: int, step_tokens: int, kinds: list[int]
    ) -> None:
        """`kinds` has the kind of attention of each layer's cache."""
        platform, tower = tower_runner.platform, tower_runner.tower
        self._tower_runner, self._kinds = tower_runner, kinds
        self._platform, self.tower = platform, tower
        self._buffer = tower.empty_features(step_tokens)  # Graphs read a fixed address.
        self._axes = tower.family.rope_axes
        self._axes_gpu = torch.tensor(self._axes or [], dtype=torch.int64, device=platform.device)
        self._images: list[tuple[PromptImage, ...]] = [()] * slots
        self._ends = np.zeros(slots, np.int64)  # of each slot's last image
        self._lags = np.zeros(slots, np.int64)  # of the positions after that, behind their places
        self._features: OrderedDict[bytes, torch.Tensor] = OrderedDict()  # the latest used is last

    def fill_slots(self, slots: np.ndarray, requests: list[CoreRequest]) -> None:
        for slot, request in zip(slots.tolist(), requests, strict=True):
            self._images[slot] = images = request.images
            self._ends[slot] = images[-1].places[-1] + 1 if images else 0
            self._lags[slot] = sum(map(self._lag, images))

    def _lag(self, image: PromptImage) -> int:
        return len(image.places) - max(image.grid) if self._axes else 0

    def adjust(self, step: SchedulerOutput, token_ids: np.ndarray, positions: np.ndarray) -> None:
        """In place, give images an id that can be looked up, and text its M-RoPE positions."""
        token_ids[token_ids >= FIRST_IMAGE_ID] = self.tower.family.filler  # Drafts too.
        if not self._axes:
            return
        lags = np.where(step.starts < self._ends[step.slots], 0, self._lags[step.slots])
        positions -= np.repeat(lags, step.ends - step.starts)
        for images, start, end, row, _ in self._chunks(step):
            chunk = positions[row : row + end - start]
            for image in images:
                chunk[max(0, image.places[-1] + 1 - start) :] -= self._lag(image)

    def _chunks(self, step: SchedulerOutput) -> Iterator[_ImageChunk]:
        """Those that begin before the end of their sequence's last image."""
        counts = step.ends - step.starts
        chunks = np.column_stack([step.starts, step.ends, counts.cumsum() - counts])
        for index in np.flatnonzero(step.starts < self._ends[step.slots]).tolist():
            start, end, row = chunks[index].tolist()
            yield _ImageChunk(self._images[step.slots[index]], start, end, row, index)

    def encode(self, step: SchedulerOutput) -> StepImages | None:
        """Put the step's features in the buffer, if it has any."""
        rows, axes, spans, filled = [], [], [], 0
        bidirectional = self.tower.family.bidirectional
        for images, start, end, row, chunk in self._chunks(step):
            lag = 0
            for image in images:
                first, last = np.searchsorted(image.places, [start, end]).tolist()
                if first < last:
                    rows.append(image.places[first:last] + (row - start))
                    features = self._features_of(image)[:, first:last]
                    self._buffer[:, filled : filled + last - first] = features
                    filled += last - first
                    if self._axes:
                        axes.append(_offsets(image, first, last) + image.places[0] - lag)
                    if bidirectional:
                        spans.append(self._span(step, chunk, image, rows[-1]))
                lag += self._lag(image)
        if not rows:
            return None
        return StepImages(np.concatenate(rows), np.concatenate(axes) if axes else None, spans)

    def rows_in(self, tensors: list[torch.Tensor], spans: list[ImageSpan]) -> ImageRows:
        """From the device's copies of `StepImages.arrays`."""
        (rows, index), *axes = tensors
        positions = axes[0].index_select(1, self._axes_gpu) if axes else None
        only_windowed = self.tower.family.bidirectional == "windowed"
        return ImageRows(rows, self._buffer.index_select(1, index), positions, spans, only_windowed)

    def _span(
        self, step: SchedulerOutput, chunk: int, image: PromptImage, rows: np.ndarray
    ) -> ImageSpan:
        tables = to_device(self._platform, *(table.pages[chunk] for table in step.tables))
        pages = [tables[step.table_of[kind]] for kind in self._kinds]
        own = slice(int(rows[0]), int(rows[-1]) + 1)
        return ImageSpan(int(image.places[0]), int(image.places[-1]) + 1, own, pages)

    def _features_of(self, image: PromptImage) -> torch.Tensor:
        cache = self._features
        if image.digest not in cache:
            room = self.tower.cache_bytes - len(image.places) * self.tower.token_bytes
            held = sum(features.nbytes for features in cache.values())
            while cache and (held > room or len(cache) >= _MAX_CACHED_IMAGES):
                held -= cache.popitem(last=False)[1].nbytes
            cache[image.digest] = self._tower_runner.run(image)
        cache.move_to_end(image.digest)
        return cache[image.digest]


def _offsets(image: PromptImage, first: int, last: int) -> np.ndarray:
    """[tokens, 3]: the time, height and width of some tokens, counted from the image's first."""
    height, width = np.divmod(np.arange(first, last), image.grid[1])
    return np.column_stack([np.zeros_like(height), height, width])
