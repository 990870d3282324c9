"""The forms that a prompt takes, and the checks that make one from a user's fields."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

from batchgen.protocol import chat_options
from batchgen.protocol.conversation import Message, as_data, checked_messages, is_message
from batchgen.protocol.errors import RequestError, shown
from batchgen.protocol.sampling_params import checked_text, checked_token_ids
from batchgen.protocol.schema import fields_of, plain

PROMPT_FIELDS = ("prompt", "messages", "prompt_token_ids")
SHAREGPT_FIELD = "conversations"  # the prompt of a line that has none of the others


class FilledText(str):
    """Text that a template made from a row. `cells` has the start and end of each value in it."""

    cells: list[tuple[int, int]]


class Chat(NamedTuple):
    """A conversation and its options. Each option is a request field, and a keyword of `LLM.chat`.

    `None` is unset, and `tools` is never an empty list.
    """

    messages: list[Message]
    tools: Annotated[list[dict[str, Any]] | None, chat_options.checked_tools] = None
    tool_choice: Annotated[str | dict[str, Any] | None, chat_options.checked_tool_choice] = None
    parallel_tool_calls: Annotated[bool | None, chat_options.checked_switch] = None
    chat_template_kwargs: Annotated[dict[str, Any] | None, chat_options.checked_variables] = None
    reasoning_effort: Annotated[str | None, chat_options.checked_effort] = None
    continue_final_message: Annotated[bool | None, chat_options.checked_switch] = None
    add_generation_prompt: Annotated[bool | None, chat_options.checked_switch] = None
    chat_template: str | None = None  # only from Python, since a file's lines should hold no code

    @property
    def options(self) -> dict[str, Any]:
        if self.count(None) == len(self) - 1:  # as for most lines
            return {}
        pairs = zip(self._fields[1:], self[1:], strict=True)
        return {name: value for name, value in pairs if value is not None}

    @property
    def callable_tools(self) -> list[dict[str, Any]]:
        """The functions that the reply may call. The prompt shows them all."""
        functions = [tool["function"] for tool in self.tools or ()]
        if isinstance(self.tool_choice, dict):
            return [one for one in functions if one["name"] == self.tool_choice["function"]["name"]]
        return [] if self.tool_choice == "none" else functions

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in (None, "auto", "none")


class Pair(NamedTuple):
    """Two texts that a classifier reads together, such as a query and a passage."""

    first: str
    second: str


@dataclass(frozen=True)
class Several:
    """Prompts that share one result. Each gets its `n` outputs, in order."""

    prompts: "tuple[Prompt, ...]"


Prompt = str | Chat | tuple[int, ...] | Several | Pair
CHAT_OPTIONS = {
    name: field
    for name, field in fields_of(Chat).items()
    if name not in ("messages", "chat_template")
}


def prompt_of(fields: Mapping[str, Any]) -> Prompt:
    """The checked prompt of a mapping that sets exactly one of `PROMPT_FIELDS`."""
    present = [name for name in PROMPT_FIELDS if fields.get(name) is not None]
    if not present and fields.get(SHAREGPT_FIELD) is not None:
        present = [SHAREGPT_FIELD]
    if len(present) != 1:
        found = " and ".join(present) or "none"
        raise RequestError(f"a request needs one of {', '.join(PROMPT_FIELDS)}; this has {found}")
    return checked_prompt(present[0], fields[present[0]])


def checked_prompt(name: str, value: Any) -> Prompt:
    """`name` is the field that holds the prompt: one of `PROMPT_FIELDS`, or `SHAREGPT_FIELD`."""
    value = plain(value)
    if name == "prompt_token_ids":
        prompt: Prompt = checked_token_ids(name, value)
    elif name == "prompt" and not is_conversation(value):
        prompt = checked_text(name, value)
    else:
        messages = checked_messages(name, value)
        is_prefix = bool(messages) and messages[-1].get("prefix") is True
        prompt = Chat(messages, continue_final_message=True) if is_prefix else Chat(messages)
    if not value:
        raise RequestError(f"{name} is empty", "empty_prompt")
    return prompt


def pairs_of(first: Any, second: Any) -> list[Pair]:
    """Each side is a text or a list of them. A single first text goes with every second one."""
    firsts, seconds = (side if isinstance(side, list) else [side] for side in (first, second))
    firsts = firsts * len(seconds) if len(firsts) == 1 else firsts
    if len(firsts) != len(seconds) or not seconds:
        raise RequestError(f"{len(firsts):,} texts cannot be paired with {len(seconds):,}")
    return [*map(checked_pair, firsts, seconds)]


def checked_pair(first: Any, second: Any) -> Pair:
    return Pair(
        checked_text("a pair's first text", first), checked_text("a pair's second text", second)
    )


def checked_chat_options(values: Mapping[str, Any]) -> dict[str, Any]:
    """The chat options that `values` sets, each in its standard form. Other keys are skipped."""
    return {
        name: CHAT_OPTIONS[name].check(name, as_data(value))
        for name, value in values.items()
        if name in CHAT_OPTIONS and value is not None and not (isinstance(value, str) and not value)
    }


def is_conversation(value: object) -> bool:
    return isinstance(value, list | tuple) and bool(value) and is_message(value[0])


def with_options(prompt: Prompt, options: Mapping[str, Any]) -> Prompt:
    """Applies the result of `checked_chat_options`, and refuses options that conflict."""
    if not options:
        return prompt
    chat = (prompt if isinstance(prompt, Chat) else Chat([]))._replace(**options)
    if chat.must_call and not chat.callable_tools:
        if isinstance(chat.tool_choice, dict) and chat.tools:
            named = shown(chat.tool_choice["function"]["name"])
            raise RequestError(f"tool_choice names {named}, which is not among the tools")
        raise RequestError("tool_choice asks for a call, but there are no tools")
    if not chat.tools:
        chat = chat._replace(tools=None, tool_choice=None, parallel_tool_calls=None)
    if not isinstance(prompt, Chat):
        if chat.options:
            raise RequestError(f"{next(iter(chat.options))} needs messages, or text with --chat")
        return prompt
    if prompt.continue_final_message and not chat.continue_final_message:
        raise RequestError("the last message is a prefix, but continue_final_message is false")
    if chat.continue_final_message and chat.add_generation_prompt:
        raise RequestError("continue_final_message and add_generation_prompt cannot both be true")
    return chat
