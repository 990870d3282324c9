"""Families with recurrent layers or shared experts: their layouts, their state, their precision."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import harness
import tiny
from batchgen import BatchgenError, SamplingParams
from batchgen.models.loader.files import ModelFiles
from batchgen.models.registry import read_model_config
from harness import distance, generate_with_logits, random_prompts, reference_logits, start

Whole = transformers.AutoModelForImageTextToText
QWEN_EYE = dict(depth=1, hidden_size=16, intermediate_size=16, num_heads=1, out_hidden_size=96)
GEMMA_EYE = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=1)
WRAPPED = {
    "qwen3.5": ("qwen3_5", QWEN_EYE),
    "qwen3.5-moe": ("qwen3_5_moe", QWEN_EYE),
    "gemma4-moe": ("gemma4", GEMMA_EYE | dict(num_key_value_heads=1)),
    "gemma4-unified": ("gemma4_unified", dict(mm_embed_dim=16, output_proj_dims=16, patch_size=2)),
}
FAMILIES = ["qwen3.5", "qwen3.5-moe", "qwen3-next", "nemotron-h", "gemma4-moe"]
SLOW_ON_CPU = pytest.param("cpu", marks=pytest.mark.slow)


def assert_matches(reference, llm, prompts, outputs=4):
    params = SamplingParams(max_tokens=outputs, ignore_eos=True)
    results, logits = generate_with_logits(llm, prompts, params)
    for result, found in zip(results, logits, strict=True):
        wanted = reference_logits(reference.eval(), result)
        assert distance(found, wanted) < 1e-5
        assert result.outputs[0].token_ids == wanted[:, : len(tiny.tokenizer())].argmax(1).tolist()


def save_wrapped(name, folder, tied=False, **saving):
    wrapper, tower = WRAPPED[name]
    text = tiny.model(name, pad_token_id=0, tie_word_embeddings=tied).config
    config = transformers.AutoConfig.for_model(
        wrapper, text_config=text, vision_config=dict(tower), tie_word_embeddings=tied
    )
    whole = tiny.randomised(Whole.from_config(config, dtype=torch.float32))
    whole.save_pretrained(folder, **saving)
    tiny.tokenizer().save_pretrained(folder)
    return whole


def add_prediction_layers(folder):
    """Published checkpoints carry them, and transformers saves none. Returns all the names."""
    extra = {name: torch.ones(2, 2) for name in ("mtp.fc.weight", "mtp.layers.0.norm.weight")}
    tensors = load_file(folder / "model.safetensors") | extra
    save_file(tensors, folder / "model.safetensors")
    return tensors.keys()


LAYER = "model.language_model.layers.0."


@pytest.mark.parametrize(
    ("name", "original", "tensor"),
    [
        ("qwen3.5", True, LAYER + "linear_attn.in_proj_qkv.weight"),
        ("qwen3.5-moe", False, LAYER + "mlp.experts.gate_up_proj"),
        ("qwen3.5-moe", True, LAYER + "mlp.experts.0.gate_proj.weight"),
        ("gemma4-moe", True, LAYER + "router.per_expert_scale"),
        ("gemma4-unified", True, "model.vision_embedder.patch_dense.weight"),
    ],
)
def test_inside_a_multimodal_checkpoint(tmp_path, name, original, tensor):
    whole = save_wrapped(name, tmp_path, tied=name != "qwen3.5-moe", save_original_format=original)
    if name.startswith("qwen"):
        add_prediction_layers(tmp_path)
    assert tensor in load_file(tmp_path / "model.safetensors")
    assert_matches(whole, start(tmp_path), random_prompts([40]))


@pytest.mark.parametrize(
    ("name", "original", "tensor"),
    [
        ("qwen3-next", True, "model.layers.0.mlp.experts.0.gate_proj.weight"),
        ("nemotron-h", True, "backbone.layers.1.mixer.experts.0.up_proj.weight"),
        ("nemotron-h", False, "model.layers.1.mixer.experts.up_proj"),
    ],
)
def test_with_prediction_layers(tmp_path, name, original, tensor):
    tiny.model(name).save_pretrained(tmp_path, save_original_format=original)
    tiny.tokenizer().save_pretrained(tmp_path)
    assert tensor in add_prediction_layers(tmp_path)
    assert_matches(harness.reference_model(tmp_path), start(tmp_path), random_prompts([40]))


def test_nemotron_s_other_settings(tmp_path):
    changes = dict(hybrid_override_pattern="M-*M", num_hidden_layers=4, mlp_bias=True)
    changes |= dict(use_conv_bias=False, time_step_min=0.7, time_step_limit=(0.7, 1e9))
    folder = tiny.save("nemotron-h", tmp_path, **changes)
    assert_matches(harness.reference_model(folder), start(folder), random_prompts([40]))


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapter_of_all_the_whole_model_s_linear_layers(tmp_path):
    whole = save_wrapped("qwen3.5-moe", tmp_path / "base")
    linear = (name for name, m in whole.model.named_modules() if isinstance(m, torch.nn.Linear))
    settings = peft.LoraConfig(
        target_modules="|".join(f"model.{name}" for name in linear), init_lora_weights=False
    )
    tuned = peft.get_peft_model(whole, settings)
    tuned.save_pretrained(tmp_path / "adapter")
    llm = start(tmp_path / "base", lora=tmp_path / "adapter")
    assert_matches(tuned.merge_and_unload(), llm, random_prompts([40]))


@pytest.mark.parametrize(
    ("name", "where"),
    [
        ("qwen3.5", "cpu"),
        *(pytest.param(name, "cpu", marks=pytest.mark.slow) for name in FAMILIES[1:]),
        *(pytest.param(name, "cuda", marks=pytest.mark.gpu) for name in FAMILIES),
    ],
)
def test_with_pre_emption_and_prefix_hits(checkpoint, name, where):
    llm = start(checkpoint(name), where, kv_cache_tokens=448, max_num_batched_tokens=50)
    scheduler = harness.engine_of(llm).scheduler
    scheduler.horizon = 0  # Admit rashly, or nothing would be pre-empted.
    shared = random_prompts([70], seed=1)[0]
    prompts = [shared + tail for tail in random_prompts(range(44, 56, 2))]
    assert_matches(harness.reference_model(checkpoint(name)), llm, prompts, outputs=24)
    assert scheduler.preemptions > 0 and scheduler.cached_tokens > 0


@pytest.mark.parametrize("where", [SLOW_ON_CPU, harness.ON_GPU])
@pytest.mark.parametrize("name", [*FAMILIES, "gemma4-unified"])
def test_no_further_from_float64_than_transformers(tmp_path, name, where, record_property):
    widths = dict(hidden_size=512, num_attention_heads=2, num_key_value_heads=1)
    folder = tiny.save(name, tmp_path, max_position_embeddings=8192, **widths)
    params = SamplingParams(max_tokens=32, ignore_eos=True, temperature=2, seed=0)
    llm = start(folder, where, kv_cache_tokens=16384)
    results, ours = generate_with_logits(llm, random_prompts([100, 8000]), params)

    load = transformers.AutoModelForCausalLM.from_pretrained
    model = load(folder, dtype=torch.float32, experts_implementation="eager").to(where)
    with torch.backends.cudnn.flags(allow_tf32=False):
        theirs = [reference_logits(model, result) for result in results]
    with harness.OnlyFloat64(model.double()):
        exact = [reference_logits(model, result) for result in results]
    errors = [(distance(a, x), distance(b, x)) for a, b, x in zip(ours, theirs, exact, strict=True)]
    record_property("ours and transformers", errors)
    assert all(a <= b < 1e-4 for a, b in errors), errors


@pytest.mark.parametrize("name", ["qwen3.5-moe", "nemotron-h-latent", "gemma4-moe"])
def test_dummy_weights(checkpoint, name):
    llm = start(checkpoint(name), load_format="dummy")
    _, logits = generate_with_logits(llm, random_prompts([40]), SamplingParams(max_tokens=1))
    assert 0.05 < logits[0].std() < 5


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("qwen3.5", dict(layer_types=["linear_attention"] * 3), "no attention layer"),
        ("qwen3.5", dict(output_gate_type="sigmoid"), "output_gate_type of sigmoid"),
        ("qwen3.5", dict(linear_num_key_heads=3), "do not divide its value heads"),
        ("nemotron-h", dict(n_group=4), "n_group must divide"),
        ("nemotron-h", dict(mamba_hidden_act="gelu"), "mamba_hidden_act of gelu"),
        ("gemma4-moe", dict(top_k_experts=7), "top_k_experts"),
    ],
)
def test_settings_that_are_refused(checkpoint, tmp_path, name, changes, cause):
    stored = json.loads((checkpoint(name) / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(stored | changes))
    with pytest.raises(BatchgenError, match=cause):
        read_model_config(ModelFiles(str(tmp_path)))
