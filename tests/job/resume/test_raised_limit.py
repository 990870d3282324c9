"""A higher --max-tokens runs only what was cut, and ends with the bytes of a fresh job."""

import json
from unittest import mock

import pytest

from batchgen.engine.llm_engine import LLMEngine
from batchgen.job.resume.manifest import Manifest
from jobs import before_each_result, files_of, stopped_after

SAMPLED = ["--temperature", 1, "--return-token-ids"]
LINES = [
    {"id": "ended", "prompt": "a", "structured_outputs": {"choice": ["q"]}},
    {"id": "own limit", "prompt": "b", "max_tokens": 2, "ignore_eos": True},
    {"id": "failed", "prompt": ""},
    *({"id": n, "prompt": "cd" * n, "n": n, "ignore_eos": True} for n in (1, 2, 3)),
]


@pytest.fixture
def job(run, tmp_path):
    """job(limit) runs into one output. job(limit, name) gives a fresh job's bytes."""

    def call(limit, name="out", lines=LINES):
        status, _, err = run(lines, *SAMPLED, "--max-tokens", limit, "-o", tmp_path / name)
        return (status, err) if name == "out" else (tmp_path / name).read_bytes()

    call(4)
    return call


def test_only_cut_requests_run_with_their_old_outputs_as_drafts(job, tmp_path):
    old = {
        line["id"]: line for line in map(json.loads, (tmp_path / "out").read_bytes().splitlines())
    }
    with mock.patch.object(LLMEngine, "submit", autospec=True, side_effect=LLMEngine.submit) as spy:
        assert job(9)[0] == 3
    ran = {one.id: one for call in spy.call_args_list for one in call.args[1].values()}
    assert [*ran] == ["failed", 1, 2, 3]
    assert [[*draft.token_ids] for draft in ran[2].drafts] == [
        one["token_ids"] for one in old[2]["outputs"]
    ]
    assert (tmp_path / "out").read_bytes() == job(9, "fresh")
    before = files_of(tmp_path / "out")
    status, err = job(8)
    assert status == 1 and "--max-tokens was 9" in err and files_of(tmp_path / "out") == before


@pytest.mark.parametrize("last_limit", [9, 12])
def test_a_kill_after_the_limit_was_raised(job, cli, tmp_path, last_limit):
    with stopped_after(2):
        assert job(9)[0] == 130
    exported = [*map(json.loads, cli("status", tmp_path / "out", "--export", "-")[1].splitlines())]
    assert [line["usage"]["completion_tokens"] for line in exported[3:]] == [9 * exported[3]["id"]]
    ran = []
    with before_each_result(ran.append):
        job(last_limit)
    assert len(ran) == (3 if last_limit == 9 else 4)
    assert (tmp_path / "out").read_bytes() == job(last_limit, "fresh")


@pytest.mark.parametrize("last_limit", [4, 9])
def test_a_kill_between_the_journal_and_the_manifest(job, tmp_path, last_limit):
    with mock.patch.object(Manifest, "save", side_effect=KeyboardInterrupt):
        assert job(9)[0] == 130
    job(last_limit)
    assert (tmp_path / "out").read_bytes() == job(last_limit, "fresh")


def test_a_line_that_is_restored_after_the_limit_was_raised(job, tmp_path):
    job(9, lines=[*LINES[:-1], LINES[-1] | {"prompt": "edited"}])
    job(9)
    assert (tmp_path / "out").read_bytes() == job(9, "fresh")


def test_a_job_that_had_the_default_limit(cli, checkpoint, tmp_path):
    command = ["run", "--model", checkpoint(), "--device", "cpu", "--prompt", "a", "--ignore-eos"]
    stored = [*command, "-o", tmp_path / "out"]
    assert cli(*stored)[0] == 0 and cli(*stored, "--max-tokens", 255)[0] == 1
    assert cli(*stored, "--max-tokens", 260)[0] == 0
    assert (tmp_path / "out").read_bytes() == cli(*command, "--max-tokens", 260)[1].encode()


def test_a_truncating_job_keeps_its_limit(run, tmp_path):
    flags = ["--truncate", "left", "-o", tmp_path / "out"]
    run(LINES[:1], *flags)
    assert "--max-tokens was 4" in run(None, *flags, "--max-tokens", 9)[2]
