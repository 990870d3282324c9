"""From the hidden states of a sequence's tokens to one vector, with the same bits in any batch.

Every mode reduces a span of positions: `cls` and `last` are sums of one row. `embedding_bag` adds a
span's rows one after another, so a decoder's chunk can continue the sum of the chunks before it.
"""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F

from batchgen.models.pooling.dense import Dense
from batchgen.platforms.base import Platform
from batchgen.protocol.pooling import PoolingMode
from batchgen.runner.input_buffers import to_device, to_host
from batchgen.runner.model_runner import ModelRunner, RunnerOutput
from batchgen.scheduling.output import SchedulerOutput
from batchgen_kernels.ragged import ranges


class Pooler:
    def __init__(self, platform: Platform, mode: PoolingMode, dense: list[Dense]) -> None:
        self._platform, self._mode, self._dense = platform, mode, dense

    def terms(self, states: torch.Tensor, positions: np.ndarray) -> torch.Tensor:
        """What the hidden states at these positions add to their sums."""
        if self._mode != "weighted_mean":
            return states.float()
        [weights] = to_device(self._platform, (positions[:, None] + 1).astype(np.float32))
        return states.float() * weights

    def reduce(self, terms: torch.Tensor, rows: np.ndarray, counts: np.ndarray) -> torch.Tensor:
        """A sum, or a maximum, for each of `counts`, which takes that many of `rows` in turn."""
        rows_gpu, offsets = to_device(self._platform, rows, np.cumsum(counts) - counts)
        mode = "max" if self._mode == "max" else "sum"
        return F.embedding_bag(rows_gpu, terms, offsets, mode=mode)

    def finish(self, sums: torch.Tensor, spans: np.ndarray) -> Callable[[], np.ndarray]:
        """Make vectors of whole spans' sums. The result waits for float32 [spans, outputs]."""
        first, end = spans.T
        divisors = {
            "mean": end - first,
            "mean_sqrt_len": np.sqrt(end - first),
            "weighted_mean": (end - first) * (first + 1 + end) / 2,
        }.get(self._mode)
        if divisors is not None:
            sums = sums / to_device(self._platform, divisors[:, None].astype(np.float32))[0]
        for layer in self._dense:
            sums = layer(sums)
        wait = to_host(self._platform, sums.contiguous().view(torch.int32))
        return lambda: wait().view(np.float32)


class PoolingRunner(ModelRunner):
    """Runs a decoder whose requests are all `Task.POOL`."""

    def set_pooler(self, pooler: Pooler) -> None:
        slots, hidden_size = self.num_slots, self._hidden.shape[1]
        self._pooler = pooler
        self._spans = np.zeros((slots, 2), np.int64)
        self._sums = self._hidden.new_zeros((slots, hidden_size), dtype=torch.float32)

    def launch(self, step: SchedulerOutput) -> Callable[[], RunnerOutput]:
        if fills := step.fills:
            self._fill_model_inputs(fills)
            self._spans[fills.slots] = [request.pooled_span for request in fills.requests]
        spans, lengths = self._spans[step.slots], step.ends - step.starts
        firsts = np.maximum(spans[:, 0], step.starts)
        counts = np.maximum(np.minimum(spans[:, 1], step.ends) - firsts, 0)
        chunk, index = ranges(counts)
        positions = firsts[chunk] + index
        if not len(positions):  # Keep a row all the same, so that no tensor is empty.
            chunk, positions = np.zeros(1, np.int64), step.starts[:1]
        rows = positions + (np.cumsum(lengths) - step.ends)[chunk]

        # The terms are each chunk's sum so far, and then the new rows. A chunk that continues a
        # span starts from its sum.
        continues = step.starts > spans[:, 0]
        places = (np.cumsum(counts) - counts)[continues]
        order = np.insert(len(spans) + np.arange(counts.sum()), places, continues.nonzero()[0])
        done, wait = step.completes.nonzero()[0], None
        with self.platform.active():
            self._prepare_cache(step)
            rows_gpu, slots_gpu, done_gpu = to_device(self.platform, rows, step.slots, done)
            new_terms = self._pooler.terms(self._forward(step, rows_gpu), positions)
            if len(order):
                terms = torch.cat([self._sums.index_select(0, slots_gpu), new_terms])
                sums = self._pooler.reduce(terms, order, counts + continues)
                self._sums.index_copy_(0, slots_gpu, sums)
            if len(done):
                wait = self._pooler.finish(sums.index_select(0, done_gpu), spans[done])
        return lambda: RunnerOutput(np.zeros(0, np.int32), [], None, {}, wait() if wait else None)
