"""Shards, merged, are a single run. Anything else is refused."""

import gzip
import json
import resource
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from batchgen.platforms.cpu import CpuPlatform
from batchgen.protocol.errors import RequestError
from jobs import stopped_after

LINES = [
    *(json.dumps({"prompt": "ab" * (i % 3 + 1), "row": i}) for i in range(7)),
    "",
    *['{"id": "twin", "prompt": "a", "n": 2}'] * 4,
    '{"custom_id": "c", "body": {"prompt": "a\u2028b"}}',
    '{"id": "broken", ',
    '"the last"',
]


@pytest.fixture
def shard(cli, checkpoint, tmp_path):
    """shard("I/N", *flags) runs it into part-I, and gives the exit status and stderr."""
    (tmp_path / "in").write_text("\n".join(LINES))

    def call(which, *flags):
        common = ["--model", checkpoint(), "--device", "cpu", "--max-tokens", 6, "--temperature", 1]
        place = ["--shard", which] if which else []
        if which and "-o" not in flags:
            place += ["-o", tmp_path / f"part-{which.split('/')[0]}"]
        common += [] if "-i" in flags else ["-i", tmp_path / "in"]
        status, out, err = cli("run", *common, *place, *flags)
        return status, err if which else out

    return call


@pytest.fixture
def parts(shard, tmp_path):
    for index in range(3):
        shard(f"{index}/3")
    return [tmp_path / f"part-{index}" for index in range(3)]


@pytest.mark.parametrize(("count", "flags"), [(3, []), (1, []), (4, ["--limit", 3])])
def test_merged_shards_are_a_single_run(cli, shard, tmp_path, count, flags):
    status, expected = shard(None, *flags)
    assert status == (0 if flags else 3)
    with stopped_after(0 if flags else 2):
        assert shard(f"0/{count}", *flags)[0] == 130
    for index in range(count):
        shard(f"{index}/{count}", "--max-num-seqs", index + 1, *flags)
    assert cli("status", tmp_path / "part-0", "--export", tmp_path / "some")[0] == 0
    everything = sorted(tmp_path.glob("part-*"), reverse=True)
    assert cli("merge", *everything, "-o", tmp_path / "out")[0] == status
    assert (tmp_path / "out").read_bytes() == expected.encode()
    assert cli("merge", *everything)[:2] == (status, expected)


def test_a_shard_resumes_only_as_itself(shard, parts, tmp_path):
    assert "is finished, and the job is unchanged" in shard("0/3")[1]
    status, err = shard("0/2")
    assert status == 1 and "--shard was '0/3' and is now '0/2'" in err
    assert shard(None, "-o", parts[0])[0] == 1
    assert shard(None, "-o", tmp_path / "whole")[0] == 3
    assert "--shard" not in json.loads((tmp_path / "whole.manifest").read_text())["settings"]


@pytest.mark.parametrize("text", ["3/3", "0/0", "1", "-1/2", "a/b", ""])
def test_a_wrong_shard(run, text):
    status, _, err = run(['"a"'], f"--shard={text}")
    assert status == 2 and "--shard must be I/N" in err


def test_shards_from_other_machines(cli, shard, parts, tmp_path):
    """They have other names, times and folders, and no journals. One read a compressed copy."""
    (tmp_path / "in.gz").write_bytes(gzip.compress("\r\n".join(LINES).encode()))
    with mock.patch.object(CpuPlatform, "name", lambda self: "another CPU"):
        shard("2/3", "-i", tmp_path / "in.gz", "-o", tmp_path / "far")
    copies = [tmp_path / f"artefact-{index}" / "out" for index in range(3)]
    for source, copy in zip([*parts[:2], tmp_path / "far"], copies, strict=True):
        copy.parent.mkdir()
        copy.write_bytes(source.read_bytes())
        shutil.copy(f"{source}.manifest", f"{copy}.manifest")
    status, out, err = cli("merge", *copies)
    assert (status, out) == shard(None) and "artefact-2" in err and "'another CPU'" in err


def test_mismatched_shards(cli, shard, parts, checkpoint, tmp_path):
    (tmp_path / "edited").write_text("\n".join(LINES).replace('"row": 0', '"row": 9'))
    moved = shutil.copytree(checkpoint(), tmp_path / "moved")
    for number, (which, flags, cause) in enumerate(
        [
            ("2/4", [], "different splits: 0/3 and 2/4"),
            ("2/3", ["--seed", 1], "--seed is 0 in one and 1 in the other"),
            ("2/3", ["--model", checkpoint("llama")], "--model differs in config.json"),
            ("2/3", ["--model", moved], "OpenAI results that name the model"),
            ("2/3", ["--limit", 9], "different input (14 and 9 requests)"),
            ("2/3", ["-i", tmp_path / "edited"], "different input:"),
        ]
    ):
        odd = tmp_path / f"odd-{number}"
        shard(which, *flags, "-o", odd)
        status, out, err = cli("merge", *parts[:2], odd)
        assert (status, out) == (1, "") and cause in err and odd.name in err


def test_shards_merge_though_an_error_was_reworded(cli, shard, tmp_path):
    shard("1/2")
    with mock.patch.object(RequestError, "detached", lambda self: RequestError("other words")):
        shard("0/2")
    status, out, _ = cli("merge", *tmp_path.glob("part-*"))
    assert status == 3 and len(out.splitlines()) == 14 and "other words" in out


@pytest.mark.parametrize("date", ["", "{{ strftime_now('%d') }}"])
def test_shards_that_were_begun_on_different_days(cli, shard, tmp_path, monkeypatch, date):
    (tmp_path / "in").write_text('"a"\n"b"\n')
    flags = ["--chat", "--chat-template", date + "{{ messages[0].content }}"]
    for index in range(2):
        monkeypatch.setenv("SOURCE_DATE_EPOCH", str(86400 * (index + 1)))
        assert shard(f"{index}/2", *flags)[0] == 0
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "86400")
    if date:
        status, _, err = cli("merge", *tmp_path.glob("part-*"))
        assert status == 1 and "1970-01-02 and 1970-01-03" in err and "EPOCH=86400 " in err
        shard("1/2", *flags, "--overwrite")
    assert cli("merge", *tmp_path.glob("part-*"))[:2] == shard(None, *flags)


def test_a_corrected_line_runs_alone(cli, shard, parts, tmp_path):
    (tmp_path / "in").write_text("\n".join(LINES).replace('"broken", ', '"ok", "prompt": "c"}'))
    assert ["Nothing was run" in shard(f"{i}/3")[1] for i in range(3)] == [False, True, True]
    assert cli("merge", *parts)[:2] == shard(None)


def test_an_incomplete_set(cli, shard, parts, tmp_path):
    def refusal(*paths):
        status, _, err = cli("merge", *paths, "-o", tmp_path / "out")
        assert status == 1 and not list(tmp_path.glob("out*"))
        return err

    assert "shards 0/3, 2/3 are missing" in refusal(parts[1])
    assert "shard 1/3 is given twice" in refusal(*parts, parts[1])
    assert "absent does not exist" in refusal(*parts, tmp_path / "absent")
    assert "is a folder" in refusal(tmp_path)
    assert "is not a shard's output" in refusal(f"{parts[0]}.journal")
    shard(None, "-o", tmp_path / "whole")
    assert "whole is not a shard" in refusal(tmp_path / "whole")

    parts[2].write_bytes(parts[2].read_bytes()[:-1])
    assert "part-2 was changed" in refusal(*parts)
    manifest = Path(f"{parts[1]}.manifest")
    manifest.write_text(manifest.read_text().replace("whole_input", "other"))
    assert "part-1 is damaged" in refusal(*parts)
    manifest.unlink()
    assert "has no part-1.manifest" in refusal(*parts)
    for path in tmp_path.glob("part-0*"):
        path.unlink()
    with stopped_after(1):
        shard("0/3")
    assert "part-0 (shard 0/3) is unfinished" in refusal(*parts)
    assert "part-0 (shard 0/3) is unfinished" in refusal(*tmp_path.glob("part-0*"))


def test_merge_replaces_only_its_own_output(cli, parts, tmp_path):
    out, before = tmp_path / "out", parts[0].read_bytes()
    assert [cli("merge", *parts, "-o", out)[0] for _ in range(2)] == [3, 3]
    out.write_text("someone else's")
    assert cli("merge", *parts, "-o", out)[0] == 1 and out.read_text() == "someone else's"
    assert cli("merge", *parts, "-o", out, "--overwrite")[0] == 3
    status, _, err = cli("merge", *parts, "-o", parts[0], "--overwrite")
    assert status == 1 and "is also named as a shard" in err and parts[0].read_bytes() == before


def test_merge_needs_no_torch_and_few_descriptors(shard, tmp_path):
    for index in range(14):
        shard(f"{index}/14")
    code = "import sys; sys.modules['torch'] = None; import batchgen.__main__"
    process = subprocess.run(
        [sys.executable, "-c", code, "merge", *tmp_path.glob("part-*")],
        capture_output=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (12, 12)),
    )
    assert (process.returncode, process.stdout.decode()) == shard(None)
