"""`score_choices` against transformers, in any batch, and through a job."""

import json
import pickle
import random
from unittest import mock

import pytest
import torch
import transformers

import harness
import tiny
from batchgen import SamplingParams
from batchgen.frontend.prompts.choice_tokens import tokenise_choices
from batchgen.frontend.tokenizer import Tokenizer
from harness import engine_of, generate, random_prompts, start

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LETTERS = ["x", "y", "z"]  # a token each
WORDS = ["x", "y", "yes", "yet", "y not", "never ever", "é"]
EVERYWHERE = pytest.mark.parametrize("where", ["cpu", harness.ON_GPU])


def choose(llm, prompts, choices):
    return generate(llm, prompts, SamplingParams(score_choices=choices))


def texts(lengths, seed=0):
    generator = random.Random(seed)
    return ["".join(generator.choices("efghij ", k=length - 1)) + "k" for length in lengths]


@torch.inference_mode()
def assert_matches(result, model, tokenizer):
    """Each whole text goes through transformers, and all past the result's prompt is scored."""
    prompt, expected = result.prompt_token_ids, []
    bos = prompt[0] == tokenizer.bos_token_id and not result.prompt.startswith(tokenizer.bos_token)
    for choice in result.choices:
        tokens = tokenizer.encode(result.prompt + choice.text, add_special_tokens=bos)
        assert tokens[: len(prompt)] == prompt
        logprobs = model(torch.tensor([tokens])).logits[0].double().log_softmax(1)
        expected.append(sum(logprobs[i - 1, tokens[i]] for i in range(len(prompt), len(tokens))))
    expected = torch.stack(expected)
    assert [one.logprob for one in result.choices] == pytest.approx(expected.tolist(), abs=1e-4)
    probabilities = [one.probability for one in result.choices]
    assert probabilities == pytest.approx(expected.softmax(0).tolist(), abs=1e-4)
    assert sum(probabilities) == pytest.approx(1, abs=1e-12)
    assert result.choice == result.choices[expected.argmax()].text
    assert result.outputs == [] and result.usage.completion_tokens == 0


@pytest.mark.parametrize("where", ["cpu", harness.INTERPRETED, harness.ON_GPU])
def test_against_transformers(checkpoint, where):
    slow = where == "interpreted"
    llm, model = start(checkpoint(), where), harness.reference_model(checkpoint())
    prompts = texts([3] if slow else [1, 61, 62, 63, 200] * 20)  # enough rows for several slices
    for choices in [WORDS[:3]] if slow else [LETTERS, WORDS]:
        results = choose(llm, prompts, choices)
        for result in results[:3] + results[-3:]:
            assert [one.text for one in result.choices] == choices
            assert_matches(result, model, tiny.tokenizer())


@pytest.mark.slow
def test_a_real_model():
    llm, model = start(SMOL), harness.reference_model(SMOL)
    question = [{"role": "user", "content": "Is the sea salty? Answer Yes or No."}]
    capitals = ["Paris", "Rome", "Ouagadougou"]
    results = [
        *llm.chat(question, SamplingParams(score_choices=["Yes", "No"]), use_tqdm=False),
        *choose(llm, "The capital of France is ", capitals),
        *choose(llm, "The capital of France is", [" " + name for name in capitals]),
    ]
    for result in results:
        assert_matches(result, model, llm.get_tokenizer())
    assert results[1].choice == "Paris"
    assert [c.logprob for c in results[1].choices] == [c.logprob for c in results[2].choices]


@EVERYWHERE
@pytest.mark.parametrize(
    "options",
    [
        dict(),
        dict(max_num_batched_tokens=7),
        dict(enable_prefix_caching=False, max_num_seqs=3),
        dict(kv_cache_tokens=256),
    ],
    ids=str,
)
def test_the_same_bits_in_any_batch(checkpoint, where, options):
    prompts, alone = texts([2, 63, 64, 130]), start(checkpoint(), where, max_num_seqs=1)
    expected = [choose(alone, prompt, WORDS)[0].choices for prompt in prompts]
    assert [[one.text for one in choices] for choices in expected] == [WORDS] * len(prompts)
    others = [SamplingParams(max_tokens=60, logprobs=3, prompt_logprobs=2)] * 4
    params = [*others, *[SamplingParams(score_choices=WORDS)] * 4]
    results = generate(start(checkpoint(), where, **options), texts([30] * 4, 1) + prompts, params)
    assert [result.choices for result in results[4:]] == expected


def test_a_choice_has_the_bits_of_a_continuation(checkpoint):
    llm, prompts = start(checkpoint()), texts([70]) * len(WORDS)
    scores = generate(llm, prompts, [SamplingParams(score_continuation=word) for word in WORDS])
    (result,) = choose(llm, prompts[0], WORDS)
    assert [one.logprob for one in result.choices] == [one.score.logprob for one in scores]


def tokens_by_step(llm, prompts, choices):
    runner = engine_of(llm).runner
    with mock.patch.object(runner, "launch", wraps=runner.launch) as launch:
        results = choose(llm, prompts, choices)
    steps = [call.args[0] for call in launch.call_args_list]
    return results[0].usage.prompt_tokens, [int((s.ends - s.starts).sum()) for s in steps]


def test_single_tokens_take_a_single_step(checkpoint):
    length, steps = tokens_by_step(start(checkpoint()), texts([150]), LETTERS)
    assert steps == [length]


@pytest.mark.parametrize("caching", [True, False])
def test_the_prompt_is_computed_once(checkpoint, caching):
    llm = start(checkpoint(), enable_prefix_caching=caching)
    length, steps = tokens_by_step(llm, texts([150]), ["xe", "yef", "yeg", "zefg"])
    assert sum(steps) == length + len("x" + "ye" + "zef")


@pytest.mark.parametrize("name", [SMOL, "distilbert/distilgpt2", None])
def test_the_end_of_a_prompt_tokenises_as_the_whole_does(name):
    inner = transformers.AutoTokenizer.from_pretrained(name) if name else tiny.tokenizer()
    tokenizer, generator = Tokenizer(inner), random.Random(0)
    pieces = [*"ab c\n:(1é", "  ", "\n\n", "-" * 37, "7" * 20, "ing", " the", inner.eos_token]
    for _ in range(300):
        text = "".join(generator.choices(pieces, k=generator.randrange(1, 40)))
        choices = tuple("".join(generator.choices(pieces, k=2)) for _ in range(3))
        tokens = tokenizer.encode(text)
        kept, _, scored = tokenise_choices(tokenizer, text, tokens, choices)
        assert [[*tokens[:kept], *one] for one in scored] == [
            tokenizer.encode(text + choice) for choice in choices
        ]


def test_an_end_that_never_agrees_is_given_up():
    tokenizer, choices = Tokenizer(tiny.tokenizer()), tuple(map(str, range(20)))
    limit = mock.patch("batchgen.frontend.prompts.choice_tokens._MAX_JOINED", 1000)
    with limit, pytest.raises(ValueError, match="too long a run"):
        tokenise_choices(tokenizer, "x" * 1000, [5] * 1000, choices)


def test_prompts_of_token_ids_and_prompts_that_are_cut(checkpoint):
    llm, long = start(checkpoint(), max_model_len=20, truncate="left"), texts([50])
    (cut,) = choose(llm, long, ["x", "yes"])
    assert cut.usage.prompt_tokens == 20 + 1 - len("yes") and cut.usage.truncated_tokens
    (ids,) = choose(llm, random_prompts([5]), ["a", "b"])
    (score,) = generate(llm, random_prompts([5]), SamplingParams(score_continuation="b"))
    assert ids.choices[1].logprob == score.score.logprob

    assert choose(llm, "k", ["x", "y" * 22])[0].error.code == "prompt_too_long"
    assert choose(start(checkpoint(), max_model_len=20), long, LETTERS)[0].error
    small = start(checkpoint(), kv_cache_tokens=64)
    assert choose(small, long, ["x", "y" * 30])[0].error.code == "out_of_memory"
    assert not harness.unfinished(engine_of(small).scheduler)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (dict(score_choices="yes"), "list of strings"),
        (dict(score_choices=[]), "list of strings"),
        (dict(score_choices=[1, 2]), "list of strings"),
        (dict(score_choices=["a", ""]), "empty"),
        (dict(score_choices=["a", "b", "b"]), "'b' more than once"),
        (dict(score_choices=[*map(str, range(1001))]), "1,000 texts"),
        (dict(score_choices=LETTERS, score_continuation="a"), "with score_continuation"),
        (dict(score_choices=LETTERS, prompt_logprobs=0), "with prompt_logprobs"),
    ],
)
def test_wrong_choices(values, message):
    with pytest.raises(ValueError, match=message):
        SamplingParams(**values)


FLAGS = ["--choice", "1", "--choice", "2"]


def test_the_flag_and_the_option(run, checkpoint):
    status, lines, _ = run(
        [
            {"prompt": "k", "label": "1"},
            {"prompt": "k", "options": {"score_choices": ["1", "2"]}},
            {"prompt": "k", "options": {"score_choices": LETTERS}},
            {"prompt": "k", "score_continuation": "1"},
            {"prompt": "k", "prompt_logprobs": 1},
            {"custom_id": "a", "body": {"prompt": "k"}},
        ],
        *FLAGS,
    )
    (result,) = pickle.loads(pickle.dumps(choose(start(checkpoint()), "k", ["1", "2"])))
    assert lines[0]["choices"] == lines[1]["choices"] == [*map(vars, result.choices)]
    assert lines[0]["choice"] == result.choice and lines[0]["outputs"] == []
    assert lines[0]["metadata"] == {"label": "1"}
    assert [one["text"] for one in lines[2]["choices"]] == LETTERS
    assert "choices" not in lines[3]
    assert lines[3]["score"]["logprob"] == result.choices[0].logprob
    assert status == 3 and "prompt_logprobs" in lines[4]["error"]["message"]
    assert "no place for --choice" in json.dumps(lines[5])


def test_flags_that_are_wrong(run):
    status, _, err = run(['"k"'], "--choice", "a", "--choice", "a")
    assert status == 2 and "--choice has 'a' more than once" in err
    assert run(None, *FLAGS, "--json-schema", "{}")[0] == 2
    status, _, err = run(None, "--choice", "yes,no")
    assert status == 2 and "one --choice" in err


def test_a_job_resumes_with_the_same_choices_only(run, tmp_path):
    lines, out = [{"prompt": text} for text in texts([5, 6, 7])], tmp_path / "out.jsonl"
    run(lines[:2], *FLAGS, "-o", out)
    status, _, err = run(lines, *FLAGS, "-o", out)
    assert status == 0 and "2 done, 1 to go" in err
    run(None, *FLAGS, "-o", tmp_path / "unbroken.jsonl")
    assert out.read_bytes() == (tmp_path / "unbroken.jsonl").read_bytes()
    status, _, err = run(None, *FLAGS, "--choice", "3", "-o", out)
    assert status == 1 and "--choice was" in err


def test_compare(cli, tmp_path):
    def compared(a, b, *flags):
        for name, logprobs in (("a", a), ("b", b)):
            choices = [{"text": text, "logprob": value} for text, value in logprobs.items()]
            line = dict(id=0, outputs=[], choice=max(logprobs, key=logprobs.get), choices=choices)
            (tmp_path / name).write_text(json.dumps(line))
        status, out, _ = cli("compare", tmp_path / "a", tmp_path / "b", *flags)
        return status, out

    first, tipped = {"yes": -1.0, "no": -1.01}, {"yes": -1.02, "no": -1.01}
    assert compared(first, first)[0] == 0
    status, out = compared(first, first | {"no": -2.0})
    assert status == 1 and 'for the choice "no"' in out
    status, out = compared(first, tipped, "--tolerance", 0.1)
    assert status == 1 and "the likeliest choice differs" in out and "A near tie" in out
    assert compared(first, tipped, "--tolerance", 0.1, "--allow-near-ties")[0] == 0
    assert "the choices on offer differ" in compared(first, {"yes": -1.0})[1]
