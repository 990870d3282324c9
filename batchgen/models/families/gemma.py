"""Gemma: scaled embeddings, a norm on each side of every block, and two types of layer."""

from collections.abc import Callable

from batchgen.attention.backend import Rule
from batchgen.models.families import common, llama
from batchgen.models.families.common import Config, Description
from batchgen.models.spec import LayerSpec, MoESpec
from batchgen.protocol.errors import BatchgenError

_NAMES = llama.NAMES._replace(
    bases=("language_model.model.", "model.language_model.", "language_model.", "model."),
    unused=(
        "vision_tower.",
        "audio_tower.",
        "multi_modal_projector.",
        "embed_vision.",
        "embed_audio.",
        "vision_embedder.",
    ),
    mlp_norm="layers.{}.pre_feedforward_layernorm",
    update_norms=("layers.{}.post_attention_layernorm", "layers.{}.post_feedforward_layernorm"),
)


def _like_gemma(config: Config, layer_of: Callable[[str, int | None], LayerSpec]) -> Description:
    """`layer_of(layer type, window)` is asked once for each type."""
    common.require(config, "use_bidirectional_attention", None, False, "vision")
    windows = dict(zip(config.layer_types, common.windows(config), strict=True))
    layers = {kind: layer_of(kind, window) for kind, window in windows.items()}
    return dict(
        names=_NAMES,
        layers=tuple(layers[kind] for kind in config.layer_types),
        activation=common.activation(config.hidden_activation),
        gated=True,
        biases=common.attention_biases(config),
        norm_eps=config.rms_norm_eps,
        norm_offset=1,
        embedding_scale=config.hidden_size**0.5,
        logit_cap=config.final_logit_softcapping,
    )


def gemma2(config: Config) -> Description:
    rope = common.rope(config, config.head_dim)

    def layer(kind: str, window: int | None) -> LayerSpec:
        rule = Rule(config.query_pre_attn_scalar**-0.5, window, config.attn_logit_softcapping)
        return LayerSpec(common.heads(config), rule, config.intermediate_size, rope)

    return _like_gemma(config, layer) | common.contexts(config)


def gemma3(config: Config) -> Description:
    common.refuse(config, "attn_logit_softcapping")

    def layer(kind: str, window: int | None) -> LayerSpec:
        rule = Rule(config.query_pre_attn_scalar**-0.5, window)
        rope = common.rope(config, config.head_dim, kind)
        return LayerSpec(common.heads(config), rule, config.intermediate_size, rope)

    names = _NAMES._replace(query_key_norms=llama.QUERY_KEY_NORMS)
    return _like_gemma(config, layer) | dict(names=names)


def gemma4(config: Config) -> Description:
    """The last layers reuse the keys and values of the latest earlier layer of their type."""
    moe = None
    if getattr(config, "enable_moe_block", False):  # The unified models lack this setting.
        routing = common.routing(config.num_experts, config.top_k_experts)
        moe = MoESpec(routing, config.moe_intermediate_size)

    def layer(kind: str, window: int | None) -> LayerSpec:
        own = config.per_layer_config[kind]
        rope = common.rope(own, own.head_dim, kind)
        plain = LayerSpec(common.heads(own), Rule(1.0, window), own.intermediate_size, rope, moe)
        return plain._replace(values_from_keys=config.attention_k_eq_v and window is None)

    described = _like_gemma(config, layer)
    layers, unused = list(described["layers"]), list(_NAMES.unused)
    writers = config.num_hidden_layers - config.num_kv_shared_layers
    last_of_type = {kind: index for index, kind in enumerate(config.layer_types[:writers])}
    for index, kind in list(enumerate(config.layer_types))[writers:]:
        if kind not in last_of_type:
            raise BatchgenError(f"num_kv_shared_layers leaves no {kind} layer with keys of its own")
        width = layers[index].intermediate_size * (2 if config.use_double_wide_mlp else 1)
        layers[index] = layers[index]._replace(reads=last_of_type[kind], intermediate_size=width)
        unused += [f"layers.{index}.self_attn.{part}_" for part in "kv"]

    names = _NAMES._replace(
        query_key_norms=llama.QUERY_KEY_NORMS,
        layer_factor="layers.{}.layer_scalar",
        router="router.proj",
        unused=tuple(unused),
    )
    return described | dict(
        names=names,
        layers=tuple(layers),
        norm_offset=0,
        norm_values=True,
        experts_apart=moe is not None,
        per_layer_input_size=getattr(config, "hidden_size_per_layer_input", 0) or 0,
    )
