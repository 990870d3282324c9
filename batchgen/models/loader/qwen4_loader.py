"""Load what Qwen4 adds to a decoder: hyper-connections, indexers and n-gram embeddings."""

import itertools
import logging
import mmap
from typing import cast

import numpy as np
import torch

from batchgen.attention.sparse_heads import SparseHeads
from batchgen.models.decoder import Decoder
from batchgen.models.layers import Attention
from batchgen.models.loader.checkpoint import (
    RandomCheckpoint,
    StoredCheckpoint,
    require_floats,
)
from batchgen.models.loader.weights import Weights
from batchgen.models.lora.layers import PackedModules
from batchgen.models.ngram_embedding import NgramEmbedding
from batchgen.models.quantization.formats import FP8
from batchgen.models.sparse_attention import Indexer, SparseAttention
from batchgen.models.spec import NgramSpec, StreamShape
from batchgen.models.stream_decoder import StreamDecoder
from batchgen.models.streams import HyperConnection
from batchgen.ops.interface import HeadNorms, Norm
from batchgen.platforms import host_memory
from batchgen.protocol.errors import BatchgenError

log = logging.getLogger("batchgen")

_OUTPUT_UNIT = 16  # Matrix kernels are fastest on rows of aligned length.
_RANDOM_ROWS = 2**16  # A random table repeats so many. Drawing all of its rows would take minutes.


def with_streams(decoder: Decoder, weights: Weights) -> StreamDecoder:
    """Complete a decoder whose layers have loaded. Start-up takes those to be of like sizes."""
    spec = weights.spec
    final_connection = load_connection(weights, spec.names.final_norm, is_final=True)
    ngrams = {
        2 * index: _ngram_embedding(weights, index, layer.ngrams)
        for index, layer in enumerate(spec.layers)
        if layer.ngrams
    }
    decoder.nbytes = weights.nbytes
    return StreamDecoder(**vars(decoder), ngrams=ngrams, final_connection=final_connection)


def load_connection(weights: Weights, home: str, is_final: bool = False) -> HyperConnection:
    count, rank = cast(StreamShape, weights.spec.streams)
    width = weights.spec.residual_size
    outputs = {f"{home}.input_mix_weight_down": rank}
    if not is_final:
        outputs[f"{home}.block_inject_weight"] = count
    used = sum(outputs.values())
    padded = torch.arange(used + -used % _OUTPUT_UNIT, device="cpu") % used
    return HyperConnection(
        norm=_stream_norm(weights, f"{home}.hc_norm", divisor=count),
        down=weights.linear(PackedModules([*outputs], [*outputs.values()], width, padded)),
        rank=rank,
        shares=used - rank,
        up=weights.linear(PackedModules([f"{home}.input_mix_weight_up"], [width], rank)),
    )


def _stream_norm(weights: Weights, name: str, divisor: int = 1) -> Norm:
    spec = weights.spec
    stored = weights.exact_vector(name + ".weight", spec.residual_size)
    weight = (stored + spec.norm_offset) / divisor
    return Norm(weight.view(-1, spec.hidden_size), None, spec.norm_eps, centres=False)


def with_indexer(
    weights: Weights, index: int, heads: SparseHeads, attention: Attention
) -> SparseAttention:
    spec, home, size = weights.spec, f"layers.{index}.self_attn.indexer", heads.index_size

    def norm(name: str) -> HeadNorms:
        return HeadNorms(weights.norm(f"{home}.{name}", size).weight, None, spec.norm_eps, False)

    outputs = (heads.index_heads + 1) * size
    qk_proj = PackedModules([f"{home}.index_qk_proj"], [outputs], spec.hidden_size)
    indexer = Indexer(
        heads=heads,
        qk_proj=weights.linear(qk_proj),
        query_norm=norm("q_layernorm"),
        key_norm=norm("k_layernorm"),
        state_index=spec.first_window_state(index),
    )
    return SparseAttention(attention=attention, indexer=indexer)


def _ngram_embedding(weights: Weights, index: int, ngrams: NgramSpec) -> NgramEmbedding:
    spec, checkpoint, home = weights.spec, weights.checkpoint, f"layers.{index}.ple"
    width, device = spec.residual_size, checkpoint.device
    room = _room_for_table(weights)
    if isinstance(checkpoint, RandomCheckpoint):
        is_quantized = weights.matrices.is_quantized
        hashing, table, scale = _random_table(checkpoint, ngrams, is_quantized, room)
    else:
        hashing, table, scale = _stored_table(checkpoint, f"{home}.ple_embedding", ngrams, room)
    log.info("N-gram table: %.2f GB, in host memory", table.nbytes / 1e9)

    multipliers, sizes, offsets = (numbers.to(device) for numbers in hashing)
    projections = [f"{home}.key_proj", f"{home}.value_proj"]
    key_value_proj = PackedModules(projections, [width, spec.hidden_size], ngrams.size)
    conv_weight = weights.exact_vector(f"{home}.conv1d.weight", width, 1, ngrams.conv_width)
    return NgramEmbedding(
        spec=ngrams,
        multipliers=multipliers,
        head_sizes=sizes.view(-1, ngrams.heads),
        head_offsets=offsets.view(-1, ngrams.heads),
        table=weights.ops.host_table(table, device),
        table_scale=scale,
        key_value_proj=weights.linear(key_value_proj),
        key_norm=_stream_norm(weights, f"{home}.norm_key"),
        query_norm=_stream_norm(weights, f"{home}.norm_query"),
        conv_norm=_stream_norm(weights, f"{home}.norm_conv"),
        conv_weight=conv_weight[:, 0].T.contiguous(),
        state_index=spec.first_window_state(index),
    )


def _room_for_table(weights: Weights) -> int:
    """Each rank makes a copy at the same time, so all look at the host's memory before any does."""
    if not weights.split:
        return host_memory.room()
    group = weights.split.group
    return group.minimum(host_memory.room()) // group.size


def _stored_table(
    checkpoint: StoredCheckpoint, home: str, ngrams: NgramSpec, room: int
) -> tuple[list[torch.Tensor], torch.Tensor, float]:
    """The multipliers, sizes and offsets of the hashes; the table; and its scale."""
    module = f"{home}.ngram_embedding"
    shards = (f"{module}.shard_{number}.weight" for number in itertools.count())
    names = [*itertools.takewhile(checkpoint.has, shards)] or [f"{module}.weight"]
    dtype, scale = checkpoint.peek(names[0]).dtype, 1.0
    if dtype == FP8:
        scale = checkpoint.take(f"{module}.weight_scale", 1).item()
    else:
        require_floats(names[0], checkpoint.peek(names[0]))

    lengths = [len(checkpoint.peek(name)) for name in names]
    table = _empty_table(sum(lengths), ngrams, dtype, room)
    for name, rows in zip(names, table.split(lengths), strict=True):
        checkpoint.take_into(name, rows)

    multipliers = checkpoint.take(f"{home}.layer_multipliers", ngrams.longest, dtype=torch.int64)
    sizes, offsets = (
        checkpoint.take(f"{home}.ngram_heads_{name}", ngrams.all_heads, dtype=torch.int64)
        for name in ("vocab_sizes", "offsets")
    )
    if not ((sizes > 0) & (offsets >= 0) & (sizes <= len(table) - offsets)).all():
        raise BatchgenError(
            f"{module} has {len(table):,} rows, and its heads' sizes and offsets reach beyond "
            "them: is one of its shards missing?"
        )
    return [multipliers, sizes, offsets], table, scale


def _random_table(
    checkpoint: RandomCheckpoint, ngrams: NgramSpec, is_quantized: bool, room: int
) -> tuple[list[torch.Tensor], torch.Tensor, float]:
    dtype = FP8 if is_quantized else checkpoint.dtype
    table = _empty_table(ngrams.all_heads * ngrams.head_rows, ngrams, dtype, room)
    drawn = checkpoint.take("ngram_embedding.weight", _RANDOM_ROWS, table.shape[1]).cpu().to(dtype)
    for rows in table.split(_RANDOM_ROWS):
        rows.copy_(drawn[: len(rows)])
    generator = torch.Generator().manual_seed(0)
    multipliers = torch.randint(2**40, (ngrams.longest,), generator=generator, device="cpu") | 1
    sizes = multipliers.new_full((ngrams.all_heads,), ngrams.head_rows)
    return [multipliers, sizes, sizes.cumsum(0) - sizes], table, 1.0


def _empty_table(rows: int, ngrams: NgramSpec, dtype: torch.dtype, room: int) -> torch.Tensor:
    width = ngrams.size // ngrams.all_heads
    if (needed := rows * width * dtype.itemsize) > room:
        raise BatchgenError(
            f"the n-gram table needs {needed / 1e9:,.1f} GB of the host's memory, and "
            f"{room / 1e9:,.1f} GB is free for each copy"
        )
    # NumPy asks for huge pages. A GPU locks whole pages, so the table shares none of its own.
    memory = np.empty(needed + 2 * mmap.PAGESIZE, np.uint8)
    start = -memory.ctypes.data % mmap.PAGESIZE
    return torch.from_numpy(memory[start : start + needed]).view(dtype).view(rows, width)
