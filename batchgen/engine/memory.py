"""The memory plan: set aside what a step can need, and give the rest to the KV cache."""

from dataclasses import replace
from decimal import ROUND_UP, Context

from batchgen.engine.config import EngineConfig, offload_problem
from batchgen.models.offload import BUFFERS, Offloader
from batchgen.protocol.errors import BatchgenError
from batchgen.runner import penalties
from batchgen.runner.graphs import max_graph_tokens
from batchgen.runner.kv_cache import LayerShape
from batchgen.runner.logprobs import MIN_LOGIT_ROWS
from batchgen.scheduling.cache_layout import CacheLayout
from batchgen.scheduling.config import SchedulerConfig

_IDLE_BYTES = 2**28  # On a CPU, the most memory kept for prefixes that no request uses.
_SLACK_BYTES = 2**28  # for allocations that the estimates below leave out
_DOUBLED_STEP_DIVISOR = 7  # Steps are doubled if they then take at most 1/7 of the spare memory.
_WORKING_DIVISOR = 3  # Steps are halved while they take more than 1/3 of it.
_MAX_HALVINGS = 3  # of the step's tokens and sequences, where the user has not set them
_USEFUL_CACHE_TOKENS = 16384  # what a suggested --cpu-offload-gb leaves room for


def layer_shapes(config: EngineConfig) -> tuple[list[LayerShape], tuple[int | None, ...]]:
    """Each attention layer's part of the cache, and the window of each kind."""
    model = config.model_config
    # A plugin may put a mask of its own in a window's place, so it keeps every page.
    longest = 0 if config.attention_package else config.context
    windows = [window if window and window < longest else None for window in model.windows]
    kinds = tuple(sorted(set(windows), key=lambda window: window or 0))
    layers = zip(windows, model.caches, strict=True)
    return [LayerShape(kinds.index(own), config.backends[heads]) for own, heads in layers], kinds


def _empty_layout(config: EngineConfig) -> CacheLayout:
    shapes, windows = layer_shapes(config)
    page_bytes = [0] * len(windows)
    for shape in shapes:
        page_bytes[shape.kind] += shape.page_bytes()
    if state_size := sum(config.model_config.state_sizes):
        page_bytes.append(4 * state_size)
    return CacheLayout(
        page_size=shapes[0].backend.page_size,
        windows=windows,
        page_bytes=tuple(page_bytes),
        nbytes=0,
        idle_bytes=0,
        whole_image_tokens=config.whole_image_tokens,
    )


def _default_step(config: EngineConfig) -> tuple[int, int]:
    """The default tokens and sequences per step. Larger steps hide offloading's copies."""
    options, platform = config.options, config.platform
    usual = platform.max_num_batched_tokens * (2 if options.cpu_offload_gb else 1)
    tokens = options.max_num_batched_tokens or usual
    return tokens, min(options.max_num_seqs or platform.max_num_seqs, tokens)


def offload_remedy(config: EngineConfig, offloader: Offloader, room: int) -> str | None:
    """The flag that makes the model fit in `room` bytes, if one does.

    Layers that have not loaded yet are assumed to have the average size of those that have.
    """
    options, platform, seen = config.options, config.platform, offloader.layer_bytes
    if offload_problem(platform, config.model_config) or not any(seen):
        return None
    movable = sum(seen) * offloader.layer_count // len(seen)
    tokens, sequences = _default_step(replace(config, options=replace(options, cpu_offload_gb=1)))
    tokens = options.max_num_batched_tokens or max(1, tokens >> _MAX_HALVINGS)
    sequences = min(options.max_num_seqs or max(1, sequences >> _MAX_HALVINGS), tokens)
    working = _working_bytes(config, tokens, sequences, offloader.other_bytes + movable)
    cache_tokens = options.kv_cache_tokens or min(config.context, _USEFUL_CACHE_TOKENS)
    fixed = offloader.other_bytes + working + _empty_layout(config).bytes_for(cache_tokens)
    # Beside the buffers, a layer needs room for two more copies of itself while it loads.
    wanted = fixed + movable + (BUFFERS + 2) * max(seen) - room
    if not options.cpu_offload_gb * 2**30 < wanted <= movable:
        return None
    return f"--cpu-offload-gb {Context(prec=3, rounding=ROUND_UP).divide(wanted, 2**30):f}"


def plan_memory(
    config: EngineConfig, weight_bytes: int, active_bytes: int, offloader: Offloader
) -> SchedulerConfig:
    """Size the steps and the cache, and hold the device to that plan.

    `weight_bytes` counts only the weights that are on the device. `active_bytes` is `Model`'s.
    """
    options, platform, layout = config.options, config.platform, _empty_layout(config)
    step_tokens, sequences = _default_step(config)

    if options.kv_cache_tokens:
        nbytes = layout.bytes_for(options.kv_cache_tokens)
    else:
        spare = platform.spare_bytes(options.gpu_memory_utilization, weight_bytes)
        if config.rank_spare_bytes is not None:
            spare = min(spare, config.rank_spare_bytes)
        # A small model needs larger steps, or the GPU would wait for the host.
        is_set = options.max_num_batched_tokens or options.max_num_seqs or options.cpu_offload_gb
        if _can_record(config) and not is_set:
            doubled = 2 * step_tokens, 2 * sequences
            if _step_bytes(config, *doubled, active_bytes) <= spare // _DOUBLED_STEP_DIVISOR:
                step_tokens, sequences = doubled
        working = _working_bytes(config, step_tokens, sequences, active_bytes)
        # Beside large weights, full-size steps would leave too little cache to fill them.
        for _ in range(_MAX_HALVINGS):
            if working <= spare // _WORKING_DIVISOR:
                break
            step_tokens = options.max_num_batched_tokens or max(1, step_tokens // 2)
            sequences = min(options.max_num_seqs or max(1, sequences // 2), step_tokens)
            working = _working_bytes(config, step_tokens, sequences, active_bytes)
        if spare - working < layout.bytes_for(1):
            remedy = offload_remedy(config, offloader, spare + weight_bytes)
            raise BatchgenError(
                f"no memory is left for the KV cache: {max(spare, 0) / 1e9:.1f} GB is free "
                f"after the weights, and a step may need {working / 1e9:.1f} GB. Raise "
                "--gpu-memory-utilization, or lower --max-num-batched-tokens and --max-num-seqs."
                + (f" Or use {remedy}." if remedy else "")
                + (" Or make images smaller with --mm-processor-kwargs." * bool(config.tower_bytes))
            )
        useful = max(sequences, platform.max_num_seqs) * layout.bytes_for(config.context)
        nbytes = min(spare - working, useful)
        platform.limit_memory(spare, _step_bytes(config, step_tokens, sequences, active_bytes))

    idle_bytes = _IDLE_BYTES if platform.commits_memory_lazily else nbytes
    layout = replace(layout, nbytes=nbytes, idle_bytes=idle_bytes)
    return SchedulerConfig(
        max_num_seqs=sequences,
        max_num_batched_tokens=step_tokens,
        cache=layout,
        longest=layout.tokens if options.kv_cache_tokens else layout.longest(config.context),
        prefix_caching=options.enable_prefix_caching,
        speculates=config.batch_invariant if options.speculate is None else options.speculate,
    )


def _can_record(config: EngineConfig) -> bool:
    return config.platform.has_graphs and not config.platform.triton_problem()


def _working_bytes(config: EngineConfig, tokens: int, sequences: int, active_bytes: int) -> int:
    """An upper bound on all memory but the weights and the KV cache."""
    lasting = penalties.state_bytes(sequences, config.context, config.model_config.vocab_size)
    return lasting + _step_bytes(config, tokens, sequences, active_bytes)


def _step_bytes(config: EngineConfig, tokens: int, sequences: int, active_bytes: int) -> int:
    """An upper bound on one step's temporaries, with every activation in float32."""
    model = config.model_config
    queries, _, size = model.head_shapes[0]
    # float32 logits, a raw copy for logprobs, and a 16-bit source.
    logits = 10 * max(sequences, MIN_LOGIT_ROWS) * model.vocab_size
    if not _can_record(config):
        return tokens * model.token_bytes + logits + config.tower_bytes + _SLACK_BYTES
    from batchgen_kernels.attention_work import MAX_SPANS  # It imports Triton.

    spans = MAX_SPANS * queries * (size + 16) * 4  # the softmax states of long contexts
    # Graphs have working memory of their own.
    in_graphs = min(tokens, max_graph_tokens(tokens, active_bytes, config.ops.dtype))
    activations = (tokens + in_graphs) * model.token_bytes + config.tower_bytes
    return activations + 2 * spans + logits + 4 * _SLACK_BYTES
