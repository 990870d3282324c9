"""From a line's JSON value to a request."""

import difflib
import functools
import json
import logging
from collections import Counter
from typing import Any

from batchgen.errors import RequestError, shown
from batchgen.job.reader import Record
from batchgen.params import FIELDS, SamplingParams, checked_text
from batchgen.request import PROMPT_FIELDS, Chat, Prompt, Request, prompt_of

log = logging.getLogger("batchgen")

# Options that would change a result. Taking them for the user's data would ignore them silently.
_REFUSED = frozenset(
    """logprobs prompt_logprobs response_format structured_outputs lora score_continuation
    allowed_token_ids bad_words best_of do_sample early_stopping guided_choice guided_decoding
    guided_grammar guided_json guided_regex include_stop_str_in_output length_penalty
    logits_processors max_completion_tokens max_new_tokens min_new_tokens no_repeat_ngram_size
    num_beams num_return_sequences sampling_params skip_special_tokens stop_sequences tool_choice
    tools top_logprobs truncate_prompt_tokens typical_p use_beam_search add_generation_prompt
    add_special_tokens chat_template chat_template_kwargs continue_final_message echo""".split()  # noqa: SIM905
)


class RequestParser:
    """Parses one file's records, in order: ids and warnings depend on the earlier ones."""

    def __init__(self, prompt_field: str | None = None, chat: bool = False) -> None:
        self._prompt_field, self._chat = prompt_field, chat
        self._position = 0
        self._ids: Counter[str] = Counter()
        self._warned: set[str] = set()

    def __call__(self, record: Record) -> Request:
        identity: str | int = self._position
        self._position += 1
        params, metadata = SamplingParams(), {}
        prompt: Prompt | RequestError
        try:
            fields = self._fields(record.value)
            identity = _id(fields.pop("id", None), identity)
            ours, data = self._separate(fields)
            checked_text("the line's data", json.dumps(data, ensure_ascii=False))
            metadata = data
            params = _params(ours)
            prompt = self._prompt(ours, data)
        except RequestError as error:
            prompt = error.with_traceback(None)

        occurrence = self._ids[str(identity)]
        self._ids[str(identity)] += 1
        if occurrence:
            self._warn("id", f"The id {shown(identity)} is repeated. Each such request runs.")
        return Request(identity, prompt, params, occurrence, metadata, record.line)

    def _fields(self, value: Any) -> dict[str, Any]:
        if isinstance(value, RequestError):
            raise value
        if isinstance(value, str):
            return {self._prompt_field or "prompt": value}
        if not isinstance(value, dict):
            raise RequestError(f"a line must be a JSON object or string, not {shown(value)}")
        return dict(value)

    def _separate(self, fields: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Our fields, and the user's data."""
        if self._prompt_field:
            ours = {"options": fields.pop("options", None)}
            value = fields.pop(self._prompt_field, None)
            first = value[0] if isinstance(value, list) and value else None
            kind = {dict: "messages", int: "prompt_token_ids"}.get(type(first), "prompt")
            return ours | {kind: value}, fields
        if "custom_id" in fields and "body" in fields:
            raise RequestError(
                "OpenAI Batch lines (custom_id, body) are not supported", "unsupported"
            )
        known = (*PROMPT_FIELDS, *FIELDS, *_REFUSED, "options")
        ours = {name: fields.pop(name) for name in known if name in fields}
        for name in fields:
            if meant := _misspelt(name):
                self._warn(meant, f"The field {shown(name)} is kept as data. Did you mean {meant}?")
        return ours, fields

    def _prompt(self, ours: dict[str, Any], data: dict[str, Any]) -> Prompt:
        if all(ours.get(name) is None for name in PROMPT_FIELDS):
            wanted = self._prompt_field or "prompt, messages or prompt_token_ids"
            found = ", ".join(map(shown, list(data)[:20])) or "none"
            raise RequestError(f"no {wanted}. Other fields: {found}. Name one with --prompt-field.")
        prompt = prompt_of(ours)
        if self._chat and isinstance(prompt, str):
            return Chat([{"role": "user", "content": prompt}])
        return prompt

    def _warn(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            log.warning("%s", message)


def _id(value: object, default: str | int) -> str | int:
    if value is None:
        return default
    if isinstance(value, str):
        return checked_text("id", value)
    if type(value) is not int:
        raise RequestError(f"id must be a string or an integer, not {shown(value)}")
    return value


def _params(ours: dict[str, Any]) -> SamplingParams:
    nested = {} if ours.get("options") is None else ours["options"]
    if not isinstance(nested, dict):
        raise RequestError(f"options must be an object, not {shown(nested)}")
    plain = {name: value for name, value in ours.items() if name not in (*PROMPT_FIELDS, "options")}
    values: dict[str, Any] = {}
    for name, value in (*plain.items(), *nested.items()):
        if value is None:
            continue
        if name not in FIELDS:
            raise RequestError(f"the option {shown(name)} is not supported", "unsupported")
        if values.setdefault(name, value) != value:
            raise RequestError(f"{name} has one value in the line and another in its options")
    return SamplingParams(**values)


@functools.lru_cache(maxsize=1024)
def _misspelt(name: str) -> str | None:
    close = difflib.get_close_matches(name.lower().replace("-", "_")[:40], FIELDS, 1, 0.85)
    return close[0] if close and len(name) > 3 else None
