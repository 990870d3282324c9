"""Load the weights, allocate the cache, and say what was decided."""

import logging
import time
from collections.abc import Callable
from typing import cast

import torch

from batchgen.config import UNNAMED
from batchgen.engine.engine import Engine
from batchgen.engine.invariance_probe import ProbedOps, attention_variation, is_tested
from batchgen.engine.memory import cache_shapes, plan_memory
from batchgen.engine.reporter import Reporter
from batchgen.engine.runner import Runner
from batchgen.engine.sampler import Sampler
from batchgen.engine.setup import Setup
from batchgen.errors import BatchgenError, brief
from batchgen.models.contract import Loading, Model
from batchgen.models.lora import Lora
from batchgen.models.lora_files import Adapter, read_adapter
from batchgen.ops.contract import Ops
from batchgen.platforms.base import dtype_name
from batchgen.platforms.host_memory import GrowthWatch, exhausted
from batchgen.platforms.threads import thread_count, using_threads

log = logging.getLogger("batchgen")


def read_adapters(setup: Setup) -> list[Adapter]:
    """They are small, and most refusals need only them, so they are read before the model."""
    options = setup.options
    if options.lora and setup.outline.route:
        raise BatchgenError(
            f"--lora needs one of batchgen's own model families, and {options.model} runs through "
            "transformers' code. Merge the adapter into it with peft's merge_and_unload."
        )
    return [read_adapter(setup.adapter_files[source]) for source in options.lora.values()]


def start_engine(
    setup: Setup, adapters: list[Adapter], vocabulary: int, on_layer: Callable[[int, int], None]
) -> Engine:
    """Only tokens below `vocabulary` are sampled. `on_layer(done, total)` reports progress."""
    options, platform, ops = setup.options, setup.platform, setup.ops
    log.info("Model: %s in %s on %s", options.model, dtype_name(ops.dtype), platform.describe())
    if setup.outline.route:
        log.info("Code: %s", setup.outline.route)
    if adapters:
        log.info("Adapters: %s", _adapters_in_use(options.lora))
    log.info("Attention: %s (%s)", setup.choice.backend, setup.choice.reason)

    probes = setup.varies is None and not is_tested(platform)
    with platform.active(), using_threads(thread_count()):
        loading_ops = cast(Ops, ProbedOps(ops)) if probes else ops
        model = _load(setup, loading_ops, adapters, on_layer)
        limits = plan_memory(setup, model.nbytes)
        shapes = cache_shapes(setup, limits.pages)
        try:
            caches = [torch.empty(s, dtype=ops.dtype, device=platform.device) for s in shapes]
        except RuntimeError as error:
            raise BatchgenError(
                f"cannot allocate the KV cache: lower --kv-cache-tokens. {brief(error)}"
            ) from None
        if probes and (why := loading_ops.varies or _attention_variation(setup, caches)):
            setup.withdraw_promise(why)
        sampler = Sampler(platform, ops, vocabulary)
        runner = Runner(
            platform,
            model,
            setup.outline.width,
            setup.attention,
            sampler,
            Reporter(platform, ops, model, limits.sequences),
            caches,
            limits.sequences,
            setup.uses_graphs,
        )

    engine = Engine(runner, limits)
    log.info("Same bytes in any batch: %s", _promise(setup))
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
    log.debug("%s, CUDA graphs %s", limits, "on" if setup.uses_graphs else "off")
    return engine


def _load(
    setup: Setup, ops: Ops, adapters: list[Adapter], on_layer: Callable[[int, int], None]
) -> Model:
    device, began = setup.platform.device, time.perf_counter()
    dummy = setup.options.load_format == "dummy"
    tuning = Lora(adapters, ops, device) if adapters else None
    watch = GrowthWatch()

    def loaded(done: int, total: int) -> None:
        if done < total:
            watch.check()
        on_layer(done, total)

    try:
        model = setup.outline.load(Loading(ops, device, dummy, tuning, loaded))
    except (MemoryError, RuntimeError) as error:
        if not (whose := exhausted(error, device)):
            raise
        narrower = "--dtype bfloat16, " if setup.ops.dtype == torch.float32 else ""
        raise BatchgenError(
            f"the weights do not fit in the free memory of {whose}: free some, or try "
            f"{narrower}another --device or a smaller model"
        ) from None
    log.info(
        "Weights: %.2f GB, %s in %.1f s; linear layers: %s",
        model.nbytes / 1e9,
        "made at random" if dummy else "loaded",
        time.perf_counter() - began,
        "PyTorch" if setup.outline.route else setup.ops.describe(),
    )
    return model


def _attention_variation(setup: Setup, caches: list[torch.Tensor]) -> str | None:
    features = setup.outline.features
    for heads, cache in dict(zip(setup.outline.caches, caches, strict=True)).items():
        if why := attention_variation(setup.ops, setup.attention, heads, cache, features):
            return why
    return None


def _adapters_in_use(lora: dict[str, str]) -> str:
    named = ", ".join(f"{name} ({source})" for name, source in lora.items() if name != UNNAMED)
    usual = lora.get(UNNAMED, "the base model")
    return f"{named}; {usual} for requests with no lora field" if named else f"{usual} for all"


def _promise(setup: Setup) -> str:
    if setup.varies is None:
        return "yes"
    if setup.ops.dtype == torch.float32 or setup.options.deterministic or setup.outline.varies:
        return f"no, {setup.varies}"
    return "no, that needs --dtype float32 or --deterministic"
