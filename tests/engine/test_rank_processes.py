"""The ranks' processes: how they start, where they listen, and how they end."""

import gc
import ipaddress
import os
import signal
import subprocess
import sys
import threading
import time
from datetime import timedelta

import psutil
import pytest

from batchgen import BatchgenError, SamplingParams
from harness import engine_of, generate, program, start
from jobs import Sampled

slow = pytest.mark.slow
SLOWLY = ("--max-num-seqs", 2)  # so that there is time to interfere
PARAMS = SamplingParams(max_tokens=5, logprobs=2)


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """The temporary folder of the jobs that a test starts."""
    (tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "scratch"))
    return tmp_path / "scratch"


def running_job(job, size):
    child = program(
        *(*job.flags, "-i", job.input, "-tp", size, *SLOWLY),
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A shell may ignore it.
    )
    job.wait_for(3, child)
    followers = psutil.Process(child.pid).children()
    assert len(followers) == size - 1
    return child, sorted(followers, key=lambda process: process.cmdline()[-3])


def assert_nothing_is_left(followers, scratch):
    def is_alive(process):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + 30
    while any(map(is_alive, followers)):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert not list(scratch.glob("batchgen-*"))


def python(*arguments, **options):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=environment,
        capture_output=True,
        text=True,
        **options,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_a_job_stopped_on_two_ranks_resumes_on_one(cli, checkpoint, tmp_path, scratch, number):
    job = Sampled(cli, checkpoint(), tmp_path, 60)
    child, followers = running_job(job, 2)
    child.send_signal(number)
    out, err = child.communicate(timeout=60)
    assert child.returncode == (-number if number == signal.SIGKILL else 128 + number)
    assert out == "" and "Traceback" not in err, err
    assert_nothing_is_left(followers, scratch)
    job.assert_resumes()


@slow
@pytest.mark.parametrize(("size", "number"), [(2, signal.SIGINT), (4, signal.SIGKILL)])
def test_a_job_stops_when_a_rank_dies(
    cli, checkpoint, tmp_path, scratch, record_property, size, number
):
    job = Sampled(cli, checkpoint(), tmp_path, 60)
    child, followers = running_job(job, size)
    followers[-1].send_signal(number)
    began = time.monotonic()
    _, err = child.communicate(timeout=60)
    record_property("seconds to stop", time.monotonic() - began)
    assert child.returncode == 1 and "Traceback" not in err, err
    assert f"Error: rank {size - 1} of --tensor-parallel-size, on cpu, has failed" in err
    assert f"signal {number}" in err and "Run the same command to resume" in err
    assert_nothing_is_left(followers, scratch)
    job.flags += ["-tp", 2]
    job.assert_resumes()


def test_loopback_an_interrupt_and_a_death(checkpoint, monkeypatch):
    """One follower serves all three, since a process takes seconds to start."""
    expected = generate(start(checkpoint()), ["ab"], PARAMS)[0].outputs
    before = psutil.Process().net_connections("inet")
    llm = start(checkpoint(), tensor_parallel_size=2)
    [follower] = (psutil.Process(child.pid) for child in engine_of(llm).followers._processes)

    ours = [one for one in psutil.Process().net_connections("inet") if one not in before]
    for sockets in (ours, follower.net_connections("inet")):
        assert sockets and all(ipaddress.ip_address(one.laddr.ip).is_loopback for one in sockets)

    group = engine_of(llm).followers.group

    def interrupt_once(x):
        monkeypatch.undo()
        signal.raise_signal(signal.SIGINT)
        return group.gather(x)

    monkeypatch.setattr(group, "gather", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        generate(llm, ["ab"], PARAMS)
    assert generate(llm, ["ab"], PARAMS)[0].outputs == expected

    follower.kill()
    for _ in range(2):
        with pytest.raises(BatchgenError, match=r"rank 1 .* has failed: .* by signal 9"):
            generate(llm, ["ab"], PARAMS)


@slow
def test_a_rank_may_be_slower_than_the_time_to_connect(checkpoint, monkeypatch):
    monkeypatch.setattr("batchgen.platforms.rank_group._CONNECT_TIMEOUT", timedelta(seconds=3))
    llm = start(checkpoint(), tensor_parallel_size=2)
    [process] = engine_of(llm).followers._processes
    process.send_signal(signal.SIGSTOP)
    threading.Timer(5, process.send_signal, [signal.SIGCONT]).start()
    assert generate(llm, ["ab"], PARAMS)[0].outputs


@slow
def test_a_rank_that_cannot_start(checkpoint, monkeypatch):
    monkeypatch.setattr("batchgen.engine.leader._FOLLOWER", ["-c", "raise SystemExit(7)"])
    with pytest.raises(BatchgenError, match="its process ended with status 7"):
        start(checkpoint(), tensor_parallel_size=2)


@slow
def test_a_rank_that_dies_while_connecting(checkpoint, monkeypatch):
    before, released = psutil.Process().children(), threading.Event()

    def wait_as_nccl_does(*_):
        [follower] = [child for child in psutil.Process().children() if child not in before]
        follower.kill()
        released.wait(120)
        raise RuntimeError("rank 0 was still waiting")

    monkeypatch.setattr("batchgen.engine.leader.RankGroup", wait_as_nccl_does)
    waiting = set(threading.enumerate())
    with pytest.raises(BatchgenError, match=r"rank 1 .* ended by signal 9"):
        start(checkpoint(), tensor_parallel_size=2)
    assert set(threading.enumerate()) - waiting  # It did not wait for the connection.
    released.set()


@slow
def test_followers_end_with_their_engine(checkpoint):
    llm = start(checkpoint(), tensor_parallel_size=2, kv_cache_tokens=None)
    [process] = engine_of(llm).followers._processes
    generate(llm, ["ab"], PARAMS)
    del llm
    gc.collect()
    assert process.poll() is not None


@slow
def test_a_script_with_no_main_guard(checkpoint, tmp_path, scratch):
    (tmp_path / "script.py").write_text(f"""
import psutil, torch
from batchgen import LLM, SamplingParams
print("once")
store = torch.distributed.HashStore()
torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
engines = [LLM({str(checkpoint())!r}, device="cpu", tensor_parallel_size=n) for n in (1, 2, 2)]
print(len({{repr(llm.generate("ab", SamplingParams(logprobs=2))) for llm in engines}}))
print(*(child.pid for child in psutil.Process().children()))
""")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")  # for the script's own group
        first, distinct, pids = python(tmp_path / "script.py").splitlines()
    assert (first, distinct) == ("once", "1")
    assert [psutil.pid_exists(int(pid)) for pid in pids.split()] == [False, False]
    assert not list(scratch.glob("batchgen-*"))


@slow
def test_one_rank_imports_and_starts_nothing(checkpoint):
    code = f"""
import sys, psutil
from batchgen import LLM
LLM({str(checkpoint())!r}, device="cpu").generate("ab")
ends = ("split", "rank_group", "rank_config", "ranks", "leader", "follower")
print([name for name in sys.modules if name.startswith("batchgen") and name.endswith(ends)])
print(psutil.Process().children(), psutil.Process().net_connections("inet"))
"""
    assert python("-c", code) == "[]\n[] []\n"
