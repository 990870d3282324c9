"""From a conversation to text, by the model's chat template or the user's."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from batchgen.data.errors import RequestError, UsageError, brief
from batchgen.data.sampling_params import checked_text
from batchgen.text.transformers_private import private

log = logging.getLogger("batchgen")
# Arguments of `apply_chat_template` that change its result's form, not the template's text.
_RESERVED = ("conversation", "tokenize", "chat_template", "return_dict", "return_tensors")


class ChatTemplate:
    """`tokenizer` is transformers'. A `source` replaces the template that it came with."""

    def __init__(
        self, tokenizer: Any, source: str | None, variables: Mapping[str, Any] | None
    ) -> None:
        self._tokenizer, self.variables = tokenizer, dict(variables or {})
        if reserved := self.variables.keys() & _RESERVED:
            raise UsageError(f"--chat-template-kwargs cannot set {min(reserved)}")
        tokenizer.chat_template = source or tokenizer.chat_template
        self.exists = bool(tokenizer.chat_template)
        self._dated = "strftime_now" in str(tokenizer.chat_template)

    def render(self, messages: list[dict[str, Any]], **overrides: Any) -> str:
        if not self.exists:
            raise RequestError(
                "the model has no chat template: give --chat-template", "unsupported"
            )
        if self._dated and "date_string" not in self.variables:
            self._dated = False
            log.warning(
                "The chat template may write today's date, so results can differ tomorrow. Llama's "
                'takes a fixed one: --chat-template-kwargs \'{"date_string": "26 Jul 2024"}\''
            )
        continuing = self.variables.get("continue_final_message", False)
        variables = {"add_generation_prompt": not continuing} | self.variables | overrides
        try:
            text = self._tokenizer.apply_chat_template(messages, tokenize=False, **variables)
        except Exception as error:  # A template can raise anything.
            raise RequestError(f"the chat template failed: {brief(error)}") from None
        return checked_text("the conversation", text)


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
