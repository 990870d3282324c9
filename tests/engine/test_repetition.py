"""Outputs with no `max_tokens`: what ends them, and what does not."""

import random
from array import array

import pytest

import tiny
from batchgen import SamplingParams
from batchgen.engine.stop_checker import tokens_until_loop
from harness import generate, start

QUESTION = [{"role": "user", "content": "hi"}]


def is_loop(tokens):
    last = tokens[-1024:]
    return any(last[cycle:] == last[:-cycle] for cycle in range(1, 129))


@pytest.mark.parametrize("cycle", [1, 7, 128, 129])
def test_the_checks_stop_at_the_first_token_that_completes_a_loop(cycle):
    generator = random.Random(cycle)
    tokens = generator.choices(range(9), k=700) + generator.sample(range(999), cycle) * 1100
    length = 1024
    while length < 2000 and (remaining := tokens_until_loop(array("i", tokens[:length]))):
        length += remaining
    first = next((n for n in range(1024, 2000) if is_loop(tokens[:n])), 2000)
    assert min(length, 2000) == first and (first < 2000) == (cycle <= 128)


@pytest.fixture(scope="module")
def folder(checkpoint, tmp_path_factory):
    return tiny.copy(checkpoint(), tmp_path_factory.mktemp("long"), max_position_embeddings=1200)


def ending(result):
    return result.outputs[0].finish_reason, result.usage.completion_tokens


def test_a_conversation_runs_until_a_loop_unless_it_has_a_limit(folder):
    stuck = dict(logit_bias={50: 100})
    params = [SamplingParams(**stuck), SamplingParams(**stuck, max_tokens=1030)]
    results = generate(start(folder), [QUESTION, QUESTION, "hi"], [*params, params[0]])
    assert [*map(ending, results)] == [("repetition", 1024), ("length", 1030), ("length", 256)]


def test_a_loop_does_not_end_an_output_before_min_tokens(folder):
    params = SamplingParams(logit_bias={50: 100}, min_tokens=1040)
    [result] = generate(start(folder), [QUESTION], params)
    assert ending(result) == ("repetition", 1040)


def test_a_conversation_runs_to_the_end_of_the_context(folder):
    llm = start(folder, max_model_len=320)
    [result] = generate(llm, [QUESTION], SamplingParams(ignore_eos=True))
    assert ending(result) == ("length", 320 - result.usage.prompt_tokens)
    assert result.usage.completion_tokens > 256
