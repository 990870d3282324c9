"""Reads the manifests that earlier releases wrote."""

import datetime
from typing import Any

# The defaults of releases up to 0.3.0, which wrote format version 1.
_DEFAULTS_OF_VERSION_1 = {
    "split_reasoning": False,
    "chat_max_tokens": 256,
    "answer_after_assistant": True,
    "top_level_fields": False,
    "ends_loops": False,
    "needs_temperature": False,
    "whole_generation_config": False,
    "hashes_processor_files": False,
    "hashes_tokenizer_code": False,
    "declared_fp8": False,
}
# Without `top_level_fields`, these names are the user's data at the top level of a line.
DATA_IN_VERSION_1 = frozenset(
    {
        "parallel_tool_calls",
        "prediction",
        "reasoning_effort",
        "score_choices",
        "system",
        "thinking_token_budget",
    }
)


def from_version_1(content: dict[str, Any], modified: float) -> dict[str, Any]:
    """Version 1 stored no date, so the job gets the day on which its manifest was `modified`."""
    date = datetime.date.fromtimestamp(modified).isoformat()
    if whole_input := (content.get("finished") or {}).get("whole_input"):
        whole_input |= {"fingerprint": None, "fingerprint_v1": whole_input["fingerprint"]}
    return content | {"defaults": _DEFAULTS_OF_VERSION_1 | {"date": date}}
