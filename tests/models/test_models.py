"""Logits of every family against transformers."""

import contextlib
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import harness
import tiny
from batchgen import BatchgenError, SamplingParams
from batchgen.attention.library import installed_package
from batchgen.models.decoder import Decoder
from batchgen.models.quantization.formats import mxfp4
from batchgen.models.registry import FAMILIES
from batchgen.platforms.cuda import CudaPlatform
from batchgen.scheduling.page_table import PageTable
from harness import distance, generate_with_logits, random_prompts, reference_logits, start


def reference_model(folder, **options):
    """With eager attention, since the others leave out soft caps and sinks."""
    load = transformers.AutoModelForCausalLM.from_pretrained
    return load(folder, dtype=torch.float32, attn_implementation="eager", **options)


def errors(folder, where, lengths, outputs=4, reference=None, own=True, **options):
    """Each output token's distance from transformers. Prompts past a page long share that page."""
    llm, reference = start(folder, where, **options), reference or reference_model(folder)
    assert isinstance(harness.engine_of(llm).runner.model, Decoder) == own
    prompts = random_prompts(lengths)
    if max(lengths) > 64:
        prompts.append([*prompts[-1][:-3], 7, 8])
    params = SamplingParams(max_tokens=outputs, ignore_eos=True)
    results, logits = generate_with_logits(llm, prompts, params)
    assert (harness.engine_of(llm).scheduler.cached_tokens > 0) == (max(lengths) > 64)

    is_exact = reference.dtype == torch.float64
    with harness.OnlyFloat64(reference) if is_exact else contextlib.nullcontext():
        wanted = [reference_logits(reference, result) for result in results]
    if options.get("dtype", "float32") == "float32":
        greedy = [x[:, : len(tiny.tokenizer())].argmax(1).tolist() for x in wanted]
        assert [result.outputs[0].token_ids for result in results] == greedy
    return torch.tensor(list(map(distance, torch.cat(logits), torch.cat(wanted))))


def worst_error(*arguments, **options):
    return errors(*arguments, **options).max()


def assert_close_in_16_bits(folder, name, dtype, **options):
    # This model's median needs more prompts: over one set, transformers' own misses 1 time in 8.
    lengths = [1, 63, 600] * (8 if name == "qwen3.5-moe" else 1)
    found = errors(folder, "cuda", lengths, 6, dtype=dtype, max_num_batched_tokens=200, **options)
    # Rounding can tip a near tie between two experts, and that token then differs by far more.
    has_experts = {"num_experts_per_tok", "top_k_experts"} & tiny.MODELS[name][2].keys()
    # A recurrent state hands that on to later tokens: transformers' own bfloat16 misses at 0.75.
    # So it does where rounding tips an indexer's choice.
    share = 0.5 if name in ("qwen3.5-moe", *tiny.SPARSE) else 0.75 if has_experts else 1
    assert found.quantile(share) < {"float16": 1e-2, "bfloat16": 5e-2}[dtype]


@pytest.mark.parametrize("name", tiny.MODELS)
def test_on_a_cpu(checkpoint, name):
    assert worst_error(checkpoint(name), "cpu", [1, 63, 200], max_num_batched_tokens=90) < 1e-5


WINDOWED = [name for name, (*_, config) in tiny.MODELS.items() if config.get("sliding_window")]


@pytest.mark.parametrize("where", ["cpu", harness.ON_GPU])
@pytest.mark.parametrize("name", WINDOWED)
def test_windows_that_give_their_pages_back(checkpoint, name, where):
    """They do so only in a cache that is short of room."""
    options = dict(kv_cache_tokens=768, max_num_batched_tokens=90)
    with mock.patch.object(PageTable, "slide", autospec=True, side_effect=PageTable.slide) as slide:
        assert worst_error(checkpoint(name), where, [1, 63, 300, 600], **options) < 1e-5
    assert any(call.args[0].behind for call in slide.call_args_list)


QUICK = ["qwen3", "gpt-oss"]


@pytest.mark.parametrize("where", [harness.INTERPRETED])
@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in tiny.MODELS]
)
def test_the_gpu_path(checkpoint, name, where):
    assert worst_error(checkpoint(name), where, [2, 9], 2, max_num_batched_tokens=8) < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize("name", tiny.MODELS)
@pytest.mark.parametrize("backend", ["triton", "sdpa"])
def test_float32_on_a_gpu(checkpoint, name, backend):
    options = dict(attention_backend=backend, max_num_batched_tokens=200)
    if name.startswith("qwen3.5"):  # transformers' float32 is itself up to 3e-5 from its float64.
        exact = reference_model(checkpoint(name), experts_implementation="eager").double()
        options["reference"] = exact
    assert worst_error(checkpoint(name), "cuda", [1, 63, 600], 24, **options) < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize("name", tiny.MODELS)
def test_bfloat16_on_a_gpu(checkpoint, name):
    assert_close_in_16_bits(checkpoint(name), name, "bfloat16", attention_backend="triton")


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name", sorted(tiny.MODELS.keys() - {"gemma4-wide", *tiny.LATENT, *tiny.SPARSE})
)
@pytest.mark.parametrize("backend", ["flash", "flashinfer"])
def test_a_librarys_attention_in_graphs(checkpoint, backend, name):
    pytest.importorskip("flash_attn" if backend == "flash" else backend)
    if name == "gpt-oss" and not (backend == "flash" and installed_package("flash-attn-4")):
        with pytest.raises(BatchgenError, match="it has no attention sinks"):
            start(checkpoint(name), "cuda", dtype="float16", attention_backend=backend)
        return
    spy = mock.patch.object(CudaPlatform, "record", autospec=True, side_effect=CudaPlatform.record)
    with spy as record:
        assert_close_in_16_bits(checkpoint(name), name, "float16", attention_backend=backend)
    assert record.called


@pytest.mark.parametrize("kernels", harness.LINEAR_KERNELS)
@pytest.mark.parametrize("where", ["cpu", harness.INTERPRETED, harness.ON_GPU])
def test_in_bfloat16(checkpoint, where, kernels):
    options = dict(dtype="bfloat16", **kernels)
    assert worst_error(checkpoint(), where, [9], 2, **options) < 5e-2


ORIGINAL = {"original_max_position_embeddings": 128}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.mark.parametrize(
    "settings",
    [
        {"rope_parameters": None, "rope_theta": 500.0},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}},
        {
            "rope_parameters": None,
            "rope_theta": 1e4,
            "rope_scaling": {"type": "linear", "factor": 4.0},
        },
        {"rope_parameters": LLAMA3 | ORIGINAL | {"rope_theta": 1e4}},
        {"rope_parameters": {"rope_type": "yarn", "factor": 8.0, "rope_theta": 1e4} | ORIGINAL},
    ],
    ids=["top level", "nested", "linear", "llama3", "yarn"],
)
def test_rotary_settings_at_long_positions(checkpoint, tmp_path, settings):
    folder = tiny.copy(checkpoint("llama"), tmp_path, **settings)
    assert worst_error(folder, "cpu", [1000]) < 1e-5
    changed, plain = (
        harness.engine_of(start(f)).runner.model for f in (folder, checkpoint("llama"))
    )
    assert not torch.equal(*changed.frequencies.values(), *plain.frequencies.values())


def test_longrope_follows_the_context(checkpoint, tmp_path):
    factors = dict(short_factor=[1.0 + i / 50 for i in range(24)], long_factor=[*range(1, 25)])
    scaling = dict(rope_type="longrope", rope_theta=1e4, partial_rotary_factor=0.75) | factors
    folder = tiny.copy(checkpoint("phi3"), tmp_path, rope_parameters=scaling, **ORIGINAL)
    assert start(folder)._llm_engine.config.context == 128
    assert worst_error(folder, "cpu", [120]) < 1e-5
    assert worst_error(folder, "cpu", [500], max_model_len=1024) < 1e-5
    prompts = [{"prompt_token_ids": [5] * length} for length in (128, 129)]
    short, long = start(folder, max_model_len=1024).generate(prompts, SamplingParams(max_tokens=1))
    assert "without --max-model-len" in short.error.message and long.error is None


@pytest.mark.parametrize("types", [["full_attention"] * 2, ["full_attention", "sliding_attention"]])
def test_mistral_with_layer_types(checkpoint, tmp_path, types):
    folder = tiny.copy(checkpoint("mistral"), tmp_path, layer_types=types)
    assert worst_error(folder, "cpu", [100]) < 1e-5


def test_a_setting_that_only_transformers_has(checkpoint, tmp_path, caplog):
    folder = tiny.copy(checkpoint(), tmp_path, hidden_act="mish")
    assert worst_error(folder, "cpu", [100], own=False) < 1e-5
    assert "Running transformers' code" in caplog.text and "mish" in caplog.text


@pytest.mark.parametrize("name", tiny.MODELS)
def test_a_fault_in_a_family_s_function_does_not_fall_back(checkpoint, monkeypatch, name):
    monkeypatch.setitem(FAMILIES, tiny.MODELS[name][0], lambda config: config.hiden_size)
    with pytest.raises(BatchgenError, match="hiden_size"):
        start(checkpoint(name))


def test_every_family_s_function_has_a_tiny_model():
    assert {FAMILIES[family] for family, _, _ in tiny.MODELS.values()} == set(FAMILIES.values())


def test_granite_without_positions(tmp_path):
    folder = tiny.save("granite4", tmp_path, position_embedding_type="nope")
    assert worst_error(folder, "cpu", [30]) < 1e-5


def test_granite_with_mamba_layers_is_refused(checkpoint, tmp_path):
    folder = tiny.copy(checkpoint("granite4"), tmp_path, layer_types=["mamba", "attention"])
    with pytest.raises(BatchgenError, match="state-space"):
        start(folder)


def test_layers_that_share_keys_have_no_cache(checkpoint):
    caches = harness.engine_of(start(checkpoint("gemma4"))).runner.kv_cache.layers
    assert [cache.shape[-1] for cache in caches] == [64, 128]


VISION = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=1)


@pytest.mark.parametrize("original", [True, False], ids=["published names", "module names"])
@pytest.mark.parametrize("family", ["gemma3", "gemma4"])
def test_the_text_part_of_a_multimodal_checkpoint(tmp_path, family, original):
    text = tiny.model(family, final_logit_softcapping=None, pad_token_id=0).config
    eye = dict(image_size=28, patch_size=14) if family == "gemma3" else dict(num_key_value_heads=1)
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=VISION | eye)
    whole = tiny.randomised(transformers.AutoModelForImageTextToText.from_config(config))
    whole.save_pretrained(tmp_path, save_original_format=original)
    tiny.tokenizer().save_pretrained(tmp_path)
    assert any("vision" in name for name in load_file(tmp_path / "model.safetensors"))
    assert worst_error(tmp_path, "cpu", [100]) < 1e-5


@pytest.mark.parametrize("name", ["mixtral", "qwen3-moe"])
def test_experts_stored_as_one_tensor(tmp_path, name):
    tiny.model(name, norm_topk_prob=True).save_pretrained(tmp_path, save_original_format=False)
    tiny.tokenizer().save_pretrained(tmp_path)
    assert "model.layers.0.mlp.experts.down_proj" in load_file(tmp_path / "model.safetensors")
    assert worst_error(tmp_path, "cpu", [30]) < 1e-5


@pytest.mark.parametrize("where", ["cpu", harness.SLOWLY_INTERPRETED, harness.ON_GPU])
def test_mxfp4(checkpoint, tmp_path, where):
    folder = tiny.copy(
        checkpoint("gpt-oss"), tmp_path, quantization_config=dict(quant_method="mxfp4")
    )
    tensors, reference = (
        load_file(folder / "model.safetensors"),
        reference_model(checkpoint("gpt-oss")),
    )
    draw = dict(dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        codes = torch.randint(256, (experts, outputs, inputs // 32, 16), **draw)
        scales = torch.randint(119, 124, codes.shape[:3], **draw)
        tensors |= {name + "_blocks": codes, name + "_scales": scales}
        reference.get_parameter(name).data = convert_moe_packed_tensors(codes, scales).float().cpu()
    save_file(tensors, folder / "model.safetensors")
    lengths, outputs = ([3], 1) if where == "interpreted" else ([100], 4)
    assert worst_error(folder, where, lengths, outputs, reference=reference) < 1e-5


def test_mxfp4_is_expanded_exactly():
    codes = torch.arange(256, dtype=torch.uint8).view(1, 1, 16, 16).expand(1, 253, 16, 16)
    scales = torch.arange(253, dtype=torch.uint8).view(1, 253, 1).expand(1, 253, 16)
    unit = convert_moe_packed_tensors(codes, torch.full_like(scales, 127)).mT.double().cpu()
    wanted = unit * 2.0 ** (scales[:, :, :1].double() - 127)
    weight = mxfp4("w", codes.flatten(2), scales)[0]
    found = weight.numbers() * weight.by_column(weight.group_scales())
    assert torch.equal(found.double(), wanted[0])
    with pytest.raises(BatchgenError, match="NaN or too large"):
        mxfp4("w", codes, torch.full_like(scales, 255))
