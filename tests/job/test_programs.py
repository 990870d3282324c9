"""`--program` and `--turns-field`: their outputs, and the same bytes however a job is run."""

import contextlib
import csv
import json
import os
import random
import time
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchgen.job.programs.call_recorder import CallRecorder
from batchgen.job.resume.journal import Journal
from harness import program
from hosts import Host, NoNamespace
from pictures import BLUE, RED, colours, png

# Sample three answers at once, continue the best, and judge it. Rows are dropped, split and failed.
THREE_STEPS = """
import asyncio
from batchgen import SamplingParams

async def main(row, llm):
    async def sample():
        first = (await llm.generate(row["task"], SamplingParams(max_tokens=1, top_k=2))).outputs[0]
        return (await llm.generate(row["task"] + first.text)).outputs[0]

    drafts = await asyncio.gather(sample(), sample(), sample())
    best = max(drafts, key=lambda output: len(output.text)).text
    verdict = await llm.generate("Good? " + best, SamplingParams(score_choices=["y", "n"]))
    if row["n"] % 5 == 1:
        return None
    if row["n"] % 5 == 2:
        return [{"place": i, "draft": draft.text} for i, draft in enumerate(drafts)]
    if row["n"] % 10 == 3:
        raise KeyError("no luck")
    return {"draft": best, "p": verdict.choices[0].probability, "finish_reason": "mine"}
"""
CALLS_PER_ROW = 7


class ProgramJob:
    def __init__(self, cli, model, folder):
        self.cli, self.folder = cli, folder
        self.source, self.input = folder / "steps.py", folder / "in.jsonl"
        self.flags = ["run", "--model", model, "--device", "cpu", "--program", self.source]
        self.flags += ["--temperature", 1, "--max-tokens", 6]
        self.source.write_text(THREE_STEPS)
        self.set_rows(12)

    def set_rows(self, count):
        rng = random.Random(0)
        tasks = ("".join(rng.choices("abc ", k=rng.randint(1, 60))) for _ in range(count))
        self.rows = [{"n": n, "task": task} for n, task in enumerate(tasks)]
        self.input.write_text("".join(json.dumps(row) + "\n" for row in self.rows))

    def command(self, name, *more):
        return [*self.flags, "-i", self.input, "-o", self.folder / name, *more]

    def run(self, name, *more, status=3):
        found, _, self.err = self.cli(*self.command(name, *more))
        assert found == status, self.err
        return status in (0, 3) and (self.folder / name).read_bytes()

    def keys(self, name):
        """A call that was computed twice shows twice."""
        journal = self.folder / f"{name}.journal"
        lines = journal.read_bytes().splitlines() if journal.exists() else []
        return [json.loads(line)["key"] for line in lines if line.endswith(b"}}")]


@pytest.fixture
def job(cli, checkpoint, tmp_path):
    return ProgramJob(cli, checkpoint(), tmp_path)


def parsed(content):
    return [json.loads(line) for line in content.splitlines()]


def stopped_at(records):
    """In this block, a job meets Ctrl-C after so many writes to its journal."""
    record, left = Journal.record, [records]

    def spy(journal, block):
        record(journal, block)
        left[0] -= bool(block)
        if not left[0]:
            raise KeyboardInterrupt

    return mock.patch.object(Journal, "record", spy)


def test_rows_are_added_to_split_dropped_and_failed(job):
    rows = parsed(job.run("out.jsonl"))
    assert [row["n"] for row in rows] == [0, 2, 2, 2, 3, 4, 5, 7, 7, 7, 8, 9, 10]
    status = ["error", "prompt_tokens", "completion_tokens"]
    assert list(rows[0]) == ["n", "task", "draft", "p", "finish_reason_1", *status]
    assert rows[0]["error"] is None and 6 <= rows[0]["completion_tokens"] <= 21
    assert len({row["draft"] for row in rows[1:4]}) == 3
    assert list(rows[4]) == ["n", "task", *status]
    assert rows[4]["error"] == (
        "program_error: KeyError: 'no luck', at steps.py:18: raise KeyError(\"no luck\") (line 4)"
    )
    assert len(set(job.keys("out.jsonl"))) == 12 * CALLS_PER_ROW


def test_an_interrupted_job_ends_with_the_same_bytes(job, cli):
    whole = job.run("whole.jsonl")
    out = job.folder / "out.jsonl"
    for _ in range(4):
        with stopped_at(9):
            job.run("out.jsonl", "--max-num-seqs", 2, status=130)
    status = json.loads(cli("status", out, "--json")[1])
    assert 0 < status["done"] < status["total"] == 12
    exported = parsed(cli("status", out, "--export", "-")[1].encode())
    assert exported and all(row.pop("id") == row["n"] and row in parsed(whole) for row in exported)

    assert job.run("out.jsonl", "--max-num-seqs", 5) == whole
    assert sorted(job.keys("out.jsonl")) == sorted(job.keys("whole.jsonl"))
    assert cli("status", out, "--export", "-")[1].encode() == whole


def test_an_edit_computes_only_the_calls_that_changed(job):
    before = parsed(job.run("out.jsonl"))
    job.source.write_text(THREE_STEPS.replace("Good?", "Fine?"))
    after = job.run("out.jsonl")
    assert len(job.keys("out.jsonl")) == 12 * (CALLS_PER_ROW + 1)
    assert after == job.run("fresh.jsonl") and parsed(after)[0]["p"] != before[0]["p"]

    job.source.write_text(THREE_STEPS.replace('"p":', '"chance":'))
    with mock.patch("batchgen.engine.llm_engine.start_core", side_effect=AssertionError):
        assert parsed(job.run("out.jsonl"))[0]["chance"] == before[0]["p"]
    job.set_rows(11)
    job.run("out.jsonl", status=1)
    assert "no longer has 1 of the ids" in job.err


def test_a_resumed_program_sees_the_results_that_it_saw(job):
    job.source.write_text("""
from batchgen import SamplingParams
async def main(row, llm):
    params = SamplingParams(n=2, stop=list("abcdefgh"), logprobs=1, max_tokens=30)
    return {"seen": repr(await llm.generate(row["task"], params))}
""")
    first = job.run("out.jsonl", status=0)
    assert b"stop_reason='" in first and b"index=1" in first
    assert job.run("out.jsonl", status=0) == first and len(job.keys("out.jsonl")) == 12


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet", "typed.parquet"])
def test_shards_merge_into_the_bytes_of_one_run(job, cli, suffix):
    if suffix == "typed.parquet":
        job.input = job.folder / "in.parquet"
        schema = pa.schema({"n": pa.int8(), "task": pa.string()})
        pq.write_table(pa.Table.from_pylist(job.rows, schema), job.input)
    whole = job.run(f"whole.{suffix}")
    parts = [f"part-{index}.{suffix}" for index in range(2)]
    for index, name in enumerate(parts):
        job.run(name, "--shard", f"{index}/2", status=3 * index)
    merge = ["merge", *(job.folder / name for name in parts), "-o", job.folder / f"all.{suffix}"]
    cli(*merge)
    assert merge[-1].read_bytes() == whole

    if suffix == "csv":
        header = next(csv.reader(whole.decode().splitlines()))
        assert header[:7] == ["n", "task", "draft", "p", "finish_reason_1", "place", "error"]
        job.source.write_text(THREE_STEPS + "# edited")
        job.run(parts[0], "--shard", "0/2", status=0)
        assert "different programs" in cli(*merge)[2]
    elif suffix == "typed.parquet":
        types = pq.read_schema(merge[-1]).types
        assert types[:6] == [
            pa.int8(),
            pa.string(),
            pa.string(),
            pa.float64(),
            pa.string(),
            pa.int64(),
        ]


def test_a_returned_name_replaces_the_inputs_cell(job):
    job.source.write_text("""
import numpy
async def main(row, llm):
    row["task"] = row["task"].upper() if row["n"] else row["task"]
    return row | {"size": numpy.int32(len(row["task"]))}
""")
    job.input = job.folder / "in.parquet"
    table = pa.table({"n": [0, 1], "task": ["ab", "cde"], "at": pa.array([1, 2], "timestamp[ms]")})
    pq.write_table(table, job.input)
    job.run("out.parquet", status=0)
    found = pq.read_table(job.folder / "out.parquet")
    assert found["at"] == table["at"]
    assert found.select(["task", "size"]).to_pydict() == {"task": ["ab", "CDE"], "size": [2, 3]}


def test_flags_are_the_calls_defaults_and_print_stays_out_of_the_output(run, tmp_path):
    (tmp_path / "p.py").write_text("""
async def ask(row, llm):
    print("working")
    return {"ids": (await llm.generate(row["q"])).outputs[0].token_ids}
""")
    flags = ["--system", "Be {mood}.", "--return-token-ids"]
    table = b"q;mood\nhello;brief\n"
    status, [row], err = run(table, *flags, "--program", f"{tmp_path}/p.py:ask", name="in.csv")
    _, [plain], _ = run(table, *flags, "--prompt-field", "q", name="in.csv")
    assert (status, row["ids"]) == (0, plain["outputs"][0]["token_ids"]) and "working" in err
    assert row["prompt_tokens"] == plain["usage"]["prompt_tokens"]


@pytest.mark.parametrize(
    ("source", "flags", "message"),
    [
        ("def main(row, llm): pass", [], "async def"),
        ("async def main(row): pass", [], "two arguments"),
        ("async def other(row, llm): pass", [], "defines no main"),
        ("async def main(row, llm)", [], "SyntaxError"),
        ("x = 1 / 0", [], "at steps.py:1: x = 1 / 0"),
        (THREE_STEPS, ["--template", "{task}"], "--program or --template"),
        (THREE_STEPS, ["--choice", "a", "--choice", "b"], "--program or --choice"),
    ],
)
def test_a_wrong_program_is_refused_by_run_and_check(job, cli, source, flags, message):
    job.source.write_text(source)
    for command in ("run", "check"):
        status, _, err = cli(command, *job.command("out.jsonl", *flags)[1:])
        assert status == 2 and message in err
    assert not list(job.folder.glob("out*"))


def test_check_reads_the_rows_and_calls_nothing(job, cli):
    job.input.write_text('{"anything": 1}\n{\n')
    status, out, _ = cli("check", *job.command("out.jsonl")[1:])
    assert status == 3 and out.startswith("line 2: invalid_json") and out.count("\n") == 1


def test_an_image_beside_turns_gets_advice_that_can_be_followed(run):
    status, _, err = run([{"turns": ["ab"], "image": "cat.png"}], "--turns-field", "turns")
    assert status == 0 and "image is kept as data. To send it, use --program." in err


def test_turns_are_answered_as_separate_conversations_would_be(run, cli, checkpoint, tmp_path):
    flags = ["--system", "Be brief.", "--turns-field", "turns"]
    lines = [{"turns": ["ab", "cd", "ef"], "topic": "x"}, {"turns": "ab"}, {"turns": ["x" * 2000]}]
    status, [result, wrong, long], _ = run(lines, *flags)
    messages, answers, tokens = [], [], 0
    for question in lines[0]["turns"]:
        messages.append({"role": "user", "content": question})
        _, [one], _ = run([{"messages": messages}], *flags[:2])
        answers.append(one["outputs"][0]["text"])
        messages.append({"role": "assistant", "content": answers[-1]})
        tokens += one["usage"]["prompt_tokens"]
    assert result["outputs"] == [one["outputs"][0] | {"turns": answers}]
    assert (result["usage"]["prompt_tokens"], result["metadata"]) == (tokens, {"topic": "x"})
    assert (status, wrong["error"]["line"], long["error"]["code"]) == (3, 2, "prompt_too_long")

    flags += ["--temperature", 1, "--n", 2, "-o", tmp_path / "out.csv"]
    table = b'turns\n"[""ab"", ""cd""]"\n'
    with stopped_at(1):
        assert run(table, *flags, name="in.csv")[0] == 130
    assert run(table, *flags, name="in.csv")[0] == 0
    with open(tmp_path / "out.csv", newline="") as file:
        first, second = (json.loads(row["turns"]) for row in csv.DictReader(file))
    assert len(first) == len(second) == 2 and first != second
    assert len((tmp_path / "out.csv.journal").read_bytes().splitlines()) == 3
    status, _, err = cli("check", tmp_path / "in.csv", "--model", checkpoint(), *flags[:4])
    assert status == 0 and "Tokens:" in err


@pytest.mark.slow
def test_twenty_kills_shards_and_ray_give_the_same_bytes(job, cli):
    job.set_rows(120)
    whole, rng = job.run("whole.jsonl"), random.Random(0)
    for _ in range(20):
        child = program(*job.command("out.jsonl", "--max-num-seqs", rng.randint(1, 3)))
        wanted = len(job.keys("out.jsonl")) + rng.randint(1, 30)
        while len(job.keys("out.jsonl")) < wanted:
            assert child.poll() is None, child.stderr.read()
            time.sleep(0.002)
        time.sleep(rng.random() / 100)
        child.kill()
        child.communicate()
    assert not (job.folder / "out.jsonl").exists()
    assert job.run("out.jsonl") == whole
    assert sorted(job.keys("out.jsonl")) == sorted(job.keys("whole.jsonl"))

    for index in range(3):
        job.run(f"part-{index}.jsonl", "--shard", f"{index}/3")
    assert cli("merge", *job.folder.glob("part-*.jsonl"))[1].encode() == whole

    pytest.importorskip("ray")
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("Ray's two workers need two cores")
    try:
        host = Host()
    except NoNamespace as error:
        pytest.skip(f"Ray is run only in a network namespace, and none can be made: {error}")
    with stopped_at(20):
        job.run("ray.jsonl", "--max-num-seqs", 4, status=130)
    with contextlib.closing(host):
        child = host.python("-m", "batchgen", *job.command("ray.jsonl", "-dp", 2))
        _, err = child.communicate(timeout=400)
    assert child.returncode == 3 and Path(job.folder / "ray.jsonl").read_bytes() == whole, err
    assert sorted(job.keys("ray.jsonl")) == sorted(job.keys("whole.jsonl"))


def test_a_files_image_reaches_the_call_and_its_key(job):
    job.source.write_text("""
async def main(row, llm):
    await llm.chat([{"role": "user", "content": [{"type": "image", "image": row["image"]}]}])
""")
    job.input = job.folder / "scans"
    job.input.mkdir()
    seen, submit = [], CallRecorder.submit

    def spy(recorder, requests):
        seen.extend(requests.values())
        submit(recorder, requests)

    for colour in (RED, BLUE):
        (job.input / "a.png").write_bytes(png(colour))
        with mock.patch.object(CallRecorder, "submit", spy):
            [row] = parsed(job.run("out.jsonl", "--overwrite"))
        assert row["path"] == "a.png" and "cannot take images" in row["error"]
    assert [*map(colours, seen)] == [[RED], [BLUE]] and seen[0].call.key != seen[1].call.key
