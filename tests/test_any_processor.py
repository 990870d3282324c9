"""Whole jobs give the same bytes on any CPU, and start-up says when they do."""

import hashlib
import logging
import os
import subprocess
import sys

import pytest
import torch

import tiny
from batchgen import SamplingParams
from batchgen.platforms.cpu import ISA_VARIABLE, using_threads
from harness import DATA, generate, generate_with_logits, random_prompts, start
from remote_kernels import local_isas, needs_kernels, on_arm

GOLDEN = DATA / "golden"
JOB = (  # To record it again, add `-o tests/data/golden/results.jsonl`.
    *("run", "--model", "HuggingFaceTB/SmolLM2-135M-Instruct", "--device", "cpu"),
    *("--logprobs", 3, "--prompt-logprobs", 1, "--kv-cache-tokens", 256, "--max-model-len", 64),
    *("-i", GOLDEN / "prompts.jsonl"),
)


def assert_golden(cli, isa):
    status, out, err = cli(*JOB)
    assert status == 0 and f"for {isa}" in err and "Same bytes on any CPU: yes" in err, err
    assert out.encode() == (GOLDEN / "results.jsonl").read_bytes()


@pytest.mark.parametrize(
    ("isa", "threads"),
    [
        pytest.param(isa, threads, marks=pytest.mark.slow if isa == "generic" else ())
        for isa in local_isas()
        for threads in (1, 2)
    ],
)
def test_the_golden_file(cli, monkeypatch, isa, threads):
    monkeypatch.setenv(ISA_VARIABLE, isa)
    with using_threads(threads):
        assert_golden(cli, isa)


@pytest.mark.slow
def test_the_golden_file_on_arm(cli, tmp_path):
    with on_arm(tmp_path):
        assert_golden(cli, "neon")


@pytest.mark.slow
@needs_kernels
def test_the_golden_file_on_three_ranks(cli):
    status, out, err = cli(*JOB, "--tensor-parallel-size", 3)
    assert status == 0 and "Ranks: 3" in err, err
    assert out.encode() == (GOLDEN / "results.jsonl").read_bytes()


def digests(folders):
    """Of each model's logits, tokens and logprobs."""
    params = SamplingParams(max_tokens=4, temperature=1, top_p=0.9, logprobs=2, ignore_eos=True)
    for folder in folders:
        results, logits = generate_with_logits(start(folder), random_prompts([3, 90]), params)
        outputs = repr([result.outputs for result in results]).encode()
        yield hashlib.sha256(outputs + torch.cat(logits).numpy().tobytes()).hexdigest()


@pytest.mark.slow
@needs_kernels
def test_every_family_when_all_libraries_lack_vector_instructions(checkpoint):
    """What is left to PyTorch, NumPy and the C library must not depend on the processor either."""
    folders = [str(checkpoint(name)) for name in tiny.MODELS]
    oldest = {
        ISA_VARIABLE: "generic",
        "ATEN_CPU_CAPABILITY": "default",
        "MKL_CBWR": "COMPATIBLE",
        "ONEDNN_MAX_CPU_ISA": "SSE41",
        "NPY_DISABLE_CPU_FEATURES": "X86_V3 X86_V4 AVX512_ICL AVX512_SPR",
        "GLIBC_TUNABLES": "glibc.cpu.hwcaps=-AVX2,-FMA,-AVX512F",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    code = f"from {__name__} import digests; print(*digests({folders}))"
    theirs = subprocess.check_output(
        [sys.executable, "-c", code], env=os.environ | oldest, text=True
    )
    pairs = zip(tiny.MODELS, digests(folders), theirs.split(), strict=True)
    assert [name for name, here, there in pairs if here != there] == []


@needs_kernels
@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({}, "yes"),
        (dict(attention_backend="sdpa"), "no, that needs --attention-backend cpu"),
        (dict(dtype="bfloat16"), "no, that needs --dtype float32"),
    ],
)
def test_start_up_says_what_is_guaranteed(checkpoint, caplog, options, said):
    caplog.set_level(logging.INFO, "batchgen")
    start(checkpoint(), **options)
    assert {"Same bytes in any batch: yes", f"Same bytes on any CPU: {said}"} <= {*caplog.messages}


def test_with_no_compiler_pytorch_runs_and_start_up_says_so(checkpoint, caplog, request):
    def logprobs():
        params = SamplingParams(max_tokens=4, logprobs=0, ignore_eos=True)
        (result,) = generate(start(checkpoint()), random_prompts([70]), params)
        return [entry.logprob for entry in result.outputs[0].logprobs]

    usual = logprobs()
    request.getfixturevalue("no_cpu_kernels")
    caplog.set_level(logging.INFO, "batchgen")
    caplog.clear()
    assert logprobs() == pytest.approx(usual, abs=1e-4)
    for fact in ("Kernels: PyTorch's", "Attention: sdpa", "any batch: yes", "any CPU: no"):
        assert fact in caplog.text
