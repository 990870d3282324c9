"""Sparse attention against its definition in float64, and the same bits in any step."""

import random

import pytest
import torch

from batchgen.attention.backend import Batch, Rule, plan_on
from batchgen.attention.sparse import Index
from batchgen.attention.sparse_heads import SparseHeads
from harness import distance
from remote_kernels import needs_kernels

# Unwritten slots hold NaN, which NumPy remarks on in the interpreter.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

SMALL = SparseHeads(6, 2, 24, index_heads=3, index_size=20, budget=72, ratio=4)
QWEN4 = SparseHeads(16, 2, 256, index_heads=4, index_size=256, budget=2048, ratio=4)


@pytest.fixture(params=["sdpa", pytest.param("cpu", marks=needs_kernels), "triton"])
def place(request, kernel_device):
    """A backend's name, and its device."""
    return request.param, kernel_device if request.param == "triton" else torch.device("cpu")


class Text:
    """One random sequence, cached in shuffled pages. All that is not written is NaN."""

    def __init__(self, place, heads, length, dtype=torch.float32, whole_numbers=False):
        (name, device), size, ratio = place, heads.size, heads.ratio
        self.heads, self.backend = heads, heads.backend_class(name)(heads, dtype, device)
        torch.manual_seed(0)
        self.q = torch.randn(length, heads.queries, size).to(device, dtype)
        self.k, self.v = torch.randn(2, length, heads.keys, size).to(device, dtype)
        index = torch.randn(length, heads.index_heads + 1, heads.index_size)
        index = index.mul(0.3).round() if whole_numbers else index  # Then most scores tie.
        self.index_q, self.index_k = index.to(device, dtype).split([heads.index_heads, 1], 1)

        self.pages = random.Random(0).sample(range(length // 64 + 2), -(-length // 64))
        slots = torch.tensor(self.pages).repeat_interleave(64) * 64
        slots = (slots + torch.arange(len(slots)) % 64)[:length].to(device)
        cache = self.q.new_full((2, length // 64 + 2, 64, heads.keys, size), torch.nan)
        cache.flatten(1, 2)[:, slots] = torch.stack([self.k, self.v])
        self.cache = self.backend.dense.convert_cache(cache.transpose(2, 3).contiguous())
        self.index_cache = cache.new_full((cache.shape[1], *self.backend.index_shape()), torch.nan)
        self.backend.cache_groups(self.index_k[:, 0].contiguous(), self.index_cache, slots.int())
        self.group_keys = self.index_k[ratio - 1 :: ratio, 0]

    def attend(self, *chunks, padding=0):
        """Each chunk is its first position and the one after its last, and is a sequence."""
        counts, ends = [end - start for start, end in chunks], [end for _, end in chunks]
        batch = Batch.of(counts, ends, [self.pages[: -(-end // 64)] for end in ends])
        rows = [*positions_of(chunks), *[0] * padding]
        plan = plan_on(self.q.device, self.backend.plan(batch, len(rows)))
        index, rule = Index(self.index_q[rows], self.index_cache), Rule(self.heads.size**-0.5)
        return self.backend.attend(self.q[rows], *self.cache, plan, rule, index)[: sum(counts)]

    def exact(self, position):
        ratio, whole = self.heads.ratio, (position + 1) // self.heads.ratio
        products = self.group_keys[:whole].double() @ self.index_q[position].double().T
        scores = products.relu().sum(1).tolist()
        best = sorted(range(whole), key=lambda group: (-scores[group], group))
        seen = [g * ratio + i for g in best[: self.heads.budget // ratio] for i in range(ratio)]
        seen += range(whole * ratio, position + 1)
        k, v = (x[seen].double().repeat_interleave(self.heads.group, 1) for x in (self.k, self.v))
        logits = torch.einsum("hd,khd->hk", self.q[position].double(), k) * self.heads.size**-0.5
        return torch.einsum("hk,khd->hd", logits.softmax(1), v)

    def worst_error(self, *chunks, padding=0):
        pairs = zip(self.attend(*chunks, padding=padding), positions_of(chunks), strict=True)
        return torch.tensor([distance(found, self.exact(at)) for found, at in pairs]).max()


def positions_of(chunks):
    return [position for start, end in chunks for position in range(start, end)]


@pytest.mark.parametrize("whole_numbers", [False, True], ids=["distinct", "ties"])
def test_a_mixed_step(place, whole_numbers):
    """Position 75 is the first that is sparse, and 191 ends a page."""
    text = Text(place, SMALL, 200, whole_numbers=whole_numbers)
    assert text.worst_error((191, 192), (73, 77), (3, 4), (198, 200), padding=1) < 1e-6


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(("ratio", "index_heads"), [(1, 1), (2, 16), (8, 2), (64, 4)])
def test_other_shapes(place, ratio, index_heads, dtype):
    text = Text(place, SparseHeads(2, 1, 32, index_heads, 16, 64, ratio), 300, dtype)
    error = text.worst_error((120, 140), (299, 300))
    assert error < (1e-6 if dtype == torch.float32 else 2e-3)


@pytest.mark.slow
def test_in_rounds_and_with_more_scores_than_registers_hold(kernel_device, monkeypatch):
    monkeypatch.setattr("batchgen_kernels.sparse_attention._MAX_SCORES", 1)
    monkeypatch.setattr("batchgen_kernels.sparse_attention._HELD_SCORES", 32)
    heads = SparseHeads(1, 1, 16, index_heads=2, index_size=16, budget=16, ratio=2)
    text = Text(("triton", kernel_device), heads, 700, whole_numbers=True)
    assert text.worst_error((699, 700), (60, 130)) < 1e-6


def assert_same_bits_in_any_step(text, steps):
    whole = text.attend((0, len(text.q)))
    for chunks in steps:
        assert torch.equal(text.attend(*chunks), whole[positions_of(chunks)]), chunks


@pytest.mark.parametrize("name", ["sdpa", pytest.param("cpu", marks=needs_kernels)])
def test_the_same_bits_in_any_step(name):
    steps = [[(75, 76)], [(199, 200), (20, 21), (70, 103)], [(74, 75), (130, 200)]]
    assert_same_bits_in_any_step(Text((name, torch.device("cpu")), SMALL, 200), steps)


def test_steps_of_one_size_share_few_graphs(kernel_device):
    backend = SMALL.backend_class("triton")(SMALL, torch.float32, kernel_device)
    shapes = set()
    for length in range(100, 4000, 37):
        batch = Batch.of([1, 1], [length, 90], [range(-(-length // 64)), range(2)])
        shapes.add(tuple(array.shape for array in backend.plan(batch, 8).arrays))
    assert len(shapes) == 1


def test_a_step_within_the_budget_is_ordinary_attention(place):
    text = Text(place, SMALL, 75)
    batch, rule = Batch.of([5], [75], [text.pages]), Rule(SMALL.size**-0.5)
    plan = plan_on(text.q.device, text.backend.dense.plan(batch, 5))
    ordinary = text.backend.dense.attend(text.q[70:], *text.cache, plan, rule)
    assert torch.equal(text.attend((70, 75)), ordinary)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_at_full_width(dtype):
    text = Text(("triton", torch.device("cuda")), QWEN4, 70_000, dtype)
    chunks = (2040, 2060), (69_990, 70_000), (8000, 8001)
    assert text.worst_error(*chunks, padding=1) < (1e-6 if dtype == torch.float32 else 1e-2)
    steps = [chunks, [(2051, 2052)], [(end - 1, end) for end in range(9, 70_000, 997)]]
    assert_same_bits_in_any_step(text, steps)
