"""One engine for several Python callers, such as a stream and a `generate` call inside its loop.

Each caller sees an `Engine` of its own. Any caller's `poll` advances them all.

Ctrl-C can interrupt at any line, and the garbage collector can close a stream in the middle of
another caller's step. So nothing is cleaned up on the way out: state is repaired at the next call.
"""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Set

from batchgen.engine.interface import Stats
from batchgen.engine.llm_engine import LLMEngine
from batchgen.protocol.request import Request, Result

_NUMBERS_PER_CALLER = 2**48


class SharedEngine:
    def __init__(self, engine: LLMEngine) -> None:
        self.engine = engine
        self._callers: dict[int, Caller] = {}
        self._indices = itertools.count()
        self._was_interrupted = False

    def open(self) -> "Caller":
        """A paused stream has many batches waiting, so its work is set aside for a new caller."""
        with self.guarded():
            for caller in self._callers.values():
                if caller.is_paused:
                    caller.set_aside()
            index = next(self._indices)
            self._callers[index] = Caller(self, index * _NUMBERS_PER_CALLER)
        return self._callers[index]

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """For every use of the engine. It first repairs whatever earlier calls have left."""
        was_interrupted, self._was_interrupted = self._was_interrupted, True
        if was_interrupted:
            self.engine.reset()
        for index, caller in list(self._callers.items()):
            if was_interrupted or caller.is_closed:
                caller.set_aside()
            if caller.is_closed:
                del self._callers[index]
        yield
        self._was_interrupted = False

    def step(self) -> None:
        for number, result in self.engine.poll().items():
            self._callers[number // _NUMBERS_PER_CALLER].receive(number, result)


class Caller:
    """An `Engine`. Its owner sets `is_paused` while it waits for its own consumer."""

    def __init__(self, shared: SharedEngine, offset: int) -> None:
        self._shared, self._engine, self._offset = shared, shared.engine, offset
        self.is_paused = self.is_closed = False
        self._unfinished: dict[int, Request] = {}  # by the engine's number
        self._finished: dict[int, Result] = {}  # by the caller's
        self._is_set_aside = False

    @property
    def stats(self) -> Stats:
        return self._engine.stats

    def room(self) -> int:
        if not self._unfinished:  # Others may have filled the engine, but this one must go on.
            return max(1, self._engine.room())
        return 0 if self._is_set_aside else self._engine.room()

    def submit(self, requests: Mapping[int, Request]) -> None:
        with self._shared.guarded():
            self._resume()
            renumbered = {self._offset + number: request for number, request in requests.items()}
            self._unfinished |= renumbered
            self._engine.submit(renumbered)

    def poll(self) -> dict[int, Result]:
        if self._unfinished and not self._finished:
            with self._shared.guarded():
                self._resume()
                self._shared.step()
        finished, self._finished = self._finished, {}
        return finished

    def abort(self, numbers: Set[int]) -> None:
        with self._shared.guarded():
            self._engine.abort({self._offset + number for number in numbers})
            for number in numbers:
                self._unfinished.pop(self._offset + number, None)
                self._finished.pop(number, None)

    def receive(self, number: int, result: Result) -> None:
        self._finished[number - self._offset] = result
        del self._unfinished[number]

    def set_aside(self) -> None:
        """Take its requests out of the engine. They start again when it next needs a result."""
        self._is_set_aside = True
        self._engine.abort(self._unfinished.keys())

    def _resume(self) -> None:
        if self._is_set_aside:
            self._is_set_aside = False
            self._engine.submit(self._unfinished)
