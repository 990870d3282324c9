"""Assemble an encoder from a spec and a checkpoint."""

import math
from collections.abc import Sequence

import torch

from batchgen.models.base import LoadContext
from batchgen.models.encoder import Encoder, EncoderLayer
from batchgen.models.families.encoders import EncoderFamily
from batchgen.models.loader.checkpoint import Checkpoint, RandomCheckpoint, StoredCheckpoint
from batchgen.models.loader.files import ModelFiles
from batchgen.models.loader.weights import Weights
from batchgen.models.lora.layers import PackedModules
from batchgen.models.spec import Spec
from batchgen.ops.interface import Linear, Norm

_BUFFERS = (".position_ids", ".token_type_ids")
# MPNet has this many biases for each direction. Half are for single distances, and the rest for
# ranges that grow up to `_MAX_DISTANCE`.
_BUCKETS, _MAX_DISTANCE = 16, 128


def load_encoder(
    spec: Spec, family: EncoderFamily, files: ModelFiles, loading: LoadContext
) -> Encoder:
    names, device, size = spec.names, loading.device, spec.hidden_size
    checkpoint: Checkpoint = (
        RandomCheckpoint(spec.stored_dtype, device)
        if loading.dummy
        else StoredCheckpoint(files, names.bases, names.unused, device, _BUFFERS, may_score=True)
    )
    weights = Weights(spec, checkpoint, loading.ops, None, None)

    def linear(kind: str, parts: Sequence[str], index: int, outputs: int) -> Linear:
        named = [part.format(index) for part in parts]
        modules = PackedModules(named, [outputs // len(parts)] * len(parts), size)
        return weights.linear(modules, biased=kind in spec.biases)

    norms, layers = iter(_norms(weights, family.embedding_norm)), []
    for index, layer in enumerate(spec.layers):
        mlp_in = [name.format(index) for name in names.mlp_in]
        layers.append(
            EncoderLayer(
                input_norm=next(norms),
                qkv_proj=linear("qkv", names.qkv, index, 3 * size),
                rope=layer.rope,
                window=layer.rule.window,
                o_proj=linear("o_proj", [names.o_proj], index, size),
                mlp_norm=next(norms),
                mlp=weights.mlp(mlp_in, names.mlp_out.format(index), layer.intermediate_size),
            )
        )
        loading.on_layer(index + 1, len(spec.layers))

    heads, types, positions, bias = spec.caches[0].queries, None, None, None
    if family.token_types:
        types = weights.table("embeddings.token_type_embeddings", family.token_types, size)
    if names.positions:
        positions = weights.table(names.positions, spec.context + spec.position_offset, size)
    if family.relative_bias:
        by_bucket = weights.exact_vector(family.relative_bias + ".weight", 2 * _BUCKETS, heads)
        bias = by_bucket[_relative_buckets().to(device)].T.contiguous()
    tokens = weights.table(names.embeddings[0], spec.vocab_size, size)
    checkpoint.finish()
    return Encoder(
        ops=loading.ops,
        heads=heads,
        embed_tokens=tokens,
        embed_types=types,
        embed_positions=positions,
        padding_token=family.padding_token,
        frequencies={one.rope: one.rope.frequencies.to(device) for one in spec.layers if one.rope},
        relative_bias=bias,
        layers=layers,
        final_norm=next(norms),
        nbytes=weights.nbytes,
    )


def _norms(weights: Weights, embedding_norm: str) -> list[Norm]:
    """The norm that makes each block's input, in order, and then the final one."""
    spec, names = weights.spec, weights.spec.names
    own = [
        name.format(index)
        for index in range(len(spec.layers))
        for name in (names.attention_norm, names.mlp_norm)
    ]
    # ModernBERT's first layer has no norm of its own, since it follows the embedding's.
    *inner, final = own if spec.norm_after else [*own[1:], names.final_norm]
    return [
        weights.norm(embedding_norm, spec.hidden_size, replaces=True),
        *(weights.norm(name, spec.hidden_size, spec.norm_after) for name in inner),
        weights.norm(final, spec.hidden_size, replaces=True),
    ]


def _relative_buckets() -> torch.Tensor:
    """MPNet's bucket for each offset of a key from its query, up to `_MAX_DISTANCE` each way."""
    offsets = torch.arange(-_MAX_DISTANCE, _MAX_DISTANCE + 1, device="cpu")
    distances, exact = offsets.abs(), _BUCKETS // 2
    # This is in float32 as in training, since some distances lie on the edge of a bucket.
    ranged = (distances.float() / exact).log() / math.log(_MAX_DISTANCE / exact) * exact
    buckets = distances.where(distances < exact, exact + ranged.long().clamp(0, exact - 1))
    return buckets + _BUCKETS * (offsets > 0)
