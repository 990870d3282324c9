"""`batchgen compare`."""

import gzip
import json
import os
import random
import subprocess
import sys
from dataclasses import fields

import pytest

from batchgen.compare.outcomes import Generation, Outcome
from batchgen.protocol.request import Output, Result
from harness import program

WORDS = {"a": 1, "b": 2, "c": 3, "d": 4}


def step(chosen, **top):
    def token(text):
        return {"token_id": WORDS[text], "token": text, "logprob": top[text]}

    return token(chosen) | {"top": [token(text) for text in sorted(top, key=top.get, reverse=True)]}


def output(*steps, **changes):
    text = "".join(step["token"] for step in steps)
    return {"text": text, "finish_reason": "stop", "logprobs": list(steps)} | changes


def result(*outputs, id=0, **changes):
    outputs = [{"text": o, "finish_reason": "stop"} if isinstance(o, str) else o for o in outputs]
    usage = {"prompt_tokens": 3, "completion_tokens": 2}
    return {"id": id, "outputs": outputs, "usage": usage, "error": None} | changes


def failure(code, **details):
    return result(usage=None, error={"code": code, "message": "no", "line": 1} | details)


def scored(logprob=-2.0, tokens=2, is_greedy=True):
    return result(score={"logprob": logprob, "tokens": tokens, "is_greedy": is_greedy})


@pytest.fixture
def files(tmp_path):
    def write(a, b):
        for name, lines in (("a", a), ("b", b)):
            if isinstance(lines, list):
                lines = "".join(json.dumps(line) + "\n" for line in lines).encode()
            (tmp_path / name).write_bytes(lines)
        return tmp_path / "a", tmp_path / "b"

    return write


@pytest.fixture
def compare(cli, files):
    """compare(lines, lines, *flags) gives the JSON report, with the worded one under `words`."""

    def call(a, b, *flags):
        paths = files(a, b)
        status, out, err = cli("compare", *paths, "--json", *flags)
        assert err == ""
        report = json.loads(out)
        again, words, err = cli("compare", *paths, *flags)
        assert status == again == (1 if report["different"] else 0) and err == ""
        return report | {"words": words}

    return call


def test_results_are_joined_by_id_in_any_order(compare):
    a = [result(f"text {n}", id=n) for n in range(50)] + [result("x", id="\ud800")]
    b = [line | {"id": str(line["id"]), "metadata": {"other": 1}} for line in a]
    random.Random(0).shuffle(b)
    report = compare(a, b)
    assert (report["batchgen_compare"], report["results"], report["different"]) == (1, 51, 0)
    assert report["words"] == "Different: 0 of 51 results.\n"
    assert compare([], [])["results"] == 0


def test_repeated_ids_pair_in_order_and_the_rest_are_missing(compare):
    a = [result("z", id=9), result("1", id=7), result("2", id=7), result("only", id="a")]
    b = [result("1", id="7"), result("2", id=7), result("3", id=7), a[0], result("only", id="07")]
    found = [(d["id"], d["kind"], d["line_a"], d["line_b"]) for d in compare(a, b)["differences"]]
    assert found == [
        ("a", "only_in_a", 4, None),
        (7, "only_in_b", None, 3),
        ("07", "only_in_b", None, 5),
    ]
    assert compare(a[1:3], a[2:0:-1])["kinds"] == {"output": 2}
    assert compare([], b)["kinds"] == {"only_in_b": 5}


FIRST = step("a", a=-0.5, b=-1.5)
CALL = {"name": "f", "arguments": {"x": 1}}
KINDS = [
    ("reasoning", result(output(FIRST, reasoning="hm")), result(output(FIRST, reasoning="ha"))),
    ("tool_calls", result(output(FIRST, tool_calls=[CALL])), result(output(FIRST))),
    ("turns", result(output(FIRST, turns=["b", "a"])), result(output(FIRST, turns=["c", "a"]))),
    ("error", result("a"), failure("overflow")),
    ("error", failure("empty_prompt"), failure("overflow")),
    ("prompt_tokens", result("a"), result("b", usage={"prompt_tokens": 4, "completion_tokens": 2})),
    ("prompt", result("a", prompt_token_ids=[1, 2]), result("a", prompt_token_ids=[1, 3])),
    (
        "prompt",
        result(prompt_logprobs=[None, FIRST]),
        result(prompt_logprobs=[None, step("b", a=-0.5, b=-1.5)]),
    ),
    ("score", scored(), scored(tokens=3)),
    ("score", scored(), scored(is_greedy=False)),
    ("score", scored(), result()),
    ("output_count", result("a"), result("a", "a")),
    ("output", result("a", "b"), result("a", "c")),
    ("output", result("ab"), result("a")),
    ("output", result(output(FIRST, FIRST)), result(output(FIRST))),
    ("output", result({"text": "a", "token_ids": [1]}), result({"text": "a", "token_ids": [5]})),
    ("output", result({"text": None, "token_ids": [1]}), result({"text": None, "token_ids": [2]})),
    ("output", result({"text": None, "token_ids": [1]}), result("a")),
    ("finish_reason", result("a"), result({"text": "a", "finish_reason": "length"})),
    (
        "completion_tokens",
        result("a"),
        result("a", usage={"prompt_tokens": 3, "completion_tokens": 1}),
    ),
    ("logprobs", scored(), scored(-2.001)),
    ("logprobs", result(output(FIRST)), result(output(step("a", a=-0.5, b=-1.6)))),
    (
        "logprobs",
        result(prompt_logprobs=[None, FIRST]),
        result(prompt_logprobs=[None, step("a", a=-0.6, b=-1.5)]),
    ),
]


@pytest.mark.parametrize(("kind", "a", "b"), KINDS)
def test_each_kind_of_difference(compare, kind, a, b):
    assert compare([a, b], [b, a])["kinds"] == {kind: 2}
    assert compare([a, b], [a, b])["different"] == 0


def test_no_field_of_a_result_is_overlooked():
    """A field that `compare` does not read would let two different runs pass as equal."""
    written = {one.name for kind in (Result, Output) for one in fields(kind) if one.compare}
    read = {*Outcome.__struct_fields__, *Generation.__struct_fields__}
    # Files have `rows` as columns, and `vectors` as embeddings. A warning follows from the text.
    assert written - read == {"metadata", "rows", "vectors", "warning"}


def test_the_rows_of_two_programs(run, cli, tmp_path):
    def output_of(verdict, name):
        returned = {"verdict": verdict, "p": 0.5, "list": [1, "a"], "nothing": None}
        (tmp_path / "steps.py").write_text(f"async def main(row, llm): return {returned}")
        assert run([{"n": 1}], "--program", tmp_path / "steps.py", "-o", tmp_path / name)[0] == 0
        return tmp_path / name

    yes = output_of("yes", "yes.jsonl")
    for suffix in ("csv", "parquet"):
        assert cli("compare", yes, output_of("yes", f"yes.{suffix}"))[0] == 0
        status, out, _ = cli("compare", yes, output_of("no", f"no.{suffix}"))
        assert status == 1 and "{'verdict': 'yes'}" in out and "{'verdict': 'no'}" in out


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_the_tolerance_applies_to_a_programs_floats(run, cli, tmp_path, suffix):
    def output_of(name, **changes):
        returned = {"p": 0.5, "top": [{"text": "a", "p": 0.25}], "count": 1, "text": "1"} | changes
        (tmp_path / "steps.py").write_text(f"async def main(row, llm): return {returned}")
        out = tmp_path / f"{name}.{suffix}"
        assert run([{"n": 1}], "--program", tmp_path / "steps.py", "-o", out)[0] == 0
        return out

    first, moved = output_of("first"), output_of("moved", p=0.5625, top=[{"text": "a", "p": 0.375}])
    status, out, _ = cli("compare", first, moved, "--tolerance", 0.125)
    assert status == 0 and 'Largest gap: 0.125, for the column "top"' in out
    status, out, _ = cli("compare", first, moved, "--tolerance", 0.1)
    assert status == 1 and "1: a column of the program's row differs" in out
    other = output_of("other", top=[{"text": "b", "p": 0.375}], count=2, text="1.0")
    (difference,) = json.loads(cli("compare", first, other, "--tolerance", 9, "--json")[1])[
        "differences"
    ]
    assert difference["other_differences"] == 2


def test_the_same_failure_is_no_difference_but_is_counted(compare):
    report = compare([failure("overflow")], [failure("overflow", line=9, message="other")])
    assert (report["different"], report["failed_in_both"]) == (0, 1)
    assert "Failed in both: 1" in report["words"]


def test_a_detail_that_one_file_lacks_is_named(compare):
    report = compare([result(output(FIRST, token_ids=[1]))], [result("a")], "--tolerance", 1)
    assert report["different"] == 0 and report["not_compared"] == {"logprobs": 1, "token_ids": 1}
    assert "not compared: logprobs (1)" in report["words"] and "No logprobs" in report["words"]


def test_the_tolerance_and_the_largest_gap(compare):
    a = [scored() | {"id": "s"}, result("x", output(FIRST, FIRST))]
    b = [scored(-2.125) | {"id": "s"}, result("x", output(FIRST, step("a", a=-0.5, b=-1.75)))]
    counts = [compare(a, b, "--tolerance", t)["different"] for t in (0, 0.125, 0.2, 0.25)]
    assert counts == [2, 1, 1, 0]
    assert compare(a, b, "--tolerance", 1)["largest_gap"] == dict(
        id=0, size=0.25, of="output", output=1, position=1, token="b", a=-1.5, b=-1.75
    )


def test_a_token_that_left_the_top_bounds_the_gap(compare):
    a, b = ([result(output(s))] for s in (FIRST, step("a", a=-0.5, c=-4.0)))
    report = compare(a, b, "--tolerance", 1)
    assert report["different"] == 1 and "at least 2.5" in report["words"]
    swapped = [result(output(step("a", a=-0.5, c=-1.5)))]
    assert compare(a, swapped)["different"] == 0


TIE_A = output(FIRST, step("b", b=-1.0, c=-1.0625), step("a", a=-0.1, b=-9.0))
TIE_B = output(FIRST, step("c", b=-1.0625, c=-1.0), step("a", a=-5.0, b=-6.0))


def test_a_divergence_side_by_side(compare):
    report = compare([result(TIE_A)], [result(TIE_B)], "--tolerance", 0.1)
    assert report["words"].splitlines()[:6] == [
        "id 0 (A line 1, B line 1): the output diverges at output 0, token 1, character 1",
        '  A: "aba"',
        '  B: "aca"',
        "       ^",
        '  A chose "b" (-1) over "c" (-1.0625); its top two are 0.0625 apart',
        '  B chose "c" (-1) over "b" (-1.0625); its top two are 0.0625 apart',
    ]
    (found,) = report["differences"]
    assert found["near_tie"] and found["choice_a"]["top_two_margin"] == 0.0625
    assert report["largest_gap"]["size"] == 0.0625  # Nothing after the parting counts.


def test_only_near_ties_are_allowed(compare):
    def different(a, b, tolerance=0.1):
        return compare([a], [b], "--allow-near-ties", "--tolerance", tolerance)["different"]

    assert different(result(TIE_A), result(TIE_B)) == 0
    assert different(result(TIE_A), result(TIE_B), tolerance=0.01) == 1
    assert different(result(TIE_A, "x"), result(TIE_B, "y")) == 1
    assert different(result(TIE_A), result(output(FIRST, step("c", c=-1.0, d=-1.01)))) == 1
    drifted = output(step("a", a=-0.1, b=-1.5), *TIE_B["logprobs"][1:])
    assert different(result(TIE_A), result(drifted)) == 1


def batch_result(generation, chat):
    steps = generation["logprobs"]

    def bare(token):
        return {"token": token["token"], "logprob": token["logprob"], "bytes": None}

    if chat:
        content = [bare(s) | {"top_logprobs": [bare(t) for t in s["top"]]} for s in steps]
        choice = {"message": {"content": generation["text"]}, "logprobs": {"content": content}}
    else:
        logprobs = {
            "tokens": [s["token"] for s in steps],
            "token_logprobs": [s["logprob"] for s in steps],
            "top_logprobs": [{t["token"]: t["logprob"] for t in s["top"]} for s in steps],
        }
        choice = {"text": generation["text"], "logprobs": logprobs}
    body = {"choices": [choice | {"index": 0, "finish_reason": "stop"}]}
    return {"id": "batch_req_1", "custom_id": "0", "response": {"body": body}, "error": None}


@pytest.mark.parametrize("chat", [True, False])
def test_openai_results_compare_with_each_other_and_with_ours(compare, chat):
    a, b = batch_result(TIE_A, chat), batch_result(TIE_B, chat)
    expected = compare([result(TIE_A)], [result(TIE_B)])["differences"]
    for first in (a, result(TIE_A)):
        found = compare([first], [b])["differences"]
        assert found == [expected[0] | {"id": found[0]["id"]}]
    assert compare([a], [result(TIE_A)])["different"] == 0
    failed = {"custom_id": "0", "response": {"body": {"error": {"code": "overflow"}}}}
    assert compare([a], [failed])["differences"][0]["b"] == "overflow"


def test_text_stays_text(compare):
    wild = "[bold]日本\x1b[2J\n\u202e\u00a0"
    report = compare([result(wild + "x", id=wild)], [result(wild + "\ud800", id=wild)])
    assert report["differences"][0]["before"] == wild
    lines = report["words"].splitlines()
    assert all(line.isprintable() for line in lines)
    assert lines[1] == r'  A: "[bold]日本\x1b[2J\n\u202e\xa0x"'
    assert lines[3].index("^") == len(lines[1]) - len('x"') + len("日本")  # Each is two cells wide.


def test_show_limits_the_list_and_not_the_counts(compare):
    a, b = ([result("long " * 999 + x * 999, id=n) for n in range(30)] for x in "xy")
    report = compare(a, b, "--show", 2)
    assert report["different"] == 30 and len(report["differences"]) == 2
    assert len(report["words"]) < 1000 and "Raise --show" in report["words"]


def test_a_file_that_another_tool_has_rewritten(compare):
    lines = [result("é\u2028", id=n) for n in range(2)] + [scored(-2.0)]
    text = "\r\n\r\n".join(json.dumps(line, ensure_ascii=False) for line in lines)
    pretty = json.dumps([*lines[:2], scored(-2, tokens=2.0)], indent=2)
    for content in (text.encode("utf-8-sig"), text.encode("utf-16"), pretty.encode()):
        assert compare(lines, content)["different"] == 0
    assert compare(lines, gzip.compress(text.encode()))["different"] == 0


TROUBLE = [
    ('{"id": 1, "outputs": [{"te', "not JSON"),
    ('{"id": 1, "prompt": "a"}', "not a result"),
    ('{"custom_id": "a", "body": {}}', "not a result"),
    ('"a"', "Expected `object`"),
    ('{"outputs": []}', "id must be"),
    ('{"id": 1, "outputs": [{}]}', "neither text nor"),
    ('{"id": 1, "outputs": [{"text": "", "logprobs": [{"logprob": NaN}]}]}', "must be a number"),
    ('{"id": 1, "outputs": [], "score": {"logprob": -1}}', "`tokens` - at `$.score`"),
    ('{"custom_id": "a", "response": {"body": {}}}', "choices"),
]


@pytest.mark.parametrize(("line", "cause"), TROUBLE)
def test_a_line_that_is_no_result_is_trouble(cli, files, line, cause):
    a, b = files([result("a")], f"{json.dumps(result('b'))}\n\n{line}".encode())
    status, out, err = cli("compare", a, b, "--json")
    assert (status, out) == (2, "") and err.startswith(f"Error: {b}:3: ") and cause in err


def test_other_trouble(cli, files, tmp_path):
    a, b = files([], [])
    for *arguments, cause in [
        (a, tmp_path / "absent", "cannot read"),
        (tmp_path, b, "cannot read"),
        ("-", "-", "stdin"),
        (a, b, "--tolerance", "nan", "--tolerance"),
        (a, b, "--tolerance", -1, "--tolerance"),
        (a, b, "--show", -1, "--show"),
    ]:
        status, out, err = cli("compare", *arguments)
        assert (status, out) == (2, "") and cause in err


@pytest.mark.parametrize(
    "url", ["https://me:secret@host.invalid/a?key=secret", "s3://me:se/cret@bucket/a"]
)
def test_a_url_is_refused_without_its_secrets(cli, run, files, url):
    status, _, err = cli("compare", files([], [])[0], url)
    assert status == 2 and "download the file" in err and "cret" not in err
    status, _, err = run(['"a"'], "--draft-file", url)
    assert status == 0 and "download the file" in err and "cret" not in err


def test_stdin_and_a_full_disk(files):
    a, b = files([result("a")], [result("b")])
    process = program("compare", a, "-")
    assert "1 of 1" in process.communicate(b.read_text())[0] and process.returncode == 1
    with open("/dev/full", "w") as full:
        process = program("compare", a, b, stdout=full)
        assert "cannot write" in process.communicate()[1] and process.returncode == 2


MEASURED = """
import sys
from batchgen.cli.app import app
status = app(["compare", *sys.argv[1:]], standalone_mode=False)
peak = open("/proc/self/status").read().split("VmHWM:")[1].split()[0]
print(status, "torch" in sys.modules, int(peak) // 1024)
"""


@pytest.mark.slow
def test_large_files_in_opposite_orders_need_little_memory_and_no_torch(tmp_path):
    for name, order in (("a", range(4000)), ("b", reversed(range(4000)))):
        with open(tmp_path / name, "w") as file:
            file.writelines(json.dumps(result("x" * 40_000, id=n)) + "\n" for n in order)
    command = [sys.executable, "-c", MEASURED, tmp_path / "a", tmp_path / "b"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    words = subprocess.check_output(command, env=environment, text=True).split()
    assert words[-3:-1] == ["0", "False"] and int(words[-1]) < 120  # MiB, and each file has 153
    for name in "ab":
        (tmp_path / name).unlink()


def test_real_runs(run, compare):
    lines = [
        {"prompt": "ab cd", "logprobs": 2, "prompt_logprobs": 2},
        {"prompt": "ab", "score_continuation": " cd"},
        {"custom_id": "c", "body": {"messages": [{"role": "user", "content": "a"}]}},
        {"custom_id": "e", "body": {"prompt": "a b", "echo": True, "logprobs": 2}},
        {"prompt": ""},
    ]
    lines[2]["body"] |= {"logprobs": True, "top_logprobs": 2}
    exact, alone = run(lines)[1], run(lines, "--max-num-seqs", 1)[1]
    report = compare(exact, alone)
    assert (report["different"], report["failed_in_both"]) == (0, 1)
    assert report["largest_gap"]["size"] == 0
    report = compare(exact, run(lines, "--dtype", "bfloat16")[1])
    assert [found["id"] for found in report["differences"]] == [0, 1, "c", "e"]
    assert all(0 < found["gap"]["size"] < 1 for found in report["differences"])
