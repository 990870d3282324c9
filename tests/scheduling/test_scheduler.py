"""The scheduler, driven as the engine drives it, against a simulated cache."""

import random
import subprocess
import sys
import zlib
from array import array

import pytest

from batchgen.scheduling.kv_cache_manager import KVCacheManager
from batchgen.scheduling.scheduler import Scheduler
from batchgen.scheduling.sequence import ScheduledSequence
from harness import assert_balanced

END = 0


def next_token(tokens):
    return zlib.crc32(bytes(tokens)) % 12


def alone(prompt, limit):
    tokens = [*prompt, next_token(prompt)]
    while len(tokens) < limit and tokens[-1] != END:
        tokens.append(next_token(tokens))
    return tokens


class Device:
    """A slot holds the whole prefix that its key came from, so reading a wrong page shows."""

    def __init__(self, page_size):
        self.page_size, self.slots, self.sampled = page_size, {}, {}

    def slot(self, sequence, position):
        return sequence.pages[position // self.page_size], position % self.page_size

    def run(self, chunks):
        texts = [[*c.sequence.tokens, self.sampled.get(c.sequence)][: c.end] for c in chunks]
        for (sequence, start, end, _), text in zip(chunks, texts, strict=True):
            assert start < end == len(text)
            self.slots |= {self.slot(sequence, p): text[: p + 1] for p in range(start, end)}
        for (sequence, _, end, _), text in zip(chunks, texts, strict=True):
            assert all(self.slots[self.slot(sequence, p)] == text[: p + 1] for p in range(end))
        pairs = zip(chunks, texts, strict=True)
        self.sampled = {chunk.sequence: next_token(text) for chunk, text in pairs if chunk.samples}
        return self.sampled


def simulate(seed):
    rng = random.Random(seed)
    page_size, pages = rng.choice([1, 2, 4, 8]), rng.randint(1, 24)
    most_sequences, most_tokens = rng.randint(1, 10), rng.randint(1, 40)
    kv_cache = KVCacheManager(pages, rng.choice([0, 2, pages]))
    scheduler, device = (
        Scheduler(kv_cache, page_size, most_sequences, most_tokens),
        Device(page_size),
    )

    scheduler.horizon = rng.choice([0, 0, 0, 256])

    stems = [[rng.randint(1, 3) for _ in range(pages * page_size)] for _ in range(3)]
    expected = {}
    for _ in range(rng.randint(1, 25)):
        prompt = rng.choice(stems)[: rng.randint(1, min(40, pages * page_size))]
        limit = min(len(prompt) + rng.randint(1, 30), pages * page_size + 1)
        sequence = ScheduledSequence(
            tokens=array("i", prompt), limit=limit, salt=rng.choice([b"", b"x"])
        )
        expected[sequence] = alone(prompt, limit)

    unsent, live, in_flight, idle_steps = list(expected), set(), {}, 0
    for _ in range(50_000):
        while unsent and (not live or rng.random() < 0.5):
            live.add(unsent[-1])
            scheduler.add(unsent.pop())
        chunks = scheduler.schedule()
        assert sum(chunk.end - chunk.start for chunk in chunks) <= most_tokens
        assert len(scheduler.running) <= most_sequences
        idle_steps = 0 if chunks or in_flight else idle_steps + 1
        assert idle_steps < 2, "stalled"

        arrived, in_flight = in_flight, device.run(chunks)
        for sequence, token in arrived.items():
            if sequence in live:
                sequence.receive(token)
                cancelled = rng.random() < 0.01
                if cancelled:
                    del expected[sequence][len(sequence.tokens) :]
                if cancelled or token == END or len(sequence.tokens) == sequence.limit:
                    scheduler.finish(sequence)
                    live.remove(sequence)
        assert sorted(map(id, [*scheduler.running, *scheduler.waiting])) == sorted(map(id, live))
        assert_balanced(kv_cache, [sequence.pages for sequence in expected])
        if not live and not unsent:
            break
    assert [list(sequence.tokens) for sequence in expected] == list(expected.values())
    assert kv_cache.available == pages
    return scheduler


@pytest.mark.parametrize("seeds", [300, pytest.param(10_000, marks=pytest.mark.slow)])
def test_no_leaked_page_lost_request_or_stall(seeds):
    schedulers = [simulate(seed) for seed in range(seeds)]
    assert sum(scheduler.preemptions > 0 for scheduler in schedulers) > seeds // 10
    assert sum(scheduler.cached_tokens > 0 for scheduler in schedulers) > seeds // 2


def drain(scheduler, sequences, output_length=lambda sequence: None):
    """Run to the end with no device, and return each step's chunks."""
    steps = []
    for sequence in sequences:
        scheduler.add(sequence)
    while chunks := scheduler.schedule():
        steps.append(chunks)
        for sequence in (chunk.sequence for chunk in chunks if chunk.samples):
            sequence.receive(1)
            if len(sequence.tokens) in (sequence.limit, output_length(sequence)):
                scheduler.finish(sequence)
    return steps


def test_each_prefix_is_computed_once_however_the_file_is_ordered():
    rng = random.Random(0)
    prompts = [[9] * 16 + [document] * 64 + [100 + q] for document in range(20) for q in range(10)]
    rng.shuffle(prompts)
    sequences = [
        ScheduledSequence(tokens=array("i", p), limit=82 + rng.randrange(5)) for p in prompts
    ]
    scheduler = Scheduler(KVCacheManager(24, 24), 16, 8, 256)  # room for about three documents
    drain(scheduler, sequences)
    assert 200 * 80 - scheduler.cached_tokens == 16 + 20 * 64


def test_the_longest_outputs_start_first():
    sequences = [
        ScheduledSequence(tokens=array("i", [i]), limit=1 + n)
        for i, n in enumerate([5] * 30 + [50])
    ]
    assert len(drain(Scheduler(KVCacheManager(99, 99), 16, 4, 256), sequences)) == 50


@pytest.mark.parametrize("limit", [400, 100_000])
def test_preemption_is_rare_and_the_pool_is_used(limit):
    """Whether or not the limit says anything of when outputs end."""
    rng = random.Random(0)
    ends = {
        ScheduledSequence(tokens=array("i", [i] * 50), limit=limit): rng.randint(60, 400)
        for i in range(1500)
    }
    scheduler = Scheduler(KVCacheManager(400, 400), 16, 256, 2048)
    steps = drain(scheduler, ends, ends.get)
    assert scheduler.preemptions < 0.02 * len(ends)
    assert sum(chunk.end for chunks in steps for chunk in chunks) / len(steps) > 0.7 * 400 * 16


def test_idle_pages_are_reused_before_new_memory_is_touched():
    kv_cache = KVCacheManager(1000, idle_limit=3)
    for index in range(100):
        page = kv_cache.allocate()
        kv_cache.publish(page, bytes([index]))
        kv_cache.free([page])
    assert kv_cache.touched == 4
    assert kv_cache.find([bytes([99])]) and not kv_cache.find([bytes([0])])


@pytest.mark.parametrize("module", ["batchgen.scheduling.scheduler", "batchgen.cli.app"])
def test_imports_no_torch(module):
    code = f"import sys, {module}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
