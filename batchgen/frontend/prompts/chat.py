"""From a conversation to text, by the model's chat template or the user's.

A template is judged by what it renders, and a conversation that does not all reach the text fails.
"""

import contextlib
import datetime
import functools
import re
import string
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from batchgen.frontend.prompts.chat_code import apply_jinja, chat_code, takes_batches
from batchgen.frontend.prompts.chat_forms import (
    as_parts,
    first_missing,
    forms_of,
    marked,
    with_thinking_parts,
)
from batchgen.models.transformers_private import private
from batchgen.protocol.chat_options import EFFORTS, RESERVED_VARIABLES, quoted_false
from batchgen.protocol.conversation import Message, has_images, parts_of
from batchgen.protocol.defaults import Defaults
from batchgen.protocol.errors import BatchgenError, RequestError, UsageError, brief, shown
from batchgen.protocol.prompt import Chat
from batchgen.protocol.sampling_params import checked_text

_CONTINUE, _CUE = "continue_final_message", "add_generation_prompt"
_QUESTION = {"role": "user", "content": "What is 6 times 7?"}
_ANSWER = {"role": "assistant", "content": "It is 42."}
_MAX_SHAPES = 1024
_THINKING_PART = re.compile(r"""type['"]?\]? *== *['"]thinking""")
_HARMONY_EFFORTS = ("low", "medium", "high")  # gpt-oss was trained with no others.
_NO_TEMPLATE = "has no chat template: give --chat-template"
_UNRUN_CODE = (
    "has no chat template, but has tokenizer code that may hold its chat format: pass "
    "--trust-remote-code to run that code, or give --chat-template"
)
_NO_CUE = (
    "the chat template does not open the assistant's turn, so the model could write as someone "
    "else: give --chat-template one that does, or set add_generation_prompt to false"
)


class _TemplateFailed(RequestError):
    """`is_refusal` if the template raised this on purpose, and did not just trip."""

    def __init__(self, error: Exception) -> None:
        super().__init__(f"the chat template failed: {brief(error)}")
        self.is_refusal = type(error).__name__ == "TemplateError"


class ChatTemplate:
    """`tokenizer` is transformers'. A `source` replaces the template that it came with.

    `processor_source` finds the template of the model's processor, if that has its own.
    `has_unrun_code` if the checkpoint has a tokenizer of its own, which was not trusted.

    Attributes:
        text: the template's, or that of the tokenizer's code if this writes conversations.
        absence: what to say, after the model's name, if there is neither.
    """

    def __init__(
        self,
        tokenizer: Any,
        source: str | None,
        variables: Mapping[str, Any] | None,
        defaults: Defaults,
        processor_source: Callable[[], str | None] = lambda: None,
        has_unrun_code: bool = False,
    ) -> None:
        self._tokenizer, self.variables = tokenizer, dict(variables or {})
        if reserved := self.variables.keys() & RESERVED_VARIABLES:
            raise UsageError(f"--chat-template-kwargs cannot set {min(reserved)}")
        self._code = code = chat_code(tokenizer)
        self._source_for_images = functools.cache(lambda: source or code or processor_source())
        if key := quoted_false(self.variables):
            raise UsageError(f"--chat-template-kwargs has false in quotes for {key}: remove them")
        if source or not code:
            tokenizer.chat_template = source or tokenizer.chat_template or self._source_for_images()
        self.text = str(tokenizer.chat_template or code or "")
        self.exists = bool(self.text)
        self.absence = _UNRUN_CODE if has_unrun_code else _NO_TEMPLATE
        if has_unrun_code and self.variables and not self.exists:
            raise UsageError(f"--chat-template-kwargs cannot be used: the model {self.absence}")
        if unread := _unread(self.variables, self.text):
            raise UsageError(
                f"--chat-template-kwargs sets {unread}, which the chat template does not read"
            )
        self._answers_after_assistant = defaults.answer_after_assistant
        self._clock = _fixed_clock(datetime.date.fromisoformat(defaults.date))
        self._sound_shapes: set[object] = set()
        self._takes_batches = takes_batches(tokenizer)
        self._takes_parts = functools.lru_cache(maxsize=16)(self._probe_parts)
        self._lacks_cue = functools.lru_cache(maxsize=16)(self._probe_cue)

    def render(self, chat: Chat) -> str:
        """A full check renders twice. Plain lines mostly share a shape, which is checked once."""
        shape = _shape(chat)
        if shape in self._sound_shapes:
            text = self._apply(chat)
            if _holds_in_order(text, chat.messages):
                return checked_text("the conversation", text)

        if any("image" in part for message in chat.messages for part in parts_of(message)):
            raise RequestError("images cannot be used in this kind of request", "unsupported")
        form = self._sound_form(chat)
        text = checked_text("the conversation", self._apply(form))
        self._check_options(chat)
        if shape and form == chat and len(self._sound_shapes) < _MAX_SHAPES:
            self._sound_shapes.add(shape)
        return text

    def render_all(self, chats: list[Chat]) -> list[str]:
        """Those of one checked shape take one call of transformers. "" is left for `render`."""
        texts, by_shape = [""] * len(chats), defaultdict(list)
        for index, chat in enumerate(chats):
            if self._takes_batches and (shape := _shape(chat)) in self._sound_shapes:
                by_shape[shape].append(index)
                continue
            with contextlib.suppress(RequestError):
                texts[index] = self.render(chat)
        for indices in by_shape.values():
            with contextlib.suppress(RequestError):
                rendered = self._apply_all([chats[index] for index in indices])
                for index, text in zip(indices, rendered, strict=True):
                    if _holds_in_order(text, chats[index].messages):
                        texts[index] = checked_text("the conversation", text)
        return texts

    def source(self, chat: Chat) -> str:
        """The template's text. A model may have another one for conversations with tools."""
        if chat.chat_template:
            return chat.chat_template
        if has_images(chat.messages) and (source := self._source_for_images()):
            return source
        if not self.exists:
            raise RequestError(f"the model {self.absence}", "unsupported")
        if not self._tokenizer.chat_template:
            return self.text
        try:
            return str(self._tokenizer.get_chat_template(None, self._variables(chat).get("tools")))
        except ValueError as error:
            raise RequestError(f"{brief(error)} Give --chat-template.", "unsupported") from None

    def require_cue(self) -> None:
        """Refuse a job whose every conversation would fail for want of a cue."""
        if self._variables(Chat([]))[_CUE] and self._lacks_cue(None):
            raise BatchgenError(_NO_CUE)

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
        source = self.source(chat)
        text: str = self._text(self._messages(chat, source), self._variables(chat), source)
        return text

    def _apply_all(self, chats: list[Chat]) -> list[str]:
        """They must have the same options."""
        source = self.source(chats[0])
        _flatten_globals(self._with_clock(source))
        conversations = [self._messages(chat, source) for chat in chats]
        texts: list[str] = self._text(conversations, self._variables(chats[0]), source)
        return texts

    def _messages(self, chat: Chat, source: str) -> list[Message]:
        messages = as_parts(chat.messages) if self._takes_parts(source) else chat.messages
        return with_thinking_parts(messages) if _reads_only_thinking_parts(source) else messages

    def _text(self, messages: list[Any], variables: dict[str, Any], source: str) -> Any:
        """Of one conversation, or a list of texts for a list of them."""
        apply = self._tokenizer.apply_chat_template
        if source != self._code:
            variables = variables | {"chat_template": self._with_clock(source)}
            apply = functools.partial(apply_jinja, self._tokenizer) if self._code else apply
        try:
            return apply(messages, tokenize=False, **variables)
        except Exception as error:  # A template can raise anything.
            raise _TemplateFailed(error) from None

    def _with_clock(self, source: str) -> str:
        return self._clock + source if "strftime_now" in source else source

    def _probe_parts(self, source: str) -> bool:
        def shows(messages: list[Message]) -> bool:
            try:
                return _QUESTION["content"] in self._text(messages, {}, source)
            except _TemplateFailed:
                return False

        return not shows([_QUESTION]) and shows(as_parts([_QUESTION]))

    def _check_options(self, chat: Chat) -> None:
        """Fail a conversation whose prompt would not be what its options ask for."""
        source, variables = self.source(chat), self._variables(chat)
        own = chat.chat_template_kwargs or {}
        is_decided = variables[_CONTINUE] or _CUE in (self.variables | own | chat.options)
        ends_with_answer = chat.messages[-1]["role"] == "assistant"
        if ends_with_answer and not (is_decided or self._answers_after_assistant):
            raise RequestError(
                "the conversation ends with the assistant's message, which may be a reference "
                "answer: pass --last-assistant-message data, continue or answer, or set "
                "continue_final_message or add_generation_prompt"
            )
        if unread := _unread(own, source):
            raise RequestError(
                f"the chat template does not read {unread}: check its name, or remove it",
                "unsupported",
            )
        effort = variables.get("reasoning_effort")
        if effort and not _takes_effort(source, effort, bool(chat.reasoning_effort)):
            raise RequestError(
                f"the chat template does not support reasoning_effort {shown(effort)}: "
                + ("choose another level" if "reasoning_effort" in source else "remove it"),
                "unsupported",
            )
        if variables[_CUE] and self._lacks_cue(chat.chat_template):
            raise RequestError(_NO_CUE, "unsupported")
        if variables[_CONTINUE] and source == self._code and not self._code_continues():
            raise RequestError(
                f"the tokenizer's code does not support {_CONTINUE}: give --chat-template",
                "unsupported",
            )

    def _code_continues(self) -> bool:
        """transformers leaves a template's last message open. Code may ignore the option."""
        text = self._apply(Chat([_QUESTION, _ANSWER], continue_final_message=True))
        return text.endswith(_ANSWER["content"])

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
        except RequestError:
            return False
        before, answer, _ = answered.partition(_ANSWER["content"])
        return bool(answer) and cued == bare and len(before.rstrip()) > len(cued.rstrip())


def _unread(variables: Mapping[str, Any], source: str) -> str | None:
    """A variable that the template never names, so that setting it would have no effect."""
    names = variables.keys() - {*Chat._fields} | variables.keys() & {"reasoning_effort"}
    return min((name for name in names if name not in source), default=None)


def _takes_effort(source: str, effort: str, sets_switch: bool) -> bool:
    """`sets_switch` if `enable_thinking` is set to match the effort."""
    if sets_switch and "enable_thinking" in source:
        return True
    if "reasoning_effort" not in source:
        return False
    if "<|channel|>" in source:
        return effort in _HARMONY_EFFORTS
    levels = [level for level in EFFORTS if f"'{level}'" in source or f'"{level}"' in source]
    if len(levels) > 1:  # It lists those that it knows, and may put its default for any other.
        return effort in levels or effort not in EFFORTS
    return effort != "none" or effort in levels


@functools.lru_cache(maxsize=16)
def _reads_only_thinking_parts(source: str) -> bool:
    return "reasoning_content" not in source and bool(_THINKING_PART.search(source))


def _flatten_globals(source: str) -> None:
    """Jinja copies them from a `ChainMap` at each rendering, which takes a third of its time."""
    with contextlib.suppress(BatchgenError):  # Only speed depends on this member of transformers.
        template = private("compile_jinja_template")(source)
        template.globals = dict(template.globals)


def _fixed_clock(date: datetime.date) -> str:
    """A Jinja macro that replaces transformers' `strftime_now`, and always gives this date.

    transformers lets no Python function reach a template, so each directive is looked up.
    """
    codes = [*string.ascii_letters, *(f"-{letter}" for letter in "dmHIjMS")]
    values = {code: date.strftime(f"%{code}") for code in codes}
    return (
        "{% macro strftime_now(format) %}"
        f"{{% set values = {values!r} %}}"
        "{% for part in format.split('%') %}"
        "{% set size = 2 if part.startswith('-') else 1 %}"
        "{{ part if loop.first else values[part[:size]] + part[size:] }}"
        "{% endfor %}"
        "{% endmacro %}\n"
    )


def _shape(chat: Chat) -> object:
    """All of a plain conversation but its text. None for one with tools, images or other keys."""
    turns = []
    for message in chat.messages:
        if len(message) != 2 or type(message["content"]) is list:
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
