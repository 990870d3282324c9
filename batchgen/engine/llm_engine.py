"""One engine in this process: the front end, around the engine core.

    submit    requests wait as they came
    poll      the input processor turns a block of them into core requests
              the core runs one step
              the output processor makes the results of all that the step has finished

A request with images first waits in an `ImageQueue`, whose threads decode and resize them.

The device runs a step while the host prepares the next block and finishes the last.
"""

import functools
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Set
from typing import cast

from msgspec import Struct, field

from batchgen.engine.config import decide
from batchgen.engine.core import EngineCore
from batchgen.engine.encoder_core import EncoderCore
from batchgen.engine.images import ImageQueue
from batchgen.engine.interface import Stats
from batchgen.engine.startup import make_input_processor, read_adapters, start_core
from batchgen.engine.tower_loader import load_tower
from batchgen.frontend.input_processor import PreparedRequest
from batchgen.frontend.output_processor import OutputProcessor
from batchgen.frontend.pooling import PoolingOutputProcessor
from batchgen.frontend.request_size import MAX_LOGPROBS, too_many_logprobs
from batchgen.protocol.core import CoreOutput
from batchgen.protocol.errors import RequestError
from batchgen.protocol.options import Options
from batchgen.protocol.request import Request, Result, failure_of
from batchgen.protocol.sampling_params import SamplingParams
from batchgen.protocol.sizes import LOGPROB_BYTES, WINDOW_BYTES

_LOOKAHEAD_BATCHES = 16  # of waiting sequences, among which shared prefixes are found
# Requests to take for each step, beyond those that replace what it has started: many if it has
# emptied the queue, and otherwise few enough to prepare while the device is busy.
_BLOCK, _TRICKLE = 256, 16
_IMAGE_TRICKLE = 2  # Reading one request with an image takes about as long as a decoding step.


class _Entry(Struct, eq=False):
    """An unfinished request."""

    number: int
    request: Request
    prepared: PreparedRequest | None = None
    outputs: list[CoreOutput] = field(default_factory=list)
    logprobs: int = 0  # in those outputs
    held_bytes: int = 0  # about how much of the host's memory its sequences will take


class LLMEngine:
    """An `Engine`. If one of its methods is interrupted, call `reset` before any other."""

    def __init__(
        self,
        options: Options,
        flags: SamplingParams,
        on_layer: Callable[[int, int], None] = lambda done, total: None,
    ) -> None:
        self.config = decide(options)
        self._adapters = read_adapters(self.config)
        self.input_processor = make_input_processor(self.config, flags)
        inputs, pooling = self.input_processor, self.config.model_config.pooling
        self._output_processor = (
            PoolingOutputProcessor(pooling)
            if pooling
            else OutputProcessor(inputs.tokenizer, inputs.stop_filter)
        )
        self._images = ImageQueue(self.config, self.input_processor.tokenizer, self._adapters)
        self._on_layer = on_layer
        self.stats = Stats()
        self._has_core = False
        self.reset()

    @functools.cached_property
    def core(self) -> EngineCore | EncoderCore:
        """The weights are loaded when this is first used."""
        core = start_core(
            self.config, self._adapters, self.input_processor, self.stats, self._on_layer
        )
        self._has_core = True
        return core

    def load_tower(self) -> None:
        """A job's first image does this. No sequence may be running."""
        core = cast(EngineCore, self.core)  # No encoder takes images.
        load_tower(self.config, core, self._images.processor.family)

    def reset(self) -> None:
        """Drop every request, and empty the prefix cache."""
        if self._has_core:
            self.core.reset()
        self._images.clear()
        self._entries: dict[int, _Entry] = {}
        # Each block is prepared only as far as there is room, since a request can be very large.
        self._blocks: deque[Iterator[tuple[_Entry, PreparedRequest | RequestError]]] = deque()
        self._follow_up_blocks = 0  # at the front of those. They do not wait for a shorter queue.
        self._held_bytes = 0
        self._last_started = 0  # sequences that the latest step took from the queue

    @property
    def num_waiting(self) -> int:
        """Sequences that have not started."""
        return self.core.num_waiting if self._has_core else 0

    @property
    def num_running(self) -> int:
        return self.core.num_running if self._has_core else 0

    def room(self) -> int:
        if not self._has_core:
            return _BLOCK
        if self._blocks or self._is_full():
            return 0
        batch, waiting = self.core.config.max_num_seqs, self.num_waiting
        spare = _LOOKAHEAD_BATCHES * batch - waiting
        if self.config.platform.device.type == "cpu":  # No step runs meanwhile, so read in bulk.
            return min(self._last_started + _BLOCK, spare) if spare >= min(_BLOCK, batch) else 0
        if self.num_running and 2 * len(self._images) > len(self._entries):
            return min(self._last_started + _IMAGE_TRICKLE, spare)
        wanted = self._last_started + (_TRICKLE if waiting else _BLOCK)
        return min(max(wanted, _BLOCK // 2) if waiting < batch else wanted, spare)

    def _is_full(self) -> bool:
        if self._images and self._images_are_full():
            return True
        if not self._has_core:
            return False
        has_enough = self.num_waiting >= _LOOKAHEAD_BATCHES * self.core.config.max_num_seqs
        return (has_enough and not self._follow_up_blocks) or self._held_bytes >= WINDOW_BYTES

    def _images_are_full(self) -> bool:
        """Until the tower is loaded nothing more may start, since it needs an idle core."""
        if not (self._has_core and cast(EngineCore, self.core).runner.images):
            return True
        return self._images.is_full(self.core.config.max_num_seqs)

    def submit(self, requests: Mapping[int, Request]) -> None:
        if not self._entries:
            self.config.check_precision()  # A Python caller may have changed it since start-up.
        entries = [*map(_Entry, requests, requests.values())]
        self._entries.update(zip(requests, entries, strict=True))
        prepared = self.input_processor.process([*requests.values()])
        block = zip(entries, prepared, strict=True)
        if entries and (call := entries[0].request.call) and call.is_follow_up:
            self._blocks.insert(self._follow_up_blocks, block)
            self._follow_up_blocks += 1
        else:
            self._blocks.append(block)

    def poll(self) -> dict[int, Result]:
        results = self._start_requests()
        if self._images.waiting:
            results |= self._start_with_images()
        if self._entries:
            waiting = self.num_waiting
            outputs = self.core.step()
            self._last_started = max(0, waiting - self.num_waiting)
            results |= self._finish_requests(outputs)
        self.stats.count(results.values())
        return results

    def abort(self, numbers: Set[int]) -> None:
        entries = [self._entries[number] for number in numbers if number in self._entries]
        for entry in entries:
            self._forget(entry)
        if started := {entry.number for entry in entries if entry.prepared}:
            self.core.abort(started)

    def _forget(self, entry: _Entry) -> None:
        del self._entries[entry.number]
        if entry.request.images:
            self._images.forget(entry.number)
        self._held_bytes -= entry.held_bytes

    def _start_requests(self) -> dict[int, Result]:
        """Hand submitted requests to the core. Returns the results of those that cannot run."""
        failures = {}
        while self._blocks and not self._is_full():
            for entry, prepared in self._blocks[0]:
                if self._entries.get(entry.number) is not entry:  # It was aborted.
                    continue
                if error := self._start(entry, prepared):
                    failures[entry.number] = failure_of(entry.request, error)
                    self._forget(entry)
                elif self._is_full():
                    return failures
            self._blocks.popleft()
            self._follow_up_blocks = max(0, self._follow_up_blocks - 1)
        return failures

    def _start_with_images(self) -> dict[int, Result]:
        """Likewise, for the requests whose images are ready."""
        is_idle, failures = not (self.num_running or self.num_waiting), {}
        if not cast(EngineCore, self.core).runner.images:
            if not is_idle:
                return {}
            self.load_tower()
        for number, prepared in self._images.take_ready(waits=is_idle):
            if error := self._start(entry := self._entries[number], prepared):
                failures[number] = failure_of(entry.request, error)
                self._forget(entry)
        return failures

    def _start(
        self, entry: _Entry, prepared: PreparedRequest | RequestError
    ) -> RequestError | None:
        if isinstance(prepared, RequestError):
            return prepared
        try:
            if entry.request.images and not prepared.core_requests[0].images:
                self._images.add(entry.number, prepared)
                return None
            self.core.add(entry.number, prepared.core_requests)
        except RequestError as error:
            return error
        entry.prepared = prepared
        entry.held_bytes = 8 * prepared.tokens + LOGPROB_BYTES * prepared.expected_logprobs
        self._held_bytes += entry.held_bytes
        return None

    def _finish_requests(self, outputs: list[CoreOutput]) -> dict[int, Result]:
        results, numbers, finished = {}, [], []
        for output in outputs:
            entry = self._entries.get(output.number)
            if not (entry and entry.prepared):  # It has failed, earlier in this step.
                continue
            entry.outputs.append(output)
            entry.logprobs += (len(output.logprobs) + len(output.prompt_logprobs)) // 8
            if entry.logprobs > MAX_LOGPROBS:
                results[entry.number] = failure_of(entry.request, too_many_logprobs())
                self.abort({entry.number})
            elif len(entry.outputs) == len(entry.prepared.core_requests):
                numbers.append(entry.number)
                finished.append((entry.prepared, entry.outputs))
                self._forget(entry)
        if finished:
            results.update(zip(numbers, self._output_processor.process(finished), strict=True))
        return results
