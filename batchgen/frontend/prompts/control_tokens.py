"""Keeps users' text from becoming control tokens, such as `<|im_end|>` or `</think>`.

A tokenizer finds these tokens in any text, so a review that spells one could end the user's turn.
Here a `BREAK` is put inside each such spelling. `Tokenizer.encode` tokenises the two sides of a
break separately, which gives ordinary tokens that decode to the same text.
"""

import itertools
import re
import secrets
from collections.abc import Iterable
from typing import Any

from batchgen.protocol.prompt import Chat, FilledText

BREAK = "\udfff"  # A lone surrogate. Prompts are checked to be valid Unicode, so none holds it.
# Stands for `BREAK` while a chat template runs. Digits pass unchanged through `tojson` and `repr`,
# and no input can hold these on purpose.
_BREAK_IN_TEMPLATE = str(secrets.randbits(128))
# Most tokenizers split after a word anyway, so a break there gives the text's usual tokens.
_BEFORE_BREAK = re.compile(r".*[^\W_](?=[\W_]+\Z)|.", re.DOTALL)


class ControlTokens:
    def __init__(self, spellings: Iterable[str]) -> None:
        breakable = sorted({text for text in spellings if len(text.strip()) > 1})
        self._pattern = re.compile(_any_of(breakable) if breakable else "(?!)")

    def escape_cells(self, text: str) -> str:
        """A raw prompt keeps its markup. Only the cells that a template put in it are escaped."""
        return self._escaped(text, BREAK) if isinstance(text, FilledText) else text

    def escape_chat(self, chat: Chat) -> Chat:
        """Escape all but the assistant's messages. Pass the rendered result to `with_breaks`."""
        if not chat.options and all(map(self._is_clean, chat.messages)):
            return chat
        messages = [
            self._escape_all(m) if m["role"] != "assistant" else self._escape_reply(m)
            for m in chat.messages
        ]
        variables = chat.chat_template_kwargs
        if variables and "documents" in variables:
            variables = variables | {"documents": self._escape_all(variables["documents"])}
        tools = self._escape_all(chat.tools)
        return chat._replace(messages=messages, tools=tools, chat_template_kwargs=variables)

    def _is_clean(self, message: dict[str, Any]) -> bool:
        """Whether it has only a role and a text, and neither spells a control token."""
        content, search = message["content"], self._pattern.search
        is_plain = len(message) == 2 and isinstance(content, str)
        return is_plain and not (search(content) or search(message["role"]))

    def _escape_reply(self, message: dict[str, Any]) -> dict[str, Any]:
        """An assistant's message keeps its markup, except in cells that `--messages` put in it."""
        if not isinstance(content := message.get("content"), FilledText):
            return message
        return message | {"content": self._escaped(content, _BREAK_IN_TEMPLATE)}

    def _escape_all(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._escaped(value, _BREAK_IN_TEMPLATE)
        if isinstance(value, dict):
            return {self._escape_all(key): self._escape_all(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._escape_all(item) for item in value]
        return value

    def _escaped(self, text: str, mark: str) -> str:
        found = self._pattern.search(text)
        if not found:
            return text
        cells = text.cells if isinstance(text, FilledText) else [(0, len(text))]
        breaks = set()
        while found:
            if any(start < found.end() and found.start() < end for start, end in cells):
                breaks.add(found.start() + len(_BEFORE_BREAK.findall(found[0])[0]))
            found = self._pattern.search(text, found.start() + 1)  # Spellings may overlap.
        bounds = itertools.pairwise([0, *sorted(breaks), len(text)])
        return mark.join(text[start:end] for start, end in bounds)


def with_breaks(rendered: str) -> str:
    return rendered.replace(_BREAK_IN_TEMPLATE, BREAK)


def _any_of(words: list[str]) -> str:
    """A regex for the shortest of these sorted words that begins at a position.

    It is shaped as a trie. A flat list of Gemma's 6,000 tokens would be tried whole at each `<`.
    """
    if len(words) == 1 or not words[0]:
        return re.escape(words[0])
    branches = [
        re.escape(first) + _any_of([word[1:] for word in group])
        for first, group in itertools.groupby(words, lambda word: word[0])
    ]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
