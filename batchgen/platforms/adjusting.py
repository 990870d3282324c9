"""Let a platform change the settings, and tell the user what it changed."""

import dataclasses
import logging
from types import MappingProxyType

from batchgen.data.errors import BatchgenError, UsageError
from batchgen.data.options import Options, flag_name
from batchgen.platforms.base import Platform
from batchgen.platforms.entry_points import FAULTS, explained

log = logging.getLogger("batchgen")


def adjusted(options: Options, platform: Platform, context: int) -> Options:
    """`context` is the model's. Only limits are offered: never the type, model or sampling."""
    before = {
        "max_model_len": options.max_model_len or context,
        "max_num_seqs": options.max_num_seqs or platform.max_num_seqs,
        "max_num_batched_tokens": options.max_num_batched_tokens or platform.max_num_batched_tokens,
        "gpu_memory_utilization": options.gpu_memory_utilization,
        "kv_cache_tokens": options.kv_cache_tokens,
        "enforce_eager": options.enforce_eager,
        "enable_prefix_caching": options.enable_prefix_caching,
    }
    who = platform.name()
    try:
        wanted = dict(platform.adjust(MappingProxyType(before)))
    except BatchgenError:
        raise
    except FAULTS as error:
        raise BatchgenError(f"{who} failed to adjust the settings: {explained(error)}") from None
    if others := [str(name) for name in wanted if name not in before]:
        raise BatchgenError(f"{who} tried to set {', '.join(others)}, which a platform may not")

    changes = {name: value for name, value in wanted.items() if value != before[name]}
    try:
        options = dataclasses.replace(options, **changes)
    except UsageError as error:
        raise BatchgenError(f"{who} chose a wrong setting: {error}") from None
    for name, value in changes.items():
        old = "unset" if before[name] is None else before[name]
        log.warning("%s changed %s from %s to %s", who, flag_name(name), old, value)
    return options
