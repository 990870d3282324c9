"""From a transformers config to a `Spec`: one short function for each family."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import CONFIG_MAPPING
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from batchgen.attention.contract import Heads, Rule
from batchgen.errors import BatchgenError, brief
from batchgen.models.spec import Names, Rope, Spec

Config = Any  # A transformers config, whose attributes differ by family.

_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
_SIXTEEN_BITS = (torch.float16, torch.bfloat16)
_ALL_BIASES = frozenset({"qkv", "attention_out", "mlp", "norm"})


def _llama_like(config: Config, biases: set[str], windows: list[int | None]) -> dict[str, Any]:
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    attention, mlp = "layers.{}.self_attn.", "layers.{}.mlp."
    normed = config.model_type == "qwen3"
    names = Names(
        base="model.",
        embedding="embed_tokens",
        attention_norm="layers.{}.input_layernorm",
        qkv=(attention + "q_proj", attention + "k_proj", attention + "v_proj"),
        query_key_norms=(attention + "q_norm", attention + "k_norm") if normed else None,
        attention_out=attention + "o_proj",
        mlp_norm="layers.{}.post_attention_layernorm",
        mlp_in=(mlp + "gate_proj", mlp + "up_proj"),
        mlp_out=mlp + "down_proj",
        final_norm="norm",
    )
    return dict(
        names=names,
        mlp_width=config.intermediate_size,
        heads=Heads(config.num_attention_heads, config.num_key_value_heads, size),
        rules=tuple(Rule(size**-0.5, window) for window in windows),
        activation=_activation(config.hidden_act),
        biases=frozenset(biases),
        norm_eps=config.rms_norm_eps,
        **_rotary(config, size),
    )


def _llama(config: Config) -> dict[str, Any]:
    biases = {"qkv", "attention_out"} if config.attention_bias else set()
    biases |= {"mlp"} if config.mlp_bias else set()
    return _llama_like(config, biases, [None] * config.num_hidden_layers)


def _mistral(config: Config) -> dict[str, Any]:
    if len(set(getattr(config, "layer_types", None) or ())) > 1:
        raise BatchgenError("Mistral models with mixed layer_types are not supported")
    return _llama_like(config, set(), [config.sliding_window] * config.num_hidden_layers)


def _qwen(config: Config) -> dict[str, Any]:
    if config.model_type == "qwen2":
        biases = {"qkv"}
    else:
        biases = {"qkv", "attention_out"} if config.attention_bias else set()
    sliding = (kind == "sliding_attention" for kind in config.layer_types)
    return _llama_like(config, biases, [config.sliding_window if s else None for s in sliding])


def _gpt2(config: Config) -> dict[str, Any]:
    _refuse(config, "add_cross_attention")
    size = config.n_embd // config.n_head
    scale = size**-0.5 if config.scale_attn_weights else 1.0
    by_depth = config.scale_attn_by_inverse_layer_idx
    names = Names(
        base="transformer.",
        embedding="wte",
        positions="wpe",
        attention_norm="h.{}.ln_1",
        qkv=("h.{}.attn.c_attn",),
        attention_out="h.{}.attn.c_proj",
        mlp_norm="h.{}.ln_2",
        mlp_in=("h.{}.mlp.c_fc",),
        mlp_out="h.{}.mlp.c_proj",
        final_norm="ln_f",
        transposed=True,
    )
    return dict(
        names=names,
        mlp_width=config.n_inner or 4 * config.n_embd,
        heads=Heads(config.n_head, config.n_head, size),
        rules=tuple(Rule(scale / (i + 1) if by_depth else scale) for i in range(config.n_layer)),
        activation=_activation(config.activation_function),
        biases=_ALL_BIASES,
        norm_eps=config.layer_norm_epsilon,
        layer_norm=True,
    )


def _opt(config: Config) -> dict[str, Any]:
    if config.do_layer_norm_before:
        _refuse(config, "_remove_final_layer_norm")
    heads, size = config.num_attention_heads, config.hidden_size // config.num_attention_heads
    layer, narrow = "decoder.layers.{}.", config.word_embed_proj_dim != config.hidden_size
    names = Names(
        base="model.",
        embedding="decoder.embed_tokens",
        positions="decoder.embed_positions",
        projections=("decoder.project_in", "decoder.project_out") if narrow else None,
        attention_norm=layer + "self_attn_layer_norm",
        qkv=tuple(f"{layer}self_attn.{part}_proj" for part in "qkv"),
        attention_out=layer + "self_attn.out_proj",
        mlp_norm=layer + "final_layer_norm",
        mlp_in=(layer + "fc1",),
        mlp_out=layer + "fc2",
        final_norm="decoder.final_layer_norm",
    )
    return dict(
        names=names,
        embedding_width=config.word_embed_proj_dim,
        mlp_width=config.ffn_dim,
        heads=Heads(heads, heads, size),
        rules=(Rule(size**-0.5),) * config.num_hidden_layers,
        activation=_activation(config.activation_function),
        biases=_ALL_BIASES if config.enable_bias else frozenset({"norm"}),
        norm_eps=1e-5,
        layer_norm=True,
        norm_weights=config.layer_norm_elementwise_affine,
        norm_after=not config.do_layer_norm_before,
        position_offset=2,
    )


FAMILIES: dict[str, Callable[[Config], dict[str, Any]]] = {
    "llama": _llama,
    "mistral": _mistral,
    "qwen2": _qwen,
    "qwen3": _qwen,
    "gpt2": _gpt2,
    "opt": _opt,
}


def read_spec(name: str, stored: dict[str, Any], max_model_len: int | None) -> Spec:
    family = stored["model_type"]
    try:
        config = CONFIG_MAPPING[family].from_dict(stored)
        _refuse(config, "quantization_config")
        common = dict(
            family=family,
            stored_dtype=config.dtype if config.dtype in _SIXTEEN_BITS else torch.float32,
            vocabulary=config.vocab_size,
            context=config.max_position_embeddings,
            width=config.hidden_size,
            embedding_width=config.hidden_size,
            tied=config.tie_word_embeddings,
            end_tokens=config.eos_token_id,
        )
        spec = Spec(**common | FAMILIES[family](config))
        if spec.heads.queries % spec.heads.keys:
            raise BatchgenError("num_key_value_heads does not divide num_attention_heads")
    except Exception as error:  # transformers checks configs with many kinds of error.
        raise BatchgenError(f"cannot use the config of {name}: {brief(error)}") from None
    return spec


def _rotary(config: Config, size: int) -> dict[str, Any]:
    settings = config.rope_parameters
    kind, context = settings["rope_type"], config.max_position_embeddings
    if settings.get("partial_rotary_factor", 1) != 1:
        raise BatchgenError("partial_rotary_factor is not supported")
    cpu = torch.device("cpu")
    if kind == "default":
        exponents = torch.arange(0, size, 2, dtype=torch.float32, device=cpu) / size
        rope = Rope(1.0 / settings["rope_theta"] ** exponents, 1.0)
    elif kind in ("linear", "llama3", "yarn"):
        with cpu:
            frequencies, amplitude = ROPE_INIT_FUNCTIONS[kind](config)
        rope = Rope(frequencies.float(), amplitude)
    else:
        raise BatchgenError(f"rope_type {kind} is not one of default, linear, llama3 and yarn")
    if kind == "yarn" and settings.get("factor"):  # Users add YaRN to lengthen the context.
        original = settings.get("original_max_position_embeddings", context)
        context = max(context, int(original * settings["factor"]))
    # Configs with linear scaling may state the context before scaling or after it.
    stretch = settings["factor"] if kind == "linear" else 1
    return dict(rope=rope, context=context, longest_context=int(context * stretch))


def _activation(name: str) -> str:
    if name not in _ACTIVATIONS:
        raise BatchgenError(f"the activation {name} is not one of {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def _refuse(config: Config, setting: str) -> None:
    if getattr(config, setting, None):
        raise BatchgenError(f"{setting} is not supported")
