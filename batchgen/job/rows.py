"""The flags that turn a data set's rows into prompts."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from batchgen.formats.fields import folded
from batchgen.job.template import Template, root_of
from batchgen.protocol.chat_options import checked_chat_options
from batchgen.protocol.errors import RequestError, UsageError
from batchgen.protocol.options import flag_name, one_of
from batchgen.protocol.prompt import PROMPT_FIELDS, SHAREGPT_FIELD, Chat, Prompt, with_options

_PROMPT_COLUMNS = (*PROMPT_FIELDS, SHAREGPT_FIELD)
# The chat options that each value of --last-assistant-message stands for.
_AFTER_ASSISTANT: dict[str, dict[str, bool]] = {
    "data": {},
    "continue": {"continue_final_message": True},
    "answer": {"add_generation_prompt": True},
}


@dataclass(frozen=True, kw_only=True)
class Rows:
    prompt_field: str | None = None
    id_field: str | None = None
    template: str | None = None
    chat: bool = False
    system: str | None = None
    tools: str | None = None  # JSON
    tools_field: str | None = None
    tool_choice: str | None = None
    reasoning_effort: str | None = None
    last_assistant_message: str | None = None

    def __post_init__(self) -> None:
        if self.last_assistant_message is not None:
            one_of("--last-assistant-message", self.last_assistant_message, _AFTER_ASSISTANT)
        if self.tools is not None and "tools" not in self._chat_options:
            raise UsageError("--tools is empty")
        if self._chat_options.get("tools"):
            try:
                with_options(Chat([]), self._chat_options)
            except RequestError as error:
                raise _of_flag(error) from None
        if self.template is not None and self.prompt_field:
            raise UsageError("give --template or --prompt-field, not both")
        if self.template is not None and not self._prompt_columns:
            raise UsageError(
                "--template names no column: write one as {question}, or in a LaTeX command as "
                "\\textbf{{question}}"
            )

    @property
    def makes_chats(self) -> bool:
        return self.chat or self.system is not None or bool(self._chat_options or self.tools_field)

    @functools.cached_property
    def _chat_options(self) -> dict[str, Any]:
        try:
            return checked_chat_options(vars(self))
        except RequestError as error:
            raise _of_flag(error) from None

    @functools.cached_property
    def _prompt_columns(self) -> set[str]:
        if self.template is not None:
            return set(map(folded, Template(self.template, "--template").columns))
        field = self.prompt_field
        return set(map(folded, (field, root_of(field)) if field else _PROMPT_COLUMNS))

    def is_prompt(self, column: str) -> bool:
        return folded(column) in self._prompt_columns

    def with_flags(
        self, prompt: Prompt, own: Mapping[str, Any], system: str | None, data: dict[str, Any]
    ) -> Prompt:
        """Apply the flags to a prompt. A line's system message and its `own` chat options win.

        A message that --last-assistant-message sets aside is added to `data`.
        """
        if isinstance(prompt, str) and self.makes_chats:
            prompt = Chat([{"role": "user", "content": prompt}])
        if system is not None:
            if not isinstance(prompt, Chat):
                raise RequestError(
                    "a system message needs messages, or text with --chat", "unsupported"
                )
            if prompt.messages[0]["role"] != "system":
                message = {"role": "system", "content": system}
                prompt = prompt._replace(messages=[message, *prompt.messages])
        flagged = dict(self._chat_options)
        if own.get("tools") == []:
            flagged.pop("tool_choice", None)
        if "reasoning_effort" in own.get("chat_template_kwargs", ()):
            flagged.pop("reasoning_effort", None)
        prompt = with_options(prompt, {**flagged, **own})
        if self.last_assistant_message and isinstance(prompt, Chat):
            return _after_assistant(prompt, self.last_assistant_message, data)
        return prompt


def _after_assistant(chat: Chat, action: str, data: dict[str, Any]) -> Prompt:
    *earlier, last = chat.messages
    own = (chat.chat_template_kwargs or {}) | chat.options
    is_decided = own.get("continue_final_message") or "add_generation_prompt" in own
    if last["role"] != "assistant" or is_decided:
        return chat
    if action != "data":
        return with_options(chat, _AFTER_ASSISTANT[action])
    if not earlier:
        raise RequestError("the conversation has only the assistant's message", "empty_prompt")
    if "last_assistant_message" in data:
        raise RequestError("the line already has a field last_assistant_message: rename it")
    data["last_assistant_message"] = last
    return chat._replace(messages=earlier)


def _of_flag(error: RequestError) -> UsageError:
    name, rest = str(error).split(" ", 1)
    return UsageError(f"{flag_name(name)} {rest}" if name in Chat._fields else str(error))
