"""`--kv-cache-dtype`, and the FP8 cache that a checkpoint declares."""

import json
import math
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import harness
import ranks
import tiny
import tiny_vision
from batchgen import BatchgenError, SamplingParams
from batchgen.bench.workloads import SHAPES
from batchgen.engine.config import decide
from batchgen.job.resume.identity import settings_of
from batchgen.job.rows import Rows
from batchgen.protocol.defaults import Defaults
from batchgen.protocol.options import Options
from harness import InterpretedGpu, distance, engine_of, generate_with_logits, random_prompts, start
from invariance import broken_factors

FP8 = torch.float8_e4m3fn
SCHEME = dict(type="float", num_bits=8, strategy="attn_head", symmetric=True, dynamic=False)
ATTENTION = "model.layers.{}.self_attn"


def declaring(source, folder, scheme=SCHEME, tensors=None):
    config = dict(quant_method="compressed-tensors", kv_cache_scheme=scheme)
    folder = tiny.copy(source, folder, quantization_config=config, dtype="bfloat16")
    weights = folder / "model.safetensors"
    save_file(load_file(weights) | (tensors or {}), weights)
    return folder


def decided(folder, capability=90, **options):
    pytest.importorskip("triton")
    platform = InterpretedGpu(torch.device("cpu"))
    platform.nvidia_capability, platform.natural_dtype = capability, lambda stored: stored
    with mock.patch("batchgen.engine.config.platform_for", return_value=platform):
        return decide(Options(model=str(folder), **options))


def test_writing_rounds_to_the_nearest_and_saturates(kernel_device):
    from batchgen.ops.triton_ops import TritonOps

    qkv = torch.randn(5, 3, 2, 24, generator=torch.Generator().manual_seed(0)).half()
    qkv[0, 1:, 0, 0], qkv[1, 1:, 1, 3] = 6e4, -6e4
    qkv[2, 1, 0, 5] = qkv[3, 2, 1, 7] = math.inf
    scales = torch.tensor([[0.003, 0.7], [11.0, 0.02]])
    wanted = (qkv[:, 1:].float() / scales[..., None]).clamp(-448, 448).to(FP8).float()
    wanted[2, 0, 0, 5] = wanted[3, 0, 1, 7] = math.nan  # An overflow is marked in the key.
    wanted[3, 1, 1, 7] = 0

    cache = torch.zeros(2, 2, 2, 64, 24, dtype=FP8, device=kernel_device)
    slots = torch.tensor([64, 65, 66, 67, -1], dtype=torch.int32, device=kernel_device)
    own = tuple(row.clone() for row in scales.to(kernel_device))
    ops = TritonOps(torch.float16, True)
    ops.rotate_and_cache(qkv.flatten(1).to(kernel_device), *cache, slots, None, None, own)
    ops.copy_pages(cache.flatten(2), torch.tensor([[1, 0]], device=kernel_device))
    found = cache.cpu().float()[:, 0].permute(2, 0, 1, 3)
    torch.testing.assert_close(found[:4], wanted[:4], rtol=0, atol=0, equal_nan=True)
    assert not found[4:].any()


@pytest.mark.parametrize("where", [harness.INTERPRETED, harness.ON_GPU])
def test_a_model_with_its_checkpoints_scales(checkpoint, tmp_path, where):
    """The scales are so small that much saturates, so no others would give these logits."""
    scales = [torch.tensor([[1e-3, 3e-3], [2e-4, 5e-4]]), torch.tensor([[2e-3], [3e-4]])]
    names = [("k_scale", "v_scale"), ("k_proj.k_scale", "v_proj.v_scale")]
    tensors = {
        f"{ATTENTION.format(layer)}.{name}": scale.clone().view(-1, 1, 1)
        for layer in range(2)
        for name, scale in zip(names[layer], scales[layer], strict=True)
    }
    folder = declaring(checkpoint(), tmp_path, tensors=tensors)
    llm = start(folder, where, dtype="float16", kv_cache_dtype="fp8")
    assert engine_of(llm).runner.kv_cache.nbytes == 8192 * 2 * 2 * 2 * 64  # a byte for a number
    params = SamplingParams(max_tokens=2, ignore_eos=True)
    [result], [logits] = generate_with_logits(llm, random_prompts([3]), params)

    def through_fp8(module, q, k, v, mask, **settings):
        k, v = (
            (x / scale).clamp(-448, 448).to(FP8).float() * scale
            for x, scale in zip((k, v), scales[module.layer_idx][..., None, None], strict=True)
        )
        return transformers.AttentionInterface()["sdpa"](module, q, k, v, mask, **settings)

    transformers.AttentionInterface.register("through_fp8", through_fp8)
    reference = harness.reference_model(checkpoint())
    assert distance(logits, harness.reference_logits(reference, result)) > 0.2
    reference.set_attn_implementation("through_fp8")
    assert distance(logits, harness.reference_logits(reference, result)) < 0.01


def calibrated(source, folder, key_heads):
    """Each head of each layer that writes a cache gets its own scales, which clip nothing."""
    tensors, generator = {}, torch.Generator().manual_seed(0)
    for name in load_file(source / "model.safetensors"):
        if name.endswith("self_attn.k_proj.weight") and "vision" not in name:
            for of in "kv":
                scales = 0.02 + 0.2 * torch.rand(key_heads, generator=generator)
                tensors[name.replace("k_proj.weight", f"{of}_scale")] = scales
    assert tensors
    return declaring(source, folder, tensors=tensors)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="it is for the interpreter")
@pytest.mark.parametrize("case", ["shared layers", "images", "two ranks"])
def test_every_reader_of_the_cache_has_its_scales(checkpoint, tmp_path, case):
    """Any other scale would move the logits far."""
    [prompt], options = random_prompts([30]), {}
    if case == "images":
        tiny_vision.save("gemma3", source := tmp_path / "source")
        prompt = tiny_vision.chat(tiny_vision.picture(4, 24, 16))
    else:
        source = checkpoint("gemma4" if case == "shared layers" else "qwen3")
    if case == "two ranks":
        options = dict(tensor_parallel_size=2)
    folder = calibrated(source, tmp_path, key_heads=1 if case == "images" else 2)

    def logits(**options):
        with mock.patch("batchgen.engine.startup._warm_up"):
            llm = start(folder, "interpreted", dtype="float16", **options)
        return generate_with_logits(llm, [prompt], SamplingParams(max_tokens=1))[1][0]

    with ranks.interpreted():
        found = logits(kv_cache_dtype="fp8", **options)
        assert 0 < distance(found, logits()) < 0.1
        assert not options or torch.equal(found, logits(kv_cache_dtype="fp8"))


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"k_scale": [0.0], "v_scale": [1.0]}, "k_scale must be one positive number"),
        ({"kv_scale": [1.0] * 3}, "one for each of 2 key heads"),
        ({"v_scale": [1.0]}, "both keys and values"),
        ({"k_proj.k_bias": [1.0]}, "k_bias shifts the FP8 cache"),
        ({"elsewhere.k_scale": [1.0]}, "does not describe"),
    ],
)
@pytest.mark.parametrize("where", [harness.INTERPRETED])
def test_scales_that_cannot_be_used(checkpoint, tmp_path, where, tensors, message):
    named = {f"{ATTENTION.format(0)}.{name}": torch.tensor(x) for name, x in tensors.items()}
    folder = declaring(checkpoint(), tmp_path, tensors=named)
    with pytest.raises(BatchgenError, match=message):
        start(folder, where, dtype="float16", kv_cache_dtype="fp8")


def test_only_the_automatic_type_follows_the_checkpoint(checkpoint, tmp_path):
    folder = declaring(checkpoint(), tmp_path)

    def stored(**options):
        config = decided(folder, **options)
        assert not config.fp8_cache or (config.choice.backend, config.batch_invariant) == (
            "triton",
            True,
        )
        return settings_of(config, SamplingParams(), Rows()).get("--kv-cache-dtype")

    assert stored() == stored(dtype="bfloat16", kv_cache_dtype="fp8") == "fp8"
    assert stored(dtype="bfloat16") is stored(capability=80) is None
    assert stored(attention_backend="sdpa") is None
    assert stored(defaults=Defaults(declared_fp8=False)) is None  # a job of release 0.3.0


@pytest.mark.parametrize(
    "changes", [dict(type="int"), dict(num_bits=4), dict(dynamic=True), dict(strategy="token")]
)
def test_other_declared_caches_stay_wide(checkpoint, tmp_path, changes):
    config = decided(declaring(checkpoint(), tmp_path, SCHEME | changes))
    assert not config.fp8_cache
    assert "asks to quantise the cache" in config.model_config.quantization.describe()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("qwen3", dict(dtype="float32"), "float32"),
        ("qwen3", dict(capability=86), "from Ada"),
        ("qwen3", dict(attention_backend="flash"), "backend flash has none"),
        ("deepseek-v3", {}, "latent attention"),
    ],
)
def test_refusals(checkpoint, name, options, message):
    with pytest.raises(BatchgenError, match=f"--kv-cache-dtype fp8 cannot be used: .*{message}"):
        decided(checkpoint(name), **dict(dtype="bfloat16", kv_cache_dtype="fp8") | options)


def test_a_cpu_refuses_it_and_check_does_not(run, cli, checkpoint, tmp_path):
    flags = "--kv-cache-dtype", "fp8", "--dtype", "bfloat16"
    status, _, err = run([{"prompt": "a"}], *flags)
    assert status and "needs an NVIDIA GPU" in err
    assert cli("check", "--model", checkpoint(), "-i", tmp_path / "in.jsonl", *flags)[0] == 0


@pytest.mark.gpu
def test_the_same_bits_in_any_batch_at_full_width(tmp_path):
    shape = SHAPES["qwen3-8b"] | {"num_hidden_layers": 2, "vocab_size": 20000}
    (tmp_path / "config.json").write_text(json.dumps(shape))
    options = dict(load_format="dummy", dtype="bfloat16", kv_cache_dtype="fp8")
    assert broken_factors(tmp_path, "cuda", **options) == []
