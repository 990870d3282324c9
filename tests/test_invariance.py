"""Batch invariance: a request's logits depend only on the model, the request and the seed."""

import json

import pytest

import harness
import tiny
from batchgen import BatchgenError, SamplingParams
from batchgen.bench.workloads import SHAPES
from batchgen.ops import torch_ops
from harness import engine_of, random_prompts, start
from invariance import FACTORS, broken_factors, requests, run, same


def cases(quick, others):
    """Each on a CPU and a GPU. On a CPU the `others` are slow."""
    return [
        *((name, "cpu") for name in quick),
        *(pytest.param(name, "cpu", marks=pytest.mark.slow) for name in others),
        *(pytest.param(name, "cuda", marks=pytest.mark.gpu) for name in quick + others),
    ]


@pytest.mark.parametrize(
    ("name", "where"),
    cases(["qwen3"], ["gpt-oss", "mistral", "gpt2", "opt-norm-after", "gemma4", "qwen3-moe"]),
)
def test_float32(checkpoint, name, where):
    assert broken_factors(checkpoint(name), where) == []


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3", "gpt-oss", "qwen3.5"])
def test_float32_in_pytorchs_operations(checkpoint, name, no_cpu_kernels):
    assert broken_factors(checkpoint(name), "cpu") == []


@pytest.mark.parametrize("where", [pytest.param("cpu", marks=pytest.mark.slow), harness.ON_GPU])
@pytest.mark.parametrize(
    "name",
    ["qwen3.5", "qwen3.5-moe", "qwen3-next", "nemotron-h", "nemotron-h-latent", "gemma4-moe"],
)
def test_recurrent_layers_and_shared_experts(checkpoint, name, where):
    assert broken_factors(checkpoint(name), where) == []


@pytest.mark.parametrize(("dtype", "where"), cases([], ["bfloat16", "float16"]))
def test_16_bits_on_our_own_attention(checkpoint, dtype, where):
    backend = "triton" if where == "cuda" else "cpu"
    assert broken_factors(checkpoint(), where, dtype=dtype, attention_backend=backend) == []


@pytest.mark.parametrize("where", [harness.INTERPRETED])
def test_16_bits_get_the_invariant_kernels_only_beside_our_attention(checkpoint, where):
    def ops(**options):
        return start(checkpoint(), where, dtype="bfloat16", **options)._llm_engine.config.ops

    assert ops().batch_invariant and not ops(attention_backend="sdpa").batch_invariant


@pytest.mark.parametrize(
    ("name", "options"),
    [("gpt-oss", {}), ("qwen3", dict(dtype="bfloat16", deterministic=True))],
    ids=["experts", "bfloat16"],
)
def test_small_steps_in_a_crowded_cache(checkpoint, name, options):
    """Several factors at once, for models that get them one by one only in the slow tests."""
    baseline = run(start(checkpoint(name), **options), requests())
    crowded = start(checkpoint(name), **options, **FACTORS["pre-emption"])
    engine_of(crowded).scheduler.horizon = 0  # Admit rashly, or nothing would be pre-empted.
    assert same(run(crowded, requests()[::-1]), baseline)
    assert engine_of(crowded).scheduler.preemptions > 0
    assert same(run(crowded, requests()[:1]), baseline)  # It decodes in steps of one row.


@pytest.fixture
def real_widths(tmp_path):
    shape = SHAPES["qwen3-0.6b"] | {"num_hidden_layers": 3, "vocab_size": 20000}
    (tmp_path / "config.json").write_text(json.dumps(shape))
    return tmp_path


@pytest.mark.parametrize("where", [pytest.param("cpu", marks=pytest.mark.slow), harness.ON_GPU])
def test_at_real_widths(real_widths, where):
    assert broken_factors(real_widths, where, load_format="dummy") == []


@pytest.mark.gpu
def test_deterministic_at_real_widths(real_widths):
    options = dict(load_format="dummy", dtype="bfloat16", deterministic=True)
    assert broken_factors(real_widths, "cuda", **options) == []


@pytest.mark.parametrize("where", ["cpu", harness.ON_GPU])
def test_ordinary_linear_layers_break_it(tmp_path, where, monkeypatch):
    """The negative control: only the linear layers are swapped, for BLAS or cuBLAS."""
    monkeypatch.setattr(
        "batchgen.engine.config._ops",
        lambda platform, dtype, *_: torch_ops.TorchOps(dtype, platform.device, False),
    )
    if where == "cuda":  # Only our kernel writes the Triton backend's float32 cache.
        from batchgen.ops.triton_ops import TritonOps

        monkeypatch.setattr(torch_ops.TorchOps, "rotate_and_cache", TritonOps.rotate_and_cache)
    folder, pairs = tiny.save("qwen3", tmp_path, hidden_size=1024), requests()
    together, alone = (
        run(start(folder, where, enforce_eager=True, max_num_seqs=count), pairs)
        for count in (64, 1)
    )
    assert not same(together, alone)


def test_long_sums_with_a_lone_row(tmp_path, no_cpu_kernels):
    """Libraries change their order past some number of terms."""
    model = tiny.model("mistral", hidden_size=1088, intermediate_size=4160, num_hidden_layers=1)
    model.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    pairs = [(p, SamplingParams(max_tokens=3, ignore_eos=True)) for p in random_prompts([1, 9, 40])]
    together, alone = (run(start(tmp_path, max_num_seqs=count), pairs) for count in (64, 1))
    assert same(together, alone)


@pytest.mark.gpu
def test_sdpa_on_a_gpu_says_that_it_varies(checkpoint, caplog):
    caplog.set_level("INFO", "batchgen")
    start(checkpoint(), "cuda", attention_backend="sdpa")
    assert "Same bytes in any batch: no, sdpa attention" in caplog.text
    with pytest.raises(BatchgenError, match=r"--deterministic forbids\. Use triton"):
        start(checkpoint(), "cuda", attention_backend="sdpa", deterministic=True)
