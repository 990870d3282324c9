"""The scheduler, driven as the engine drives it, against a simulated cache."""

import random
import subprocess
import sys
import zlib
from array import array
from collections import defaultdict

import numpy as np
import pytest

from batchgen.scheduling.kv_cache_manager import PagePool
from batchgen.scheduling.scheduler import Scheduler
from batchgen.scheduling.sequence import ScheduledSequence
from harness import assert_balanced, unfinished

END = 0


def next_token(tokens):
    return zlib.crc32(bytes(tokens)) % 12


def alone(prompt, limit):
    tokens = [*prompt, next_token(prompt)]
    while len(tokens) < limit and tokens[-1] != END:
        tokens.append(next_token(tokens))
    return tokens


class Device:
    """A place in the cache holds the whole prefix that its key came from, so a wrong page shows."""

    def __init__(self, scheduler):
        self.running, self.kv_cache = scheduler.running, scheduler.kv_cache
        self.pages, self.texts = defaultdict(dict), {}

    def run(self, step):
        """Returns the slot, serial and token of each draw."""
        size, table = self.kv_cache.page_size, self.kv_cache.block_table
        for source, destination in step.copies:
            self.pages[destination] = dict(self.pages[source])
        self.texts |= {sequence.slot: list(sequence.tokens) for sequence in step.admitted}
        chunks = list(zip(step.slots, step.starts, step.ends, strict=True))
        for slot, start, end in chunks:
            assert start < end <= len(self.texts[slot])
            for p in range(start, end):
                self.pages[table[slot, p // size]][p % size] = self.texts[slot][: p + 1]
        for slot, _, end in chunks:
            for p in range(end):
                assert self.pages[table[slot, p // size]][p % size] == self.texts[slot][: p + 1]
        for slot in step.slots[step.samples]:
            self.texts[slot].append(next_token(self.texts[slot]))
        return [(s, self.running.serials[s], self.texts[s][-1]) for s in step.slots[step.samples]]


def simulate(seed):
    rng = random.Random(seed)
    page_size, pages = rng.choice([1, 2, 4, 8]), rng.randint(1, 24)
    most_sequences, most_tokens = rng.randint(1, 10), rng.randint(1, 40)
    pool = PagePool(pages, rng.choice([0, 2, pages]))
    scheduler = Scheduler(pool, page_size, most_sequences, most_tokens)
    device, running = Device(scheduler), scheduler.running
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

    unsent, live, in_flight, idle_steps = list(expected), set(), [], 0
    for _ in range(50_000):
        while unsent and (not live or rng.random() < 0.5):
            live.add(unsent[-1])
            scheduler.add(unsent.pop())
        step = scheduler.schedule()
        assert (step.ends - step.starts).sum() <= most_tokens
        assert len(running) <= most_sequences
        idle_steps = 0 if len(step.slots) or in_flight else idle_steps + 1
        assert idle_steps < 2, "stalled"

        arrived, in_flight = in_flight, device.run(step)
        for slot, serial, token in arrived:
            if running.serials[slot] == serial:
                running.receive(np.array([slot]), np.array([token]))
                sequence, cancelled = running.sync(slot), rng.random() < 0.01
                if cancelled:
                    del expected[sequence][len(sequence.tokens) :]
                if cancelled or token == END or len(sequence.tokens) == sequence.limit:
                    scheduler.finish(sequence)
                    live.remove(sequence)
        assert sorted(map(id, unfinished(scheduler))) == sorted(map(id, live))
        assert_balanced(scheduler)
        if not live and not unsent:
            break
    assert [list(sequence.tokens) for sequence in expected] == list(expected.values())
    assert pool.available == pages
    return scheduler


@pytest.mark.parametrize("seeds", [300, pytest.param(10_000, marks=pytest.mark.slow)])
def test_no_leaked_page_lost_request_or_stall(seeds):
    schedulers = [simulate(seed) for seed in range(seeds)]
    assert sum(scheduler.preemptions > 0 for scheduler in schedulers) > seeds // 10
    assert sum(scheduler.cached_tokens > 0 for scheduler in schedulers) > seeds // 2


def drain(scheduler, sequences, output_length=lambda sequence: None):
    """Run to the end with no device, and return the steps."""
    steps = []
    for sequence in sequences:
        scheduler.add(sequence)
    while len((step := scheduler.schedule()).slots):
        steps.append(step)
        slots = step.slots[step.samples]
        scheduler.running.receive(slots, np.ones_like(slots))
        for slot in slots:
            sequence = scheduler.running.sequences[slot]
            if scheduler.running.received[slot] in (sequence.limit, output_length(sequence)):
                scheduler.finish(sequence)
    return steps


def test_each_prefix_is_computed_once_however_the_file_is_ordered():
    rng = random.Random(0)
    prompts = [[9] * 16 + [document] * 64 + [100 + q] for document in range(20) for q in range(10)]
    rng.shuffle(prompts)
    sequences = [
        ScheduledSequence(tokens=array("i", p), limit=82 + rng.randrange(5)) for p in prompts
    ]
    scheduler = Scheduler(PagePool(24, 24), 16, 8, 256)  # room for about three documents
    drain(scheduler, sequences)
    assert 200 * 80 - scheduler.cached_tokens == 16 + 20 * 64


@pytest.mark.parametrize("page_size", [16, 64, 256])
def test_an_instruction_and_a_prompt_are_computed_once_whatever_the_page_size(page_size):
    prompts = [[7] * 170 + [100 + line] * 40 for line in range(50) for _ in range(4)]
    sequences = [ScheduledSequence(tokens=array("i", p), limit=213) for p in prompts]
    steps = drain(Scheduler(PagePool(999, 999), page_size, 32, 512), sequences)
    computed = sum((step.ends - step.starts).sum() for step in steps) - 200 * 2  # less decoding
    assert computed <= 170 + 50 * (40 + 3) + 150 * (page_size == 16)  # Each needs its own logits.


def test_the_longest_outputs_start_first():
    sequences = [
        ScheduledSequence(tokens=array("i", [i]), limit=1 + n)
        for i, n in enumerate([5] * 30 + [50])
    ]
    assert len(drain(Scheduler(PagePool(99, 99), 16, 4, 256), sequences)) == 50


@pytest.mark.parametrize("limit", [400, 100_000])
def test_preemption_is_rare_and_the_pool_is_used(limit):
    """Whether or not the limit says anything of when outputs end."""
    rng = random.Random(0)
    ends = {
        ScheduledSequence(tokens=array("i", [i] * 50), limit=limit): rng.randint(60, 400)
        for i in range(1500)
    }
    scheduler = Scheduler(PagePool(400, 400), 16, 256, 2048)
    steps = drain(scheduler, ends, ends.get)
    assert scheduler.preemptions < 0.02 * len(ends)
    assert sum(step.ends.sum() for step in steps) / len(steps) > 0.7 * 400 * 16


def test_idle_pages_are_reused_before_new_memory_is_touched():
    pool = PagePool(1000, idle_limit=3)
    for index in range(100):
        page = pool.allocate()
        pool.publish(page, bytes([index]))
        pool.free([page])
    assert pool.touched == 4
    assert pool.find([bytes([99])]) and not pool.find([bytes([0])])


@pytest.mark.parametrize("module", ["batchgen.scheduling.scheduler", "batchgen.cli.app"])
def test_imports_no_torch(module):
    code = f"import sys, {module}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
