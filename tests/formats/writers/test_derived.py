"""Tables that are ready to use: typed properties, probabilities, counts, and writing to a URL."""

import enum
import io
import json

import fsspec
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pydantic
import pytest

from batchgen.formats.writers.derived import ColumnFlags, layout_for
from batchgen.formats.writers.flat import Entry
from batchgen.formats.writers.formats import OutputFormat, OutputWriter
from jobs import stopped_after

PROPERTIES = {
    "score": {"type": "integer", "minimum": 1, "maximum": 9},
    "error": {"type": "boolean"},
    "id": {"const": "x"},
    "label": {"enum": ["=a"]},
}
SCHEMA = {
    "type": "object",
    "properties": PROPERTIES,
    "required": [*PROPERTIES],
    "additionalProperties": False,
    "x-guidance": {"whitespace_pattern": " ", "whitespace_flexible": False},
}
EXPAND = ["--json-schema", json.dumps(SCHEMA), "--max-tokens", 200, "--expand-json"]
LINES = [
    {"id": "a", "prompt": "ab", "label": "gold", "answer": 1},
    {"id": "cut", "prompt": "cd", "label": "gold", "answer": 2, "max_tokens": 3},
    {"id": "failed", "prompt": "", "label": "gold", "answer": 3},
    {"id": "b", "prompt": "ef", "label": "gold", "answer": 4},
]


def frame(path):
    if path.suffix == ".csv":
        return pd.read_csv(path, dtype_backend="numpy_nullable")
    if path.suffix == ".jsonl":
        return pd.read_json(path, lines=True, dtype_backend="numpy_nullable")
    return pd.read_parquet(path)


@pytest.mark.parametrize("suffix", ["parquet", "csv", "jsonl"])
def test_properties_are_typed_columns_in_every_command(run, cli, tmp_path, suffix):
    flags, out = [*EXPAND, "--output-field", "answer"], tmp_path / f"out.{suffix}"
    assert run(LINES, *flags, "-o", out)[0] == 3
    table = frame(out)
    written = [json.loads(table.answer[row]) for row in (0, 3)]
    assert table.score.dtype == table.completion_tokens.dtype == "Int64"
    assert table.score.dropna().tolist() == [one["score"] for one in written]
    assert table.error_1.dropna().tolist() == [one["error"] for one in written]
    assert table.score.isna().tolist() == [False, True, True, False]
    assert table.id.tolist() == [line["id"] for line in LINES] and table.id_1[0] == "x"
    assert table.answer_1.tolist() == [1, 2, 3, 4] and set(table.label_1) == {"gold"}

    nested, parts = tmp_path / "nested", [tmp_path / f"{n}.{suffix}" for n in range(2)]
    status, _, err = run(None, *EXPAND[:-1], "-o", nested, "--draft-file", out)
    assert status == 3 and "--draft-file" not in err
    for index, part in enumerate(parts):
        run(None, *flags, "-o", part, "--shard", f"{index}/2")
    merged = tmp_path / f"merged.{suffix}"
    cli("merge", *parts, "-o", merged)
    assert merged.read_bytes() == out.read_bytes() and cli("compare", nested, merged)[0] == 0
    for job, own in ((out, []), (nested, ["--expand-json"])):
        cli("status", job, "--export", tmp_path / "all.parquet", "--overwrite", *own)
        assert frame(tmp_path / "all.parquet").score.equals(table.score)


def test_column_flags_rewrite_a_stored_job_and_reach_an_unfinished_export(run, cli, tmp_path):
    out, some = tmp_path / "out.parquet", tmp_path / "some.parquet"
    with stopped_after(3):
        run(LINES, *EXPAND, "-o", out)
    assert cli("status", out, "--export", some)[0] == 0 and frame(some).score.count() == 1
    run(None, *EXPAND, "-o", out)
    assert "the journal has every result" in run(None, *EXPAND[:-1], "-o", out)[2]
    assert "score" not in frame(out)


@pytest.mark.parametrize("suffix", ["parquet", "csv", "jsonl"])
@pytest.mark.parametrize("second", ["no", "{label}"])
def test_each_choice_has_a_column_of_floats(run, cli, tmp_path, suffix, second):
    lines = [line | {"response": "theirs", "finish_reason": "theirs"} for line in LINES]
    flags, out = ["--choice", "yes", "--choice", second], tmp_path / f"out.{suffix}"
    run(lines, *flags, "-o", tmp_path / "nested")
    run(None, *flags, "-o", out, "--flat")
    table, first = frame(out), json.loads((tmp_path / "nested").read_text().splitlines()[0])
    assert pd.api.types.is_float_dtype(table.p_yes) and table.p_yes.count() == 3
    expected = [one["probability"] for one in first["choices"]]
    assert [table.p_yes[0], table[f"p_{second}"][0]] == pytest.approx(expected)
    assert set(table.response) == {"theirs"} and "finish_reason" not in table
    assert table.prompt_tokens[0] == first["usage"]["prompt_tokens"]
    assert cli("compare", tmp_path / "nested", out)[0] == 0


def test_the_types_of_a_pydantic_model():
    class Place(pydantic.BaseModel):
        city: str

    class Person(pydantic.BaseModel):
        age: int | None
        height: float
        colour: enum.Enum("Colour", {"red": "red"})
        places: list[Place]
        either: int | str
        parent: "Person | None"

    sampling = {"structured_outputs": {"json": json.dumps(Person.model_json_schema())}}
    layout, file = layout_for(ColumnFlags(expand_json=True), sampling, None, None), io.BytesIO()
    person = dict(
        age=3.0, height=2, colour="red", places=[{"city": "a"}], either=1, parent={"a": 1}
    )
    writer = OutputWriter(OutputFormat("parquet", True, layout=layout), file.write, None)
    for value in (person, {"age": 2**70, "height": "tall", "places": 1}, [1]):
        outputs = [{"text": json.dumps(value), "finish_reason": "stop"}]
        writer.write(Entry(0, {}, {"outputs": outputs, "usage": None, "error": None}))
    writer.finish()
    writer.close()
    table = pq.read_table(file).select([*person])
    assert table.schema.types[:3] == [pa.int64(), pa.float64(), pa.string()]
    as_text = {"either": "1", "parent": '{"a": 1}'}
    assert table.to_pylist() == [person | as_text, *[dict.fromkeys(person)] * 2]


def test_flags_that_cannot_be_honoured(run):
    assert "--json-schema" in run(LINES, "--expand-json")[2]
    for name in ("Error", "id", ""):
        assert "--output-field cannot be" in run(None, "--output-field", name)[2]


def test_merges_and_exports_go_to_a_url(run, cli, tmp_path):
    part, url = tmp_path / "part.csv", f"memory://{tmp_path.name}/out.csv"
    run(LINES, "-o", part, "--shard", "0/1")
    for _ in range(2):
        assert cli("merge", part, "-o", url)[0] == 3
    assert fsspec.filesystem("memory").cat(url) == part.read_bytes()
    export = ["status", part, "--export", url, "--output-field", "text"]
    assert "--overwrite" in cli(*export)[2]
    assert cli(*export, "--overwrite")[0] == 0 and "text" in pd.read_csv(url)
    assert "belongs to the job" in cli("status", part, "--export", f"file://{part}.journal")[2]
    status, _, err = cli("merge", part, "-o", "nowhere://me:secret@host/out.csv")
    assert status == 1 and "cannot write nowhere://host" in err and "secret" not in err
