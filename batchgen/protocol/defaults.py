"""A job's behaviour where neither a flag nor a request sets it.

A job's manifest stores these, and a resumed job uses the stored ones. So an output never mixes two
dates, or the behaviour of two releases.
"""

import datetime
import os
from dataclasses import dataclass, field

from batchgen.protocol.errors import UsageError, shown

DATE_VARIABLE = "SOURCE_DATE_EPOCH"


def _today() -> str:
    """Today's date, or the one that `SOURCE_DATE_EPOCH` fixes for reproducible outputs."""
    if not (seconds := os.environ.get(DATE_VARIABLE)):
        return datetime.date.today().isoformat()
    try:
        return datetime.datetime.fromtimestamp(int(seconds), datetime.UTC).date().isoformat()
    except (ValueError, OverflowError, OSError):
        raise UsageError(
            f"{DATE_VARIABLE} must be a number of seconds since 1970, not {shown(seconds)}"
        ) from None


@dataclass(frozen=True, kw_only=True)
class Defaults:
    date: str = field(default_factory=_today)  # for chat templates that write it, as YYYY-MM-DD
    split_reasoning: bool = True
    chat_max_tokens: int | None = None  # With None, the model or the context ends a reply.
    answer_after_assistant: bool = False  # whether a conversation may end with the assistant
    # Whether every request field may stand at a line's top level, where a misspelt one fails.
    top_level_fields: bool = True
    ends_loops: bool = True  # in outputs that have no `max_tokens`
    needs_temperature: bool = True  # whether `n` or `top_p` without one is an error
    whole_generation_config: bool = True  # or only its lengths, sampling and repetition penalty
    # Whether image settings, and a few rarer files, are part of the model's identity.
    hashes_processor_files: bool = True
    hashes_tokenizer_code: bool = True  # likewise, for the code that --trust-remote-code runs
    declared_fp8: bool = True  # whether --dtype auto computes in FP8 where a checkpoint says so
