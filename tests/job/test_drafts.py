"""`prediction` and `--draft-file`: which guesses reach the engine, and that no result changes."""

import contextlib
import gzip
import json
import random
import tracemalloc
from array import array
from unittest import mock

import pydantic
import pytest
from openai.types.chat import ChatCompletionPredictionContentParam

import tiny
from batchgen import SamplingParams
from batchgen.engine.core import EngineCore
from batchgen.job.draft_file import DraftFile
from batchgen.protocol.request import Draft, Request
from batchgen.protocol.sizes import request_bytes
from harness import generate, start
from jobs import stopped_after
from scripted import QUESTION, parts

LINES = [{"id": name, "prompt": f"about {name} {n}"} for n, name in enumerate("abacad")]
SAMPLED = ("--temperature", 1, "-n", 2, "--max-tokens", 6, "--ignore-eos")
PARTS = [{"type": "text", "text": "he"}, {"type": "text", "text": "llo"}]


@pytest.fixture
def guesses():
    """The drafts of each prompt that an engine is given."""
    seen, add = [], EngineCore.add

    def spy(core, number, requests):
        for request in requests:
            if not request.is_sibling:
                seen.append([])
            if request.draft is not None and list(request.draft) not in seen[-1][-1:]:
                seen[-1].append(list(request.draft))
        return add(core, number, requests)

    with mock.patch.object(EngineCore, "add", spy):
        yield seen


@pytest.fixture(scope="module")
def llm(checkpoint):
    return start(checkpoint())


def ids_of(text):
    return tiny.tokenizer().encode("</s>" + text, add_special_tokens=False)[1:]


def tokens_in(results):
    return [[output["token_ids"] for output in result["outputs"]] for result in results]


def saved(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def result(identity, text, **others):
    return {"id": identity, "outputs": [{"text": text, "finish_reason": "stop", **others}]}


def drafts_in(path, ids):
    with contextlib.ExitStack() as cleanup:
        requests = map(DraftFile(path, None, cleanup).attach, (Request(one, "x") for one in ids))
        yield from (request.drafts for request in requests)


def texts_in(path, ids):
    return [drafts[0].text if drafts else None for drafts in drafts_in(path, ids)]


def warnings_in(err):
    return [line for line in err.splitlines() if "Warning" in line and "repeated" not in line]


def test_every_form_of_prediction_gives_the_same_guess_and_result(llm, guesses):
    objects = [{"type": "content", "content": content} for content in ("hello", PARTS)]
    for one in objects:
        pydantic.TypeAdapter(ChatCompletionPredictionContentParam).validate_python(one)
    forms = [None, "", "hello", ids_of("hello"), *objects]
    params = [SamplingParams(max_tokens=5, logprobs=1, prediction=form) for form in forms]
    first, *others = generate(llm, ["hi"] * len(forms), params)
    assert guesses == [[], [], *[[ids_of("hello")]] * 4]
    assert all((one.outputs, one.usage) == (first.outputs, first.usage) for one in others)


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (7, "must be text, token ids or"),
        ({"content": "a"}, "must be text, token ids or"),
        ({"type": "content"}, "prediction.content must be a string"),
        ({"type": "content", "content": [{"type": "image_url"}]}, "only text parts"),
        ({"type": "content", "content": [{"type": "text"}]}, "a text in prediction.content"),
        (["a", "b"], "an id in prediction must be an integer"),
        ("\ud800", "not valid Unicode"),
    ],
)
def test_a_malformed_prediction_is_refused(value, cause):
    with pytest.raises(ValueError, match=cause):
        SamplingParams(prediction=value)


def test_a_prediction_in_a_line_and_in_a_body(run, guesses):
    guess = {"prediction": {"type": "content", "content": PARTS}}
    body = {"messages": QUESTION, "temperature": 0}
    lines = [
        {"prompt": "a", "options": {"prediction": "12"}},
        {"custom_id": "c", "body": body | guess},
        {"prompt": "a", "options": {"prediction": [10**6]}},
        {"prompt": "a", "options": {"prediction": [-1]}},
        {"prompt": "a", "prediction": "mine"},
    ]
    status, results, err = run(lines)
    assert status == 0 and guesses == [[ids_of("12")], [ids_of("hello")], [], [], [ids_of("mine")]]
    assert err.count("draft tokens are not used") == 1
    assert results.pop()["metadata"] == {"prediction": "mine"}
    bare = [{"prompt": "a"}, {"custom_id": "c", "body": body}, {"prompt": "a"}, {"prompt": "a"}]
    assert run(bare)[1] == results


def test_text_with_no_tokenizer_costs_a_warning(run, checkpoint, tmp_path, guesses):
    (tmp_path / "config.json").write_bytes((checkpoint() / "config.json").read_bytes())
    lines = [{"prompt_token_ids": [5], "options": {"prediction": one}} for one in ("a", "b", [7])]
    status, _, err = run(lines, "--model", tmp_path, "--load-format", "dummy")
    assert status == 0 and guesses == [[], [], [[7]]] and err.count("needs a tokenizer") == 1


def test_a_huge_prediction_is_cut_to_the_context(llm, guesses):
    generate(llm, "hi", SamplingParams(max_tokens=1, prediction="ab " * 10**7))
    assert len(guesses[0][0]) == llm._llm_engine.config.context


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("old.jsonl", ["--return-token-ids"]),
        ("old.jsonl.gz", ["--logprobs", 1]),
        ("old.jsonl.zst", ["--flat", "--return-token-ids"]),
        ("old.parquet", ["--logprobs", 0]),
        ("old.csv", ["--return-token-ids"]),
    ],
)
def test_each_output_is_its_own_guess_in_every_format(run, tmp_path, guesses, name, flags):
    assert run(LINES, *SAMPLED, *flags, "-o", tmp_path / name)[0] == 0
    guesses.clear()
    _, results, err = run(LINES, *SAMPLED, "--return-token-ids", "--draft-file", tmp_path / name)
    assert guesses == tokens_in(results) and not warnings_in(err)


def test_openai_results_are_guesses_without_their_echo(run, tmp_path, guesses):
    bodies = {
        "chat": {"messages": QUESTION},
        "response": {"input": "hi"},
        "echo": {"prompt": ["one", "two"], "echo": True},
    }
    lines = [{"custom_id": name, "body": body} for name, body in bodies.items()]
    flags = ("--structured-outputs", '{"regex": "[a-z]{3}"}', "--max-tokens", 8)
    _, before, _ = run(lines, *flags)
    guesses.clear()
    _, after, err = run(lines, *flags, "--draft-file", saved(tmp_path / "old.jsonl", before))
    chat, response, echoes = (line["response"]["body"] for line in before)
    texts = [chat["choices"][0]["message"]["content"], response["output"][0]["content"][0]["text"]]
    texts += [choice["text"][3:] for choice in echoes["choices"]]
    assert guesses == [[ids_of(text)] for text in texts]
    assert after == before and not warnings_in(err)


@pytest.mark.parametrize("name", ["qwen3", "qwen3-thinking", "gpt-oss"])
def test_reasoning_and_calls_are_put_back_as_the_template_writes_them(family, name):
    model = family(name, reasoning_parser="auto")
    function = {"name": "f", "arguments": {"x": "é"}}
    tools = [{"type": "function", "function": {"name": "f", "description": "", "parameters": {}}}]
    message = {"role": "assistant", "content": "So.", "reasoning_content": "Hm.", "thinking": "Hm."}
    if name != "gpt-oss":  # Its template writes a call in another order than the model does.
        message["tool_calls"] = [{"type": "function", "function": function}] * 2
    reply = model.written(message, tools=tools).partition(model.family.ends)[0]
    (output,) = model.outputs((reply, {"tools": tools}, {}))
    assert parts(output)[:2] == ("Hm.", "So.")
    request = model.llm._request({"messages": QUESTION, "tools": tools}, None)
    draft = Draft(output.text, (), output.reasoning, tuple(output.tool_calls or ()))
    processor = model.llm._llm_engine.input_processor
    (prepared,) = processor.process([Request(0, request.prompt, drafts=(draft,))])
    assert list(prepared.core_requests[0].draft) == model.ids(reply)


def test_ids_may_be_shuffled_missing_extra_and_repeated(tmp_path):
    rng = random.Random(0)
    old = [(rng.randrange(60), f"text {number}") for number in range(100)]
    path, ids = (
        saved(tmp_path / "old", (result(*pair) for pair in old)),
        rng.choices(range(80), k=99),
    )
    queues = {one: [text for other, text in old if other == one] for one in ids}
    expected = [queues[one].pop(0) if queues[one] else None for one in ids]
    assert texts_in(path, map(str, ids)) == expected and any(expected) and None in expected


def test_a_shard_takes_the_whole_output_or_its_own(run, tmp_path, guesses):
    flags, shard = (*SAMPLED, "--return-token-ids"), ("--shard", "2/3")  # It has the second "a".
    run(LINES, *flags, "-o", tmp_path / "whole.jsonl")
    run(LINES, *flags, *shard, "-o", tmp_path / "part.csv")
    for name in ("whole.jsonl", "part.csv"):
        guesses.clear()
        _, results, _ = run(LINES, *flags, *shard, "--draft-file", tmp_path / name)
        assert len(results) == 2 and guesses == tokens_in(results)


def test_an_output_is_the_draft_of_its_replacement_even_when_resumed(run, tmp_path, guesses):
    out = tmp_path / "out.jsonl"
    flags = (*SAMPLED, "--return-token-ids", "-o", out)
    run(LINES, *flags)
    before, expected = out.read_bytes(), tokens_in(map(json.loads, out.read_bytes().splitlines()))
    guesses.clear()
    with stopped_after(2):
        assert run(None, *flags, "--overwrite", "--draft-file", out)[0] == 130
    assert guesses == expected
    guesses.clear()
    assert run(None, *flags, "--draft-file", out)[0] == 0 and out.read_bytes() == before
    assert len(guesses) == 4 and all(guess in expected for guess in guesses)


def test_guesses_are_no_part_of_a_job(run, tmp_path, guesses):
    out, old = tmp_path / "out.jsonl", saved(tmp_path / "old.jsonl", [result("d", "file's")])
    guessing = [line | {"options": {"prediction": "own"}} for line in LINES]
    expected = run(LINES, *SAMPLED)[1]
    guesses.clear()
    with stopped_after(3):
        run(guessing, *SAMPLED, "-o", out, "--draft-file", old, "--speculate")
    assert guesses == [[ids_of("own")]] * 6
    _, _, err = run(LINES, *SAMPLED, "-o", out, "--no-speculate")
    assert "3 done, 3 to go" in err
    assert [*map(json.loads, out.read_bytes().splitlines())] == expected
    assert "unchanged" in run(None, *SAMPLED, "-o", out, "--draft-file", old)[2]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "no output for any of this job's ids"),
        (b'{"prompt": "hi"}', "not a result"),
        (b"id;response;finish_reason;error\r\n", "the header must have response,finish_reason"),
        (b"PAR1\x15 and no more", "not valid Parquet"),
        (gzip.compress(json.dumps(result("a", "x")).encode())[:-9], "cannot read"),
        (json.dumps(result("z", "x")).encode(), "no output for any of this job's ids"),
        (json.dumps(result("a", "other", token_ids=[10**6])).encode(), "may be another job's"),
        (json.dumps(result("a", "\ud800")).encode(), "not valid Unicode"),
        (json.dumps(result("a", "x", token_ids=[2**40])).encode(), "token_ids"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_useless_file_costs_one_warning(run, tmp_path, content, cause):
    if content is not None:
        (tmp_path / "old").write_bytes(content)
    status, results, err = run(LINES[:2], "--draft-file", tmp_path / "old")
    (warning,) = warnings_in(err)
    assert status == 0 and cause in warning and results == run(None)[1]


def test_the_results_around_a_fault_are_used(tmp_path):
    path = saved(tmp_path / "old", [result(0, "a"), result(1, 5), result(2, "c")])
    path.write_bytes(path.read_bytes() + b'{"id": 3, "outp')
    assert texts_in(path, range(4)) == ["a", None, "c", None]


@pytest.mark.parametrize("name", ["old.jsonl", "old.csv", "old.csv.gz", "old.parquet"])
def test_no_damage_stops_a_job(run, tmp_path, caplog, name):
    path, rng = tmp_path / name, random.Random(0)
    run(LINES, *SAMPLED, "--return-token-ids", "--logprobs", 0, "-o", path)
    whole, warned = path.read_bytes(), 0
    for _ in range(100):
        damaged = bytearray(whole)
        for place in rng.sample(range(len(whole)), rng.randint(1, 3)):
            damaged[place] = rng.choice(b'\0\xff\n",[]{}-07a')
        path.write_bytes(damaged)
        caplog.clear()
        assert len(texts_in(path, "dcbaaa")) == 6 and len(caplog.records) <= 1
        warned += len(caplog.records)
    assert warned > 10


def test_drafts_count_in_the_window_and_the_file_is_not_held(tmp_path):
    drafts = (Draft("x" * 10**5, array("i", range(10**5))),)
    assert request_bytes(Request(0, "a", drafts=drafts)) > 5 * 10**5
    path = saved(tmp_path / "old", (result(number, "x" * 20_000) for number in range(500)))
    texts_in(path, [0])  # Its imports are not to be counted.
    tracemalloc.start()
    found = sum(map(len, drafts_in(path, reversed(range(500)))))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found == 500 and peak < path.stat().st_size / 5


def test_the_summary_and_the_verbose_log_count_guesses(run, tmp_path):
    flags = (
        *SAMPLED,
        "--return-token-ids",
        "--no-speculate",
        "--summary",
        tmp_path / "summary",
        "-v",
    )

    def counts():
        this_run = json.loads((tmp_path / "summary").read_text())["this_run"]
        return this_run["accepted_draft_tokens"], this_run["draft_tokens"]

    _, before, err = run(LINES, *flags)
    assert counts() == (0, 0) and "Draft tokens" not in err
    _, after, err = run(LINES, *flags, "--draft-file", saved(tmp_path / "old.jsonl", before))
    right, guessed = counts()
    assert after == before and 0 < right == guessed
    assert f"{right} of {guessed} accepted" in err
