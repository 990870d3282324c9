"""Hybrids, most of whose layers are recurrent: Qwen's Gated DeltaNet, and Nemotron's Mamba 2."""

from batchgen.attention.backend import Rule
from batchgen.models.families import common, llama
from batchgen.models.families.common import Config, Description, Unsupported
from batchgen.models.spec import LayerSpec, MoESpec, Names
from batchgen.ops.recurrent import RecurrentShape

QWEN_NAMES = llama.NAMES._replace(
    bases=("model.language_model.", "language_model.model.", "language_model.", "model."),
    unused=("visual.", "mtp."),
    query_key_norms=llama.QUERY_KEY_NORMS,
    recurrent="layers.{}.linear_attn",
    recurrent_in=("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"),
    shared_expert="shared_expert",
    shared_expert_gate="shared_expert_gate",
)
_MIXER = "layers.{}.mixer"
_NEMOTRON_NAMES = Names(
    bases=("backbone.", "model."),
    unused=("mtp.",),
    embeddings=("embeddings", "embedding"),
    attention_norm="layers.{}.norm",
    qkv=tuple(f"{_MIXER}.{part}_proj" for part in "qkv"),
    o_proj=_MIXER + ".o_proj",
    recurrent=_MIXER,
    recurrent_in=("in_proj",),
    mlp_norm="layers.{}.norm",
    mlp_in=(_MIXER + ".up_proj",),
    mlp_out=_MIXER + ".down_proj",
    moe=(_MIXER,),
    expert_parts=("up_proj", "down_proj"),
    shared_expert="shared_experts",
    final_norm="norm_f",
)


def _attention(config: Config) -> LayerSpec:
    return LayerSpec(common.heads(config), Rule(config.head_dim**-0.5))


def _by_type(config: Config, **layers: LayerSpec) -> list[LayerSpec]:
    if unknown := set(config.layer_types) - layers.keys():
        raise Unsupported(f"layers of type {min(unknown)} are not supported")
    if "full_attention" not in config.layer_types:
        raise Unsupported("a model with no attention layer is not supported")
    return [layers[kind] for kind in config.layer_types]


def delta_net(config: Config) -> RecurrentShape:
    shape = RecurrentShape(
        rule="gated_delta",
        key_heads=config.linear_num_key_heads,
        value_heads=config.linear_num_value_heads,
        key_size=config.linear_key_head_dim,
        value_size=config.linear_value_head_dim,
        conv_width=config.linear_conv_kernel_dim,
    )
    return common.recurrent(shape)


def _like_qwen3_5(config: Config, feed_forwards: list[Description]) -> Description:
    """`feed_forwards` has each layer's fields for its MLP or experts."""
    common.require(config, "hidden_act", "silu", "swish")
    common.require(config, "output_gate_type", "silu", "swish", None)
    common.require(config, "attn_output_gate", True)
    rope = common.rope(config, config.head_dim, partial=True)  # On text, its three axes are one.
    mixers = _by_type(
        config,
        full_attention=_attention(config)._replace(rope=rope),
        linear_attention=LayerSpec(recurrent=delta_net(config)),
    )
    return common.contexts(config) | dict(
        names=QWEN_NAMES,
        layers=tuple(a._replace(**b) for a, b in zip(mixers, feed_forwards, strict=True)),
        activation="silu",
        gated=True,
        gated_attention=True,
        biases=common.attention_biases(config),
        norm_eps=config.rms_norm_eps,
        norm_offset=1,
    )


def qwen_experts(config: Config, renormalise: bool = True) -> Description:
    routing = common.routing(config.num_experts, config.num_experts_per_tok, renormalise)
    moe = MoESpec(routing, config.moe_intermediate_size)
    return dict(moe=moe, intermediate_size=config.shared_expert_intermediate_size)


def qwen3_5(config: Config) -> Description:
    dense = dict(intermediate_size=config.intermediate_size)
    return _like_qwen3_5(config, [dense] * config.num_hidden_layers)


def qwen3_5_moe(config: Config) -> Description:
    return _like_qwen3_5(config, [qwen_experts(config)] * config.num_hidden_layers)


def qwen3_next(config: Config) -> Description:
    feed_forwards = [
        qwen_experts(config, config.norm_topk_prob)
        if config.num_experts and llama.has_experts(config, index)
        else dict(intermediate_size=config.intermediate_size)
        for index in range(config.num_hidden_layers)
    ]
    names = QWEN_NAMES._replace(recurrent_in=("in_proj_qkvz", "in_proj_ba"))
    return _like_qwen3_5(config, feed_forwards) | dict(names=names)


def nemotron_h(config: Config) -> Description:
    """Each layer is a single block. Attention has no positions, and the MLPs have no gate."""
    common.require(config, "mamba_hidden_act", "silu", "swish")
    shape = RecurrentShape(
        rule="mamba2",
        key_heads=config.n_groups,
        value_heads=config.mamba_num_heads,
        key_size=config.ssm_state_size,
        value_size=config.mamba_head_dim,
        conv_width=config.conv_kernel,
    )
    layers = _by_type(
        config,
        full_attention=_attention(config),
        linear_attention=LayerSpec(recurrent=common.recurrent(shape)),
        mlp=LayerSpec(intermediate_size=config.intermediate_size),
        moe=_nemotron_experts(config) if "moe" in config.layer_types else LayerSpec(),
    )
    biases = dict(mlp=config.mlp_bias, conv=config.use_conv_bias, recurrent=config.use_bias)
    return dict(
        names=_NEMOTRON_NAMES,
        layers=tuple(layers),
        activation=common.activation(config.mlp_hidden_act),
        gated=False,
        biases=frozenset(kind for kind, present in biases.items() if present),
        norm_eps=config.layer_norm_epsilon,
        time_step_limits=tuple(config.time_step_limit),
    )


def _nemotron_experts(config: Config) -> LayerSpec:
    common.refuse(config, "mlp_bias")
    chosen, renormalise = config.num_experts_per_tok, config.norm_topk_prob
    moe = MoESpec(
        common.in_groups(common.routing(config.n_routed_experts, chosen, renormalise), config),
        config.moe_intermediate_size,
        config.moe_latent_size,
        sigmoid=True,
        factor=config.routed_scaling_factor,
    )
    return LayerSpec(moe=moe, intermediate_size=config.moe_shared_expert_intermediate_size)
