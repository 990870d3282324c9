"""Parquet and Arrow, as pyarrow, pandas and `datasets` write them."""

import datetime
import io
import json
import os
import random

import pytest

from batchgen import BatchgenError
from input_files import CLEAN, ROWS, essence, prompts, requests_in

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")


def called(name, **arguments):
    parameters = {"type": "object", "properties": {key: {"type": "string"} for key in arguments}}
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {
        "messages": [
            {"role": "user", "content": "Hi"},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "name": name, "content": "done"},
        ],
        "tools": [{"type": "function", "function": {"name": name, "parameters": parameters}}],
    }


CALLS = [called("weather", city="Oslo"), called("add", a=1, b={"c": 2}), called("now")]


def saved(table):
    out = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(table) if isinstance(table, list) else table, out)
    return out.getvalue()


def test_parquets_types(read):
    assert essence(read("a.parquet", saved(ROWS))) == CLEAN
    data = dict(n=3, day=datetime.date(2020, 1, 2), gap=float("nan"), raw=b"\xff")
    chat = [{"role": "user", "content": "Hi"}]
    (request,) = read("a.parquet", saved([data | dict(messages=chat, options={"n": 2})]))
    assert request.metadata == dict(n=3, day="2020-01-02", gap=None, raw="/w==")
    assert (request.prompt.messages, request.params.n) == (chat, 2)
    odd = dict(prompt=b"hi", low=float("-inf"), when=pa.scalar(1, pa.timestamp("ns")))
    (request,) = read("a.parquet", saved([odd]))
    assert request.prompt == "hi" and request.metadata["when"].endswith(".000000001")
    rows = [{"prompt": "a", "data": {"x": 1, "y": None}}]
    assert read("a.parquet", saved(rows))[0].metadata == {"data": {"x": 1, "y": None}}


@pytest.mark.parametrize(
    "flags",
    [
        {"prompt_field": "raw"},
        {"prompt_field": "chat"},
        {"prompt_field": "result"},
        {"template": "Say {raw}"},
        {"template": "Say {nested}"},
        {"template": "Say {nested[0].raw}"},
        {"prompt_field": "text", "tools_field": "tools"},
    ],
)
def test_bytes_reach_a_prompt_only_as_text(read, flags):
    def row(raw):
        user = {"role": "user", "content": b"a"}
        return {
            "text": "a",
            "raw": raw,
            "nested": [{"raw": raw}],
            "chat": [{"role": "user", "content": raw}],
            "result": [
                user,
                {"role": "assistant", "content": b"b"},
                {"role": "tool", "content": raw},
            ],
            "tools": [{"type": "function", "function": {"name": "f", "description": raw}}],
        }

    text, binary = prompts(read("a.parquet", saved([row("café".encode()), row(b"\xff")]), **flags))
    assert "café" in str(text) and binary is None


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv", "out.parquet"])
def test_bytes_pass_to_the_output_as_data(run, tmp_path, name):
    rows = [{"prompt": "a", "blob": {"bytes": b"\xff\xd8"}}]
    assert run(saved(rows), "-o", tmp_path / name, name="a.parquet")[0] == 0
    if name.endswith("parquet"):
        assert pq.read_table(tmp_path / name)["blob"].to_pylist() == [rows[0]["blob"]]
    else:
        assert "/9g=" in (tmp_path / name).read_text()


@pytest.mark.parametrize("form", ["new_file", "new_stream"])
@pytest.mark.parametrize("compression", [None, "zstd"])
def test_arrow(read, form, compression):
    table, out = pa.Table.from_pylist(ROWS), io.BytesIO()
    options = pa.ipc.IpcWriteOptions(compression=compression)
    with getattr(pa.ipc, form)(out, table.schema, options=options) as writer:
        writer.write_table(table, max_chunksize=2)
    found = read("a.arrow", out.getvalue())
    assert essence(found) == CLEAN and [request.line for request in found] == [1, 2, 3]
    with pytest.raises(BatchgenError, match="is Arrow: pass --input-format arrow"):
        read("a", out.getvalue())
    with pytest.raises(BatchgenError, match="not valid Arrow"):
        read("a.arrow", out.getvalue()[:-30])


def test_tool_calls_are_as_from_jsonl(read):
    expected = prompts(read("a.json", json.dumps(CALLS), tools_field="tools"))
    assert all(expected)

    def as_json(name):
        return pa.array([json.dumps(row[name]) for row in CALLS], pa.json_())

    def as_lists_of_json(name):
        texts = pa.array([[json.dumps(item) for item in row[name]] for row in CALLS])
        return texts.cast(pa.list_(pa.json_()))

    for column in (lambda name: [row[name] for row in CALLS], as_json, as_lists_of_json):
        table = pa.table({name: column(name) for name in ("messages", "tools")})
        assert prompts(read("a.parquet", saved(table), tools_field="tools")) == expected


def test_what_datasets_saves(tmp_path, read, caplog):
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_list(ROWS)
    rows.save_to_disk(tmp_path / "one", num_shards=2)
    assert essence(requests_in(tmp_path / "one")) == CLEAN and "WARNING" not in caplog.text
    datasets.load_from_disk(tmp_path / "one").map(dict)  # This leaves a cache file there.
    assert len(os.listdir(tmp_path / "one")) > 4 and essence(requests_in(tmp_path / "one")) == CLEAN

    datasets.DatasetDict(train=rows, test=rows.select([2])).save_to_disk(tmp_path / "both")
    with pytest.raises(BatchgenError, match="has the splits test and train"):
        requests_in(tmp_path / "both")
    assert essence(requests_in(tmp_path / "both/**/*test*")) == [CLEAN[2]]
    assert essence(requests_in(tmp_path / "both/*")) == [CLEAN[2], *CLEAN]

    rows.select([2]).save_to_disk(tmp_path / "one")  # The two earlier shards stay there.
    assert essence(requests_in(tmp_path / "one")) == [CLEAN[2]]
    (tmp_path / "one/data-00000-of-00001.arrow").unlink()
    with pytest.raises(BatchgenError, match="lists shards that are missing"):
        requests_in(tmp_path / "one")

    expected = prompts(read("a.json", json.dumps(CALLS), tools_field="tools"))
    calls = datasets.Dataset.from_list(CALLS, on_mixed_types="use_json")
    calls.save_to_disk(tmp_path / "calls")
    calls.to_parquet(tmp_path / "calls.parquet")
    for name in ("calls", "calls.parquet"):
        assert prompts(requests_in(tmp_path / name, tools_field="tools")) == expected


def test_a_partitions_column_comes_from_its_folder(tmp_path):
    rows = [{"prompt": "a", "lang": "de/ch"}, {"prompt": "b", "lang": "en"}, {"prompt": "c"}]
    pq.write_to_dataset(pa.Table.from_pylist(rows), tmp_path, partition_cols=["lang"])
    found = {request.prompt: request.metadata["lang"] for request in requests_in(tmp_path)}
    assert found == {"a": "de/ch", "b": "en", "c": None}


@pytest.mark.parametrize("kind", [pa.dictionary(pa.int32(), pa.string()), pa.string_view()])
def test_a_shared_buffer_is_not_charged_to_every_row(read, monkeypatch, kind):
    monkeypatch.setattr("batchgen.formats.readers.source.MAX_RECORD_SIZE", 1000)
    texts = [f"this is prompt {number}" for number in range(200)]
    table, out = pa.table({"prompt": pa.array([*texts, "x" * 1001], kind)}), io.BytesIO()
    with pa.ipc.new_file(out, table.schema) as writer:
        writer.write_table(table)
    for name, content in {"a.parquet": saved(table), "a.arrow": out.getvalue()}.items():
        assert prompts(read(name, content)) == [*texts, None]


def test_damaged_parquet_gives_no_traceback(read):
    rng, whole, refused = random.Random(0), saved(CALLS), 0
    for _ in range(150):
        data = bytearray(whole)
        data[rng.randrange(len(data))] = rng.randrange(256)
        try:
            read("a.parquet", bytes(data))
        except BatchgenError as error:
            refused += "a.parquet" in str(error)
    assert refused > 5
    with pytest.raises(BatchgenError, match="not valid Parquet"):
        read("a.parquet", whole[:-20])
