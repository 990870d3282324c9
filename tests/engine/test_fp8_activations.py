"""The FP8 activations that a checkpoint declares, in whole models."""

import copy
import json
import logging
from unittest import mock

import pytest
import torch

import harness
import ranks
import tiny
from batchgen import SamplingParams
from batchgen.bench.workloads import SHAPES
from batchgen.engine.config import decide
from batchgen.job.resume.identity import settings_of
from batchgen.job.rows import Rows
from batchgen.protocol.defaults import Defaults
from batchgen.protocol.options import Options
from harness import InterpretedGpu, distance, generate_with_logits, random_prompts, start
from invariance import broken_factors, requests, run, same
from quantizers import quantize

AUTO = dict(dtype="auto")
SLOWLY_INTERPRETED = pytest.param(
    "interpreted", marks=[*harness.INTERPRETED.marks, pytest.mark.slow]
)
FP8 = dict(type="float", num_bits=8)
BLOCKS = dict(quant_method="fp8", activation_scheme="dynamic", weight_block_size=[128, 128])
BY_BLOCK = FP8 | dict(strategy="block", block_structure=[128, 128])
BY_CHANNEL = FP8 | dict(strategy="channel")
BY_TOKEN = FP8 | dict(strategy="token", dynamic=True)
BY_GROUP = FP8 | dict(strategy="group", group_size=128, dynamic=True)


def compressed(*pairs):
    """Each pair is a group of layers: its weights, and its inputs."""
    groups = {
        str(index): dict(targets=["Linear"], weights=weights, input_activations=inputs)
        for index, (weights, inputs) in enumerate(pairs)
    }
    return dict(quant_method="compressed-tensors", format="float-quantized", config_groups=groups)


def decided(folder, capability=90, **options):
    pytest.importorskip("triton")
    platform = InterpretedGpu(torch.device("cpu"))
    platform.nvidia_capability = capability
    with mock.patch("batchgen.engine.config.platform_for", return_value=platform):
        return decide(Options(model=str(folder), **options))


@pytest.mark.parametrize(
    ("config", "declares"),
    [
        (BLOCKS, True),
        (dict(quant_method="fp8", activation_scheme="static"), True),
        (dict(quant_method="modelopt", quant_algo="FP8"), True),
        (dict(quant_method="modelopt", quant_algo="FP8_PER_CHANNEL_PER_TOKEN"), True),
        (compressed((BY_BLOCK, BY_GROUP), (BY_CHANNEL, BY_TOKEN)), True),
        (compressed((FP8 | dict(strategy="tensor"), FP8 | dict(strategy="tensor"))), True),
        (dict(quant_method="fp8"), False),
        (BLOCKS | dict(weight_block_size=[64, 64]), False),
        (dict(quant_method="modelopt", quant_algo="fp8_pb_wo"), False),
        (dict(quant_method="modelopt", quant_algo="NVFP4"), False),
        (compressed((BY_CHANNEL, BY_TOKEN), (BY_CHANNEL, None)), False),
        (compressed((BY_CHANNEL, BY_GROUP)), False),
        (compressed((BY_BLOCK, BY_GROUP | dict(group_size=32))), False),
        (compressed((BY_CHANNEL, BY_TOKEN | dict(type="int"))), False),
    ],
)
def test_what_counts_as_declared(checkpoint, tmp_path, config, declares):
    folder = tiny.copy(checkpoint(), tmp_path, quantization_config=config, dtype="bfloat16")
    assert decided(folder).ops.fp8_activations == declares


def test_only_the_automatic_type_follows_the_checkpoint(checkpoint, tmp_path):
    """Resumed jobs, shards and workers must all have equal settings."""
    folder = tiny.copy(checkpoint(), tmp_path, quantization_config=BLOCKS, dtype="bfloat16")

    def stored(**options):
        return settings_of(decided(folder, **options), SamplingParams(), Rows())["--dtype"]

    assert stored() == stored(capability=89) == "auto (bfloat16 with FP8 activations)"
    assert stored(dtype="bfloat16") == stored(capability=86) == "bfloat16"
    assert stored(defaults=Defaults(declared_fp8=False)) == "bfloat16"  # a job of release 0.3.0


def test_a_checkpoint_in_float32_stays_exact(checkpoint, tmp_path):
    folder = tiny.copy(checkpoint(), tmp_path, quantization_config=BLOCKS, dtype="float32")
    assert not decided(folder).ops.fp8_activations


@pytest.mark.parametrize("where", [harness.INTERPRETED, harness.ON_GPU])
def test_against_transformers_with_rounded_inputs(checkpoint, tmp_path, where, caplog):
    config = compressed((BY_CHANNEL, BY_TOKEN))
    folder, expanded = quantize(checkpoint(), tmp_path, "fp8-channel", config)
    with caplog.at_level(logging.INFO, "batchgen"):
        llm = start(tiny.copy(folder, tmp_path, dtype="float16"), where, dtype="auto")
    assert "Activations: FP8" in caplog.text and "more exactly" not in caplog.text
    params = SamplingParams(max_tokens=1)
    [result], [logits] = generate_with_logits(llm, random_prompts([2]), params)

    def through_fp8(module, inputs):
        scale = inputs[0].abs().amax(-1, keepdim=True) / 448
        return (inputs[0] / scale).to(torch.float8_e4m3fn).float() * scale

    reference = harness.reference_model(expanded)
    exact = harness.reference_logits(reference, result)
    for name, module in reference.named_modules():
        if name.endswith("_proj"):
            module.register_forward_pre_hook(through_fp8)
    rounded = harness.reference_logits(reference, result)
    # A last bit before a layer can change a code, so the two round alike only on the whole.
    assert 0.6 < distance(logits, exact) / distance(rounded, exact) < 1.5


def logits_of(llm, lengths=(3,), **params):
    params = SamplingParams(max_tokens=2, ignore_eos=True, **params)
    return torch.cat(generate_with_logits(llm, random_prompts(lengths), params)[1])


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU runs these kernels")
@pytest.mark.parametrize("name", ["deepseek-v2", "qwen4-moe", "gemma4-moe"])
def test_other_families_alone_and_on_two_ranks(checkpoint, tmp_path, name):
    heads = dict(num_attention_heads=4, num_key_value_heads=4) if name in tiny.LATENT else {}
    settings = dict(quantization_config=BLOCKS, dtype="float16", **heads)
    folder = tiny.copy(checkpoint(name), tmp_path, **settings)
    with ranks.interpreted():
        one, two, exact = (
            logits_of(start(folder, "interpreted", load_format="dummy", **options))
            for options in (AUTO, AUTO | dict(tensor_parallel_size=2), dict(dtype="float16"))
        )
    assert torch.equal(one, two) and 0 < distance(one[0], exact[0]) < 0.2


@pytest.mark.parametrize("where", [SLOWLY_INTERPRETED, harness.ON_GPU])
def test_lora(checkpoint, tmp_path, where):
    peft = pytest.importorskip("peft")
    config = compressed((BY_CHANNEL, BY_TOKEN))
    folder, expanded = quantize(checkpoint(), tmp_path, "fp8-channel", config)
    folder = tiny.copy(folder, tmp_path, dtype="float16")
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules="all-linear", r=4, init_lora_weights=False)
    tuned = peft.get_peft_model(harness.reference_model(expanded), config)
    tuned.save_pretrained(tmp_path / "adapter")

    llm = start(folder, where, lora={"own": str(tmp_path / "adapter")}, **AUTO)
    base = logits_of(llm)
    assert torch.equal(base, logits_of(start(folder, where, **AUTO)))
    wanted = tuned(torch.tensor(random_prompts([3]))).logits[0, -1].detach()
    assert distance(logits_of(llm, lora="own")[0], wanted) < 0.15 < distance(base[0], wanted)


def full_width(folder, shape, layers):
    config = copy.deepcopy(SHAPES[shape])
    config.get("text_config", config).update(num_hidden_layers=layers, vocab_size=20000)
    (folder / "config.json").write_text(json.dumps(config))
    return AUTO | dict(load_format="dummy")


@pytest.mark.gpu
def test_the_same_bits_in_any_batch_at_full_width(tmp_path):
    assert broken_factors(tmp_path, "cuda", **full_width(tmp_path, "qwen3-8b-fp8", 2)) == []


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "layers"), [("qwen3.5-35b-a3b-fp8", 4), ("glm-4.7-flash-fp8", 2)]
)
def test_experts_at_full_width_and_offloaded(tmp_path, shape, layers):
    options = full_width(tmp_path, shape, layers)
    together = start(tmp_path, "cuda", **options)
    apart = dict(max_num_seqs=3, max_num_batched_tokens=100, cpu_offload_gb=0.1)
    pairs = requests()[::2]
    assert same(run(start(tmp_path, "cuda", **options | apart), pairs), run(together, pairs))


@pytest.mark.gpu
def test_two_ranks_at_full_width(tmp_path, monkeypatch):
    options, lengths = full_width(tmp_path, "qwen3-8b-fp8", 2), (1, 70, 1500)
    one = logits_of(start(tmp_path, "cuda", **options), lengths)
    monkeypatch.setenv("BATCHGEN_RANK_GPUS", "0,0")
    two = start(tmp_path, "cuda", tensor_parallel_size=2, **options)
    assert torch.equal(logits_of(two, lengths), one)
