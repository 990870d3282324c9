"""The start-up check of batch invariance. Each fault here is one last bit in one kind of batch."""

import json
import logging

import pytest

import harness
from batchgen import BatchgenError
from batchgen.attention.sdpa_backend import SdpaBackend
from batchgen.bench.workloads import SHAPES
from batchgen.engine import invariance_probe
from batchgen.ops.torch_experts import TorchExperts
from batchgen.ops.torch_linear import TiledLinear
from batchgen.ops.torch_ops import TorchOps
from harness import start

LINE = "Same bytes in any batch: "


@pytest.fixture
def verdict(caplog, monkeypatch, no_cpu_kernels):
    """verdict(...) starts an engine as on untested hardware, and gives what it says."""
    monkeypatch.setattr(invariance_probe, "TESTED_CAPABILITIES", ())
    caplog.set_level(logging.INFO, "batchgen")

    def said(*arguments, **options):
        caplog.clear()
        start(*arguments, **options)
        (line,) = (message for message in caplog.messages if message.startswith(LINE))
        return line.removeprefix(LINE)

    return said


def spoil(monkeypatch, kind, method, when):
    """Make a method's result differ in its last bits whenever `when(result)`."""
    true_method = getattr(kind, method)

    def spoilt(*arguments, **options):
        result = true_method(*arguments, **options)
        return result * (1 + 2**-22) if when(result) else result

    monkeypatch.setattr(kind, method, spoilt)


def spoil_linear(monkeypatch, where, outputs):
    kind = TiledLinear
    if where == "cuda":
        from batchgen.ops.triton_ops import TritonLinear as kind
    spoil(monkeypatch, kind, "__call__", lambda out: out.shape == (1, outputs))


def spoil_attention(monkeypatch, where):
    kind = SdpaBackend
    if where == "cuda":
        from batchgen.attention.triton_backend import TritonBackend as kind
    spoil(monkeypatch, kind, "attend", lambda out: len(out) == 1)


@pytest.mark.parametrize("where", ["cpu", harness.ON_GPU])
@pytest.mark.parametrize("name", ["qwen3", "gpt2", "gemma4", "gpt-oss", "nemotron-h"])
def test_sound_layers_pass(verdict, checkpoint, name, where):
    assert verdict(checkpoint(name), where) == "yes"


def test_a_recurrent_layer_that_varies(verdict, checkpoint, monkeypatch):
    spoil(monkeypatch, TorchOps, "recur", lambda out: len(out) == 1)
    assert verdict(checkpoint("qwen3.5")).startswith("no, a recurrent layer depends on")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_real_widths_pass_on_a_gpu(verdict, tmp_path, dtype):
    shape = SHAPES["qwen3-0.6b"] | {"num_hidden_layers": 2}
    (tmp_path / "config.json").write_text(json.dumps(shape))
    assert verdict(tmp_path, "cuda", load_format="dummy", dtype=dtype, deterministic=True) == "yes"


@pytest.mark.parametrize("where", ["cpu", harness.ON_GPU])
@pytest.mark.parametrize("part", ["linear", "experts", "attention"])
def test_a_fault_is_found_and_named(verdict, checkpoint, monkeypatch, part, where):
    folder = checkpoint("qwen3-moe")
    if part == "linear":
        vocabulary = json.loads((folder / "config.json").read_text())["vocab_size"]
        spoil_linear(monkeypatch, where, outputs=vocabulary)
    elif part == "experts":
        kind = TorchExperts
        if where == "cuda":
            from batchgen.ops.triton_ops import TritonExperts as kind
        spoil(monkeypatch, kind, "__call__", lambda out: out.shape[1] == 1)
    else:
        spoil_attention(monkeypatch, where)
    said = verdict(folder, where)
    assert said.startswith("no, ") and part in said
    with pytest.raises(BatchgenError, match=f"--deterministic is unavailable.*{part}"):
        start(folder, where, deterministic=True)


@pytest.mark.parametrize("where", ["cpu", harness.ON_GPU])
def test_an_adapters_layers_are_tried(verdict, checkpoint, tmp_path, monkeypatch, where):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=208, target_modules=["o_proj"], init_lora_weights=False)
    peft.get_peft_model(harness.reference_model(checkpoint()), config).save_pretrained(tmp_path)
    spoil_linear(monkeypatch, where, outputs=208)
    assert verdict(checkpoint(), where) == "yes"
    assert "208 outputs" in verdict(checkpoint(), where, lora=tmp_path)


def test_the_summary_has_the_probes_answer(run, tmp_path, monkeypatch, no_cpu_kernels):
    def summarised():
        assert run([{"prompt": "a"}], "--summary", tmp_path / "summary.json")[0] == 0
        summary = json.loads((tmp_path / "summary.json").read_text())
        return summary["settings"]["same_bytes_in_any_batch"]

    assert summarised() is True
    spoil_attention(monkeypatch, "cpu")
    assert summarised() is False
