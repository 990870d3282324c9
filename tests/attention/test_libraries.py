"""The backends that call FlashAttention and FlashInfer. With no GPU, stand-ins take the calls."""

import importlib.metadata
import logging
import subprocess
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import stand_ins
import torch
from test_attention import error, exact, rule_for

from batchgen import BatchgenError
from batchgen.attention import flash4_backend, library
from batchgen.attention.backend import Batch, Heads, Plan, Rule, plan_on
from batchgen.attention.conformance import check_backend
from batchgen.attention.flash_versions import flash_support
from batchgen.attention.selector import SelectorConfig
from batchgen.engine.config import backend_class, decide
from batchgen.platforms.registry import platform_for
from batchgen.protocol.options import Options
from batchgen.runner.input_buffers import InputBuffers
from harness import InterpretedGpu, distance

PACKAGES = {"flash": "flash-attn-4", "flashinfer": "flashinfer-python"}
CPU, HEADS = torch.device("cpu"), Heads(4, 2, 64)


@pytest.fixture
def packages(monkeypatch, tmp_path):
    """Stand-ins for both packages, and the versions that seem to be installed."""
    versions = {"flash-attn-4": "4.0.0b43", "flashinfer-python": "0.7.6"}

    def version(name):
        if name not in versions:
            raise importlib.metadata.PackageNotFoundError(name)
        return versions[name]

    monkeypatch.setattr(importlib.metadata, "version", version)
    monkeypatch.setitem(sys.modules, "flash_attn.cute", stand_ins)
    monkeypatch.setitem(sys.modules, "flashinfer", stand_ins)
    monkeypatch.setattr(flash4_backend, "_set_up_compiler", lambda: None)
    monkeypatch.setattr("batchgen.attention.selector._unfit_device", lambda here: None)
    (tmp_path / "bin").mkdir()
    for tool in ("nvcc", "ninja", "c++"):
        (tmp_path / "bin" / tool).touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    return versions


def require(name):
    if not library.installed_package(PACKAGES[name]):
        pytest.skip(f"needs {PACKAGES[name]}")


@pytest.mark.parametrize("name", PACKAGES)
def test_the_arguments_describe_the_step(packages, name):
    errors = check_backend(backend_class(name), "cpu", dtypes=[torch.float16])
    assert any("padded decoding" in case for case in errors)
    assert any("sinks" in case for case in errors) == (name == "flash")


def test_a_large_step_zeroes_the_unwritten_values_and_no_others(packages, monkeypatch):
    monkeypatch.setattr(flash4_backend, "GRAPH_TOKENS", 0)
    step = [(1, 128), (9, 140), (1, 5)]
    assert error("flash", step, "causal", HEADS, CPU, torch.float16) < 1e-3

    # Two end in page 3, as a token and a guess do. One ends in page 2, which another has filled.
    batch = Batch.of([1] * 4, [130, 131, 7, 129], [[1, 3], [1, 3], [2], [2, 0]])
    *_, pages, places = backend_class("flash")(HEADS, torch.float16, CPU).plan(batch, 4).arrays
    wanted = [(0, n) for n in range(1, 128)] + [(3, n) for n in range(3, 128)]
    assert list(zip(pages, places, strict=True)) == wanted


def offer(features=(), capability=90, heads=HEADS):
    here = SelectorConfig("cuda", capability, "float16", heads.size, frozenset(features))
    return flash_support(here, [heads], torch.float16, CPU)


def flash_2(kernel):
    return SimpleNamespace(flash_attn_with_kvcache=kernel, flash_attn_varlen_func=kernel)


def test_the_best_version_that_fits_is_taken(packages, monkeypatch):
    packages["flash-attn"] = "2.8.3"
    monkeypatch.setitem(sys.modules, "flash_attn", flash_2(lambda q, *_, **__: q))
    assert offer({"sinks", "window", "soft_cap"})[:2] == ("flash-attn-4 4.0.0b43", None)
    for found in (offer({"alibi"}), offer(capability=80), offer(heads=Heads(2, 1, 72))):
        assert found[:2] == ("flash-attn 2.8.3", None)
    assert offer({"sinks"}, capability=89).obstacle == (
        "with flash-attn-4 4.0.0b43, it needs sm_90 or newer, not sm_89; "
        "with flash-attn 2.8.3, it has no attention sinks"
    )
    packages.clear()
    assert offer().obstacle == "flash-attn-4 is not installed (pip install 'batchgen[flash]')"
    assert offer(capability=80).obstacle.startswith("flash-attn is not installed")


def test_the_choice_names_the_version_or_why_it_fell_back(checkpoint, request, monkeypatch):
    pytest.importorskip("batchgen.attention.assisted_backend")
    pytest.importorskip("batchgen.ops.triton_ops")
    model = checkpoint("gpt-oss")
    request.getfixturevalue("packages")
    monkeypatch.setattr("batchgen.engine.config.platform_for", lambda _: InterpretedGpu(CPU))
    exact, half = (decide(Options(model=model, dtype=t)) for t in ("float32", "float16"))
    assert exact.choice[:2] == ("triton", "fell back from flash: it has no float32")
    assert half.choice.reason.startswith("flash-attn-4 4.0.0b43, ")
    assert half.environment()["attention"] == "flash (flash-attn-4 4.0.0b43)"
    assert next(iter(half.backends.values())).page_size == flash4_backend.Flash4Backend.page_size


def no_kernel(*args, **options):
    raise RuntimeError("no kernel image is available")


@pytest.mark.parametrize(
    ("kernel", "problem"), [(no_kernel, "no kernel image"), (lambda q, *_, **__: 0 * q, "wrong")]
)
def test_a_broken_flash_attn_is_found(packages, monkeypatch, kernel, problem):
    packages.clear()
    packages["flash-attn"] = "2.8.3"
    monkeypatch.setitem(sys.modules, "flash_attn", flash_2(kernel))
    assert problem in offer().obstacle


@pytest.mark.slow  # With -O, Python compiles all of torch anew.
def test_sinks_are_refused_by_version_under_python_o():
    code = (
        "import importlib.metadata, torch\n"
        "from batchgen.attention.flash_versions import *\n"
        "from batchgen.attention.selector import choose\n"
        "importlib.metadata.version = lambda name: '9'\n"
        "here = SelectorConfig('cuda', 80, 'bfloat16', 64, frozenset({'sinks'}))\n"
        "offer = flash_support(here, [Heads(1, 1, 64)], torch.bfloat16, torch.device('cpu'))\n"
        "choose('flash', here._replace(flash=offer))"
    )
    process = subprocess.run([sys.executable, "-O", "-c", code], capture_output=True, text=True)
    assert "with flash-attn 9, it has no attention sinks. Use triton or sdpa" in process.stderr


@pytest.mark.parametrize(
    ("model", "dtype", "missing", "reason"),
    [
        ("qwen3", "float32", None, "it has no float32"),
        ("gpt-oss", "bfloat16", None, "it has no attention sinks"),
        ("gemma4-wide", "bfloat16", None, "it takes head sizes of 64, 128 or 256, not 512"),
        ("qwen3", "bfloat16", "nvcc", "it needs the CUDA compiler, and there is no"),
        ("qwen3", "bfloat16", "ninja", "it needs ninja"),
        ("qwen3", "bfloat16", "flashinfer-python", "pip install 'batchgen[flashinfer]'"),
    ],
)
def test_flashinfer_refuses_before_weights_load(
    checkpoint, run, tmp_path, request, model, dtype, missing, reason
):
    (tmp_path / "config.json").write_bytes((checkpoint(model) / "config.json").read_bytes())
    request.getfixturevalue("packages").pop(missing, None)
    (tmp_path / "bin" / str(missing)).unlink(missing_ok=True)
    flags = ["--model", tmp_path, "--dtype", dtype, "--attention-backend", "flashinfer"]
    status, _, err = run([{"prompt": "a"}], *flags)
    assert status == 1 and reason in err and err.endswith("sdpa.\n")


def test_a_job_with_flashinfer_names_it_and_gives_the_same_text(checkpoint, run, request):
    lines = [{"prompt": "one two three " * n} for n in (1, 30, 5)]
    flags = ["--model", checkpoint("gemma2"), "--dtype", "float16", "--temperature", 0]
    flags += ["--max-num-batched-tokens", 40]
    _, wanted, _ = run(lines, *flags)
    request.getfixturevalue("packages")
    status, found, err = run(lines, *flags, "--attention-backend", "flashinfer")
    assert status == 0 and found == wanted
    assert "Attention: flashinfer (flashinfer-python 0.7.6, as requested)" in err


def test_flashinfer_says_that_it_compiles_and_why_it_cannot(packages, monkeypatch):
    said = threading.Event()

    def plan(*args, **options):
        assert said.wait(60)
        raise RuntimeError(
            "Ninja build failed. Ninja output:\na.h:1: error: unsupported GNU version"
        )

    monkeypatch.setattr(library, "_SLOW_SECONDS", 0)
    monkeypatch.setattr(logging.getLogger("batchgen"), "info", lambda message: said.set())
    monkeypatch.setattr(stand_ins.BatchPrefillWithPagedKVCacheWrapper, "plan", plan)
    with pytest.raises(BatchgenError, match=r"could not compile.*unsupported GNU version"):
        error("flashinfer", [(2, 2)], "causal", HEADS, CPU, torch.float16)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bfloat16", "half"])
@pytest.mark.parametrize("name", PACKAGES)
def test_conformance(name, dtype):
    require(name)
    assert check_backend(backend_class(name), "cuda", dtypes=[dtype])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("variant", "heads", "dtype", "bound"),
    [("causal", Heads(16, 8, 128), torch.bfloat16, 8e-3), ("window", HEADS, torch.float16, 1e-3)],
    ids=["causal", "window"],
)
@pytest.mark.parametrize("name", PACKAGES)
def test_large_steps(name, variant, heads, dtype, bound):
    require(name)
    step = [(1, 700)] * 300 + [(3000, 3300), (1, 40), (1200, 1200), (2, 9000)]
    assert error(name, step, variant, heads, "cuda", dtype, slides=variant == "window") < bound


@pytest.mark.gpu
@pytest.mark.parametrize("name", PACKAGES)
def test_a_step_never_reads_the_plan_of_the_one_before(name):
    require(name)
    heads, device = Heads(16, 8, 128), torch.device("cuda")
    backend, rule = backend_class(name)(heads, torch.bfloat16, device), Rule(0.1)
    cache = torch.randn(2, 400, 8, backend.page_size, 128, dtype=torch.bfloat16, device=device)
    for sequences, length in [(200, 40), (400, 20), (130, 60)] * 4:
        batch = Batch.of(*[[length] * sequences] * 2, [[page] for page in range(sequences)])
        q = torch.randn(sequences, length, 16, 128, dtype=torch.bfloat16, device=device)
        plan = plan_on(device, backend.plan(batch, sequences * length))
        found = backend.attend(q.flatten(0, 1), *cache, plan, rule)
        k, v = cache[:, :sequences, :, :length].float()
        wanted = torch.nn.functional.scaled_dot_product_attention(
            q.transpose(1, 2).float(), k, v, is_causal=True, scale=0.1, enable_gqa=True
        )
        assert distance(found, wanted.transpose(1, 2).flatten(0, 1)) < 8e-3


@pytest.mark.parametrize(
    ("step", "for_flash"),
    [
        ([(1, 20000)] * 64, False),
        ([(40, 2088)] * 200, False),
        ([(1, 600)] * 512 + [(256, 256)] * 30, False),
        ([(2048, 2048)], False),
        ([(128, 2176)] * 64, True),
        ([(4096, 20096)], True),
        ([(1, 20000)] * 6 + [(5000, 35000)], True),
    ],
)
def test_flash_gets_only_long_prompts(packages, step, for_flash):
    pytest.importorskip("batchgen.attention.assisted_backend")
    backend = backend_class("flash", assisted=True)(Heads(16, 8, 128), torch.float16, CPU)
    counts, lengths = map(list, zip(*step, strict=True))
    batch = Batch.of(counts, lengths, [range(-(-n // backend.page_size)) for n in lengths])
    assert bool(backend.plan(batch, sum(counts)).constants) == for_flash
    assert backend.can_replay(batch) != for_flash


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("name", "steps"),
    [
        ("flash", [[(1, 300), (9, 40)], [(1, 5), (1, 129), (14, 500)]]),
        ("flashinfer", [[(1, 300), (1, 40)], [(1, 5), (1, 129), (1, 500)]]),
    ],
)
def test_a_graph_of_one_step_serves_another(request, name, steps, device):
    """A CPU has no graphs, but still reuses the buffers and the backend's state."""
    require(name) if device == "cuda" else request.getfixturevalue("packages")
    platform, generator = platform_for(device), torch.Generator().manual_seed(0)
    backend = backend_class(name)(HEADS, torch.float16, platform.device)
    rule, page = rule_for("window", HEADS, device), backend.page_size
    q, cache = (
        torch.randn(shape, generator=generator).to(device, torch.float16)
        for shape in [(16, 4, 64), (2, 24, 2, page, 64)]
    )
    tables = np.random.default_rng(0).permutation(24).reshape(3, 8).tolist()
    first, second = (
        backend.plan(Batch.of(*map(list, zip(*step, strict=True)), tables[: len(step)]), 16)
        for step in steps
    )
    buffers, out = InputBuffers(platform, first.arrays), torch.empty_like(q)

    def work():
        out.copy_(backend.attend(q, *cache, Plan(tuple(buffers.tensors), first.constants), rule))

    work()
    replay = platform.record(work) if device == "cuda" else work
    buffers.refill(second.arrays)
    replay()
    start = 0
    for (count, length), pages in zip(steps[1], tables, strict=True):
        k, v = (x[pages].transpose(1, 2).flatten(0, 1)[:length] for x in cache)
        rows, start = slice(start, start + count), start + count
        assert distance(out[rows], exact(q[rows], k, v, rule)) < 1e-3
