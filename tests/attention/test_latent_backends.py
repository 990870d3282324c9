"""The backends for latent attention, against attention written out in float64."""

import math

import pytest
import torch

from batchgen import BatchgenError
from batchgen.attention.backend import Batch, Rule, plan_on
from batchgen.attention.latent_heads import LatentHeads
from batchgen.engine.invariance_probe import attention_variation
from batchgen.ops.cpu_ops import CpuOps
from batchgen.ops.interface import Norm
from batchgen.ops.torch_ops import TorchOps
from harness import distance
from remote_kernels import needs_kernels

TINY = LatentHeads(3, 1, 48, 32)
ODD = LatentHeads(20, 1, 80, 48)  # Three chunks, and in the interpreter two groups of heads.
REAL = {
    "glm-4.7-flash": LatentHeads(20, 1, 576, 512),
    "deepseek-v2-lite": LatentHeads(16, 1, 576, 512),
    "deepseek-v3": LatentHeads(128, 1, 576, 512),
    "mistral-small-4": LatentHeads(32, 1, 320, 256),
}
ON_A_CPU = ["sdpa", pytest.param("cpu", marks=needs_kernels)]
CPU = torch.device("cpu")
BOUNDS = {torch.float32: 1e-6, torch.float16: 1e-3, torch.bfloat16: 1e-2}
# Each sequence is its first query, and the one after its last. All are parts of one text.
SHORT = [(0, 1), (64, 65), (3, 12), (60, 70)]
SHARING = [(end - 1, end) for end in (325, 330, 340, 350)]  # They resume after shared pages.
TAILS = [(320, 326), (320, 323), (320, 328)]  # They fill blocks together.
PAST_A_SPAN = [(530, 531), (510, 514)]
LONG = [(0, 1500), (3800, 4100), (8999, 9000), *((2100 + i, 2101 + i) for i in range(9))]


def ops_for(name, dtype, device):
    if name == "triton":
        from batchgen.ops.triton_ops import TritonOps

        return TritonOps(dtype, invariant=True)
    return CpuOps(dtype) if name == "cpu" else TorchOps(dtype, device, invariant=True)


class Text:
    """Random queries and keys. The keys are cached in scattered pages, in a pool of NaN."""

    def __init__(self, name, heads, length, dtype=torch.float32, device=CPU):
        generator = torch.Generator().manual_seed(0)

        def normal(*shape):
            return torch.randn(shape, generator=generator).to(device, dtype)

        self.backend = heads.backend_class(name)(heads, dtype, device)
        self.q, self.rule = normal(length, heads.queries, heads.size), Rule(heads.size**-0.5)
        self.keys = normal(length, heads.size) * normal(length, 1).clamp(-2, 1).exp2()
        self.pages = torch.randperm(-(-length // 64), generator=generator)
        position = torch.arange(length)
        self.slots = (self.pages[position // 64] * 64 + position % 64).to(device, torch.int32)
        cache = self.q.new_full((len(self.pages), 1, 64, heads.size), math.nan)
        cache.view(-1, heads.size)[self.slots] = self.keys
        self.cache = self.backend.convert_cache(cache)

    def attend(self, step):
        counts, lengths = [end - start for start, end in step], [end for _, end in step]
        pages = [self.pages[: -(-end // 64)].tolist() for end in lengths]
        self.plan = self.backend.plan(Batch.of(counts, lengths, pages), sum(counts))
        q = torch.cat([self.q[start:end] for start, end in step])
        parts = q.tensor_split([self.backend.heads.rank], 2)
        plan = plan_on(q.device, self.plan)
        return self.backend.attend_latent(*parts, self.cache, plan, self.rule).split(counts)

    def exact(self, start, end):
        keys, position = self.keys[:end].double(), torch.arange(end, device=self.q.device)
        scores = self.q[start:end].double() @ keys.T * self.rule.scale
        scores.masked_fill_(position > position[start:, None, None], -math.inf)
        return scores.softmax(2) @ keys[:, : self.backend.heads.rank]

    def error(self, step):
        pairs = zip(self.attend(step), step, strict=True)
        return torch.tensor([distance(x, self.exact(*own)) for x, own in pairs]).max()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("heads", [ODD, REAL["glm-4.7-flash"]], ids=["odd", "real"])
@pytest.mark.parametrize("name", ON_A_CPU)
def test_on_a_cpu(name, heads, dtype):
    assert Text(name, heads, 531, dtype).error(SHORT + PAST_A_SPAN) < BOUNDS[dtype]


@pytest.mark.parametrize("name", ON_A_CPU)
def test_the_same_bits_in_any_step_on_a_cpu(name):
    heads = REAL["glm-4.7-flash"]
    backend = heads.backend_class(name)(heads, torch.float32, CPU)
    assert attention_variation(ops_for(name, torch.float32, CPU), backend, set()) is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_triton(kernel_device, dtype):
    assert Text("triton", TINY, 70, dtype, kernel_device).error(SHORT) < BOUNDS[dtype]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("heads", [ODD, REAL["glm-4.7-flash"]], ids=["odd", "real"])
def test_triton_in_chunks_and_groups_of_heads(kernel_device, heads, dtype):
    assert Text("triton", heads, 70, dtype, kernel_device).error(SHORT[:3]) < BOUNDS[dtype]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_triton_with_every_kind_of_work(kernel_device, dtype):
    from batchgen_kernels.attention_work import Item, Work

    text = Text("triton", TINY, 531, dtype, kernel_device)
    assert text.error(PAST_A_SPAN) < BOUNDS[dtype]
    assert text.error(SHARING) < BOUNDS[dtype]
    assert Item(*Work(*text.plan.arrays).spans.T).resumes.any()
    assert text.error(TAILS) < BOUNDS[dtype]
    blocks = Item(*Work(*text.plan.arrays).blocks.T)
    assert (blocks.end_tail > blocks.first_tail).any()


@pytest.mark.slow
def test_triton_with_the_tiles_of_hopper(monkeypatch):
    launch = pytest.importorskip("batchgen_kernels.launch")
    if torch.cuda.is_available():
        pytest.skip("the GPU runs its own tiles")
    tiles, hopper = launch.latent_tiles, launch.DeviceProperties(90, 1)
    monkeypatch.setattr(launch, "latent_tiles", lambda gpu, *shape: tiles(hopper, *shape))
    for dtype in (torch.float32, torch.bfloat16):
        text = Text("triton", REAL["glm-4.7-flash"], 350, dtype)
        assert text.error(SHORT[:3] + SHARING) < BOUNDS[dtype]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", BOUNDS)
@pytest.mark.parametrize("model", REAL)
def test_at_full_width_on_a_gpu(model, dtype, record_property):
    device = torch.device("cuda")
    text = Text("triton", REAL[model], 9000, dtype, device)
    errors = [text.error(step).item() for step in (SHORT, SHARING, TAILS, LONG)]
    record_property("errors", errors)
    assert all(error < BOUNDS[dtype] for error in errors), errors

    (whole,) = text.attend([(0, 4100)])
    for step in (SHORT, SHARING, TAILS, PAST_A_SPAN, LONG[:2] + LONG[3:]):
        for found, (start, end) in zip(text.attend(step), step, strict=True):
            assert torch.equal(found, whole[start:end]), (start, end)
    assert attention_variation(ops_for("triton", dtype, device), text.backend, set()) is None


@pytest.mark.parametrize("column", [0, -1], ids=["latent", "rotary part"])
@pytest.mark.parametrize("name", [*ON_A_CPU, "triton"])
def test_an_overflow_spoils_only_the_tokens_that_see_it(kernel_device, name, column):
    device = kernel_device if name == "triton" else CPU
    text = Text(name, TINY, 5, device=device)
    (before,) = text.attend([(0, 5)])
    key, angles = text.keys[3:4].clone(), tuple(text.q.new_ones(2, 1, 8))
    key[0, column] = math.inf
    norm = Norm(text.q.new_ones(32), None, 1e-6, centres=False)
    ops_for(name, torch.float32, device).rotate_and_cache_latent(
        text.q[3:4, :, 32:], key, text.cache, text.slots[3:4], angles, norm
    )
    (after,) = text.attend([(0, 5)])
    assert torch.equal(after[:3], before[:3]) and after[3:].isnan().all()


@pytest.mark.parametrize("heads", [LatentHeads(4, 1, 56, 32), LatentHeads(4, 1, 1088, 1024)])
def test_triton_names_the_sizes_that_it_lacks(kernel_device, heads):
    with pytest.raises(BatchgenError, match=r"qk_rope_head_dim.*--attention-backend sdpa"):
        heads.backend_class("triton")(heads, torch.float32, kernel_device)
