"""Qwen4: its checkpoints' layouts, and the states that its indexer and its n-grams keep."""

import copy
import functools
import json
import random
import re
import statistics
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import harness
import invariance
import tiny
import tiny_vision
from batchgen import BatchgenError, SamplingParams
from batchgen.bench.workloads import SHAPES
from batchgen.models.loader.files import ModelFiles
from batchgen.models.registry import read_model_config
from harness import distance, engine_of, generate, generate_with_logits, random_prompts, start
from quantizers import quantize

modeling = pytest.importorskip("transformers.models.qwen4_moe.modeling_qwen4_moe")

SLOW_ON_CPU = pytest.param("cpu", marks=pytest.mark.slow)
SLOWLY_INTERPRETED = pytest.param(
    "interpreted", marks=[*harness.INTERPRETED.marks, pytest.mark.slow]
)
NGRAMS = "model.layers.0.ple.ple_embedding"
TABLE = NGRAMS + ".ngram_embedding"


def worst_error(llm, reference, prompts, outputs=4):
    params = SamplingParams(max_tokens=outputs, ignore_eos=True)
    results, logits = generate_with_logits(llm, prompts, params)
    wanted = [harness.reference_logits(reference.eval(), result) for result in results]
    return torch.tensor(list(map(distance, torch.cat(logits), torch.cat(wanted)))).max()


def rewritten(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("name", ["qwen4", "qwen4-moe", "qwen4-exp"])
def test_under_the_names_of_published_checkpoints(tmp_path, name):
    whole, _ = tiny_vision.save(name, tmp_path)
    rewritten(tmp_path, lambda tensors: tensors.update({"mtp.fc_hidden.weight": torch.ones(2)}))
    names, layers = load_file(tmp_path / "model.safetensors").keys(), "model.language_model.layers"
    assert f"{layers}.1.self_attn.indexer.index_qk_proj.weight" in names
    assert (
        name == "qwen4" or f"{layers}.0.ple.ple_embedding.ngram_embedding.shard_1.weight" in names
    )
    assert worst_error(start(tmp_path), whole, random_prompts([70])) < 1e-5


def test_with_a_table_in_one_piece_and_fused_experts(tmp_path):
    model = tiny.model("qwen4-moe")
    model.save_pretrained(tmp_path, save_original_format=False)
    tiny.tokenizer().save_pretrained(tmp_path)
    assert TABLE + ".weight" in load_file(tmp_path / "model.safetensors")
    reference = harness.reference_model(tmp_path)
    assert worst_error(start(tmp_path), reference, random_prompts([30])) < 1e-5


def test_in_pytorchs_operations(checkpoint, no_cpu_kernels):
    llm = start(checkpoint("qwen4-moe"), max_num_batched_tokens=27)
    assert llm._llm_engine.config.batch_invariant  # Start-up has probed sparse attention.
    reference = harness.reference_model(checkpoint("qwen4-moe"))
    assert worst_error(llm, reference, random_prompts([1, 70])) < 1e-5


@pytest.mark.parametrize("step", [1, 5])
def test_ngrams_stop_at_an_end_token(checkpoint, step):
    prompt = [7, tiny.EOS, 8, 9, 10, tiny.EOS, tiny.EOS, 11, tiny.EOS]
    llm = start(checkpoint("qwen4-moe"), max_num_batched_tokens=step, max_num_seqs=1)
    assert worst_error(llm, harness.reference_model(checkpoint("qwen4-moe")), [prompt]) < 1e-5


@pytest.mark.parametrize(
    "changes",
    [
        dict(ngram_size=2, ple_conv_kernel_size=2, indexer_compress_ratio=1, hc_count=2),
        dict(ngram_size=5, ple_conv_kernel_size=3, indexer_compress_ratio=8, attention_bias=True),
    ],
    ids=["short", "long"],
)
def test_other_settings(tmp_path, changes):
    folder = tiny.save("qwen4-moe", tmp_path, **changes)
    llm = start(folder, max_num_batched_tokens=11)
    assert worst_error(llm, harness.reference_model(folder), random_prompts([50, 3])) < 1e-5


@pytest.mark.parametrize("where", ["cpu", harness.ON_GPU])
def test_ties_go_to_the_earlier_group(tmp_path, monkeypatch, where):
    """With one index head, half of the scores are zero."""
    folder, prompts = tiny.save("qwen4-moe", tmp_path, indexer_n_heads=1), random_prompts([40])
    llm, reference = start(folder, where), harness.reference_model(folder)
    by_position = functools.partial(modeling.select_topk_indices, deterministic=True)
    monkeypatch.setattr(modeling, "select_topk_indices", by_position)
    assert worst_error(llm, reference, prompts) < 1e-5

    def latest_first(scores, budget):
        return by_position(scores + 1e-20 * torch.arange(scores.shape[-1]), budget)

    monkeypatch.setattr(modeling, "select_topk_indices", latest_first)
    assert worst_error(llm, reference, prompts) > 1e-3


@pytest.mark.parametrize("where", [SLOW_ON_CPU, harness.ON_GPU])
def test_with_pre_emption_and_prefix_hits(checkpoint, where):
    llm = start(checkpoint("qwen4-moe"), where, kv_cache_tokens=448, max_num_batched_tokens=50)
    scheduler = engine_of(llm).scheduler
    scheduler.horizon = 0  # Admit rashly, or nothing would be pre-empted.
    shared = random_prompts([70], seed=1)[0]
    prompts = [shared + tail for tail in random_prompts(range(44, 56, 2))]
    reference = harness.reference_model(checkpoint("qwen4-moe"))
    assert worst_error(llm, reference, prompts, outputs=24) < 1e-5
    assert scheduler.preemptions > 0 and scheduler.cached_tokens > 0


@pytest.mark.parametrize("where", [SLOW_ON_CPU, harness.ON_GPU])
@pytest.mark.parametrize("name", tiny.SPARSE)
def test_the_same_bits_in_any_batch(checkpoint, name, where):
    assert invariance.broken_factors(checkpoint(name), where) == []


@pytest.mark.slow
def test_the_same_bits_in_pytorchs_operations(checkpoint, no_cpu_kernels):
    assert invariance.broken_factors(checkpoint("qwen4-moe"), "cpu") == []


@pytest.mark.parametrize("where", ["cpu", harness.ON_GPU])
def test_no_draft_changes_a_byte(checkpoint, where):
    """A rejected draft has written index keys and windows, which must not be seen again."""
    folder, prompts, rng = checkpoint("qwen4-moe"), random_prompts([1, 14, 61]), random.Random(0)
    params = SamplingParams(max_tokens=40, logprobs=2, ignore_eos=True)
    expected = [r.outputs for r in generate(start(folder, where, speculate=False), prompts, params)]
    drafts = [[t if rng.random() < 0.9 else 5 for t in own[0].token_ids] for own in expected]
    llm = start(folder, where)
    results = generate(llm, prompts, [replace(params, prediction=draft) for draft in drafts])
    assert [result.outputs for result in results] == expected
    assert 0 < engine_of(llm).stats.accepted_draft_tokens < engine_of(llm).stats.draft_tokens


@pytest.mark.parametrize("where", [SLOWLY_INTERPRETED, harness.ON_GPU])
def test_replayed_steps_beyond_the_budget(checkpoint, where):
    """One sequence is sparse throughout, and the other becomes so. Steps have padding."""
    folder = checkpoint("qwen4-moe")
    llm = start(folder, where, max_num_batched_tokens=16)
    assert worst_error(llm, harness.reference_model(folder), random_prompts([21, 16]), 7) < 1e-5
    assert engine_of(llm).runner.graphs.recorded


@pytest.mark.parametrize("where", ["cpu", SLOWLY_INTERPRETED, harness.ON_GPU])
def test_in_fp8_with_its_table(checkpoint, tmp_path, where):
    """The table has one scale. Of the hyper-connections' two joined layers, one is quantised."""
    modules = re.compile(r"(.*(_proj|_proj_qkv|_proj_z|_weight_down))\.weight")
    quantized, expanded = quantize(checkpoint("qwen4-moe"), tmp_path, "fp8-block", None, modules)
    scale, codes = torch.tensor([0.0011], dtype=torch.bfloat16), {}
    for name, shard in load_file(expanded / "model.safetensors").items():
        if name.startswith(TABLE):
            codes[name] = (shard / scale).to(torch.float8_e4m3fn)
    rewritten(quantized, lambda tensors: tensors.update(codes | {TABLE + ".weight_scale": scale}))
    numbers = {name: shard.float() * scale.float() for name, shard in codes.items()}
    integers = load_file(quantized / "model.safetensors").items()  # `quantize` made these floats.
    numbers |= {name: x for name, x in integers if x.dtype == torch.int64}
    reference = harness.reference_model(rewritten(expanded, lambda x: x.update(numbers)))
    lengths, outputs = ([3], 1) if where == "interpreted" else ([1, 40], 3)
    assert worst_error(start(quantized, where), reference, random_prompts(lengths), outputs) < 1e-5


@pytest.mark.parametrize("where", ["cpu", SLOWLY_INTERPRETED, harness.ON_GPU])
def test_in_bfloat16(checkpoint, where):
    """Within the budget and with no experts, so that rounding can tip no choice."""
    llm = start(checkpoint("qwen4"), where, dtype="bfloat16")
    reference = harness.reference_model(checkpoint("qwen4"))
    assert worst_error(llm, reference, random_prompts([6]), 2) < 5e-2


def test_the_table_is_no_part_of_the_devices_weights(checkpoint, tmp_path, caplog):
    caplog.set_level("INFO", "batchgen")
    large = tiny.copy(checkpoint("qwen4-moe"), tmp_path, ngram_vocab_size_base=100_000)
    small, large = (start(f, load_format="dummy") for f in (checkpoint("qwen4-moe"), large))
    assert engine_of(small).runner.model.nbytes == engine_of(large).runner.model.nbytes
    assert "N-gram table: 0.01 GB, in host memory" in caplog.text
    _, logits = generate_with_logits(large, random_prompts([40]), SamplingParams(max_tokens=1))
    assert 0.05 < logits[0].std() < 5


def test_a_table_that_is_too_large_for_the_host(checkpoint, tmp_path):
    folder = tiny.copy(checkpoint("qwen4-moe"), tmp_path, ngram_vocab_size_base=10**12)
    with pytest.raises(BatchgenError, match=r"n-gram table needs 128,000\.0 GB of the host's"):
        start(folder, load_format="dummy")


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        (TABLE + ".shard_2.weight", None, "one of its shards missing"),
        (NGRAMS + ".layer_multipliers", None, "lacks the tensor .*layer_multipliers"),
        (NGRAMS + ".ngram_heads_offsets", torch.neg, "reach beyond"),
        (TABLE + ".shard_1.weight", torch.Tensor.half, "shard_1.weight is torch.float16"),
        (TABLE + ".shard_0.weight", torch.Tensor.byte, "shard_0.weight is torch.uint8"),
    ],
)
def test_a_damaged_table(checkpoint, tmp_path, name, change, cause):
    def damage(tensors):
        tensor = tensors.pop(name)
        tensors.update({name: change(tensor)} if change else {})

    with pytest.raises(BatchgenError, match=cause):
        start(rewritten(tiny.copy(checkpoint("qwen4-moe"), tmp_path), damage))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (dict(layer_types=["linear_attention"] * 3), "no attention layer"),
        (dict(indexer_compress_ratio=3, indexer_budget=6), "indexer_compress_ratio must divide 64"),
        (dict(indexer_kv_heads=2), "indexer_kv_heads"),
    ],
)
def test_settings_that_are_refused(checkpoint, tmp_path, changes, cause):
    stored = json.loads((checkpoint("qwen4") / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(stored | changes))
    with pytest.raises(BatchgenError, match=cause):
        read_model_config(ModelFiles(str(tmp_path)))


def test_a_backend_without_sparse_attention(checkpoint):
    with pytest.raises(BatchgenError, match="it has no sparse attention"):
        start(checkpoint("qwen4"), attention_backend="flash")


def test_a_transformers_that_is_too_old(checkpoint, monkeypatch):
    monkeypatch.setattr("batchgen.models.registry.CONFIG_MAPPING", {})
    with pytest.raises(BatchgenError, match=r"qwen4_text, which transformers .* does not know"):
        start(checkpoint("qwen4"))


@pytest.mark.parametrize("where", [SLOW_ON_CPU, harness.ON_GPU])
def test_no_further_from_float64_than_transformers(tmp_path, where, record_property):
    """With the usual budget. A near tie could part either from float64, so the median counts."""
    sizes = dict(hidden_size=256, num_attention_heads=2, num_key_value_heads=1, indexer_budget=2048)
    folder = tiny.save("qwen4-moe", tmp_path, max_position_embeddings=8192, **sizes)
    params = SamplingParams(max_tokens=32, ignore_eos=True, temperature=2, seed=0)
    [result], [ours] = generate_with_logits(start(folder, where), random_prompts([4000]), params)

    load = transformers.AutoModelForCausalLM.from_pretrained
    model = load(folder, dtype=torch.float32, experts_implementation="eager").to(where)
    with torch.backends.cudnn.flags(allow_tf32=False):
        theirs = harness.reference_logits(model, result)
    with harness.OnlyFloat64(model.double()):
        exact = harness.reference_logits(model, result)
    errors = [statistics.median(map(distance, found, exact)) for found in (ours, theirs)]
    record_property("ours and transformers", errors)
    assert errors[0] <= errors[1] < 1e-5, errors


def full_width(folder, shape, **changes):
    """Four layers, with a small table."""
    config = copy.deepcopy(SHAPES[shape])
    sizes = dict(num_hidden_layers=4, vocab_size=20000, ngram_vocab_size_base=100_000)
    config["text_config"] |= sizes | dict(eos_token_id=tiny.EOS) | changes
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "options"),
    [("qwen4-35b-a3b-fp8", {}), ("qwen4-35b-a3b", dict(dtype="bfloat16", deterministic=True))],
    ids=["float32", "bfloat16"],
)
def test_the_same_bits_at_full_width(tmp_path, shape, options):
    """The budget is lowered to suit the usual requests, and then long ones get the real one."""
    options = options | dict(load_format="dummy")
    folder = full_width(tmp_path, shape, indexer_budget=128)
    # A state is as large as 3,000 tokens. With less room, every batch would be pre-empted.
    assert invariance.broken_factors(folder, "cuda", kv_cache_tokens=2**18, **options) == []

    folder, options = full_width(tmp_path, shape), options | dict(kv_cache_tokens=65536)
    params = SamplingParams(max_tokens=40, ignore_eos=True)
    pairs = [(prompt, params) for prompt in random_prompts([5, 2030, 2051, 9001, 20000])]
    together, alone = (
        invariance.run(start(folder, "cuda", **options | changes), pairs)
        for changes in ({}, dict(max_num_seqs=1, max_num_batched_tokens=999, enforce_eager=True))
    )
    assert invariance.same(together, alone)


@pytest.mark.gpu
def test_the_table_takes_none_of_the_gpus_memory(checkpoint, tmp_path):
    folder = tiny.copy(checkpoint("qwen4-moe"), tmp_path, ngram_vocab_size_base=2**24)  # 4 GiB
    before = torch.cuda.memory_allocated()
    llm = start(folder, "cuda", load_format="dummy")
    assert torch.cuda.memory_allocated() - before < 2**30
    [result] = generate(llm, random_prompts([40]), SamplingParams(max_tokens=40, ignore_eos=True))
    assert result.error is None and engine_of(llm).runner.graphs.recorded


def test_the_benchmarks_shape():
    config = transformers.AutoConfig.for_model(**copy.deepcopy(SHAPES["qwen4-35b-a3b"]))
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config.get_text_config())
    table = model.model.layers[1].ple.ple_embedding.ngram_embedding.weight.numel()
    assert [round(count / 1e9) for count in (model.num_parameters() - table, table)] == [35, 41]
