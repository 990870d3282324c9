"""Every decision that can be made, and every refusal, before weights are loaded."""

import logging
import os
from dataclasses import dataclass, replace

import torch

from batchgen.attention import selector
from batchgen.attention.backend import Backend, Heads, SpecialHeads
from batchgen.attention.cpu_backend import CpuBackend
from batchgen.attention.flash_versions import flash_class
from batchgen.attention.flashinfer_backend import FlashInferBackend
from batchgen.attention.probe import backend_plugins, probe_backends
from batchgen.attention.sdpa_backend import SdpaBackend
from batchgen.engine.fp8 import uses_fp8_activations, uses_fp8_cache
from batchgen.models.base import ModelConfig
from batchgen.models.loader.files import ModelFiles
from batchgen.models.loader.source import resolve_model
from batchgen.models.lora.adapter import adapter_files
from batchgen.models.pooling.config import read_any_config
from batchgen.models.prediction_head import require_prediction_head
from batchgen.ops.cpu_ops import CpuOps
from batchgen.ops.interface import Ops
from batchgen.ops.torch_ops import TorchOps
from batchgen.platforms.base import Platform, adjusted, dtype_name
from batchgen.platforms.registry import platform_for
from batchgen.protocol.errors import BatchgenError
from batchgen.protocol.options import FLASHINFER, PREDICTION_HEAD, RANK_GPUS_VARIABLE, Options

log = logging.getLogger("batchgen")


@dataclass(kw_only=True)
class EngineConfig:
    options: Options
    files: ModelFiles
    tokenizer_files: ModelFiles
    adapter_files: dict[str, ModelFiles]  # by folder or hub name
    model_is_adapter: bool  # whether `--model` named the adapter, and `options` now has its base
    model_config: ModelConfig
    context: int
    platform: Platform
    ops: Ops
    choice: selector.BackendChoice
    backends: dict[Heads, Backend]  # one for each shape of heads in the model
    attention_package: str | None  # the plugin that it came from
    uses_graphs: bool
    fp8_cache: bool = False
    rank_devices: tuple[torch.device, ...] = ()  # one for each rank, if the model is split
    rank_spare_bytes: int | None = None  # the least memory that any rank has beside its weights
    draft: "EngineConfig | None" = None  # the draft model's, unless that is the prediction head
    draft_bytes: int = 0  # its weights and its cache, once it is loaded
    tower_bytes: int = 0  # a vision tower's working memory, once one is loaded
    whole_image_tokens: int = 0  # see `CacheLayout`
    variance_reason: str | None = None  # why results may depend on the batch, for messages

    @property
    def batch_invariant(self) -> bool:
        """Whether a request gives the same bits in any batch."""
        return self.variance_reason is None

    @property
    def runs_cpu_kernels(self) -> bool:
        """Whether our C kernels run the model's layers, and paged attention if it has that."""
        has_own_attention = self.choice.backend == "cpu" or self.model_config.is_encoder
        return isinstance(self.ops, CpuOps) and has_own_attention

    def mark_batch_dependent(self, reason: str) -> None:
        """Record that results depend on the batch, which --deterministic forbids."""
        if self.options.deterministic:
            raise BatchgenError(f"--deterministic is unavailable: {reason}")
        self.variance_reason = reason

    def check_precision(self) -> None:
        """Refuse TF32 if PyTorch multiplies any matrices. Our kernels ignore that setting."""
        fused = self.choice.backend in ("flash", FLASHINFER, "triton")
        torch_layers = isinstance(self.ops, TorchOps) or self.model_config.uses_transformers
        if (torch_layers or not fused) and (
            self.ops.dtype == torch.float32 or self.options.deterministic
        ):
            self.platform.require_true_float32()

    def environment(self) -> dict[str, str]:
        """The device and the backend. A package's version counts, as it can change the results."""
        package = self.attention_package or self.choice.package
        if package and package.startswith("flash-attn "):  # Jobs have it among their libraries.
            package = None
        parts = {
            "device": (self.platform.name(), self.platform.plugin_package),
            "attention": (self.choice.backend, package),
        }
        return {k: f"{name} ({origin})" if origin else name for k, (name, origin) in parts.items()}


def decide(options: Options, rank_devices: tuple[torch.device, ...] | None = None) -> EngineConfig:
    """`rank_devices` are given if they have been decided already."""
    platform = platform_for(options.device)
    options, files, adapter = resolve_model(options)
    known = {adapter.name: adapter} if adapter else {}  # --revision is then the adapter's.
    model_config = read_any_config(files, options)
    asked, options = options, adjusted(options, platform, model_config.context)
    if options.max_model_len != asked.max_model_len:
        model_config = read_any_config(files, options)
    if (options.max_model_len or 0) > max(model_config.context, model_config.longest_context):
        raise BatchgenError(
            f"--max-model-len is {options.max_model_len:,}, but {files.name} has a context of "
            f"{model_config.context:,} tokens"
        )
    dtype = dtype_for(options.dtype, model_config.stored_dtype, platform)
    wants_ranks = options.tensor_parallel_size > 1 or os.environ.get(RANK_GPUS_VARIABLE)
    can_record = True
    if wants_ranks and rank_devices != ():
        from batchgen.engine import rank_config

        model_config = rank_config.one_ranks_model(options, model_config, platform)
        rank_devices = rank_devices or rank_config.devices_for(options, platform.device)
        can_record = not rank_config.shares_a_gpu(rank_devices)
    shapes = model_config.head_shapes
    requested, plugins = options.attention_backend or "auto", backend_plugins()
    if model_config.is_encoder:
        requested = encoder_backend(requested, platform)
    if fp8_cache := uses_fp8_cache(options, model_config, platform, dtype):
        requested = "triton"
    candidates = platform.backends if requested == "auto" else [requested]
    selector_config = probe_backends(
        platform, dtype, shapes, model_config.features, options.deterministic, plugins, candidates
    )
    choice = selector.choose(requested, selector_config)
    if model_config.is_encoder:
        choice = choice._replace(reason="bidirectional")
    elif fp8_cache:
        choice = choice._replace(reason="with an FP8 cache")
    wants_graphs = platform.has_graphs and not (options.enforce_eager or model_config.is_encoder)
    if options.cpu_offload_gb:
        if why := offload_problem(platform, model_config):
            raise BatchgenError(f"--cpu-offload-gb cannot be used: {why}")
        if wants_graphs:
            log.debug("Graphs: off, since weights are offloaded")
        wants_graphs = False
    if wants_graphs and selector_config.triton_problem:
        log.debug("Graphs: off, since only our Triton kernels can be recorded")

    # Our linear kernel is a little slower than cuBLAS, so it runs only where it gives invariance.
    can_be_invariant = choice.backend == "triton" and not model_config.uses_transformers
    invariant = options.deterministic or dtype == torch.float32 or can_be_invariant
    fp8_activations = uses_fp8_activations(options, model_config, platform, dtype)
    ops = _ops(platform, dtype, invariant, fp8_activations)
    plugin = None if choice.package else plugins.get(choice.backend)
    kind = (plugin and plugin.loaded) or backend_class(
        choice.backend, choice.assisted, choice.package, fp8_cache
    )
    backends = {}
    for heads in shapes:
        own = heads.backend_class(choice.backend) if isinstance(heads, SpecialHeads) else kind
        backends[heads] = own(heads, dtype, platform.device)
    config = EngineConfig(
        options=options,
        files=files,
        tokenizer_files=(
            known.get(options.tokenizer) or ModelFiles(options.tokenizer)
            if options.tokenizer
            else files
        ),
        adapter_files=known or {source: adapter_files(source) for source in options.lora.values()},
        model_is_adapter=adapter is not None,
        model_config=model_config,
        context=options.max_model_len or model_config.context,
        platform=platform,
        ops=ops,
        choice=choice,
        backends=backends,
        attention_package=plugin.package if plugin else None,
        uses_graphs=wants_graphs and can_record and not selector_config.triton_problem,
        fp8_cache=fp8_cache,
        rank_devices=rank_devices or (),
    )
    if rank_devices and plugin and choice.backend != FLASHINFER:  # It may tell heads by number.
        raise rank_config.refusal(options, f"attention backend {choice.backend} is a plugin's")
    if model_config.uses_transformers:
        config.mark_batch_dependent("transformers' layers round differently at each batch size")
    elif not selector.is_invariant(choice.backend, selector_config):
        config.mark_batch_dependent(f"{choice.backend} attention depends on the batch here")
    elif not ops.batch_invariant:
        config.mark_batch_dependent(str(ops.variance_reason))
    config.check_precision()
    if options.draft_model:
        config.draft = _decide_draft(config, options.draft_model)
    return config


def _decide_draft(config: EngineConfig, name: str) -> EngineConfig | None:
    if config.model_config.pooling:
        raise BatchgenError("--draft-model is only for models that generate")
    if name == PREDICTION_HEAD:
        require_prediction_head(config.files)
        if config.model_config.uses_transformers:
            raise BatchgenError("--draft-model mtp needs a model that batchgen's own decoder runs")
        return None
    shared = ("device", "load_format", "trust_remote_code", "attention_backend", "deterministic")
    options = Options(model=name, dtype=dtype_name(config.ops.dtype))
    draft = decide(replace(options, **{key: getattr(config.options, key) for key in shared}), ())
    obstacles = [
        (draft.model_is_adapter, "it is a LoRA adapter"),
        (draft.model_config.pooling is not None, "it generates no text"),
        (draft.model_config.uses_transformers, "it runs through transformers' code"),
        (bool(draft.model_config.state_sizes), "its recurrent layers cannot take a draft back"),
    ]
    if why := next((reason for applies, reason in obstacles if applies), None):
        raise BatchgenError(f"--draft-model {name} cannot be used: {why}")
    return draft


def encoder_backend(requested: str, platform: Platform) -> str:
    """An encoder's attention is one of the `Ops`, so it follows from the device."""
    own = "sdpa" if platform.triton_problem() else "triton"
    if requested not in ("auto", own):
        raise BatchgenError(f"attention backend {requested} cannot run encoders here. Use {own}.")
    return own


def offload_problem(platform: Platform, model_config: ModelConfig) -> str | None:
    if model_config.is_encoder:
        return "it is not for encoders"
    if model_config.is_split:
        return "it cannot be combined with --tensor-parallel-size"
    if platform.built_in_kind == "cpu":
        return "on a CPU, all the weights are in host memory already"
    return "this model runs through transformers' code" if model_config.uses_transformers else None


def dtype_for(name: str, stored: torch.dtype, platform: Platform) -> torch.dtype:
    dtype = platform.natural_dtype(stored) if name == "auto" else getattr(torch, name)
    if dtype not in platform.dtypes:
        others = " or ".join(map(dtype_name, platform.dtypes))
        raise BatchgenError(f"--dtype {name}: {platform.name()} does not support it. Use {others}.")
    return dtype


def backend_class(
    name: str, assisted: bool = False, package: str | None = None, fp8_cache: bool = False
) -> type[Backend]:
    """`package` picks among the versions of FlashAttention."""
    if assisted:  # Triton is imported only where it is used.
        from batchgen.attention.assisted_backend import with_our_kernel

        return with_our_kernel(flash_class(package))
    if name == "triton":
        from batchgen.attention.triton_backend import Fp8TritonBackend, TritonBackend

        return Fp8TritonBackend if fp8_cache else TritonBackend
    if name == "flash":
        return flash_class(package)
    return {FLASHINFER: FlashInferBackend, "cpu": CpuBackend}.get(name, SdpaBackend)


def _ops(platform: Platform, dtype: torch.dtype, invariant: bool, fp8_activations: bool) -> Ops:
    if not platform.triton_problem():
        from batchgen.ops.triton_ops import TritonOps

        return TritonOps(dtype, invariant, fp8_activations)
    if not platform.cpu_kernels_problem():
        return CpuOps(dtype)
    return TorchOps(dtype, platform.device, invariant)
