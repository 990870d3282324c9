"""Any mix of requests gives what each gives alone, though slots and pages keep changing hands."""

import dataclasses
import random
from unittest import mock

import pytest

import harness
from batchgen import SamplingParams
from harness import assert_balanced, engine_of, generate, random_prompts, start

SETTINGS = dict(
    n=[2, 3],
    top_k=[5],
    top_p=[0.7],
    min_tokens=[1],
    repetition_penalty=[1.5],
    frequency_penalty=[0.7, -0.3],
    presence_penalty=[1],
    logit_bias=[{7: 5}],
    logprobs=[0, 3],
    prompt_logprobs=[0, 2],
    stop=[["a"], ["e", "ab "]],
    stop_token_ids=[list(range(20, 40))],
    allowed_token_ids=[list(range(250, 285))],
    structured_outputs=[{"regex": "[a-e]{5,40}"}, {"choice": ["abc", "ddd"]}],
)
KINDS = ["gemma3", "qwen3.5"]  # with a window, and with recurrent layers
SCORED = [dict(score_choices=["x", "yes", "yet", "no"]), dict(score_continuation=[5, 6, 7])]


def random_params(rng):
    if rng.random() < 0.15:
        return SamplingParams(**rng.choice(SCORED))
    values = {name: rng.choice(some) for name, some in SETTINGS.items() if rng.random() < 0.25}
    if "structured_outputs" in values:
        values |= dict(min_tokens=None, allowed_token_ids=None)
    values |= dict(max_tokens=rng.choice([1, 9, 40]), temperature=rng.choice([0, 1, 1]))
    return SamplingParams(seed=rng.randrange(99), **values)


def outcomes(llm, prompts, params):
    return [dataclasses.replace(result, id=0) for result in generate(llm, prompts, params)]


def with_guess(rng, params, result):
    if not result.outputs or rng.random() < 0.4:
        return params
    draft = [token if rng.random() < 0.9 else 5 for token in result.outputs[-1].token_ids]
    return dataclasses.replace(params, prediction=draft)


@pytest.mark.parametrize("where", ["cpu", harness.ON_GPU])
@pytest.mark.parametrize("seeds", [2, pytest.param(30, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "name", ["qwen3", *(pytest.param(n, marks=pytest.mark.slow) for n in KINDS)]
)
def test_a_crowded_cache_and_guesses_change_nothing(checkpoint, name, where, seeds):
    plain = dict(max_num_seqs=1, enable_prefix_caching=False, speculate=False)
    alone = start(checkpoint(name), where, **plain)
    page, preemptions = engine_of(alone).runner.page_size, 0
    for seed in range(seeds):
        rng, (stem,) = random.Random(seed), random_prompts([2 * page], seed)
        prompts = [
            stem[: rng.choice([1, page // 2, page - 3, page - 1, page, 2 * page - 4])] + tail
            for tail in random_prompts(rng.choices([0, 1, 3], k=10), seed + 1)
        ]
        params = [random_params(rng) for _ in prompts]
        expected = outcomes(alone, prompts, params)
        params = [with_guess(rng, *pair) for pair in zip(params, expected, strict=True)]
        crowded = start(
            checkpoint(name),
            where,
            kv_cache_tokens=max(128, 4 * page),
            max_num_seqs=8,
            max_num_batched_tokens=rng.choice([9, 40, 512]),
            enable_prefix_caching=seed % 3 != 1,
        )
        scheduler = engine_of(crowded).scheduler
        never_learns = mock.PropertyMock(return_value=0)
        with mock.patch.object(type(scheduler), "horizon", never_learns, create=True):
            found = outcomes(crowded, prompts, params)
        assert found == expected, seed
        assert not any(result.error for result in found)
        assert_balanced(scheduler)
        preemptions += scheduler.preemptions
    assert preemptions > (seeds if name == "qwen3" else 0)  # The others hold less.


@pytest.mark.parametrize("where", ["cpu", harness.ON_GPU])
def test_the_memory_is_divided_anew_for_other_lengths(checkpoint, where):
    """On a GPU, the graphs of the first job refer to the old places."""
    llm = start(checkpoint("gemma3"), where, kv_cache_tokens=1024, speculate=False)
    roomy = start(checkpoint("gemma3"), where)
    params, divisions = SamplingParams(max_tokens=22, ignore_eos=True), []
    for lengths in ([9] * 16, [600] * 3):
        prompts = random_prompts(lengths)
        assert outcomes(llm, prompts, params) == outcomes(roomy, prompts, params)
        divisions.append(engine_of(llm).scheduler.kv_cache)
    assert divisions[0].capacities[0] < divisions[1].capacities[0]
    assert [len(division.tables) for division in divisions] == [1, 2]
