"""GPT-2, GPT-NeoX and OPT: layer norms, biases, and MLPs with no gate."""

from batchgen.attention.backend import Heads, Rule
from batchgen.models.families import common
from batchgen.models.families.common import Config, Description
from batchgen.models.spec import LayerSpec, Names

_ALL_BIASES = frozenset({"qkv", "o_proj", "mlp", "norm"})


def _heads(config: Config) -> Heads:
    count = config.num_attention_heads
    return Heads(count, count, config.hidden_size // count)


def gpt2(config: Config) -> Description:
    common.refuse(config, "add_cross_attention")
    heads, inner = _heads(config), config.n_inner or 4 * config.n_embd
    scale = heads.size**-0.5 if config.scale_attn_weights else 1.0
    by_depth = config.scale_attn_by_inverse_layer_idx
    rules = (Rule(scale / (i + 1) if by_depth else scale) for i in range(config.n_layer))
    names = Names(
        bases=("transformer.",),
        embeddings=("wte",),
        positions="wpe",
        attention_norm="h.{}.ln_1",
        qkv=("h.{}.attn.c_attn",),
        o_proj="h.{}.attn.c_proj",
        mlp_norm="h.{}.ln_2",
        mlp_in=("h.{}.mlp.c_fc",),
        mlp_out="h.{}.mlp.c_proj",
        final_norm="ln_f",
        transposed=True,
    )
    return dict(
        names=names,
        layers=tuple(LayerSpec(heads, rule, inner) for rule in rules),
        activation=common.activation(config.activation_function),
        gated=False,
        biases=_ALL_BIASES,
        norm_eps=config.layer_norm_epsilon,
        layer_norm=True,
    )


def gpt_neox(config: Config) -> Description:
    heads = _heads(config)
    rope = common.rope(config, heads.size, partial=True)
    layer = LayerSpec(heads, Rule(heads.size**-0.5), config.intermediate_size, rope)
    names = Names(
        bases=("gpt_neox.",),
        embeddings=("embed_in",),
        attention_norm="layers.{}.input_layernorm",
        qkv=("layers.{}.attention.query_key_value",),
        qkv_by_head=True,
        o_proj="layers.{}.attention.dense",
        mlp_norm="layers.{}.post_attention_layernorm",
        mlp_in=("layers.{}.mlp.dense_h_to_4h",),
        mlp_out="layers.{}.mlp.dense_4h_to_h",
        final_norm="final_layer_norm",
        heads=("embed_out", "lm_head"),
    )
    return common.contexts(config) | dict(
        names=names,
        layers=(layer,) * config.num_hidden_layers,
        activation=common.activation(config.hidden_act),
        gated=False,
        biases=common.attention_biases(config) | {"mlp", "norm"},
        norm_eps=config.layer_norm_eps,
        layer_norm=True,
        parallel=config.use_parallel_residual,
    )


def opt(config: Config) -> Description:
    if config.do_layer_norm_before:
        common.refuse(config, "_remove_final_layer_norm")
    heads = _heads(config)
    layer, narrow = "decoder.layers.{}.", config.word_embed_proj_dim != config.hidden_size
    names = Names(
        bases=("model.",),
        embeddings=("decoder.embed_tokens",),
        positions="decoder.embed_positions",
        projections=("decoder.project_in", "decoder.project_out") if narrow else None,
        attention_norm=layer + "self_attn_layer_norm",
        qkv=tuple(f"{layer}self_attn.{part}_proj" for part in "qkv"),
        o_proj=layer + "self_attn.out_proj",
        mlp_norm=layer + "final_layer_norm",
        mlp_in=(layer + "fc1",),
        mlp_out=layer + "fc2",
        final_norm="decoder.final_layer_norm",
    )
    return dict(
        names=names,
        embedding_size=config.word_embed_proj_dim,
        layers=(LayerSpec(heads, Rule(heads.size**-0.5), config.ffn_dim),)
        * config.num_hidden_layers,
        activation=common.activation(config.activation_function),
        gated=False,
        biases=_ALL_BIASES if config.enable_bias else frozenset({"norm"}),
        norm_eps=1e-5,
        layer_norm=True,
        norm_weights=config.layer_norm_elementwise_affine,
        norm_after=not config.do_layer_norm_before,
        position_offset=2,
    )
