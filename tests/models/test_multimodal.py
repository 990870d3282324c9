"""The text of checkpoints that also see, against transformers' whole model."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import tiny
import tiny_vision
from batchgen import LLM, BatchgenError, SamplingParams
from batchgen.models.families.multimodal import WRAPPERS
from harness import distance, generate_with_logits, random_prompts, reference_logits, start

Whole = transformers.AutoModelForImageTextToText
TEXT = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=2)
TEXT |= dict(num_key_value_heads=1, vocab_size=512, pad_token_id=0, bos_token_id=1, eos_token_id=2)
AXES = dict(rope_type="default", rope_theta=1e4, mrope_section=[2, 3, 3])
EYE = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=1)
EYE |= dict(image_size=28, patch_size=14)
QWEN_EYE = dict(depth=1, hidden_size=16, num_heads=1)
CONFIGS = {  # the language model, and the tower
    "idefics3": (dict(model_type="llama"), EYE),
    "smolvlm": (dict(model_type="llama"), EYE),
    "llava": (dict(model_type="qwen2"), EYE | dict(model_type="clip_vision_model")),
    "mistral3": (dict(model_type="mistral", sliding_window=40), EYE | dict(model_type="pixtral")),
    "qwen2_vl": (dict(rope_parameters=AXES), QWEN_EYE | dict(embed_dim=16)),
    "qwen2_5_vl": (dict(rope_parameters=AXES), QWEN_EYE | dict(out_hidden_size=32)),
    "qwen3_vl": (dict(rope_parameters=AXES, head_dim=16), QWEN_EYE | dict(out_hidden_size=32)),
    "qwen3_vl_moe": (
        dict(rope_parameters=AXES, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=24),
        QWEN_EYE | dict(out_hidden_size=32),
    ),
}


def config_of(wrapper, tied=False, **changes):
    text, tower = CONFIGS[wrapper]
    text = TEXT | text | changes | dict(tie_word_embeddings=tied)
    return transformers.AutoConfig.for_model(
        wrapper, text_config=text, vision_config=dict(tower), tie_word_embeddings=tied
    )


def assert_same_logits(whole, folder, **options):
    llm = start(folder, max_num_batched_tokens=90, **options)
    params = SamplingParams(max_tokens=4, ignore_eos=True)
    results, logits = generate_with_logits(llm, random_prompts([1, 130]), params)
    for result, found in zip(results, logits, strict=True):
        assert distance(found, reference_logits(whole.eval(), result)) < 1e-5


@pytest.mark.parametrize(("published_names", "tied"), [(True, False), (False, True)])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_logits(tmp_path, wrapper, published_names, tied):
    whole = tiny.randomised(Whole.from_config(config_of(wrapper, tied)))
    whole.save_pretrained(tmp_path, save_original_format=published_names)
    tiny.tokenizer().save_pretrained(tmp_path)
    assert any("vis" in name for name in load_file(tmp_path / "model.safetensors"))
    assert_same_logits(whole, tmp_path)


def test_ministral_3_inside_mistral_3(tmp_path):
    settings = tiny.MODELS["ministral3"][2] | dict(model_type="ministral3", sliding_window=None)
    whole = tiny.randomised(Whole.from_config(config_of("mistral3", **settings)))
    whole.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    assert_same_logits(whole, tmp_path)


def test_experts_stored_with_their_inputs_first(tmp_path):
    """As Qwen3-VL's published ones are."""
    whole = tiny.randomised(Whole.from_config(config_of("qwen3_vl_moe")))
    whole.save_pretrained(tmp_path, save_original_format=False)
    tiny.tokenizer().save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    turned = {name: x.mT.contiguous() for name, x in tensors.items() if ".experts." in name}
    assert len(turned) == 4
    save_file(tensors | turned, tmp_path / "model.safetensors")
    assert_same_logits(whole, tmp_path)


def test_another_language_model_is_refused_by_name(tmp_path):
    config_of("llava", model_type="olmo2").save_pretrained(tmp_path)
    with pytest.raises(BatchgenError, match="a language model of type olmo2"):
        start(tmp_path, load_format="dummy")


@pytest.mark.slow
def test_smolvlm_on_real_weights():
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    llm, whole = LLM(name, device="cpu"), Whole.from_pretrained(name, dtype=torch.float32)
    question = {"type": "text", "text": "Name three rivers, and say where each ends."}
    chats = [[{"role": "user", "content": [question]}]]
    [answered] = llm.chat(chats, SamplingParams(max_tokens=32), use_tqdm=False)

    prompt = llm.get_tokenizer().apply_chat_template(chats[0], add_generation_prompt=True).input_ids
    tokens = whole.generate(torch.tensor([prompt]), max_new_tokens=32, do_sample=False)
    assert answered.prompt_token_ids + answered.outputs[0].token_ids == tokens[0].tolist()


@pytest.mark.parametrize("wrapper", ["qwen2_vl", "qwen2_5_vl"])
def test_qwens_older_config_with_no_text_part(tmp_path, wrapper):
    scaling = dict(type="mrope", mrope_section=AXES["mrope_section"])
    flat = TEXT | dict(model_type=wrapper, rope_theta=1e3, rope_scaling=scaling)
    flat |= dict(vision_config=CONFIGS[wrapper][1], tie_word_embeddings=True)
    (tmp_path / "config.json").write_text(json.dumps(flat))
    whole = tiny.randomised(Whole.from_config(transformers.AutoConfig.from_pretrained(tmp_path)))
    whole.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(flat))
    tiny.tokenizer().save_pretrained(tmp_path)
    assert_same_logits(whole, tmp_path)


def test_an_adapter_of_the_whole_model(tmp_path):
    whole = tiny.randomised(Whole.from_config(config_of("idefics3")))
    whole.save_pretrained(tmp_path / "base")
    tiny.tokenizer().save_pretrained(tmp_path / "base")
    settings = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    tuned = peft.get_peft_model(whole, settings)
    tuned.save_pretrained(tmp_path / "adapter")
    assert_same_logits(tuned.merge_and_unload(), tmp_path / "base", lora=tmp_path / "adapter")


@pytest.mark.parametrize(("family", "tuned"), [("llava", "q_proj"), ("qwen2-vl", "qkv")])
def test_an_image_never_runs_without_the_towers_part_of_an_adapter(tmp_path, family, tuned):
    whole, _ = tiny_vision.save(family, tmp_path / "base")
    settings = peft.LoraConfig(target_modules=[tuned, "down_proj"], init_lora_weights=False)
    peft.get_peft_model(whole, settings).save_pretrained(tmp_path / "adapter")
    llm = LLM(tmp_path / "base", device="cpu", lora=tmp_path / "adapter")
    chats = [tiny_vision.chat("what"), tiny_vision.chat(tiny_vision.picture(0), "what")]
    text, image = llm.chat(chats, SamplingParams(max_tokens=1), use_tqdm=False)
    assert text.error is None and "a vision tower cannot take adapters" in image.error.message
