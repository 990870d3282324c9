"""Sampling against transformers' logits processors, and the GPU's kernel against the host's."""

import math

import numpy as np
import pytest
import torch
import transformers
from scipy import stats

import harness
from batchgen import SamplingParams
from batchgen.ops.torch_ops import TorchOps
from harness import generate, generate_with_logits, random_prompts, start, tokens_of

SETTINGS = [  # temperature, min-p, top-k, top-p
    (1.0, 0, 0, 1),
    (0.5, 0, 0, 1),
    (1.5, 0.1, 0, 1),
    (1.0, 0, 7, 1),
    (0.8, 0, 0, 0.7),
    (2.0, 0.02, 20, 0.9),
]
HOST = TorchOps(torch.float32, torch.device("cpu"), False)


def intended(logits, temperature, min_p, top_k, top_p):
    scores = logits.double()[None] / temperature
    scores = transformers.MinPLogitsWarper(min_p)(None, scores)
    scores = transformers.TopKLogitsWarper(top_k or len(logits))(None, scores)
    return transformers.TopPLogitsWarper(top_p)(None, scores)[0].softmax(0).numpy()


def assert_fits(tokens, probabilities):
    counts, expected = (
        np.bincount(tokens, minlength=len(probabilities)),
        probabilities * len(tokens),
    )
    assert not counts[expected == 0].any()
    common, rare = expected >= 5, (expected > 0) & (expected < 5)
    cells = [[*x[common], *([x[rare].sum()] if rare.any() else [])] for x in (counts, expected)]
    assert stats.chisquare(*cells).pvalue > 1e-3


def params_for(settings):
    return torch.tensor([(t, math.log(m) if m else -math.inf, k, p) for t, m, k, p in settings])


def kernel_sample(device, logits, params, noise):
    from batchgen_kernels.sampling import sample

    return sample(logits.to(device), params.to(device), noise.to(device), True).cpu()


@pytest.mark.parametrize("where", ["cpu", harness.ON_GPU])
@pytest.mark.parametrize("varied", ["seed", pytest.param("position", marks=pytest.mark.slow)])
def test_frequencies_in_one_mixed_batch(where, varied):
    draws = 4000 if where == "cpu" else 30000
    logits = 2 * torch.randn(60, generator=torch.Generator().manual_seed(0))
    params = params_for(SETTINGS).repeat(draws, 1)
    noise = torch.full((len(params), 2), 7)
    noise[:, int(varied == "position")] = torch.arange(len(params))
    batch = (logits.repeat(len(params), 1), params, noise)
    tokens = HOST.sample(*batch, True) if where == "cpu" else kernel_sample(where, *batch)
    for index, settings in enumerate(SETTINGS):
        assert_fits(tokens[index :: len(SETTINGS)].numpy(), intended(logits, *settings))


def test_the_kernel_draws_what_the_host_draws(kernel_device):
    repeats, vocabulary = (40, 151936) if kernel_device.type == "cuda" else (3, 5001)
    generator = torch.Generator().manual_seed(0)
    params = params_for([*SETTINGS, (0, 0, 0, 1), (1, 1, 0, 1), (1, 0, 10**9, 0)]).repeat(
        repeats, 1
    )
    logits = 4 * torch.randn(len(params), vocabulary, generator=generator)
    logits[:, ::7] = -math.inf
    noise = torch.randint(-(2**63), 2**63 - 1, (len(params), 2), generator=generator)
    noise[:, 1] %= 100000
    drawn = kernel_sample(kernel_device, logits, params, noise)
    assert torch.equal(drawn, HOST.sample(logits, params, noise, True))


def test_16_bit_logits_draw_what_their_float32_copy_draws(kernel_device):
    generator = torch.Generator().manual_seed(0)
    logits = (4 * torch.randn(len(SETTINGS), 3000, generator=generator)).bfloat16()
    rest = params_for(SETTINGS), torch.randint(1000, (len(logits), 2), generator=generator)
    drawn = kernel_sample(kernel_device, logits, *rest)
    assert torch.equal(drawn, HOST.sample(logits.float(), *rest, True))


@pytest.mark.parametrize("where", ["cpu", harness.ON_GPU])
def test_in_16_bits_a_plain_draw_is_the_same_beside_rows_that_need_float32(checkpoint, where):
    llm = start(checkpoint(), where, dtype="bfloat16", deterministic=True)
    common = dict(max_tokens=8, temperature=1, seed=3, logprobs=2, ignore_eos=True)
    cases = [{}, dict(top_p=0.8), dict(repetition_penalty=1.3), dict(logit_bias={9: 0.01})]
    params = [SamplingParams(**common, **case) for case in cases]
    prompts = random_prompts([5] * len(cases))
    alone = [generate(llm, [prompt], one)[0] for prompt, one in zip(prompts, params, strict=True)]
    assert [r.outputs for r in generate(llm, prompts, params)] == [r.outputs for r in alone]


def test_nothing_is_drawn_from_an_overflow(kernel_device):
    logits = torch.randn(8, 5000, generator=torch.Generator().manual_seed(0))
    logits[0::4, 4500], logits[1::4, 3], logits[2::4] = math.nan, math.inf, -math.inf
    params = params_for([(0, 0, 0, 1)] * 4 + [(1, 0.01, 50, 0.9)] * 4)
    batch = (logits, params, torch.zeros(8, 2, dtype=torch.int64))
    for tokens in (HOST.sample(*batch, True), kernel_sample(kernel_device, *batch)):
        assert (tokens < 0).tolist() == [True, True, True, False] * 2


@pytest.mark.parametrize("where", ["cpu", harness.ON_GPU])
@pytest.mark.parametrize("how", ["equal prompts", "n"])
def test_samples_of_one_prompt_fit_the_model(checkpoint, where, how):
    prompt, count = [5, 6, 7], 1500
    copies, n, seed = (count, 1, None) if how == "equal prompts" else (1, count, 11)
    params = SamplingParams(max_tokens=1, temperature=0.7, top_k=12, n=n, seed=seed)
    results = generate(start(checkpoint(), where), [prompt] * copies, params)
    logits = harness.reference_logits(harness.reference_model(checkpoint()), results[0])[0, :291]
    assert_fits(np.ravel(tokens_of(results)), intended(logits, 0.7, 0, 12, 1))


@pytest.mark.parametrize("where", ["cpu", harness.ON_GPU])
def test_bias_then_penalties(checkpoint, where):
    """Replays each greedy choice from the raw logits. The newest token counts, though in flight."""
    cases = [
        dict(repetition_penalty=1.6),
        dict(),
        dict(frequency_penalty=0.7),
        dict(presence_penalty=-1.5, repetition_penalty=0.9),
        dict(logit_bias={9: 6.0, 10: 5.0}, repetition_penalty=1.5, frequency_penalty=0.4),
    ]
    params = [SamplingParams(max_tokens=40, ignore_eos=True, **case) for case in cases]
    prompts = random_prompts([30] * len(cases), vocabulary=320)
    results, raw = generate_with_logits(start(checkpoint(), where), prompts, params)
    for case, result, rows in zip(cases, results, raw, strict=True):
        output = result.outputs[0].token_ids
        repetition = transformers.RepetitionPenaltyLogitsProcessor(
            case.get("repetition_penalty", 1.0)
        )
        for step, row in enumerate(rows):
            for token, bias in case.get("logit_bias", {}).items():
                row[token] += bias
            row = repetition(torch.tensor([result.prompt_token_ids + output[:step]]), row[None])[0]
            for token in set(output[:step]):
                row[token] -= case.get("presence_penalty", 0)
                row[token] -= case.get("frequency_penalty", 0) * output[:step].count(token)
            assert output[step] == row[:291].argmax(), (case, step)


def test_what_noise_depends_on(checkpoint):
    def draws(llm, **settings):
        params = SamplingParams(max_tokens=8, temperature=2, ignore_eos=True, **settings)
        return tokens_of(generate(llm, [[5]], params))[0]

    llm, first = start(checkpoint()), draws(start(checkpoint()))
    assert draws(llm) == first
    assert draws(llm) != first  # The ids go on counting.
    assert draws(start(checkpoint(), seed=1)) != first
    seeded = draws(llm, seed=3, n=4)
    assert len(set(map(tuple, seeded))) == 4
    assert draws(start(checkpoint(), seed=1), seed=3, n=2) == seeded[:2]


def test_ids_past_the_tokenizer_are_never_sampled(checkpoint):
    params = SamplingParams(max_tokens=4, temperature=100, n=500, ignore_eos=True)
    assert np.max(tokens_of(generate(start(checkpoint()), [[5]], params))) == 290
