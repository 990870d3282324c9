"""The forms that a prompt takes, and the checks that make one from a user's fields."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from batchgen.data.errors import RequestError, shown
from batchgen.data.sampling_params import checked_text, checked_token_ids

PROMPT_FIELDS = ("prompt", "messages", "prompt_token_ids")


class Chat(NamedTuple):
    messages: list[dict[str, Any]]


@dataclass(frozen=True)
class Several:
    """Prompts that share one result. Each gets its `n` outputs, in order."""

    prompts: "tuple[Prompt, ...]"


Prompt = str | Chat | tuple[int, ...] | Several


def prompt_of(fields: Mapping[str, Any]) -> Prompt:
    """The checked prompt of a mapping that sets exactly one of `PROMPT_FIELDS`."""
    present = [name for name in PROMPT_FIELDS if fields.get(name) is not None]
    if len(present) != 1:
        found = " and ".join(present) or "none"
        raise RequestError(f"a request needs one of {', '.join(PROMPT_FIELDS)}; this has {found}")
    name, value = present[0], fields[present[0]]
    if name == "messages":
        if not isinstance(value, list | tuple):
            raise RequestError(f"messages must be a list, not {shown(value)}")
        prompt: Prompt = Chat([_message(message) for message in value])
    else:
        prompt = checked_text(name, value) if name == "prompt" else checked_token_ids(name, value)
    if not len(value):
        raise RequestError(f"{name} is empty", "empty_prompt")
    return prompt


def _message(message: object) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError(f"a message must be an object with a role, not {shown(message)}")
    content = message.get("content")
    # Parquet gives all messages the same keys.
    message = {name: value for name, value in message.items() if value is not None}
    if content is None and message.get("tool_calls"):
        return {**message, "content": None}
    if isinstance(content, list):  # OpenAI's content parts
        for part in content:
            kind = part.get("type") if isinstance(part, Mapping) else part
            if kind != "text" or not isinstance(part, Mapping):
                raise RequestError(
                    f"a content part must be of type text, not {shown(kind)}", "unsupported"
                )
        content = "\n".join(checked_text("a part's text", part.get("text")) for part in content)
    return {**message, "content": checked_text("a message's content", content)}
