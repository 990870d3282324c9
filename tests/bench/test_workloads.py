"""Published figures stay comparable only while the workloads stay the same."""

import copy

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from batchgen.bench import roofline
from batchgen.bench.speed import options_for
from batchgen.bench.workloads import SHAPES, WORKLOADS, BenchRequest
from batchgen.protocol.options import Options


def roofline_seconds(workload, items, dtype, **fp8):
    folder = options_for(workload.model, Options(model="")).model
    return roofline.roofline_seconds(folder, workload, items, dtype, "H100 80GB HBM3", **fp8)


@pytest.mark.parametrize(
    ("name", "tokens_out", "float32", "bfloat16"),
    [
        ("chat", 133966, 13820, 27681),
        ("large", 19610, 4805, 9633),
        ("fewshot", 145821, 52877, 113708),
    ],
)
def test_sizes_and_rooflines(name, tokens_out, float32, bfloat16):
    items = WORKLOADS[name].items()
    assert sum(item.output_tokens for item in items) == tokens_out
    for dtype, speed in (("float32", float32), ("bfloat16", bfloat16)):
        assert round(tokens_out / roofline_seconds(WORKLOADS[name], items, dtype)) == speed


@pytest.mark.parametrize(
    ("shape", "active"),  # the makers' round figures for the active parameters
    [("qwen3.5-35b-a3b-fp8", 3e9), ("glm-4.7-flash", 3e9), ("gpt-oss-20b", 3.6e9)],
)
def test_a_roofline_counts_only_the_experts_that_a_token_takes(shape, active):
    items = [BenchRequest({"prompt_token_ids": [0] * 200}, {"max_tokens": 1})]
    seconds = roofline_seconds(WORKLOADS["large"]._replace(model=shape), items, "bfloat16")
    assert seconds * 800e12 / 200 / 2 == pytest.approx(active, rel=0.2)


def test_an_fp8_cache_halves_the_time_to_read_it():
    items = [BenchRequest({"prompt_token_ids": [0] * 1000}, {"max_tokens": 2})]
    wide, narrow = (
        roofline_seconds(WORKLOADS["chat"], items, "bfloat16", fp8_cache=is_fp8)
        for is_fp8 in (False, True)
    )
    numbers = 1001 * 28 * 2 * 8 * 128  # keys and values in each of Qwen3-0.6B's layers
    assert wide - narrow == pytest.approx(numbers / 3.1e12)


def test_a_prompts_roofline_is_the_arithmetic_that_pytorch_counts():
    workload, length, peak_flops = WORKLOADS["chat"], 8000, 800e12
    config = transformers.AutoConfig.for_model(**SHAPES[workload.model])
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
        model(torch.zeros(1, length, dtype=torch.int64), logits_to_keep=1)
    counts = counter.get_flop_counts()["Global"]
    linear = counts[torch.ops.aten.mm]
    attention = counts[torch.ops.aten.bmm] / 2  # Eager attention also computes the masked half.

    items = [BenchRequest({"prompt_token_ids": [0] * length}, {"max_tokens": 1})]
    seconds = roofline_seconds(workload, items, "bfloat16")
    assert seconds * peak_flops == pytest.approx(linear + attention, rel=1e-6)


@pytest.mark.parametrize(
    ("name", "count", "prompts", "outputs", "params"),
    [
        ("label", 12000, (190, 230), (1, 4), dict(temperature=0, logprobs=5)),
        ("long", 8, (10000, 30000), (64, 64), {}),
        ("reason", 16, (100, 200), (512, 1536), dict(n=16, top_p=0.95, top_k=20)),
        ("score", 128, (1024, 1024), (1, 1), dict(prompt_logprobs=1)),
    ],
)
def test_the_documented_sizes(name, count, prompts, outputs, params):
    items = WORKLOADS[name].items()
    assert len(items) == count
    for item in items:
        assert prompts[0] <= len(item.prompt["prompt_token_ids"]) <= prompts[1]
        assert outputs[0] <= item.params["max_tokens"] <= outputs[1]
        assert item.params.items() >= (params | dict(ignore_eos=True)).items()
    openings = {tuple(item.prompt["prompt_token_ids"][:170]) for item in items}
    assert len(openings) == (1 if name == "label" else count)


def test_sampled_asks_every_question():
    items = WORKLOADS["sampled"].items()
    questions = [item.prompt["messages"][0]["content"] for item in items]
    assert len(set(questions)) == len(items) == 1319 and questions[0].startswith("Janet")
    assert {item.output_tokens for item in items} == {4 * 256}


@pytest.mark.parametrize(
    ("shape", "billions"),
    [("qwen3.5-9b", 9), ("qwen3.5-27b", 27), ("qwen3.5-35b-a3b", 35), ("gemma-4-26b-a4b", 25)],
)
def test_a_shape_has_the_size_of_its_models_text(shape, billions):
    config = transformers.AutoConfig.for_model(**copy.deepcopy(SHAPES[shape]))
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config.get_text_config())
    assert round(model.num_parameters() / 1e9) == billions
