"""Tiny random checkpoints that see, pictures for them, and what transformers makes of both."""

import random

import torch
import transformers
from PIL import Image, ImageDraw

import tiny
from batchgen.models.vision.families import pillow_processor

Whole = transformers.AutoModelForImageTextToText
MARKUP = ["<image>", "<fake_token_around_image>", "<global-img>", "[IMG_BREAK]", "[IMG_END]"]
MARKUP += ["<|vision_start|>", "<|vision_end|>", "<start_of_image>", "<end_of_image>"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{% if m.content is string %}"
    "{{ m.content }}{% else %}{% for part in m.content %}{% if part.type == 'image' %}IMAGE"
    "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)

_TEXT = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=3, num_attention_heads=2)
_TEXT |= dict(num_key_value_heads=1, head_dim=16, vocab_size=320, max_position_embeddings=1024)
_TEXT |= dict(pad_token_id=0, bos_token_id=0, eos_token_id=1)
_AXES = dict(rope_type="default", rope_theta=100.0, mrope_section=[4, 2, 2])
_QWEN = dict(rope_parameters=_AXES)
_EXPERTS = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=24)
_HYBRID = dict(layer_types=["linear_attention", "full_attention", "full_attention"])
_HYBRID |= dict(linear_num_key_heads=1, linear_num_value_heads=2)
_HYBRID |= dict(linear_key_head_dim=16, linear_value_head_dim=16)
_HYBRID |= dict(rope_parameters=_AXES | dict(mrope_section=[2, 1, 1], partial_rotary_factor=0.5))
_QWEN4 = _HYBRID | dict(indexer_n_heads=16, indexer_kv_heads=1, indexer_head_dim=16, hc_lowrank=8)
_QWEN4 |= dict(indexer_budget=16, indexer_compress_ratio=4)
_QWEN4_MOE = _QWEN4 | _EXPERTS | dict(shared_expert_intermediate_size=24, ple_layer_ids=[1])
_QWEN4_MOE |= dict(heads_per_ngram=2, ngram_vocab_size_base=100, split_ngram_parts=2)

_VIT = dict(hidden_size=32, intermediate_size=40, num_hidden_layers=2, num_attention_heads=2)
_VIT |= dict(image_size=16, patch_size=4)
_QWEN_VIT = dict(depth=2, hidden_size=32, num_heads=2, patch_size=4)
_QWEN2_5_VIT = _QWEN_VIT | dict(intermediate_size=44, out_hidden_size=32)
_QWEN3_VIT = _QWEN2_5_VIT | dict(num_position_embeddings=16)
_DEEPSTACK = _QWEN3_VIT | dict(deepstack_visual_indexes=[0, 1])

_TILES = dict(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
_CROP = dict(size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16})
_PATCHES = "Qwen2VL", dict(patch_size=4, size={"shortest_edge": 256, "longest_edge": 2500})

_GEMMA = dict(layer_types=["sliding_attention", "full_attention", "sliding_attention"])
_GEMMA |= dict(sliding_window=40)
_GEMMA4 = _GEMMA | dict(global_head_dim=32, vocab_size_per_layer_input=320, pad_token_id=5)
_GEMMA4_VIT = dict(hidden_size=32, intermediate_size=40, num_hidden_layers=2, head_dim=16)
_GEMMA4_VIT |= dict(num_attention_heads=2, num_key_value_heads=2, patch_size=2)
_GEMMA4_VIT |= dict(position_embedding_size=256)
_SOFT_TOKENS = "Gemma4", dict(patch_size=2, max_soft_tokens=70)

# The model's type, its language model, its tower, and its image processor.
MODELS = {
    "idefics3": ("idefics3", dict(model_type="llama"), _VIT, ("Idefics3", _TILES)),
    "smolvlm": ("smolvlm", dict(model_type="llama"), _VIT, ("SmolVLM", _TILES)),
    "llava": (
        "llava",
        dict(model_type="llama"),
        _VIT | dict(model_type="clip_vision_model"),
        ("CLIP", _CROP),
    ),
    "llava-siglip": (
        "llava",
        dict(model_type="qwen2"),
        _VIT | dict(model_type="siglip_vision_model"),
        ("Siglip", dict(size={"height": 16, "width": 16})),
    ),
    "gemma3": (
        "gemma3",
        _GEMMA,
        _VIT | dict(image_size=48, vision_use_head=False),
        ("Gemma3", dict(size={"height": 48, "width": 48})),
    ),
    "gemma4": (
        "gemma4",
        _GEMMA4 | dict(use_bidirectional_attention="vision", hidden_size_per_layer_input=0),
        _GEMMA4_VIT | dict(standardize=True),
        _SOFT_TOKENS,
    ),
    "gemma4-causal": (
        "gemma4",
        _GEMMA4 | dict(hidden_size_per_layer_input=8, num_kv_shared_layers=1),
        _GEMMA4_VIT | dict(use_clipped_linears=True),
        _SOFT_TOKENS,
    ),
    "mistral3": (
        "mistral3",
        dict(model_type="mistral", sliding_window=40),
        _VIT | dict(model_type="pixtral", image_size=48, head_dim=16),
        ("Pixtral", dict(size={"longest_edge": 48}, patch_size=4)),
    ),
    "qwen2-vl": ("qwen2_vl", _QWEN, _QWEN_VIT | dict(embed_dim=16), _PATCHES),
    "qwen2.5-vl": (
        "qwen2_5_vl",
        _QWEN,
        _QWEN2_5_VIT | dict(window_size=16, fullatt_block_indexes=[1]),
        _PATCHES,
    ),
    "qwen3-vl": ("qwen3_vl", _QWEN, _DEEPSTACK, _PATCHES),
    "qwen3-vl-moe": ("qwen3_vl_moe", _QWEN | _EXPERTS, _DEEPSTACK, _PATCHES),
    "qwen3.5": ("qwen3_5", _HYBRID, _QWEN3_VIT, _PATCHES),
    "qwen3.5-moe": (
        "qwen3_5_moe",
        _HYBRID | _EXPERTS | dict(shared_expert_intermediate_size=24),
        _QWEN3_VIT,
        _PATCHES,
    ),
    "qwen4": ("qwen4", _QWEN4, _QWEN3_VIT, _PATCHES),
    "qwen4-moe": ("qwen4_moe", _QWEN4_MOE, _QWEN3_VIT, _PATCHES),
    "qwen4-exp": ("qwen4_exp", _QWEN4_MOE, _QWEN3_VIT, _PATCHES),
}


def save(name, folder):
    """Returns transformers' model, and its image processor."""
    kind, text, tower, (processor_name, settings) = MODELS[name]
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(MARKUP, special_tokens=True)
    image = "<|vision_start|><image><|vision_end|>" if "qwen" in kind else "<image>"
    if kind == "gemma3":
        image = "<start_of_image>"
        tokenizer.add_tokens(["\n" * count for count in range(1, 6)])
    tokenizer.chat_template = TEMPLATE.replace("IMAGE", image)
    config = transformers.AutoConfig.for_model(
        kind, text_config=_TEXT | text, vision_config=dict(tower), tie_word_embeddings=False
    )
    config.image_token_id = tokenizer.convert_tokens_to_ids("<image>")
    if name == "llava-siglip":
        config.vision_feature_select_strategy = "full"
    if "gemma" in kind:
        config.boi_token_id, config.eoi_token_id = tokenizer.convert_tokens_to_ids(MARKUP[-2:])
        config.mm_tokens_per_image = 36
    whole = tiny.randomised(Whole.from_config(config)).eval()
    for key, buffer in whole.named_buffers():
        if key.endswith(("put_max", "std_bias", "std_scale")):
            buffer.uniform_(0.5, 1.5, generator=torch.Generator().manual_seed(len(key)))
    processor = pillow_processor(processor_name)(**settings)
    for part in (whole, tokenizer, processor):
        part.save_pretrained(folder)
    return whole, processor


def picture(seed, width=60, height=45):
    generator = random.Random(seed)
    image = Image.new("RGB", (width, height), "white")
    for _ in range(8):
        x, y = generator.randrange(width), generator.randrange(height)
        colour = tuple(generator.randbytes(3))
        ImageDraw.Draw(image).ellipse((x, y, x + width // 3, y + height // 3), colour)
    return image


def chat(*parts):
    """One message, of texts and pictures."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image", "image": part}
        for part in parts
    ]
    return [{"role": "user", "content": content}]


@torch.inference_mode()
def reference_logits(whole, processor, tokens, pictures):
    """transformers' logits at every position, with its own pixels and positions."""
    ids, kind, inputs = torch.tensor([tokens]), whole.config.model_type, {}
    if pictures:
        step = {"patch_size": 8} if kind == "mistral3" else {}
        is_nested = kind in ("idefics3", "smolvlm")
        inputs = dict(processor([pictures] if is_nested else pictures, return_tensors="pt", **step))
        inputs.pop("num_crops", None), inputs.pop("num_soft_tokens_per_image", None)
    if "qwen" in kind or "gemma" in kind:
        name = "token_type_ids" if kind == "gemma3" else "mm_token_type_ids"
        inputs[name] = (ids == whole.config.image_token_id).int()
    return whole(ids, **inputs, use_cache=False).logits[0]
