"""The ways to hand one conversation to a template, and how to tell what the template left out.

Templates disagree on details. One needs `"content": ""` beside a tool call, and another needs the
call's arguments as JSON text. `forms_of` offers each such form in turn. None adds, drops, joins or
moves a message.

Templates also skip in silence what they do not know. Looking for a message's text in the result
would not show that: "Hi" may be there by chance, and a template may rightly escape or trim it. So
`marked` adds a number to the end of each part, and `first_missing` looks for the numbers.
"""

import hashlib
import itertools
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from batchgen.protocol.conversation import (
    REASONING_KEYS,
    WRITTEN_ROLE,
    Message,
    parts_of,
    reasoning_of,
)
from batchgen.protocol.errors import RequestError, shown
from batchgen.protocol.prompt import Chat

_MARK = "70395182640_{}_"  # Digits pass through any escaping, and any change of case.
_MARKS = re.compile(_MARK.format(r"(\d+)"))

Call = dict[str, Any]


def forms_of(chat: Chat, source: str) -> Iterator[Chat]:
    """The standard form first, and then those with the fewest changes. `source` is the template."""
    for base in _spellings(chat, source):
        yield base
        changes = [change for change in _CHANGES if change(base) != base]
        for count in range(1, len(changes) + 1):
            for chosen in itertools.combinations(changes, count):
                form = base
                for change in chosen:
                    form = change(form)
                yield form


def marked(chat: Chat) -> tuple[Chat, list[str]]:
    """A copy with a mark in each part that must reach the prompt, and the name of each part."""
    names: list[str] = []

    def mark(name: str) -> str:
        names.append(name)
        return _MARK.format(len(names) - 1)

    def marked_call(call: Call, where: str) -> Call:
        function = call.get("function", call)
        what, arguments = f"the call of {shown(function['name'])} in {where}", function["arguments"]
        name, extra = function["name"] + mark(what), mark(f"the arguments of {what}")
        arguments = (
            arguments | {"_": extra} if isinstance(arguments, dict) else f"{arguments}{extra}"
        )
        function = function | {"name": name, "arguments": arguments}
        return call | {"function": function} if "function" in call else function

    def marked_tool(tool: dict[str, Any]) -> dict[str, Any]:
        name = tool["function"]["name"]
        name += mark(f"the tool {shown(name)}")
        return tool | {"function": tool["function"] | {"name": name}}

    tools, messages = chat.tools and [marked_tool(tool) for tool in chat.tools], []
    for number, original in enumerate(chat.messages, 1):
        message, where = dict(original), f"message {number} (role {shown(original['role'])})"
        if isinstance(message.get("content"), list):
            message["content"] = [
                part | {"text": part["text"] + mark(f"the text of {where}")}
                if part.get("text", "").strip()
                else part
                for part in message["content"]
            ]
        elif message.get("content", "").strip():
            message["content"] += mark(f"the text of {where}" if "tool_calls" in message else where)
        if "tool_calls" in message:
            message["tool_calls"] = [marked_call(call, where) for call in message["tool_calls"]]
        messages.append(message)
    return chat._replace(messages=messages, tools=tools), names


def first_missing(text: str, names: list[str]) -> RequestError | None:
    """The error for the first part of a `marked` conversation that its rendering lacks."""
    found = set(_MARKS.findall(text))
    for index, name in enumerate(names):
        if str(index) not in found:
            return RequestError(
                f"the chat template leaves out {name}: change the line, or give --chat-template",
                "unsupported",
            )
    return None


def as_parts(messages: list[Message]) -> list[Message]:
    """Templates that were made for images take only a list of parts as content."""
    return [message | {"content": parts_of(message)} for message in messages]


def with_thinking_parts(messages: list[Message]) -> list[Message]:
    """Ministral's templates read reasoning only as a part of the content."""

    def changed(message: Message) -> Message:
        content = message.get("content") or []
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        thinking = {"type": "thinking", "thinking": reasoning_of(message)}
        return message | {"content": [thinking, *parts]}

    return [changed(message) if reasoning_of(message) else message for message in messages]


def _spellings(chat: Chat, source: str) -> Iterator[Chat]:
    """A role's spelling that the template itself names comes first, as the user wrote it."""
    standard, written = [], []
    for message in chat.messages:
        role = message.get(WRITTEN_ROLE)
        clean = {k: v for k, v in message.items() if v is not None and k != WRITTEN_ROLE}
        if reasoning := reasoning_of(message):  # Each template reads one of these keys.
            clean |= dict.fromkeys(REASONING_KEYS, reasoning)
        is_named = role and (f"'{role}'" in source or f'"{role}"' in source)
        standard.append(clean)
        written.append(clean | {"role": role} if is_named else clean)
    if written != standard:
        yield chat._replace(messages=written)
    yield chat._replace(messages=standard)


def _empty_content(chat: Chat) -> Chat:
    return chat._replace(messages=[{"content": ""} | message for message in chat.messages])


def _whole_tools(chat: Chat) -> Chat:
    """OpenAI lets a function do without these, and gpt-oss's template does not."""

    def whole(function: dict[str, Any]) -> dict[str, Any]:
        absent = {"description": "", "parameters": {"type": "object", "properties": {}}}
        return function | {key: value for key, value in absent.items() if key not in function}

    tools = chat.tools and [tool | {"function": whole(tool["function"])} for tool in chat.tools]
    return chat._replace(tools=tools)


def _short_ids(chat: Chat) -> Chat:
    """Mistral's templates refuse an id that is not nine letters and digits."""

    def shortened(holder: dict[str, Any], key: str) -> dict[str, Any]:
        if key not in holder or re.fullmatch("[A-Za-z0-9]{9}", str(holder[key])):
            return holder
        return holder | {key: hashlib.sha256(ascii(holder[key]).encode()).hexdigest()[:9]}

    messages = [shortened(message, "tool_call_id") for message in chat.messages]
    return _each_call(chat._replace(messages=messages), lambda call: shortened(call, "id"))


def _text_arguments(chat: Chat) -> Chat:
    """As DeepSeek-V3's templates have them."""

    def changed(call: Call) -> Call:
        arguments = call["function"]["arguments"]
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False, default=str)
        return call | {"function": call["function"] | {"arguments": arguments}}

    return _each_call(chat, changed)


def _flat_calls(chat: Chat) -> Chat:
    """For a template that reads `call.name`, and not `call.function.name`."""

    def flat(call: Call) -> Call:
        return {key: item for key, item in (call | call["function"]).items() if key != "function"}

    return _each_call(chat, flat)


def _each_call(chat: Chat, change: Callable[[Call], Call]) -> Chat:
    messages = [
        m | {"tool_calls": [change(call) for call in m["tool_calls"]]} if "tool_calls" in m else m
        for m in chat.messages
    ]
    return chat._replace(messages=messages)


_CHANGES = (_empty_content, _whole_tools, _short_ids, _text_arguments, _flat_calls)
