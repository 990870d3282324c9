"""The step loop for encoders. With no cache there is nothing to schedule.

A step packs the next whole sequences end to end, in the order in which they came. As in `core.py`,
each step is launched before the one before it is read, so the host works while the device does.
"""

from collections import deque
from collections.abc import Callable, Set
from typing import NamedTuple

import numpy as np

from batchgen.engine.interface import Stats
from batchgen.models.encoder import Encoder, EncoderBatch
from batchgen.ops.interface import QUERY_BLOCK, Packed
from batchgen.platforms.base import Platform
from batchgen.platforms.host_memory import exhausted
from batchgen.protocol.core import CoreOutput, CoreRequest
from batchgen.protocol.errors import BatchgenError
from batchgen.runner.input_buffers import to_device
from batchgen.runner.pooler import Pooler
from batchgen_kernels.ragged import ranges

_Queued = tuple[int, int, CoreRequest]  # a request's number, and the sequence's place in it


class EncoderLimits(NamedTuple):
    max_num_seqs: int
    max_num_batched_tokens: int  # A longer sequence has a step to itself.


class EncoderCore:
    """It has the methods of `EngineCore`."""

    def __init__(
        self,
        platform: Platform,
        model: Encoder,
        pooler: Pooler,
        config: EncoderLimits,
        stats: Stats,
    ) -> None:
        self._platform, self._model, self._pooler = platform, model, pooler
        self.config, self.stats = config, stats
        self.reset()

    def reset(self) -> None:
        self._waiting = deque[_Queued]()
        self._running: list[_Queued] = []
        self._wait: Callable[[], np.ndarray] | None = None  # for the vectors of `_running`
        self._aborted: set[int] = set()  # among `_running`

    @property
    def num_waiting(self) -> int:
        return len(self._waiting)

    @property
    def num_running(self) -> int:
        return len(self._running)

    def add(self, number: int, requests: list[CoreRequest]) -> None:
        for place, request in enumerate(requests):
            self._waiting.append((number, place, request))

    def abort(self, numbers: Set[int]) -> None:
        self._waiting = deque(one for one in self._waiting if one[0] not in numbers)
        self._aborted |= numbers

    def step(self) -> list[CoreOutput]:
        finished, wait, aborted = self._running, self._wait, self._aborted
        self._running, self._aborted = self._next_batch(), set()
        self._wait = self._launch([one[2] for one in self._running]) if self._running else None
        if not wait:
            return []
        self.stats.prompt_tokens += sum(len(request.prompt) for _, _, request in finished)
        return [
            CoreOutput(number, place, "length", request.prompt[:0], pooled=vector.tobytes())
            for (number, place, request), vector in zip(finished, wait(), strict=True)
            if number not in aborted
        ]

    def _next_batch(self) -> list[_Queued]:
        batch: list[_Queued] = []
        max_sequences, budget = self.config
        while self._waiting and len(batch) < max_sequences:
            budget -= len(self._waiting[0][2].prompt)
            if budget < 0 and batch:
                break
            batch.append(self._waiting.popleft())
        return batch

    def _launch(self, requests: list[CoreRequest]) -> Callable[[], np.ndarray]:
        lengths = np.array([len(request.prompt) for request in requests])
        starts = np.cumsum(lengths) - lengths
        tokens = np.frombuffer(b"".join([request.prompt for request in requests]), np.int32)
        owner, offsets = ranges(lengths)
        types = offsets >= (lengths - [request.second_length for request in requests])[owner]
        positions = offsets
        if (padding := self._model.padding_token) is not None:
            counts = np.append(0, np.cumsum(tokens != padding))
            positions = padding + (counts[1:] - counts[starts][owner]) * (tokens != padding)
        sequence, block = ranges(-(-lengths // QUERY_BLOCK))
        blocks = np.column_stack([starts[sequence], lengths[sequence], block * QUERY_BLOCK])
        arrays = [array.astype(np.int32) for array in (tokens, positions, types, blocks)]

        spans = np.array([request.pooled_span for request in requests])
        pooled, index = ranges(sizes := spans[:, 1] - spans[:, 0])
        rows = (starts + spans[:, 0])[pooled] + index
        try:
            with self._platform.active():
                tokens_gpu, positions_gpu, types_gpu, blocks_gpu = to_device(
                    self._platform, *arrays
                )
                packed = Packed(lengths.tolist(), blocks_gpu)
                batch = EncoderBatch(tokens_gpu, positions_gpu, types_gpu, packed)
                terms = self._pooler.terms(self._model.forward(batch), offsets)
                return self._pooler.finish(self._pooler.reduce(terms, rows, sizes), spans)
        except (MemoryError, RuntimeError) as error:
            if not (whose := exhausted(error, self._platform.device)):
                raise
            raise BatchgenError(
                f"{whose} ran out of memory during a step: lower --max-num-batched-tokens"
            ) from None
