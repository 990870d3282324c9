"""The least time that a workload could take: its arithmetic, and then its reading of memory.

In float32 a linear layer counts as two 16-bit products, and attention as three. A shared prefix is
computed once, and attending to it costs arithmetic only. So does attending to a prompt in all but
one of its `n` samples. Each decoding step reads the experts that its tokens choose at random, and
reads their recurrent matrices, which only some steps write. An indexer's scoring is left out.
"""

import math
from collections import Counter
from typing import NamedTuple

import numpy as np
import torch
import transformers

from batchgen.attention.backend import Heads
from batchgen.attention.latent_heads import LatentHeads
from batchgen.attention.sparse import SparseShape
from batchgen.bench.workloads import BenchRequest, Workload
from batchgen.models.loader.files import ModelFiles
from batchgen.models.registry import read_model_config
from batchgen.ops.recurrent import MAX_PENDING_UPDATES, TILE_TOKENS

_FLOPS = 800e12  # of both cards, on 16-bit operands
# What a kernel reaches: 92% of the published rate.
BYTES_A_SECOND = {"H100 80GB HBM3": 3.1e12, "H200": 4.44e12}
_QUANTISED_BYTES = {"fp8": 1, "gptq": 0.5, "mxfp4": 0.5}  # of a weight


class _WeightCounts(NamedTuple):
    dense: int  # of the linear layers that every token takes
    head: int
    experts: int
    expert_share: float  # that one token takes
    bytes_each: float


def roofline_seconds(
    folder: str,
    workload: Workload,
    items: list[BenchRequest],
    dtype: str,
    card: str,
    fp8_activations: bool = False,
    fp8_cache: bool = False,
) -> float:
    """`folder` has the model's config, and `card` is a key of `BYTES_A_SECOND`."""
    model, weights = read_model_config(ModelFiles(folder)), _count_weights(folder)
    own = np.array([len(item.prompt["prompt_token_ids"]) for item in items])
    own -= workload.prefix_tokens
    samples = np.array([item.params.get("n", 1) for item in items])
    decoded = np.array([item.params["max_tokens"] - 1 for item in items])  # in each sample
    is_scored = np.array(["prompt_logprobs" in item.params for item in items])

    tokens = workload.prefixes * workload.prefix_tokens + (own + samples * decoded).sum()
    logits = (samples * (decoded + 1) + is_scored * (own - 1)).sum()
    active = weights.dense + weights.expert_share * weights.experts
    if fp8_activations:  # FP8 tensor cores have twice the rate. The head stays in 16 bits.
        active /= 2
    linear = 2 * (float(tokens) * active + float(logits) * weights.head)

    attention = cache_numbers = 0.0
    for (heads, window), layers in Counter(zip(model.caches, model.windows, strict=True)).items():
        reach = heads.budget if isinstance(heads, SparseShape) else window or math.inf
        pairs, keys_read = _attended(workload, own, samples, decoded, reach)
        attention += layers * 2 * pairs * heads.queries * (heads.size + heads.value_size)
        cache_numbers += layers * keys_read * _cached_numbers(heads)

    running = (samples * (np.arange(decoded.max())[:, None] < decoded)).sum(1)  # in each step
    experts_read = (1 - (1 - weights.expert_share) ** running).sum() * weights.experts
    layer_specs = model.spec.layers if model.spec else ()
    matrices = sum(layer.recurrent.window_start for layer in layer_specs if layer.recurrent)
    if dtype == "bfloat16":  # Only a tile's last token reads all 4 bytes, and it writes them.
        state_bytes = matrices * (2 + (2 + 4) / TILE_TOKENS)
    else:
        state_bytes = matrices * (4 + 4 / (1 + MAX_PENDING_UPDATES))
    moved = experts_read * weights.bytes_each + state_bytes * running.sum()
    if dtype == "float32":
        flops, moved = 2 * linear + 3 * attention, moved + 4 * cache_numbers
    else:
        flops, moved = linear + attention, moved + (1 if fp8_cache else 2) * cache_numbers
    return float(flops / _FLOPS + moved / BYTES_A_SECOND[card])


def _attended(
    workload: Workload, own: np.ndarray, samples: np.ndarray, decoded: np.ndarray, reach: float
) -> tuple[float, float]:
    """The pairs of a query and a key that cost arithmetic, and the keys that cost reading."""

    def pairs_up_to(length: np.ndarray | int) -> np.ndarray:
        near = np.minimum(length, reach)
        return np.asarray(near * (length - near / 2))

    prefix, most = workload.prefix_tokens, samples * np.maximum(decoded, 1) * reach
    in_prefixes = workload.prefixes * pairs_up_to(prefix)
    in_prompts = pairs_up_to(prefix + own) - pairs_up_to(prefix)
    read = np.minimum(decoded * (own + samples * (decoded + 1) / 2), most)
    shared = np.minimum(decoded * (samples * prefix + (samples - 1) * own), most - read)
    return float(in_prefixes + (in_prompts + shared).sum()), float(read.sum())


def _cached_numbers(heads: Heads) -> int:
    return heads.size if isinstance(heads, LatentHeads) else 2 * heads.keys * heads.size


def _count_weights(folder: str) -> _WeightCounts:
    whole = transformers.AutoConfig.from_pretrained(folder)
    config = whole.get_text_config()
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config)
    dense = experts = 0
    share = 0.0
    for name, weight in model.named_parameters():
        if ".experts." in name and weight.ndim == 3:
            chosen = getattr(config, "num_experts_per_tok", None) or config.top_k_experts
            experts, share = experts + weight.numel(), chosen / len(weight)
        elif weight.ndim == 2 and "embed" not in name:
            dense += weight.numel()
    method = getattr(whole, "quantization_config", {}).get("quant_method", "")
    head = config.vocab_size * config.hidden_size
    return _WeightCounts(dense, head, experts, share, _QUANTISED_BYTES.get(method, 2))
