"""The manual's examples run as written, and its links, flags and chart are complete.

The quick tests put a tiny random model in place of the one that a page names. The slow tests use
the real model, and also check that its answers make sense.
"""

import contextlib
import csv
import dataclasses
import json
import os
import re
import runpy
import subprocess
from pathlib import Path

import jsonschema
import pyarrow.parquet as pq
import pytest

import tiny_vision
from batchgen import SamplingParams
from hosts import Host, NoNamespace
from tiny_pooling import save_encoder

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "examples/README.md", *sorted(DOCS.rglob("*.md"))]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DOCLING = "ibm-granite/granite-docling-258M"

CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
# A here-document, or a line with its continuation lines.
STATEMENT = re.compile(r".*<<'EOF'\n(?:.*\n)*?EOF\n|(?:.*\\\n)*.+\n")
SETUP_COMMANDS = ("pip install", "make test")
RAY_FLAGS = {"--data-parallel-size", "--ray-address"}


class Reader:
    """Follows a page in an empty folder. batchgen runs in this process, which saves its imports."""

    def __init__(self, cli, model):
        self.cli = cli
        self.model = str(model)
        self.has_real_model = model == SMOL
        self.printed = []  # each batchgen command's stdout
        self.variables = {}  # what the Python examples define
        self.ray_commands = []  # left for the test, since Ray may run only on a Host

    def follow(self, page):
        text = (ROOT / page).read_text().replace(SMOL, self.model)
        for language, code in CODE_BLOCK.findall(text):
            if language == "python":
                exec(code, self.variables)
            elif language == "sh":
                for statement in STATEMENT.findall(code):
                    self._run(statement)

    def _run(self, statement):
        if statement.startswith("batchgen "):
            expanded = bash(statement.replace("batchgen", r"printf '%s\0'", 1))
            arguments = expanded.split("\0")[:-1]
            if RAY_FLAGS.intersection(arguments):
                self.ray_commands.append(arguments)
                return
            status, out, err = self.cli(*arguments)
            assert status == 0, statement + out + err
            self.printed.append(out)
        elif not statement.startswith(SETUP_COMMANDS):
            bash(statement)


def bash(script):
    return subprocess.run(["bash", "-ec", script], check=True, capture_output=True).stdout.decode()


def json_lines(name):
    return [json.loads(line) for line in Path(name).read_bytes().splitlines()]


def csv_rows(name):
    with open(name, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.fixture(params=["tiny", pytest.param("real", marks=pytest.mark.slow)])
def reader(request, cli, checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")
    return Reader(cli, SMOL if request.param == "real" else checkpoint())


def test_the_readme(reader):
    reader.follow("README.md")
    outputs = {result["id"]: result["outputs"] for result in json_lines("out.jsonl")}
    assert [len(samples) for samples in outputs.values()] == [1, 1, 2, 1]
    assert outputs["json"][0]["text"].startswith("{")
    if reader.has_real_model:
        assert outputs["capital"][0]["text"] == "The capital of France is Paris."
        assert "Jupiter" in outputs["chat"][0]["text"]
        assert json.loads(outputs["json"][0]["text"])["city"] in ("Tokyo", "Kyoto")


def test_the_python_page(reader, capfd):
    reader.follow("docs/python.md")
    reply, scored = reader.variables["reply"], reader.variables["scored"]
    assert 0 < len(reply.outputs[0].token_ids) <= 16
    assert sum(choice.probability for choice in scored.choices) == pytest.approx(1)
    assert re.findall(r"^(\d) \+ 1 =", capfd.readouterr().out, re.MULTILINE) == ["0", "1", "2"]
    if reader.has_real_model:
        assert "Tokyo" in reply.outputs[0].text
        assert scored.choice == " Paris"


def test_labelling_a_table(reader):
    reader.follow("docs/guides/label-a-table.md")
    assert "Review: Great blender, it crushes ice in seconds.\nIs this" in reader.printed[1]
    rows = csv_rows("labels.csv")
    assert [row["review"] for row in rows] == [row["review"] for row in csv_rows("reviews.csv")]
    assert csv_rows("so-far.csv") == rows
    for row in rows:
        chances = {label["text"]: label["probability"] for label in json.loads(row["choices"])}
        assert list(chances) == ["Positive", "Negative"]
        assert row["choice"] == max(chances, key=chances.get)
    if reader.has_real_model:
        assert [row["choice"] for row in rows] == ["Positive", "Negative"] * 2


def test_making_a_data_set(reader):
    reader.follow("docs/guides/make-a-data-set.md")
    samples = pq.read_table("quiz.parquet").to_pylist()
    assert [row["id"] for row in samples] == ["moon", "moon", "rivers", "rivers"]
    assert len({row["response"] for row in samples}) == 4
    whole = [json.loads(row["response"]) for row in samples if row["finish_reason"] == "stop"]
    assert whole
    for record in whole:
        jsonschema.validate(record, json.loads(Path("quiz.json").read_text()))
    judged = reader.variables["rows"]
    assert [row["response"] for row in judged] == [row["response"] for row in samples]
    assert {row["choice"] for row in judged} <= {"Yes", "No"}
    if reader.has_real_model:
        assert len(whole) == 4
        assert reader.variables["kept"]


def test_chaining_steps(reader):
    reader.follow("docs/guides/chain-steps.md")
    rows = csv_rows("answers.csv")
    assert [row["verdict"] in ("Yes", "No") for row in rows] == [True, True]
    calls = sum(int(row["tries"]) + 1 for row in rows)
    assert len(json_lines("answers.csv.journal")) == calls  # The second run reused the answers.
    if reader.has_real_model:
        assert all(row["capital"] in row["answer"] for row in rows)


def test_the_programs_page(reader):
    reader.follow("docs/programs.md")
    [row], [result] = reader.variables["rows"], json_lines("answers.jsonl")
    first, second = result["outputs"][0]["turns"]
    assert row["verdict"] in ("Yes", "No") and second == result["outputs"][0]["text"]
    if reader.has_real_model:
        assert "Tokyo" in row["answer"] and "Paris" in first and "Rome" in second


def test_cleaning_a_data_set(reader, tmp_path):
    text = (DOCS / "guides/clean-a-data-set.md").read_text()
    if not reader.has_real_model:
        labels = {0: "NEGATIVE", 1: "POSITIVE"}
        save_encoder("bert", tmp_path / "sentence-transformers/all-MiniLM-L6-v2")
        save_encoder(
            "distilbert", tmp_path / re.search(r"distilbert/\S+", text)[0], id2label=labels
        )
    reader.follow("docs/guides/clean-a-data-set.md")
    vectors, kept = reader.variables["vectors"], reader.variables["kept"]
    assert len(vectors) == 16 > len(kept) == len(pq.read_table("scored.parquet"))
    assert (vectors @ vectors[kept].T).max(1).min() >= 0.85
    if reader.has_real_model:
        assert set(reader.variables["clean"]["product"].to_pylist()) == {"blender", "tent"}


@pytest.mark.parametrize("model", ["tiny", pytest.param("real", marks=pytest.mark.slow)])
def test_reading_pdfs(cli, tmp_path, monkeypatch, model):
    monkeypatch.chdir(tmp_path)
    if model == "tiny":
        tiny_vision.save("idefics3", tmp_path / DOCLING)  # A folder comes before the hub.
    reader = Reader(cli, SMOL)
    reader.follow("docs/guides/read-pdfs.md")
    rows = pq.read_table("pages.parquet").to_pylist()
    ids = ["invoice.pdf#page=1", "letter.pdf#page=1", "letter.pdf#page=2"]
    assert [(row["id"], row["error"]) for row in rows] == [(one, None) for one in ids]
    documents = reader.variables["documents"]
    assert documents["letter.pdf"] == [row["response"] for row in rows[1:]]
    if model == "real":
        assert "1042" in documents["invoice.pdf"][0] and "Friday" in documents["letter.pdf"][1]


def test_evaluating(reader):
    reader.follow("docs/guides/evaluate.md")
    references = [row["reference"] for row in csv_rows("examples/judge/questions.csv")]
    assert [r["metadata"]["reference"] for r in reader.variables["results"]] == references
    rows = csv_rows("scores.csv")
    options = [[option["text"] for option in json.loads(row["choices"])] for row in rows]
    assert options == [[" Rome", " Paris"], [" Seoul", " Tokyo"]]
    if reader.has_real_model:
        assert reader.variables["right"] >= 3
        assert [row["choice"] for row in rows] == [" Paris", " Tokyo"]


def test_guarding_a_release(reader):
    reader.follow("docs/guides/guard-a-release.md")
    results = json_lines("golden.jsonl")
    results[-1]["score"]["logprob"] -= 0.01
    Path("now.jsonl").write_text("".join(json.dumps(result) + "\n" for result in results))
    page = (DOCS / "guides/guard-a-release.md").read_text()
    status, report, _ = reader.cli(*re.search(r"batchgen (compare .*)", page)[1].split())
    assert status == 1
    assert report.startswith("id 'score'")


def test_shards_give_the_bytes_of_the_readmes_job(reader):
    reader.follow("README.md")
    reader.follow("docs/guides/use-a-cluster.md")
    assert Path("merged.jsonl").read_bytes() == Path("out.jsonl").read_bytes()


@pytest.mark.slow
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_ray_gives_the_bytes_of_the_shards(reader, tmp_path, monkeypatch):
    pytest.importorskip("ray")
    reader.follow("docs/guides/use-a-cluster.md")
    assert len(reader.ray_commands) == 2
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # A host has no network. The shards cached the model.
    for arguments in reader.ray_commands:
        try:
            host = Host()
        except NoNamespace as error:
            pytest.skip(f"Ray is run only in a network namespace, and none can be made: {error}")
        with contextlib.closing(host):
            if "--ray-address" in arguments:
                host.start_ray("--head", "--port=6379", "--num-cpus=2")
            job = host.python("-m", "batchgen", *arguments, folder=tmp_path)
            _, err = job.communicate(timeout=300)
        assert job.returncode == 0, err
        assert Path(arguments[-1]).read_bytes() == Path("merged.jsonl").read_bytes()


def prose(page):
    return CODE_BLOCK.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_resolve_and_reach_every_page():
    broken, reached = [], set()
    for page in PAGES:
        for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
            path, _, anchor = link.partition("#")
            target = (page.parent / path if path else page).resolve()
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
            if page == ROOT / "README.md":
                reached.add(target)
    assert broken == []
    assert {page.resolve() for page in PAGES[1:]} <= reached


def test_pages_that_the_source_names_exist():
    source = "".join(path.read_text() for path in (ROOT / "batchgen").rglob("*.py"))
    named = set(re.findall(r"docs/[\w/-]+\.md", source))
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_every_flag_and_sampling_field_is_documented(typer_command):
    words = set(re.findall(r"[\w-]+", "".join(page.read_text() for page in PAGES)))
    flags = {
        flag
        for command in (typer_command, *typer_command.commands.values())
        for parameter in command.params
        for flag in (*parameter.opts, *parameter.secondary_opts)
        if flag.startswith("-")
    }
    assert "--max-tokens" in flags
    assert flags - words == set()
    requests = (DOCS / "requests.md").read_text()
    fields = [field.name for field in dataclasses.fields(SamplingParams)]
    assert [name for name in fields if f"`{name}`" not in requests] == []


def test_the_chart_shows_the_table():
    script = runpy.run_path(str(ROOT / "scripts/draw_chart.py"))
    assert script["speedups"]("| `chat` | float32 | 2.0 s | 5 s |") == {"chat": {"float32": 2.5}}
    drawn = script["chart"]((DOCS / "performance.md").read_text())
    assert script["CHART"].read_text() == drawn, "run scripts/draw_chart.py"
