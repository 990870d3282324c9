"""Models of real sizes on a GPU."""

import gc
import json

import pytest
import torch
import transformers

import harness
import tiny
from batchgen import SamplingParams
from batchgen.bench.workloads import SHAPES
from harness import distance, engine_of, generate, random_prompts, reference_logits, start

pytestmark = pytest.mark.gpu


def test_no_further_from_float64_than_transformers(tmp_path, monkeypatch, record_property):
    torch.manual_seed(0)
    with torch.device("cuda"):
        config = transformers.Qwen3Config(**SHAPES["qwen3-0.6b"])
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    prompts, params = random_prompts([5, 300, 1500]), SamplingParams(max_tokens=8, ignore_eos=True)
    results, ours = harness.generate_with_logits(start(tmp_path, "cuda"), prompts, params)

    model = harness.reference_model(tmp_path).cuda()
    theirs = [reference_logits(model, result) for result in results]
    monkeypatch.setattr(  # transformers normalises in float32, whatever the model's type.
        type(model.model.norm),
        "forward",
        lambda norm, x: torch.rms_norm(x, x.shape[-1:], norm.weight, norm.variance_epsilon),
    )
    exact = [reference_logits(model.double(), result) for result in results]
    errors = [(distance(a, x), distance(b, x)) for a, b, x in zip(ours, theirs, exact, strict=True)]
    record_property("ours and transformers", errors)
    assert all(a <= b for a, b in errors), errors


def test_an_8b_model_takes_under_17_gb_in_float32(tmp_path, record_property):
    if torch.cuda.mem_get_info()[0] < 24e9:
        pytest.skip("needs 24 GB of free GPU memory")
    (tmp_path / "config.json").write_text(json.dumps(SHAPES["qwen3-8b"]))
    gc.collect()
    before = torch.cuda.memory_allocated()
    llm = start(tmp_path, "cuda", load_format="dummy", kv_cache_tokens=64)
    held = torch.cuda.memory_allocated() - before
    record_property("bytes", held)
    assert 16e9 < engine_of(llm).runner.model.nbytes <= held < 17e9


def test_prompt_lengths_cause_no_new_compilations(checkpoint, monkeypatch):
    import triton

    llm, compiled = start(checkpoint(), "cuda"), []
    monkeypatch.setattr(
        triton.knobs.runtime,
        "jit_post_compile_hook",
        lambda **found: compiled.append(found["repr"]),
    )
    prompts = random_prompts(range(1, 1000, 5))
    for prompt in prompts:
        generate(llm, [prompt], SamplingParams(max_tokens=2))
    generate(llm, prompts, SamplingParams(max_tokens=2))
    assert len(compiled) < 30, compiled
