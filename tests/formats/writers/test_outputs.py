"""Flat rows, Parquet, CSV and compression, read back by the formats' own libraries."""

import csv
import datetime
import decimal
import gzip
import io
import json
import os
import pty
import random
import shutil
from pathlib import Path
from unittest import mock

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import scripted
from batchgen.formats.formulas import guarded, unguarded
from batchgen.formats.writers import arrow, parquet
from batchgen.formats.writers.encoding import json_bytes
from batchgen.formats.writers.flat import Entry
from batchgen.formats.writers.formats import OutputWriter, format_for, open_stream, stream_writer
from batchgen.formats.writers.stored import StoredOutput
from batchgen.protocol.errors import UsageError
from batchgen.protocol.logprobs import logprob_list, shortest
from batchgen.protocol.request import Logprob
from harness import DATA
from jobs import COMMAND_OF_0_2_1 as COMMAND
from jobs import files_of, stopped_after

RESULT = ["response", "finish_reason", "error", "prompt_tokens", "completion_tokens"]
NAMES = ["out.parquet", "out.csv", "out.csv.gz", "out.jsonl.zst"]
LINES = [
    {"id": "a", "prompt": "ab é", "gold": 1},
    {"id": "b", "prompt": "cd", "gold": 2.5, "options": {"n": 2, "temperature": 1}},
    "{",
    {"id": "c", "prompt": "=1+1", "late": [1], "options": {"logprobs": 1}},
    {"id": "d", "prompt": "a", "options": {"score_continuation": "b"}},
    {"id": "e", "prompt": "a", "gold": None, "options": {"top_p": 7}},
    {"id": "f", "prompt": "ef\r\ng", "options": {"return_token_ids": True}},
]
TYPED = pa.table(
    {
        "prompt": pa.array(["a", "bc", None, "d"], pa.large_string()),
        "small": pa.array([1, None, 3, 4], pa.int8()),
        "big": pa.array([2**64 - 1, 0, 1, 2], pa.uint64()),
        "ratio": pa.array([0.1, float("inf"), None, 1], pa.float32()),
        "when": pa.array([1, 2, None, 10**18 + 1], pa.timestamp("ns", "Asia/Tokyo")),
        "day": [datetime.date(2024, 2, 29)] * 4,
        "price": [decimal.Decimal("1.10")] * 4,
        "blob": [b"\xff", b"a", b"", None],
        "kind": pa.array(["x", "y", "x", None]).dictionary_encode(),
        "view": pa.array(["long enough to be stored apart"] * 4, pa.string_view()),
        "tags": pa.array([[("k", 1)], [], None, []], pa.map_(pa.string(), pa.int32())),
        "turns": [[{"role": "user", "at": 1}], [], None, [None]],
        "json": pa.array(["{}"] * 4).cast(pa.json_()),
    }
)


def outcome(text="ok", **others):
    outputs = [{"text": text, "finish_reason": "stop", **others}]
    return {"outputs": outputs, "usage": None, "error": None}


def written(name, rows, outcomes=None):
    file = io.BytesIO()
    writer = OutputWriter(format_for(Path(name), None, True), file.write, None)
    for number, row in enumerate(rows):
        writer.expect(row, ())
        writer.write(Entry(number, row, outcomes[number] if outcomes else outcome()))
    writer.finish()
    writer.close()
    return file.getvalue()


def parquet_of(*arguments):
    return pq.read_table(io.BytesIO(written("x.parquet", *arguments)))


def test_flat_rows_hold_the_input_and_what_was_asked_for(run):
    _, nested, _ = run(LINES)
    status, rows, _ = run(None, "--flat")
    first = nested[0]["outputs"][0]
    assert status == 3 and list(rows[0]) == ["id", "prompt", "gold", *RESULT]
    cells = [first["text"], "length", None, *nested[0]["usage"].values()]
    assert rows[0] == LINES[0] | dict(zip(RESULT, cells, strict=True))
    assert [(row["output_index"], row["response"]) for row in rows[1:3]] == [
        (index, output["text"]) for index, output in enumerate(nested[1]["outputs"])
    ]
    assert list(rows[3]) == RESULT and rows[3]["error"].startswith("invalid_json: ")
    assert rows[3]["error"].endswith("(line 3)")
    assert rows[4]["logprobs"] == nested[3]["outputs"][0]["logprobs"]
    assert "response" not in rows[5] and rows[5]["score"] == nested[4]["score"]
    assert rows[7]["prompt_token_ids"] == nested[6]["prompt_token_ids"]
    assert run(['"a"'], "--flat")[1][0]["prompt"] == "a"


@pytest.mark.parametrize("name", NAMES)
def test_every_format_resumes_to_the_same_bytes_and_compares(run, cli, tmp_path, name):
    out, whole, plain = tmp_path / name, tmp_path / f"whole-{name}", tmp_path / "plain"
    assert run(LINES, "-o", whole)[0] == run(None, "-o", plain)[0] == 3
    with stopped_after(3):
        assert run(None, "-o", out, "--max-num-seqs", 1)[0] == 130
    assert not out.exists()
    status, _, err = run(None, "-o", out, "--max-num-seqs", 3)
    assert status == 3 and "Resuming" in err and out.read_bytes() == whole.read_bytes()
    assert sorted(files_of(out)) == [name, f"{name}.journal", f"{name}.manifest"]
    assert "is unchanged" in run(None, "-o", out)[2]

    status, report, _ = cli("compare", plain, out, "--json")
    assert (status, json.loads(report)["results"]) == (0, len(LINES))
    run(None, "-o", tmp_path / "other", "--seed", 1)
    assert json.loads(cli("compare", tmp_path / "other", out, "--json")[1])["different"] == 1


@pytest.mark.parametrize("flags", [*([name] for name in NAMES), ["out", "--flat"]])
def test_merged_shards_have_the_bytes_of_one_run(run, cli, tmp_path, flags):
    name, *flags = flags
    run(LINES, "-o", tmp_path / name, *flags)
    for index in range(3):
        run(None, "-o", tmp_path / f"part-{index}-{name}", "--shard", f"{index}/3", *flags)
    parts, merged = list(tmp_path.glob("part-*")), tmp_path / f"merged-{name}"
    assert cli("merge", *parts, "-o", merged)[0] == 3
    assert merged.read_bytes() == (tmp_path / name).read_bytes()
    for other in ("other.parquet", "other.csv", "other.jsonl.gz"):
        assert cli("merge", *parts, "-o", tmp_path / other)[0] == 3
        assert cli("compare", merged, tmp_path / other)[0] == 0


def test_shards_of_two_formats_are_refused(run, cli, tmp_path):
    run(LINES, "-o", tmp_path / "part-0.csv", "--shard", "0/2")
    run(None, "-o", tmp_path / "part-1.jsonl", "--shard", "1/2")
    status, _, err = cli("merge", *tmp_path.glob("part-*"))
    assert status == 1 and "part-0.csv is CSV and" in err


def test_compressed_files_hold_the_plain_bytes(run, tmp_path):
    for name in ("out", "out.gz", "out.zst"):
        run(LINES, "-o", tmp_path / name)
    unzstd = pa.input_stream(tmp_path / "out.zst", "zstd").read()
    assert gzip.decompress((tmp_path / "out.gz").read_bytes()) == unzstd
    assert unzstd == (tmp_path / "out").read_bytes()


def test_parquet_keeps_the_inputs_types(run, cli, tmp_path):
    pq.write_table(TYPED, tmp_path / "in.parquet")
    given, flags = pq.read_table(tmp_path / "in.parquet"), dict(name="in.parquet")
    assert run(None, "-o", tmp_path / "out.parquet", **flags)[0] == 3
    table = pq.read_table(tmp_path / "out.parquet")
    assert table.column_names == [*given.column_names, *RESULT]
    assert table.select(given.column_names).equals(given)
    assert [bool(error) for error in table["error"].to_pylist()] == [False, False, True, False]

    for index in range(2):
        shard = ["--shard", f"{index}/2", "-n", 2, "--temperature", 1]
        run(None, "-o", tmp_path / f"part-{index}.parquet", *shard, **flags)
    cli("merge", *tmp_path.glob("part-*"), "-o", tmp_path / "merged.parquet")
    merged = pq.read_table(tmp_path / "merged.parquet").select(given.column_names)
    assert merged.schema == given.schema
    assert merged.to_pylist() == [given.to_pylist()[n] for n in (0, 0, 1, 1, 2, 3, 3)]


@pytest.mark.parametrize(
    ("values", "kind", "stored"),
    [
        ([1, None, 2**62], pa.int64(), None),
        ([1, 2.5], pa.float64(), None),
        ([[], [1], None, [None]], pa.list_(pa.int64()), None),
        ([{"a": None}, {"a": "x"}], pa.struct({"a": pa.string()}), None),
        ([None], pa.null(), None),
        ([7, "a", True, None], pa.string(), ["7", "a", "true", None]),
        ([2**53 + 1, 0.5], pa.string(), ["9007199254740993", "0.5"]),
        ([2**64], pa.string(), ["18446744073709551616"]),
        ([{"a": 1}, {"b": "é"}], pa.string(), ['{"a": 1}', '{"b": "é"}']),
        ([{}, [1, "a"]], pa.string(), ["{}", '[1, "a"]']),
        (["a\ud800"], pa.string(), ["a?"]),
    ],
)
def test_a_json_column_gets_a_type_that_loses_nothing(values, kind, stored):
    column = parquet_of([{"x": value} for value in values])["x"]
    assert (column.type, column.to_pylist()) == (kind, stored or values)


def test_files_whose_columns_differ():
    first = pa.record_batch({"n": pa.array([1], pa.int8()), "gap": [None], "mixed": [1.5]})
    second = pa.record_batch({"n": [300], "gap": ["x"], "mixed": [[1]], "new": [True]})
    first = first.cast(first.schema.set(0, first.field(0).with_nullable(False)))
    table = parquet_of([*arrow.rows_of(first), *arrow.rows_of(second), {"mixed": "z"}])
    assert table.drop(RESULT).to_pydict() == {
        "n": [1, 300, None],
        "gap": [None, "x", None],
        "mixed": ["1.5", "[1]", "z"],
        "new": [None, True, None],
    }


@pytest.mark.parametrize(
    ("first", "second", "stored"),
    [
        (pa.array([3]), pa.array([0.5]), [3.0, 0.5]),
        (pa.array([2**53 + 1]), pa.array([0.5]), ["9007199254740993", "0.5"]),
        (pa.array([[2**53 + 1]]), pa.array([[0.5]]), ["[9007199254740993]", "[0.5]"]),
        (pa.array([-1]), pa.array([2**64 - 1], pa.uint64()), ["-1", "18446744073709551615"]),
        (pa.array([decimal.Decimal("0.10")]), pa.array([0.5]), ["0.10", "0.5"]),
    ],
)
def test_parts_get_a_type_that_holds_every_value(first, second, stored):
    rows = [arrow.rows_of(pa.record_batch({"x": part}))[0] for part in (first, second)]
    assert parquet_of(rows)["x"].to_pylist() == stored


def test_files_that_each_add_a_column():
    batches = [pa.record_batch({"prompt": ["a"], f"c{n}": [n]}) for n in range(300)]
    table = parquet_of([arrow.rows_of(batch)[0] for batch in batches])
    assert table.column_names == ["prompt", *(f"c{n}" for n in range(300)), *RESULT]
    assert table["c7"].to_pylist() == [None] * 7 + [7] + [None] * 292


def test_parts_that_each_have_their_own_categories():
    names, kind = [f"c{n}" for n in range(300)], pa.dictionary(pa.int8(), pa.string())
    parts = [pa.record_batch({"c": pa.array(names[n : n + 100], kind)}) for n in (0, 100, 200)]
    column = parquet_of([row for part in parts for row in arrow.rows_of(part)])["c"]
    assert pa.types.is_dictionary(column.type) and column.to_pylist() == names


@pytest.mark.parametrize("name", ["out.parquet", "out.csv", "out.jsonl"])
def test_openai_lines_make_flat_rows_too(run, cli, tmp_path, name):
    body = {"messages": [{"role": "user", "content": "a"}], "logprobs": True}
    lines = [{"custom_id": "c", "url": "/v1/chat/completions", "body": body}, "{", LINES[0]]
    assert run(lines, "-o", tmp_path / "nested")[0] == 3
    assert run(None, "-o", tmp_path / name, "--flat")[0] == 3
    status, report, _ = cli("compare", tmp_path / "nested", tmp_path / name, "--json")
    assert (status, json.loads(report)["results"]) == (0, 3)


def test_the_bytes_of_parquet_do_not_depend_on_the_inputs_batches(monkeypatch):
    monkeypatch.setattr(parquet, "_GROUP_BYTES", 3000)
    rng = random.Random(0)
    table = pa.table({"text": ["x" * rng.randrange(99) for _ in range(300)], "n": range(300)})
    files = set()
    for size in (1, 7, 300):
        monkeypatch.setattr(parquet, "_CHUNK_ROWS", size + 1)
        rows = [row for batch in table.to_batches(size) for row in arrow.rows_of(batch)]
        files.add(written("x.parquet", rows))
    (file,) = files
    assert pq.ParquetFile(io.BytesIO(file)).num_row_groups > 5
    assert pq.read_table(io.BytesIO(file)).drop(RESULT).equals(table)


@pytest.mark.parametrize("name", ["x.parquet", "x.csv", "x.jsonl"])
def test_reasoning_and_tool_calls_come_back(name):
    calls = [{"name": "add", "arguments": {"a": 1}}, {"name": "now", "arguments": {}}]
    outcomes = [outcome("", reasoning="- hm", tool_calls=calls), outcome("-")]
    outcomes.append({"outputs": [], "usage": None, "error": None, "choice": "+"})
    outcomes[2]["choices"] = [{"text": "+", "logprob": -0.25, "probability": 1.0}]
    file = io.BufferedReader(io.BytesIO(written(name, [{"choices": "theirs"}] * 3, outcomes)))
    assert [
        entry.outcome for entry in StoredOutput(file, name).entries(None, iter(range(3)))
    ] == outcomes


def test_a_model_that_reasons_and_calls_fills_their_columns(run, tmp_path):
    schema = {"type": "object", "properties": {"x": {"const": 1}}, "required": ["x"]}
    tool = {"name": "f", "parameters": schema | {"additionalProperties": False}}
    flags = ["--model", scripted.save("qwen3-thinking", tmp_path / "model"), "--max-tokens", 200]
    flags += ["--tools", json.dumps([{"type": "function", "function": tool}])]
    flags += ["--tool-choice", '{"type": "function", "function": {"name": "f"}}']
    flags += ["--thinking-token-budget", 5]
    output = run(['"a"'], *flags)[1][0]["outputs"][0]
    assert run(None, *flags, "-o", tmp_path / "out.parquet")[0] == 0
    (row,) = pq.read_table(tmp_path / "out.parquet").to_pylist()
    assert row["reasoning"] == output["reasoning"] != "" and row["finish_reason"] == "tool_calls"
    assert row["tool_calls"] == [{"name": "f", "arguments": '{"x": 1}'}]


@pytest.mark.parametrize("name", NAMES[:2])
def test_a_disk_that_fills_under_a_table_loses_no_result(run, tmp_path, name):
    full = mock.patch("tempfile.TemporaryFile", lambda dir: open("/dev/full", "w+b"))  # noqa: SIM115
    with full:
        status, _, err = run(LINES, "-o", tmp_path / name)
    assert status == 1 and "cannot write a temporary file" in err and "No space" in err
    assert not (tmp_path / name).exists()
    assert "the journal has every result" in run(None, "-o", tmp_path / name)[2]


def test_lines_that_each_have_their_own_field():
    table = parquet_of([{f"f{n}": n} for n in range(1200)])
    assert table.num_columns == 1002 + len(RESULT)
    assert table["other_columns"].to_pylist()[1000:1002] == [None, '{"f1001": 1001}']


def test_csv_has_the_bytes_of_pythons_own_writer():
    rng = random.Random(0)
    cells = ["".join(rng.choices('a",\r\n é;', k=rng.randrange(5))) for _ in range(500)]
    expected = io.StringIO(newline="")
    rows = ([guarded(cell), '[1, "a"]', "ok", "stop", None, None, None] for cell in cells)
    csv.writer(expected).writerows([["x", "y", *RESULT], *rows])
    found = written("x.csv", [{"x": cell, "y": [1, "a"]} for cell in cells])
    assert found.decode() == expected.getvalue()


@pytest.mark.parametrize("name", ["x.parquet", "x.csv", "x.jsonl"])
def test_logprob_structs_are_written_as_their_dicts_are(name):
    """A run writes structs, and `merge` writes the dicts that it has read back."""
    rng = np.random.default_rng(0)

    def logprobs(is_prompt):
        width = int(rng.integers(1, 4))
        ids = rng.integers(0, 6, width * rng.integers(0, 20), np.int32)
        tokens = [["a", '", "', "\u2028é", None, "\0\\", "%b"][token] for token in ids]
        values = -(10 ** rng.uniform(-16, 5, len(ids)) * (ids > 0)).astype(np.float32)
        table = [*map(Logprob, ids.tolist(), tokens, shortest(values))]
        entries = logprob_list(table, width, width - 1)
        return [None] * is_prompt + entries

    pairs = [(logprobs(False), logprobs(True)) if n % 7 else (None, None) for n in range(60)]
    files = set()
    for lists in (0, 30, 60):
        forms = msgspec.to_builtins(pairs[:lists]) + pairs[lists:]
        outcomes = [outcome(logprobs=own) | {"prompt_logprobs": prompt} for own, prompt in forms]
        files.add(written(name, [{}] * 60, outcomes))
    assert len(files) == 1


def test_json_has_the_bytes_of_pythons_own_encoder():
    rng = random.Random(0)
    pieces = ['"', "\\", "0.00001", "1e-7", "e16", ", ", ":", "é", "\1", "\2", "\n", "\r", "\x7f"]
    edges = [float(f"{size}e{power}") for size in (1, 9.5, 10.00001) for power in range(-30, 30)]

    def text():
        return "".join(rng.choices(pieces, k=rng.randrange(6)))

    def number():
        return rng.choice([1, -1]) * rng.random() * 10.0 ** rng.randint(-25, 25)

    values = [{text(): [text(), number(), True, {}], text(): number()} for _ in range(3000)]
    values += [*edges, 5e-324, 1.7e308, -0.0, 2**80, ["\ud800", 1e-7, 1e-5, 1e16], {None: 1e-7}]
    expected = [json.dumps(one, ensure_ascii=False).encode(errors="replace") for one in values]
    assert [*map(json_bytes, values)] == expected
    assert json_bytes("\x85\u2028\u2029") == rb'"\u0085\u2028\u2029"'


def test_a_logprob_is_the_shortest_decimal_of_its_float32():
    bits = np.random.default_rng(0).integers(0x25000000, 0x461C0000, 50_000, np.int32)
    edges = [0, *2.0 ** np.arange(-140, 14), *10.0 ** np.arange(-30, 4)]
    values = -np.concatenate([bits.view(np.float32), np.array(edges, np.float32)])
    assert [*map(repr, shortest(values))] == [repr(float(str(x))) for x in values]


def test_a_formula_stays_text():
    cells = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\tx", "\r=1", " =1", "'=1", "-3.5", "1e-05", "'a"]
    text = written("x.csv", [{"=name": cell} for cell in cells], [*map(outcome, cells)]).decode()
    header, *rows = csv.reader(io.StringIO(text, newline=""))
    expected = [f"'{cell}" for cell in cells[:8]] + cells[8:]
    assert header[0] == "'=name" and [row[:2] for row in rows] == [[x, x] for x in expected]
    rng = random.Random(0)
    for cell in ("".join(rng.choices("'=- 1e\t", k=rng.randrange(5))) for _ in range(3000)):
        assert unguarded(guarded(cell)) == cell


@pytest.mark.parametrize("suffix", ["parquet", "csv", "jsonl"])
def test_a_flat_output_is_the_next_jobs_input(run, tmp_path, suffix):
    rows = [{"id": "a", "q": "- ab", "Error": "theirs"}, {"id": "b", "q": "'=c\nd", "Error": "x"}]
    one, two = f"one.{suffix}", f"two.{suffix}"
    flags = ["--flat", "--structured-outputs", '{"choice": ["- yes"]}', "--max-tokens", 9]
    assert run(rows, "--template", "{q}", *flags, "-o", tmp_path / one)[0] == 0
    assert run(None, "--template", "{q}{response}", *flags, "-o", tmp_path / two, name=one)[0] == 0
    status, last, _ = run(None, "--template", "{q}{response}", "--flat", name=two)
    direct = run([{"id": row["id"], "prompt": row["q"] + "- yes"} for row in rows], "--flat")[1]
    assert status == 0 and [row["response"] for row in last] == [row["response"] for row in direct]
    assert [*last[1]] == [
        *("id", "q", "Error_1", "response_1", "finish_reason_1", "error_2"),
        *("prompt_tokens_1", "completion_tokens_1", "response_2", "finish_reason_2", "error_3"),
        *("prompt_tokens_2", "completion_tokens_2", *RESULT),
    ]
    assert [last[1][name] for name in ("q", "Error_1", "response_2")] == ["'=c\nd", "x", "- yes"]


@pytest.mark.parametrize("flags", [["--output-field", "a"], ["--choice", "a", "--choice", "b"]])
def test_a_csv_with_no_response_column_gives_its_cells_back(run, tmp_path, flags):
    assert run([{"prompt": "@ann hi"}], *flags, "-o", tmp_path / "one.csv")[0] == 0
    assert "'@ann hi" in (tmp_path / "one.csv").read_text()
    assert run(None, "--flat", name="one.csv")[1][0]["prompt"] == "@ann hi"


def test_tables_go_to_stdout_but_only_text_to_a_terminal(cli, checkpoint):
    flags = ["--model", checkpoint(), "--device", "cpu", "--max-tokens", 1, "--prompt", "a"]
    assert cli("run", *flags, "--output-format", "csv")[1].startswith("prompt,response,")
    reader, terminal = pty.openpty()
    path = Path(f"/dev/fd/{terminal}")
    form = format_for(None, "csv", False)
    with open_stream(path, form) as write, stream_writer(write, form) as writer:
        writer.write(Entry(0, {}, outcome("\x1b[2J\x9b")))
    shown = b""
    while b"stop" not in shown:
        shown += os.read(reader, 999)
    assert b"\\u001b[2J\\u009b" in shown
    with (
        pytest.raises(UsageError, match="terminal"),
        open_stream(path, format_for(None, "parquet", False)),
    ):
        pass
    os.close(reader), os.close(terminal)


def test_formats_that_cannot_be_written(run, tmp_path):
    assert "must be one of" in run(LINES, "--output-format", "xml")[2]
    assert "not to a URL" in run(None, "-o", "memory://bucket/out.parquet")[2]
    assert "leave .gz off" in run(None, "-o", tmp_path / "out.parquet.gz")[2]
    with mock.patch.dict("sys.modules", pyarrow=None):
        assert "batchgen[parquet]" in run(None, "-o", tmp_path / "out.parquet")[2]
    for name in ("out.xlsx", "out.TSV", "out.tsv.gz", "out.jsonl.bz2"):
        status, _, err = run(None, "-o", tmp_path / name)
        assert status == 2 and "batchgen writes no ." in err
    assert [path.name for path in tmp_path.iterdir()] == ["in.jsonl"]
    assert run(None, "-o", tmp_path / "out.tsv", "--output-format", "jsonl")[0] == 3


@pytest.mark.parametrize("job", ["killed.jsonl", "part-0.jsonl"])
def test_a_job_of_0_2_1_under_the_name_of_a_table(cli, tmp_path, monkeypatch, job):
    """That release wrote JSON Lines under any name, and stored the name nowhere."""
    monkeypatch.chdir(shutil.copytree(DATA / "release-0.2.1", tmp_path / "job"))
    for path in list(Path().glob(f"{job}*")):
        shutil.copy(path, path.name.replace(job, "out.parquet"))
    then = json.loads(Path("out.parquet.manifest").read_text())["environment"]
    monkeypatch.setattr("batchgen.job.resume.identity.environment_of", lambda config: then)
    journal = Path("out.parquet.journal").read_bytes()
    if job == "killed.jsonl":
        assert "Resuming: 8 done" in cli(*COMMAND, "-o", "out.parquet")[2]
        assert Path("out.parquet.journal").read_bytes().startswith(journal)
        assert pq.read_table("out.parquet").num_rows == 14
        return
    assert cli("compare", "out.parquet", job)[0] == 0
    assert cli("merge", "out.parquet", "part-1.jsonl", "-o", "merged.parquet")[0] == 3
    assert cli("compare", "merged.parquet", "whole.jsonl")[0] == 0
    status, _, err = cli(*COMMAND, "--shard", "0/2", "-o", "out.parquet")
    assert status == 0 and "was JSONL, and is written again as Parquet" in err
    assert pq.read_table("out.parquet").num_rows == 6 and cli("compare", "out.parquet", job)[0] == 0
    assert Path("out.parquet.journal").read_bytes() == journal
