"""A chat format that is Python code in the checkpoint's tokenizer, and not a Jinja template.

batchgen reads a template's text to learn its variables, and its markers of reasoning and of tool
calls. The code's text serves the same ends. Code may build a marker from pieces, so what it writes
for a sample conversation is read too.
"""

import contextlib
import inspect
from pathlib import Path
from typing import Any

from batchgen.models.transformers_private import private

_REMOTE_PACKAGE = "transformers_modules"  # where transformers puts a checkpoint's code
_FUNCTION = {"name": "f", "description": "", "parameters": {"type": "object", "properties": {}}}
_CALL = {"type": "function", "id": "abcdefghi", "function": {"name": "f", "arguments": {"a": "b"}}}
_SAMPLE = [
    {"role": "user", "content": "a"},
    {"role": "assistant", "content": "", "reasoning_content": "b", "tool_calls": [_CALL]},
]


def chat_code(tokenizer: Any) -> str | None:
    """The text that stands for a template's, if the checkpoint's own code writes conversations."""
    method = inspect.unwrap(type(tokenizer).apply_chat_template)
    if tokenizer.chat_template or not method.__module__.startswith(_REMOTE_PACKAGE):
        return None
    module = inspect.getfile(method)
    paths = [module, *sorted(private("relative_imports")(module))]
    texts = [Path(path).read_text(encoding="utf-8") for path in paths]
    tools = [{"type": "function", "function": _FUNCTION}]
    with contextlib.suppress(Exception):  # Code that has no tools may refuse them in any way.
        texts.append(str(tokenizer.apply_chat_template(_SAMPLE, tools=tools, tokenize=False)))
    return "\n".join(texts)


def takes_batches(tokenizer: Any) -> bool:
    """Whether it has transformers' own `apply_chat_template`, which takes many conversations."""
    from transformers import PreTrainedTokenizerBase

    return type(tokenizer).apply_chat_template is PreTrainedTokenizerBase.apply_chat_template


def apply_jinja(tokenizer: Any, messages: list[Any], **arguments: Any) -> Any:
    """transformers' own `apply_chat_template`. The checkpoint's may ignore a template."""
    from transformers import PreTrainedTokenizerBase

    return PreTrainedTokenizerBase.apply_chat_template(tokenizer, messages, **arguments)
