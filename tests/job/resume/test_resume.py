"""A job never loses work, and never mixes results that do not belong together."""

import json
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest

import tiny
from batchgen.formats import disk
from batchgen.job.resume.journal import Journal
from batchgen.platforms.cpu import CpuPlatform
from harness import DATA, program
from jobs import Sampled, before_each_result, files_of

LINES = [{"id": f"q{i}", "prompt": "ab" * (i + 1), "temperature": 1} for i in range(8)]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def job(run, out):
    """job(lines, *flags) gives the exit status, the ids that the engine ran, and stderr."""

    def call(lines, *flags, stop_after=None):
        ran = []

        def spy(result):
            if len(ran) == stop_after:
                raise KeyboardInterrupt
            ran.extend([result.id] * (result.error is None))

        with before_each_result(spy):
            status, _, err = run(lines, "-o", out, *flags)
        return status, sorted(ran), err

    return call


def assert_as_if_unbroken(run, out, lines):
    assert [*map(json.loads, out.read_text().splitlines())] == run(lines)[1]


def test_only_corrected_and_new_lines_run(job, run, out):
    broken = [*LINES[:2], "{", {"id": "q3"}, LINES[4] | {"top_p": 7}, *LINES[5:7]]
    assert job(broken)[:2] == (3, ["q0", "q1", "q5", "q6"])
    status, ran, err = job(None, "--max-num-seqs", 2)
    assert (status, ran) == (3, []) and "Nothing was run" in err and "3 failed" in err
    assert job(LINES[:7])[:2] == (0, ["q2", "q3", "q4"])
    edited = [LINES[7], LINES[0] | {"prompt": "c"}, LINES[1] | {"note": "new"}, *LINES[2:7]]
    assert job(edited)[:2] == (0, ["q0", "q7"])
    assert_as_if_unbroken(run, out, edited)
    status, ran, err = job(edited)  # saved again, so it has to be read
    assert (status, ran) == (0, []) and "Nothing was run" in err and "Model: " not in err


def test_dropping_finished_ids_needs_overwrite(job, out):
    job(LINES, "--limit", 5)
    assert job(None)[1] == ["q5", "q6", "q7"]
    before = files_of(out)
    for lines, flags in ((LINES[1:], []), (LINES, ["--limit", 7])):
        status, ran, err = job(lines, *flags)
        assert (status, ran) == (1, []) and "no longer has 1 of the ids" in err
    assert files_of(out) == before
    assert job(LINES[1:], "--overwrite")[1] == [] and len(out.read_text().splitlines()) == 7
    assert job(LINES[1:])[:2] == (0, [])
    assert "wholly different" in job([line | {"prompt": "c"} for line in LINES])[2]
    Path(f"{out}.journal").unlink()
    assert "its journal is gone" in job(LINES[:1])[2] and len(out.read_text().splitlines()) == 7


def test_a_broken_line_takes_no_other_lines_id(job, run, out):
    lines = [line | {"id": 4 - index} for index, line in enumerate(LINES[:5])]
    job([lines[0], "{", *lines[2:]])
    assert job(lines)[:2] == (0, [3])
    assert_as_if_unbroken(run, out, lines)


@pytest.mark.parametrize(
    ("name", "cause"), [("in.jsonl", "changed while"), ("out.jsonl", "something else")]
)
def test_a_file_that_changes_under_the_job(job, tmp_path, name, cause):
    def sync(journal, now=False):
        if journal.entries == len(LINES):
            (tmp_path / name).write_text("")

    with mock.patch.object(Journal, "sync", sync):
        status, _, err = job(LINES)
    assert status == 1 and cause in err and "8 finished results are kept" in err


def test_an_endless_pipe_with_a_limit(job, run, out):
    for limit, expected in ((2, [0, 1]), (3, [2])):
        with subprocess.Popen(["yes", '"a"'], stdout=subprocess.PIPE) as yes:
            assert (
                job(None, "-i", f"/dev/fd/{yes.stdout.fileno()}", "--limit", limit)[1] == expected
            )


@pytest.mark.parametrize("stop_after", [3, None])
def test_other_settings_are_refused_by_name(job, out, checkpoint, stop_after):
    job(LINES, stop_after=stop_after)
    before = files_of(out)
    for flags, cause in [
        (["--dtype", "bf16"], "--dtype was 'float32' and is now 'bfloat16'"),
        (["--top-p", 0.5], "--top-p was unset and is now 0.5"),
        (["--seed", 1], "--seed was 0"),
        (["--chat"], "--chat was unset"),
        (["--model", checkpoint("llama")], "--model differs in config.json"),
    ]:
        status, _, err = job(None, *flags)
        assert status == 1 and cause in err and files_of(out) == before
    assert len(job(None, "--seed", 1, "--overwrite")[1]) == 8


def test_a_model_is_known_by_its_content(job, checkpoint, tmp_path):
    job(LINES, stop_after=3)
    moved = shutil.copytree(checkpoint(), tmp_path / "moved", copy_function=shutil.copy)
    assert len(job(None, "--model", moved, "--dtype", "fp32", "--kv-cache-tokens", 999)[1]) == 5
    weights = bytearray((moved / "model.safetensors").read_bytes())
    weights[len(weights) // 2] ^= 1
    (moved / "model.safetensors").write_bytes(weights)
    status, _, err = job(None, "--model", moved, "--dtype", "fp32")
    assert status == 1 and "--model differs in model.safetensors" in err


def test_a_model_on_the_hub_is_known_by_its_commit(job, out):
    job(LINES[:1], "--model", "distilbert/distilgpt2", "--load-format", "dummy")
    settings = json.loads(Path(f"{out}.manifest").read_text())["settings"]
    assert (
        settings["--model"] == "distilbert/distilgpt2" and len(settings["--model's revision"]) == 40
    )


@pytest.mark.parametrize(
    "elsewhere",
    [
        mock.patch.object(CpuPlatform, "name", lambda self: "another CPU"),
        mock.patch("importlib.metadata.version", lambda name: "99"),
    ],
    ids=["device", "library"],
)
def test_another_device_or_library(job, out, elsewhere):
    with elsewhere:
        job(LINES, stop_after=3)
    status, ran, err = job(None, "--overwrite")
    assert (status, len(ran)) == (0, 5) and "may differ from an unbroken run" in err
    assert len(json.loads(Path(f"{out}.manifest").read_text())["earlier_environments"]) == 1
    with elsewhere, mock.patch("batchgen.job.resume.identity.cpu_name", lambda: "another CPU"):
        status, ran, err = job(None)
        assert (status, ran) == (1, []) and "was finished elsewhere" in err
        assert len(job(None, "--overwrite")[1]) == 8


def test_overwrite_reruns_a_finished_job_and_resumes_an_unfinished_one(job, run, out):
    out.write_text("someone else's")
    assert job(LINES, "--overwrite", stop_after=3)[0] == 130 and out.read_text() == "someone else's"
    assert len(job(None, "--overwrite", stop_after=2)[1]) == 2
    assert len(job(None)[1]) == 3
    assert len(job(None, "--overwrite")[1]) == 8
    before = files_of(out)
    assert job(None, "--overwrite", "--kv-cache-tokens", 10**15)[0] == 1 and files_of(out) == before


def test_only_our_own_files_are_replaced(job, out):
    job(LINES)
    ours = out.read_bytes()
    out.write_bytes(ours + b"a note")
    assert "was changed after" in job(None)[2]
    out.unlink()
    assert job(None)[:2] == (0, []) and out.read_bytes() == ours
    out.unlink()
    assert len(job(None, "--seed", 1)[1]) == 8
    manifest = Path(f"{out}.manifest")
    for content, cause in [('{"batchgen_manifest": 3}', "version 3"), ("x", "not a batchgen")]:
        manifest.write_text(content)
        assert cause in job(None)[2] and manifest.read_text() == content
    manifest.unlink()
    assert "has no manifest" in job(None)[2]


def test_lines_that_lacked_memory_or_room_are_tried_again(job):
    lines = [LINES[0], {"id": "big", "prompt": "x" * 200}, {"id": "long", "prompt": "x" * 2000}]
    assert job(lines, "--kv-cache-tokens", 64)[:2] == (3, ["q0"])
    assert job(None)[:2] == (3, ["big"])
    assert job(None, "--truncate", "left")[:2] == (0, ["long"])
    assert "--truncate was 'left'" in job(None, "--truncate", "right")[2]


def test_a_jobs_files_are_as_private_as_its_output(job, out):
    def modes():
        return {name: out.with_name(name).stat().st_mode & 0o777 for name in files_of(out)}

    def look(journal, now=False):
        seen.update(modes())

    job(LINES[:2])
    assert set(modes().values()) == {out.with_name("in.jsonl").stat().st_mode & 0o777}
    out.chmod(0o600)
    assert job(None)[1] == [] and set(modes().values()) == {0o600}
    out.unlink()
    seen = {}
    with mock.patch.object(Journal, "sync", look):
        assert len(job(LINES)[1]) == 6
    assert len(seen) == 5 and set(seen.values()) == {0o600}


def test_a_private_job_has_private_exports_and_summaries(job, out, cli):
    export, summary = out.with_name("export.csv"), out.with_name("summary.json")
    job(LINES[:2])
    out.chmod(0o600)
    job(None, "--summary", summary)
    assert cli("status", out, "--export", export)[0] == 0
    assert [path.stat().st_mode & 0o777 for path in (export, summary)] == [0o600] * 2


@pytest.mark.parametrize(
    "name", ["preprocessor_config.json", "tekken.json", "additional_chat_templates/tool_use.jinja"]
)
def test_a_change_of_a_rarer_file_is_a_change_of_model(job, checkpoint, tmp_path, name):
    model = shutil.copytree(checkpoint(), tmp_path / "model")
    (model / name).parent.mkdir(exist_ok=True)
    (model / name).write_text('{"size": 1}')
    assert job(LINES[:2], "--model", model)[0] == 0
    (model / name).write_text('{"size": 22}')
    status, _, err = job(LINES, "--model", model)
    assert status == 1 and f"--model differs in {Path(name).name}" in err


def test_an_older_job_that_starts_afresh_can_be_resumed(job, out, checkpoint, tmp_path):
    """Its defaults decide which files identify the model, and starting afresh changes them."""
    model = shutil.copytree(checkpoint(), tmp_path / "model")
    (model / "preprocessor_config.json").write_text("{}")
    job(LINES, "--model", model)
    path = Path(f"{out}.manifest")
    manifest = json.loads(path.read_text())
    manifest["defaults"]["hashes_processor_files"] = False
    del manifest["settings"]["--model"]["preprocessor_config.json"]
    path.write_text(json.dumps(manifest))
    assert len(job(None, "--model", model, "--overwrite", stop_after=3)[1]) == 3
    status, ran, err = job(None, "--model", model)
    assert (status, len(ran)) == (0, 5), err


def test_a_job_keeps_the_date_on_which_it_began(job, run, out, monkeypatch):
    flags = ["--chat", "--return-token-ids"]
    flags += ["--chat-template", "{{ strftime_now('%d') }}{{ messages[0].content }}"]

    def prompts(results):
        return [result["prompt_token_ids"] for result in results]

    monkeypatch.setenv("SOURCE_DATE_EPOCH", "0")
    first_day = prompts(run(LINES, *flags)[1])
    job(None, *flags, stop_after=3)
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "86400")
    assert len(job(None, *flags, "--overwrite")[1]) == 5
    assert prompts(map(json.loads, out.read_bytes().splitlines())) == first_day
    assert len(job(None, *flags, "--overwrite")[1]) == 8
    again = prompts(map(json.loads, out.read_bytes().splitlines()))
    assert again == prompts(run(None, *flags)[1]) != first_day


def test_a_torn_journal(job, run, out):
    job(LINES, stop_after=5)
    journal = Path(f"{out}.journal")
    first, second, *rest = journal.read_bytes().splitlines(keepends=True)
    journal.write_bytes(b"".join([first, b"\0" * 50, second[50:], *rest])[:-30])
    assert len(job(None, stop_after=2)[1]) == 2
    assert len(job(None)[1]) == 3
    assert_as_if_unbroken(run, out, LINES)


@pytest.mark.parametrize("step", range(4))
def test_a_crash_between_any_two_renames(job, run, out, step):
    job(LINES[:4])
    publish, steps = disk.AtomicFile.publish, iter(range(9))

    def crash(draft):
        if next(steps) == step:
            raise KeyboardInterrupt
        publish(draft)

    with mock.patch.object(disk.AtomicFile, "publish", crash):
        status, ran, _ = job(LINES)
    assert status == 130 and len(out.read_text().splitlines()) in (4, 8)
    assert sorted(ran + job(None)[1]) == ["q4", "q5", "q6", "q7"]
    assert_as_if_unbroken(run, out, LINES)


def test_format_1_opens(cli, tmp_path, monkeypatch):
    """These files were written by batchgen 0.1.0, and must never be regenerated."""
    monkeypatch.chdir(shutil.copytree(DATA / "format-1", tmp_path / "job"))
    then, expected = (
        json.loads(Path("out.jsonl.manifest").read_text()),
        Path("out.jsonl").read_bytes(),
    )
    monkeypatch.setattr(
        "batchgen.job.resume.identity.environment_of", lambda config: then["environment"]
    )
    flags = ["--model", ".", "--load-format", "dummy", "--device", "cpu", "--max-tokens", 3]
    status, _, err = cli("run", *flags, "-i", "in.jsonl", "-o", "out.jsonl")
    assert status == 0 and "the journal has every result" in err
    assert Path("out.jsonl").read_bytes() == expected


@pytest.mark.parametrize("kills", [2, pytest.param(10, marks=pytest.mark.slow)])
def test_sigkill_at_random_moments(cli, checkpoint, tmp_path, kills):
    job, rng = Sampled(cli, checkpoint(), tmp_path, 200 * kills), random.Random(1)
    for attempt in range(kills):
        flags = [
            "--max-num-seqs",
            rng.choice([2, 7, 32]),
            "--kv-cache-tokens",
            rng.choice([512, 9999]),
        ]
        flags += [
            "--max-num-batched-tokens",
            rng.choice([40, 300]),
            "-i",
            job.input if attempt % 2 else "-",
        ]
        with (
            subprocess.Popen(["cat", job.input], stdout=subprocess.PIPE) as cat,
            program(*job.flags, *flags, stdin=cat.stdout) as child,
        ):
            job.wait_for(job.journalled() + rng.randint(1, 90), child)
            time.sleep(rng.random() / 20)
            child.kill()
        assert child.returncode == -signal.SIGKILL
    job.assert_resumes()


@pytest.mark.parametrize(
    "number", [pytest.param(signal.SIGINT, marks=pytest.mark.slow), signal.SIGTERM]
)
def test_a_signal_while_the_input_is_still_open(cli, checkpoint, tmp_path, number):
    job = Sampled(cli, checkpoint(), tmp_path, 10)
    with program(
        *job.flags, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as child:
        child.stdin.writelines(job.input.read_text().splitlines(keepends=True)[:4])
        child.stdin.flush()
        job.wait_for(4, child)
        status, _, err = cli(*job.flags, "-i", job.input, "--overwrite")
        assert status == 1 and "another process" in err
        child.send_signal(number)
        assert child.wait() == 128 + number
        err = child.stderr.read()
    assert "4 finished results are kept" in err and "same command" in err and "Traceback" not in err
    job.assert_resumes()


def test_a_disk_that_fills(cli, checkpoint, tmp_path):
    """A limit on file size fails a write halfway, as a full disk does."""
    job = Sampled(cli, checkpoint(), tmp_path, 100)
    limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))  # noqa: E731
    with program(*job.flags, "-i", job.input, preexec_fn=limit) as child:
        _, err = child.communicate()
    assert child.returncode == 1 and "cannot write" in err and "Traceback" not in err
    assert job.journal.stat().st_size == 9000
    job.assert_resumes()


def test_quick_commands_import_no_torch(job, checkpoint, out, tmp_path):
    job(LINES)
    source = str(tmp_path / "in.jsonl")
    rerun = [
        "run",
        "--model",
        checkpoint(),
        "--device",
        "cpu",
        "--max-tokens",
        4,
        "-i",
        source,
        "-o",
        out,
    ]
    for arguments in (["--help"], ["run", "--help"], ["check", source], [*rerun, "--summary", "-"]):
        code = "import sys; sys.modules['torch'] = None; import batchgen.__main__"
        process = subprocess.run(
            [sys.executable, "-c", code, *map(str, arguments)], capture_output=True
        )
        assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout)["this_run"]["resumed"] == 8


@pytest.mark.slow
def test_memory_does_not_grow_with_the_file(tmp_path):
    model = tiny.save("gpt2", tmp_path / "model", n_layer=1, n_embd=16)

    def peak_bytes(count):
        with open(tmp_path / "in", "w") as file:
            file.writelines(
                f'{{"id": "line-{i}", "prompt": "a {i % 100}"}}\n' for i in range(count)
            )
        flags = [
            "--model",
            model,
            "--device",
            "cpu",
            "--max-tokens",
            1,
            "--max-num-seqs",
            256,
            "-q",
        ]
        with program("run", *flags, "-i", tmp_path / "in", "-o", tmp_path / f"{count}") as child:
            _, status, usage = os.wait4(child.pid, 0)
        assert status == 0 and (tmp_path / f"{count}").read_bytes().count(b"\n") == count
        return usage.ru_maxrss * 1024

    assert peak_bytes(1_000_000) - peak_bytes(100_000) < 150e6


def test_a_later_release_opens_a_finished_job(job, out):
    with mock.patch("batchgen.job.resume.identity.__version__", "0.1.0"):
        job(LINES)
    written = out.read_bytes()
    status, ran, err = job(None)
    assert (status, ran, out.read_bytes()) == (0, [], written) and "Nothing was run" in err


def test_a_later_release_keeps_a_finished_jobs_work(job, run, out):
    with mock.patch("batchgen.job.resume.identity.__version__", "0.1.0"):
        job(LINES)
    earlier = files_of(out)

    def restore():
        for name, content in earlier.items():
            out.with_name(name).write_bytes(content)

    out.unlink()
    assert job(LINES)[:2] == (0, []) and out.read_bytes() == earlier[out.name]
    restore()
    assert job(LINES[1:], "--overwrite")[:2] == (0, [])
    assert_as_if_unbroken(run, out, LINES[1:])
    restore()
    status, ran, err = job(LINES, "--overwrite")
    assert (status, len(ran)) == (0, len(LINES)) and "Resuming" not in err
