"""Advice for a field that looks like a misspelt request field, or for another provider's format."""

import difflib
import functools
from collections.abc import Mapping
from typing import Any

from batchgen.formats.fields import folded
from batchgen.protocol.prompt import CHAT_OPTIONS
from batchgen.protocol.sampling_params import FIELDS

REQUEST_FIELDS = frozenset((*FIELDS, *CHAT_OPTIONS, "system"))
# Other engines' options. Taking them for the user's data would ignore them silently.
_REFUSED = frozenset(
    """best_of do_sample early_stopping guided_choice guided_decoding
    guided_grammar guided_json guided_regex length_penalty
    logits_processors max_completion_tokens max_new_tokens min_new_tokens no_repeat_ngram_size
    num_beams num_return_sequences sampling_params stop_sequences top_logprobs echo
    truncate_prompt_tokens typical_p use_beam_search add_special_tokens chat_template""".split()  # noqa: SIM905
)
RESERVED_FIELDS = _REFUSED | REQUEST_FIELDS
_SYSTEM_NAMES = ("system_prompt", "system_message", "system_instruction")
# Other APIs' names for what a request can ask.
_REMEDIES = {
    **dict.fromkeys(_SYSTEM_NAMES, "did you mean system?"),
    **dict.fromkeys(("stop_strings", "stop_sequence"), "did you mean stop?"),
    "functions": "did you mean tools?",
    **dict.fromkeys(("max_output_tokens", "num_predict"), "did you mean max_tokens?"),
    "enable_thinking": "put it in chat_template_kwargs.",
    "thinking_budget": "did you mean thinking_token_budget?",
    "json_schema": "put it in structured_outputs, as json.",
    "extra_body": "put its fields in options.",
    **dict.fromkeys(("generation_config", "generation_kwargs"), "put its fields in options."),
}
_NESTED_OPTIONS = ({*FIELDS, "max_new_tokens"}, "put its fields in options.")
_OBJECTS = {
    **dict.fromkeys(("params", "parameters"), _NESTED_OPTIONS),
    "reasoning": ({"effort"}, "did you mean reasoning_effort?"),
    "thinking": ({"type", "budget_tokens"}, "did you mean thinking_token_budget?"),
}
_BY_LETTERS = {name.replace("_", ""): name for name in REQUEST_FIELDS}
# A shorter name is a letter away from ordinary words, as `seed` is from `speed`.
_MIN_MISSPELT_LENGTH = 8
_MIN_SIMILARITY = 0.9  # about one wrong letter, as difflib measures it
# The keys that lead to the prompt in other providers' batch files.
_FORMATS = {
    ("params", "messages"): "Anthropic's Message Batches",
    ("request", "anthropic_version"): "Anthropic's batches on Vertex AI",
    ("request", "contents"): "Gemini's Batch API",
    ("contents", "parts"): "Gemini's Batch API",
    ("modelInput",): "Amazon Bedrock's batch inference",
}


@functools.lru_cache(maxsize=2**16)  # larger than the number of fields in any line
def remedy_for(field: str) -> str | None:
    """What to write in place of a field that seems meant for the request. None if it is data."""
    name = folded(field[:40])
    if name in _REMEDIES:
        return _REMEDIES[name]
    meant = _BY_LETTERS.get(name.replace("_", "")) if len(name) > 1 else None
    if not meant and len(name) >= _MIN_MISSPELT_LENGTH and name != "predictions":
        candidates = [other for other in REQUEST_FIELDS if abs(len(other) - len(name)) <= 1]
        meant = next(iter(difflib.get_close_matches(name, candidates, 1, _MIN_SIMILARITY)), None)
    return meant and f"did you mean {meant}?"


def remedy_for_object(field: str, value: object) -> str | None:
    """The same for a field whose name could be data, but whose object holds a request's fields."""
    if not (isinstance(value, dict) and (name := folded(field)) in _OBJECTS):
        return None
    keys, remedy = _OBJECTS[name]
    is_whole_request = foreign_format({field: value}) is not None  # That has its own message.
    return remedy if keys & value.keys() and not is_whole_request else None


@functools.lru_cache(maxsize=2**16)
def advice_on_column(column: str) -> str | None:
    """How to apply a table's column that is kept as data, if it looks like part of a prompt."""
    name = folded(column)
    if name in ("system", *_SYSTEM_NAMES):
        return f"To use it as the system message, pass --system '{{{column}}}'."
    if name in ("tools", "functions"):
        return "To offer them to the model, pass --tools-field."
    return "To apply it, put it in options." if name in CHAT_OPTIONS else None


def foreign_format(line: Mapping[str, Any]) -> str | None:
    for path, name in _FORMATS.items():
        value: Any = line
        for key in path:
            value = value[0] if isinstance(value, list) and value else value
            value = value.get(key) if isinstance(value, Mapping) else None
        if value is not None:
            return name
    return None
