"""Tiny random checkpoints and tokenizers, made by transformers with no network."""

import json
import shutil
from copy import deepcopy

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

# transformers has this class, but lists it only among the models that take images.
MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.setdefault("mistral4", "Mistral4ForCausalLM")

VOCABULARY = 320
BOS, EOS, END_OF_TURN = 0, 1, 2
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{{ mood }}{% endif %}"
)

_LLAMA = dict(
    hidden_size=96,
    intermediate_size=160,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=64,
    max_position_embeddings=1024,
)
_GPT2 = dict(n_embd=128, n_layer=2, n_head=2, n_positions=1024)
_OPT = dict(
    hidden_size=128,
    ffn_dim=192,
    num_hidden_layers=2,
    num_attention_heads=2,
    max_position_embeddings=1024,
)
_MOE = _LLAMA | dict(num_local_experts=5, num_experts_per_tok=2, intermediate_size=96)
_TYPES = ["sliding_attention", "full_attention"]
_GEMMA = _LLAMA | dict(sliding_window=24, layer_types=_TYPES, final_logit_softcapping=3.0)
_GEMMA3 = _GEMMA | dict(
    query_pre_attn_scalar=48,
    rope_parameters={
        "sliding_attention": dict(rope_type="default", rope_theta=1e3),
        "full_attention": dict(rope_type="linear", rope_theta=1e5, factor=8.0),
    },
)
_GEMMA4 = _GEMMA | dict(
    num_hidden_layers=4,
    layer_types=_TYPES * 2,
    global_head_dim=128,
    num_kv_shared_layers=2,
    use_double_wide_mlp=True,
    vocab_size_per_layer_input=VOCABULARY,
    hidden_size_per_layer_input=24,
)
_PHI3 = dict(
    hidden_size=128,
    intermediate_size=160,
    num_hidden_layers=2,
    num_attention_heads=2,
    max_position_embeddings=1024,
)
_GRANITE = _PHI3 | dict(
    num_key_value_heads=1,
    attention_multiplier=0.1,
    embedding_multiplier=3,
    residual_multiplier=0.263,
    logits_scaling=4,
    rms_norm_eps=1e-2,  # large enough to matter
)
_GRANITE4 = _GRANITE | dict(
    layer_types=["attention"] * 2, num_local_experts=0, shared_intermediate_size=96
)
_DELTA_NET = _LLAMA | dict(
    num_hidden_layers=3,
    layer_types=["linear_attention", "full_attention", "linear_attention"],
    linear_num_key_heads=2,
    linear_num_value_heads=4,
    linear_key_head_dim=32,
    linear_value_head_dim=16,
)
_QWEN3_5 = _DELTA_NET | dict(
    rope_parameters=dict(rope_type="default", rope_theta=1e4, partial_rotary_factor=0.25)
    | dict(mrope_section=[3, 3, 2], mrope_interleaved=True)
)
_SHARED_EXPERT = dict(
    num_experts=6,
    num_experts_per_tok=2,
    moe_intermediate_size=48,
    shared_expert_intermediate_size=80,
)
# With fewer index heads, scores of zero would often tie, and transformers orders ties anyhow.
_QWEN4 = _QWEN3_5 | dict(indexer_n_heads=16, indexer_head_dim=24, indexer_budget=16, hc_lowrank=24)
_NGRAMS = dict(ple_layer_ids=[1, 3], ple_embed_dim=64, heads_per_ngram=2, split_ngram_parts=4)
_NGRAMS |= dict(ngram_vocab_size_base=100, output_gate_type="sigmoid")
_NEMOTRON = _LLAMA | dict(
    num_hidden_layers=5,
    hybrid_override_pattern="ME*M-",
    mamba_num_heads=4,
    mamba_head_dim=16,
    n_groups=2,
    ssm_state_size=32,
    time_step_min=1e-9,  # Some releases of transformers clamp time steps to this.
    n_routed_experts=6,
    num_experts_per_tok=2,
    moe_intermediate_size=48,
    moe_shared_expert_intermediate_size=80,
    routed_scaling_factor=2.5,
)
_GEMMA4_PLAIN = _GEMMA | dict(global_head_dim=128, attention_k_eq_v=True)
_MINISTRAL3_ROPE = dict(
    rope_type="yarn", rope_theta=1e4, factor=32.0, mscale=1.0, mscale_all_dim=1.0
)
_MINISTRAL3_ROPE |= dict(original_max_position_embeddings=32, llama_4_scaling_beta=0.1)
_LATENT = dict(
    hidden_size=96,
    intermediate_size=160,
    num_hidden_layers=2,
    num_attention_heads=3,
    num_key_value_heads=3,
    max_position_embeddings=1024,
    q_lora_rank=64,
    kv_lora_rank=32,
    qk_nope_head_dim=24,
    qk_rope_head_dim=16,
    v_head_dim=32,
    n_routed_experts=12,
    num_experts_per_tok=3,
    moe_intermediate_size=32,
    routed_scaling_factor=1.8,
)
_GROUPS = dict(n_group=4, topk_group=2, first_k_dense_replace=1)
_DEEPSEEK_ROPE = dict(rope_type="yarn", rope_theta=1e4, factor=8.0, mscale=1.0, mscale_all_dim=0.7)
_DEEPSEEK = _LATENT | _GROUPS
_DEEPSEEK |= dict(rope_parameters=_DEEPSEEK_ROPE | dict(original_max_position_embeddings=128))
# name: (family, the type that it is stored in, settings)
MODELS = {
    "llama": ("llama", torch.bfloat16, _LLAMA | dict(tie_word_embeddings=True)),
    "llama-biased": ("llama", torch.float32, _LLAMA | dict(attention_bias=True, mlp_bias=True)),
    "mistral": ("mistral", torch.bfloat16, _LLAMA | dict(sliding_window=24)),
    "qwen2": (
        "qwen2",
        torch.float16,
        _LLAMA | dict(use_sliding_window=True, sliding_window=16, max_window_layers=1),
    ),
    "qwen3": ("qwen3", torch.bfloat16, _LLAMA),
    "gpt2": ("gpt2", torch.float32, _GPT2),
    "gpt2-scaled": (
        "gpt2",
        torch.float32,
        _GPT2 | dict(scale_attn_by_inverse_layer_idx=True, activation_function="gelu", n_inner=72),
    ),
    "opt": ("opt", torch.float16, _OPT),
    "opt-norm-after": (
        "opt",
        torch.float16,
        _OPT | dict(do_layer_norm_before=False, word_embed_proj_dim=64),
    ),
    "gemma2": (
        "gemma2",
        torch.bfloat16,
        _GEMMA | dict(query_pre_attn_scalar=48, attn_logit_softcapping=2.0),
    ),
    "gemma3": ("gemma3_text", torch.bfloat16, _GEMMA3),
    "gemma4": ("gemma4_text", torch.bfloat16, _GEMMA4),
    "gemma4-wide": (
        "gemma4_text",
        torch.bfloat16,
        _GEMMA
        | dict(head_dim=256, attention_k_eq_v=True, num_global_key_value_heads=1)
        | dict(hidden_size_per_layer_input=0),
    ),
    "phi3": (
        "phi3",
        torch.bfloat16,
        _PHI3 | dict(num_key_value_heads=1, sliding_window=24, partial_rotary_factor=0.75),
    ),
    "granite": ("granite", torch.bfloat16, _GRANITE | dict(attention_bias=True, mlp_bias=True)),
    "granite4": (
        "granitemoehybrid",
        torch.bfloat16,
        _GRANITE4 | dict(position_embedding_type="rope", tie_word_embeddings=True),
    ),
    "gpt-neox": ("gpt_neox", torch.float16, _PHI3),
    "gpt-neox-serial": ("gpt_neox", torch.float32, _PHI3 | dict(use_parallel_residual=False)),
    "mixtral": ("mixtral", torch.bfloat16, _MOE | dict(sliding_window=24)),
    "qwen3-moe": (
        "qwen3_moe",
        torch.float32,
        _MOE | dict(moe_intermediate_size=72, num_hidden_layers=3, mlp_only_layers=[1]),
    ),
    "gpt-oss": (
        "gpt_oss",
        torch.bfloat16,
        _MOE | dict(sliding_window=24, num_experts_per_tok=3, max_position_embeddings=131072),
    ),
    "ministral3": ("ministral3", torch.bfloat16, _LLAMA | dict(rope_parameters=_MINISTRAL3_ROPE)),
    "gemma4-moe": (
        "gemma4_text",
        torch.bfloat16,
        _GEMMA4_PLAIN
        | dict(enable_moe_block=True, num_experts=6, top_k_experts=2, moe_intermediate_size=48)
        | dict(hidden_size_per_layer_input=0),
    ),
    "gemma4-unified": ("gemma4_unified_text", torch.bfloat16, _GEMMA4_PLAIN),
    "qwen3.5": ("qwen3_5_text", torch.bfloat16, _QWEN3_5),
    "qwen3.5-moe": ("qwen3_5_moe_text", torch.bfloat16, _QWEN3_5 | _SHARED_EXPERT),
    "qwen3-next": (
        "qwen3_next",
        torch.bfloat16,
        _DELTA_NET | _SHARED_EXPERT | dict(mlp_only_layers=[1], norm_topk_prob=False),
    ),
    "qwen4": ("qwen4_text", torch.bfloat16, _QWEN4 | dict(hc_count=3, indexer_budget=4)),
    "qwen4-moe": ("qwen4_moe_text", torch.bfloat16, _QWEN4 | _SHARED_EXPERT | _NGRAMS),
    "nemotron-h": ("nemotron_h", torch.bfloat16, _NEMOTRON),
    "nemotron-h-latent": (
        "nemotron_h",
        torch.bfloat16,
        _NEMOTRON | dict(moe_latent_size=32, norm_topk_prob=False, use_bias=True),
    ),
    "glm4-moe-lite": ("glm4_moe_lite", torch.bfloat16, _LATENT),
    "deepseek-v2": (
        "deepseek_v2",
        torch.bfloat16,
        _DEEPSEEK | dict(q_lora_rank=None, topk_method="group_limited_greedy"),
    ),
    "deepseek-v3": ("deepseek_v3", torch.float32, _DEEPSEEK),
    "mistral4": ("mistral4", torch.bfloat16, _LATENT | dict(rope_parameters=_MINISTRAL3_ROPE)),
}
LATENT = [name for name, (*_, settings) in MODELS.items() if "kv_lora_rank" in settings]
SPARSE = [name for name, (*_, settings) in MODELS.items() if "indexer_budget" in settings]


def model(name, **changes):
    family, dtype, settings = MODELS[name]
    ids = dict(vocab_size=VOCABULARY, bos_token_id=BOS, eos_token_id=EOS, pad_token_id=None)
    config = transformers.AutoConfig.for_model(family, **deepcopy(ids | settings | changes))
    return randomised(transformers.AutoModelForCausalLM.from_config(config)).to(dtype)


def randomised(made):
    generator = torch.Generator().manual_seed(0)
    for key, parameter in made.named_parameters():  # Large enough for each of them to matter.
        mean = float(parameter.ndim == 1 and key.endswith(("weight", "scale", ".D")))
        if (
            made.config.model_type.startswith(("qwen3_5", "qwen3_next", "qwen4"))
            and "linear_attn" not in key
        ):
            mean = 0.0  # These families add one to their norms' weights.
        if made.config.model_type.startswith("gemma4") and key.endswith("q_norm.weight"):
            mean = 0.1  # This family leaves the scaling of scores to these weights.
        spread = 4.0 if key.endswith("gate_up_proj_bias") else 0.1  # gpt-oss clamps at 7.
        if key.endswith("A_log"):  # Some heads forget at once, and some over hundreds of tokens.
            mean, spread = -3.0, 2.5
        elif key.endswith("conv1d.weight"):
            spread = 0.5
        parameter.data.normal_(mean, spread, generator=generator)
    for key, buffer in made.named_buffers():
        if key.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1.5, generator=generator)
        elif key.endswith("e_score_correction_bias"):
            buffer.normal_(0, 0.2, generator=generator)
    return made


def save(name, folder, **changes):
    model(name, **changes).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def copy(source, folder, file="config.json", **changes):
    """A copy of a checkpoint with some settings changed."""
    folder = shutil.copytree(source, folder / "model")
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | changes))
    return folder


def tokenizer():
    """In the manner of SentencePiece: a space belongs to the next word, and bytes fill the gaps."""
    special = ["<s>", "</s>", "<|end|>"]
    pieces = ["▁", *"abcdefghijklmnopqrstuvwxyz", "ab", "cd", "▁a", "▁b", "▁c"]
    tokens = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    merges = [("a", "b"), ("c", "d"), ("▁", "a"), ("▁", "b"), ("▁", "c")]
    inner = Tokenizer(models.BPE({t: i for i, t in enumerate(tokens)}, merges, byte_fallback=True))
    inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    inner.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
    )
    inner.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    inner.add_special_tokens(special)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )
