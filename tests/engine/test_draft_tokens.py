"""Guessed tokens change no byte, and save steps when they are right."""

import random
from dataclasses import replace
from unittest import mock

import pytest

import harness
from batchgen import SamplingParams
from batchgen.runner.ngram_proposer import DraftCosts
from harness import assert_balanced, engine_of, generate, random_prompts, start

STYLES = [
    dict(temperature=0),
    dict(temperature=1, top_p=0.9, n=2),
    dict(temperature=1, repetition_penalty=1.3, frequency_penalty=0.5, logit_bias={9: 2}),
    dict(temperature=1, structured_outputs={"regex": "[a-e]{20,40}"}, ignore_eos=False),
    dict(temperature=1, stop=["a", "e"], min_tokens=12, ignore_eos=False),
]


def partly_wrong(rng, tokens):
    """One token is changed, one is lost and one is added."""
    tokens = list(tokens)
    tokens[rng.randrange(len(tokens))] = 5
    tokens.insert(rng.randrange(len(tokens)), 6)
    del tokens[rng.randrange(len(tokens))]
    return tokens


DRAFTS = {
    "perfect": lambda rng, tokens: tokens,
    "partly wrong": partly_wrong,
    "random": lambda rng, tokens: rng.choices(range(3, 280), k=len(tokens)),
}


def counts(llm, prompts, params):
    """The results, and how many tokens were guessed and accepted."""
    stats = engine_of(llm).stats
    stats.draft_tokens = stats.accepted_draft_tokens = 0
    results = [replace(result, id=0) for result in generate(llm, prompts, params)]
    return results, stats.draft_tokens, stats.accepted_draft_tokens


@pytest.mark.parametrize(
    "where", ["cpu", pytest.param("cpu, a step ahead", marks=pytest.mark.slow), harness.ON_GPU]
)
@pytest.mark.parametrize("name", ["qwen3", "gemma3", "qwen3.5"])
def test_no_draft_changes_a_byte(checkpoint, name, where):
    device, rng = where.split(",")[0], random.Random(0)
    prompts = random_prompts([1, 60, 130, 20, 50])
    common = dict(max_tokens=300 if device == "cuda" else 40, logprobs=2, ignore_eos=True, seed=1)
    params = [SamplingParams(**common | style) for style in STYLES]
    expected, guessed, _ = counts(start(checkpoint(name), device, speculate=False), prompts, params)
    assert not guessed and not any(result.error for result in expected)
    outputs = [result.outputs[0].token_ids for result in expected]

    llm, shares = start(checkpoint(name), device), {}
    if "ahead" in where:
        engine_of(llm)._draft_costs = DraftCosts.on_gpu(0)
    for kind, draft in DRAFTS.items():
        engine_of(llm).reset()
        own = [replace(p, prediction=draft(rng, x)) for p, x in zip(params, outputs, strict=True)]
        found, guessed, accepted = counts(llm, prompts, own)
        assert found == expected, kind
        assert guessed > 0
        assert_balanced(engine_of(llm).scheduler)
        shares[kind] = accepted / sum(map(len, outputs))
    assert shares["perfect"] > 0.75 and shares["partly wrong"] > 0.3


def steps(llm, prompt, **params):
    """A sampled output, which hardly repeats itself, and the steps that it took."""
    params = SamplingParams(temperature=1, seed=0, max_tokens=200, ignore_eos=True, **params)
    runner = engine_of(llm).runner
    with mock.patch.object(runner, "launch", wraps=runner.launch) as launch:
        [result], guessed, _ = counts(llm, [prompt], params)
    return result.outputs[0].token_ids, launch.call_count, guessed


def test_guesses_grow_find_their_place_again_and_give_up(checkpoint):
    llm, rng = start(checkpoint()), random.Random(0)
    output, plain, guessed = steps(llm, [4, 5])
    assert (plain, guessed) == (200, 0)
    assert steps(llm, [4, 5], prediction=output)[1] == 4  # guesses of 16, 32, 64 and the rest

    rewritten = output[:50] + [7] * 30 + output[53:120] + output[125:]
    found, taken, _ = steps(llm, [4, 5], prediction=rewritten)
    assert found == output and taken < 35
    assert steps(llm, [4, 5], prediction=DRAFTS["random"](rng, output))[1:] == (200, 16)


def test_repeated_text_is_guessed_wherever_the_same_bytes_are_promised(checkpoint, no_cpu_kernels):
    params = SamplingParams(max_tokens=80, allowed_token_ids=[9])

    def run(**options):
        return counts(start(checkpoint(), **options), [[4, 5]], params)

    expected, guessed, _ = run(speculate=False)
    found, _, accepted = run()
    assert found == expected and not guessed and accepted > 40
    assert run(dtype="bfloat16")[1] == 0
    assert run(dtype="bfloat16", speculate=True)[1] > 0


def test_more_guessed_rows_than_a_step_has_logits_for(checkpoint):
    llm, prompts = start(checkpoint(), max_num_seqs=8), random_prompts([3] * 8)
    params = SamplingParams(temperature=1, seed=0, max_tokens=50, logprobs=0, ignore_eos=True)
    expected = generate(llm, prompts, params)
    own = [replace(params, prediction=result.outputs[0].token_ids) for result in expected]
    model = engine_of(llm).runner.model
    with mock.patch.object(model, "compute_logits", wraps=model.compute_logits) as logits:
        found, _, accepted = counts(llm, prompts, own)
    assert [result.outputs for result in found] == [result.outputs for result in expected]
    assert accepted == 8 * 48 and max(len(call.args[0]) for call in logits.call_args_list) == 64


@pytest.mark.slow
@pytest.mark.parametrize("where", [harness.INTERPRETED])
def test_guesses_through_the_kernels_and_graphs(checkpoint, where):
    llm, params = start(checkpoint("mistral"), where), SamplingParams(max_tokens=7, ignore_eos=True)
    [expected] = generate(start(checkpoint("mistral")), [[4, 5, 6]], params)
    own = replace(params, prediction=[*expected.outputs[0].token_ids[:4], 9, 9])
    [found], _, accepted = counts(llm, [[4, 5, 6]], own)
    assert found.outputs == expected.outputs and accepted == 4
