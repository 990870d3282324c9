"""`batchgen embed` and `batchgen classify`: files, resuming, shards and batch lines."""

import base64
import contextlib
import csv
import json
import subprocess
import sys
import time

import numpy as np
import openai
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchgen import LLM
from batchgen.bench import embeddings
from harness import ON_GPU
from hosts import Host, NoNamespace
from jobs import stopped_after
from tiny_pooling import add_modules, matrix, save_encoder, texts

TEXTS = texts(12, longest=70)
TOO_LONG = "ab " * 100


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    made = {
        name: save_encoder("bert", tmp_path_factory.mktemp(name), **head)
        for name, head in dict(
            embed={}, rerank=dict(num_labels=1), label=dict(id2label={0: "keep", 1: "drop"})
        ).items()
    }
    add_modules(made["embed"], ("Pooling", {"word_embedding_dimension": 48}), ("Normalize", {}))
    return made


@pytest.fixture(scope="module")
def vectors(models):
    return matrix(LLM(models["embed"], device="cpu").embed(TEXTS, use_tqdm=False))


@pytest.fixture
def job(cli, models, tmp_path, monkeypatch):
    """job(model, *flags) runs on a table whose first row is too long."""
    monkeypatch.chdir(tmp_path)
    rows = [TOO_LONG, *TEXTS]
    pq.write_table(pa.table({"text": rows, "other": rows[::-1]}), "in.parquet")

    def call(model, *flags, command=None):
        command = command or ("embed" if model == "embed" else "classify")
        source = [] if "-i" in flags else ["-i", "in.parquet", "--prompt-field", "text"]
        return cli(command, "--model", models[model], "--device", "cpu", *source, *flags)

    return call


def test_every_format_has_the_same_bits(job, cli, vectors):
    for name in ("out.parquet", "out.csv", "out.jsonl"):
        status, _, err = job("embed", "-o", name)
        assert status == 3 and "202 tokens" in err and "--truncate" in err
    table = pq.read_table("out.parquet")
    assert table.schema.field("embedding").type == pa.list_(pa.float32(), 48)
    assert "response" not in table.column_names
    with open("out.csv", newline="") as cells, open("out.jsonl") as lines:
        forms = (
            table["embedding"].to_pylist(),
            [json.loads(row["embedding"] or "null") for row in csv.DictReader(cells)],
            [json.loads(line).get("embedding") for line in lines],
        )
    for failed, *found in forms:
        assert failed is None and np.array_equal(np.float32(found), vectors)
    assert cli("compare", "out.parquet", "out.jsonl")[0] == 0

    job("embed", "-o", "half.jsonl", "--dtype", "float16")
    status, report, _ = cli("compare", "out.csv", "half.jsonl")
    assert status == 1 and "12: the embedding or scores are over the tolerance" in report
    assert cli("compare", "out.csv", "half.jsonl", "--tolerance", 0.01)[0] == 0


@pytest.mark.parametrize("where", ["cpu", ON_GPU])
@pytest.mark.parametrize(
    ("model", "kind"),
    [("embed", "parquet"), ("embed", "jsonl"), ("label", "csv"), ("rerank", "parquet")],
)
def test_resuming_and_shards_give_the_same_bytes(model, kind, where, job, cli, tmp_path):
    if (model, kind) == ("embed", "parquet"):
        pytest.importorskip("pyarrow", "26")

    def run(name, *flags):
        return job(model, "-o", f"{name}.{kind}", "--device", where, *flags)

    assert run("whole")[0] == 3
    with stopped_after(5):
        assert run("resumed", "--max-num-seqs", 2)[0] == 130
    assert cli("status", f"resumed.{kind}", "--export", f"so-far.{kind}")[0] == 0
    report = cli("compare", f"so-far.{kind}", f"whole.{kind}")[1]
    assert "Different: 8 of 13 results.\n  8: only in B" in report
    assert "4 from earlier runs" in run("resumed", "--max-num-batched-tokens", 50)[2]
    for index in range(2):
        run(index, "--shard", f"{index}/2")
    cli("merge", f"0.{kind}", f"1.{kind}", "-o", f"merged.{kind}")
    whole, *others = (tmp_path / f"{name}.{kind}" for name in ("whole", "resumed", "merged"))
    assert [other.read_bytes() for other in others] == [whole.read_bytes()] * 2


def test_other_pooling_is_not_mixed_into_a_job(job, models, tmp_path):
    job("embed", "-o", "out.jsonl")
    status, _, err = job("embed", "-o", "out.jsonl", "--no-normalize")
    assert status == 1 and "--normalize" in err
    config = models["embed"] / "1_Pooling/config.json"
    saved = config.read_text()
    config.write_text('{"pooling_mode": "cls"}')
    status, _, err = job("embed", "-o", "out.jsonl")
    config.write_text(saved)
    assert status == 1 and "1_Pooling/config.json" in err


def test_a_classifiers_columns(job, models):
    assert job("rerank", "--pair-field", "other", "--truncate", "right", "-o", "s.parquet")[0] == 0
    table = pq.read_table("s.parquet").to_pydict()
    llm = LLM(models["rerank"], device="cpu", truncate="right")
    assert table["score"] == [one.score for one in llm.score(table["text"], table["other"])]

    job("label", "-o", "labels.parquet")
    failed, *rows = pq.read_table("labels.parquet").to_pylist()
    assert failed["label"] is failed["p_keep"] is None
    for row in rows:
        assert row["p_keep"] + row["p_drop"] == pytest.approx(1)
        assert row["p_" + row["label"]] >= 0.5


def test_commands_take_only_their_own_flags_and_models(job, cli):
    status, _, err = job("embed", command="run")
    assert status == 2 and "use `batchgen embed`" in err
    assert "use `batchgen classify`" in job("label", "--max-tokens", 3, command="run")[2]
    assert "use `batchgen classify`" in job("label", command="embed")[2]
    helps = {name: cli(name, "--help")[1] for name in ("run", "embed", "classify")}
    for flag, owner in [("--temperature", "run"), ("--pooling", "embed"), ("--pair-f", "classify")]:
        assert [name for name, text in helps.items() if flag in text] == [owner]
    status, out, _ = job("rerank", "--pair-field", "other", command="check")
    assert status == 3 and out.count("prompt_too_long") == 2


def test_a_conversation_from_columns(job, tmp_path):
    template = ["--chat-template", "{% for m in messages %}{{ m.content }} {% endfor %}"]
    turns = [{"role": "user", "content": "{q}"}, {"role": "assistant", "content": "{a}"}]
    filled = [turn | {"content": text} for turn, text in zip(turns, ("ab", "c"), strict=True)]
    (tmp_path / "cells.jsonl").write_text(json.dumps({"q": "ab", "a": "c"}))
    (tmp_path / "whole.jsonl").write_text(json.dumps({"messages": filled}))
    made = job("rerank", "-i", "cells.jsonl", "--messages", json.dumps(turns), *template)
    given = job("rerank", "-i", "whole.jsonl", *template)
    assert made[0] == 0 and json.loads(made[1])["score"] == json.loads(given[1])["score"]


def test_a_cell_that_spells_a_control_token_stays_text(cli, models, tmp_path):
    (path := tmp_path / "in.csv").write_text("text\na [SEP] b\n")
    flags = ["--model", models["embed"], "--template", "x {text}", "--show-prompt", 2]
    assert cli("check", path, *flags)[1].count("[SEP]") == 1


def batch(job, model, url, *bodies):
    with open("lines.jsonl", "w") as file:
        for number, body in enumerate(bodies):
            print(json.dumps({"custom_id": str(number), "url": url, "body": body}), file=file)
    out = job(model, "-i", "lines.jsonl", command="run")[1]
    return [json.loads(line)["response"]["body"] for line in out.splitlines()]


def test_embedding_lines(job, cli, vectors):
    bodies = [
        {"input": TEXTS[:3]},
        {"input": TEXTS[0], "dimensions": 8},
        {"input": TEXTS[1], "encoding_format": "base64"},
        {"input": "a", "dimensions": 49},
        {"input": "a", "temperature": 1},
    ]
    several, cut, packed, *failed = batch(job, "embed", "/v1/embeddings", *bodies)
    several, cut = (
        openai.types.CreateEmbeddingResponse.model_validate(body, strict=True)
        for body in (several, cut)
    )
    assert np.array_equal(np.float32([one.embedding for one in several.data]), vectors[:3])
    assert several.usage.total_tokens == sum(len(t.replace(" ", "")) + 2 for t in TEXTS[:3])
    assert cut.data[0].embedding == pytest.approx(vectors[0, :8] / np.linalg.norm(vectors[0, :8]))
    assert base64.b64decode(packed["data"][0]["embedding"]) == np.float32(vectors[1]).tobytes()
    assert "at most 48" in failed[0]["error"]["message"]
    assert "temperature" in failed[1]["error"]["message"]
    for name in ("out.jsonl", "out.parquet"):
        job("embed", "-i", "lines.jsonl", "-o", name, command="run")
    assert cli("compare", "out.jsonl", "out.parquet")[0] == 0


def test_score_and_rerank_lines(job, models):
    query, documents = TEXTS[0], TEXTS[1:5]
    scores = [one.score for one in LLM(models["rerank"], device="cpu").score(query, documents)]
    [scored] = batch(job, "rerank", "/v1/score", {"text_1": query, "text_2": documents})
    assert [item["score"] for item in scored["data"]] == scores
    body = {"query": query, "documents": documents, "top_n": 2}
    [ranked] = batch(job, "rerank", "/v1/rerank", body)
    best = sorted(zip(scores, documents, strict=True), reverse=True)[:2]
    assert [(one["relevance_score"], one["document"]["text"]) for one in ranked["results"]] == best
    [refused] = batch(job, "embed", "/v1/rerank", body)
    assert "the model gives embeddings" in refused["error"]["message"]


def test_a_flag_for_generated_text_is_refused(run, job, cli, tmp_path):
    line = {"custom_id": "a", "url": "/v1/embeddings", "body": {"input": "ab"}}
    (tmp_path / "batch.jsonl").write_text(json.dumps(line))
    job("embed", "-o", "part.jsonl", "--shard", "0/1")
    renamed = ("--output-field", "text")
    for status, _, err in (
        run([{"prompt": "a"}], "--convert", "embed", *renamed),
        run([{"prompt": "a"}], "--choice", "a", "--choice", "b", *renamed),
        job("embed", "-i", "batch.jsonl", *renamed, command="run"),
        cli("merge", "part.jsonl", *renamed),
        cli("status", "part.jsonl", "--export", "-", *renamed),
    ):
        assert status == 2 and "--output-field is for generated text" in err


@pytest.mark.parametrize("model", ["label", "rerank"])
def test_a_shard_whose_rows_all_fail_has_the_usual_columns(model, job, cli):
    for index in range(2):  # The first has only the row that is too long.
        job(model, "--limit", 2, "--shard", f"{index}/2", "-o", f"{index}.parquet")
    job(model, "--limit", 1, "-o", "nested.jsonl")
    cli("status", "nested.jsonl", "--export", "exported.parquet")
    failed, good, exported = map(pq.read_schema, ("0.parquet", "1.parquet", "exported.parquet"))
    assert failed == good and good.field("p_keep" if model == "label" else "score").type == "double"
    results = good.names.index("error")
    assert [*exported][exported.names.index("error") :] == [*good][results:]


def test_progress_names_the_work(job, models, monkeypatch, capfd):
    monkeypatch.setattr("batchgen.cli.display.LOG_SECONDS", 0)
    assert "Embedding: 0/13" in job("embed")[2] and "Classifying: 0/13" in job("label")[2]
    LLM(models["embed"], device="cpu").embed("ab")
    assert "Embedding: " in capfd.readouterr().err


def test_the_benchmarks_limit_never_adds_texts(cli, models, monkeypatch):
    monkeypatch.setattr(embeddings, "in_new_process", lambda name, work, *given: work(*given))
    flags = ["--model", models["embed"], "--device", "cpu", "--repeats", 1, "--json"]
    for limit, count in ((2, 2), (9, 3)):
        out = cli("bench", "embed", *flags, "--requests", 3, "--limit", limit)[1]
        assert json.loads(out)["requests"] == count


def test_an_encoder_has_one_backend(cli, models):
    status, out, _ = cli("backends", "--device", "cpu", "--model", models["label"])
    assert status == 0 and out.endswith("Chosen: sdpa (bidirectional)\n")


@pytest.mark.slow
def test_a_killed_job_resumes_to_the_same_bytes(job, models, tmp_path):
    pq.write_table(pa.table({"text": texts(1500)}), "in.parquet")
    assert job("embed", "-o", "whole.parquet")[0] == 0
    command = [sys.executable, "-m", "batchgen", "embed", "--model", models["embed"]]
    command += "--device cpu -i in.parquet --prompt-field text -o out.parquet".split()  # noqa: SIM905
    journal = tmp_path / "out.parquet.journal"
    with subprocess.Popen([*command, "--max-num-seqs", "1"]) as child:
        while child.poll() is None and not (journal.exists() and journal.stat().st_size > 20_000):
            time.sleep(0.005)
        child.kill()
    assert child.returncode == -9
    assert "from earlier runs" in job("embed", "-o", "out.parquet")[2]
    assert (tmp_path / "out.parquet").read_bytes() == (tmp_path / "whole.parquet").read_bytes()


@pytest.mark.slow
def test_ray_gives_the_same_bytes(job, models, tmp_path):
    pytest.importorskip("ray")
    job("embed", "-o", "whole.parquet")
    try:
        host = Host()
    except NoNamespace as error:
        pytest.skip(f"Ray is run only in a network namespace, and none can be made: {error}")
    flags = "--device cpu -i in.parquet --prompt-field text -o out.parquet -dp 2".split()  # noqa: SIM905
    with contextlib.closing(host):
        command = ["-m", "batchgen", "embed", "--model", str(models["embed"]), *flags]
        child = host.python(*command, folder=tmp_path)
        _, err = child.communicate(timeout=400)
    assert child.returncode == 3, err
    assert (tmp_path / "out.parquet").read_bytes() == (tmp_path / "whole.parquet").read_bytes()


@pytest.mark.slow
def test_the_benchmark(cli, models):
    flags = ["--model", models["embed"], "--device", "cpu", "--requests", 30, "--repeats", 1]
    status, out, err = cli("bench", "embed", *flags, "--peer", "sentence-transformers", "--json")
    assert status == 0, err
    ours, theirs = json.loads(out)["engines"]
    assert ours["speedup"] == 1 and theirs["largest_difference"] < 1e-5
