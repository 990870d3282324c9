"""The flags that turn a data set's rows into prompts."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from batchgen.data.errors import RequestError, UsageError, shown
from batchgen.data.prompt import PROMPT_FIELDS, Chat, Prompt
from batchgen.job.readers.records import Row

_PLACE = re.compile(r"\{([^{}\n]{1,200})\}")


@dataclass(frozen=True, kw_only=True)
class Rows:
    prompt_field: str | None = None
    id_field: str | None = None
    template: str | None = None
    chat: bool = False
    system: str | None = None

    def __post_init__(self) -> None:
        if self.template is not None and self.prompt_field:
            raise UsageError("give --template or --prompt-field, not both")
        if self.template is not None and not self.places:
            raise UsageError("--template names no column: write one as {question}")

    @property
    def makes_chats(self) -> bool:
        return self.chat or self.system is not None

    @property
    def places(self) -> list[str]:
        """Whatever the template has in braces. Those that name no column are text."""
        return _PLACE.findall(self.template or "")

    def is_prompt(self, column: str) -> bool:
        names = self.places or ([self.prompt_field] if self.prompt_field else PROMPT_FIELDS)
        return any(folded(column) == folded(name) for name in names)

    def fill(self, values: Mapping[str, Any]) -> str:
        """One pass, so braces inside the values stay text."""

        def text(place: re.Match[str]) -> str:
            value = values.get(place[1], place[0])
            return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

        return _PLACE.sub(text, self.template or "")

    def dressed(self, prompt: Prompt) -> Prompt:
        """Apply `--chat` and `--system`. A conversation's own system message is kept."""
        if isinstance(prompt, str) and self.makes_chats:
            prompt = Chat([{"role": "user", "content": prompt}])
        if self.system is None:
            return prompt
        if not isinstance(prompt, Chat):
            raise RequestError(
                "--system cannot be added to token ids or a completion", "unsupported"
            )
        if prompt.messages[0]["role"] == "system":
            return prompt
        return Chat([{"role": "system", "content": self.system}, *prompt.messages])


def folded(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def column(fields: Mapping[str, Any], name: str) -> str | None:
    """The key under which `fields` has the column `name`."""
    if name in fields:
        return name
    if not isinstance(fields, Row):
        return None
    return next((key for key in fields if folded(key) == folded(name)), None)


def missing(wanted: str, fields: Mapping[str, Any], remedy: str) -> RequestError:
    found = ", ".join(map(shown, list(fields)[:20])) or "none"
    return RequestError(f"the line has no {wanted}. Its fields: {found}. {remedy}".rstrip())
