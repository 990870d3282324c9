"""`batchgen status`, on jobs that are running, stopped, finished or from 0.2.1."""

import csv
import fcntl
import io
import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchgen.cli.display import Display
from batchgen.formats.writers.formats import PLAIN
from batchgen.job.convert import destination
from harness import DATA, program
from jobs import files_of, stopped_after

LINES = [
    {"id": "q0", "prompt": "a", "gold": 0, "max_tokens": 1},
    "{",
    {"id": "slow", "prompt": "b", "gold": 2, "max_tokens": 40, "ignore_eos": True},
    {"prompt": "c", "gold": 3, "max_tokens": 2},
    {"custom_id": "r", "url": "/v1/responses", "body": {"input": "d", "max_output_tokens": 3}},
]


@pytest.fixture
def status(cli):
    def call(out, *flags):
        code, text, err = cli("status", out, "--json", *flags)
        assert code == 0, err
        found = json.loads(text)
        return [found[key] for key in ("running", "finished", "done", "failed", "total")]

    return call


def test_a_stopped_job_and_then_the_finished_one(run, cli, status, tmp_path):
    out, export = tmp_path / "out.jsonl", tmp_path / "export.jsonl"
    with stopped_after(4):
        run(LINES, "-o", out)
    before = files_of(out)
    assert status(out, "--export", export) == [False, False, 4, 1, 5]
    assert cli("status", out)[1].startswith("Stopped: 4 of 5 done, 1 failed.")
    table = cli("status", out, "--export", "-", "--output-format", "csv")[1]
    rows = [(row["id"], row["prompt"]) for row in csv.DictReader(io.StringIO(table, newline=""))]
    assert rows == [("q0", "a"), ("1", ""), ("3", "c"), ("", "")]
    assert files_of(out) == before | {"out.jsonl.batchgen-exports": b"export.jsonl\n"}

    run(None, "-o", out)
    lines = out.read_bytes().splitlines()
    assert export.read_bytes().splitlines() == lines[:2] + lines[3:]
    assert cli("status", out)[1] == "Finished: 5 of 5 done, 1 failed\n"
    assert "exists" in cli("status", out, "--export", export)[2]
    assert status(out, "--export", export, "--overwrite") == [False, True, 5, 1, 5]
    assert export.read_bytes() == out.read_bytes()
    status(out, "--export", tmp_path / "table.parquet")
    assert cli("compare", out, tmp_path / "table.parquet")[0] == 0


def test_a_corrected_line_does_not_get_its_old_result(run, cli, status, tmp_path):
    out = tmp_path / "out.jsonl"
    run(LINES, "-o", out)
    with stopped_after(1):
        run([LINES[0] | {"prompt": "new"}, *LINES[1:]], "-o", out)
    exported = [*map(json.loads, cli("status", out, "--export", "-")[1].splitlines())]
    assert [line.get("custom_id", line["id"]) for line in exported] == [1, "slow", 3, "r"]
    assert status(out) == [False, False, 4, 1, 5]


def test_the_bar_of_a_resumed_job_counts_the_whole_job(run, tmp_path, monkeypatch):
    with stopped_after(3):
        run(LINES, "-o", tmp_path / "out")
    shown = []
    monkeypatch.setattr(Display, "_show", lambda self, *bar: shown.append(bar))
    run(None, "-o", tmp_path / "out")
    assert next(bar for bar in shown if bar[0] == "Generating")[1:3] == (2, 5)


def test_any_cut_of_the_progress_file_loses_no_result(run, cli, tmp_path):
    pq.write_table(pa.table({"prompt": ["a", "b", "c"]}), tmp_path / "in.parquet")
    with stopped_after(2):
        run(None, "-o", tmp_path / "out", name="in.parquet")
    progress = tmp_path / "out.batchgen-progress"
    whole = progress.read_bytes()
    for size in range(0, len(whole), len(whole) // 7):
        progress.write_bytes(whole[:size])
        code, text, _ = cli("status", tmp_path / "out", "--export", "-")
        assert (code, len(text.splitlines())) == (0, 2)


def test_jobs_of_0_2_1(cli, status, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(DATA / "release-0.2.1", tmp_path / "job"))
    assert status("killed.jsonl", "--export", "some.csv") == [False, False, 8, 0, None]
    journal = map(json.loads, Path("killed.jsonl.journal").read_bytes().splitlines())
    texts = [(one["id"], x["text"]) for one in journal for x in one["outcome"]["outputs"]]
    with open("some.csv", newline="") as file:
        assert sorted((row["id"], row["response"]) for row in csv.DictReader(file)) == sorted(texts)
    assert status("part-1.jsonl", "--export", "all.parquet") == [False, True, 6, 1, 6]
    assert cli("compare", "part-1.jsonl", "all.parquet")[0] == 0

    code = "import sys; sys.modules['torch'] = None; import batchgen.__main__"
    command = [sys.executable, "-c", code, "status", "killed.jsonl", "--export", "some.parquet"]
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    assert subprocess.run(command).returncode == 0


def test_a_column_called_id_is_kept_beside_the_id_field(run, cli, tmp_path):
    rows = [{"review_id": f"r{n}", "id": 100 + n, "prompt": "a"} for n in range(2)]
    flags = ["--id-field", "review_id"]
    for index in range(2):
        run(rows, *flags, "--shard", f"{index}/2", "-o", tmp_path / f"part-{index}")
    run(None, *flags, "-o", tmp_path / "out")
    cli("status", tmp_path / "out", "--export", tmp_path / "export.parquet")
    cli("merge", *tmp_path.glob("part-*"), "-o", tmp_path / "merged.parquet")
    for name in ("export.parquet", "merged.parquet"):
        table = pq.read_table(tmp_path / name).select(["id", "id_1"])
        assert table.to_pydict() == {"id": ["r0", "r1"], "id_1": [100, 101]}
        assert cli("compare", tmp_path / "out", tmp_path / name)[0] == 0

    run(None, *flags, "-o", tmp_path / "flat.parquet")
    lines = map(
        json.loads, cli("status", tmp_path / "flat.parquet", "--export", "-")[1].splitlines()
    )
    assert [(line["id"], line["metadata"]["id"]) for line in lines] == [("r0", 100), ("r1", 101)]


def test_two_exports_to_one_file_each_publish_a_whole_one(tmp_path):
    path, large = tmp_path / "export.jsonl", b"a" * 2**20
    with destination(path, PLAIN, overwrite=True, source=path) as second:
        with destination(path, PLAIN, overwrite=True, source=path) as first:
            second.write_bytes(b"b" * 2**16)
            first.write_bytes(large)
        assert path.read_bytes() == large
    assert path.read_bytes() == b"b" * 2**16 and [*tmp_path.iterdir()] == [path]


def test_categories_are_stored_once_in_the_progress_file(run, cli, tmp_path):
    names = pa.array([f"name {n}" for n in range(5000)])
    table = pa.table({"prompt": ["a"] * 5000, "name": names.dictionary_encode()})
    pq.write_table(table, tmp_path / "in.parquet")
    with stopped_after(40):
        run(None, "-o", tmp_path / "out", "--max-tokens", 1, name="in.parquet")
    assert (tmp_path / "out.batchgen-progress").read_bytes().count(b"name 4999") == 1
    cli("status", tmp_path / "out", "--export", tmp_path / "some.parquet")
    some = pq.read_table(tmp_path / "some.parquet")
    assert pa.types.is_dictionary(some["name"].type) and len(some) == 40
    assert some["name"].to_pylist() == [f"name {n}" for n in some["id"].to_pylist()]


def test_what_status_refuses(run, cli, tmp_path):
    out = tmp_path / "out.jsonl"
    assert "there is no job" in cli("status", out)[2] and not list(tmp_path.iterdir())
    run(LINES[:1], "-o", out)
    for name in files_of(out):
        assert "belongs to" in cli("status", out, "--export", tmp_path / name, "--overwrite")[2]
    assert cli("status", out, "--flat")[0] == 2


def test_a_job_starts_though_status_is_looking(run, tmp_path):
    journal = (tmp_path / "out.journal").open("w")
    fcntl.flock(journal, fcntl.LOCK_SH)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("batchgen.job.resume.journal.time.sleep", lambda seconds: journal.close())
        assert run(LINES[:1], "-o", tmp_path / "out")[0] == 0


@pytest.mark.slow
def test_a_folder_of_parquet_is_labelled_through_a_kill(cli, status, checkpoint, tmp_path):
    features = datasets.Features(
        text=datasets.Value("string"),
        label=datasets.ClassLabel(names=["bad", "good"]),
        stars=datasets.Value("int8"),
        votes=datasets.List(datasets.Value("float32")),
    )
    rows = [
        dict(text=f"ab {n}", label=n % 2, stars=n % 5, votes=[n / 4] * (n % 3)) for n in range(600)
    ]
    data = datasets.Dataset.from_list(rows, features)
    for part in range(3):
        data.shard(3, part).to_parquet(tmp_path / "data" / f"train-{part}.parquet")
    flags = ["run", "--model", checkpoint(), "--device", "cpu", "-i", tmp_path / "data"]
    flags += ["--template", "{text}:", "--choice", "bad", "--choice", "good"]
    out, whole, early = (tmp_path / f"{name}.parquet" for name in ("out", "whole", "early"))
    assert cli(*flags, "-o", whole)[0] == 0

    with program(*flags, "-o", out, "--max-num-seqs", 1) as child:
        journal = tmp_path / "out.parquet.journal"
        while not (journal.exists() and journal.stat().st_size > 3000):
            assert child.poll() is None, child.stderr.read()
            time.sleep(0.005)
        child.send_signal(signal.SIGSTOP)  # It stays in the middle, and holds its lock.
        running = status(out, "--export", early)
        child.kill()
    done = journal.read_bytes().count(b"\n")
    assert running == [True, False, done, 0, 600] and status(out) == [False, *running[1:]]
    assert not out.exists() and cli(*flags, "-o", out)[0] == 0
    assert out.read_bytes() == whole.read_bytes()
    report = json.loads(cli("compare", out, early, "--json")[1])
    assert report["kinds"] == {"only_in_a": 600 - done}
    assert pq.read_schema(early).field("stars").type == pa.int8()

    loaded = datasets.Dataset.from_parquet(str(out), cache_dir=str(tmp_path / "cache"))
    assert {name: loaded.features[name] for name in features} == features
    assert loaded.select_columns(list(features)).to_list() == rows
    assert set(loaded["choice"]) <= {"bad", "good"}
    pd.testing.assert_frame_equal(pd.read_parquet(out)[list(features)], data.to_pandas())
