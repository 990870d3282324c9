"""Replay steps as CUDA graphs, where their kernels take about as long to launch as to run."""

from collections import Counter
from collections.abc import Callable

import numpy as np
import torch

from batchgen.attention.backend import GRAPH_TOKENS
from batchgen.platforms.base import Platform
from batchgen.runner.input_buffers import InputBuffers

_UNITS = ((8, 8), (64, 16), (256, 32), (512, 64), (2048, 128), (GRAPH_TOKENS, 256))
# Tokens of padding times the bytes of weights that each takes, in 16 bits. Running this much takes
# about as long as the two steps that make a graph, which wait for their launches.
_PADDING_WORTH_A_GRAPH = 8e13
_EMPTY_LAUNCHES_WORTH_A_GRAPH = 128  # steps in a graph that has kernels with no work
# In the same unit, a step that runs for some 70 ms on an H100. A longer one hides its launches.
_HIDES_ITS_LAUNCHES = 4e13
FLOAT32_SLOWNESS = 2.5  # of a large step, against 16 bits
_LARGE_UNIT = 2048  # tokens: what a step above `GRAPH_TOKENS` is rounded up to

_Shapes = tuple[tuple[int, ...], ...]
_Graph = tuple[InputBuffers, Callable[[], object]]


def max_graph_tokens(step_tokens: int, active_bytes: int, dtype: torch.dtype) -> int:
    """The largest step that gets a graph. Full steps do, if a token takes few weights."""
    is_short = step_tokens * _token_cost(active_bytes, dtype) < _HIDES_ITS_LAUNCHES
    return max(step_tokens, GRAPH_TOKENS) if is_short else GRAPH_TOKENS


def _token_cost(active_bytes: int, dtype: torch.dtype) -> float:
    return max(active_bytes, 1) * (FLOAT32_SLOWNESS if dtype == torch.float32 else 1)


class Graphs:
    """A graph for each set of input shapes, recorded when it comes for the second time.

    The first time runs normally, which loads the kernels. A recording costs the host little more
    than such a run, so it pays from the third time on.
    """

    def __init__(
        self, platform: Platform, active_bytes: int, dtype: torch.dtype, max_tokens: int
    ) -> None:
        self._platform, self.max_tokens = platform, max_tokens
        self._seen: set[_Shapes] = set()
        self.recorded: dict[_Shapes, _Graph] = {}
        self._retired: object = None  # Their pool of working memory would die with the last one.
        self._sizes: set[int] = set()  # in tokens, of the graphs that may be borrowed
        self._padding = 0
        self._max_padding = _PADDING_WORTH_A_GRAPH / _token_cost(active_bytes, dtype)
        self._borrowings = Counter[_Shapes]()  # of a graph with longer arrays, by a step's shapes

    def forget(self) -> None:
        """The tensors that the graphs refer to have moved."""
        self._retired = next(iter(self.recorded.values()), self._retired)
        self.recorded.clear()
        self._sizes.clear()

    def release(self) -> None:
        """Free every graph and their memory. NCCL cannot close while a graph refers to it."""
        self.forget()
        self._retired = None

    def padded_size(self, tokens: int) -> int:
        """Round up, so that few graphs serve all steps, by less than the linear layers' tiles do.

        A job's last steps shrink through every size. They borrow a larger size that has a graph,
        until the padding has cost as much as recording another would.
        """
        if tokens > GRAPH_TOKENS:
            unit, largest = _LARGE_UNIT, self.max_tokens
        else:
            unit, largest = next(unit for most, unit in _UNITS if tokens <= most), GRAPH_TOKENS
        own = min(-(-tokens // unit) * unit, largest)
        borrowed = min((size for size in self._sizes if own <= size <= largest), default=own)
        self._padding += borrowed - own
        if self._padding <= self._max_padding:
            return borrowed
        self._sizes.add(own)  # The next step borrows this size, and so records it.
        self._padding = 0
        return own

    def run(
        self,
        work: Callable[[list[torch.Tensor]], object],
        arrays: list[np.ndarray],
        size: int,
        may_pad: bool = False,
    ) -> None:
        """Call `work` on device copies of `arrays`. It must leave its result in a fixed place.

        If it `may_pad`, rows of zeros at the end of an array make no difference to `work`.
        """
        shapes = tuple(array.shape for array in arrays)
        if graph := self.recorded.get(shapes) or (may_pad and self._borrow(shapes)):
            buffers, replay = graph
            buffers.refill(arrays)
            replay()
            return
        buffers = InputBuffers(self._platform, arrays)
        if shapes in self._seen:
            replay = self._platform.record(lambda: work(buffers.tensors))
            self.recorded[shapes] = buffers, replay
            self._sizes.add(size)
            self._padding = 0
            replay()
        else:
            work(buffers.tensors)
            self._seen.add(shapes)

    def _borrow(self, shapes: _Shapes) -> _Graph | None:
        """A graph whose arrays are long enough, such as one with prefill for a step with none."""
        if self._borrowings[shapes] >= _EMPTY_LAUNCHES_WORTH_A_GRAPH:
            return None
        for others, graph in self.recorded.items():
            if len(others) == len(shapes) and all(map(_fits, shapes, others)):
                self._borrowings[shapes] += 1
                return graph
        return None


def _fits(shape: tuple[int, ...], other: tuple[int, ...]) -> bool:
    return shape[1:] == other[1:] and shape[0] <= other[0]
