"""The flags that turn a data set's rows into prompts."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta

from batchgen.formats.fields import folded
from batchgen.job.messages import MessagesTemplate, conversation_from
from batchgen.job.template import Template, root_of
from batchgen.protocol.errors import RequestError, UsageError
from batchgen.protocol.images import IMAGE_FIELDS, PDF_DPI
from batchgen.protocol.options import as_flag_errors, flag_name, non_defaults
from batchgen.protocol.prompt import (
    PROMPT_FIELDS,
    SHAREGPT_FIELD,
    Chat,
    Prompt,
    checked_chat_options,
    with_options,
)
from batchgen.protocol.schema import POOLING, PROMPTS, Flag, check_fields

_PROMPT_COLUMNS = (*PROMPT_FIELDS, SHAREGPT_FIELD)
# The other flags make one prompt of a row, so they cannot go with --program or --turns-field.
_FLAGS_FOR_CALLS = (
    "id_field",
    "chat",
    "system",
    "tools",
    "tool_choice",
    "reasoning_effort",
    "last_assistant_message",
)
# The chat options that each value of --last-assistant-message stands for.
_AFTER_ASSISTANT: dict[str, dict[str, bool]] = {
    "data": {},
    "continue": {"continue_final_message": True},
    "answer": {"add_generation_prompt": True},
}


@dataclass(frozen=True, kw_only=True)
class Rows:
    """Each field is the flag of the same name. See protocol/schema.py for the annotations."""

    prompt_field: Annotated[
        str | None, Flag(PROMPTS, "The column with the prompt. All others are data.", "NAME")
    ] = None
    pair_field: Annotated[
        str | None, Flag(POOLING, "The column with a second text, such as a passage.", "NAME")
    ] = None
    id_field: Annotated[str | None, Flag(PROMPTS, "The column with the id.", "NAME")] = None
    template: Annotated[
        str | None, Flag(PROMPTS, "A prompt with {column} placeholders.", "TEXT", reads_file=True)
    ] = None
    messages: Annotated[
        str | None,
        Flag(
            PROMPTS, "A conversation with placeholders, in YAML or JSON.", "JSON", reads_file=True
        ),
    ] = None
    image_field: Annotated[
        tuple[str, ...],
        Flag(PROMPTS, "A column of images. Implies --chat.", "NAME", repeatable=True),
    ] = ()
    pdf_dpi: Annotated[
        int, Meta(ge=1, le=2400), Flag(PROMPTS, "Draw the pages of PDFs at this resolution.")
    ] = PDF_DPI
    turns_field: Annotated[
        str | None, Flag(PROMPTS, "The column with a list of messages, to answer in turn.", "NAME")
    ] = None
    program: Annotated[
        str | None,
        Flag(PROMPTS, "Run this file's `async def main(row, llm)` for each row.", "FILE[:NAME]"),
    ] = None
    chat: Annotated[bool, Flag(PROMPTS, "Send each text prompt as a user message.")] = False
    system: Annotated[
        str | None, Flag(PROMPTS, "A system message. Implies --chat.", "TEXT", reads_file=True)
    ] = None
    tools: Annotated[
        str | None,
        Flag(
            PROMPTS, "Functions that the model may call. Implies --chat.", "JSON", reads_file=True
        ),
    ] = None
    tools_field: Annotated[
        str | None, Flag(PROMPTS, "The column with each row's tools. Implies --chat.", "NAME")
    ] = None
    tool_choice: Annotated[
        str | None, Flag(PROMPTS, "auto, none, required, or OpenAI's object for one tool.", "JSON")
    ] = None
    reasoning_effort: Annotated[
        str | None, Flag(PROMPTS, "none, low, medium, high and so on. Implies --chat.", "LEVEL")
    ] = None
    last_assistant_message: Annotated[
        Literal["data", "continue", "answer"] | None,
        Flag(
            PROMPTS,
            "What to do when a conversation ends with an assistant message: data keeps it as "
            "data, continue extends it, and answer starts a new turn. Default: the request fails.",
            "ACTION",
        ),
    ] = None

    def __post_init__(self) -> None:
        with as_flag_errors(self.__dataclass_fields__):
            check_fields(self)
            if self._chat_options.get("tools"):
                with_options(Chat([]), self._chat_options)
        if self.tools is not None and "tools" not in self._chat_options:
            raise UsageError("--tools is empty")
        if self.pair_field and self.makes_chats:
            raise UsageError("--pair-field pairs two plain texts, so it cannot make conversations")
        if self.template is not None and self.prompt_field:
            raise UsageError("give --template or --prompt-field, not both")
        if self.has_calls:
            flag = "program" if self.program is not None else "turns_field"
            allowed = (flag, *_FLAGS_FOR_CALLS, "pdf_dpi" if flag == "program" else "tools_field")
            if not getattr(self, flag):
                raise UsageError(f"{flag_name(flag)} is empty")
            for name in non_defaults(self, but=allowed):
                raise UsageError(f"give {flag_name(flag)} or {flag_name(name)}, not both")
        if self.messages is not None and (self.template is not None or self.prompt_field):
            raise UsageError("give only one of --messages, --template and --prompt-field")

    @functools.cached_property
    def has_template(self) -> bool:
        return bool(self.template) or self.messages is not None

    @functools.cached_property
    def has_fixed_template(self) -> bool:
        return self.template is not None and not self._prompt_columns

    def require_varied_prompts(self) -> None:
        """For an input that is not files. With no column and no image, all prompts are equal."""
        if self.messages is not None and not (self._prompt_columns or self.image_field):
            raise UsageError(
                "--messages names no column: write one as {question}, or pass --image-field"
            )
        if self.has_fixed_template and not self.image_field:
            raise UsageError(
                "--template names no column: write one as {question}, or in a LaTeX command as "
                "\\textbf{{question}}. For a column of images, pass --image-field."
            )

    def messages_template(self) -> MessagesTemplate | None:
        return None if self.messages is None else MessagesTemplate(conversation_from(self.messages))

    @property
    def has_calls(self) -> bool:
        """Whether a row makes several requests, through job/programs/."""
        return self.program is not None or self.turns_field is not None

    @functools.cached_property
    def makes_chats(self) -> bool:
        implied = self._chat_options or self.tools_field or self.image_field or self.turns_field
        implied = implied or self.messages
        return self.chat or self.system is not None or bool(implied)

    @functools.cached_property
    def _chat_options(self) -> dict[str, Any]:
        return checked_chat_options(vars(self))

    @functools.cached_property
    def _prompt_columns(self) -> set[str]:
        if messages := self.messages_template():
            return set(map(folded, messages.columns))
        if self.template is not None:
            return set(map(folded, Template(self.template, "--template").columns))
        field = self.prompt_field or self.turns_field
        return set(map(folded, (field, root_of(field)) if field else _PROMPT_COLUMNS))

    @functools.cached_property
    def image_columns(self) -> tuple[str, ...]:
        """If a flag makes the prompt, then a column called `image` is data like any other."""
        has_flag = self.prompt_field or self.template or self.messages or self.has_calls
        return self.image_field or (() if has_flag else IMAGE_FIELDS)

    def is_prompt(self, column: str) -> bool:
        if self.pair_field and folded(column) == folded(self.pair_field):
            return True
        if self.program:  # It may read any column.
            return bool(column)
        if not self._prompt_columns:
            return self.is_image(column)
        return folded(column) in self._prompt_columns

    def is_image(self, column: str) -> bool:
        return folded(column) in map(folded, self.image_columns)

    def with_flags(
        self, prompt: Prompt, own: Mapping[str, Any], system: str | None, data: dict[str, Any]
    ) -> Prompt:
        """Applies the flags to a prompt. The line's system message and `own` options override them.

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
        if own or self._chat_options:
            prompt = with_options(prompt, self._merged_options(own))
        if self.last_assistant_message and isinstance(prompt, Chat):
            return _after_assistant(prompt, self.last_assistant_message, data)
        return prompt

    def _merged_options(self, own: Mapping[str, Any]) -> dict[str, Any]:
        flagged = dict(self._chat_options)
        if own.get("tools") == []:
            flagged.pop("tool_choice", None)
        if "reasoning_effort" in own.get("chat_template_kwargs", ()):
            flagged.pop("reasoning_effort", None)
        return {**flagged, **own}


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
