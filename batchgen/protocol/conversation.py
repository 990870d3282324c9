"""Converts messages from data sets, APIs and Python objects to the form that chat templates read.

    {"from": "gpt", "value": "Hi"}
    {"role": "assistant", "tool_calls": [{"name": "add", "arguments": "{\\"a\\": 1}"}]}

become

    {"role": "assistant", "content": "Hi", "written_role": "gpt"}
    {"role": "assistant", "content": None,
     "tool_calls": [{"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}]}

Content is text, unless it has an image. Then it is a list of parts, in which each image is
`{"type": "image", "image": ImageSource(...)}` until `job/images.py` moves it to the request.

Other keys stay, since some templates read them. A message already in this form must come out as it
went in, because journals hold a hash of it.
"""

import contextlib
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from batchgen.protocol.errors import RequestError, shown
from batchgen.protocol.sampling_params import checked_text
from batchgen.protocol.schema import plain

Message = dict[str, Any]

WRITTEN_ROLE = "written_role"  # kept for the rare template that wants it
REASONING_KEYS = ("reasoning", "reasoning_content", "thinking")
_SPELLINGS = {
    "system": ("developer",),
    "user": ("human", "prompter"),
    "assistant": ("gpt", "chatgpt", "ai", "bot", "chatbot", "model", "function_call", "tool_call"),
    "tool": ("function", "observation", "ipython", "function_response", "tool_response"),
}
_ROLES = {spelling: role for role, others in _SPELLINGS.items() for spelling in (role, *others)}
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
# A message with no content counts as empty only if it has no keys but these. Any other key may
# hold its text under a wrong name.
_BESIDE_NO_CONTENT = frozenset(
    ("role", WRITTEN_ROLE, "name", "tool_call_id", "annotations", "prefix", *REASONING_KEYS)
)
MEDIA_KEYS = frozenset(
    """image images image_url image_urls image_path image_paths image_base64 multi_modal_data
    audio audios audio_url video videos video_url""".split()  # noqa: SIM905
)
IMAGE_PARTS = ("image", "image_url", "input_image", "image_pil")
_IMAGE_KEYS = ("image", "image_url", "image_pil", "url", "path", "base64")  # A part has one.
_BESIDE_IMAGE = ("type", "detail", "index", "uuid", "cache_control")
_MAX_NESTING = 100


@dataclass(frozen=True, eq=False)
class ImageSource:
    """An image as the user gave it: a path, a URL, bytes and so on. None if it is given apart."""

    value: Any
    is_low_detail: bool = False
    index: Any = None  # among the images that are given apart


def has_images(messages: list[Message]) -> bool:
    for message in messages:  # noqa: SIM110 (Every request passes here, and `any` is slower.)
        if type(message.get("content")) is list:
            return True
    return False


def checked_messages(name: str, value: object) -> list[Message]:
    value = plain(value)
    if not isinstance(value, list | tuple):
        raise RequestError(f"{name} must be a list, not {shown(value)}")
    return [_message(message) for message in value]


def is_message(value: object) -> bool:
    return isinstance(value, Mapping) or hasattr(value, "model_dump")


def as_data(value: Any, depth: int = 0) -> Any:
    """Lists and dicts in place of NumPy's arrays and the `openai` package's objects."""
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        raise RequestError("the prompt would hold bytes, which are not text: decode them first")
    if depth > _MAX_NESTING:
        raise RequestError(f"a message or a tool is nested more than {_MAX_NESTING} levels deep")
    value = value.model_dump() if hasattr(value, "model_dump") else plain(value)
    if isinstance(value, Mapping):
        return {key: as_data(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_data(item, depth + 1) for item in value]
    return None if isinstance(value, float) and math.isnan(value) else value  # pandas' null


def parsed(value: Any) -> Any:
    """Parses JSON text. Any other value is returned unchanged, for the caller to check."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            return as_data(json.loads(value))
    return value


def without_nulls(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _message(given: object) -> Message:
    if type(given) is dict and len(given) == 2:  # Nearly every message is as plain as this.
        role, content = given.get("role"), given.get("content")
        if type(role) is str and role in _SPELLINGS and type(content) is str:
            return {"role": role, "content": checked_text("a message's content", content)}

    data = as_data(_with_image_sources(given))
    message = without_nulls(data) if isinstance(data, dict) else {}
    if "role" not in message and "from" in message:  # ShareGPT
        message["role"] = message.pop("from")
        if "content" not in message and "value" in message:
            message["content"] = message.pop("value")
    written = message.get("role")
    if not isinstance(written, str):
        raise RequestError(f"a message must be an object with a role, not {shown(given)}")
    if media := [key for key in message if key in MEDIA_KEYS and message[key] not in ("", [])]:
        fault = f"a message has {media[0]}, but its content can be only text and image parts"
        raise RequestError(fault, "unsupported")
    spelling = written.strip().lower().replace("-", "_")
    message["role"] = _ROLES.get(spelling, written)
    if message["role"] != written:
        message[WRITTEN_ROLE] = written

    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if not calls and spelling in ("function_call", "tool_call"):  # The text is the call.
        calls = message.pop("content", "")
        del message[WRITTEN_ROLE]
        message["tool_calls"] = _tool_calls(calls)
    elif calls := parsed(calls):
        message["tool_calls"] = _tool_calls(calls)
    if message["role"] == "assistant" and isinstance(message.get("content"), list):
        _move_thinking_parts(message)
    message["content"] = _content(message)
    return message


def _with_image_sources(given: object) -> object:
    """Gives image parts their standard form. Ollama's `images` become the first parts."""
    fields = given.model_dump() if hasattr(given, "model_dump") else given
    if not isinstance(fields, Mapping):
        return fields
    message, images = dict(fields), plain(fields.get("images"))
    content = plain(fields.get("content"))
    if isinstance(images, list | tuple) and images:
        del message["images"]
        if not isinstance(content, list | tuple):
            content = [{"type": "text", "text": content}] if content else []
        content = [*({"type": "image", "image": image} for image in images), *content]
    if isinstance(content, list | tuple):
        message["content"] = [_image_part(p) if _is_image_part(p) else p for p in content]
    return message


def _is_image_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in IMAGE_PARTS


def _image_part(given: Mapping[str, Any]) -> dict[str, Any]:
    part = {k: v for k, v in without_nulls(given).items() if not (isinstance(v, str) and not v)}
    if isinstance(part.get("image"), ImageSource):
        return part
    if isinstance(nested := part.get("image_url"), Mapping):
        del part["image_url"]
        part |= without_nulls(nested)
    if others := [key for key in part if key not in (*_IMAGE_KEYS, *_BESIDE_IMAGE)]:
        fault = f"an image part cannot have {shown(others[0])}: give only a path, a URL or bytes"
        raise RequestError(fault, "unsupported")
    named = [key for key in _IMAGE_KEYS if key in part]
    if len(named) > 1:
        raise RequestError(f"an image part has both {named[0]} and {named[1]}: keep one")
    if part.get("detail") not in (None, "auto", "low", "high", "original"):
        raise RequestError(f"detail must be auto, low or high, not {shown(part['detail'])}")
    value = part[named[0]] if named else None
    source = ImageSource(value, part.get("detail") == "low", part.get("index"))
    return {"type": "image", "image": source}


def _move_thinking_parts(message: Message) -> None:
    """Mistral has the reasoning among the content's parts, as text or as a list of text parts."""
    thoughts: list[str] = []
    others = []
    for part in message["content"]:
        if not (isinstance(part, dict) and part.get("type") == "thinking"):
            others.append(part)
        elif isinstance(thinking := part.get("thinking"), list):
            thoughts += map(_part_text, thinking)
        else:
            thoughts.append(checked_text("a part's thinking", thinking))
    if not thoughts:
        return
    reasoning = "\n".join(thoughts)
    if reasoning_of(message) not in (None, reasoning):
        raise RequestError("a message has reasoning both in a field and in its content: keep one")
    message |= {"reasoning_content": reasoning, "content": others}


def reasoning_of(message: Message) -> Any:
    return next((message[key] for key in REASONING_KEYS if message.get(key)), None)


def parts_of(message: Message) -> list[dict[str, Any]]:
    """Content is a list of parts only if it has an image. Otherwise it is text."""
    content = message.get("content") or ""
    return content if isinstance(content, list) else [{"type": "text", "text": content}]


def _content(message: Message) -> str | list[dict[str, Any]] | None:
    content = message.get("content", message.get("refusal"))
    if content is None and "tool_calls" in message:
        return None
    if content is None and message["role"] in ("assistant", "tool"):
        content = "" if message.keys() <= _BESIDE_NO_CONTENT else None
    elif isinstance(content, list) and any(map(_is_image_part, content)):
        if message["role"] not in ("user", "tool"):
            fault = f"a message of role {shown(message['role'])} cannot have an image"
            raise RequestError(f"{fault}: put it in the user's", "unsupported")
        return [
            p if _is_image_part(p) else {"type": "text", "text": _part_text(p)} for p in content
        ]
    elif message["role"] == "tool" and not (isinstance(content, str) or _is_parts(content)):
        content = json.dumps(content, ensure_ascii=False, default=str)  # what a function returned
    elif isinstance(content, list):
        content = "\n".join(map(_part_text, content))
    return checked_text("a message's content", content)


def _is_parts(content: object) -> bool:
    """Whether a tool's result is content parts, and not data that happens to be a list."""
    kinds = (*_TEXT_PARTS, "input_audio", "file", "input_file")
    return isinstance(content, list) and all(
        isinstance(part, dict) and part.get("type") in kinds for part in content
    )


def _part_text(part: object) -> str:
    kind = part.get("type") if isinstance(part, dict) else part
    if not (isinstance(part, dict) and isinstance(kind, str) and kind in _TEXT_PARTS):
        fault = f"a content part must be of type text or image, not {shown(kind)}"
        raise RequestError(fault, "unsupported")
    return checked_text("a part's text", part.get(_TEXT_PARTS[kind]))


def _tool_calls(value: object) -> list[dict[str, Any]]:
    calls = parsed(value)
    return [_tool_call(parsed(call)) for call in (calls if isinstance(calls, list) else [calls])]


def _tool_call(given: object) -> dict[str, Any]:
    call = without_nulls(given) if isinstance(given, dict) else {}
    function = call.get("function")
    if function is None:  # as in batchgen's own outputs
        function = {name: call.pop(name) for name in ("name", "arguments") if name in call}
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise RequestError(f"a tool call must be an object with a name, not {shown(given)}")
    function = without_nulls(function)
    if "arguments" not in function and (
        other := {"args", "parameters", "input"} & {*function, *call}
    ):
        raise RequestError(f"a tool call has its arguments in arguments, not in {min(other)}")
    # OpenAI has the arguments as JSON text. A model may have written some that is no object.
    written = function.get("arguments", "")
    arguments = parsed(written or {})
    function["arguments"] = arguments if isinstance(arguments, dict) else written
    return call | {"type": call.get("type", "function"), "function": function}
