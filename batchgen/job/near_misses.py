"""What a user may have meant by a line, or by a field that is only kept as data."""

import difflib
import functools
from collections.abc import Mapping
from typing import Any

from batchgen.data.chat_options import CHAT_OPTIONS
from batchgen.data.sampling_params import FIELDS, OPTIONS_ONLY
from batchgen.job.fields import folded

_SYSTEM = "A system message goes first in messages, or in --system."
_ADVICE = {
    **{name: "To apply it, put it in options." for name in (*CHAT_OPTIONS, *OPTIONS_ONLY)},
    **dict.fromkeys(("system", "system_prompt", "system_message", "system_instruction"), _SYSTEM),
    "tools": "To offer them to the model, pass --tools-field.",
    "functions": "Did you mean tools?",
    "max_output_tokens": "Did you mean max_tokens?",
    "enable_thinking": "To apply it, put it in chat_template_kwargs.",
    "thinking_budget": "Did you mean thinking_token_budget, in options?",
    "json_schema": "To apply it, put it in structured_outputs, as json.",
    "extra_body": "To apply its fields, put them in options.",
}
# The keys that lead to the prompt in other providers' batch files.
_FORMATS = {
    ("params", "messages"): "Anthropic's Message Batches",
    ("request", "anthropic_version"): "Anthropic's batches on Vertex AI",
    ("request", "contents"): "Gemini's Batch API",
    ("contents", "parts"): "Gemini's Batch API",
    ("modelInput",): "Amazon Bedrock's batch inference",
}


@functools.lru_cache(maxsize=2**16)  # The widest table must fit, or it would never be hit.
def advice_on(field: str, could_be_option: bool) -> str | None:
    """`could_be_option` if a sampling field would count where this one stands."""
    name = folded(field[:40])
    if name in _ADVICE and not (could_be_option and name == "tools"):
        return _ADVICE[name]
    if could_be_option and len(name) > 3:
        for close in difflib.get_close_matches(name, (*FIELDS, "tools", "tool_choice"), 1, 0.85):
            # "tool" and "predictions" are likely columns.
            is_other_word = close in ("tools", "prediction") and name != close
            return None if is_other_word else f"Did you mean {close}?"
    return None


def foreign_format(line: Mapping[str, Any]) -> str | None:
    for path, name in _FORMATS.items():
        value: Any = line
        for key in path:
            value = value[0] if isinstance(value, list) and value else value
            value = value.get(key) if isinstance(value, Mapping) else None
        if value is not None:
            return name
    return None
