"""The promise: a request's logits depend only on the model, the request and the seed."""

import json

import pytest
import torch

import harness
import tiny
from batchgen import BatchgenError, SamplingParams
from batchgen.bench.workloads import SHAPES
from batchgen.ops import torch_ops
from harness import engine_of, generate_with_logits, random_prompts, start

# Each changes how the same requests are batched. The pool is 12 pages.
FACTORS = {
    "one at a time": dict(max_num_seqs=1),
    "three at a time": dict(max_num_seqs=3),
    "small steps": dict(max_num_batched_tokens=37),
    "no prefix hits": dict(enable_prefix_caching=False),
    "pre-emption": dict(kv_cache_tokens=768, max_num_batched_tokens=100),
    "no graphs": dict(enforce_eager=True),
}


def requests():
    shared = random_prompts([140], seed=1)[0]
    prompts = random_prompts([60, 1, 63, 64, 65, 127, 50, 250, 510])
    prompts += [shared + tail for tail in random_prompts([1, 30, 52], seed=2)]
    long = random_prompts([520], seed=4)[0]  # Enough sequences share this to attend to it together.
    prompts += [long + tail for tail in random_prompts([1, 2, 9, 20, 33], seed=5)]
    styles = [dict(), dict(temperature=0.9, top_p=0.9), dict(temperature=1.2, presence_penalty=1)]
    return [
        (prompt, SamplingParams(max_tokens=28 - i, ignore_eos=True, seed=i, **styles[i % 3]))
        for i, prompt in enumerate(prompts)
    ]


def run(llm, pairs):
    results, logits = generate_with_logits(llm, *zip(*pairs, strict=True))
    return {tuple(r.prompt_token_ids): (r.outputs, x) for r, x in zip(results, logits, strict=True)}


def same(found, baseline):
    return all(
        outputs == baseline[prompt][0] and torch.equal(logits, baseline[prompt][1])
        for prompt, (outputs, logits) in found.items()
    )


def broken_factors(folder, where, **options):
    """The names of the factors that changed any bit."""
    pairs, llm = requests(), start(folder, where, **options)
    baseline = run(llm, pairs)
    assert engine_of(llm).scheduler.cached_tokens > 0
    assert bool(engine_of(llm).runner.graphs and engine_of(llm).runner.graphs.recorded) == (
        where == "cuda"
    )
    found = {"all prefixes cached": run(llm, pairs)}
    engine_of(llm).reset()
    found["order"] = run(llm, pairs[::-1])
    strangers = [
        (p, SamplingParams(max_tokens=9)) for p in random_prompts(range(2, 150, 4), seed=3)
    ]
    crowded = run(start(folder, where, **options), strangers + pairs[::2])
    found["neighbours"] = {prompt: crowded[tuple(prompt)] for prompt in baseline.keys() & crowded}

    for name, changes in FACTORS.items():
        llm = start(folder, where, **options | changes)
        engine_of(llm).scheduler.horizon = 0  # Admit rashly, or nothing would be pre-empted.
        found[name] = run(llm, pairs)
        assert (engine_of(llm).scheduler.preemptions > 0) == (name == "pre-emption")

    threads = torch.get_num_threads()
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            found[f"{count} threads"] = run(start(folder, where, **options), pairs)
    finally:
        torch.set_num_threads(threads)
    return [name for name in found if not same(found[name], baseline)]


@pytest.mark.parametrize("where", ["cpu", harness.ON_GPU])
@pytest.mark.parametrize(
    "name", ["qwen3", "mistral", "gpt2", "opt-norm-after", "gemma4", "qwen3-moe", "gpt-oss"]
)
def test_float32(checkpoint, name, where):
    assert broken_factors(checkpoint(name), where) == []


@pytest.mark.parametrize("where", ["cpu", harness.ON_GPU])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_deterministic_16_bits(checkpoint, dtype, where):
    assert broken_factors(checkpoint(), where, dtype=dtype, deterministic=True) == []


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
        "batchgen.engine.setup._ops",
        lambda platform, dtype, invariant: torch_ops.TorchOps(dtype, platform.device, False),
    )
    folder, pairs = tiny.save("qwen3", tmp_path, hidden_size=1024), requests()
    together, alone = (
        run(start(folder, where, enforce_eager=True, max_num_seqs=count), pairs)
        for count in (64, 1)
    )
    assert not same(together, alone)


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16], ids=str)
def test_long_sums_with_a_lone_row(tmp_path, stored):
    """Libraries change their order past some number of terms. The stored type picks the library."""
    model = tiny.model("mistral", hidden_size=1088, intermediate_size=4160, num_hidden_layers=1)
    model.to(stored).save_pretrained(tmp_path)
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
