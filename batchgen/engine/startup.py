"""Load the weights, allocate the cache, and say what was decided."""

import contextlib
import logging
import time
from array import array
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, cast

import torch

from batchgen.engine import draft_loader
from batchgen.engine.config import EngineConfig, offload_problem
from batchgen.engine.core import EngineCore
from batchgen.engine.encoder_core import EncoderCore, EncoderLimits
from batchgen.engine.interface import Stats
from batchgen.engine.invariance_probe import ProbedOps, attention_variation, is_tested
from batchgen.engine.memory import layer_shapes, offload_remedy, plan_memory
from batchgen.engine.tokenizer_loader import load_tokenizer
from batchgen.frontend.input_processor import InputProcessor
from batchgen.frontend.pooling import PoolingInputProcessor
from batchgen.models.base import LoadContext, Model
from batchgen.models.encoder import Encoder
from batchgen.models.generation_config import read_generation_config
from batchgen.models.lora.adapter import Adapter, read_adapter, refuse_other_template
from batchgen.models.lora.layers import LoraManager
from batchgen.models.offload import Offloader
from batchgen.models.pooling.dense import load_dense
from batchgen.models.quantization.config import ACTIVATIONS, CACHE
from batchgen.ops.interface import Ops
from batchgen.platforms.base import dtype_name
from batchgen.platforms.cpu import thread_count, using_threads
from batchgen.platforms.host_memory import GrowthWatch, exhausted
from batchgen.protocol.core import CoreRequest, Task
from batchgen.protocol.errors import BatchgenError, UsageError, brief
from batchgen.protocol.options import UNNAMED, flag_name
from batchgen.protocol.pooling import PoolingSpec
from batchgen.protocol.sampling_params import SamplingParams, given
from batchgen.runner.draft_model import DraftingRunner
from batchgen.runner.graphs import Graphs, max_graph_tokens
from batchgen.runner.kv_cache import KVCache
from batchgen.runner.logprobs import LogprobsProcessor
from batchgen.runner.model_runner import ModelRunner
from batchgen.runner.pooler import Pooler, PoolingRunner
from batchgen.runner.sampler import Sampler

if TYPE_CHECKING:
    from batchgen.engine.leader import Followers
    from batchgen.platforms.rank_group import RankGroup

log = logging.getLogger("batchgen")

# An encoder is small and its steps have no graph, so on a GPU they must be large to hide the host.
_ENCODER_STEP_FACTOR = 4


def read_adapters(config: EngineConfig) -> list[Adapter]:
    """Read the LoRA adapters before the model, so that a bad one is refused quickly."""
    options = config.options
    if options.lora and config.model_config.uses_transformers:
        raise BatchgenError(
            f"--lora needs one of batchgen's own model families, and {options.model} runs through "
            "transformers' code. Merge the adapter into it with peft's merge_and_unload."
        )
    if not options.chat_template:
        for files in config.adapter_files.values():
            refuse_other_template(files, config.tokenizer_files)
    return [read_adapter(config.adapter_files[source]) for source in options.lora.values()]


def make_input_processor(config: EngineConfig, flags: SamplingParams) -> InputProcessor:
    if pooling := config.model_config.pooling:
        if names := given(flags).keys() - {"return_token_ids"}:
            raise UsageError(
                f"{flag_name(min(names))} is only for models that generate: use `batchgen "
                f"{pooling.command}` for {config.options.model}"
            )
        return PoolingInputProcessor(
            config.options, flags, config.model_config, config.context, load_tokenizer(config)
        )
    model, generation = config.model_config, read_generation_config(config.files)
    return InputProcessor(
        config.options, flags, model, config.context, load_tokenizer(config), generation
    )


def start_core(
    config: EngineConfig,
    adapters: list[Adapter],
    inputs: InputProcessor,
    stats: Stats,
    on_layer: Callable[[int, int], None],
) -> EngineCore | EncoderCore:
    """`on_layer(done, total)` reports progress."""
    _log_model(config)
    if config.draft:
        draft_loader.require_same_vocabulary(config.draft, inputs)
    if not config.rank_devices:
        return _start_core(config, adapters, inputs, stats, on_layer, None)
    from batchgen.engine.leader import Followers

    def loaded(done: int, total: int) -> None:
        followers.check()
        on_layer(done, total)

    followers = Followers(config)
    with followers.guarded():
        followers.start(adapters)
        return _start_core(config, adapters, inputs, stats, loaded, followers)


def _start_core(
    config: EngineConfig,
    adapters: list[Adapter],
    inputs: InputProcessor,
    stats: Stats,
    on_layer: Callable[[int, int], None],
    followers: "Followers | None",
) -> EngineCore | EncoderCore:
    options, platform, ops = config.options, config.platform, config.ops
    group = followers.group if followers else None
    is_trusted = config.runs_cpu_kernels or is_tested(platform)
    probes = config.batch_invariant and not is_trusted
    with platform.active(), using_threads(thread_count()):
        loading_ops = cast(Ops, ProbedOps(ops)) if probes else ops
        offloader = Offloader(platform, int(options.cpu_offload_gb * 2**30))
        model = load_model(config, loading_ops, adapters, offloader, on_layer, group)
        pooling = config.model_config.pooling
        pooler = _load_pooler(config, pooling, loading_ops) if pooling else None
        if pooler and isinstance(model, Encoder):
            if probes and loading_ops.variance_reason:
                config.mark_batch_dependent(loading_ops.variance_reason)
            _log_guarantees(config)
            return EncoderCore(platform, model, pooler, _encoder_limits(config), stats)
        if config.uses_graphs and (why := model.replay_problem(platform, config.context)):
            log.debug("Graphs: off, since %s", why)
            config.uses_graphs = False
        weight_bytes, draft = model.nbytes - offloader.saved_bytes, None
        if options.draft_model:
            draft = draft_loader.load_draft_model(config, model, weight_bytes)
            config.draft_bytes = draft.nbytes
        if followers:
            model = followers.join(model, weight_bytes + config.draft_bytes)
        limits = plan_memory(
            config, weight_bytes + config.draft_bytes, model.active_bytes, offloader
        )
        kv_cache = make_cache(config, limits.cache.nbytes)
        kv_cache.divide(limits.cache.divide().tolist())
        if probes and (why := loading_ops.variance_reason or _attention_variation(config)):
            config.mark_batch_dependent(why)
            limits = replace(limits, speculates=bool(options.speculate))
        sampler = Sampler(
            platform, ops, inputs.grammars, inputs.vocabulary, limits.max_num_seqs, config.context
        )
        graphs = None
        if config.uses_graphs:
            step_tokens = limits.max_num_batched_tokens
            graph_tokens = max_graph_tokens(step_tokens, model.active_bytes, ops.dtype)
            graphs = Graphs(platform, model.active_bytes, ops.dtype, graph_tokens)
        runner = (PoolingRunner if pooler else DraftingRunner if draft else ModelRunner)(
            platform,
            model,
            config.model_config.hidden_size,
            sampler,
            LogprobsProcessor(platform, ops, model, limits.max_num_seqs),
            kv_cache,
            limits.max_num_seqs,
            graphs,
        )
        if pooler and isinstance(runner, PoolingRunner):
            runner.set_pooler(pooler)
        if draft and isinstance(runner, DraftingRunner):
            limits = draft_loader.attach(draft, runner, limits, config)

    engine = (followers.lead if followers else EngineCore)(
        runner, limits, stats, inputs.stop_filter
    )
    if config.uses_graphs and not pooler:
        _warm_up(EngineCore(runner, limits, Stats(), inputs.stop_filter))
    _log_guarantees(config)
    log.debug(
        "KV cache: %s%s tokens, %.2f GB",
        "grows to " if platform.commits_memory_lazily else "",
        f"{limits.cache.tokens:,}",
        kv_cache.nbytes / 1e9,
    )
    log.debug(
        "Concurrency: up to %s requests; the cache holds %.1f of the full %s tokens",
        f"{limits.max_num_seqs:,}",
        kv_cache.nbytes / limits.cache.bytes_of(limits.cache.least(config.context)),
        f"{config.context:,}",
    )
    log.debug("%s, CUDA graphs %s", limits, "on" if config.uses_graphs else "off")
    return engine


def make_cache(config: EngineConfig, nbytes: int) -> KVCache:
    shapes, _ = layer_shapes(config)
    try:
        return KVCache(config.platform, config.ops, shapes, config.model_config.state_sizes, nbytes)
    except RuntimeError as error:
        raise BatchgenError(
            f"cannot allocate the KV cache: lower --kv-cache-tokens. {brief(error)}"
        ) from None


def _load_pooler(config: EngineConfig, spec: PoolingSpec, ops: Ops) -> Pooler:
    device, dummy = config.platform.device, config.options.load_format == "dummy"
    dense = [load_dense(layer, config.files, ops, device, dummy) for layer in spec.dense]
    return Pooler(config.platform, spec.mode, dense)


def _encoder_limits(config: EngineConfig) -> EncoderLimits:
    options, platform = config.options, config.platform
    factor = _ENCODER_STEP_FACTOR if platform.has_graphs else 1
    return EncoderLimits(
        options.max_num_seqs or platform.max_num_seqs,
        options.max_num_batched_tokens or factor * platform.max_num_batched_tokens,
    )


def _log_model(config: EngineConfig) -> None:
    """Say what runs, and everything about it that can change the results."""
    options, model = config.options, config.model_config
    dtype = dtype_name(config.ops.dtype)
    log.info("Model: %s in %s on %s", options.model, dtype, config.platform.describe())
    if devices := config.rank_devices:
        log.info("Ranks: %s, on %s", len(devices), ", ".join(dict.fromkeys(map(str, devices))))
    if model.uses_transformers:
        log.info("Code: %s", model.implementation)
    if (pooling := model.pooling) and not pooling.labels:
        log.info("Pooling: %s, %snormalised", pooling.mode, "" if pooling.normalize else "not ")
    if model.quantization:
        honoured = [ACTIVATIONS] * config.ops.fp8_activations + [CACHE] * config.fp8_cache
        log.info("Quantised: %s", model.quantization.describe(honoured))
    if config.ops.fp8_activations:
        log.info(
            "Activations: FP8 in FP8 layers, with each token's own scales. For exact products, "
            "pass --dtype %s",
            dtype,
        )
    if options.load_format == "dummy":
        log.info("Weights: random, so the outputs mean nothing")
    if options.lora:
        log.info("Adapters: %s", _adapters_in_use(options.lora))
    if config.platform.built_in_kind == "cpu":
        problem = config.platform.cpu_kernels_problem()
        log.info("Kernels: %s", f"PyTorch's, since {problem}" if problem else config.ops.describe())
    log.info("Attention: %s (%s)", config.choice.backend, config.choice.reason)


def load_model(
    config: EngineConfig,
    ops: Ops,
    adapters: list[Adapter],
    offloader: Offloader,
    on_layer: Callable[[int, int], None],
    group: "RankGroup | None",
) -> Model:
    device, began = config.platform.device, time.perf_counter()
    dummy = config.options.load_format == "dummy"
    lora = LoraManager(adapters, ops, device) if adapters else None
    watch = GrowthWatch()

    def loaded(done: int, total: int) -> None:
        if done < total:
            watch.check()
        on_layer(done, total)

    model = place = None
    try:
        loading = LoadContext(ops, device, dummy, lora, loaded, offloader, group, config.fp8_cache)
        model = config.model_config.load(loading)
    except (MemoryError, RuntimeError) as error:
        if not (place := exhausted(error, device)):
            raise
    if model is None:  # Outside `except`, the traceback no longer holds the loaded weights.
        raise _out_of_memory(config, offloader, str(place))
    log.debug(
        "Weights: %.2f GB, %s in %.1f s; linear layers: %s",
        model.nbytes / 1e9,
        "made at random" if dummy else "loaded",
        time.perf_counter() - began,
        "PyTorch" if config.model_config.uses_transformers else config.ops.describe(),
    )
    if offloader.host_bytes:
        log.info("Offloaded: %.2f GB of weights, to host memory", offloader.host_bytes / 1e9)
    return model


def _out_of_memory(config: EngineConfig, offloader: Offloader, place: str) -> BatchgenError:
    options, platform, remedy = config.options, config.platform, None
    offloader.release()
    if place != "the host" and not offload_problem(platform, config.model_config):
        with contextlib.suppress(BatchgenError):  # Not every platform can measure its memory.
            room = platform.spare_bytes(options.gpu_memory_utilization, 0)
            remedy = offload_remedy(config, offloader, room)
    remedies = [remedy] if remedy else []
    if config.ops.dtype == torch.float32:
        remedies.append("--dtype bfloat16")
    return BatchgenError(
        f"the weights do not fit in the free memory of {place}: free some, or try "
        f"{', '.join([*remedies, 'another --device'])} or a smaller model"
    )


def _warm_up(engine: EngineCore) -> None:
    """Run one tiny request, so that the job's rate and time estimate exclude start-up costs.

    A process's first step takes a second longer, as Triton and cuBLAS start and kernels load.
    """
    engine.add(0, [CoreRequest(Task.GENERATE, array("i", [0, 0]), max_tokens=2)])
    while not engine.step():
        pass


def _attention_variation(config: EngineConfig) -> str | None:
    for backend in config.backends.values():
        if why := attention_variation(config.ops, backend, config.model_config.features):
            return why
    return None


def _adapters_in_use(lora: dict[str, str]) -> str:
    named = ", ".join(f"{name} ({source})" for name, source in lora.items() if name != UNNAMED)
    usual = lora.get(UNNAMED, "the base model")
    return f"{named}; {usual} for requests with no lora field" if named else f"{usual} for all"


def _log_guarantees(config: EngineConfig) -> None:
    log.info("Same bytes in any batch: %s", _invariance_summary(config))
    if config.platform.built_in_kind == "cpu":
        log.info("Same bytes on any CPU: %s", _portability_summary(config))


def _portability_summary(config: EngineConfig) -> str:
    """Whether every CPU gives the same bits. That needs our C kernels for all the arithmetic."""
    model = config.model_config
    obstacles = [
        (not config.ops.same_on_any_processor, "that needs batchgen's CPU kernels"),
        (model.uses_transformers, "this model runs through transformers' code"),
        (model.pooling is not None, "embeddings and classifiers use some of PyTorch's arithmetic"),
        (not config.runs_cpu_kernels, "that needs --attention-backend cpu"),
        (config.ops.dtype != torch.float32, "that needs --dtype float32"),
        (config.options.load_format == "dummy", "random weights differ between processors"),
    ]
    if why := next((reason for applies, reason in obstacles if applies), None):
        return f"no, {why}"
    return "yes" if model.image_problem else "yes, but not for requests with images"


def _invariance_summary(config: EngineConfig) -> str:
    if config.batch_invariant:
        return "yes"
    was_tried = config.ops.dtype == torch.float32 or config.choice.backend == "triton"
    if was_tried or config.model_config.uses_transformers:
        return f"no, {config.variance_reason}"
    return "no, that needs --dtype float32 or --deterministic"
