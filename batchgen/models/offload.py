"""`--cpu-offload-gb`: some layers wait in the host's memory, and are copied in ahead of their turn.

The device has two buffers, which those layers use in turns. With layers 1, 3, 5 and 7 offloaded:

    computing    0    1    2    3    4    5    6    7    0    1
    buffer A     1 . . .   <-- 5 --> . . . .   <-- 1 --> . . . .
    buffer B     <-- 3 --> . . . .   <-- 7 --> . . . .   <-- 3

A layer's tensors always point into its buffer, so its kernels and their results are the usual ones.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import torch

from batchgen.platforms.base import Platform

T = TypeVar("T")

BUFFERS = 2
_ALIGNMENT = 512  # as from PyTorch's allocator, since libraries choose kernels by it
_CHUNK_BYTES = 2**25  # PyTorch rounds each piece of pinned memory up to a power of two.


class _TensorSpan(NamedTuple):
    tensor: torch.Tensor
    shape: torch.Size
    start: int
    end: int


class _HostLayer(NamedTuple):
    sublayers: range
    places: list[_TensorSpan]
    chunks: list[torch.Tensor]  # its bytes, in the host's memory

    @property
    def nbytes(self) -> int:
        return sum(chunk.nbytes for chunk in self.chunks)


class Offloader:
    """Chooses and moves the offloaded layers. It measures each layer even if none is to move.

    Attributes:
        layer_bytes: the offloadable bytes of each layer loaded so far.
        other_bytes: the bytes loaded so far that cannot be offloaded.
        host_bytes: the bytes that were moved to the host.
    """

    def __init__(self, platform: Platform, wanted_bytes: int) -> None:
        self._platform, self._wanted = platform, wanted_bytes
        self._layers: list[_HostLayer] = []
        self._buffers: list[torch.Tensor] = []
        self._holders: list[int | None] = [None] * BUFFERS
        self._arrivals: list[Callable[[], None]] = [lambda: None] * BUFFERS
        self.layer_bytes: list[int] = []
        self.layer_count = self.other_bytes = self.host_bytes = 0

    @property
    def saved_bytes(self) -> int:
        return self.host_bytes - sum(buffer.nbytes for buffer in self._buffers)

    def add(
        self, tensors: Sequence[torch.Tensor], sublayers: range, layers: int, loaded_bytes: int
    ) -> None:
        """Register the next of a model's `layers`. `loaded_bytes` counts all weights so far.

        Offloaded layers are spread evenly, so that the others run while they are copied.
        """
        self.layer_count = layers
        self.layer_bytes.append(sum(tensor.nbytes for tensor in tensors))
        self.other_bytes = loaded_bytes - sum(self.layer_bytes)
        due = self._wanted * min(1, (len(self.layer_bytes) + 1) / self.layer_count)
        if not tensors or self.host_bytes >= due:
            return
        places, end = [], 0
        for tensor in tensors:
            start = -(-end // _ALIGNMENT) * _ALIGNMENT
            end = start + tensor.nbytes
            places.append(_TensorSpan(tensor, tensor.shape, start, end))
        image = tensors[0].new_empty(end, dtype=torch.uint8)
        for place in places:
            _view(image, place).copy_(place.tensor)
            place.tensor.data = place.tensor.new_empty(0)
        chunks = [self._platform.pinned(chunk) for chunk in image.split(_CHUNK_BYTES)]
        self._layers.append(_HostLayer(sublayers, places, chunks))
        self.host_bytes += end

    def finish(self) -> None:
        for turn in range(min(BUFFERS, len(self._layers))):
            own = self._layers[turn::BUFFERS]
            size = max(layer.nbytes for layer in own)
            self._buffers.append(torch.empty(size, dtype=torch.uint8, device=self._platform.device))
            for place in (place for layer in own for place in layer.places):
                place.tensor.data = _view(self._buffers[turn], place)

    def release(self) -> None:
        """Free the memory of a model that will not run. The counts stay."""
        self._layers, self._buffers = [], []

    def in_turn(self, sublayers: Sequence[T]) -> Iterator[T]:
        """Yield each sublayer once its weights are on the device. Run it before the next."""
        for index in range(len(self._buffers)):  # Usually the last step began these copies.
            self._fetch(index)
        done = 0
        for index, layer in enumerate(self._layers):
            yield from sublayers[done : layer.sublayers.start]
            self._arrivals[index % BUFFERS]()
            yield from sublayers[layer.sublayers.start : layer.sublayers.stop]
            done, following = layer.sublayers.stop, index + BUFFERS
            self._fetch(following if following < len(self._layers) else index % BUFFERS)
        yield from sublayers[done:]

    def _fetch(self, index: int) -> None:
        turn, layer = index % BUFFERS, self._layers[index]
        if self._holders[turn] != index:
            self._holders[turn] = None  # in case the copy is interrupted
            into = self._buffers[turn][: layer.nbytes]
            self._arrivals[turn] = self._platform.copy_in_background(layer.chunks, into)
            self._holders[turn] = index


def _view(buffer: torch.Tensor, place: _TensorSpan) -> torch.Tensor:
    return buffer[place.start : place.end].view(place.tensor.dtype).view(place.shape)
