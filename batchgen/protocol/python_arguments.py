"""Checks the prompts and parameters that Python code gives, to `LLM` or from a program."""

from collections.abc import Mapping

from batchgen.protocol.errors import RequestError, UsageError, shown
from batchgen.protocol.prompt import (
    PROMPT_FIELDS,
    SHAREGPT_FIELD,
    Chat,
    Prompt,
    checked_chat_options,
    checked_prompt,
    is_conversation,
    prompt_of,
    with_options,
)
from batchgen.protocol.sampling_params import SamplingParams, checked_text
from batchgen.protocol.schema import plain

_PROMPT_KEYS = frozenset((*PROMPT_FIELDS, SHAREGPT_FIELD, *Chat._fields))


def check_params(params: object) -> None:
    if params is not None and not isinstance(params, SamplingParams):
        raise UsageError(f"sampling_params must be SamplingParams, not {shown(params)}")


def python_prompt(prompt: object) -> Prompt:
    if type(prompt) is str:
        return checked_prompt("prompt", prompt)
    if type(prompt) is dict and len(prompt) == 1:  # The usual case: a prompt with no options.
        ((name, value),) = prompt.items()
        if name in PROMPT_FIELDS and value is not None:
            return checked_prompt(name, value)
    prompt = plain(prompt)
    if not isinstance(prompt, Mapping):
        is_tokens = isinstance(prompt, list | tuple) and not is_conversation(prompt)
        return prompt_of({"prompt_token_ids" if is_tokens else "prompt": prompt})
    if unknown := [key for key in prompt if key not in _PROMPT_KEYS]:
        raise RequestError(f"a prompt cannot have the key {shown(unknown[0])}", "unsupported")
    options = checked_chat_options(prompt)
    if template := prompt.get("chat_template"):
        options["chat_template"] = checked_text("chat_template", template)
    return with_options(prompt_of(prompt), options)
