"""`--gpu-memory-utilization` is a ceiling on all that the engine holds."""

import json

import pytest
import torch

import tiny
from batchgen import SamplingParams
from batchgen.bench.workloads import SHAPES
from batchgen.engine import memory
from batchgen.engine.config import decide
from batchgen.platforms.cpu import CpuPlatform
from batchgen.platforms.cuda import CudaPlatform
from batchgen.protocol.options import Options
from batchgen.runner import penalties
from harness import engine_of, generate, random_prompts, start

PENALISED = dict(repetition_penalty=1.3, frequency_penalty=0.5, ignore_eos=True)


def test_the_penalties_state_is_in_the_plan(checkpoint, tmp_path, monkeypatch):
    """A longer context takes from the cache exactly what it adds to the histories."""
    monkeypatch.setattr(CpuPlatform, "spare_bytes", lambda *_: 350_000_000)
    folder, held = tiny.copy(checkpoint(), tmp_path, max_position_embeddings=2**17), []
    for context in (2**15, 2**17):
        options = dict(max_model_len=context, max_num_seqs=16, max_num_batched_tokens=64)
        llm = start(folder, kv_cache_tokens=None, **options)
        generate(llm, [[5, 6]], SamplingParams(max_tokens=2, **PENALISED))
        runner = engine_of(llm).runner
        state = [x for x in vars(runner.sampler._penalties).values() if torch.is_tensor(x)]
        held.append(runner.kv_cache.nbytes + sum(x.nbytes for x in state))
    assert held[0] == held[1] < 350_000_000


def test_penalties_in_slices_up_to_the_end_of_the_context(checkpoint, monkeypatch):
    prompts = [[*range(3, 3 + length)] for length in (1, 9, 30, 39)]
    params = SamplingParams(max_tokens=40, return_token_ids=True, **PENALISED)

    def tokens():
        results = generate(start(checkpoint(), max_model_len=40), prompts, params)
        return [result.outputs[0].token_ids for result in results]

    whole = tokens()
    assert [len(own) for own in whole] == [39, 31, 10, 1]
    monkeypatch.setattr(penalties, "_MAX_SLICE_ENTRIES", 50)
    assert tokens() == whole


@pytest.mark.parametrize(
    ("shape", "weights", "tokens"), [("qwen3-0.6b", 1.2e9, 16384), ("qwen3-8b", 16.4e9, 8192)]
)
def test_only_a_small_model_gets_doubled_steps_on_an_h100(
    tmp_path, monkeypatch, shape, weights, tokens
):
    (tmp_path / "config.json").write_text(json.dumps(SHAPES[shape]))
    options = Options(model=str(tmp_path), device="cpu", dtype="bfloat16", load_format="dummy")
    config = decide(options)
    for name in ("max_num_seqs", "max_num_batched_tokens"):
        monkeypatch.setattr(config.platform, name, getattr(CudaPlatform, name))
    monkeypatch.setattr(memory, "_can_record", lambda config: True)
    spare = int(85e9 * options.gpu_memory_utilization - weights) - 2**30
    monkeypatch.setattr(config.platform, "spare_bytes", lambda *_: spare)
    plan = memory.plan_memory(config, int(weights), int(weights), offloader=None)
    assert plan.max_num_batched_tokens == tokens


@pytest.mark.gpu
def test_the_allocator_stays_under_the_ceiling(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SHAPES["qwen3-0.6b"]))
    options = dict(load_format="dummy", kv_cache_tokens=None, max_num_seqs=None)
    torch.cuda.empty_cache()
    others = torch.cuda.memory_reserved()
    llm = start(tmp_path, "cuda", gpu_memory_utilization=0.3, **options)
    torch.cuda.reset_peak_memory_stats()
    prompts = random_prompts([1 + 37 * i % 900 for i in range(2000)], vocabulary=151936)
    results = generate(llm, prompts, SamplingParams(max_tokens=60, logprobs=2, **PENALISED))
    assert not any(result.error for result in results)
    assert torch.cuda.max_memory_reserved() - others <= 0.3 * torch.cuda.mem_get_info()[1]
    assert torch.cuda.get_per_process_memory_fraction() == 1
