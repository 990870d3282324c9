"""Models with latent attention, beyond what `test_models.py` checks of every family."""

import json
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import harness
import invariance
import tiny
from batchgen import BatchgenError, SamplingParams
from batchgen.bench.workloads import SHAPES
from batchgen.models.loader.files import ModelFiles
from batchgen.models.registry import read_model_config
from harness import distance, engine_of, generate_with_logits, random_prompts, start
from quantizers import quantize

GLM = "glm4-moe-lite"
SLOW_CPU = pytest.param("cpu", marks=pytest.mark.slow)
SLOWLY_INTERPRETED = pytest.param(
    "interpreted", marks=[*harness.INTERPRETED.marks, pytest.mark.slow]
)
LINEAR = re.compile(r"(.*_proj(_with_mqa)?)\.weight")


def worst_error(folder, reference, where="cpu", **options):
    """`reference` is a folder, or a model."""
    lengths, outputs = ([3], 2) if where == "interpreted" else ([1, 70], 3)
    params = SamplingParams(max_tokens=outputs, ignore_eos=True)
    llm = start(folder, where, **options)
    assert not llm._llm_engine.config.model_config.uses_transformers
    results, logits = generate_with_logits(llm, random_prompts(lengths), params)
    if not isinstance(reference, torch.nn.Module):
        reference = harness.reference_model(reference)
    wanted = [harness.reference_logits(reference, result) for result in results]
    return torch.tensor(list(map(distance, torch.cat(logits), torch.cat(wanted)))).max()


def rewrite(folder, change):
    tensors = change(load_file(folder / "model.safetensors"))
    save_file({name: x.clone() for name, x in tensors.items()}, folder / "model.safetensors")


def test_the_cache_holds_only_compressed_keys(tmp_path):
    shape = SHAPES["glm-4.7-flash"] | dict(num_hidden_layers=1, vocab_size=64, intermediate_size=64)
    (tmp_path / "config.json").write_text(json.dumps(shape))
    llm = start(tmp_path, load_format="dummy", dtype="bfloat16", kv_cache_tokens=1024)
    assert engine_of(llm).runner.kv_cache.nbytes == 1024 * (512 + 64) * 2


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("deepseek-v2", dict(topk_method="greedy", n_group=None, topk_group=None, q_lora_rank=48)),
        ("deepseek-v3", dict(rope_interleave=False, norm_topk_prob=False, rms_norm_eps=0.1)),
        ("mistral4", dict(n_group=3, topk_group=1, n_shared_experts=2)),
        (GLM, dict(mlp_layer_types=["sparse", "dense"], q_lora_rank=None)),
        ("nemotron-h", dict(n_group=3, topk_group=1)),
    ],
)
def test_other_settings(tmp_path, name, changes):
    assert worst_error(tiny.save(name, tmp_path, **changes), tmp_path) < 1e-5


def test_in_pytorchs_operations(checkpoint, no_cpu_kernels):
    assert worst_error(checkpoint("deepseek-v3"), checkpoint("deepseek-v3")) < 1e-5


def test_published_names_and_a_layer_that_predicts_further(checkpoint, tmp_path):
    folder = tiny.copy(checkpoint(GLM), tmp_path, num_nextn_predict_layers=1)
    names = load_file(folder / "model.safetensors").keys()
    assert "model.layers.1.mlp.experts.11.up_proj.weight" in names
    rewrite(folder, lambda tensors: tensors | {"model.layers.2.eh_proj.weight": torch.ones(2, 2)})
    assert worst_error(folder, checkpoint(GLM)) < 1e-5


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (dict(n_group=5), "n_group must divide"),
        (dict(topk_group=5), "at least topk_group"),
        (dict(n_group=12, topk_group=6), "1 experts in a group"),
        (dict(n_group=6, topk_group=1), "2 experts in a group"),
    ],
)
def test_groups_that_make_no_sense(checkpoint, tmp_path, changes, cause):
    folder = tiny.copy(checkpoint("deepseek-v3"), tmp_path, **changes)
    with pytest.raises(BatchgenError, match=cause):
        read_model_config(ModelFiles(str(folder)))


@pytest.mark.parametrize("backend", ["flash", "flashinfer"])
def test_libraries_are_refused_by_name(checkpoint, backend):
    with pytest.raises(BatchgenError, match=f"{backend} cannot be used: it has no latent att"):
        start(checkpoint(GLM), attention_backend=backend)


def test_small_steps_in_a_crowded_cache(checkpoint):
    pairs = invariance.requests()[4:12]
    baseline = invariance.run(start(checkpoint("deepseek-v3")), pairs)
    crowded = start(checkpoint("deepseek-v3"), kv_cache_tokens=640, max_num_batched_tokens=100)
    engine_of(crowded).scheduler.horizon = 0  # Admit rashly, or nothing would be pre-empted.
    assert invariance.same(invariance.run(crowded, pairs[::-1]), baseline)
    assert engine_of(crowded).scheduler.preemptions > 0


@pytest.mark.parametrize("where", [SLOW_CPU, harness.ON_GPU])
@pytest.mark.parametrize("name", tiny.LATENT)
def test_the_same_bits_in_any_batch(checkpoint, name, where):
    assert invariance.broken_factors(checkpoint(name), where) == []


@pytest.mark.slow
def test_the_same_bits_in_pytorchs_operations(checkpoint, no_cpu_kernels):
    assert invariance.broken_factors(checkpoint("deepseek-v2"), "cpu") == []


@pytest.mark.gpu
@pytest.mark.parametrize("shape", ["glm-4.7-flash", "glm-4.7-flash-fp8"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_same_bits_at_full_width(tmp_path, shape, dtype):
    config = SHAPES[shape] | dict(num_hidden_layers=3, vocab_size=20000)
    (tmp_path / "config.json").write_text(json.dumps(config))
    options = dict(load_format="dummy", dtype=dtype, deterministic=True)
    assert invariance.broken_factors(tmp_path, "cuda", **options) == []


@pytest.mark.parametrize("where", [SLOW_CPU, harness.ON_GPU])
def test_at_full_width_against_transformers(tmp_path, where):
    """All of GLM-4.7-Flash's sizes, but few layers, experts and tokens."""
    torch.manual_seed(0)
    few = dict(num_hidden_layers=2, n_routed_experts=6, vocab_size=tiny.VOCABULARY)
    config = transformers.Glm4MoeLiteConfig(**few)
    transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    assert worst_error(tmp_path, tmp_path, where) < 1e-5


@pytest.mark.parametrize("where", ["cpu", harness.ON_GPU])
def test_draft_tokens_change_no_bit(checkpoint, where):
    """The bias makes the output repeat itself, so that n-grams are proposed."""
    params = SamplingParams(max_tokens=40, logprobs=2, logit_bias={5: 20, 6: 20}, temperature=0.7)
    llms = [start(checkpoint(GLM), where, speculate=speculate) for speculate in (False, True)]
    plain, drafted = (harness.generate(llm, [[5, 6] * 25], params)[0].outputs for llm in llms)
    assert plain == drafted
    assert engine_of(llms[1]).stats.draft_tokens > 0


@pytest.mark.parametrize("where", ["cpu", SLOWLY_INTERPRETED, harness.ON_GPU])
@pytest.mark.parametrize("form", ["fp8-block", "int4-zeros", "nvfp4"])
def test_quantised(checkpoint, tmp_path, form, where):
    assert worst_error(*quantize(checkpoint(GLM), tmp_path, form, None, LINEAR), where) < 1e-5


def test_a_kv_b_proj_in_act_order(tmp_path):
    sizes = dict(num_attention_heads=1, num_key_value_heads=1, qk_nope_head_dim=32, kv_lora_rank=64)
    source = tiny.save(GLM, tmp_path / "source", **sizes)
    modules = re.compile(r"(.*kv_b_proj)\.weight")
    assert worst_error(*quantize(source, tmp_path, "gptq-4-act-order", None, modules)) < 1e-5


@pytest.mark.parametrize("scales", [1, 2], ids=["one for an expert", "one for a half"])
def test_mistral_small_4_as_it_is_published(tmp_path, scales):
    """Inside Mistral 3's wrapper, in FP8, with each layer's experts in one tensor."""
    vision = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=1)
    config = transformers.Mistral3Config(
        text_config=tiny.model("mistral4").config,
        vision_config=vision | dict(model_type="pixtral"),
        tie_word_embeddings=False,
    )
    whole = tiny.randomised(transformers.AutoModelForImageTextToText.from_config(config)).eval()
    tensors = {name: x.clone() for name, x in whole.state_dict().items()}
    for name, weight in whole.named_parameters():
        if match := re.fullmatch(r"(.*language_model.*_proj(?:_with_mqa)?)(\.weight)?", name):
            is_fused = weight.ndim == 3
            parts = (len(weight), scales if "gate_up" in name else 1, 1) if is_fused else ()
            rows = weight.data.view(*parts[:2], -1)
            scale = rows.abs().amax(-1, keepdim=True) / 448
            codes = (rows / scale).to(torch.float8_e4m3fn)
            rows.copy_(codes.float() * scale)
            tensors[name], tensors[name + "_scale_inv"] = codes.view_as(weight), scale.view(parts)
            tensors[match[1] + "._"[is_fused] + "activation_scale"] = torch.ones(parts[:1])
    config.quantization_config = dict(
        quant_method="fp8", activation_scheme="static", weight_block_size=None
    )
    config.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    save_file(tensors, tmp_path / "model.safetensors")
    assert worst_error(tmp_path, whole) < 1e-5
