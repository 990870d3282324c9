"""The flags that turn a data set's rows into prompts."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from batchgen.data.chat_options import checked_chat_options
from batchgen.data.errors import RequestError, UsageError
from batchgen.data.options import flag_name
from batchgen.data.prompt import PROMPT_FIELDS, SHAREGPT_FIELD, Chat, Prompt, with_options
from batchgen.job.fields import folded
from batchgen.job.template import columns_named

_PROMPT_COLUMNS = (*PROMPT_FIELDS, SHAREGPT_FIELD)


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

    def __post_init__(self) -> None:
        if self.tools is not None and "tools" not in self._chat_options:
            raise UsageError("--tools is empty")
        if self._chat_options.get("tools"):
            try:
                with_options(Chat([]), self._chat_options)
            except RequestError as error:
                raise _of_flag(error) from None
        if self.template is not None and self.prompt_field:
            raise UsageError("give --template or --prompt-field, not both")
        if self.template is not None and not self.places:
            raise UsageError("--template names no column: write one as {question}")

    @property
    def makes_chats(self) -> bool:
        return self.chat or self.system is not None or bool(self._chat_options or self.tools_field)

    @functools.cached_property
    def _chat_options(self) -> dict[str, Any]:
        try:
            return checked_chat_options(vars(self))
        except RequestError as error:
            raise _of_flag(error) from None

    @property
    def places(self) -> tuple[str, ...]:
        """The columns that the template may name."""
        return columns_named(self.template or "")

    def is_prompt(self, column: str) -> bool:
        names = self.places or ([self.prompt_field] if self.prompt_field else _PROMPT_COLUMNS)
        return any(folded(column) == folded(name) for name in names)

    def dressed(self, prompt: Prompt, own: Mapping[str, Any]) -> Prompt:
        """Apply the flags. A line's system message and its `own` chat options win over them."""
        if isinstance(prompt, str) and self.makes_chats:
            prompt = Chat([{"role": "user", "content": prompt}])
        if self.system is not None:
            if not isinstance(prompt, Chat):
                raise RequestError(
                    "--system cannot be added to token ids or a completion", "unsupported"
                )
            if prompt.messages[0]["role"] != "system":
                system = {"role": "system", "content": self.system}
                prompt = prompt._replace(messages=[system, *prompt.messages])
        flagged = dict(self._chat_options)
        if own.get("tools") == []:
            flagged.pop("tool_choice", None)
        if "reasoning_effort" in own.get("chat_template_kwargs", ()):
            flagged.pop("reasoning_effort", None)
        return with_options(prompt, {**flagged, **own})


def _of_flag(error: RequestError) -> UsageError:
    name, rest = str(error).split(" ", 1)
    return UsageError(f"{flag_name(name)} {rest}" if name in Chat._fields else str(error))
