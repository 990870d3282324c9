"""The least time that a workload could take on an H100 SXM."""

from batchgen.bench.workloads import SHAPES, Item, Workload

_BYTES_A_SECOND = 3.1e12
_FLOPS = 800e12  # on 16-bit operands


def roofline_seconds(workload: Workload, items: list[Item], dtype: str) -> float:
    """Linear layers, attention arithmetic and reading the cache, one after another.

    In float32 a linear layer counts as two 16-bit products, and attention as three. A shared
    prefix is computed once, and attending to it costs arithmetic only.
    """
    shape, prefix = SHAPES[workload.model], workload.prefix_tokens
    layers, width = shape["num_hidden_layers"], shape["hidden_size"]
    query_width = shape["num_attention_heads"] * shape["head_dim"]
    key_width = shape["num_key_value_heads"] * shape["head_dim"]
    layer_weights = width * (2 * (query_width + key_width) + 3 * shape["intermediate_size"])

    tokens: float = workload.prefixes * prefix
    pairs, keys_read, sampled = tokens * prefix / 2, 0.0, 0
    for item in items:
        own, decoded = len(item.prompt["prompt_token_ids"]) - prefix, item.output_tokens - 1
        tokens += own + decoded
        pairs += own * own / 2 + (own + decoded) * prefix
        keys_read += decoded * (own + item.output_tokens / 2)
        sampled += item.output_tokens

    linear = 2 * (tokens * layers * layer_weights + sampled * width * shape["vocab_size"])
    attention = 4 * pairs * layers * query_width
    cache_elements = 2 * keys_read * layers * key_width
    if dtype == "float32":
        return float((2 * linear + 3 * attention) / _FLOPS + 4 * cache_elements / _BYTES_A_SECOND)
    return float((linear + attention) / _FLOPS + 2 * cache_elements / _BYTES_A_SECOND)
