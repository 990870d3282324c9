"""Real engines under Ray give a single run's bytes, whatever dies. Ray runs only on a `Host`."""

import contextlib
import importlib.util
import json
import os
import shutil
import signal
import time

import pytest

import tiny
from batchgen import BatchgenError
from batchgen.cluster.ray_head import local_ray
from harness import DATA
from hosts import Host, NoNamespace
from jobs import Sampled

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs Ray")
two_cores = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")

BATCHGEN = ("-m", "batchgen")
TWO = ("--data-parallel-size", 2)
SLOWLY = ("--max-num-seqs", 2)  # so that there is time to interfere
HEAD, OTHER = "10.99.0.1", "10.99.0.2"
ODD_LINES = [
    "{",
    {"id": 3, "prompt": "a", "note": "a repeated id, with data"},
    {"prompt": "x" * 2000},
    {"prompt": ""},
    {"prompt": "ab", "logprobs": 2, "prompt_logprobs": 1},
    {"prompt": "ab", "score_continuation": " cd"},
    {"prompt": "ab", "options": {"score_choices": ["x", "yes", "no"]}},
    {"prompt": "ab", "structured_outputs": {"choice": ["ab", "cd"]}},
    {"messages": [{"role": "user", "content": "ab"}], "return_token_ids": True},
    {"custom_id": "c", "body": {"prompt": ["a", "b"]}},
]


@pytest.fixture
def new_host():
    with contextlib.ExitStack() as stack:

        def make(beside=None):
            try:
                return stack.enter_context(contextlib.closing(Host(beside)))
            except NoNamespace as error:
                pytest.skip(
                    f"Ray is run only in a network namespace, and none can be made: {error}"
                )

        yield make


@pytest.fixture
def host(new_host):
    return new_host()


def add_lines(cli, job, lines):
    with job.input.open("a") as file:
        file.writelines((x if isinstance(x, str) else json.dumps(x)) + "\n" for x in lines)
    job.expected = cli(*job.flags[:-2], "-i", job.input)[1].encode()


def ended(child):
    out, err = child.communicate(timeout=240)
    assert out == "" and "Traceback" not in err, err
    return child.returncode, err


def assert_soon_gone(processes):
    deadline = time.monotonic() + 60
    while (left := processes()) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert [process.cmdline() for process in left] == []


@two_cores
def test_two_workers_and_a_driver_with_no_torch(cli, checkpoint, tmp_path, host):
    job = Sampled(cli, checkpoint(), tmp_path, 40)
    add_lines(cli, job, ODD_LINES)
    code = "import sys; sys.modules['torch'] = None; import batchgen.__main__"
    flags = [*job.flags, *TWO, "-i", job.input, "--summary", tmp_path / "summary"]
    (tmp_path / "old").write_bytes(job.expected)
    flags += ["--no-speculate", "--draft-file", tmp_path / "old"]
    status, err = ended(host.python("-c", code, *flags))
    assert status == 3 and job.out.read_bytes() == job.expected, err
    assert err.count("Model: ") == 1 and "Workers: 2" in err
    summary = json.loads((tmp_path / "summary").read_text())
    assert summary["this_run"]["output_tokens"] == summary["completion_tokens"]
    assert summary["this_run"]["draft_tokens"] >= summary["this_run"]["accepted_draft_tokens"] > 0
    assert summary["settings"]["--data-parallel-size"] == 2
    assert_soon_gone(host.processes)


@two_cores
@pytest.mark.slow
def test_two_workers_of_two_ranks_each(cli, checkpoint, tmp_path, host):
    job = Sampled(cli, checkpoint(), tmp_path, 150)
    add_lines(cli, job, ODD_LINES)
    command = [*BATCHGEN, *job.flags, *TWO, "--tensor-parallel-size", 2, "-i", job.input]
    child = host.python(*command, *SLOWLY)
    job.wait_for(20, child)
    followers = [one for worker in host.workers() for one in worker.children()]
    assert len(followers) == 2
    followers[0].kill()
    status, err = ended(child)
    assert status == 1 and "rank 1 of --tensor-parallel-size" in err, err
    assert_soon_gone(host.processes)

    status, err = ended(host.python(*command))
    assert status == 3 and "Resuming" in err and job.out.read_bytes() == job.expected, err
    assert_soon_gone(host.processes)


@two_cores
@pytest.mark.slow
def test_a_worker_and_then_the_driver_are_killed(cli, checkpoint, tmp_path, host):
    job = Sampled(cli, checkpoint(), tmp_path, 600)
    command = [*BATCHGEN, *job.flags, *TWO, "-i", job.input]
    child = host.python(*command, *SLOWLY)
    job.wait_for(50, child)
    child.kill()
    assert_soon_gone(host.processes)

    child = host.python(*command, *SLOWLY)
    job.wait_for(job.journalled() + 50, child)
    host.workers()[0].kill()
    status, err = ended(child)
    assert status == 0 and "Resuming" in err and "Lost worker" in err
    assert job.out.read_bytes() == job.expected
    assert job.journalled() in (600, 601)  # The kill may have torn a line.
    assert_soon_gone(host.processes)


@two_cores
@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_every_process_and_one_engine_resumes(
    cli, checkpoint, tmp_path, host, number
):
    job = Sampled(cli, checkpoint(), tmp_path, 300)
    child = host.python(
        *(*BATCHGEN, *job.flags, *TWO, *SLOWLY, "-i", job.input),
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    job.wait_for(10, child)
    (os.killpg if number == signal.SIGINT else os.kill)(child.pid, number)  # as Ctrl-C does
    status, err = ended(child)
    assert status == 128 + number and "Run the same command to resume" in err
    assert_soon_gone(host.processes)
    job.assert_resumes()


@two_cores
@pytest.mark.slow
def test_workers_use_a_stored_jobs_defaults_until_it_starts_afresh(tmp_path, host):
    job = shutil.copytree(DATA / "release-0.3.0", tmp_path / "job")
    out = job / "chats" / "killed.jsonl"
    flags = ["--model", job / "model", "--load-format", "dummy", "--device", "cpu", *TWO]
    command = [*BATCHGEN, "run", *flags, "-i", job / "chats.jsonl", "-o", out]
    for overwrite, text in (([], "QQQ"), (["--overwrite"], "")):  # 0.3.0 split off no reasoning.
        status, err = ended(host.python(*command, *overwrite))
        assert status == 3, err
        results = {line["id"]: line for line in map(json.loads, out.read_bytes().splitlines())}
        assert results["short-2"]["outputs"][0]["text"] == text
    assert_soon_gone(host.processes)


@two_cores
@pytest.mark.slow
def test_a_request_that_kills_workers(cli, checkpoint, tmp_path, host):
    job = Sampled(cli, checkpoint(), tmp_path, 6)
    add_lines(cli, job, ['"poison"'])
    code = (
        "import standins, batchgen.job.executors as e; e.LocalExecutor = standins.FragileEngine; "
        "import batchgen.__main__"
    )
    status, err = ended(host.python("-c", code, *job.flags, *TWO, "-i", job.input))
    *innocent, poisoned = job.out.read_bytes().splitlines()
    assert status == 3 and innocent == job.expected.splitlines()[:-1], err
    assert json.loads(poisoned)["error"]["code"] == "worker_died"
    assert cli(*job.flags, "-i", job.input)[0] == 0 and job.out.read_bytes() == job.expected


@pytest.mark.slow
def test_two_nodes_with_no_shared_disk(cli, checkpoint, tmp_path, new_host):
    head = new_host()
    other = new_host(head)
    head.join(other, HEAD, OTHER)
    (tmp_path / "job").mkdir()
    model = tiny.copy(checkpoint(), tmp_path)
    job = Sampled(cli, model, tmp_path / "job", 300)
    other.do("mount", "-t", "tmpfs", "none", tmp_path / "job")
    other.do("hostname", "other")
    head.start_ray("--head", f"--node-ip-address={HEAD}", "--port=6379", "--num-cpus=1")
    other.start_ray(f"--address={HEAD}:6379", f"--node-ip-address={OTHER}", "--num-cpus=1")
    command = [*BATCHGEN, *job.flags, "-i", job.input, "--ray-address", f"{HEAD}:6379"]

    def workers():
        return head.workers() + other.workers()

    status, err = ended(head.python(*command, "--data-parallel-size", 3))
    assert status == 1 and "the Ray cluster has 2" in err

    child = head.python(*command, *TWO, *SLOWLY)
    job.wait_for(20, child)
    assert len(head.workers()) == len(other.workers()) == 1
    child.kill()
    assert_soon_gone(workers)
    status, err = ended(head.python(*command, *TWO, "--verbose"))
    assert status == 0 and " on other)" in err and job.out.read_bytes() == job.expected
    assert_soon_gone(workers)

    other.do("mount", "--bind", tiny.copy(model, tmp_path / "new", rms_norm_eps=0.1), model)
    status, err = ended(head.python(*command, *TWO))
    assert status == 1 and "is unlike worker" in err and "--model differs in config.json" in err


@pytest.mark.parametrize(
    "device",
    [pytest.param("cuda", marks=pytest.mark.gpu), pytest.param("cpu", marks=pytest.mark.slow)],
)
def test_one_worker_on_a_running_cluster(cli, checkpoint, tmp_path, host, device):
    job = Sampled(cli, checkpoint(), tmp_path, 100)
    flags = [*job.flags[:-2], "-i", job.input, "--dtype", "float32", "--kv-cache-tokens", 8192]
    status, expected, _ = cli(*flags, "--device", device)
    host.start_ray("--head", "--port=6379", "--num-cpus=1", f"--num-gpus={int(device == 'cuda')}")
    child = host.python(*BATCHGEN, *flags, "--device", "auto", "--ray-address", "auto")
    out, err = child.communicate(timeout=600)
    assert status == child.returncode == 0 and f"in float32 on {device}" in err, err
    assert out == expected
    assert_soon_gone(host.workers)


def test_an_address_where_nothing_listens(checkpoint, host):
    flags = ["--model", checkpoint(), "--prompt", "a", "--ray-address", "127.0.0.1:6379"]
    status, err = ended(host.python(*BATCHGEN, "run", *flags))
    assert status == 1 and "cannot reach a Ray cluster at 127.0.0.1:6379" in err


ASK_WITH_EACH_TOKEN = """
import os, subprocess, sys
from batchgen.cluster.ray_head import local_ray

os.environ["RAY_AUTH_MODE"] = "disabled"
ask = "import sys, ray._raylet as r; r.GcsClient(sys.argv[1]).get_all_node_info(timeout=5)"
with local_ray() as address:
    assert not os.path.exists(os.path.expanduser("~/.ray/auth_token"))
    for changes in ({}, {"RAY_AUTH_TOKEN": "another"}, {"RAY_AUTH_MODE": "disabled"}):
        child = subprocess.run([sys.executable, "-c", ask, address], env=os.environ | changes,
                               capture_output=True, text=True)
        print(child.returncode == 0, "auth" in child.stderr.lower())
"""


@pytest.mark.slow
def test_the_private_ray_admits_only_its_own_token(host, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    out, err = host.python("-c", ASK_WITH_EACH_TOKEN).communicate(timeout=240)
    assert out.splitlines() == ["True False", "False True", "False True"], err


def test_a_ray_without_tokens_is_not_started(monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", lambda _: "2.51.1")
    monkeypatch.setattr("subprocess.Popen", lambda *_, **__: pytest.fail("Ray was started"))
    with pytest.raises(BatchgenError, match=r"Ray 2\.51\.1 has no authentication"), local_ray():
        pass
