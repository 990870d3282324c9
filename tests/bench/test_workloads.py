"""Published figures stay comparable only while the workloads stay the same."""

import pytest

from batchgen.bench.workloads import WORKLOADS, roofline_seconds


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
