"""What was written against a release, or by one, keeps working."""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest

from batchgen.data.options import HARMLESS, Options
from batchgen.data.request import Request
from batchgen.job.resume.journal import key_of
from jobs import COMMAND_OF_0_2_1 as COMMAND


@pytest.fixture
def stored(tmp_path, monkeypatch):
    source = Path(__file__).parent / "data" / "release-0.2.1"
    monkeypatch.chdir(shutil.copytree(source, tmp_path / "job"))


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


def test_conversations_give_the_result_lines_of_0_2_1(cli, stored):
    """The template opens a reasoning. Each line's logit_bias leaves nothing to rounding."""
    turns = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    flags = ["--chat-template", turns + "{{ mood }}{# </think> #}", "--return-token-ids"]
    flags += ["--chat-template-kwargs", '{"mood":"<think>"}', "--max-tokens", 3]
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


@pytest.mark.parametrize("results", [0, 2])
def test_a_killed_shard_of_0_2_1_resumes_and_merges_with_its_sibling(cli, stored, results):
    """The killed shard is a finished one, put back to how its files were before its end."""
    manifest, journal = Path("part-1.jsonl.manifest"), Path("part-1.jsonl.journal")
    unfinished = json.loads(manifest.read_text()) | {"outputs": [], "finished": None}
    manifest.write_text(json.dumps(unfinished))
    journal.write_bytes(b"".join(journal.read_bytes().splitlines(keepends=True)[:results]))
    Path("part-1.jsonl").unlink()
    assert cli(*COMMAND, "--shard", "1/2", "-o", "part-1.jsonl")[0] == 3
    status, out, _ = cli("merge", "part-0.jsonl", "part-1.jsonl")
    lines = out.encode().splitlines()
    assert status == 3 and lines[::2] == Path("part-0.jsonl").read_bytes().splitlines()
    assert lines[1::2] == Path("part-1.jsonl").read_bytes().splitlines()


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
    @dataclasses.dataclass(frozen=True)
    class Later(Request):
        novelty: int = 0

    assert key_of(Request(0, "a")) == key_of(Later(0, "a")) != key_of(Later(0, "a", novelty=1))
