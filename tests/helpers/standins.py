"""Engines with no model: one that takes real time, and whole workers on a virtual clock."""

import heapq
import itertools
import math
import os
import time
from collections import Counter, deque

from batchgen import __version__
from batchgen.cluster.protocol import (
    REPORT_SECONDS,
    Answer,
    Description,
    Lost,
    WorkerReport,
)
from batchgen.engine.interface import Stats
from batchgen.job.executors import LocalExecutor
from batchgen.protocol.request import Output, Result, Usage


def description(device="stand-in", version=__version__):
    return Description(settings={}, environment={"device": device, "batchgen": version}, summary={})


def result_for(request):
    tokens = request.params.max_tokens
    output = Output(text="word " * tokens, finish_reason="length", token_ids=None)
    usage = Usage(prompt_tokens=1, completion_tokens=tokens)
    return Result(id=request.id, outputs=[output], usage=usage, metadata=request.metadata)


class Batch:
    """Continuous batching at a known speed: each of `slots` requests gains a token a step."""

    def __init__(self, slots, step_seconds):
        self.slots, self.step_seconds = slots, step_seconds
        self.waiting, self.running = deque(), []  # `running` is a heap, by the time of ending.
        self._order = itertools.count()

    def __len__(self):
        return len(self.waiting) + len(self.running)

    def add(self, item, request, now):
        self.waiting.append((item, request))
        self._admit(now)

    def advance(self, now):
        """Each item that has ended by `now`, with its request and the time."""
        while self.running and self.running[0][0] <= now:
            end, _, item, request = heapq.heappop(self.running)
            self._admit(end)
            yield item, request, end

    def _admit(self, now):
        if self.waiting and len(self.running) < self.slots:
            item, request = self.waiting.popleft()
            end = now + request.params.max_tokens * self.step_seconds
            heapq.heappush(self.running, (end, next(self._order), item, request))


class TimedEngine:
    """An executor and its engine. It sleeps where a GPU would work, so many fit on a few cores."""

    def __init__(self, slots, step_seconds):
        self._batch, self.stats, self.engine = Batch(slots, step_seconds), Stats(), self

    def describe(self, file_digests):
        return description()

    def can_run(self, request):
        return True

    def start(self, is_resumed=False):
        return {"--max-num-seqs": self._batch.slots}

    def sequences(self):
        return len(self._batch.running), len(self._batch.waiting)

    def submit(self, requests):
        for number, request in requests.items():
            self._batch.add(number, request, time.monotonic())

    def poll(self):
        time.sleep(self._batch.step_seconds and 0.05)
        ended = self._batch.advance(time.monotonic())
        results = {number: result_for(request) for number, request, _ in ended}
        self.stats.output_tokens += sum(one.usage.completion_tokens for one in results.values())
        return results

    def abort(self, numbers):
        assert not numbers


class FragileEngine(LocalExecutor):
    """The real engine, but a prompt of "poison" ends its process."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        submit = self.engine.submit

        def watched(requests):
            if any(request.prompt == "poison" for request in requests.values()):
                os._exit(1)
            submit(requests)

        self.engine.submit = watched


class Simulation:
    """A `Transport` whose workers report as `Worker` does, on a virtual clock.

    Attributes:
        fault: given a rank, a method and its arguments, it may return what to answer instead.
        batches: each rank and the requests that it was sent, in order.
    """

    LOADING_SECONDS = 30

    def __init__(self, slots=8, step_seconds=0.02, latency=0.005, cost=0, room=None):
        """The driver spends `cost` seconds on each result. `room` is how many requests fit."""
        self._slots, self._room, self._latency, self._cost = slots, room or slots, latency, cost
        self._step_seconds = step_seconds if callable(step_seconds) else lambda rank: step_seconds
        self._now, self._due, self._engines = 0.0, {}, {}
        self.fault = lambda rank, method, *arguments: None
        self.batches, self.kills = [], 0

    def now(self):
        return self._now

    def spawn(self, rank):
        self._engines[rank] = Batch(self._room, self._step_seconds(rank))

    def kill(self, rank):
        del self._engines[rank]
        self.kills += 1

    def pause(self, seconds):
        self._now += seconds

    def die(self, rank):
        """Its unanswered call ends now."""
        self._due[rank] = (self._now, Lost("its process ended"))

    def call(self, rank, method, *arguments):
        assert rank not in self._due
        arrival = self._now + self._latency
        if (value := self.fault(rank, method, *arguments)) == "silence":
            seconds = math.inf
        elif value is not None:
            seconds = 0
        elif method == "exchange":
            seconds, value = self._exchange(rank, arguments[0], arrival)
        else:
            seconds = self.LOADING_SECONDS if method == "start" else 0
            values = dict(locate="here", describe=description(), can_run=True)
            value = values.get(method, {"--max-num-seqs": self._slots})
        self._due[rank] = (arrival + seconds + self._latency, value)

    def _exchange(self, rank, batch, arrival):
        engine = self._engines[rank]
        self.batches.append((rank, [*batch.values()]))
        ended = list(engine.advance(arrival))
        for number, request in batch.items():
            engine.add(number, request, arrival)
        ended += engine.advance(arrival + REPORT_SECONDS)
        if any(request.prompt == "poison" for _, request, _ in ended):
            return 0, Lost("its process ended")
        report = WorkerReport(
            finished={number: result_for(request) for number, request, _ in ended},
            counts=Counter(output_tokens=sum(request.params.max_tokens for _, request, _ in ended)),
            running=len(engine.running),
            is_full=bool(engine.waiting),
        )
        return REPORT_SECONDS if engine else max(ended[-1][2] - arrival, 0), report

    def answers(self, seconds):
        assert self._now < 1e5, "the driver is waiting for nothing"
        first = min((due for due, _ in self._due.values()), default=math.inf)
        self._now = max(self._now, min(first, self._now + seconds))
        ranks = [rank for rank, (due, _) in self._due.items() if due <= self._now]
        found = [(rank, Answer(self._due.pop(rank)[1])) for rank in ranks]
        self._now += self._cost * sum(len(getattr(a.value, "finished", ())) for _, a in found)
        return found
