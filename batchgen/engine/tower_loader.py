"""Add a vision tower to an engine that has started, at the expense of its KV cache.

A job's lines may all be text, so the first memory plan leaves no room for a tower. When an image
comes, the engine finishes what it is running, and the plan is made again.
"""

import logging
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

from batchgen.engine.config import EngineConfig
from batchgen.engine.core import EngineCore
from batchgen.engine.memory import plan_memory
from batchgen.models.decoder import Decoder
from batchgen.models.vision.families import VisionFamily
from batchgen.models.vision.tower import Tower
from batchgen.platforms.host_memory import exhausted
from batchgen.protocol.errors import BatchgenError
from batchgen.runner.image_encoder import ImageEncoder
from batchgen.runner.model_runner import ModelRunner
from batchgen.runner.tower_runner import TowerRunner

if TYPE_CHECKING:
    from batchgen.engine.leader import LeaderCore

log = logging.getLogger("batchgen")


def load_tower(config: EngineConfig, core: EngineCore, family: VisionFamily) -> None:
    """The core must be idle. Its prefix cache is emptied."""
    runner, platform, limits = core.runner, config.platform, core.config
    if family.bidirectional and config.attention_package:
        raise BatchgenError("this model's images need one of batchgen's own attention backends")
    if family.bidirectional and config.rank_devices:  # PyTorch attends within them.
        raise BatchgenError("this model's images cannot be used with --tensor-parallel-size")
    if family.bidirectional and family.max_tokens > limits.max_num_batched_tokens:
        raise BatchgenError(
            f"this model runs an image's {family.max_tokens:,} tokens in one step: set "
            "--max-num-batched-tokens to at least that"
        )
    with platform.active():
        try:
            runner.release_cache()
            sizes = limits.max_num_seqs, limits.max_num_batched_tokens
            images = make_image_encoder(config, runner, family, *sizes)
            core.config = replace(limits, **_cache_beside(images.tower, config, core))
            runner.images = images
        except (MemoryError, RuntimeError) as error:
            if not (place := exhausted(error, platform.device)):
                raise
            raise BatchgenError(
                f"the vision tower does not fit in the free memory of {place}: free some"
            ) from None
        finally:  # After a failure, the engine can still run text.
            runner.kv_cache.allocate(core.config.cache.nbytes)
            core.reset()
            if config.rank_devices:
                cast("LeaderCore", core).announce_cache()
    size, tokens = images.tower.nbytes / 1e9, f"{core.config.cache.tokens:,}"
    log.debug("Vision tower: %.2f GB; the KV cache holds %s tokens", size, tokens)


def make_image_encoder(
    config: EngineConfig, runner: ModelRunner, family: VisionFamily, slots: int, step_tokens: int
) -> ImageEncoder:
    """Load the tower, on any rank. The runner's cache must have been released."""
    dummy = config.options.load_format == "dummy"
    tower = Tower(family, config.ops, config.platform.device, dummy, config.context)
    kinds = [shape.kind for shape in runner.kv_cache.shapes]
    tower_runner = TowerRunner(config.platform, tower, uses_graphs=runner.graphs is not None)
    return ImageEncoder(tower_runner, slots, step_tokens, kinds)


def _cache_beside(tower: Tower, config: EngineConfig, core: EngineCore) -> dict[str, Any]:
    """The size of steps stays, since the runner's buffers are made for it."""
    tokens, model = core.config.max_num_batched_tokens, cast(Decoder, core.runner.model)
    options = replace(
        config.options, max_num_batched_tokens=tokens, max_num_seqs=core.config.max_num_seqs
    )
    # A step's features are in a buffer, and in a copy with and without a graph.
    working = tower.working_bytes + tower.cache_bytes + 3 * tokens * tower.token_bytes
    if core.runner.graphs and tower.family.can_replay:  # Graphs have working memory of their own.
        working += tower.working_bytes
    weights = model.nbytes - model.offloader.saved_bytes + config.draft_bytes + tower.nbytes
    whole = tower.family.max_tokens if tower.family.bidirectional else 0
    with_tower = replace(config, options=options, tower_bytes=working, whole_image_tokens=whole)
    if config.rank_spare_bytes is not None:  # Every rank loads the tower.
        with_tower.rank_spare_bytes = config.rank_spare_bytes - tower.nbytes
    plan = plan_memory(with_tower, weights, model.active_bytes, model.offloader)
    old = core.config.cache
    cache = replace(
        plan.cache, states_each=old.states_each, max_undone_drafts=old.max_undone_drafts
    )
    return dict(cache=cache, longest=plan.longest)
