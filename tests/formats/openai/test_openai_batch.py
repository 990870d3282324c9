"""OpenAI Batch files, with results checked by the `openai` package's own types."""

import json

import pytest

openai = pytest.importorskip("openai")

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "ab"}]


def lines(*bodies):
    return [
        {
            "custom_id": f"r{index}",
            "method": "POST",
            "url": CHAT if "messages" in body else COMPLETIONS,
            "body": {"model": "gpt-4o"} | body,
        }
        for index, body in enumerate(bodies)
    ]


def validated(result):
    assert result["error"] is None and result["response"]["status_code"] == 200
    body = result["response"]["body"]
    is_chat = body["object"] == "chat.completion"
    kind = openai.types.chat.ChatCompletion if is_chat else openai.types.Completion
    parsed = kind.model_validate(body, strict=True)
    assert parsed.created == 0 and not parsed.model_extra
    assert [choice.index for choice in parsed.choices] == [*range(len(parsed.choices))]
    assert parsed.usage.total_tokens == parsed.usage.prompt_tokens + parsed.usage.completion_tokens
    return parsed


def test_both_endpoints_agree_with_native_lines(run):
    parts = [
        {"role": "developer", "content": "c"},
        {"role": "user", "content": [{"type": "text", "text": "ab"}]},
    ]
    harmless = dict(
        stream=False, logprobs=False, user="u", response_format={"type": "text"}, tools=None
    )
    harmless |= dict(use_beam_search=False, length_penalty=1.0, bad_words=[], session_id="s")
    sampled = dict(n=2, seed=4, stop=["a"], logit_bias={"9": 1})
    batch = lines(
        dict(messages=parts, max_completion_tokens=6, **sampled, **harmless),
        *(dict(prompt=p, temperature=0, n=2) for p in ("ab", ["ab", "cd"], [5, 6], [[5, 6], [7]])),
    )
    status, results, err = run(batch)
    assert status == 0 and err.count("gpt-4o") == 1 and run(batch)[1] == results
    assert [r["custom_id"] for r in results] == [line["custom_id"] for line in batch]
    assert len({r["id"] for r in results}) == len(batch)
    chat, *completions = map(validated, results)

    messages = [{"role": "system", "content": "c"}, *HELLO]
    native = [dict(messages=messages, max_tokens=6, temperature=1, **sampled), '"ab"', '"cd"']
    native += [{"prompt_token_ids": tokens} for tokens in ([5, 6], [7])]
    talk, ab, cd, first, second = ([o["text"] for o in r["outputs"]] for r in run(native)[1])
    assert [choice.message.content for choice in chat.choices] == talk
    texts = [[choice.text for choice in completion.choices] for completion in completions]
    assert texts == [ab * 2, ab * 2 + cd * 2, first * 2, first * 2 + second * 2]


def test_unset_values_take_openais_defaults(cli, run, checkpoint, tmp_path):
    run(lines(*(dict(ignore_eos=True, n=2) | p for p in ({"prompt": "a"}, {"messages": HELLO}))))
    flags = ["--model", checkpoint(), "--device", "cpu", "--max-model-len", 300]
    _, out, _ = cli("run", *flags, "-i", tmp_path / "in.jsonl")
    completion, chat = (validated(json.loads(line)) for line in out.splitlines())
    assert completion.usage.completion_tokens == 2 * 16
    assert completion.choices[0].text != completion.choices[1].text
    assert chat.usage.completion_tokens == 2 * (300 - chat.usage.prompt_tokens)


def test_what_cannot_be_honoured_fails_by_name(run):
    sound = [{"role": "user", "content": [{"type": "input_audio", "input_audio": {"data": "x"}}]}]
    cases = {
        "input_audio": dict(messages=sound),
        "tools": dict(messages=HELLO, tools=[{"type": "function"}]),
        "stream": dict(messages=HELLO, stream=True),
        "prompt_logprobs": dict(prompt="a", prompt_logprobs=0),
        "response_format": dict(messages=HELLO, response_format={"type": "json_object", "x": 1}),
        "reasoning_effort": dict(messages=HELLO, reasoning_effort="lowest"),
        "empty": dict(prompt=[]),
        "needs prompt": dict(),
    }
    embedding = {"custom_id": "e", "url": "/v1/embeddings", "body": {"input": "a"}}
    status, results, _ = run([*lines(*cases.values()), embedding, '{"custom_id": "cut'])
    assert status == 3
    for cause, result in zip([*cases, "/v1/embeddings", "not JSON"], results, strict=True):
        inner = openai.types.ErrorObject.model_validate(
            result["response"]["body"]["error"], strict=True
        )
        assert result["response"]["status_code"] == 400
        assert cause in inner.message and inner.message == result["error"]["message"]


def test_broken_lines_keep_the_format_and_take_no_ones_id(run):
    good = lines(dict(prompt="a"))[0] | {"custom_id": "0"}
    _, results, _ = run(['{"custom_id": "cut', {"custom_id": "b", "method": "POST"}, "x", good])
    assert [result["custom_id"] for result in results] == ["line-1", "b", "line-3", "0"]
    assert [result["response"]["status_code"] for result in results] == [400, 400, 400, 200]


def test_a_null_field_of_another_endpoint_changes_nothing(run):
    """A file that has been through a table has every line's keys in every body."""
    _, plain, _ = run(lines({"messages": HELLO}))
    assert validated(plain[0]).object == "chat.completion"
    assert run(lines({"messages": HELLO, "prompt": None}))[:2] == (0, plain)
