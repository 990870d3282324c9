"""Tiny random checkpoints and tokenizers, made by transformers with no network."""

import json
import shutil

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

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
}


def model(name, **changes):
    family, dtype, settings = MODELS[name]
    ids = dict(vocab_size=VOCABULARY, bos_token_id=BOS, eos_token_id=EOS, pad_token_id=None)
    config = transformers.AutoConfig.for_model(family, **ids | settings | changes)
    made = transformers.AutoModelForCausalLM.from_config(config)
    generator = torch.Generator().manual_seed(0)
    for key, parameter in made.named_parameters():  # Large enough for each of them to matter.
        is_scale = parameter.ndim == 1 and key.endswith("weight")
        parameter.data.normal_(float(is_scale), 0.1, generator=generator)
    return made.to(dtype)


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
