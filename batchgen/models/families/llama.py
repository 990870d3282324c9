"""Llama, and the families that differ from it in a few points."""

from dataclasses import replace

from batchgen.attention.backend import Heads, Rule
from batchgen.models.families import common
from batchgen.models.families.common import Config, Description, Unsupported
from batchgen.models.spec import LayerSpec, MoESpec, Names

_ATTENTION, _MLP = "layers.{}.self_attn.", "layers.{}.mlp."
NAMES = Names(
    bases=("model.",),
    embeddings=("embed_tokens",),
    attention_norm="layers.{}.input_layernorm",
    qkv=(_ATTENTION + "q_proj", _ATTENTION + "k_proj", _ATTENTION + "v_proj"),
    o_proj=_ATTENTION + "o_proj",
    mlp_norm="layers.{}.post_attention_layernorm",
    mlp_in=(_MLP + "gate_proj", _MLP + "up_proj"),
    mlp_out=_MLP + "down_proj",
    final_norm="norm",
    moe=("layers.{}.mlp", "layers.{}.block_sparse_moe"),
)
QUERY_KEY_NORMS = (_ATTENTION + "q_norm", _ATTENTION + "k_norm")
_SHARED_MLP = "layers.{}.shared_mlp."


def like_llama(
    config: Config, windows: list[int | None], partial_rope: bool = False, **changes: object
) -> Description:
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    heads = Heads(config.num_attention_heads, config.num_key_value_heads, size)
    rope = common.rope(config, size, partial=partial_rope)
    rules = (Rule(size**-0.5, window) for window in windows)
    plain = dict(
        names=NAMES,
        layers=tuple(LayerSpec(heads, rule, config.intermediate_size, rope) for rule in rules),
        activation=common.activation(config.hidden_act),
        gated=True,
        biases=frozenset(),
        norm_eps=config.rms_norm_eps,
    )
    return plain | common.contexts(config) | changes


def _same_windows(config: Config) -> list[int | None]:
    return [config.sliding_window] * int(config.num_hidden_layers)


def _biases(config: Config) -> frozenset[str]:
    return common.attention_biases(config) | ({"mlp"} if config.mlp_bias else set())


def _with_layers(plain: Description, **changes: object) -> Description:
    """`plain`, with the same changes to every layer."""
    return plain | dict(layers=tuple(layer._replace(**changes) for layer in plain["layers"]))


def _with_experts(dense: Description, config: Config) -> Description:
    """`dense`, with experts of the same size in place of every MLP."""
    routing = common.routing(config.num_local_experts, config.num_experts_per_tok)
    return _with_layers(dense, intermediate_size=0, moe=MoESpec(routing, config.intermediate_size))


def has_experts(config: Config, index: int) -> bool:
    """Whether a layer has experts, in the Qwen families that mix MoE and dense layers."""
    return index not in config.mlp_only_layers and (index + 1) % config.decoder_sparse_step == 0


def llama(config: Config) -> Description:
    return like_llama(config, [None] * config.num_hidden_layers, biases=_biases(config))


def mistral(config: Config) -> Description:
    by_layer = getattr(config, "layer_types", None)  # transformers runs these as Ministral.
    return like_llama(config, common.windows(config) if by_layer else _same_windows(config))


def ministral3(config: Config) -> Description:
    """Mistral, whose queries grow with the logarithm of their position."""
    plain, settings = like_llama(config, _same_windows(config)), config.rope_parameters
    scaling = (settings["llama_4_scaling_beta"], settings["original_max_position_embeddings"])
    return _with_layers(plain, rope=replace(plain["layers"][0].rope, query_scaling=scaling))


def mixtral(config: Config) -> Description:
    names = NAMES._replace(expert_parts=("w1", "w3", "w2"))
    dense = like_llama(config, _same_windows(config), names=names)
    return _with_experts(dense, config)


def qwen2(config: Config) -> Description:
    return like_llama(config, common.windows(config), biases=frozenset({"qkv"}))


def qwen3(config: Config, windows: list[int | None] | None = None) -> Description:
    names = NAMES._replace(query_key_norms=QUERY_KEY_NORMS)
    biases = common.attention_biases(config)
    return like_llama(config, windows or common.windows(config), names=names, biases=biases)


def qwen3_moe(config: Config) -> Description:
    dense = qwen3(config, _same_windows(config))
    renormalise = config.model_type == "qwen3_vl_moe_text" or config.norm_topk_prob
    routing = common.routing(config.num_local_experts, config.num_experts_per_tok, renormalise)
    moe = MoESpec(routing, config.moe_intermediate_size)
    layers = [
        layer._replace(intermediate_size=0, moe=moe) if has_experts(config, index) else layer
        for index, layer in enumerate(dense["layers"])
    ]
    return dense | dict(layers=tuple(layers))


def phi3(config: Config) -> Description:
    names = NAMES._replace(qkv=(_ATTENTION + "qkv_proj",), mlp_in=(_MLP + "gate_up_proj",))
    return like_llama(config, _same_windows(config), partial_rope=True, names=names)


def gpt_oss(config: Config) -> Description:
    common.require(config, "swiglu_limit", 7)
    common.require(config, "swiglu_alpha", 1.702)
    dense = like_llama(
        config,
        common.windows(config),
        names=NAMES._replace(sinks=_ATTENTION + "sinks", router="router"),
        biases=common.attention_biases(config) | {"mlp"},
        activation="clamped_swiglu",
    )
    return _with_experts(dense, config)


def granite(config: Config) -> Description:
    """Llama, with a constant factor on its embeddings, scores, updates and logits."""
    return _like_granite(config) | dict(biases=_biases(config))


def granitemoehybrid(config: Config) -> Description:
    """Granite 4's dense models, all of whose layers are attention."""
    common.refuse(config, "num_local_experts")
    if set(config.layer_types) - {"attention", "full_attention"}:
        raise Unsupported("state-space (Mamba) layers are not supported")
    changes: Description = {"intermediate_size": config.shared_intermediate_size}
    if config.position_embedding_type != "rope":
        changes["rope"] = None
    names = NAMES._replace(
        mlp_in=(_SHARED_MLP + "input_linear",), mlp_out=_SHARED_MLP + "output_linear"
    )
    biases = common.attention_biases(config)
    return _like_granite(config, **changes) | dict(names=names, biases=biases)


def _like_granite(config: Config, **layer_changes: object) -> Description:
    """Granite adds `update * m` to its residual. We hold `residual / m`, and add `update` as it is.

    Only RMS norms read the residual, and they give the same for both once eps is divided by m ** 2.
    """
    multiplier = config.residual_multiplier
    if multiplier <= 0:
        raise Unsupported("residual_multiplier must be positive")
    plain = like_llama(
        config,
        [None] * config.num_hidden_layers,
        norm_eps=config.rms_norm_eps / multiplier**2,
        embedding_scale=config.embedding_multiplier,
        residual_divisor=multiplier,
        logit_divisor=config.logits_scaling,
    )
    return _with_layers(plain, rule=Rule(config.attention_multiplier), **layer_changes)
