"""Assemble a decoder from a spec and a checkpoint: its tables, and each layer's blocks."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from batchgen.attention.backend import Heads
from batchgen.attention.sparse_heads import SparseHeads
from batchgen.models.base import LoadContext
from batchgen.models.decoder import Decoder, PerLayerEmbeddings, Sublayer, Table
from batchgen.models.layers import MLP, Attention, Block, PerLayerInput
from batchgen.models.loader.checkpoint import Checkpoint, RandomCheckpoint, StoredCheckpoint
from batchgen.models.loader.files import ModelFiles
from batchgen.models.loader.latent_loader import load_latent_attention
from batchgen.models.loader.moe_loader import load_mlp_and_moe, load_moe
from batchgen.models.loader.qwen4_loader import load_connection, with_indexer, with_streams
from batchgen.models.loader.recurrent_loader import load_recurrent
from batchgen.models.loader.weights import Weights
from batchgen.models.lora.layers import PackedModules
from batchgen.models.quantization.cache_scales import CACHE_TENSORS, take_cache_scales
from batchgen.models.quantization.config import CACHE, Quantization
from batchgen.models.quantization.formats import IGNORED_TENSORS
from batchgen.models.spec import Spec
from batchgen.ops.interface import CacheScales, HeadNorms, Linear
from batchgen.ops.quantized import Matrix


def load_decoder(
    spec: Spec, files: ModelFiles, quantization: Quantization | None, loading: LoadContext
) -> Decoder:
    names, device = spec.names, loading.device
    ignored = IGNORED_TENSORS if quantization else ()
    # Scales that were made for another kind of cache, such as integers, are of no use.
    is_foreign = quantization and CACHE in quantization.ignored and not quantization.fp8_cache
    if reads_scales := loading.fp8_cache and not is_foreign:
        ignored = tuple(end for end in ignored if end not in CACHE_TENSORS)
    unused = names.unused if spec.generates else (*names.unused, *names.heads, "score.")
    checkpoint: Checkpoint = (
        RandomCheckpoint(spec.stored_dtype, device)
        if loading.dummy
        else StoredCheckpoint(files, names.bases, unused, device, ignored, not spec.generates)
    )
    split = None
    if loading.group:
        from batchgen.models.split import Split

        split = Split(loading.group)
    weights = Weights(spec, checkpoint, loading.ops, loading.lora, quantization, split)
    embedding, head = _embedding_and_head(weights)
    per_layer_embeddings = _per_layer_embeddings(weights) if spec.per_layer_input_size else None
    positions = project_in = project_out = None
    if names.positions:
        rows = spec.context + spec.position_offset
        positions = weights.table(names.positions, rows, spec.hidden_size)[spec.position_offset :]
    if names.projections:
        inward, outward = names.projections
        wide, narrow = spec.hidden_size, spec.embedding_size
        project_in = weights.linear(PackedModules([inward], [wide], narrow), tunable=False)
        project_out = weights.linear(PackedModules([outward], [narrow], wide), tunable=False)

    cache_scales = _cache_scales(weights) if reads_scales else {}
    sublayers: list[Sublayer] = []
    offloader = loading.offloader
    for index in range(len(spec.layers)):
        first, weights.movable = len(sublayers), []
        sublayers += LayerLoader(weights, index, cache_scales.get(index)).sublayers()
        own = range(first, len(sublayers))
        offloader.add(weights.movable, own, len(spec.layers), weights.nbytes)
        loading.on_layer(index + 1, len(spec.layers))
    offloader.finish()
    if spec.norm_after:  # A norm after one block is a norm before the next.
        *norms, final_norm = [None, *(sublayer.norm for sublayer in sublayers)]
        sublayers = [
            sublayer._replace(norm=norm) for sublayer, norm in zip(sublayers, norms, strict=True)
        ]
    elif spec.streams:
        final_norm = None
    else:
        final_norm = weights.norm(names.final_norm, spec.hidden_size, replaces=True)

    ropes = {layer.rope for layer in spec.layers if layer.rope}
    portable = loading.ops.same_on_any_processor
    decoder = Decoder(
        spec=spec,
        ops=loading.ops,
        embed_tokens=embedding,
        embed_positions=positions,
        per_layer_embeddings=per_layer_embeddings,
        frequencies={
            rope: (rope.portable_frequencies if portable else rope.frequencies).to(device)
            for rope in ropes
        },
        project_in=project_in,
        sublayers=sublayers,
        final_norm=final_norm,
        project_out=project_out,
        lm_head=head,
        lora=loading.lora,
        offloader=offloader,
        nbytes=weights.nbytes,
    )
    if spec.streams:
        decoder = with_streams(decoder, weights)
    checkpoint.finish()
    if loading.lora:
        loading.lora.finish(names.unused)
    return decoder


def _embedding_and_head(weights: Weights) -> tuple[Table, Linear | None]:
    """Tied embeddings may be stored under either name. If both are stored, both are used."""
    spec, matrices = weights.spec, weights.matrices
    head_name = next(filter(matrices.has, spec.names.heads), spec.names.heads[0])
    both = [weights.stored(spec.names.embeddings), head_name]
    tokens, width, split = spec.vocab_size, spec.embedding_size, weights.split
    if not spec.generates:
        return weights.token_table(both[0], width), None
    own = split.own(tokens) if split else None
    weight: Matrix
    if spec.tied and not all(map(matrices.has, both)):
        weight = embedding = weights.table(weights.stored(both), tokens, width, own)
    else:
        embedding = weights.table(both[0], tokens, width, own)
        weight = matrices.take(both[1], tokens, width, own)
    head = weights.ops.linear(weight, None, split.share(tokens) if split else None)
    if getattr(head, "weight", None) is not embedding:
        weights.nbytes += head.nbytes
    if split:
        return split.table(embedding, tokens), split.linear(weights.ops, head, None, tokens)
    return embedding, head


def _per_layer_embeddings(weights: Weights) -> PerLayerEmbeddings:
    spec = weights.spec
    together = len(spec.layers) * spec.per_layer_input_size
    return PerLayerEmbeddings(
        weights.token_table("embed_tokens_per_layer", together),
        weights.linear(PackedModules(["per_layer_model_projection"], [together], spec.hidden_size)),
        weights.norm("per_layer_projection_norm", spec.per_layer_input_size),
    )


def _cache_scales(weights: Weights) -> dict[int, CacheScales | None]:
    """By layer, for this rank's key heads. A layer that reads another's cache has its scales."""
    spec, checkpoint, split = weights.spec, weights.checkpoint, weights.split
    found: dict[int, CacheScales | None] = {}
    for index, layer in enumerate(spec.layers):
        if layer.heads and isinstance(checkpoint, StoredCheckpoint):
            module = spec.names.o_proj.format(index).rpartition(".")[0]
            scales = take_cache_scales(checkpoint, module, layer.heads.keys)
            if layer.reads is not None:
                found[index] = found.get(layer.reads)
            elif scales is not None:
                own = scales[:, split.own(layer.heads.keys)] if split else scales
                found[index] = own[0].clone(), own[1].clone()
    return found


class LayerLoader:
    def __init__(
        self, weights: Weights, index: int, cache_scales: CacheScales | None = None
    ) -> None:
        self._weights, self._index, self._cache_scales = weights, index, cache_scales
        self._spec, self._names = weights.spec, weights.spec.names
        self._layer = weights.spec.layers[index]

    def sublayers(self) -> list[Sublayer]:
        spec, names = self._spec, self._names
        after, sublayers = names.update_norms or (None, None), []
        if mixer := self._mixer():
            sublayers.append(self._sublayer(names.attention_norm, mixer, after[0]))
        if feed_forward := self._feed_forward():
            before = None if spec.experts_apart else names.mlp_norm
            sublayers.append(self._sublayer(before, feed_forward, after[1], spec.parallel))
        if spec.per_layer_input_size:
            norm = "layers.{}.post_per_layer_input_norm"
            sublayers.append(self._sublayer(None, self._layer_input(), norm))
        if names.layer_factor:
            factor = self._weights.checkpoint.take(names.layer_factor.format(self._index), 1)
            sublayers[-1] = sublayers[-1]._replace(factor=factor.item())
        return sublayers

    def _sublayer(
        self, before: str | None, block: Block, after: str | None, parallel: bool = False
    ) -> Sublayer:
        spec, load = self._spec, self._weights.norm
        if spec.streams and before:
            connection = load_connection(self._weights, before.format(self._index))
            return Sublayer(None, block, connection=connection)
        norm, update_norm = (
            load(name.format(self._index), spec.hidden_size, spec.norm_after) if name else None
            for name in (before, after)
        )
        return Sublayer(norm, block, update_norm, parallel=parallel)

    def _mixer(self) -> Block | None:
        if self._layer.recurrent:
            return load_recurrent(self._weights, self._index, self._layer.recurrent)
        if self._layer.latent:
            return load_latent_attention(self._weights, self._index, self._layer.latent)
        if isinstance(heads := self._layer.heads, SparseHeads):
            return with_indexer(self._weights, self._index, heads, self._attention(heads))
        return self._attention(self._layer.heads) if self._layer.heads else None

    def _attention(self, heads: Heads) -> Attention:
        spec, names, layer = self._spec, self._names, self._layer
        queries, keys, size = heads
        writes = layer.reads is None
        rule = replace(layer.rule, cache_scales=self._cache_scales)
        parts, outputs, order = names.qkv, [queries * size, keys * size, keys * size], None
        if layer.values_from_keys:
            parts = (parts[0], parts[1], parts[1])
        if not writes:
            parts, outputs = parts[:1], outputs[:1]
        elif len(parts) == 1:
            outputs = [sum(outputs)]
        if names.qkv_by_head:
            order = (
                torch.arange(outputs[0], device="cpu").view(-1, 3, size).transpose(0, 1).flatten()
            )
        if spec.gated_attention:  # Each query is stored with its gate. We put the gates last.
            outputs[0] *= 2
            rows = torch.arange(sum(outputs), device="cpu")
            own, gates = rows[: outputs[0]].view(queries, 2, size).unbind(1)
            order = torch.cat([own.flatten(), rows[outputs[0] :], gates.flatten()])
        runs = [(queries, size), *[(keys, size)] * 2 * writes]
        runs += [(queries, size)] * spec.gated_attention
        split = self._weights.split
        own_queries = split.own(queries) if split else range(queries)
        if names.sinks:
            sinks = self._weights.vector(names.sinks.format(self._index), queries)
            rule = replace(rule, sinks=(sinks[own_queries] if split else sinks).float())

        source = self._index if layer.reads is None else layer.reads
        writers = [other for other in spec.layers[:source] if other.heads and other.reads is None]
        return Attention(
            qkv_proj=self._linear("qkv", parts, outputs, spec.hidden_size, order, runs),
            qk_norms=self._head_norms(heads, writes),
            rope=layer.rope,
            rule=rule,
            cache_index=len(writers),
            writes_cache=writes,
            gates=len(own_queries) * size if spec.gated_attention else 0,
            o_proj=self._weights.out_proj(
                names.o_proj.format(self._index), queries * size, "o_proj" in spec.biases
            ),
        )

    def _head_norms(self, heads: Heads, writes: bool) -> HeadNorms | None:
        if not self._names.query_key_norms:
            return None
        query, key = self._names.query_key_norms
        return HeadNorms(
            self._weights.norm(query.format(self._index), heads.size).weight,
            self._weights.norm(key.format(self._index), heads.size).weight if writes else None,
            self._spec.norm_eps,
            self._spec.norm_values,
            heads.group if self._weights.split else 0,
        )

    def _feed_forward(self) -> Block | None:
        moe, size = self._layer.moe, self._layer.intermediate_size
        if moe is None:
            return self._mlp() if size else None
        if self._spec.experts_apart:
            return load_mlp_and_moe(self._weights, self._index, moe, self._mlp())
        return load_moe(self._weights, self._index, moe, size)

    def _mlp(self) -> MLP:
        names = (*self._names.mlp_in, self._names.mlp_out)
        *inputs, output = (name.format(self._index) for name in names)
        return self._weights.mlp(inputs, output, self._layer.intermediate_size)

    def _layer_input(self) -> PerLayerInput:
        spec, inner = self._spec, self._spec.per_layer_input_size
        return PerLayerInput(
            per_layer_input_gate=self._linear(
                "mlp", ["layers.{}.per_layer_input_gate"], [inner], spec.hidden_size
            ),
            activation=spec.activation,
            layer_index=self._index,
            per_layer_projection=self._linear(
                "mlp", ["layers.{}.per_layer_projection"], [spec.hidden_size], inner
            ),
        )

    def _linear(
        self,
        kind: str,
        names: Sequence[str],
        outputs: list[int],
        inputs: int,
        order: torch.Tensor | None = None,
        runs: Sequence[tuple[int, int]] = (),
    ) -> Linear:
        parts = PackedModules([name.format(self._index) for name in names], outputs, inputs, order)
        return self._weights.linear(parts, biased=kind in self._spec.biases, runs=runs)
