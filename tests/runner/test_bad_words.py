"""Bad words, against transformers and in any batch."""

from dataclasses import replace

import pytest
import torch

import harness
import tiny
from batchgen import SamplingParams
from batchgen.runner.ngram_proposer import DraftCosts
from harness import engine_of, generate, start, tokens_of

LETTERS = "qxz"  # The tokenizer merges none of these.


@pytest.mark.parametrize("where", ["cpu", harness.ON_GPU])
def test_bad_words_ids_give_what_transformers_gives(checkpoint, tmp_path, where):
    prompt, params = [5, 6, 7], SamplingParams(max_tokens=12, ignore_eos=True)
    words, seen = [], []
    for start_at, length in ((6, 3), (4, 2), (2, 2)):  # The last word begins in the prompt.
        model = harness.reference_model(checkpoint())
        padding = [*range(len(tiny.tokenizer()), model.config.vocab_size)]
        bans = dict(suppress_tokens=padding, bad_words_ids=words or None)
        seen.append(model.generate(torch.tensor([prompt]), max_new_tokens=12, **bans)[0].tolist())
        words.append(seen[-1][start_at : start_at + length])
    folder = tiny.copy(checkpoint(), tmp_path, "generation_config.json", **bans)
    wanted = harness.reference_model(folder).generate(torch.tensor([prompt]), max_new_tokens=12)
    assert wanted[0].tolist() not in seen
    assert tokens_of(generate(start(folder, where), prompt, params)) == [[wanted[0, 3:].tolist()]]


@pytest.mark.parametrize(
    ("where", "is_ahead"),
    [("cpu", False), ("cpu", True), pytest.param("cuda", False, marks=pytest.mark.gpu)],
)
def test_no_batch_and_no_draft_lets_a_word_through(checkpoint, where, is_ahead):
    alone = start(checkpoint(), where, speculate=False)
    letters = alone.get_tokenizer().convert_tokens_to_ids([*LETTERS])
    free = SamplingParams(max_tokens=60, temperature=9, allowed_token_ids=letters)
    lists = [["qx", "zqz"], None, ["z", "qqx"], ["qx", "zqz"], ["xx"]]
    params = [replace(free, bad_words=words, seed=seed) for seed, words in enumerate(lists)]
    prompts = ["y" * length for length in (1, 70, 5, 30, 9)]
    expected = [generate(alone, *pair)[0] for pair in zip(prompts, params, strict=True)]
    unbanned = generate(alone, prompts, [replace(one, bad_words=None) for one in params])
    for words, result, other in zip(lists, expected, unbanned, strict=True):
        assert len(result.outputs[0].text) == 60
        assert not any(word in result.outputs[0].text for word in words or ())
        assert not words or any(word in other.outputs[0].text for word in words)

    together = start(checkpoint(), where, max_num_seqs=3)
    if is_ahead:  # as on a GPU, where a step starts before the host has the last one's tokens
        engine_of(together)._draft_costs = DraftCosts.on_gpu(0)
        engine_of(together).reset()
    for drafts in (expected, unbanned):
        pairs = zip(params, tokens_of(drafts), strict=True)
        drafted = [replace(one, prediction=tokens) for one, (tokens,) in pairs]
        assert tokens_of(generate(together, prompts, drafted)) == tokens_of(expected)
    assert engine_of(together).stats.accepted_draft_tokens


def test_bad_words_on_a_line(run):
    either = {"structured_outputs": {"choice": ["qx", "qz"]}}
    as_bytes = tiny.tokenizer().convert_tokens_to_ids([f"<0x{ord(x):X}>" for x in LETTERS])
    either["logit_bias"] = dict.fromkeys(as_bytes, -100)  # They spell the words in other tokens.
    body = {"prompt": "a", "bad_words": ["qz"], **either}
    only_q = tiny.tokenizer().convert_tokens_to_ids("q")
    lines = [
        {"prompt": "a", "bad_words": ["qx"], **either},
        {"custom_id": "c", "url": "/v1/completions", "body": body},
        {"prompt": "a", "bad_words": ["qq"], "allowed_token_ids": [only_q]},
        *({"prompt": "a", "bad_words": words} for words in ("ab", [""], ["xq" * 99])),
    ]
    _, (plain, openai, *failed), _ = run(lines)
    assert plain["outputs"][0]["text"] == "qz"
    assert openai["response"]["body"]["choices"][0]["text"] == "qx"
    assert ["bad_words" in one["error"]["message"] for one in failed] == [True] * 4, failed
