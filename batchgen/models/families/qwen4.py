"""Qwen4: Qwen3.5's layers, with residual streams, sparse attention and n-gram embeddings."""

from batchgen.attention.backend import Backend, Rule
from batchgen.attention.sparse_heads import SparseHeads
from batchgen.models.families import common, hybrid
from batchgen.models.families.common import Config, Description, Unsupported
from batchgen.models.spec import LayerSpec, NgramSpec, StreamShape

_NAMES = hybrid.QWEN_NAMES._replace(
    attention_norm="layers.{}.attn_hyper_connection",
    mlp_norm="layers.{}.mlp_hyper_connection",
    final_norm="hyper_connection_mixer",
)


def qwen4(config: Config) -> Description:
    dense = dict(intermediate_size=config.intermediate_size)
    return _like_qwen4(config, [dense] * config.num_hidden_layers)


def qwen4_moe(config: Config) -> Description:
    experts = hybrid.qwen_experts(config, config.norm_topk_prob)
    numbers = range(1, config.num_hidden_layers + 1)
    ngrams = [_ngrams(config) if number in config.ple_layer_ids else None for number in numbers]
    return _like_qwen4(config, [experts | dict(ngrams=own) for own in ngrams])


def _like_qwen4(config: Config, layers: list[Description]) -> Description:
    """`layers` has each layer's fields, other than those of its attention or recurrent block."""
    common.require(config, "hidden_act", "silu")
    if "indexed_attention" not in config.layer_types:
        raise Unsupported("a model with no attention layer is not supported")
    rope = common.rope(config, config.head_dim, partial=True)  # On text, its three axes are one.
    mixers = {
        "indexed_attention": LayerSpec(_heads(config), Rule(config.head_dim**-0.5), rope=rope),
        "linear_attention": LayerSpec(recurrent=hybrid.delta_net(config)),
    }
    kinds = zip(config.layer_types, layers, strict=True)
    return common.contexts(config) | dict(
        names=_NAMES,
        layers=tuple(mixers[kind]._replace(**fields) for kind, fields in kinds),
        streams=StreamShape(config.hc_count, config.hc_lowrank),
        activation="silu",
        gated=True,
        gated_attention=True,
        sigmoid_recurrent_gate=config.output_gate_type == "sigmoid",
        biases=common.attention_biases(config),
        norm_eps=config.rms_norm_eps,
        norm_offset=1,
    )


def _heads(config: Config) -> SparseHeads:
    ratio = config.indexer_compress_ratio
    if ratio is None:
        raise Unsupported("attention with no indexer is not supported")
    if Backend.page_size % ratio:
        raise Unsupported(f"indexer_compress_ratio must divide {Backend.page_size}")
    return SparseHeads(
        config.num_attention_heads,
        config.num_key_value_heads,
        config.head_dim,
        index_heads=config.indexer_n_heads,
        index_size=config.indexer_head_dim,
        budget=config.indexer_budget,
        ratio=ratio,
    )


def _ngrams(config: Config) -> NgramSpec:
    ends = config.eos_token_id
    return NgramSpec(
        longest=config.ngram_size,
        heads=config.heads_per_ngram,
        size=config.ple_embed_dim,
        head_rows=config.ngram_vocab_size_base,
        conv_width=config.ple_conv_kernel_size,
        end_token=ends[0] if isinstance(ends, list) else ends,
    )
