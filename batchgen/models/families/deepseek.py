"""DeepSeek, and the families that have its latent attention and its shared experts."""

import math
from dataclasses import replace

from batchgen.attention.backend import Rule
from batchgen.attention.latent_heads import LatentHeads
from batchgen.models.families import common, llama
from batchgen.models.families.common import Config, Description, Unsupported
from batchgen.models.spec import LatentSpec, LayerSpec, MoESpec, Rope


def deepseek_v2(config: Config) -> Description:
    """Experts' shares are a softmax, and a group of experts is as good as its best."""
    common.refuse(config, "mlp_bias", "norm_topk_prob")
    common.require(config, "topk_method", "greedy", "group_limited_greedy")
    routing = common.routing(config.n_routed_experts, config.num_experts_per_tok, False)
    if config.topk_method == "group_limited_greedy":
        routing = common.in_groups(routing, config, ranked_by=1)
    moe = MoESpec(routing, config.moe_intermediate_size, factor=config.routed_scaling_factor)
    return _like_deepseek(config, _attention(config, interleaved=True), moe)


def deepseek_v3(config: Config) -> Description:
    """Also GLM-4.7-Flash. Experts' shares are sigmoids."""
    attention = _attention(config, config.rope_interleave)
    return _like_deepseek(config, attention, _experts(config, sigmoid=True))


def mistral4(config: Config) -> Description:
    """Experts' shares are a softmax, and queries grow with the logarithm of their position."""
    settings = config.rope_parameters
    scaling = (settings["llama_4_scaling_beta"], settings["original_max_position_embeddings"])
    attention = _attention(config, config.rope_interleave, scaling)
    return _like_deepseek(config, attention, _experts(config, sigmoid=False))


def _like_deepseek(config: Config, attention: LayerSpec, moe: MoESpec) -> Description:
    dense = attention._replace(intermediate_size=config.intermediate_size)
    shared_size = config.n_shared_experts * config.moe_intermediate_size
    sparse = attention._replace(moe=moe, intermediate_size=shared_size)
    if not shared_size:
        raise Unsupported("a model with no shared expert is not supported")
    count = config.num_hidden_layers
    if kinds := getattr(config, "mlp_layer_types", None):
        has_experts = [kind == "sparse" for kind in kinds[:count]]
    else:
        has_experts = [index >= config.first_k_dense_replace for index in range(count)]
    # The layers that predict further tokens are numbered after the model's own.
    spare = range(count, count + (getattr(config, "num_nextn_predict_layers", None) or 0))
    unused = tuple(f"layers.{index}." for index in spare)
    return common.contexts(config) | dict(
        names=llama.NAMES._replace(shared_expert="shared_experts", unused=unused),
        layers=tuple(sparse if is_sparse else dense for is_sparse in has_experts),
        activation=common.activation(config.hidden_act),
        gated=True,
        biases=frozenset(),
        norm_eps=config.rms_norm_eps,
    )


def _attention(
    config: Config, interleaved: bool, query_scaling: tuple[float, int] | None = None
) -> LayerSpec:
    common.refuse(config, "attention_bias")
    rank, plain, rotary = config.kv_lora_rank, config.qk_nope_head_dim, config.qk_rope_head_dim
    return LayerSpec(
        heads=LatentHeads(config.num_attention_heads, 1, rank + rotary, rank),
        rule=Rule((plain + rotary) ** -0.5 * _yarn_factor(config) ** 2),
        rope=replace(_rope(config), query_scaling=query_scaling),
        latent=LatentSpec(config.q_lora_rank, plain, config.v_head_dim, bool(interleaved)),
    )


def _rope(config: Config) -> Rope:
    rope = common.rope(config, config.head_dim, partial=True)
    if 2 * len(rope.frequencies) != config.qk_rope_head_dim:
        raise Unsupported("the rotary embedding must turn exactly qk_rope_head_dim numbers")
    return rope


def _yarn_factor(config: Config) -> float:
    """YaRN's factor on whole queries and keys, beside the rope's own on their rotary parts."""
    settings = config.rope_parameters
    if settings["rope_type"] == "default" or not settings.get("mscale_all_dim"):
        return 1.0
    return float(1 + 0.1 * settings["mscale_all_dim"] * math.log(max(settings["factor"], 1)))


def _experts(config: Config, sigmoid: bool) -> MoESpec:
    chosen, renormalise = config.num_experts_per_tok, bool(config.norm_topk_prob)
    routing = common.in_groups(common.routing(config.n_routed_experts, chosen, renormalise), config)
    factor = config.routed_scaling_factor
    return MoESpec(routing, config.moe_intermediate_size, sigmoid=sigmoid, factor=factor)
