"""`batchgen run`, from files to files."""

import codecs
import json
import os
import random
import signal
import subprocess
import sys
import time

import pytest

import harness
import tiny
from batchgen.cli.app import app
from batchgen.cli.display import Display, displayed
from batchgen.job.reader import open_input
from batchgen.job.requests import RequestParser
from batchgen.request import Tally

GOOD = ['{"prompt": "ab é", "id": "x", "answer": 4}', '"cd"', '{"prompt_token_ids": [5, 6]}']


@pytest.fixture
def cli(capfd):
    def call(*arguments):
        capfd.readouterr()
        with pytest.raises(SystemExit) as ended:
            app([str(argument) for argument in arguments], prog_name="batchgen")
        return ended.value.code or 0, *capfd.readouterr()

    return call


@pytest.fixture
def run(cli, checkpoint, tmp_path):
    """run(lines or bytes, *flags) gives the exit status, the parsed stdout, and stderr."""

    def call(content, *flags):
        if isinstance(content, list):
            lines = (x if isinstance(x, str) else json.dumps(x) for x in content)
            content = "\n".join(lines).encode()
        (tmp_path / "in.jsonl").write_bytes(content)
        common = ["--model", checkpoint(), "--device", "cpu", "--max-tokens", 4]
        status, out, err = cli("run", *common, "-i", tmp_path / "in.jsonl", *flags)
        return status, [json.loads(line) for line in out.splitlines()], err

    return call


def test_the_result_line(run):
    status, lines, err = run(
        [*GOOD[:2], {"prompt": "a", "options": {"n": 2, "return_token_ids": True}}]
    )
    assert status == 0 and [line["id"] for line in lines] == ["x", 1, 2]
    assert list(lines[0]) == ["id", "outputs", "usage", "error", "metadata"]
    assert list(lines[0]["outputs"][0]) == ["text", "finish_reason"]
    assert lines[0]["metadata"] == {"answer": 4} and "metadata" not in lines[1]
    assert lines[2]["usage"] == {"prompt_tokens": 2, "completion_tokens": 8}
    assert (
        lines[2]["prompt_token_ids"] == [0, 288] and len(lines[2]["outputs"][1]["token_ids"]) == 4
    )
    for fact in ("Attention: sdpa", "Weights: ", "KV cache: ", "Done: 3 requests"):
        assert fact in err
    assert "\x1b" not in err


@pytest.mark.parametrize(
    "save",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.encode("utf-16"),
        lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
        lambda text: (text + "\n").replace("\n", "\r\n").encode(),
        lambda text: ("\n" + text).replace("\n", "\n \n").encode(),
    ],
)
def test_ways_of_saving_a_file(run, save):
    assert run(save("\n".join(GOOD)))[:2] == run(GOOD)[:2]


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
    ({"prompt": "a", "logprobs": 0}, "unsupported", "logprobs"),
    ({"custom_id": "a", "body": {}}, "unsupported", "OpenAI"),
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


def test_any_bytes_give_one_request_for_each_line(tmp_path):
    rng, lines = random.Random(0), []
    for _ in range(3000):
        line = bytearray(rng.choice(GOOD).encode())
        for _ in range(rng.randint(0, 3)):
            line[rng.randrange(len(line))] = rng.choice(b'{}[]",:\\0 eN\x00\xff\xe2')
        lines.append(bytes(line))
    (tmp_path / "in").write_bytes(b"\n".join([b'"a"', *lines]))
    with open_input(tmp_path / "in") as (records, total):
        assert [request.line for request in map(RequestParser(), records)] == [*range(1, 3002)]
    assert total == 3001


def test_users_text_stays_text(run, tmp_path):
    data = {"[bold]x[/]": "a\u2028b\u0085c", "gap": float("nan")}
    line = json.dumps({"prompt": "a\u2028b", "id": "[/red]"} | data, ensure_ascii=False)
    _, _, err = run([line, line], "-o", tmp_path / "out")
    first, _ = (tmp_path / "out").read_text().splitlines()  # This would split at U+2028.
    assert json.loads(first)["metadata"] == data | {"gap": None}
    assert "'[/red]' is repeated" in err


def test_warnings_come_once_and_repeated_ids_differ(run):
    lines = [{"prompt": "a", "id": identity, "temprature": 1} for identity in (7, "7", 7)]
    _, results, err = run(lines, "--temperature", 5, "--quiet")
    assert len(err.splitlines()) == 2 and "Did you mean temperature?" in err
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
    settings = dict(max_new_tokens=3, do_sample=True, temperature=9.0, num_beams=4)
    model = tiny.copy(checkpoint(), tmp_path, "generation_config.json", **settings)
    (tmp_path / "in").write_text('{"prompt": "a", "max_tokens": 1}\n"a"\n"a"')

    def outputs(*flags):
        common = ["--device", "cpu", "--ignore-eos", "--return-token-ids"]
        _, out, err = cli("run", "--model", model, "-i", tmp_path / "in", *common, *flags)
        return [json.loads(line)["outputs"][0]["token_ids"] for line in out.splitlines()], err

    tokens, err = outputs()
    assert [*map(len, tokens)] == [1, 3, 3] and tokens[1] != tokens[2]
    assert "max_tokens=3, temperature=9.0" in err and "Not applied" in err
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
        (["-i", tmp_path / "table.csv"], "only JSON Lines"),
    ]:
        status, _, err = run(GOOD, *flags)
        assert status == 1 and cause in err and len(err.splitlines()) == 1
    assert out.read_text() == "precious"
    assert run(GOOD, "-o", out, "--overwrite")[0] == run(GOOD, "-o", "/dev/null")[0] == 0
    assert [*map(json.loads, out.read_text().splitlines())] == run(GOOD, "-o", "/dev/stdout")[1]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.jsonl", "out.jsonl"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--dtype", "int8"], "--dtype must be one of"),
        (["--top-p", "2"], "--top-p must be at most 1"),
        (["--max-num-seqs", "0"], "--max-num-seqs must be"),
        (["--stop", ""], "--stop must not be"),
        (["--tensor-parallel-size", "2"], "--data-parallel-size"),
        (["--chat-template-kwargs", "{"], "not JSON"),
        (["--prompt", "a"], "not both"),
        (["--device", "abacus"], "--device"),
        (["--lora", "x"], "--lora"),
    ],
)
def test_wrong_usage(run, flags, cause):
    status, lines, err = run(GOOD, *flags)
    assert (status, lines) == (2, []) and cause in err


def program(*arguments, **options):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-m", "batchgen", *map(str, arguments)]
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    return subprocess.Popen(command, env=environment, text=True, **pipes | options)


def test_a_pipe_that_closes_early(checkpoint):
    with program(
        "run", "--model", checkpoint(), "--device", "cpu", "-q", "--max-tokens", 2
    ) as child:
        child.stdin.write('"a"\n' * 5000)
        child.stdin.close()
        assert json.loads(child.stdout.readline())["id"] == 0
        child.stdout.close()
        assert (child.wait(), child.stderr.read()) == (141, "")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_keeps_the_finished_lines(cli, checkpoint, tmp_path, number):
    (tmp_path / "in").write_text('"a"\n' * 100_000)
    flags = [
        "--model",
        checkpoint(),
        "--device",
        "cpu",
        "-i",
        tmp_path / "in",
        "-o",
        tmp_path / "out",
    ]
    partial = tmp_path / "out.partial"
    restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with program("run", *flags, "--max-tokens", 8, preexec_fn=restore) as child:
        while child.poll() is None and not (partial.exists() and partial.stat().st_size > 1000):
            time.sleep(0.05)
        second = cli("run", *flags, "--overwrite")
        child.send_signal(number)
        _, err = child.communicate()
    assert "another process" in second[2]
    assert child.returncode == 128 + number and str(partial) in err and "Traceback" not in err
    ids = [json.loads(line)["id"] for line in partial.read_text().splitlines()]
    assert ids == [*range(len(ids))] and not (tmp_path / "out").exists()


def test_a_log_gets_a_plain_line_every_30_seconds(capfd):
    now = [0]
    with displayed():
        display = Display(bars=False, clock=lambda: now[0])
        display.begin(100)
        for now[0] in range(1, 70):
            display.generating(
                Tally(done=now[0], prompt_tokens=5 * now[0], output_tokens=9 * now[0])
            )
    assert capfd.readouterr().err.splitlines() == [
        "Generating: 30/100, 0 failed, 5 in + 9 out tok/s, 0:01:10 left",
        "Generating: 60/100, 0 failed, 5 in + 9 out tok/s, 0:00:40 left",
    ]


def test_backends(cli, checkpoint):
    status, out, _ = cli("backends", "--device", "cpu", "--model", checkpoint("mistral"))
    assert status == 0 and "head size 64, window" in out and "Chosen: sdpa" in out
    assert "flash   not usable: it needs an NVIDIA GPU" in out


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


@pytest.mark.parametrize("where", ["cpu", harness.ON_GPU])
def test_bench_beside_transformers(cli, checkpoint, tmp_path, where, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    model = tiny.copy(checkpoint(), tmp_path, vocab_size=10001)
    flags = ["--model", model, "--load-format", "dummy", "--device", where, "--dtype", "float32"]
    flags += ["--limit", 3, "--repeats", 1, "--kv-cache-tokens", 4096]
    status, out, err = cli("bench", "cpu", *flags, "--peer", "transformers", "--json")
    assert status == 0, err
    ours, theirs = json.loads(out)["engines"]
    assert theirs["speedup"] == pytest.approx(theirs["seconds"][0] / ours["seconds"][0])
    assert max(ours["linear_error"], ours["attention_error"]) < 1e-6
    assert "| batchgen" in cli("bench", "cpu", *flags)[1]
