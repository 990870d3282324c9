"""A container's limits on CPU time and memory, and a GPU that shares the host's memory."""

import contextlib
from types import SimpleNamespace

import psutil
import pytest
import torch

from batchgen import SamplingParams
from batchgen.ops.torch_ops import TorchOps
from batchgen.platforms import cpu
from batchgen.platforms.cuda import CudaPlatform
from batchgen.platforms.machine import cgroup_rooms, cpu_quota
from harness import generate, start

V1 = "4:memory:/x\n3:cpu,cpuacct:/x\n2:cpuset:/y"

GIB = 2**30


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/", {}, None),
        ("0::/a/b", {"a/b/cpu.max": "800000 100000", "a/cpu.max": "250000 100000"}, 3),
        (V1, {"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "50000"}, 4),
        (V1, {"cpu/x/cpu.cfs_quota_us": "-1", "cpu/x/cpu.cfs_period_us": "100000"}, None),
    ],
)
def test_the_quota_is_read(tmp_path, membership, files, cores):
    for name, text in (files | {"self": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cpu_quota(tmp_path, tmp_path / "self") == cores


@pytest.mark.parametrize(
    ("membership", "folder", "names"),
    [
        ("0::/a/b", "a", ("memory.max", "memory.current", "inactive_file")),
        (
            "4:memory:/x\n3:cpu:/x",
            "memory",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ),
    ],
)
def test_a_containers_memory_limit(tmp_path, membership, folder, names):
    (tmp_path / "self").write_text(membership)
    (tmp_path / folder / "b").mkdir(parents=True)
    (tmp_path / folder / "b" / names[0]).write_text("max\n")
    (tmp_path / folder / names[0]).write_text("1000\n")
    (tmp_path / folder / names[1]).write_text("700\n")
    (tmp_path / folder / "memory.stat").write_text(f"anon 500\n{names[2]} 200\n")
    assert list(cgroup_rooms(tmp_path, tmp_path / "self")) == [500]


@pytest.mark.parametrize(
    ("variable", "callers", "used"),
    [(None, 3, 1), ("OMP_NUM_THREADS", 3, 3), ("MKL_NUM_THREADS", 3, 3), (None, 2, 2)],
)
def test_threads_follow_the_quota(checkpoint, monkeypatch, caplog, variable, callers, used):
    """The host has three cores, and the quota is one. A choice of the user's own stands."""
    monkeypatch.setattr(cpu, "_default_counts", lambda: {3})
    monkeypatch.setattr(cpu, "_cpu_quota", lambda: 1)
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    if variable:
        monkeypatch.setenv(variable, "3")
    seen, logprobs = set(), TorchOps.logprobs

    def spy(*arguments, **options):
        seen.add(torch.get_num_threads())
        return logprobs(*arguments, **options)

    monkeypatch.setattr(TorchOps, "logprobs", spy)
    caplog.set_level("INFO", "batchgen")
    with cpu.using_threads(callers):
        generate(start(checkpoint()), ["a"], SamplingParams(max_tokens=2, logprobs=0))
        assert torch.get_num_threads() == callers
    assert seen == {used} and f"(threads: {used})" in caplog.text


@pytest.mark.parametrize(("integrated", "free"), [(True, 9), (False, 1)])
def test_the_page_cache_is_free_for_a_gpu_on_the_hosts_memory(monkeypatch, integrated, free):
    answers = {
        "is_available": True,
        "device_count": 1,
        "get_device_capability": (12, 1),
        "get_device_properties": SimpleNamespace(is_integrated=integrated),
        "mem_get_info": (1 * GIB, 20 * GIB),
        "empty_cache": None,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=9 * GIB))
    platform = CudaPlatform(torch.device("cuda:0"))
    assert platform.spare_bytes(0.9, weights=2 * GIB) == free * GIB
    assert platform.spare_bytes(0.5, weights=8 * GIB) == GIB  # The driver takes one more.


def test_the_allocator_is_limited_only_while_the_engine_works(monkeypatch):
    fractions, in_use = [1.0], {"current": 80}
    answers = {
        "is_available": True,
        "device_count": 1,
        "get_device_capability": (9, 0),
        "mem_get_info": (80, 100),
        "memory_reserved": 20,
        "memory_stats_as_nested_dict": {"allocated_bytes": {"all": in_use}},
        "device": contextlib.nullcontext(),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda _: fractions[-1])
    monkeypatch.setattr(
        torch.cuda, "set_per_process_memory_fraction", lambda share, _: fractions.append(share)
    )
    platform = CudaPlatform(torch.device("cuda:0"))
    monkeypatch.setattr(torch, "empty", lambda *_, **__: None)
    platform.limit_memory(spare=70, step_bytes=10)
    with platform.active():
        assert fractions[-1] == 0.9
    assert fractions[-1] == 1.0
    in_use["current"] = 85  # The calling program has made tensors of its own.
    with platform.active():
        assert fractions[-1] == 0.95
