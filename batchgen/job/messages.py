"""`--messages`: a conversation whose messages have placeholders, as `--template` has."""

import contextlib
import json
from collections.abc import Mapping
from typing import Any, cast

from batchgen.job.template import Template
from batchgen.protocol.constraints import to_json
from batchgen.protocol.conversation import parts_of
from batchgen.protocol.errors import RequestError, UsageError
from batchgen.protocol.prompt import Chat, checked_prompt
from batchgen.protocol.sampling_params import checked_text


class MessagesTemplate:
    """For one pass over the input."""

    def __init__(self, chat: Chat) -> None:
        self._chat = chat
        parts = (part for message in chat.messages for part in parts_of(message))
        texts = [part["text"] for part in parts if part.get("text")]
        self._templates = {text: Template(text, "--messages") for text in texts}
        self.columns = {name for template in self._templates.values() for name in template.columns}

    def fill(self, row: Mapping[str, Any], has_images: bool = False) -> Chat:
        """`has_images` says that images will be added, which make each row's prompt its own."""
        filled = {text: template.fill(row) for text, template in self._templates.items()}
        if not (has_images or any(text.cells for text in filled.values())):
            raise RequestError("the line has no column that --messages names")
        for text in filled.values():
            checked_text("a message", text)

        def content(given: Any) -> Any:
            if not isinstance(given, list):
                return filled.get(given, given)
            return [
                part | {"text": content(part["text"])} if "text" in part else part for part in given
            ]

        messages = [one | {"content": content(one["content"])} for one in self._chat.messages]
        return self._chat._replace(messages=messages)


def conversation_from(text: str) -> Chat:
    """`text` is a list of messages, or an object with only `messages`, in JSON or YAML."""
    found = parsed_messages(text)
    messages = found["messages"] if isinstance(found, dict) and [*found] == ["messages"] else found
    if not isinstance(messages, list):
        raise UsageError("--messages must be a list of messages. For a file, write @ and its name.")
    for number, message in enumerate(messages, 1):
        if isinstance(message, dict) and not isinstance(message.get("content"), str | list | None):
            raise UsageError(
                f"message {number} of --messages is not text: put its content in quotes"
            )
    try:
        to_json("a message", messages)
        return cast(Chat, checked_prompt("messages", messages))
    except RequestError as error:
        raise UsageError(f"in --messages, {error}") from None


def parsed_messages(text: str) -> Any:
    import yaml

    with contextlib.suppress(ValueError, RecursionError):  # YAML refuses JSON's tabs.
        return json.loads(text)
    try:
        return yaml.safe_load(text)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UsageError(
            f"--messages is not YAML or JSON: {' '.join(str(error).split())}. Put quotes around "
            "text with braces or colons."
        ) from None
