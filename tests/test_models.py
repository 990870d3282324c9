"""Logits of every family against transformers."""

import pytest
import torch

import harness
import tiny
from batchgen import SamplingParams
from harness import distance, generate_with_logits, random_prompts, reference_logits, start


def worst_error(folder, where, lengths, outputs=4, **options):
    llm, reference = start(folder, where, **options), harness.reference_model(folder)
    params = SamplingParams(max_tokens=outputs, ignore_eos=True)
    results, logits = generate_with_logits(llm, random_prompts(lengths), params)
    pairs = zip(results, logits, strict=True)
    return torch.tensor([distance(x, reference_logits(reference, r)) for r, x in pairs]).max()


@pytest.mark.parametrize("name", tiny.MODELS)
def test_on_a_cpu(checkpoint, name):
    assert worst_error(checkpoint(name), "cpu", [1, 63, 200], max_num_batched_tokens=90) < 1e-5


@pytest.mark.parametrize("where", [harness.INTERPRETED])
@pytest.mark.parametrize("name", ["qwen3", "qwen2", "gpt2", "gpt2-scaled", "opt-norm-after"])
def test_the_gpu_path(checkpoint, name, where):
    assert worst_error(checkpoint(name), where, [2, 19], 3, max_num_batched_tokens=16) < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize("name", tiny.MODELS)
def test_on_a_gpu(checkpoint, name):
    cases = [("triton", "float32", 1e-5), ("sdpa", "float32", 1e-5), ("triton", "float16", 1e-2)]
    for backend, dtype, bound in cases:
        options = dict(attention_backend=backend, dtype=dtype, max_num_batched_tokens=200)
        assert worst_error(checkpoint(name), "cuda", [1, 63, 600], 6, **options) < bound, options


@pytest.mark.gpu
@pytest.mark.parametrize("name", tiny.MODELS)
def test_with_flash(checkpoint, name):
    pytest.importorskip("flash_attn")
    options = dict(attention_backend="flash", dtype="float16", max_num_batched_tokens=200)
    assert worst_error(checkpoint(name), "cuda", [1, 63, 600], 6, **options) < 1e-2


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("where", ["cpu", harness.INTERPRETED, harness.ON_GPU])
def test_in_bfloat16(checkpoint, where, deterministic):
    options = dict(dtype="bfloat16", deterministic=deterministic)
    assert worst_error(checkpoint(), where, [9], 2, **options) < 5e-2


ORIGINAL = {"original_max_position_embeddings": 128}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.mark.parametrize(
    "settings",
    [
        {"rope_parameters": None, "rope_theta": 500.0},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}},
        {
            "rope_parameters": None,
            "rope_theta": 1e4,
            "rope_scaling": {"type": "linear", "factor": 4.0},
        },
        {"rope_parameters": LLAMA3 | ORIGINAL | {"rope_theta": 1e4}},
        {"rope_parameters": {"rope_type": "yarn", "factor": 8.0, "rope_theta": 1e4} | ORIGINAL},
    ],
    ids=["top level", "nested", "linear", "llama3", "yarn"],
)
def test_rotary_settings_at_long_positions(checkpoint, tmp_path, settings):
    folder = tiny.copy(checkpoint("llama"), tmp_path, **settings)
    assert worst_error(folder, "cpu", [1000]) < 1e-5
    changed, plain = (
        harness.engine_of(start(f)).runner.model.rope for f in (folder, checkpoint("llama"))
    )
    assert not torch.equal(changed.frequencies, plain.frequencies)
