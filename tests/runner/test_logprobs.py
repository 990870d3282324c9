"""Logprobs and scores, against transformers and across batch settings."""

import json
import math
from unittest import mock

import pytest
import torch

import harness
import tiny
from batchgen import SamplingParams
from batchgen.bench.workloads import SHAPES
from batchgen.ops.torch_ops import TorchOps
from harness import DATA, engine_of, generate, random_prompts, start
from invariance import FACTORS

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@torch.inference_mode()
def exact_logprobs(model, tokens):
    """[len(tokens) - 1, vocabulary]: row i is the distribution of token i + 1."""
    return model(torch.tensor([tokens[:-1]])).logits[0].double().log_softmax(-1)


def assert_match(model, results):
    for result in results:
        prompt = result.prompt_token_ids
        for output in result.outputs or [None]:
            tokens = prompt + (output.token_ids if output else [])
            exact = exact_logprobs(model, tokens)
            first, *entries = result.prompt_logprobs + (output.logprobs if output else [])
            assert first is None and [entry.token_id for entry in entries] == tokens[1:]
            for entry, row in zip(entries, exact, strict=True):
                for one in (entry, *entry.top):
                    assert one.logprob == pytest.approx(float(row[one.token_id]), abs=1e-4)
                best = row.topk(len(entry.top)).values.tolist()
                assert [one.logprob for one in entry.top] == pytest.approx(best, abs=1e-4)
        if score := result.score:
            rows, targets = exact[-score.tokens :], torch.tensor(prompt[-score.tokens :])
            total = float(rows.gather(1, targets[:, None]).sum())
            assert score.logprob == pytest.approx(total, abs=1e-4)
            assert score.is_greedy == torch.equal(rows.argmax(1), targets)


@pytest.mark.parametrize("where", ["cpu", harness.INTERPRETED, harness.ON_GPU])
def test_against_transformers(checkpoint, where):
    """They are of the raw distribution, whatever the sampler does to it."""
    small = where == "interpreted"
    sampled = dict(temperature=0.7, top_k=1, logit_bias={9: 3}, presence_penalty=2, max_tokens=3)
    params = [
        SamplingParams(logprobs=5, prompt_logprobs=0, n=1 if small else 2, **sampled),
        SamplingParams(prompt_logprobs=2, score_continuation=[5, 6, 7]),
        SamplingParams(logprobs=0, prompt_logprobs=100, max_tokens=2),
    ]
    prompts = random_prompts([2, 3] if small else [1, 70, 200])
    llm = start(checkpoint(), where, max_num_batched_tokens=90)
    results = generate(llm, prompts, params[: len(prompts)])
    assert [len(entry.top) for entry in results[0].outputs[0].logprobs] == [5] * 3
    assert results[1].outputs == [] and results[1].usage.completion_tokens == 0
    assert_match(harness.reference_model(checkpoint()), results)


def test_no_single_setting_shows_in_the_logprobs(checkpoint):
    llm, prompt = start(checkpoint()), [*range(5, 100)]

    def top(**settings):
        params = SamplingParams(logprobs=100, max_tokens=1, **settings)
        return generate(llm, [prompt], params)[0].outputs[0].logprobs[0].top

    raw = top()
    best = raw[0].token_id
    assert top(logit_bias={best: -9}) == top(allowed_token_ids=[9]) == raw
    assert top(min_tokens=1, stop_token_ids=[best]) == top(repetition_penalty=2) == raw
    assert top(temperature=0.5, top_k=3, top_p=0.5, min_p=0.1) == raw


def requests(vocabulary=280):
    shared = random_prompts([200], 1, vocabulary)[0]
    tails = random_prompts([1, 2, 30, 56, 57, 120], 2, vocabulary)
    styles = [
        lambda i, tail: (shared, SamplingParams(score_continuation=tail)),
        lambda i, tail: (shared + tail, SamplingParams(prompt_logprobs=i, max_tokens=0)),
        lambda i, tail: (
            tail * 2,
            SamplingParams(logprobs=i, prompt_logprobs=1, temperature=1, seed=i, max_tokens=70),
        ),
    ]
    return [style(i, tail) for style in styles for i, tail in enumerate(tails)]


def assert_same_bits_in_any_batch(folder, where, pairs, factors=FACTORS):
    def run(llm):
        results = generate(llm, *zip(*pairs, strict=True))
        return [(r.error, r.outputs, r.prompt_logprobs, r.score) for r in results]

    llm = start(folder, where)
    baseline = run(llm)
    assert not any(error for error, *_ in baseline)
    assert run(llm) == baseline  # with every prefix cached
    for name in factors:
        llm = start(folder, where, **FACTORS[name])
        engine_of(llm).scheduler.horizon = 0
        assert run(llm) == baseline, name
        assert (engine_of(llm).scheduler.preemptions > 0) == (name == "pre-emption")


@pytest.mark.parametrize(
    ("where", "factors"),
    [
        ("cpu", ["pre-emption"]),  # Its steps are small too.
        pytest.param("cpu", FACTORS, marks=pytest.mark.slow),
        pytest.param("cuda", FACTORS, marks=pytest.mark.gpu),
    ],
)
def test_the_same_bits_in_any_batch(checkpoint, where, factors):
    assert_same_bits_in_any_batch(checkpoint(), where, requests(), factors)


@pytest.mark.slow
def test_a_real_model():
    with open(DATA / "gsm8k-sample.jsonl") as lines:
        questions = [json.loads(line)["question"] + "\nAnswer:" for line in lines][:6]
    params = [
        SamplingParams(logprobs=5, prompt_logprobs=5, max_tokens=12, temperature=0.8),
        SamplingParams(prompt_logprobs=1, score_continuation=" It is 18 dollars."),
    ]
    assert_match(harness.reference_model(SMOL), generate(start(SMOL), questions, params * 3))
    assert_same_bits_in_any_batch(SMOL, "cpu", requests(40000)[1::2] + requests(40000)[-4::2])


def test_choices_share_their_context(checkpoint):
    llm, (context,) = start(checkpoint()), random_prompts([200])
    generate(llm, [context] * 4, [SamplingParams(score_continuation=[t, 9]) for t in range(5, 9)])
    assert engine_of(llm).scheduler.cached_tokens == 3 * 192


def test_a_greedy_continuation(checkpoint):
    llm = start(checkpoint())
    results = generate(llm, random_prompts([9] * 3), SamplingParams(max_tokens=1, logprobs=1))
    for result in results:
        (best,) = result.outputs[0].logprobs[0].top
        params = [SamplingParams(score_continuation=[t]) for t in (best.token_id, 0)]
        right, wrong = (r.score for r in generate(llm, [result.prompt_token_ids] * 2, params))
        assert (right.logprob, right.is_greedy, wrong.is_greedy) == (best.logprob, True, False)


@pytest.mark.parametrize(
    ("prompt", "continuation", "pieces"),
    [
        ("x ", "b", ["▁b"]),  # The prompt's last space goes with the word.
        ("x", " b", ["▁b"]),
        ("xa", "bcd", ["cd"]),  # "ab" is one token, and the harness keeps the prompt's own "a".
        ({"messages": [{"role": "user", "content": "x"}]}, "cd", ["cd"]),
        ([5, 6], "b", ["▁b"]),
    ],
)
def test_the_boundary(checkpoint, prompt, continuation, pieces):
    (result,) = generate(
        start(checkpoint()), [prompt], SamplingParams(score_continuation=continuation)
    )
    scored = result.prompt_token_ids[-result.score.tokens :]
    assert tiny.tokenizer().convert_ids_to_tokens(scored) == pieces


def test_the_context_s_edge(run):
    def line(length, scored):
        return {"prompt_token_ids": [5] * length, "score_continuation": [6] * scored}

    lines = [
        line(1020, 5),
        line(1021, 5),
        line(1, 1025),
        {"prompt": "xa", "score_continuation": "b"},
    ]
    _, results, _ = run(lines)
    codes = [result["error"] and result["error"]["code"] for result in results]
    assert codes == [None, "prompt_too_long", "prompt_too_long", "invalid_request"]
    _, cut, _ = run(lines, "--truncate", "left")
    assert cut[1]["score"] == results[0]["score"] and cut[1]["usage"]["truncated_tokens"] == 1


def test_lines_and_flags(run, tmp_path):
    lines = [
        {"prompt": "é a"},
        {"prompt": "a", "logprobs": 0, "options": {"score_continuation": "7"}},
        {"prompt_token_ids": [5], "max_tokens": 0},
    ]
    flags = ("--logprobs", 2, "--prompt-logprobs", 0)
    status, (plain, scored, single), _ = run(lines, *flags)
    assert status == 0
    assert list(plain["outputs"][0]["logprobs"][0]) == ["token_id", "token", "logprob", "top"]
    assert list(plain["outputs"][0]["logprobs"][0]["top"][1]) == ["token_id", "token", "logprob"]
    spelt = [entry and entry["token"] for entry in plain["prompt_logprobs"]]
    assert spelt == [None, " ", "bytes:\\xc3", "bytes:\\xa9", " a"]
    assert scored["outputs"] == [] and list(scored["score"]) == ["logprob", "tokens", "is_greedy"]
    assert single["prompt_logprobs"] == [None] and single["outputs"][0]["text"] == ""

    output = tmp_path / "out.jsonl"  # The journal gives all of it back.
    run(None, *flags, "-o", output)
    written = output.read_bytes()
    output.unlink()
    assert "Nothing was run" in run(None, *flags, "-o", output)[2]
    assert output.read_bytes() == written


def test_a_hopeless_token_is_floored(tmp_path):
    model = tiny.model("qwen3")
    model.lm_head.weight.data *= 1e5
    model.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    (result,) = generate(start(tmp_path), [[5, 6, 7]], SamplingParams(prompt_logprobs=1))
    assert result.prompt_logprobs[1].logprob == -9999.0


def test_an_overflow_that_the_sampler_does_not_see(tmp_path):
    model = tiny.model("qwen3")
    model.lm_head.weight.data[-1] = 1e6  # a row past the tokenizer's last token
    model.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    params = [SamplingParams(logprobs=1), SamplingParams(score_continuation=[5])]
    results = generate(start(tmp_path, dtype="float16"), [[5, 6]] * 2, params)
    assert [result.error.code for result in results] == ["overflow"] * 2


def test_scoring_can_fill_the_cache_and_ignores_sampling(checkpoint):
    params = SamplingParams(score_continuation=[5] * 5, stop="a<|end|>", n=3)
    (result,) = generate(start(checkpoint(), kv_cache_tokens=64), [[6] * 60], params)
    assert result.score.tokens == 5


def test_logprobs_count_towards_the_window(checkpoint, monkeypatch):
    monkeypatch.setattr("batchgen.job.window.WINDOW_BYTES", 2**20)

    def read_before_the_first_result(**fields):
        prompts, params = iter(random_prompts([30] * 100)), SamplingParams(max_tokens=1, **fields)
        assert next(start(checkpoint()).stream(prompts, params)).outputs
        return 100 - len(list(prompts))

    assert read_before_the_first_result(prompt_logprobs=100) < 10 < read_before_the_first_result()


def test_openai_forms(run):
    types = pytest.importorskip("openai").types

    def line(name, **body):
        url = "/v1/completions" if "prompt" in body else "/v1/chat/completions"
        return {"custom_id": name, "method": "POST", "url": url, "body": body}

    hello = [{"role": "user", "content": "hi"}]
    _, results, _ = run(
        [
            line("chat", messages=hello, logprobs=True, top_logprobs=3),
            line("echo", prompt=["ab é", "cd"], logprobs=1, echo=True, max_tokens=0),
            line("both", prompt="ab é", logprobs=2, echo=True, max_tokens=2, temperature=0),
            line("text", prompt="ab é", echo=True, max_tokens=2, temperature=0),
            line("wrong", messages=hello, top_logprobs=3),
        ]
    )
    chat, echo, both, text, wrong = (result["response"]["body"] for result in results)
    (choice,) = types.chat.ChatCompletion.model_validate(chat).choices
    content = choice.logprobs.content
    assert [len(entry.top_logprobs) for entry in content] == [3] * 4
    written = b"".join(bytes(entry.bytes) for entry in content)
    assert written.decode(errors="replace") == choice.message.content

    # The `openai` types have no room for the nulls that OpenAI itself gives an echo's first token.
    types.Completion.model_validate(text)
    first, second = echo["choices"]
    assert (first["text"], second["text"], echo["usage"]["completion_tokens"]) == ("ab é", "cd", 0)
    assert first["logprobs"]["tokens"] == ["<s>", " ", "ab", " ", "bytes:\\xc3", "bytes:\\xa9"]
    assert first["logprobs"]["text_offset"] == [0, 0, 0, 2, 3, 3]
    assert first["logprobs"]["token_logprobs"][0] is first["logprobs"]["top_logprobs"][0] is None
    longer = both["choices"][0]
    assert longer["logprobs"]["token_logprobs"][:-2] == first["logprobs"]["token_logprobs"]
    assert longer["text"] == text["choices"][0]["text"] and longer["text"].startswith("ab é")
    assert "top_logprobs" in wrong["error"]["message"]


def test_a_line_that_turns_a_flag_off_runs_again(run, tmp_path):
    for body in ({}, {"logprobs": False}):
        line = {"custom_id": "a", "body": {"messages": [{"role": "user", "content": "a"}], **body}}
        run([line], "--logprobs", 0, "-o", tmp_path / "out.jsonl")
        (choice,) = json.loads((tmp_path / "out.jsonl").read_text())["response"]["body"]["choices"]
        assert (choice["logprobs"] is None) == bool(body)


def test_prompt_logits_come_in_slices(checkpoint):
    llm = start(checkpoint(), max_num_seqs=4)
    model = engine_of(llm).runner.model
    with mock.patch.object(model, "compute_logits", wraps=model.compute_logits) as logits:
        generate(llm, random_prompts([1000]), SamplingParams(prompt_logprobs=1, max_tokens=1))
    sizes = [len(call.args[0]) for call in logits.call_args_list]
    assert (max(sizes), sum(sizes)) == (64, 1000)


def test_kernels_agree_with_the_host(kernel_device):
    from batchgen.ops.triton_ops import TritonOps

    logits = torch.randn(3, 9000, generator=torch.Generator().manual_seed(0)).mul(4).round()
    logits[1, :5000] = -math.inf
    host, ours = TorchOps(torch.float32, logits.device, False), TritonOps(torch.float32, True)
    own = torch.tensor([0, 8999, 64], dtype=torch.int32)
    likeliest = logits.argsort(dim=1, descending=True, stable=True)[:, :7]
    tokens = torch.cat([own[:, None], likeliest], 1)
    for ops, device in ((host, "cpu"), (ours, kernel_device)):
        table, normalisers = (x.cpu() for x in ops.logprobs(logits.to(device), own.to(device), 7))
        found, exact = table[..., 1].view(torch.float32), logits.double().log_softmax(1)
        assert table[..., 0].tolist() == tokens.tolist()
        assert torch.allclose(found.double(), exact.gather(1, tokens), atol=2e-6, rtol=0)
        top, log_total = normalisers.split(1, 1)
        assert torch.equal(found, logits.gather(1, tokens) - top - log_total)
    narrow, _ = ours.logprobs(logits.to(kernel_device, torch.bfloat16), own.to(kernel_device), 7)
    assert torch.allclose(narrow[..., 1].cpu().view(torch.float32), found, atol=2e-6, rtol=0)


@pytest.mark.gpu
def test_a_long_prompt_at_the_default_memory_setting(tmp_path, record_property):
    """Its logits are 19 GB, and the cache has taken all but the plan's working memory."""
    if torch.cuda.mem_get_info()[0] < 0.95 * torch.cuda.mem_get_info()[1]:
        pytest.skip("needs the GPU to itself")
    (tmp_path / "config.json").write_text(json.dumps(SHAPES["qwen3-0.6b"]))
    llm = start(tmp_path, "cuda", load_format="dummy", kv_cache_tokens=None, max_num_seqs=None)
    torch.cuda.reset_peak_memory_stats()
    params = SamplingParams(prompt_logprobs=5, max_tokens=1)
    (result,) = generate(llm, random_prompts([32000], vocabulary=151936), params)
    assert len(result.prompt_logprobs) == 32000
    record_property("peak bytes", torch.cuda.max_memory_allocated())
    assert torch.cuda.max_memory_reserved() < 0.9 * torch.cuda.mem_get_info()[1]
