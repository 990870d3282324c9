"""Plugins, found as Python finds them: through packages in a folder on its path."""

import ast
import dataclasses
import importlib
import math
import re
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import harness
from batchgen import LLM, BatchgenError, SamplingParams, plugins
from batchgen.attention.sdpa_backend import SdpaBackend
from batchgen.engine.config import backend_class, decide
from batchgen.platforms.registry import platform_for
from batchgen.plugins import Backend, Plan, Platform, check_backend
from batchgen.protocol.options import Options

ROOT = Path(__file__).parent.parent
LINES = [{"prompt": "ab cd " * n, "return_token_ids": True} for n in (1, 20, 20, 7)]
ON_TOY = ("--device", "toy")


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """A folder that pip has installed both examples into."""
    folder = tmp_path_factory.mktemp("plugins")
    names = ("toy-device", "custom-variant")  # copied, since a build writes into its source
    sources = [shutil.copytree(ROOT / "examples" / name, folder / name) for name in names]
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"]
    command = [sys.executable, "-m", "pip", "install", *offline, "--target", folder / "site"]
    process = subprocess.run([*command, *sources], capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    return folder / "site"


@pytest.fixture
def examples(site, monkeypatch):
    monkeypatch.syspath_prepend(site)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """install(group, name, target) adds a package whose one entry point is a class or its path."""

    def call(group, name, target, package="vendor", version="1.0"):
        if not isinstance(target, str):
            monkeypatch.setattr(sys.modules[__name__], package, target, raising=False)
            target = f"{__name__}:{package}"
        info = tmp_path / package / f"{package}.dist-info"
        info.mkdir(parents=True, exist_ok=True)
        (info / "METADATA").write_text(f"Name: {package}\nVersion: {version}\n")
        (info / "entry_points.txt").write_text(f"[batchgen.{group}]\n{name} = {target}\n")
        monkeypatch.syspath_prepend(info.parent)

    return call


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


class Chip(Platform):
    device_type = "cpu"

    @classmethod
    def is_present(cls):
        return True

    def free_bytes(self):
        return 2**29


def derived(base, **members):
    return type(base.__name__, (base,), members)


def raising(error):
    def method(*_):
        raise error

    return method


def test_a_job_on_the_example_device(examples, run):
    _, wanted, _ = run(LINES)
    flags = ("--dtype", "float32", "--max-num-batched-tokens", 50, "--verbose")
    status, results, err = run(LINES, *ON_TOY, *flags)
    assert status == 0 and results == wanted
    assert "in float32 on Toy One (batchgen-toy 1.0)" in err
    assert "Attention: gather (the first choice on this device)" in err
    assert "Toy One changed --max-num-seqs from 64 to 8" in err and "up to 8 requests" in err
    assert "changed" not in run(LINES, *ON_TOY, "--max-num-seqs", 3)[2]


def test_the_example_device_matches_transformers(examples, checkpoint):
    folder, params = checkpoint("mistral"), SamplingParams(max_tokens=4, return_token_ids=True)
    llm, reference = LLM(folder, device="toy"), harness.reference_model(folder)
    assert harness.engine_of(llm).runner.graphs is None
    results, logits = harness.generate_with_logits(llm, harness.random_prompts([5, 70]), params)
    for result, found in zip(results, logits, strict=True):
        assert harness.distance(found, harness.reference_logits(reference, result)) < 1e-5


def test_what_a_device_lacks_is_refused_by_name(examples, install, run):
    status, _, err = run(LINES, *ON_TOY, "--dtype", "bf16")
    assert status == 1 and "--dtype bfloat16: Toy One does not support it. Use float32 or" in err
    status, _, err = run(LINES, *ON_TOY, "--attention-backend", "flash")
    assert status == 1 and "flash cannot be used" in err and "Use gather or sdpa" in err
    install("platforms", "chip", derived(Chip, backends=("gather",)))
    status, _, err = run(LINES, "--device", "chip", "--attention-backend", "sdpa")
    assert status == 1 and "sdpa cannot be used: this device does not support it" in err
    for flag, names in (("--device", "chip, toy"), ("--attention-backend", "ends, gather")):
        status, _, err = run(LINES, flag, "other")
        assert status == 2 and names in err


def test_a_backend_never_meets_a_feature_that_it_did_not_declare(install, checkpoint):
    install("attention_backends", "bare", derived(SdpaBackend, features=frozenset()))
    install("platforms", "chip", derived(Chip, backends=("bare", "sdpa")), package="maker")
    plain, windowed = (Options(model=checkpoint(m), device="chip") for m in ("qwen3", "mistral"))
    assert decide(plain).choice.backend == "bare"
    assert decide(windowed).choice[:2] == ("sdpa", "fell back from bare: it has no sliding window")


def test_backends_lists_plugins(examples, cli, no_cpu_kernels):
    pytest.importorskip("triton")
    status, out, _ = cli("backends", "--device", "cpu")
    assert status == 0 and "Chosen: sdpa" in out
    assert "gather      usable on request (from batchgen-toy 1.0)" in out
    assert "ends        not usable: it needs an NVIDIA GPU (from batchgen-ends 1.0)" in out
    assert "Plugin device toy: present" in out
    assert "Chosen: gather" in cli("backends", *ON_TOY)[1]


def test_auto_takes_a_device_that_is_present(install, no_gpu):
    install("platforms", "away", derived(Chip, is_present=classmethod(lambda _: False)), "a")
    assert platform_for("auto").plugin_package is None
    with pytest.raises(BatchgenError, match=r"--device away \(from a 1.0\) is not present"):
        platform_for("away")
    install("platforms", "chip", Chip, "b")
    assert platform_for("auto").plugin_package == "b 1.0"
    assert platform_for("chip:1").device.index == 1
    install("platforms", "rival", Chip, "c")
    with pytest.raises(BatchgenError, match="chip and rival are present"):
        platform_for("auto")


def test_the_cache_fits_the_memory_that_a_device_reports(install, checkpoint):
    sizes = []
    for megabytes in (330, 350):
        install("platforms", "chip", derived(Chip, free_bytes=lambda _, m=megabytes: m * 10**6))
        llm = LLM(checkpoint(), device="chip", dtype="float32", gpu_memory_utilization=1.0)
        sizes.append(harness.engine_of(llm).config.cache.tokens * 2048)  # the bytes of a token
    assert sizes[1] - sizes[0] == pytest.approx(20e6, rel=0.01)


def test_a_device_is_asked_for_graphs_only_where_they_can_work(install, run):
    record, flags = mock.Mock(), ("--max-tokens", 30, "--ignore-eos", "--kv-cache-tokens", 640)
    install("platforms", "chip", derived(Chip, has_graphs=True, record=record))
    status, _, err = run(LINES[:1], "--device", "chip", "--verbose", *flags)
    assert status == 0 and "Graphs: off" in err and not record.called


def test_adjustments_are_applied_and_logged(install, checkpoint, caplog):
    changes = {"max_model_len": 100, "kv_cache_tokens": 640, "enable_prefix_caching": True}
    install("platforms", "chip", derived(Chip, adjust=lambda *_: changes))
    config = decide(Options(model=checkpoint(), device="chip", max_model_len=500))
    assert (config.context, config.options.kv_cache_tokens) == (100, 640)
    assert caplog.messages == [
        "cpu changed --max-model-len from 500 to 100",
        "cpu changed --kv-cache-tokens from unset to 640",
    ]


@pytest.mark.parametrize(
    ("members", "message"),
    [
        (dict(adjust=lambda *_: {"dtype": "float16"}), "tried to set dtype"),
        (dict(adjust=lambda *_: {"max_num_seqs": 0}), "--max-num-seqs must be at least 1"),
        (dict(adjust=raising(KeyError("oops"))), "failed to adjust the settings: KeyError"),
        (dict(free_bytes=raising(OSError("lost"))), "(OSError: lost): set --kv-cache-tokens"),
        (dict(__init__=raising(OSError("busy"))), "cannot start: OSError: busy"),
    ],
)
def test_a_chosen_device_that_misbehaves_is_one_error(install, run, members, message):
    install("platforms", "chip", derived(Chip, **members))
    status, _, err = run(LINES, "--device", "chip")
    assert status == 1 and message in err.splitlines()[-1] and "Traceback" not in err


@pytest.mark.parametrize(
    ("group", "target", "fault"),
    [
        ("platforms", "no_such_module:Chip", "ModuleNotFoundError"),
        ("platforms", "json:loads", "not a subclass of batchgen.plugins.Platform"),
        ("platforms", derived(Chip, is_present=raising(OSError("no driver"))), "no driver"),
        ("platforms", derived(Chip, is_present=raising(SystemExit(4))), "SystemExit"),
        ("platforms", derived(Chip, device_type=""), "device_type"),
        ("platforms", derived(Chip, dtypes=("float32",)), "its dtypes must be"),
        ("platforms", derived(Chip, backends="sdpa"), "its backends must be"),
        ("attention_backends", "json:nothing", "AttributeError"),
        ("attention_backends", Chip, "not a subclass of batchgen.plugins.Backend"),
        ("attention_backends", derived(Backend), "does not define attend, plan"),
        ("attention_backends", derived(SdpaBackend, page_size=0), "page_size"),
    ],
)
def test_a_broken_plugin_is_reported_and_skipped(install, no_gpu, run, group, target, fault):
    install(group, "bad", target)
    status, _, err = run(LINES[:1], "--device", "auto")
    assert status == 0 and re.search(f"Warning: Skipping plugin bad of vendor 1.0: .*{fault}", err)
    status, _, err = run(
        LINES, "--device" if group == "platforms" else "--attention-backend", "bad"
    )
    assert status == 1 and re.search(f"Error: .*bad.* is broken: .*{fault}", err)


def test_a_backend_that_cannot_start_is_passed_over(install, run):
    install("attention_backends", "bad", derived(SdpaBackend, __init__=raising(OSError("no .so"))))
    install("platforms", "chip", derived(Chip, backends=("bad", "sdpa")), package="maker")
    status, _, err = run(LINES[:1], "--device", "chip")
    assert status == 0 and "sdpa (fell back from bad: it is broken: OSError: no .so)" in err


def test_names_cannot_be_taken_twice(install, no_gpu, run):
    install("platforms", "cpu", Chip, "a")
    install("attention_backends", "sdpa", derived(SdpaBackend, attend=None), "b")
    install("platforms", "chip", Chip, "c")
    install("platforms", "chip", Chip, "d")
    status, _, err = run(LINES[:1], "--device", "auto")
    assert status == 0 and "on cpu (" in err and err.count("one of batchgen's own") == 2
    assert "c 1.0: d 1.0 claims the same name" in err and "d 1.0: c 1.0 claims" in err


def test_a_plugins_version_is_part_of_the_environment(install, checkpoint, no_cpu_kernels):
    install("attention_backends", "theirs", SdpaBackend, version="2.5")
    install("platforms", "chip", Chip, package="maker")
    options = Options(model=checkpoint(), device="chip", attention_backend="theirs")
    wanted = {"device": "cpu (maker 1.0)", "attention": "theirs (vendor 2.5)"}
    assert decide(options).environment() == wanted
    assert decide(Options(model=checkpoint(), device="cpu")).environment()["attention"] == "sdpa"


def test_a_finished_job_notices_a_new_version_of_its_plugin(install, run, tmp_path):
    flags = ["--attention-backend", "theirs", "-o", tmp_path / "out.jsonl"]
    install("attention_backends", "theirs", SdpaBackend)
    assert run(LINES[:1], *flags)[0] == run(None, *flags)[0] == 0
    install("attention_backends", "theirs", SdpaBackend, version="2.0")
    status, _, err = run(None, *flags)
    assert status == 1 and "is now 'theirs (vendor 2.0)'" in err


def test_an_unchanged_rerun_imports_no_plugin(examples, run, checkpoint, tmp_path):
    flags = [*ON_TOY, "-o", tmp_path / "out.jsonl"]
    assert run(LINES[:1], *flags)[0] == 0
    flags += ["--model", checkpoint(), "--max-tokens", 4, "-i", tmp_path / "in.jsonl"]
    code = (
        f"import sys; sys.path = {sys.path}; sys.modules['torch'] = None; import batchgen.__main__"
    )
    command = [sys.executable, "-c", code, "run", *map(str, flags)]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0 and "Skipping" not in process.stderr, process.stderr


def test_rocm_gets_pytorchs_operators(monkeypatch, caplog, checkpoint):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    answers = dict(is_available=True, device_count=1, current_device=0, get_device_name="MI300X")
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    monkeypatch.setattr(torch.cuda, "device", mock.MagicMock())
    monkeypatch.setattr(SdpaBackend, "__init__", Backend.__init__)  # It would allocate there.
    for device in ("auto", "cuda", "rocm:0"):
        config = decide(Options(model=checkpoint(), device=device))
        assert config.platform.describe() == "cuda:0 (MI300X)" and not config.platform.has_graphs
        assert (config.choice.backend, config.ops.describe()) == ("sdpa", "PyTorch")
        assert config.ops.dtype == torch.bfloat16
    assert "untested on ROCm" in caplog.text
    with pytest.raises(BatchgenError, match=r"triton cannot be used: .*ROCm\. Use sdpa"):
        decide(Options(model=checkpoint(), attention_backend="triton"))
    monkeypatch.setattr(torch.version, "hip", None)
    with pytest.raises(BatchgenError, match="not a ROCm build"):
        platform_for("rocm")


def cuda_uses(source):
    """The lines that reach for CUDA's API, or name its device in a call."""
    lines = set()
    for node in ast.walk(ast.parse(source)):
        words = []
        if isinstance(node, ast.Attribute):
            words = [node.attr]
        elif isinstance(node, ast.Import | ast.ImportFrom):
            paths = [getattr(node, "module", None) or "", *(alias.name for alias in node.names)]
            words = [] if paths[0].startswith("batchgen") else ".".join(paths).split(".")
        elif isinstance(node, ast.Call):
            given = [*node.args, *(keyword.value for keyword in node.keywords)]
            words = [str(x.value).split(":")[0] for x in given if isinstance(x, ast.Constant)]
        if {"cuda", "cudnn", "pin_memory"} & set(words):
            lines.add(node.lineno)
    return sorted(lines)


def test_cuda_is_called_only_by_its_platform():
    samples = "torch.cuda.synchronize()\nx.cuda()\nfrom torch import cuda\nx.to(device='cuda:1')"
    assert cuda_uses(samples) == [1, 2, 3, 4]
    files = [path for path in (ROOT / "batchgen").rglob("*.py") if cuda_uses(path.read_text())]
    assert files == [ROOT / "batchgen/platforms/cuda.py"]


def test_the_interface_can_grow():
    assert Backend.__abstractmethods__ == {"plan", "attend"}
    for name in ("Batch", "Heads", "Plan", "Rule"):
        assert not issubclass(getattr(plugins, name), tuple)
    documented = (ROOT / "docs/plugins.md").read_text()
    assert all(f"`{name}" in documented for name in plugins.__all__)


def test_the_example_backend_conforms(examples):
    errors = check_backend(importlib.import_module("batchgen_toy").GatherBackend, "toy")
    assert any("window, torch.float16" in case for case in errors)
    assert 0 < max(error for case, error in errors.items() if "float32" in case) < 1e-6


def test_sdpa_conforms():
    assert any("same bits" in case for case in check_backend(SdpaBackend, "cpu"))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["triton", "sdpa"])
def test_our_backends_conform_on_a_gpu(name):
    assert check_backend(backend_class(name), "cuda", dtypes=[torch.float32])


@pytest.mark.gpu
def test_flash_conforms_in_what_its_build_has():
    pytest.importorskip("flash_attn")
    try:
        assert check_backend(backend_class("flash"), "cuda", dtypes=[torch.float16])
    except BatchgenError as error:  # flash-attn can be built without some features and head sizes.
        faults = str(error).splitlines()[1:]
        assert faults, error  # With none, it refused every case.
        assert [line for line in faults if not re.search("flash.att\\w+ build", line)] == []


def with_attend(change):
    """sdpa, with `change(attend, q, keys, values, plan, rule)` in place of its `attend`."""
    return derived(SdpaBackend, attend=lambda s, *a: change(SdpaBackend.attend.__get__(s), *a))


def with_rule(**changes):
    return with_attend(lambda attend, *a: attend(*a[:-1], dataclasses.replace(a[-1], **changes)))


def with_result(change):
    return with_attend(lambda attend, *a: change(attend(*a), *a))


@pytest.mark.parametrize(
    ("backend", "fault"),
    [
        (with_rule(window=None), "window, torch.float32.*the error is"),
        (with_rule(sinks=None), "sinks, torch.float32.*the error is"),
        (with_rule(scale=64**-0.5), "prompts.*the error is"),
        (with_result(lambda out, *_: out.half().float()), "the error is .* under 1e-06"),
        (with_result(lambda out, q, keys, *_: out + 0 * keys.sum()), "holds NaN"),
        (with_result(lambda out, q, keys, *_: out + 0 * keys.zero_().sum()), "changed the cache"),
        (with_result(lambda out, *_: out.mT.contiguous().mT), "contiguous"),
        (with_result(lambda out, *_: out * (1 + 2e-7 * (len(out) % 2))), "declared invariant"),
        (derived(SdpaBackend, plan=lambda _, batch, n: Plan((batch.counts > 0,))), "not {'bool'}"),
        (
            derived(
                SdpaBackend,
                can_replay=lambda *_: True,
                plan=lambda _, batch, n: Plan((), (int(batch.lengths.max()),)),
            ),
            "different constants",
        ),
        (derived(SdpaBackend, __init__=raising(BatchgenError("never"))), "accepted no case: never"),
    ],
)
def test_the_conformance_check_finds_faults(backend, fault):
    with pytest.raises(BatchgenError, match=fault):
        check_backend(backend, "cpu", dtypes=[torch.float32])


@pytest.fixture
def ends(install, monkeypatch):
    """The example's class, read from its source, so that the GPU's tests need no build tools."""
    pytest.importorskip("triton")
    monkeypatch.syspath_prepend(ROOT / "examples/custom-variant")
    install("attention_backends", "ends", "batchgen_ends:EndsBackend")
    return importlib.import_module("batchgen_ends").EndsBackend


def dense_ends(scores, query, key):
    return scores.masked_fill((key >= 4) & (query - key >= 32), -math.inf)


@pytest.mark.parametrize("shapes", ["one", pytest.param("all", marks=pytest.mark.slow)])
def test_the_example_variant_matches_a_dense_reference(ends, kernel_device, monkeypatch, shapes):
    if shapes == "one" and kernel_device.type == "cpu":  # The interpreter is slow.
        monkeypatch.setattr("batchgen.attention.conformance._SHAPES", [plugins.Heads(2, 1, 32)])
    options = dict(device=kernel_device.type, dtypes=[torch.float32], reference=dense_ends)
    assert max(check_backend(ends, **options).values()) < 1e-6
    with pytest.raises(BatchgenError, match="the error is"):  # Plain attention is something else.
        check_backend(SdpaBackend, **options)


SLOWLY = pytest.param("interpreted", marks=[*harness.INTERPRETED.marks, pytest.mark.slow])


@pytest.mark.parametrize("where", [SLOWLY, harness.ON_GPU])
def test_a_model_runs_with_the_example_variant(ends, checkpoint, where):
    llm = harness.start(checkpoint(), where, attention_backend="ends")
    params = SamplingParams(max_tokens=1, return_token_ids=True)
    (prompt,) = harness.random_prompts([50])
    _, (found,) = harness.generate_with_logits(llm, [prompt], params)
    key = torch.arange(50)[None]
    mask = dense_ends(torch.full((1, 1, 50, 50), -math.inf).triu(1), key.T, key)
    with torch.inference_mode():
        wanted = harness.reference_model(checkpoint())(torch.tensor([prompt]), attention_mask=mask)
    assert harness.distance(found, wanted.logits[0, -1:]) < 1e-5
    with pytest.raises(BatchgenError, match="ends cannot be used: it has no sliding window"):
        harness.start(checkpoint("mistral"), where, attention_backend="ends")
