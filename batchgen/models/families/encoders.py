"""The BERT-like families, whose tokens see the whole text."""

from collections.abc import Callable
from typing import NamedTuple

from batchgen.attention.backend import Heads, Rule
from batchgen.models.families import common
from batchgen.models.families.common import Config, Description
from batchgen.models.spec import LayerSpec, Names
from batchgen.protocol.pooling import DenseSpec, PoolingMode

_MAX_HEAD_SIZE = 128  # that the attention kernel has shared memory for


class EncoderFamily(NamedTuple):
    """What an encoder has beyond a `Spec`. A rule's window is how far a token sees each way."""

    description: Description
    head: tuple[DenseSpec, ...]  # of its sequence classifier
    head_pooling: PoolingMode = "cls"
    embedding_norm: str = "embeddings.LayerNorm"
    token_types: int = 0
    padding_token: int | None = None  # If set, positions follow this number and skip this token.
    relative_bias: str | None = None


def _bert_names(base: str, **changes: object) -> Names:
    layer = "encoder.layer.{}."
    names = dict(
        bases=(base,),
        embeddings=("embeddings.word_embeddings",),
        positions="embeddings.position_embeddings",
        qkv=tuple(f"{layer}attention.self.{part}" for part in ("query", "key", "value")),
        o_proj=layer + "attention.output.dense",
        attention_norm=layer + "attention.output.LayerNorm",
        mlp_in=(layer + "intermediate.dense",),
        mlp_out=layer + "output.dense",
        mlp_norm=layer + "output.LayerNorm",
        final_norm="",
        # The heads for pretraining and for other tasks
        unused=("pooler.", "cls.", "lm_head.", "vocab_", "classifier.", "pre_classifier."),
    )
    return Names(**names | changes)  # type: ignore[arg-type]


def _heads(config: Config) -> Heads:
    count = config.num_attention_heads
    if (size := config.hidden_size // count) > _MAX_HEAD_SIZE:
        raise common.Unsupported(f"its heads have a size of {size}, over {_MAX_HEAD_SIZE}")
    return Heads(count, count, size)


def _like_bert(config: Config, names: Names, inner: int, function: str, eps: float) -> Description:
    common.require(config, "position_embedding_type", "absolute", None)
    return dict(
        names=names,
        layers=(LayerSpec(_heads(config), intermediate_size=inner),) * config.num_hidden_layers,
        activation=common.activation(function),
        gated=False,
        biases=frozenset({"qkv", "o_proj", "mlp", "norm"}),
        norm_eps=eps,
        norm_after=True,
    )


def _head(config: Config, dense: str, function: str, last: str) -> tuple[DenseSpec, DenseSpec]:
    size = config.hidden_size
    return DenseSpec(dense, size, size, function), DenseSpec(last, size, config.num_labels)


def bert(config: Config, names: Names | None = None) -> EncoderFamily:
    settings = config.intermediate_size, config.hidden_act, config.layer_norm_eps
    return EncoderFamily(
        _like_bert(config, names or _bert_names("bert."), *settings),
        _head(config, "pooler.dense", "tanh", "classifier"),
        token_types=getattr(config, "type_vocab_size", 0),
    )


def roberta(
    config: Config, names: Names | None = None, padding: int | None = None
) -> EncoderFamily:
    plain, padding = bert(config, names or _bert_names("roberta.")), padding or config.pad_token_id
    offset = padding + 1
    positions = dict(context=config.max_position_embeddings - offset, position_offset=offset)
    return plain._replace(
        description=plain.description | positions,
        head=_head(config, "classifier.dense", "tanh", "classifier.out_proj"),
        padding_token=padding,
    )


def mpnet(config: Config) -> EncoderFamily:
    common.require(config, "relative_attention_num_buckets", 32)
    attention = "encoder.layer.{}.attention."
    names = _bert_names(
        "mpnet.",
        qkv=tuple(f"{attention}attn.{part}" for part in "qkv"),
        o_proj=attention + "attn.o",
        attention_norm=attention + "LayerNorm",
    )
    plain = roberta(config, names, padding=1)  # whatever the config says, as in transformers
    return plain._replace(token_types=0, relative_bias="encoder.relative_attention_bias")


def distilbert(config: Config) -> EncoderFamily:
    layer = "transformer.layer.{}."
    names = _bert_names(
        "distilbert.",
        qkv=tuple(f"{layer}attention.{part}_lin" for part in "qkv"),
        o_proj=layer + "attention.out_lin",
        attention_norm=layer + "sa_layer_norm",
        mlp_in=(layer + "ffn.lin1",),
        mlp_out=layer + "ffn.lin2",
        mlp_norm=layer + "output_layer_norm",
    )
    return EncoderFamily(
        _like_bert(config, names, config.hidden_dim, config.activation, eps=1e-12),
        _head(config, "pre_classifier", "relu", "classifier"),
    )


def modernbert(config: Config) -> EncoderFamily:
    heads, layer = _heads(config), "layers.{}."
    names = Names(
        bases=("model.",),
        embeddings=("embeddings.tok_embeddings",),
        attention_norm=layer + "attn_norm",
        qkv=(layer + "attn.Wqkv",),
        o_proj=layer + "attn.Wo",
        mlp_norm=layer + "mlp_norm",
        mlp_in=(layer + "mlp.Wi",),
        mlp_out=layer + "mlp.Wo",
        final_norm="final_norm",
        unused=("head.", "decoder.", "classifier."),
    )
    ropes = {kind: common.rope(config, heads.size, kind) for kind in set(config.layer_types)}
    layers = tuple(
        LayerSpec(heads, Rule(heads.size**-0.5, window), config.intermediate_size, ropes[kind])
        for kind, window in zip(config.layer_types, common.windows(config), strict=True)
    )
    biases = {name for name in ("mlp", "norm") if getattr(config, f"{name}_bias")}
    description = dict(
        names=names,
        layers=layers,
        activation=common.activation(config.hidden_activation),
        gated=True,
        biases=common.attention_biases(config) | biases,
        norm_eps=config.norm_eps,
    )
    function = common.activation(config.classifier_activation)
    dense, last = _head(config, "head.dense", function, "classifier")
    norm = "head.norm", config.norm_eps, config.norm_bias
    head = dense._replace(has_bias=config.classifier_bias, norm=norm), last
    return EncoderFamily(description, head, config.classifier_pooling, "embeddings.norm")


ENCODERS: dict[str, Callable[[Config], EncoderFamily]] = {
    "bert": bert,
    "roberta": roberta,
    "xlm-roberta": roberta,
    "distilbert": distilbert,
    "mpnet": mpnet,
    "modernbert": modernbert,
}
