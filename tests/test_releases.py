"""What was written against a release, or by one, keeps working."""

import dataclasses
import datetime
import json
import os
import shutil
from pathlib import Path

import pytest

from batchgen.job.resume.journal import key_of
from batchgen.job.resume.manifest import load_manifest
from batchgen.protocol.errors import RequestError
from batchgen.protocol.options import HARMLESS, Options
from batchgen.protocol.request import Request
from harness import DATA
from jobs import COMMAND_OF_0_2_1 as COMMAND
from jobs import files_of, stopped_after

COMMANDS_OF_0_3_0 = json.loads((DATA / "release-0.3.0" / "commands.json").read_text())


@pytest.fixture
def stored(tmp_path, monkeypatch):
    source = Path(__file__).parent / "data" / "release-0.2.1"
    monkeypatch.chdir(shutil.copytree(source, tmp_path / "job"))


@pytest.fixture
def job_of_0_3_0(tmp_path, monkeypatch):
    """job_of_0_3_0(name) gives its command and its outputs' paths. Today is a later day."""
    monkeypatch.chdir(shutil.copytree(DATA / "release-0.3.0", tmp_path / "job"))
    then = datetime.datetime(2026, 12, 31, 12).timestamp()
    for manifest in Path().glob("*/*.manifest"):
        os.utime(manifest, (then, then))
    monkeypatch.setenv("SOURCE_DATE_EPOCH", str(int(then) + 40 * 86400))

    def job(name):
        suffix = name if name in ("csv", "parquet") else "jsonl"
        stems = ("whole", "killed", "part-0", "part-1")
        return COMMANDS_OF_0_3_0[name].split(), *(Path(name, f"{x}.{suffix}") for x in stems)

    return job


def lines_of(path):
    return [*map(json.loads, Path(path).read_bytes().splitlines())]


def results_of(path):
    return {line["id"]: line for line in lines_of(path)}


def outcomes_of(output):
    """What a journal holds for each id, however often it holds it."""
    found = {}
    for entry in lines_of(f"{output}.journal"):
        outcome = found.setdefault((entry["id"], entry["occurrence"]), entry["outcome"])
        assert outcome == entry["outcome"]
    return found


@pytest.mark.parametrize("name", COMMANDS_OF_0_3_0)
def test_jobs_of_0_3_0_open(cli, job_of_0_3_0, name):
    _, whole, killed, *parts = job_of_0_3_0(name)
    total = json.loads(cli("status", whole, "--json")[1])["done"]
    assert total >= 8 and cli("status", killed)[1].startswith("Stopped: ")
    merged = f"merged{whole.suffix}"
    assert cli("merge", *parts, "-o", merged)[0] in (0, 3)
    if name != "parquet":  # Its footer has pyarrow's version.
        assert Path(merged).read_bytes() == whole.read_bytes()
    for export in ("all.jsonl", "all.csv", "all.parquet"):
        assert cli("status", whole, "--export", export)[0] == 0
    id_field = ["--id-field", "review_id"] * (name == "csv")
    for other in (merged, "all.jsonl", "all.csv", "all.parquet"):
        status, report, _ = cli("compare", whole, other, "--json", *id_field)
        assert (status, json.loads(report)["results"]) == (0, total)

    assert cli("status", killed, "--export", f"some{whole.suffix}")[0] == 0
    report = json.loads(cli("compare", whole, f"some{whole.suffix}", "--json", *id_field)[1])
    done = json.loads(cli("status", killed, "--json")[1])["done"]
    assert report["kinds"] == {"only_in_a": total - done}


@pytest.mark.parametrize("name", COMMANDS_OF_0_3_0)
def test_a_job_killed_under_0_3_0_resumes_with_its_results(cli, job_of_0_3_0, name):
    command, whole, killed, *_ = job_of_0_3_0(name)
    kept = outcomes_of(killed)
    with stopped_after(1):  # The first attempt replaces the manifest and the progress file.
        status, _, err = cli(*command, "-o", killed)
    assert status == 130 and f"Resuming: {len(kept)} done" in err
    assert cli(*command, "-o", killed)[0] in (0, 3)
    assert outcomes_of(killed).items() >= kept.items()
    report = json.loads(cli("compare", whole, killed, "--json", "--tolerance", 1e-4)[1])
    # These spell a control token, which 0.3.0 gave to the model as one.
    corrected = {"forged-2", "r5", 105}
    assert {difference["id"] for difference in report["differences"]} <= corrected


@pytest.mark.parametrize("name", COMMANDS_OF_0_3_0)
def test_a_finished_job_of_0_3_0_needs_no_more_work(cli, job_of_0_3_0, monkeypatch, name):
    command, whole, *_ = job_of_0_3_0(name)
    same_machine = json.loads(Path(f"{whole}.manifest").read_text())["environment"]
    later = same_machine | {"batchgen": "later"}
    monkeypatch.setattr("batchgen.job.resume.identity.environment_of", lambda config: later)
    before = shutil.copy(whole, f"before{whole.suffix}")
    status, _, err = cli(*command, "-o", whole)
    assert status in (0, 3) and "the journal has every result" in err
    id_field = ["--id-field", "review_id"] * (name == "csv")
    assert cli("compare", before, whole, *id_field)[0] == 0


def test_a_job_of_0_3_0_keeps_its_defaults_and_its_date(cli, job_of_0_3_0):
    command, whole, killed, *_ = job_of_0_3_0("chats")
    journal = Path(f"{killed}.journal")
    journal.write_bytes(journal.read_bytes().splitlines(keepends=True)[0])
    assert cli(*command, "-o", killed)[0] == 3
    then, now = results_of(whole), results_of(killed)
    for name in ("unlimited-2", "short-2", "regex-2", "answered-2", "fields-2"):
        assert now[name] == then[name]
    date = slice(len("<31 Dec 2026"))
    assert now["forged-2"]["prompt_token_ids"][date] == then["forged-2"]["prompt_token_ids"][date]

    assert cli(*command, "-o", killed, "--overwrite")[0] == 3
    afresh = results_of(killed)
    assert afresh["short-2"]["outputs"][0]["reasoning"] == "QQQ" and afresh["answered-2"]["error"]
    assert "metadata" not in afresh["fields-2"]
    assert afresh["forged-2"]["prompt_token_ids"][date] != now["forged-2"]["prompt_token_ids"][date]


def test_fields_that_0_3_0_took_for_data_stay_data_in_its_jobs(cli, job_of_0_3_0):
    command, whole, killed, *_ = job_of_0_3_0("prompts")
    assert cli(*command, "-o", killed)[0] == 3
    assert results_of(killed)["data"] == results_of(whole)["data"]


def test_an_edited_line_does_not_get_the_result_of_another_release(cli, job_of_0_3_0):
    command, _, killed, *_ = job_of_0_3_0("prompts")
    source, before = Path("prompts.jsonl"), files_of(killed)
    source.write_bytes(source.read_bytes().replace(b'"q1", "prompt": "', b'"q1", "prompt": "new'))
    status, _, err = cli(*command, "-o", killed)
    assert status == 1 and "1 of the results" in err and "id 'q1'" in err
    assert files_of(killed) == before
    assert "Resuming: 3 done" in cli(*command, "-o", killed, "--overwrite")[2]
    assert results_of(killed)["q1"]["usage"]["prompt_tokens"] == 13


def test_results_of_cells_that_0_2_1_read_differently_are_not_replaced(cli, stored):
    """That release turned CRLF within a cell into LF. It was killed after its fourth result."""
    shutil.copytree(DATA / "release-0.2.1-crlf", ".", dirs_exist_ok=True)
    command, killed = [*COMMAND[:9], "-i", "in.csv", "-o", "killed.jsonl"], Path("killed.jsonl")
    before, kept = files_of(killed), outcomes_of(killed)
    status, _, err = cli(*command)
    assert status == 1 and "2 of the results" in err and "id 'q1'" in err and "0.2.1" in err
    assert files_of(killed) == before
    assert cli("status", killed, "--export", "so-far.jsonl")[0] == 0
    exported = {line["id"]: line["outputs"] for line in lines_of("so-far.jsonl")}
    assert exported == {name: outcome["outputs"] for (name, _), outcome in kept.items()}
    status, _, err = cli(*command, "--overwrite")
    assert status == 0 and "Resuming: 2 done, 4 to go" in err and "They run again" in err


def test_a_job_killed_under_0_2_1_resumes(cli, stored):
    kept = Path("killed.jsonl.journal").read_bytes()
    status, _, err = cli(*COMMAND, "-o", "killed.jsonl")
    assert status == 3 and "Resuming: 8 done, 4 to go" in err
    journal = Path("killed.jsonl.journal").read_bytes()
    assert journal.startswith(kept) and journal.count(b"\n") == 11  # One line is a bad request.

    # Another machine may round otherwise, so what ran here is compared with a run here.
    then = Path("whole.jsonl").read_bytes().splitlines()
    here = cli(*COMMAND)[1].encode().splitlines()
    ran_here = (0, 4, 10, 11)
    expected = [(here if i in ran_here else then)[i] for i in range(12)]
    assert Path("killed.jsonl").read_bytes().splitlines() == expected
    assert not Path("killed.jsonl.batchgen-draft").exists()


def test_the_defaults_of_0_2_1_give_its_result_lines(cli, stored, monkeypatch):
    """The template opens a reasoning. Each line's logit_bias leaves nothing to rounding."""
    defaults = load_manifest(Path("killed.jsonl.manifest"), remedy="").defaults

    class Older(Options):
        def __post_init__(self):
            super().__post_init__()
            self.defaults = defaults

    monkeypatch.setattr("batchgen.cli.flags.Options", Older)
    turns = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    flags = ["--chat-template", turns + "{{ mood }}{# </think> #}", "--return-token-ids"]
    flags += [
        "--chat-template-kwargs",
        '{"mood":"<think>","add_generation_prompt":false}',
        "--max-tokens",
        3,
    ]
    status, out, _ = cli(*COMMAND[:7], *flags, "-i", "chats.jsonl")
    assert (status, out) == (0, Path("chats-results.jsonl").read_text())


def test_shards_of_0_2_1_merge(cli, stored):
    status, _, err = cli("merge", "part-1.jsonl", "part-0.jsonl", "-o", "merged.jsonl")
    assert status == 3 and "Merged 2 shards: 12 requests, 1 failed" in err
    assert Path("merged.jsonl").read_bytes() == Path("whole.jsonl").read_bytes()


def test_a_shard_of_0_2_1_is_not_merged_with_one_that_has_other_defaults(cli, stored):
    assert cli(*COMMAND, "--shard", "1/2", "-o", "today.jsonl")[0] == 3
    status, out, err = cli("merge", "part-0.jsonl", "today.jsonl")
    assert (status, out) == (1, "") and "chat_max_tokens is 256 in one" in err
    assert cli(*COMMAND, "--shard", "0/2", "-o", "part-0.jsonl", "--overwrite")[0] == 0
    assert cli("merge", "part-0.jsonl", "today.jsonl")[:2] == cli(*COMMAND)[:2]


def unfinish(part, results=0):
    """Put a finished shard's files back to how they were before its end."""
    manifest, journal = Path(f"{part}.manifest"), Path(f"{part}.journal")
    unfinished = json.loads(manifest.read_text()) | {"outputs": [], "finished": None}
    manifest.write_text(json.dumps(unfinished))
    journal.write_bytes(b"".join(journal.read_bytes().splitlines(keepends=True)[:results]))
    Path(part).unlink()


def word_errors_as(monkeypatch, message):
    monkeypatch.setattr(RequestError, "detached", lambda self: RequestError(message, self.code))


OLD_WORDING = "top_p must be at most 1, not 7"  # of the one invalid line in these jobs


@pytest.mark.parametrize("results", [0, 2])
def test_a_killed_shard_of_0_2_1_resumes_and_merges_with_its_sibling(
    cli, stored, monkeypatch, results
):
    word_errors_as(monkeypatch, OLD_WORDING)
    unfinish("part-1.jsonl", results)
    assert cli(*COMMAND, "--shard", "1/2", "-o", "part-1.jsonl")[0] == 3
    status, out, _ = cli("merge", "part-0.jsonl", "part-1.jsonl")
    lines = out.encode().splitlines()
    assert status == 3 and lines[::2] == Path("part-0.jsonl").read_bytes().splitlines()
    assert lines[1::2] == Path("part-1.jsonl").read_bytes().splitlines()


@pytest.mark.parametrize("change", [None, "input", "wording"])
def test_shards_of_two_releases_merge_only_on_one_input(cli, job_of_0_3_0, monkeypatch, change):
    command, _, _, *parts = job_of_0_3_0("prompts")
    environment = json.loads(Path(f"{parts[0]}.manifest").read_text())["environment"]
    later = environment | {"batchgen": "later"}
    monkeypatch.setattr("batchgen.job.resume.identity.environment_of", lambda config: later)
    word_errors_as(monkeypatch, "other words" if change == "wording" else OLD_WORDING)
    if change == "input":
        source = Path("prompts.jsonl")  # The third line belongs to the finished shard.
        source.write_bytes(source.read_bytes().replace(b'"bc"}', b'"bd"}'))
    unfinish(parts[1])
    assert cli(*command, "--shard", "1/2", "-o", parts[1])[0] == 3
    status, out, err = cli("merge", *parts)
    if not change:
        assert status == 3 and out
        return
    assert (status, out) == (1, "") and f"run the command of {parts[0]} again" in err
    err = cli(*command, "--shard", "0/2", "-o", parts[0])[2]
    assert ("those lines were edited" if change == "input" else "Nothing was run") in err
    assert cli("merge", *parts)[0] == (1 if change == "input" else 3)


@pytest.mark.parametrize(
    ("value", "marks", "counts"), [(True, {}, False), (False, {}, True), (False, HARMLESS, False)]
)
def test_a_new_option_counts_unless_harmless(cli, stored, monkeypatch, value, marks, counts):
    @dataclasses.dataclass(kw_only=True)
    class Later(Options):
        novelty: bool = dataclasses.field(default=True, metadata=marks)

        def __post_init__(self):
            super().__post_init__()
            self.novelty = value

    monkeypatch.setattr("batchgen.cli.flags.Options", Later)
    status, _, err = cli(*COMMAND, "-o", "killed.jsonl")
    assert status == (1 if counts else 3)
    assert ("--novelty was unset and is now False" in err) == counts


def test_a_new_field_of_a_request_joins_its_key_when_set():
    @dataclasses.dataclass
    class Later(Request):
        novelty: int = 0

    assert key_of(Request(0, "a")) == key_of(Later(0, "a")) != key_of(Later(0, "a", novelty=1))
