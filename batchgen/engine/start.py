"""Load the weights, allocate the cache, and say what was decided."""

import logging
import time
from collections.abc import Callable

import torch

from batchgen.engine.engine import Engine
from batchgen.engine.memory import cache_shapes, plan_memory
from batchgen.engine.runner import Runner
from batchgen.engine.sampler import Sampler
from batchgen.engine.setup import Setup, dtype_name
from batchgen.errors import BatchgenError, brief
from batchgen.models.contract import Loading, Model

log = logging.getLogger("batchgen")


def start_engine(setup: Setup, vocabulary: int, on_layer: Callable[[int, int], None]) -> Engine:
    """Only tokens below `vocabulary` are sampled. `on_layer(done, total)` reports progress."""
    options, platform, ops = setup.options, setup.platform, setup.ops
    log.info("Model: %s in %s on %s", options.model, dtype_name(ops.dtype), platform.describe())
    if setup.outline.route:
        log.info("Code: %s", setup.outline.route)
    log.info("Attention: %s (%s)", setup.choice.backend, setup.choice.reason)
    log.info("Same bytes in any batch: %s", _promise(setup))

    with platform.active():
        model = _load(setup, on_layer)
        limits = plan_memory(setup, model.nbytes)
        shapes = cache_shapes(setup, limits.pages)
        try:
            caches = [torch.empty(s, dtype=ops.dtype, device=platform.device) for s in shapes]
        except RuntimeError as error:
            raise BatchgenError(
                f"cannot allocate the KV cache: lower --kv-cache-tokens. {brief(error)}"
            ) from None
        graphs = platform.has_graphs and not options.enforce_eager and not platform.triton_problem()
        graphs &= setup.outline.replayable
        sampler = Sampler(platform, ops, vocabulary)
        runner = Runner(
            platform,
            model,
            setup.outline.width,
            setup.attention,
            sampler,
            caches,
            limits.sequences,
            graphs,
        )

    engine = Engine(runner, limits)
    log.info(
        "KV cache: %s%s tokens, %.2f GB",
        "grows to " if platform.commits_memory_lazily else "",
        f"{engine.cache_tokens:,}",
        sum(cache.nbytes for cache in caches) / 1e9,
    )
    log.info(
        "Concurrency: up to %s requests; the cache holds %.1f of the full %s tokens",
        f"{limits.sequences:,}",
        engine.cache_tokens / limits.context,
        f"{limits.context:,}",
    )
    log.debug("%s, CUDA graphs %s", limits, "on" if graphs else "off")
    return engine


def _load(setup: Setup, on_layer: Callable[[int, int], None]) -> Model:
    device, began = setup.platform.device, time.perf_counter()
    dummy = setup.options.load_format == "dummy"
    try:
        model = setup.outline.load(Loading(setup.ops, device, dummy, None, on_layer))
    except torch.OutOfMemoryError:
        raise BatchgenError(f"the weights do not fit in the free memory of {device}") from None
    log.info(
        "Weights: %.2f GB, %s in %.1f s; linear layers: %s",
        model.nbytes / 1e9,
        "made at random" if dummy else "loaded",
        time.perf_counter() - began,
        "PyTorch" if setup.outline.route else setup.ops.describe(),
    )
    return model


def _promise(setup: Setup) -> str:
    if setup.varies is None:
        return "yes"
    if setup.ops.dtype == torch.float32 or setup.options.deterministic or setup.outline.varies:
        return f"no, {setup.varies}"
    return "no, that needs --dtype float32 or --deterministic"
