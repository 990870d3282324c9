"""The engine at its limits, and the Python interface."""

import gc
import itertools
import math
from unittest import mock

import numpy as np
import pytest
import torch

import batchgen
import harness
import tiny
from batchgen import LLM, BatchgenError, SamplingParams
from batchgen.platforms.cpu import CpuPlatform
from harness import assert_balanced, engine_of, generate, random_prompts, start, tokens_of

EVERYWHERE = pytest.mark.parametrize("where", ["cpu", harness.ON_GPU])
TEN = SamplingParams(max_tokens=10, ignore_eos=True)


@EVERYWHERE
def test_a_prompt_of_exactly_one_page_twice(checkpoint, where):
    first, second = tokens_of(generate(start(checkpoint(), where), random_prompts([64]) * 2, TEN))
    assert first == second and len(first[0]) == 10


@pytest.mark.parametrize("where", [harness.INTERPRETED, harness.ON_GPU])
@pytest.mark.parametrize("name", ["qwen3", pytest.param("deepseek-v3", marks=pytest.mark.slow)])
def test_a_graph_of_mixed_steps_also_serves_prefill_and_decoding_alone(tmp_path, name, where):
    folder = tiny.save(name, tmp_path, num_hidden_layers=1)
    llm = start(folder, where, max_num_seqs=2, max_num_batched_tokens=8, speculate=False)
    graphs, prompts = engine_of(llm).runner.graphs, random_prompts([2, 19, 3])
    graphs._seen.clear()  # The warm-up has had a step of each kind alone.
    reference = harness.reference_model(folder)
    params = SamplingParams(max_tokens=3, ignore_eos=True)
    for jobs in (prompts[:2], prompts[2:]):
        results, logits = harness.generate_with_logits(llm, jobs, params)
        wanted = [harness.reference_logits(reference, result) for result in results]
        assert harness.distance(torch.cat(logits), torch.cat(wanted)) < 1e-5
    assert len(graphs.recorded) == 1 and len(graphs._borrowings) == 2


@EVERYWHERE
def test_a_pool_full_of_nan_with_a_window_and_a_cached_prefix(checkpoint, tmp_path, where):
    folder = tiny.copy(checkpoint("mistral"), tmp_path, sliding_window=8)
    llm, reference = start(folder, where), harness.reference_model(folder)
    with torch.inference_mode():
        for cache in engine_of(llm).runner.kv_cache.layers:
            cache.fill_(math.nan)
    for _ in range(2):
        results, logits = harness.generate_with_logits(llm, random_prompts([40, 100]), TEN)
        for result, found in zip(results, logits, strict=True):
            assert harness.distance(found, harness.reference_logits(reference, result)) < 1e-5
    # The first prompt copies its part of a page, and the second shares its full one. Whether the
    # second can copy its own end too depends on which page the first was given.
    assert engine_of(llm).scheduler.cached_tokens in (39 + 64, 39 + 99)


@EVERYWHERE
def test_a_request_larger_than_the_pool_fails_alone(checkpoint, where):
    llm = start(checkpoint(), where, kv_cache_tokens=128)
    results = generate(llm, random_prompts([129, 5, 125, 119]), TEN)
    assert [r.error and r.error.code for r in results] == ["out_of_memory", None] * 2
    assert "--kv-cache-tokens" in results[0].error.message


@pytest.mark.parametrize("caching", [True, False])
def test_samples_share_their_prompts_pages(checkpoint, caching):
    llm = start(checkpoint(), enable_prefix_caching=caching)
    generate(llm, random_prompts([650]), SamplingParams(max_tokens=5, n=8, temperature=1))
    assert engine_of(llm).scheduler.kv_cache.pools[0].touched == 10 + 8


def test_a_long_context_need_not_fit(checkpoint, tmp_path, monkeypatch):
    folder = tiny.copy(checkpoint(), tmp_path, max_position_embeddings=131072)
    monkeypatch.setattr(CpuPlatform, "spare_bytes", lambda *_: 340_000_000)
    llm = start(folder, kv_cache_tokens=None)
    assert engine_of(llm).config.cache.tokens < 131072
    assert generate(llm, "abc", SamplingParams(max_tokens=10**6, stop_token_ids=[*range(291)]))[
        0
    ].usage
    monkeypatch.setattr(CpuPlatform, "spare_bytes", lambda *_: 1_000_000)
    with pytest.raises(BatchgenError, match="no memory is left for the KV cache"):
        start(folder, kv_cache_tokens=None)


def test_the_context_bounds_prompt_and_output(checkpoint):
    results = generate(start(checkpoint(), max_model_len=20), random_prompts([15, 19, 20]), TEN)
    assert [r.usage and r.usage.completion_tokens for r in results] == [5, 1, None]
    assert results[2].error.code == "prompt_too_long"
    with pytest.raises(BatchgenError, match="context of 1,024"):
        start(checkpoint(), max_model_len=1025)


@pytest.mark.parametrize("where", ["cpu", harness.INTERPRETED, harness.ON_GPU])
def test_an_overflow_fails_its_own_line(tmp_path, where):
    model = tiny.model("qwen3")
    model.model.embed_tokens.weight.data[7] = 1e6
    model.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    params = SamplingParams(max_tokens=2, temperature=1, top_k=5, logit_bias={7: -100})
    bad, good = generate(start(tmp_path, where, dtype="float16"), [[5, 7, 6], [5, 6]], params)
    assert bad.error.code == "overflow" and "--dtype float32" in bad.error.message
    assert good.error is None
    assert generate(start(tmp_path), [5, 7, 6], params)[0].error is None


@EVERYWHERE
@pytest.mark.parametrize("ambient", [torch.float64, torch.bfloat16], ids=str)
def test_the_callers_torch_state_neither_matters_nor_changes(checkpoint, where, ambient):
    def logits():
        return harness.generate_with_logits(start(checkpoint(), where), [[5, 6, 7]], TEN)[1][0]

    plain, random_state = logits(), torch.get_rng_state()
    torch.set_default_dtype(ambient)
    try:
        with torch.autocast(where, torch.bfloat16):
            assert torch.equal(logits(), plain)
        assert torch.get_default_dtype() == ambient
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.is_grad_enabled() and torch.equal(torch.get_rng_state(), random_state)


def test_lowered_precision_is_refused(checkpoint):
    llm = start(checkpoint())
    torch.set_float32_matmul_precision("medium")
    try:
        with pytest.raises(BatchgenError, match="would not be float32"):
            generate(llm, "a", TEN)
    finally:
        torch.set_float32_matmul_precision("highest")


def test_forms_of_prompts(checkpoint):
    llm, message = start(checkpoint()), {"role": "user", "content": "ab"}
    ids = generate(llm, "ab", TEN)[0].prompt_token_ids
    forms = [
        ["ab"],
        ids,
        [ids],
        {"prompt_token_ids": ids},
        iter([{"prompt": "ab"}]),
        np.array([ids]),
    ]
    assert next(llm.stream(ids, SamplingParams(max_tokens=np.int64(1)))).prompt_token_ids == ids
    assert [generate(llm, form, TEN)[0].prompt_token_ids for form in forms] == [ids] * len(forms)
    chats = llm.chat([message], TEN) + llm.chat([[message], [message]], [TEN, TEN], use_tqdm=False)
    assert tokens_of(chats) == tokens_of(generate(llm, {"messages": [message]}, TEN)) * 3
    assert generate(llm, [], TEN) == []
    bad = generate(llm, ["", None, [1.5], [999], {"prompt": "a", "n": 2}], TEN)
    assert all(result.error and not result.outputs for result in bad)
    with pytest.raises(ValueError, match="2 prompts but 1 SamplingParams"):
        generate(llm, ["a", "b"], [TEN])
    exported = {"BatchgenError", "LLM", "Result", "SamplingParams", "StructuredOutputsParams"}
    assert set(batchgen.__all__) == exported


def test_a_stream_reads_lazily_and_can_be_left(checkpoint):
    llm, source = start(checkpoint(), max_num_seqs=4), itertools.count()
    stream = llm.stream(([5 + index % 100] for index in source), TEN)
    first = list(itertools.islice(stream, 6))
    assert next(source) < 100
    assert tokens_of(generate(llm, [[5]], TEN)) == tokens_of(first[:1])  # while the stream is open
    assert tokens_of(itertools.islice(stream, 99))[-6:] == tokens_of(first)
    held = engine_of(llm).scheduler
    unfinished = harness.unfinished(held)
    stream.close()  # The collector can do this at any moment, so it must not touch the scheduler.
    assert harness.unfinished(held) == unfinished != []
    generate(llm, [[5]], TEN)
    assert not held.running
    assert_balanced(held)


def test_an_interrupted_step_leaves_no_false_prefix(checkpoint):
    llm, prompts = start(checkpoint()), random_prompts([200])
    interrupt = mock.patch.object(engine_of(llm).runner, "launch", side_effect=KeyboardInterrupt)
    with interrupt, pytest.raises(KeyboardInterrupt):
        generate(llm, prompts, TEN)
    fresh = generate(start(checkpoint()), prompts, TEN)
    assert tokens_of(generate(llm, prompts, TEN)) == tokens_of(fresh)


def test_dummy_weights_need_only_a_config(checkpoint, tmp_path):
    (tmp_path / "config.json").write_text((checkpoint() / "config.json").read_text())
    tokens, text = generate(LLM(tmp_path, load_format="dummy", device="cpu"), [[5], "a"], TEN)
    assert tokens.outputs[0].text is None and len(tokens.outputs[0].token_ids) == 10
    assert "--tokenizer" in text.error.message


def test_steps_shrink_to_leave_room_for_a_cache(checkpoint, monkeypatch):
    def limits(spare, **options):
        monkeypatch.setattr("batchgen.platforms.cpu.CpuPlatform.spare_bytes", lambda *_: spare)
        llm = start(checkpoint(), **dict(kv_cache_tokens=None, max_num_seqs=None) | options)
        (result,) = generate(llm, random_prompts([1000]), TEN)  # It nearly fills the context.
        assert result.usage.completion_tokens == 10
        return engine_of(llm).config.max_num_batched_tokens, engine_of(llm).config.max_num_seqs

    usual_tokens, usual_sequences = limits(2**32)
    tokens, sequences = limits(2**29)
    assert tokens < usual_tokens and sequences < usual_sequences
    assert limits(2**29, max_num_batched_tokens=500) == (500, sequences)


@pytest.mark.parametrize("has_frozen", [False, True])
def test_many_results_skip_the_young_generations(checkpoint, monkeypatch, has_frozen):
    monkeypatch.setattr("batchgen.platforms.garbage._WORTH_MOVING", 500)
    llm = start(checkpoint())
    gc.collect()  # Start the count of new objects at zero.
    if has_frozen:
        gc.freeze()
    try:
        params = SamplingParams(max_tokens=1, prompt_logprobs=100)
        results = generate(llm, [[5] * 400] * 3, params)
        assert [len(result.prompt_logprobs) for result in results] == [400] * 3
        assert (gc.get_freeze_count() > 1000) == has_frozen
        assert has_frozen or any(x is results[0] for x in gc.get_objects(generation=2))
    finally:
        gc.unfreeze()


def test_a_job_leaves_the_garbage_collector_as_it_was(checkpoint):
    gc.collect()  # An earlier test may have left a stream open.
    gc.set_threshold(700)
    llm, usual = start(checkpoint()), gc.get_threshold()
    first, second = llm.stream(["a"] * 2, TEN), llm.stream(["b"] * 2, TEN)
    assert next(first).outputs and next(second).outputs
    assert gc.get_threshold() != usual
    first.close(), second.close()
    assert gc.get_threshold() == usual
