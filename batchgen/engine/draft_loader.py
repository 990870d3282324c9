"""Load `--draft-model`, and give it a small cache of its own."""

import logging
from dataclasses import replace
from typing import NamedTuple, cast

import torch

from batchgen.attention.backend import GRAPH_TOKENS, Backend
from batchgen.engine.config import EngineConfig
from batchgen.engine.tokenizer_loader import load_tokenizer
from batchgen.frontend.input_processor import InputProcessor
from batchgen.models.base import LoadContext, Model, ModelConfig
from batchgen.models.decoder import Decoder
from batchgen.models.offload import Offloader
from batchgen.models.prediction_head import load_prediction_head
from batchgen.platforms.host_memory import exhausted
from batchgen.protocol.errors import BatchgenError
from batchgen.runner.draft_model import DraftingRunner
from batchgen.runner.graphs import FLOAT32_SLOWNESS, Graphs
from batchgen.runner.kv_cache import KVCache, LayerShape
from batchgen.scheduling.config import SchedulerConfig
from batchgen.scheduling.draft_policy import CPU_SPEED, GPU_SPEED, ModelSize
from batchgen.scheduling.draft_scheduler import DraftModelConfig

log = logging.getLogger("batchgen")

# Of the memory that the weights leave. A head has one layer, and a whole model pays only while few
# sequences run, so neither needs more.
_CACHE_DIVISOR = 16
_QUANTISED_ROW_FACTOR = 3  # `ModelSize.row_factor`, between that of 8 bits and that of 4


class LoadedDraftModel(NamedTuple):
    model: Model
    model_config: ModelConfig
    cache: KVCache
    config: DraftModelConfig

    @property
    def nbytes(self) -> int:
        return self.model.nbytes + self.cache.nbytes


def require_same_vocabulary(draft: EngineConfig, inputs: InputProcessor) -> None:
    """One tokenizer may have more tokens at its end, as a later release of a family often does."""
    subject = f"--draft-model {draft.options.model} needs the model's vocabulary"
    if (size := draft.model_config.vocab_size) < inputs.vocabulary:
        raise BatchgenError(f"{subject}: it has {size:,} tokens, not {inputs.vocabulary:,}")
    try:
        tokenizer = load_tokenizer(draft)
    except BatchgenError as error:
        raise BatchgenError(f"{subject}, and has no tokenizer files that load") from error
    if not (tokenizer and inputs.tokenizer):  # Random weights may come with none.
        return
    own = {token: text for text, token in tokenizer.inner.get_vocab().items()}
    for text, token in sorted(inputs.tokenizer.inner.get_vocab().items(), key=lambda pair: pair[1]):
        if own.get(token, text) != text:
            raise BatchgenError(f"{subject}: its token {token} is {own[token]!r}, not {text!r}")


def load_draft_model(config: EngineConfig, target: Model, weight_bytes: int) -> LoadedDraftModel:
    """`weight_bytes` are the target's that are on the device."""
    platform, options, own = config.platform, config.options, config.draft or config
    dummy, offloader = options.load_format == "dummy", Offloader(platform, 0)
    loading = LoadContext(own.ops, platform.device, dummy, None, lambda *_: None, offloader)
    try:
        if config.draft:
            model, heads = own.model_config.load(loading), own.model_config.caches
        else:
            rows = max(options.max_num_batched_tokens or 0, 2 * platform.max_num_batched_tokens)
            rows = max(rows, GRAPH_TOKENS)
            model = load_prediction_head(cast(Decoder, target), config.files, loading, rows)
            heads = own.model_config.caches[-1:]
        # A backend may keep buffers for the step that it has planned, so the target's are not used.
        backends = {h: type(own.backends[h])(h, own.ops.dtype, platform.device) for h in set(heads)}
        cache = _new_cache(config, [backends[h] for h in heads], weight_bytes + model.nbytes)
    except (MemoryError, RuntimeError) as error:
        if not (place := exhausted(error, platform.device)):
            raise
        raise BatchgenError(f"--draft-model does not fit in the free memory of {place}") from None

    log.info("Drafts: from %s", own.options.model if config.draft else "the prediction head")
    scheduling = DraftModelConfig(
        is_head=config.draft is None,
        context=own.context,
        pages=cache.capacities[0],
        page_size=cache.shapes[0].backend.page_size,
        speed=GPU_SPEED if platform.built_in_kind == "cuda" else CPU_SPEED,
        target_size=_size(config, target),
        size=_size(own, model) if config.draft else _head_size(config, cast(Decoder, model)),
    )
    return LoadedDraftModel(model, own.model_config, cache, scheduling)


def attach(
    draft: LoadedDraftModel, runner: DraftingRunner, limits: SchedulerConfig, config: EngineConfig
) -> SchedulerConfig:
    graphs = None
    if runner.graphs:
        graphs = Graphs(runner.platform, draft.model.active_bytes, runner.dtype, GRAPH_TOKENS)
    sizes = draft.model_config.hidden_size, draft.model_config.vocab_size
    runner.set_draft_model(draft.model, *sizes, draft.cache, graphs)
    undone = _max_undone_drafts(config)
    target_size = draft.config.target_size._replace(max_undone_drafts=undone)
    cache = replace(limits.cache, states_each=1 if undone else 2, max_undone_drafts=undone)
    return replace(limits, draft_model=draft.config._replace(target_size=target_size), cache=cache)


def _max_undone_drafts(config: EngineConfig) -> int:
    """Only recurrent layers can undo drafts. Qwen4's states also hold windows of other blocks."""
    spec = config.model_config.spec
    layers = sum(bool(layer.recurrent) for layer in spec.layers) if spec else 0
    is_all_recurrent = 0 < layers == len(config.model_config.state_sizes)
    return config.ops.max_undone_drafts if is_all_recurrent else 0


def _new_cache(config: EngineConfig, backends: list[Backend], weight_bytes: int) -> KVCache:
    """Every layer keeps all its pages, even one with a sliding window."""
    options, platform, page_size = config.options, config.platform, backends[0].page_size
    shapes = [LayerShape(0, backend) for backend in backends]
    page_bytes = sum(shape.page_bytes() for shape in shapes)
    if options.kv_cache_tokens:
        pages = -(-options.kv_cache_tokens // page_size)
    else:
        spare = platform.spare_bytes(options.gpu_memory_utilization, weight_bytes)
        pages = max(1, spare // _CACHE_DIVISOR // page_bytes)
    cache = KVCache(platform, config.ops, shapes, (), pages * page_bytes)
    cache.divide([pages])
    return cache


def _size(config: EngineConfig, model: Model) -> ModelSize:
    is_expanded = config.model_config.quantization and not config.ops.fp8_activations
    row_factor = _QUANTISED_ROW_FACTOR if is_expanded else 1.0
    on_gpu = config.platform.built_in_kind == "cuda"
    if on_gpu and config.ops.dtype == torch.float32:
        row_factor *= FLOAT32_SLOWNESS
    if not isinstance(model, Decoder):
        return ModelSize(len(config.model_config.caches), model.nbytes, row_factor=row_factor)

    reads_halves = on_gpu and config.ops.dtype == torch.bfloat16  # see `recurrent_tiled`
    return ModelSize(
        layers=len(model.spec.layers),
        dense_bytes=model.nbytes - model.expert_bytes,
        expert_bytes=model.expert_bytes,
        expert_share=model.expert_share,
        state_bytes=(2 if reads_halves else 4) * sum(model.spec.state_sizes),
        row_factor=row_factor,
        vocab_size=config.model_config.vocab_size,
    )


def _head_size(config: EngineConfig, head: Decoder) -> ModelSize:
    """It also reads the output head, which its own bytes leave out."""
    size = _size(config, head)
    return size._replace(
        dense_bytes=size.dense_bytes + (head.lm_head.nbytes if head.lm_head else 0)
    )
