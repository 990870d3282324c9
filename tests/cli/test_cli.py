"""`batchgen run`, from files to files."""

import json
import os

import pytest

import tiny
from batchgen.cli.display import Display, displayed
from batchgen.engine.interface import Stats
from batchgen.job.summary import Summary, Totals
from harness import program

GOOD = ['{"prompt": "ab é", "id": "x", "answer": 4}', '"cd"', '{"prompt_token_ids": [5, 6]}']


def test_the_result_line(run):
    status, lines, err = run(
        [
            *GOOD[:2],
            {"prompt": "a", "options": {"n": 2, "temperature": 0, "return_token_ids": True}},
        ]
    )
    assert status == 0 and [line["id"] for line in lines] == ["x", 1, 2]
    assert list(lines[0]) == ["id", "outputs", "usage", "error", "metadata"]
    assert list(lines[0]["outputs"][0]) == ["text", "finish_reason"]
    assert lines[0]["metadata"] == {"answer": 4} and "metadata" not in lines[1]
    assert lines[2]["usage"] == {"prompt_tokens": 2, "completion_tokens": 8}
    assert (
        lines[2]["prompt_token_ids"] == [0, 288] and len(lines[2]["outputs"][1]["token_ids"]) == 4
    )
    for fact in ("Attention: ", "Same bytes in any batch: yes", "Done: 3 requests"):
        assert fact in err
    assert "\x1b" not in err


BAD = [
    ('{"prompt": "a"', "invalid_json", "column 15"),
    ("[" * 500 + "]" * 500, "invalid_json", "nested"),
    ('{"prompt": "a", "x": 1e999}', "invalid_json", "1e999"),
    ("[1]", "invalid_request", "JSON object"),
    ('"\\ud800"', "invalid_request", "U+D800"),
    ('{"prompt": "a", "note": "\\ud800"}', "invalid_request", "U+D800"),
    ({"prompt": ""}, "empty_prompt", "empty"),
    ({"question": "a"}, "invalid_request", "'question'"),
    ({"prompt": "a", "messages": []}, "invalid_request", "prompt and messages"),
    ({"messages": [{"content": "a"}]}, "invalid_request", "role"),
    ({"prompt_token_ids": [5, 320]}, "invalid_token_id", "320"),
    ({"prompt_token_ids": [-1]}, "invalid_token_id", "-1"),
    ({"prompt_token_ids": [5] * 1024}, "prompt_too_long", "1,024"),
    ({"prompt": "a", "id": 1.5}, "invalid_request", "id must be"),
    ({"prompt": "a", "temperature": -1}, "invalid_request", "temperature"),
    ({"prompt": "a", "max_tokens": True}, "invalid_request", "max_tokens"),
    ({"prompt": "a", "min_tokens": 9}, "invalid_request", "min_tokens"),
    ({"prompt": "a", "logit_bias": {"300": 1}}, "invalid_token_id", "logit_bias"),
    ({"prompt": "a", "n": 1, "options": {"n": 2}}, "invalid_request", "another in its options"),
    ({"prompt": "a", "options": {"colour": 1}}, "unsupported", "colour"),
    ({"prompt": "a", "best_of": 3}, "unsupported", "best_of"),
    ({"prompt": "a", "logprobs": 101}, "invalid_request", "logprobs"),
    ({"prompt": "a", "n": 16385}, "invalid_request", "at most 16384"),
    ({"prompt": "a", "temperature": "0,7"}, "invalid_request", "'0,7'"),
    ({"prompt": "a " * 10**6}, "prompt_too_long", "2,000,000 characters"),
]


def test_bad_lines_fail_alone(run):
    status, lines, _ = run([GOOD[0], "", *(line for line, _, _ in BAD), GOOD[1]])
    assert status == 3 and lines[0]["error"] is None and lines[-1]["error"] is None
    for number, (line, (_, code, cause)) in enumerate(zip(lines[1:-1], BAD, strict=True), 3):
        assert (line["outputs"], line["usage"]) == ([], None)
        assert (line["error"]["code"], line["error"]["line"]) == (code, number)
        assert cause in line["error"]["message"]
    status, lines, _ = run(b'"caf\xe9"\n"a"')
    assert [line["error"] and line["error"]["code"] for line in lines] == ["invalid_encoding", None]


def test_users_text_stays_text(run, tmp_path):
    data = {"[bold]x[/]": "a\u2028b\u0085c", "gap": float("nan")}
    line = json.dumps({"prompt": "a\u2028b", "id": "[/red]"} | data, ensure_ascii=False)
    _, _, err = run([line, line], "-o", tmp_path / "out")
    first, _ = (tmp_path / "out").read_text().splitlines()  # This would split at U+2028.
    assert json.loads(first)["metadata"] == data | {"gap": None}
    assert "'[/red]' is repeated" in err


def test_warnings_come_once_and_repeated_ids_differ(run):
    lines = [{"prompt": "a", "id": identity} for identity in (7, "7", 7)]
    _, results, err = run(lines, "--temperature", 5, "--quiet")
    assert len(err.splitlines()) == 1 and "is repeated" in err
    assert [result["id"] for result in results] == [7, "7", 7]
    assert len({result["outputs"][0]["text"] for result in results}) == 3
    assert run(lines[1:2], "--temperature", 5)[1][0]["outputs"] == results[0]["outputs"]


def test_prompt_field_chat_and_limit(run):
    rows = [
        {"q": "ab", "n": 3, "seed": "wheat"},
        {"q": [{"role": "user", "content": "ab"}]},
        {"q": "c"},
    ]
    _, lines, _ = run(rows, "--prompt-field", "q", "--chat", "--limit", 2)
    assert len(lines) == 2 and lines[0]["metadata"] == {"n": 3, "seed": "wheat"}
    assert lines[0]["outputs"] == lines[1]["outputs"] != run(['"ab"'])[1][0]["outputs"]


def test_the_line_then_the_flag_then_the_model(cli, checkpoint, tmp_path):
    settings = dict(max_new_tokens=3, do_sample=True, temperature=9.0)
    model = tiny.copy(checkpoint(), tmp_path, "generation_config.json", **settings)
    (tmp_path / "in").write_text('{"prompt": "a", "max_tokens": 1}\n"a"\n"a"')

    def outputs(*flags):
        common = ["--device", "cpu", "--ignore-eos", "--return-token-ids"]
        _, out, err = cli("run", "--model", model, "-i", tmp_path / "in", *common, *flags)
        return [json.loads(line)["outputs"][0]["token_ids"] for line in out.splitlines()], err

    tokens, err = outputs()
    assert [*map(len, tokens)] == [1, 3, 3] and tokens[1] != tokens[2]
    assert "max_tokens=3, temperature=9.0" in err
    tokens, _ = outputs("--max-tokens", 2, "--temperature", 0)
    assert [*map(len, tokens)] == [1, 2, 2] and tokens[1] == tokens[2]
    tokens, _ = outputs("--generation-config", "none")
    assert [*map(len, tokens)] == [1, 256, 256] and tokens[1] == tokens[2]


def test_output_files(run, tmp_path):
    out = tmp_path / "out.jsonl"
    status, _, err = run([], "-o", out)
    assert (status, out.read_text()) == (0, "") and "no requests" in err
    out.write_text("precious")
    for flags, cause in [
        (["-o", out], "--overwrite"),
        (["-o", out, "--overwrite", "--model", "./absent"], "absent is not a folder"),
        (["-o", tmp_path / "in.jsonl", "--overwrite"], "is the input file"),
        (["-o", tmp_path / "no" / "out", "--model", "./absent"], "cannot write"),
        (["-o", tmp_path], "Is a directory"),
        (["-o", "/dev/full", "--quiet"], "No space left"),
        (["-i", tmp_path / "absent"], "cannot read"),
        (["--summary", out], "--overwrite"),
        (["--summary", tmp_path / "in.jsonl"], "is the input file"),
        (["--summary", tmp_path / "no" / "summary"], "cannot write"),
    ]:
        status, _, err = run(GOOD, *flags)
        assert status == 1 and cause in err and len(err.splitlines()) == 1
    assert out.read_text() == "precious"
    assert run(GOOD, "-o", out, "--overwrite")[0] == run(GOOD, "-o", "/dev/null")[0] == 0
    assert [*map(json.loads, out.read_text().splitlines())] == run(GOOD, "-o", "/dev/stdout")[1]
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "in.jsonl",
        "out.jsonl",
        "out.jsonl.journal",
        "out.jsonl.manifest",
    ]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--dtype", "int8"], "--dtype must be one of"),
        (["--top-p", "2"], "--top-p must be at most 1"),
        (["--max-num-seqs", "0"], "--max-num-seqs must be"),
        (["--stop", ""], "--stop must not be"),
        (["--tensor-parallel-size", "0"], "--tensor-parallel-size must be at least 1"),
        (["--chat-template-kwargs", "{"], "not JSON"),
        (["--prompt", "a"], "not both"),
        (["--device", "abacus"], "--device"),
        (["--lora", "x="], "--lora must be PATH or NAME=PATH"),
        (["--template", "no column"], "--template names no column"),
        (["--truncate", "middle"], "--truncate must be"),
        (["--input-format", "xml"], "--input-format must be"),
    ],
)
def test_wrong_usage(run, flags, cause):
    status, lines, err = run(GOOD, *flags)
    assert (status, lines) == (2, []) and cause in err


def test_a_pipe_that_closes_early(checkpoint):
    with program(
        "run", "--model", checkpoint(), "--device", "cpu", "-q", "--max-tokens", 2
    ) as child:
        child.stdin.write('"a"\n' * 5000)
        child.stdin.close()
        assert json.loads(child.stdout.readline())["id"] == 0
        child.stdout.close()
        assert (child.wait(), child.stderr.read()) == (141, "")


def test_a_log_gets_a_plain_line_every_30_seconds(capfd):
    now = [0]
    with displayed():
        display = Display(bars=False, clock=lambda: now[0])
        display.begin("Generating", 100)
        for now[0] in range(1, 70):
            display.advance(Stats(done=now[0], prompt_tokens=5 * now[0], output_tokens=9 * now[0]))
    assert capfd.readouterr().err.splitlines() == [
        "Generating: 30/100, 0 failed, 5 in + 9 out tok/s, 0:01:10 left",
        "Generating: 60/100, 0 failed, 5 in + 9 out tok/s, 0:00:40 left",
    ]


def test_the_last_line_has_a_remedy_for_each_problem_and_no_more(capfd):
    def last_line(**counts):
        stats = Stats(output_tokens=9, draft_tokens=5, accepted_draft_tokens=2)
        with displayed() as display:
            display.finish(Summary(totals=Totals(requests=9, **counts), stats=stats, seconds=2))
        (line,) = capfd.readouterr().err.splitlines()
        return line

    assert last_line(finish_reasons={"stop": 9}) == "Done: 9 requests, 0 failed, in 2.0 s."
    line = last_line(finish_reasons={"repetition": 2}, warnings={"unfinished_reasoning": 1})
    assert "2 outputs ended in a loop: try --repetition-penalty" in line
    assert "1 output with unfinished reasoning: raise --max-tokens" in line
    assert "cut by length" not in line


def test_backends(cli, checkpoint):
    status, out, _ = cli("backends", "--device", "cpu", "--model", checkpoint("mistral"))
    assert status == 0 and "head size 64, window" in out and "(the backend for CPUs)" in out
    assert "flash       not usable: it needs an NVIDIA GPU" in out


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "line"),
    [("float32", "triton (fell back from flash: it has no float32)"), ("bfloat16", "flash (")],
)
def test_the_choice_on_a_gpu(run, dtype, line):
    if dtype != "float32":
        pytest.importorskip("flash_attn")
    status, _, err = run(GOOD, "--device", "cuda", "--dtype", dtype, "--kv-cache-tokens", 4096)
    assert status == 0 and f"Attention: {line}" in err


def test_a_fifo_streams(run, tmp_path):
    os.mkfifo(tmp_path / "fifo")
    reader = os.open(tmp_path / "fifo", os.O_RDONLY | os.O_NONBLOCK)
    assert run(GOOD, "-o", tmp_path / "fifo")[0] == 0
    assert os.read(reader, 10000).count(b"\n") == 3 and not list(tmp_path.glob("fifo.*"))
    os.close(reader)


def test_the_summary(run, tmp_path):
    lines = [{"prompt": "ab" * 100}] * 2 + [{"prompt": "a", "stop_token_ids": [*range(291)]}, "{"]
    for _ in range(2):  # A summary may replace a summary.
        _, results, err = run(
            lines, "--summary", tmp_path / "s.json", "--top-k", 5, "--temperature", 0
        )
    summary = json.loads((tmp_path / "s.json").read_text())
    assert (
        summary["finish_reasons"] == {"length": 2, "stop": 1} and "2 outputs cut by length" in err
    )
    assert (summary["requests"], summary["errors"]) == (4, {"invalid_json": 1})
    assert summary["prompt_tokens"] == sum(r["usage"]["prompt_tokens"] for r in results[:3])
    # The twin computes only its last token.
    assert summary["this_run"]["cached_tokens"] == results[1]["usage"]["prompt_tokens"] - 1
    assert summary["this_run"]["output_tokens"] == 9
    assert summary["this_run"]["output_tokens_per_second"] > 0
    assert (
        summary["settings"]["--dtype"] == "float32"
        and summary["settings"]["sampling"]["top_k"] == 5
    )


def test_check(cli, checkpoint, tmp_path):
    (tmp_path / "in").write_text("\n".join([*GOOD, "{", json.dumps("ab" * 2000), '""']))
    status, out, err = cli("check", tmp_path / "in")
    assert status == 3 and "6 requests: 2 would fail" in err
    assert [line.split(": ")[:2] for line in out.splitlines()] == [
        ["line 4", "invalid_json"],
        ["line 6", "empty_prompt"],
    ]
    model = tiny.copy(checkpoint(), tmp_path)
    (model / "model.safetensors").unlink()
    status, out, err = cli("check", "-i", tmp_path / "in", "--model", model, "--max-tokens", 10)
    assert status == 3 and "line 5: prompt_too_long" in out and "at most 30 out" in err
    assert cli("check", tmp_path / "in", "--limit", 3)[:2] == (0, "")
    assert cli("check", tmp_path / "in", "--max-model-len", 9)[0] == 2
