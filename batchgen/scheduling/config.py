"""The limits within which the scheduler works. The memory plan decides them."""

from dataclasses import dataclass

from batchgen.scheduling.cache_layout import CacheLayout
from batchgen.scheduling.draft_scheduler import DraftModelConfig


@dataclass(frozen=True, kw_only=True)
class SchedulerConfig:
    max_num_seqs: int
    max_num_batched_tokens: int
    cache: CacheLayout
    longest: int  # tokens of one sequence that the cache can hold
    prefix_caching: bool
    speculates: bool  # whether to propose draft tokens from repeated text
    draft_model: DraftModelConfig | None = None
