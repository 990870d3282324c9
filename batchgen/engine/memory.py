"""The memory plan: set aside what a step can need, and give the rest to the cache."""

import math

from batchgen.attention.contract import GRAPH_TOKENS
from batchgen.engine.engine import Limits
from batchgen.engine.reporter import LEAST_SLICE
from batchgen.engine.setup import Setup
from batchgen.errors import BatchgenError
from batchgen.models.contract import Outline

_IDLE_BYTES = 2**28  # what a CPU spends on prefixes that no running request uses
_SLACK_BYTES = 2**28
_MOST_HALVINGS = 3  # of the limits that the user has not set


def cache_shapes(setup: Setup, pages: int) -> list[tuple[int, ...]]:
    page_size = setup.attention.page_size
    return [(2, pages, heads.keys, page_size, heads.size) for heads in setup.outline.caches]


def plan_memory(setup: Setup, weight_bytes: int) -> Limits:
    options, platform, page_size = setup.options, setup.platform, setup.attention.page_size
    step_tokens = options.max_num_batched_tokens or platform.max_num_batched_tokens
    sequences = min(options.max_num_seqs or platform.max_num_seqs, step_tokens)
    page_bytes = sum(map(math.prod, cache_shapes(setup, 1))) * setup.ops.dtype.itemsize

    if options.kv_cache_tokens:
        pages = math.ceil(options.kv_cache_tokens / page_size)
    else:
        spare = platform.spare_bytes(options.gpu_memory_utilization, weight_bytes)
        graphs = platform.has_graphs and not platform.triton_problem()
        working = _working_bytes(setup.outline, step_tokens, sequences, graphs)
        # Beside large weights, full-size steps would leave too little cache to fill them.
        for _ in range(_MOST_HALVINGS):
            if working <= spare // 3:
                break
            step_tokens = options.max_num_batched_tokens or max(1, step_tokens // 2)
            sequences = min(options.max_num_seqs or max(1, sequences // 2), step_tokens)
            working = _working_bytes(setup.outline, step_tokens, sequences, graphs)
        if spare - working < page_bytes:
            raise BatchgenError(
                f"no memory is left for the KV cache: {max(spare, 0) / 1e9:.1f} GB is free "
                f"after the weights, and a step may need {working / 1e9:.1f} GB. Raise "
                "--gpu-memory-utilization, or lower --max-num-batched-tokens and --max-num-seqs."
            )
        useful = max(sequences, platform.max_num_seqs) * math.ceil(setup.context / page_size)
        pages = min((spare - working) // page_bytes, useful)

    return Limits(
        context=setup.context,
        sequences=sequences,
        step_tokens=step_tokens,
        pages=pages,
        idle_pages=_IDLE_BYTES // page_bytes if platform.commits_memory_lazily else pages,
        prefix_caching=options.enable_prefix_caching,
    )


def _working_bytes(outline: Outline, tokens: int, sequences: int, graphs: bool) -> int:
    """An upper bound, with every activation in float32."""
    (queries, _, size), token = outline.head_shapes[0], outline.token_bytes
    # Logits, a raw copy for logprobs, the penalties' counts, and a 16-bit source.
    logits = 14 * max(sequences, LEAST_SLICE) * outline.vocabulary
    if not graphs:
        return tokens * token + logits + _SLACK_BYTES
    from batchgen_kernels.attention_work import MAX_SPANS  # It imports Triton.

    spans = MAX_SPANS * queries * size * 4  # the softmax states of long contexts
    return (tokens + min(tokens, GRAPH_TOKENS)) * token + 2 * spans + logits + 4 * _SLACK_BYTES
