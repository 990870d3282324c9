"""The C kernels on seeded odd shapes: against float64 and PyTorch, and the same bits everywhere."""

import itertools
import math
import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from batchgen.attention.backend import Batch, Heads, Rule, plan_on
from batchgen.attention.cpu_backend import CpuBackend
from batchgen.attention.sdpa_backend import SdpaBackend
from batchgen.models.quantization.config import MXFP4, NVFP4, Scheme
from batchgen.models.quantization.dummy import random_quantized
from batchgen.ops.cpu_ops import CpuOps
from batchgen.ops.interface import HeadNorms, Norm, Packed
from batchgen.ops.recurrent import RecurrentLayer, RecurrentShape
from batchgen.ops.torch_ops import TorchOps
from batchgen.platforms.cpu import ISA_VARIABLE, using_threads
from batchgen.protocol.errors import UsageError
from batchgen_kernels.cpu import builds, library
from harness import distance
from remote_kernels import local_isas, needs_kernels, on_arm, sanitised

pytestmark = needs_kernels
CPU = torch.device("cpu")
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def normal(ops, *shape):
    return torch.randn(shape, dtype=torch.float32).to(ops.dtype)


def floats(*shape):
    return torch.randn(shape, dtype=torch.float32)


# Each case yields one kernel's results, for inputs that depend only on the seed.


def linear(ops, rng):
    sizes = [(1, 1, 1), (3, 33, 65), (19, 70, 1100), (2, 31, 4200), (101, 47, 130), (0, 5, 7)]
    for (rows, outputs, inputs), stored in itertools.product(sizes, DTYPES):
        weight, bias = floats(outputs, inputs).to(stored), normal(ops, outputs)
        yield ops.linear(weight, rng.choice([bias, None]))(normal(ops, rows, inputs))


def quantised(ops, rng):
    schemes = [Scheme("int4", 128), Scheme("int4", 32, symmetric=False), Scheme("fp8", 128, 128)]
    for scheme in [*schemes, Scheme("int8", 48, symmetric=False), Scheme("fp8"), MXFP4, NVFP4]:
        outputs, inputs = rng.choice([5, 70]), 384
        weight = random_quantized("w", scheme, (outputs, inputs), torch.float32, CPU)
        if scheme.kind == "int4":
            weight = replace(weight, order=torch.randperm(inputs).int())
        layer = ops.linear(weight, normal(ops, outputs))
        yield layer(normal(ops, rng.choice([1, 14]), inputs))


def activations(ops, rng):
    for name, gated in itertools.product(["silu", "gelu", "gelu_tanh", "relu", "relu2"], [0, 1]):
        yield ops.activate(
            2 * normal(ops, 19, (1 + gated) * rng.choice([7, 531])), name, gated, None
        )
    yield ops.activate(4 * normal(ops, 3, 1030), "clamped_swiglu", True, None)


def functions(ops, rng):
    for name, scale in [("exp", 3), ("tanh", 2), ("sin", 1e5), ("cos", 1e5), ("cos", 1)]:
        yield ops.elementwise((floats(9, 1001) * scale).to(wide(ops)), name)
    yield ops.elementwise((floats(1001).abs() * 100).to(wide(ops)), "log")


def norms(ops, rng):
    for width, parts, centres in itertools.product([3, 17, 1001], [0, 1, 3], [False, True]):
        residual, update = normal(ops, 11, width), normal(ops, parts, 11, width)
        bias = normal(ops, width) if centres else None
        norm = Norm(normal(ops, width), bias, 1e-5, centres, replaces=rng.random() < 0.5)
        after = rng.choice([None, Norm(None, None, 1e-6, False)])
        yield ops.add_and_norm(update if parts else None, residual, norm, None, after, 0.5)
        yield residual


def rotary(ops, rng):
    for size, pairs, normed in itertools.product([10, 80], [0, 3, 5], [False, True]):
        cache = torch.zeros(2, 3, 2, 16, size, dtype=ops.dtype)
        slots = torch.tensor([47, *rng.sample(range(47), 20)], dtype=torch.int32)
        angles = floats(21, pairs)
        angles = (angles.cos().to(wide(ops)), angles.sin().to(wide(ops))) if pairs else None
        weights = HeadNorms(normal(ops, size), normal(ops, size), 1e-6, True) if normed else None
        yield ops.rotate_and_cache(normal(ops, 21, 7 * size), *cache, slots, angles, weights)
        yield cache
        yield ops.rotate_and_cache(normal(ops, 21, 3 * size), *cache, None, angles, weights)


def attention(ops, rng):
    counts, lengths, pages = [1, 23, 70], [130, 23, 192], [[6, 0, 2], [4], [1, 5, 3]]
    for heads in [Heads(3, 1, 7), Heads(4, 4, 40), Heads(10, 2, 64)]:
        backend = (CpuBackend if isinstance(ops, CpuOps) else SdpaBackend)(heads, ops.dtype, CPU)
        plan = plan_on(CPU, backend.plan(Batch.of(counts, lengths, pages), sum(counts)))
        q = normal(ops, sum(counts), heads.queries, heads.size)
        cache = normal(ops, 2, 7, heads.keys, 64, heads.size)
        cache[:, 2, :, 2:] = cache[:, 4, :, 23:] = math.nan
        slopes, sinks = (floats(heads.queries).abs().to(wide(ops)) for _ in range(2))
        for rule in [Rule(0.2), Rule(0.2, 37, 3.0, slopes / 16, sinks)]:
            yield backend.attend(q, *cache, plan, rule)


def recurrent(ops, rng):
    for shape in [
        RecurrentShape("gated_delta", 3, 6, 37, 53, 4),
        RecurrentShape("mamba2", 2, 4, 16, 7, 3),
    ]:
        heads = shape.value_heads
        sizes = [(shape.conv_width, shape.channels), [shape.channels], [heads], [heads], [heads]]
        vectors = [(floats(*size) / 2).to(wide(ops)) for size in [*sizes, [shape.values]]]
        layer = RecurrentLayer(shape, *vectors, 1e-6, (0.001, 0.5))
        states = floats(4, shape.state_size).to(wide(ops))
        chunks = torch.tensor([[3, 9, -1, 3], [0, 2, 0, 1], [2, 1, 2, 2], [0, 0, 0, 0]]).int()
        yield ops.recur(normal(ops, 12, shape.projected), layer, states, chunks, None)
        yield states


def normalisers(ops, rng):
    for size in [1, 17, 5001]:
        yield ops._normalisers((3 * floats(40, size)).to(wide(ops)))


def sampler(ops, rng):
    settings = itertools.product([0, 0.3, 1.5], [-math.inf, -3], [0, 1, 7, 9999], [0.01, 0.8, 1])
    params = torch.tensor(list(settings))
    for size in [1, 9, 5001]:
        logits = (2 * floats(len(params), size)).bfloat16().float()  # with ties
        logits[:, 1::3] = -math.inf
        logits[[5, 30], -1], logits[31, 0], logits[32] = math.nan, math.inf, -math.inf
        noise = torch.tensor([[rng.getrandbits(64) - 2**63, rng.randrange(99)] for _ in params])
        yield ops.sample(logits, params, noise, True)


def bidirectional(ops, rng):
    lengths = [3, 150, 1, 64]
    for heads, size in [(3, 7), (2, 64), (1, 72)]:
        qkv = normal(ops, sum(lengths), 3, heads, size)
        yield ops.attend_bidirectional(qkv, Packed.of(lengths, CPU), None, None, None)


ARITHMETIC = [linear, activations, functions, norms, rotary, attention, recurrent, normalisers]
ARITHMETIC += [bidirectional]


def wide(ops):
    return torch.float64 if ops.dtype == torch.float64 else torch.float32


def results(case, ops):
    torch.manual_seed(0)
    return [x.clone() for x in case(ops, random.Random(0))]


class InFloat64(TorchFunctionMode):
    """PyTorch's operations with nothing narrowed, on the random numbers of a float32 run."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        function = torch.Tensor.double if function is torch.Tensor.float else function
        return function(*args, **kwargs or {})


def error(found, exact):
    return distance(*(torch.cat([x.flatten() for x in each]) for each in (found, exact)))


@pytest.mark.parametrize("case", ARITHMETIC)
def test_no_less_exact_than_pytorch(case, record_property):
    with InFloat64():
        exact = results(case, TorchOps(torch.float64, CPU, False))
    ours = results(case, CpuOps(torch.float32))
    theirs = results(case, TorchOps(torch.float32, CPU, True))
    record_property("errors", (error(ours, exact), error(theirs, exact)))
    # Both round `functions` almost perfectly, so which is ahead there is chance.
    assert error(ours, exact) <= 1.001 * error(theirs, exact) < 1e-6
    assert all(distance(x, y) < 1e-6 for x, y in zip(ours, exact, strict=True) if y.any())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("case", [*ARITHMETIC, quantised])
def test_agrees_with_pytorch_in_each_type(case, dtype):
    ours, theirs = (results(case, ops) for ops in (CpuOps(dtype), TorchOps(dtype, CPU, True)))
    assert [x.dtype for x in ours] == [x.dtype for x in theirs]
    assert error(ours, theirs) < max(1e-6, torch.finfo(dtype).eps)


def test_the_sampler_draws_what_numpy_draws():
    ours = results(sampler, CpuOps(torch.float32))
    assert all(map(torch.equal, ours, results(sampler, TorchOps(torch.float32, CPU, True))))
    assert len(ours[-1].unique()) > 50


def every_bit():
    cases = [*itertools.product([*ARITHMETIC, quantised], DTYPES), (sampler, torch.float32)]
    return {
        (case.__name__, dtype, index): x.view(torch.uint8).numpy().tobytes()
        for case, dtype in cases
        for index, x in enumerate(results(case, CpuOps(dtype)))
    }


@pytest.fixture(scope="module")
def usual_bits():
    with using_threads(1):
        return every_bit()


def differing(usual_bits):
    with using_threads(2):
        return [key for key, bits in every_bit().items() if bits != usual_bits[key]]


@pytest.mark.parametrize("isa", local_isas())
def test_the_same_bits_for_each_instruction_set(usual_bits, isa, monkeypatch):
    monkeypatch.setenv(ISA_VARIABLE, isa)
    assert CpuOps(torch.float32).describe().endswith(isa)
    assert differing(usual_bits) == []


@pytest.mark.slow
@pytest.mark.parametrize("isa", local_isas())
def test_under_address_sanitizer(usual_bits, isa, tmp_path):
    with sanitised(tmp_path, isa):
        assert differing(usual_bits) == []


@pytest.mark.slow
@pytest.mark.parametrize("isa", builds.instruction_sets("aarch64"))
def test_the_same_bits_on_arm(usual_bits, isa, tmp_path):
    with on_arm(tmp_path, isa):
        assert differing(usual_bits) == []


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_16_bit_numbers_are_read_and_rounded_as_in_pytorch(dtype):
    every = torch.arange(-(2**15), 2**15).short().view(dtype)
    pairs = torch.stack([every, every[torch.randperm(len(every))]], 1)
    product = CpuOps(dtype).activate(pairs, "identity", True, None)[:, 0]
    expected = (pairs[:, 0].float() * pairs[:, 1].float()).to(dtype)
    torch.testing.assert_close(product, expected, rtol=0, atol=0, equal_nan=True)


def test_no_weight_is_rounded_or_widened():
    ops, weight = CpuOps(torch.float32), floats(64, 70)
    for stored, size in [(weight, 4), (weight.half(), 2), (weight.bfloat16().float(), 2)]:
        layer = ops.linear(stored, None)
        assert torch.equal(layer(torch.eye(70)), stored.float().T)
        assert layer.nbytes == size * weight.numel()
    packed = random_quantized("w", Scheme("int4", 128), (64, 256), torch.float32, CPU)
    assert ops.linear(packed, None).nbytes == packed.codes.nbytes + packed.scales.nbytes


def test_wrong_tensors_and_indices_never_reach_memory():
    ops, x = CpuOps(torch.float32), floats(2, 24)
    cache, slots = torch.zeros(2, 1, 1, 64, 8), torch.tensor([0, 1]).int()
    backend = CpuBackend(Heads(3, 1, 8), torch.float32, CPU)

    def attend(length, pages):
        plan = plan_on(CPU, backend.plan(Batch.of([2], [length], [pages]), 2))
        return backend.attend(x.view(2, 3, 8), *cache, plan, Rule(1))

    assert not attend(2, [0]).any()
    for wrong in [
        lambda: ops.linear(floats(3, 25), None)(x),
        lambda: ops.linear(floats(3, 24), floats(2)),
        lambda: ops.linear(floats(3, 24), None)(x.half()),
        lambda: ops.add_and_norm(None, x[:, ::2], None, None),
        lambda: ops.add_and_norm(F.pad(x, (0, 1))[None], x, None, None),
        lambda: ops.rotate_and_cache(x, *cache, slots[:1], None, None),
        lambda: ops.rotate_and_cache(x, *cache, slots, (floats(2, 5), floats(2, 5)), None),
    ]:
        with pytest.raises(ValueError):
            wrong()
    for outside in [
        lambda: ops.rotate_and_cache(x, *cache, slots + 63, None, None),
        lambda: attend(2, [1]),
        lambda: attend(65, [0]),
        lambda: attend(1, [0]),
        lambda: ops.attend_bidirectional(x.view(2, 3, 1, 8), Packed.of([3], CPU), None, None, None),
    ]:
        with pytest.raises(IndexError):
            outside()


def test_an_unknown_instruction_set_is_refused(monkeypatch):
    monkeypatch.setenv(ISA_VARIABLE, "sse9")
    with pytest.raises(UsageError, match=f"{ISA_VARIABLE}.*avx2.*sse9"):
        CpuOps(torch.float32)


def test_a_stale_build_is_not_loaded(monkeypatch):
    monkeypatch.setattr(builds, "source_digest", lambda: 0)
    with pytest.raises(OSError, match="other source files"):
        library.Library("generic")
