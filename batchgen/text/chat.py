"""From a conversation to text, by the model's chat template or the user's.

A template is judged by what it renders, and a conversation that does not all reach the text fails.
"""

import functools
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from batchgen.data.chat_options import RESERVED_VARIABLES
from batchgen.data.conversation import Message
from batchgen.data.errors import RequestError, UsageError, brief
from batchgen.data.prompt import Chat
from batchgen.data.sampling_params import checked_text
from batchgen.text.chat_forms import as_parts, first_missing, forms_of, marked
from batchgen.text.transformers_private import private

log = logging.getLogger("batchgen")

_CONTINUE, _CUE = "continue_final_message", "add_generation_prompt"
_STOPPED_CLOCK = "{% macro strftime_now(format) %}1999-12-31{% endmacro %}"
_QUESTION = {"role": "user", "content": "What is 6 times 7?"}
_ANSWER = {"role": "assistant", "content": "It is 42."}
_MOST_SHAPES = 1024


class _TemplateFailed(RequestError):
    """`is_refusal` if the template raised this on purpose, and did not just trip."""

    def __init__(self, error: Exception) -> None:
        super().__init__(f"the chat template failed: {brief(error)}")
        self.is_refusal = type(error).__name__ == "TemplateError"


class ChatTemplate:
    """`tokenizer` is transformers'. A `source` replaces the template that it came with."""

    def __init__(
        self, tokenizer: Any, source: str | None, variables: Mapping[str, Any] | None
    ) -> None:
        self._tokenizer, self.variables = tokenizer, dict(variables or {})
        if reserved := self.variables.keys() & RESERVED_VARIABLES:
            raise UsageError(f"--chat-template-kwargs cannot set {min(reserved)}")
        tokenizer.chat_template = source or tokenizer.chat_template
        self.exists = bool(tokenizer.chat_template)
        self._sound_shapes: set[object] = set()
        self._warned: set[str] = set()
        self._takes_parts = functools.lru_cache(maxsize=16)(self._probe_parts)
        self._lacks_cue = functools.lru_cache(maxsize=16)(self._probe_cue)

    def render(self, chat: Chat) -> str:
        """A full check renders twice. Plain lines mostly share a shape, which is checked once."""
        shape = _shape(chat)
        if shape in self._sound_shapes:
            text = self._apply(chat)
            if _holds_in_order(text, chat.messages):
                return checked_text("the conversation", text)

        form = self._sound_form(chat)
        text = checked_text("the conversation", self._apply(form))
        self._warn_of_surprises(form, text)
        if shape and form == chat and len(self._sound_shapes) < _MOST_SHAPES:
            self._sound_shapes.add(shape)
        return text

    def source(self, chat: Chat) -> str:
        """The template's text. A model may have another one for conversations with tools."""
        if chat.chat_template:
            return chat.chat_template
        if not self.exists:
            raise RequestError(
                "the model has no chat template: give --chat-template", "unsupported"
            )
        try:
            return str(self._tokenizer.get_chat_template(None, self._variables(chat).get("tools")))
        except ValueError as error:
            raise RequestError(f"{brief(error)} Give --chat-template.", "unsupported") from None

    def continues(self, chat: Chat) -> bool:
        """Whether the reply goes on with the last message."""
        return bool(self._variables(chat)[_CONTINUE])

    def _variables(self, chat: Chat) -> dict[str, Any]:
        """A line's fields win over its `chat_template_kwargs`, and those over the flag's."""
        own = dict(chat.chat_template_kwargs or {})
        if effort := chat.reasoning_effort:  # Most templates that reason have only a switch.
            own = {"enable_thinking": effort != "none"} | own | {"reasoning_effort": effort}
        fields = {
            "tools": chat.tools,
            _CONTINUE: chat.continue_final_message,
            _CUE: chat.add_generation_prompt,
        }
        own |= {name: value for name, value in fields.items() if value is not None}
        for one, other in ((_CONTINUE, _CUE), (_CUE, _CONTINUE)):
            if own.get(one):
                own.setdefault(other, False)
        variables = self.variables | own
        return {_CONTINUE: False, _CUE: not variables.get(_CONTINUE)} | variables

    def _sound_form(self, chat: Chat) -> Chat:
        """The first form of which the template renders every part."""
        failures: list[_TemplateFailed] = []
        omission = None
        for form in forms_of(chat, self.source(chat)):
            with_marks, names = marked(form)
            try:
                missing = first_missing(self._apply(with_marks), names)
            except _TemplateFailed as failure:
                failures.append(failure)
                continue
            if not missing:
                return form
            omission = omission or missing
        raise omission or RequestError(str(max(failures, key=lambda one: one.is_refusal)))

    def _apply(self, chat: Chat) -> str:
        source = chat.chat_template
        messages = as_parts(chat.messages) if self._takes_parts(source) else chat.messages
        return self._text(messages, self._variables(chat), source)

    def _text(self, messages: list[Message], variables: dict[str, Any], source: str | None) -> str:
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages, tokenize=False, chat_template=source, **variables
            )
        except Exception as error:  # A template can raise anything.
            raise _TemplateFailed(error) from None
        return text

    def _probe_parts(self, source: str | None) -> bool:
        def shows(messages: list[Message]) -> bool:
            try:
                return _QUESTION["content"] in self._text(messages, {}, source)
            except _TemplateFailed:
                return False

        return not shows([_QUESTION]) and shows(as_parts([_QUESTION]))

    def _warn_of_surprises(self, chat: Chat, text: str) -> None:
        source, variables = self.source(chat), self._variables(chat)
        chosen = self.variables | (chat.chat_template_kwargs or {}) | chat.options
        if chat.messages[-1]["role"] == "assistant" and not chosen.keys() & {_CONTINUE, _CUE}:
            self._warn(
                "closed",
                "A conversation ends with an assistant's message, which is closed, and a new turn "
                "begins. To go on with that message, set continue_final_message.",
            )
        is_switched = chat.reasoning_effort and "enable_thinking" in source
        for name in chosen.keys() - {*Chat._fields} | chosen.keys() & {"reasoning_effort"}:
            if name not in source and not (name == "reasoning_effort" and is_switched):
                self._warn(
                    "unread", f"The chat template does not read {name}, so it has no effect."
                )
        if "date" not in self._warned and self._writes_date(chat, source, text):
            remedy = (
                'Fix it with --chat-template-kwargs \'{"date_string": "26 Jul 2024"}\''
                if "date_string" in source
                else "Give --chat-template a copy that has a fixed date in place of strftime_now."
            )
            self._warn(
                "date",
                f"The chat template writes today's date, so results can differ tomorrow. {remedy}",
            )
        if getattr(self._tokenizer, "sanitize_control_tokens", False):
            self._warn(
                "sanitize",
                "The tokenizer sets sanitize_control_tokens, which is not applied: a special "
                "token that is spelt out in a message counts as that token.",
            )
        if variables[_CUE] and self._lacks_cue(chat.chat_template):
            self._warn(
                "cue",
                "The chat template does not open the assistant's turn, so the model may write as "
                "someone else. Give --chat-template one that heeds add_generation_prompt.",
            )

    def _writes_date(self, chat: Chat, source: str, text: str) -> bool:
        if "strftime_now" not in source:
            return False
        try:
            return self._apply(chat._replace(chat_template=_STOPPED_CLOCK + source)) != text
        except _TemplateFailed:  # It read the clock, and wanted another format.
            return True

    def _probe_cue(self, source: str | None) -> bool:
        """Whether the template writes something before an answer that it does not write for ours.

        Ignoring `add_generation_prompt` is no proof: Mistral's cue is the end of the user's turn.
        """
        asked = Chat(
            [_QUESTION],
            add_generation_prompt=False,
            continue_final_message=False,
            chat_template=source,
        )
        try:
            bare, cued = self._apply(asked), self._apply(asked._replace(add_generation_prompt=True))
            answered = self._apply(asked._replace(messages=[_QUESTION, _ANSWER]))
        except _TemplateFailed:
            return False
        before, answer, _ = answered.partition(_ANSWER["content"])
        return bool(answer) and cued == bare and len(before.rstrip()) > len(cued.rstrip())

    def _warn(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            log.warning("%s", message)


def _shape(chat: Chat) -> object:
    """All of a plain conversation but its text. None for one with tools or other keys."""
    turns = []
    for message in chat.messages:
        if len(message) != 2:
            return None
        turns.append((message["role"], not message["content"].strip()))
    return None if chat.tools else (tuple(turns), repr(chat[1:]))


def _holds_in_order(text: str, messages: list[Message]) -> bool:
    place = 0
    for message in messages:
        content = message["content"].strip()
        if (found := text.find(content, place)) < 0:
            return False
        if message["role"] != "system":  # Some templates move it to the last turn.
            place = found + len(content)
    return True


def read_chat_template(source: str) -> str:
    """`--chat-template` is a Jinja template, or the path of one."""
    render_jinja_template = private("render_jinja_template")
    if "{{" not in source and "{%" not in source:
        try:
            source = Path(source).read_text(encoding="utf-8-sig")
        except (OSError, ValueError) as error:
            raise UsageError(
                f"--chat-template is no template and no file: {brief(error)}"
            ) from None
    try:
        render_jinja_template([], chat_template=source)
    except Exception as error:
        raise UsageError(f"--chat-template is not valid Jinja: {brief(error)}") from None
    return source
