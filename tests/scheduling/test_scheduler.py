"""The scheduler, driven as the engine drives it, against a simulated cache."""

import operator
import random
import subprocess
import sys
import zlib
from array import array
from collections import Counter, defaultdict
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from batchgen.protocol.core import CoreRequest, Task
from batchgen.runner.ngram_proposer import CPU_COSTS, DraftCosts, NgramProposer
from batchgen.scheduling.cache_layout import CacheLayout
from batchgen.scheduling.copy_sources import CopySources
from batchgen.scheduling.draft_policy import GPU_SPEED, DraftPolicy, ModelSize
from batchgen.scheduling.draft_scheduler import DraftModelConfig
from batchgen.scheduling.page_pool import PagePool
from batchgen.scheduling.scheduler import Scheduler
from batchgen.scheduling.sequence import Sequence
from harness import assert_balanced, unfinished

END = 0


def next_token(tokens):
    """Mostly a function of the whole text, but with runs that repeat."""
    drawn = zlib.crc32(bytes(tokens))
    return tokens[-2] if len(tokens) > 2 and drawn % 5 < 2 else drawn % 19


def alone(prompt, limit):
    tokens = [*prompt, next_token(prompt)]
    while len(tokens) < limit and tokens[-1] != END:
        tokens.append(next_token(tokens))
    return tokens


def sequence_of(prompt, limit, salt=b"", draft=None):
    request = CoreRequest(
        Task.GENERATE, array("i", prompt), max_tokens=limit - len(prompt), draft=draft
    )
    return Sequence(request, request.prompt[:], limit, salt)


def layout_of(tokens, page_size, windows=(None,), page_bytes=(1,), idle_bytes=10**12):
    empty = CacheLayout(
        page_size=page_size, windows=windows, page_bytes=page_bytes, nbytes=0, idle_bytes=idle_bytes
    )
    return replace(empty, nbytes=empty.bytes_for(tokens))


def scheduler_of(layout, sequences, tokens, repeats=False, overlapped=True, draft_model=None):
    costs = DraftCosts.on_gpu(10**9) if overlapped else CPU_COSTS
    proposer = NgramProposer(sequences, repeats, costs)
    return Scheduler(layout, sequences, tokens, proposer, draft_model)


class Device:
    """A key or a state holds the whole prefix that it came from, so a wrong one shows."""

    def __init__(self, layout, slots, draft_model):
        self.layout, self.capacities, self.divisions = layout, None, 0
        self.known, self.texts, self.tables, self.undone = {}, {}, set(), 0
        self.slots, self.draft_model, self.draft_keys = slots, draft_model, {}
        self.drafted_after, self.drafted = {}, 0

    def resolved(self, token_ids):
        return [self.known[~token] if token < 0 else token for token in token_ids.tolist()]

    def propose(self, step, turn, tokens, hidden=None, rows=None, further=0):
        """One pass of the draft model, which is right for three texts in four."""
        size, texts, seen = self.draft_model.page_size, [], []
        for start, end, pages in zip(step.starts, step.ends, step.tables[0].pages, strict=True):
            places = [(pages[p // size], p % size) for p in range(end)]
            for p in range(start, end):
                if hidden:
                    before = hidden[len(texts)]
                else:
                    before = self.draft_keys[places[p - 1]] if p else []
                texts.append([*before, tokens[len(texts)]])
                self.draft_keys[places[p]] = texts[-1]
                seen.append(places[: p + 1])
        rows = step.draws.rows if rows is None else rows
        lengths = step.draws.lengths + further
        for slot, row, length in zip(step.draws.slots, rows, lengths, strict=True):
            text, keys = texts[row], [self.draft_keys[at] for at in reversed(seen[row])]
            assert len(text) == length - 1
            assert keys == [text[: len(text) - back] for back in range(len(keys))]
            is_wrong = zlib.crc32(bytes(text), 1) % 4 == 0
            self.known[turn * self.slots + slot] = next_token(text) + is_wrong
            self.drafted_after[turn * self.slots + slot] = text
            self.drafted += 1
        return [texts[row] for row in rows]

    def run_head(self, step, hidden, draws):
        passes, drawn = step.head_passes, [token for *_, own in draws for token in own]
        first, right = passes.first, {}
        for slot, proposed, own in draws:
            right[slot] = [*map(operator.eq, proposed, own), False].index(False)
        accepted = np.array([right[slot] for slot in first.draws.slots], int)
        assert (step.draws.slots[passes.first_draws] == first.draws.slots).all()
        tokens = [drawn[~token] if token < 0 else token for token in first.token_ids.tolist()]
        inputs = [hidden[row] for row in passes.hidden_rows]
        texts = self.propose(first, 1, tokens, inputs, first.draws.rows + accepted, accepted)
        tokens = [drawn[draw] for draw in passes.later_draws]
        inputs = [hidden[row] for row in step.draws.rows[passes.later_draws]]
        for done, later in enumerate(passes.later, 1):
            rows = later.draws.rows + accepted + done - 1
            for slot, row, text in zip(later.draws.slots, rows, texts, strict=True):
                tokens[row], inputs[row] = self.known[done * self.slots + slot], text
            texts = self.propose(later, done + 1, tokens, inputs, rows, accepted + done)

    def run(self, step):
        """Like the runner, it sees only the step. Returns slots with their drafts and draws."""
        if self.capacities != step.capacities:
            self.capacities, self.states = step.capacities, {-1: ([], 0)}
            self.pages = [defaultdict(dict) for _ in self.layout.windows]
            self.divisions += 1
            assert self.layout.bytes_of(np.array(step.capacities)) <= self.layout.nbytes
        if fills := step.fills:
            for slot, request in zip(fills.slots.tolist(), fills.requests, strict=True):
                self.texts[slot] = [*request.prompt, *fills.outputs.get(slot, ())]
        for turn, work in enumerate(step.draft_passes, 1):
            self.propose(work, turn, self.resolved(work.token_ids))
        fed, chunks, hidden = self.resolved(step.token_ids), [], []
        for slot, start, end, drafts in zip(*step[:3], step.num_drafts, strict=True):
            own, fed = fed[: end - start], fed[end - start :]
            text = self.texts[slot] = self.texts[slot][:start] + own
            assert start < end == len(text)
            for p in range(start, end):  # Like a key, a hidden state is the text up to it.
                assert self.drafted_after.get(~step.token_ids[len(hidden)], text[:p]) == text[:p]
                hidden.append(text[: p + 1])
            chunks.append((slot, start, text, text[end - drafts :]))
        for kind, table in enumerate(step.table_of):
            self.attend(kind, step.tables[table].pages, step.tables[table].copies, chunks)
        self.tables.add(len(step.tables))
        if self.layout.has_states:
            self.recur(step.states.tolist(), chunks)

        draws = []
        for slot, _, text, proposed in chunks:
            if lengths := step.draws.lengths[step.draws.slots == slot].tolist():
                drawn = [next_token(text[: length - 1]) for length in lengths]
                self.known[slot] = drawn[0]
                draws.append((slot, proposed, drawn))
        if step.head_passes:
            self.run_head(step, hidden, draws)
        return draws

    def attend(self, kind, table, copies, chunks):
        pages = self.pages[kind]
        size, window = self.layout.page_size, self.layout.windows[kind] or 999
        for source, destination in copies:
            pages[destination] = dict(pages[source])
        for row, (_, start, text, _) in enumerate(chunks):
            for p in range(start, len(text)):
                pages[table[row, p // size]][p % size] = text[: p + 1]
        for row, (_, start, text, _) in enumerate(chunks):
            for p in range(len(text)):
                key = pages[table[row, p // size]][p % size]  # Even a masked one must exist.
                assert key == text[: p + 1] or p <= start - window

    def recur(self, states, chunks):
        for index, (_, write, *_) in enumerate(states):  # Chunks run in any order.
            assert not any(write in other[:2] for other in states[:index] + states[index + 1 :])
        for (read, write, drafts, rejected), (_, start, text, _) in zip(
            states, chunks, strict=True
        ):
            before, undoable = self.states[read]
            assert before[: len(before) - rejected] == text[:start]
            assert rejected <= undoable and drafts <= self.layout.max_undone_drafts
            self.states[write] = text, drafts
            self.undone += rejected


def random_draft(rng, output):
    changed = [token if rng.random() < 0.9 else 1 for token in output if rng.random() < 0.95]
    return array("i", rng.choice([[], [], output, changed, rng.sample(output, len(output))]))


def random_draft_model(rng):
    sizes = GPU_SPEED, ModelSize(1, 10**12), ModelSize(1, 10**9)
    cache = rng.choice([40, 99]), rng.randint(1, 60), rng.choice([1, 4, 16])
    return DraftModelConfig(rng.random() < 0.5, *cache, *sizes) if rng.random() < 0.5 else None


def simulate(seed):
    rng = random.Random(seed)
    page_size, pages = rng.choice([1, 2, 4, 8, 16]), rng.randint(1, 24)
    most_sequences, most_tokens = rng.randint(1, 10), rng.randint(1, 40)
    if has_instruction := rng.random() < 0.3:  # as in most jobs, whose lines start in blocks
        pages, most_tokens = pages + 64 // page_size, 2 * most_tokens
    windows = rng.choice([(None,), (rng.randint(1, 12),), (None, rng.randint(1, 12)), (None, 3, 9)])
    page_bytes = tuple(rng.randint(1, 6) for _ in range(len(windows) + (rng.random() < 0.5)))
    layout = layout_of(pages * page_size, page_size, windows, page_bytes, rng.choice([0, 9, 999]))
    layout = replace(layout, max_undone_drafts=seed % 2 * 3)
    overlapped, longest = rng.random() < 0.7, layout.longest(70)
    repeats, draft_model = rng.random() < 0.5, random_draft_model(random.Random(seed + 1))
    scheduler = scheduler_of(layout, most_sequences, most_tokens, repeats, overlapped, draft_model)
    running = scheduler.running
    device = Device(layout, len(running.serials), draft_model)
    scheduler.horizon = rng.choice([0, 0, 0, 256])

    stem = [rng.randint(1, 3) for _ in range(40)]
    stems = [stem[: rng.randrange(30)] + [rng.randint(1, 3) for _ in range(40)] for _ in range(3)]
    expected = {}
    instruction = stem[: rng.randrange(30)]
    for _ in range(rng.randint(1, 25)):
        prompt = rng.choice(stems)[: rng.randint(1, min(40, longest))]
        if has_instruction:
            prompt = (instruction + rng.choices(range(1, 19), k=rng.randint(1, 10)))[:longest]
        limit = min(len(prompt) + rng.randint(1, 30), longest + 1)
        whole, salt = alone(prompt, limit), rng.choice([b""] * 5 * has_instruction + [b"", b"x"])
        draft = random_draft(rng, whole[len(prompt) :])
        expected[sequence_of(prompt, limit, salt=salt, draft=draft)] = whole

    unsent, live, in_flight, idle_steps, seen = list(expected), set(), [], 0, Counter()

    def receive(slot, guess, drawn):
        for token, guessed in zip(drawn, [*guess, None], strict=True):
            running.receive(np.array([slot]), np.array([token]))
            sequence, cancelled = running.sync(slot), rng.random() < 0.01
            if cancelled:
                del expected[sequence][len(sequence.tokens) :]
            ended = cancelled or token == END or len(sequence.tokens) == sequence.limit
            seen["right" if token == guessed else "wrong"] += guessed is not None
            if ended or token != guessed:
                break
        if guess:
            scheduler.roll_back(np.array([slot]))
        if ended:
            scheduler.finish([slot])
            live.remove(sequence)

    admit_sharers = scheduler._admit_sharers

    def count_sharers(slot, hit, step):
        before = len(step.slots)
        admit_sharers(slot, hit, step)
        seen["followed"] += (len(step.slots) - before) * bool(hit.tokens)

    scheduler._admit_sharers = count_sharers
    for _ in range(50_000):
        while unsent and (not live or rng.random() < (0.9 if has_instruction else 0.5)):
            live.add(unsent[-1])
            scheduler.add(unsent.pop())
        step = scheduler.schedule()
        assert not step or (step.ends - step.starts).sum() <= most_tokens
        assert len(running) <= most_sequences
        idle_steps = 0 if step or in_flight else idle_steps + 1
        assert idle_steps < 2, "stalled"

        arrived, in_flight = (
            in_flight,
            [
                (slot, running.serials[slot], *rest)
                for slot, *rest in (device.run(step) if step else ())
            ],
        )
        if step and step.num_drafts.any() and (draft_model or not overlapped):
            arrived, in_flight = arrived + in_flight, []
        for slot, serial, guess, drawn in arrived:
            if running.serials[slot] == serial:
                receive(slot, guess, drawn)
        assert sorted(map(id, unfinished(scheduler))) == sorted(map(id, live))
        assert_balanced(scheduler)
        if not live and not unsent:
            break
    assert [list(sequence.tokens) for sequence in expected] == list(expected.values())
    assert all(pool.available == pool.capacity for pool in scheduler.kv_cache.pools)
    seen.update(preempted=scheduler.preemptions, hit=scheduler.cached_tokens, undone=device.undone)
    seen.update(divided=device.divisions - 1, separate=max(device.tables) > 1)
    if draft_model:
        assert scheduler.drafts.model.table.pool.available == draft_model.pages
        seen["head" if draft_model.is_head else "draft model"] = device.drafted
    seen.update(together=min(device.tables) < len(windows))
    kind = "recurrent" if layout.has_states else "window" if any(windows) else "full"
    return [(kind, event) for event in +seen]


@pytest.mark.parametrize("seeds", [150, pytest.param(2_000, marks=pytest.mark.slow)])
def test_no_leaked_page_or_state_lost_request_or_stall(seeds, monkeypatch):
    monkeypatch.setattr("batchgen.scheduling.draft_scheduler._MIN_OUTPUT_TOKENS", 2)
    seen = Counter(event for seed in range(seeds) for event in simulate(seed))
    for kind in ("full", "window", "recurrent"):
        for event in ("preempted", "hit", "right", "wrong"):
            assert seen[kind, event] > seeds // 50, (kind, event)
    assert seen["recurrent", "undone"] > seeds // 50
    assert min(seen["full", "followed"], seen["window", "followed"]) > seeds // 50
    for kind in ("window", "recurrent"):
        for event in ("divided", "separate", "together", "head", "draft model"):
            assert seen[kind, event] > seeds // 50, (kind, event)


def drain(scheduler, sequences, output_length=lambda sequence: None):
    """Run to the end with no device, and return the steps."""
    steps = []
    for sequence in sequences:
        scheduler.add(sequence)
    while step := scheduler.schedule():
        steps.append(step)
        slots = step.draws.slots
        scheduler.running.receive(slots, np.ones_like(slots))
        for slot in slots:
            sequence = scheduler.running.sequences[slot]
            if scheduler.running.received[slot] in (sequence.limit, output_length(sequence)):
                scheduler.finish([slot])
    return steps


@pytest.mark.parametrize(
    "kinds",
    [((None,), (1,)), ((None, 20), (1, 1)), ((None,), (2, 1)), ((None, 20), (1, 1, 1))],
    ids=["full", "window", "recurrent", "all three"],
)
def test_each_prefix_is_computed_once_however_the_file_is_ordered(kinds):
    rng = random.Random(0)
    prompts = [[9] * 16 + [document] * 64 + [100 + q] for document in range(20) for q in range(10)]
    rng.shuffle(prompts)
    layout = layout_of((24 if kinds == ((None,), (1,)) else 40) * 16, 16, *kinds)  # a few documents
    scheduler = scheduler_of(layout, 8, 256)
    drain(scheduler, [sequence_of(prompt, 82 + rng.randrange(5)) for prompt in prompts])
    assert 200 * 80 - scheduler.cached_tokens == 16 + 20 * 64


@pytest.mark.parametrize("page_size", [16, 64, 256])
def test_an_instruction_and_a_prompt_are_computed_once_whatever_the_page_size(page_size):
    prompts = [[7] * 170 + [100 + line] * 40 for line in range(50) for _ in range(4)]
    scheduler = scheduler_of(layout_of(999 * page_size, page_size), 32, 512)
    steps = drain(scheduler, [sequence_of(prompt, 213) for prompt in prompts])
    computed = sum((step.ends - step.starts).sum() for step in steps) - 200 * 2  # less decoding
    assert computed <= 170 + 50 * (40 + 3) + 150 * (page_size == 16)  # Each needs its own logits.


def test_lines_that_start_together_each_copy_their_own_instruction():
    rng = random.Random(0)
    prompts = [[7] * 8 + [rng.randrange(9)] * 6 + [100 + line] * 10 for line in range(2000)]
    scheduler = scheduler_of(layout_of(999 * 64, 64), 256, 1024)
    drain(scheduler, [sequence_of(prompt, 25) for prompt in prompts])
    assert scheduler.cached_tokens >= 14 * (2000 - 256)  # The first batch has nothing to copy.


def test_texts_that_begin_alike_by_chance_do_not_each_search_for_a_page():
    rng = random.Random(0)
    prompts = [[7] * 170 + rng.choices(range(500), k=40) for _ in range(4000)]
    scheduler = scheduler_of(layout_of(9999 * 64, 64), 1024, 8192)
    spy = mock.patch.object(CopySources, "closest", autospec=True, side_effect=CopySources.closest)
    with spy as search:
        drain(scheduler, [sequence_of(prompt, 211) for prompt in prompts])
    assert scheduler.cached_tokens >= 170 * 3999
    assert search.call_count < len(prompts) / 2


def most_at_once(layout, lengths, sequences=1024):
    """For each length of prompt in one job, how many of that length ever decode together."""
    scheduler = scheduler_of(layout, sequences, 8192)
    steps = drain(scheduler, [sequence_of([i] * n, n + 200) for i, n in enumerate(lengths)])
    return {n: max((abs(s.ends - n - 100) < 100).sum() for s in steps) for n in set(lengths)}


def test_windows_make_room_for_long_sequences_and_cost_short_ones_nothing():
    """Gemma 3 27B: 10 full layers, and 52 with a window of 1,024."""
    full, mixed = (
        layout_of(100_000, 64, (None,), (62,)),
        layout_of(100_000, 64, (None, 1024), (10, 52)),
    )
    long, short = [32_000] * 15, [300] * 400
    short_ones = most_at_once(full, short)[300]
    assert most_at_once(full, long[:4]) == {32_000: 3}
    assert most_at_once(mixed, short)[300] >= 0.95 * short_ones
    both = most_at_once(mixed, long + short, sequences=256)  # The memory is divided anew.
    assert both[32_000] >= 4 * 3 and both[300] >= short_ones / 1.5


@pytest.mark.parametrize(
    ("output", "idle_bytes", "tables"),
    [(30, 10**12, 1), (1000, 10**12, 2), (30, 100, 2)],
    ids=["all fits", "the outputs will not fit", "memory is taken as it is touched"],
)
def test_windows_share_a_table_only_if_that_costs_nothing(output, idle_bytes, tables):
    scheduler = scheduler_of(layout_of(8000, 16, (None, 64), (1, 5), idle_bytes), 8, 512)
    drain(scheduler, [sequence_of([i] * 400, 400 + output) for i in range(8)])
    assert (len(scheduler.kv_cache.tables), scheduler.preemptions) == (tables, 0)


def test_the_longest_outputs_start_first():
    sequences = [sequence_of([i], 1 + n) for i, n in enumerate([5] * 30 + [50])]
    assert len(drain(scheduler_of(layout_of(99 * 16, 16), 4, 256), sequences)) == 50


@pytest.mark.parametrize("limit", [400, 100_000])
def test_preemption_is_rare_and_the_pool_is_used(limit):
    """Whether or not the limit says anything of when outputs end."""
    rng = random.Random(0)
    ends = {sequence_of([i] * 50, limit): rng.randint(60, 400) for i in range(1500)}
    scheduler = scheduler_of(layout_of(400 * 16, 16), 256, 2048)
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


@pytest.mark.parametrize(("running", "weights", "guesses"), [(4, 1, 1), (40, 1, 0), (40, 30, 1)])
def test_repeats_give_way_where_many_share_a_short_step(running, weights, guesses):
    proposer = NgramProposer(running, True, DraftCosts.on_gpu(weights * 10**9))
    assert any(proposer.begin_step(running, tokens=running) for _ in range(9)) == guesses
    assert not proposer.begin_step(running, tokens=1000)


def test_drafts_get_longer_as_they_are_accepted_and_stop_in_a_large_batch():
    def length(running, accepted):
        policy = DraftPolicy(GPU_SPEED, ModelSize(36, 16 * 10**9), ModelSize(4, 10**9))
        policy.observe(accepted, 1000 - accepted)
        return policy.choose(running, running).length

    assert 0 == length(8, 200) < length(8, 600) < length(8, 950)
    assert length(1024, 700) == 0


def test_a_draft_model_that_was_given_up_is_tried_less_and_less_often():
    policy, tries = DraftPolicy(GPU_SPEED, ModelSize(36, 16 * 10**9), ModelSize(4, 10**9)), []
    for step in range(20_000):
        policy.begin_step()
        if policy.choose(8, 8).length:
            policy.observe(0, 8)
            tries.append(step)
    assert 3 <= len(tries) <= 12 and tries[-1] > 5_000
