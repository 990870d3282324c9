"""Load the weights, allocate the cache, and say what was decided."""

import logging
import time
from collections.abc import Callable

import torch

from batchgen.engine.engine import Engine
from batchgen.engine.memory import cache_shape, plan_memory
from batchgen.engine.runner import Runner
from batchgen.engine.sampler import Sampler
from batchgen.engine.setup import Setup, dtype_name
from batchgen.errors import BatchgenError, brief
from batchgen.models.checkpoint import Checkpoint, RandomCheckpoint, StoredCheckpoint
from batchgen.models.decoder import Decoder
from batchgen.models.loader import load_decoder

log = logging.getLogger("batchgen")


def start_engine(setup: Setup, vocabulary: int, on_layer: Callable[[int, int], None]) -> Engine:
    """Only tokens below `vocabulary` are sampled. `on_layer(done, total)` reports progress."""
    options, platform, ops = setup.options, setup.platform, setup.ops
    log.info("Model: %s in %s on %s", options.model, dtype_name(ops.dtype), platform.describe())
    log.info("Attention: %s (%s)", setup.choice.backend, setup.choice.reason)
    log.info("Same bytes in any batch: %s", _promise(setup))

    with platform.active():
        decoder = _load(setup, on_layer)
        limits = plan_memory(setup, decoder.nbytes)
        shape = cache_shape(setup, limits.pages)
        try:
            cache = torch.empty(shape, dtype=ops.dtype, device=platform.device)
        except RuntimeError as error:
            raise BatchgenError(
                f"cannot allocate the KV cache: lower --kv-cache-tokens. {brief(error)}"
            ) from None
        graphs = platform.has_graphs and not options.enforce_eager and not platform.triton_problem()
        sampler = Sampler(platform, ops, vocabulary)
        runner = Runner(
            platform, decoder, setup.attention, sampler, cache, limits.sequences, graphs
        )

    engine = Engine(runner, limits)
    log.info(
        "KV cache: %s%s tokens, %.2f GB",
        "grows to " if platform.commits_memory_lazily else "",
        f"{engine.cache_tokens:,}",
        cache.nbytes / 1e9,
    )
    log.info(
        "Concurrency: up to %s requests; the cache holds %.1f of the full %s tokens",
        f"{limits.sequences:,}",
        engine.cache_tokens / limits.context,
        f"{limits.context:,}",
    )
    log.debug("%s, CUDA graphs %s", limits, "on" if graphs else "off")
    return engine


def _load(setup: Setup, on_layer: Callable[[int, int], None]) -> Decoder:
    spec, device, began = setup.spec, setup.platform.device, time.perf_counter()
    dummy = setup.options.load_format == "dummy"
    checkpoint: Checkpoint = (
        RandomCheckpoint(spec.stored_dtype, device)
        if dummy
        else StoredCheckpoint(setup.files, spec.names.base, device)
    )
    try:
        decoder = load_decoder(spec, checkpoint, setup.ops, on_layer)
    except torch.OutOfMemoryError:
        raise BatchgenError(f"the weights do not fit in the free memory of {device}") from None
    log.info(
        "Weights: %.2f GB, %s in %.1f s; linear layers: %s",
        decoder.nbytes / 1e9,
        "made at random" if dummy else "loaded",
        time.perf_counter() - began,
        setup.ops.describe(),
    )
    return decoder


def _promise(setup: Setup) -> str:
    if setup.varies is None:
        return "yes"
    if setup.ops.dtype == torch.float32 or setup.options.deterministic:
        return f"no, {setup.varies}"
    return "no, that needs --dtype float32 or --deterministic"
