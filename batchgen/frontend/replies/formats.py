"""How each family of models marks its reasoning and its tool calls.

A format is recognised by its `sign`, a pattern in the chat template, or is chosen by one of its
`names`, which are vLLM's. In each table the first match is taken.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

from batchgen.protocol.grammar import ReasoningFormat

GEMMA_QUOTE = '<|"|>'

# gpt-oss's reply is a series of messages, each with a header that names its channel.
HARMONY = ReasoningFormat(
    names=("openai_gptoss",),
    sign=r"<\|channel\|>",
    opening="<|channel|>analysis<|message|>",
    closing="<|end|>",
    bridge="<|start|>assistant",
    header="<|channel|>final<|message|>",
    gap=r"(?s:.*?)(?:<\|message\|>|\Z)",
    framing=r"<\|start\|>(?:assistant)?|<\|end\|>|<\|channel\|>\w*\Z"
    r"|(?:<\|channel\|>(?:final|commentary) ?){1,3}(?:<\|constrain\|>)?\w*<\|message\|>",
)
REASONING_FORMATS = (
    HARMONY,
    ReasoningFormat(
        names=("gemma4",),
        sign=r"<\|channel>",
        opening="<|channel>thought",
        closing="<channel|>",
        requested_by=r"<\|think\|>",
    ),
    ReasoningFormat(
        names=("mistral",),
        sign=r"\[THINK\]",
        opening="[THINK]",
        closing="[/THINK]",
        requested_by=r'\[THINK\]|"reasoning_effort": "high"',
    ),
    ReasoningFormat(  # Granite 3.3
        names=("granite",),
        sign="<response></response>",
        opening="<think>",
        closing="</think>",
        bridge="<response>",
        gap=r"(?:\s*<response>\n*|\s*\n)?",
        framing=r"</response>\s*\Z",
        requested_by="<response></response>",
    ),
    ReasoningFormat(  # Granite 3.2
        names=("granite",),
        sign="Here is my thought process:",
        opening="Here is my thought process:",
        closing="Here is my response:",
        gap=r"(?:\s*\n| )?",
        requested_by="Here is my thought process:",
    ),
    ReasoningFormat(
        names=("qwen3", "deepseek_r1", "nemotron_v3"),
        sign="</?think>",
        opening="<think>",
        closing="</think>",
        padding="\n",
    ),
)


@dataclass(frozen=True, kw_only=True, eq=False)
class CallFormat:
    """A grammar writes `opening`, `before`, each `call` with `separator` between, and `after`.

    Attributes:
        call: with NAME and ARGUMENTS in it.
        separator: None if a reply has one call at most.
        notation: that of the arguments.
        end_token: ends a reply that calls, though a generation_config.json may not list it.
        start: a pattern for what precedes a call's arguments, or its whole JSON object. It allows
            more spellings than a grammar writes. Its groups are `marker` and `name`.
        end: a pattern for the markup that may follow.
        trace: a pattern that, in the remaining text, shows a call that could not be read.
    """

    names: tuple[str, ...]
    sign: str
    opening: str
    before: str = ""
    call: str
    separator: str | None = None
    after: str = ""
    notation: Literal["json", "xml", "gemma"] = "json"
    end_token: str = ""
    start: str
    end: str = ""
    trace: str

    @property
    def is_json_object(self) -> bool:
        """Whether the name and the arguments are members of one JSON object."""
        return '"NAME"' in self.call


_JSON_CALL = '{"name": "NAME", "arguments": ARGUMENTS}'
_BEFORE_JSON_CALL = (
    r'(?=\{\s*(?:"type":\s*"function",\s*)?'
    r'"name"\s*:\s*"(?P<name>[^"]+)"\s*,\s*"(?:parameters|arguments)"\s*:)'
)


def _json_list(name: str, opening: str, closing: str = "") -> CallFormat:
    return CallFormat(
        names=(name,),
        sign=re.escape(opening),
        opening=opening,
        before="[",
        call=_JSON_CALL,
        separator=", ",
        after="]" + closing,
        start=f"(?P<marker>{re.escape(opening)})",
        end=rf"\s*{re.escape(closing)}",
        trace=re.escape(closing or opening),
    )


BARE_JSON = CallFormat(
    names=("llama3_json",),
    sign='"name": function name, "parameters"',
    opening='{"name":',
    call=' "NAME", "parameters": ARGUMENTS}',
    end_token="<|eom_id|>",
    start=rf"(?P<marker><\|python_tag\|>)|{_BEFORE_JSON_CALL}",
    end=r"\s*;",
    trace=r"<\|python_tag\|>",
)
CALL_FORMATS = (
    CallFormat(
        names=("openai",),
        sign=HARMONY.sign,
        opening="<|channel|>",
        call="commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS",
        end_token="<|call|>",
        # The channel comes before the recipient, after it, or both.
        start=r"(?P<marker>(?:<\|channel\|>\w+ ?){0,3} ?to=functions\.)(?P<name>[^\s<]++)"
        r"(?:[ \w]|<\|channel\|>|<\|constrain\|>)*<\|message\|>",
        end=r"\s*(?:<\|call\|>|<\|end\|>)",
        trace=r"<\|channel\|>",
    ),
    CallFormat(
        names=("gemma4",),
        sign=r"<\|tool_call>",
        opening="<|tool_call>",
        call="call:NAMEARGUMENTS<tool_call|>",
        separator="<|tool_call>",
        notation="gemma",
        end_token="<|tool_response>",
        start=r"(?P<marker><\|tool_call>)\s*call:(?P<name>[^{<]+)",
        end=r"\s*<tool_call\|>",
        trace=rf"<\|tool_call>|<tool_call\|>|{re.escape(GEMMA_QUOTE)}",
    ),
    CallFormat(
        names=("mistral",),
        sign=r"\[ARGS\]",
        opening="[TOOL_CALLS]",
        call="NAME[ARGS]ARGUMENTS",
        separator="[TOOL_CALLS]",
        start=r"(?P<marker>\[TOOL_CALLS\]) ?(?P<name>[^\s\[{]+)(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?",
        trace=r"\[TOOL_CALLS\]|\[ARGS\]",
    ),
    _json_list("mistral", "[TOOL_CALLS]"),  # up to Mistral Small 3.1
    _json_list("granite", "<|tool_call|>"),  # Granite 3
    _json_list("nemotron_json", "<TOOLCALL>", "</TOOLCALL>"),  # before Nemotron 3
    CallFormat(
        names=("qwen3_xml", "qwen3_coder"),
        sign="(?s)^(?=.*<tool_call>).*<function=",
        opening="<tool_call>",
        call="\n<function=NAME>\nARGUMENTS</function>\n</tool_call>",
        separator="\n<tool_call>",
        notation="xml",
        start=r"(?P<marker><tool_call>\s*)?<function=(?P<name>[^>\n]+)>",
        end=r"\s*</tool_call>",
        trace="</?tool_call>",
    ),
    CallFormat(
        names=("hermes", "granite4"),
        sign="(?s)^(?!.*<arg_key>).*<tool_call>",  # GLM has the same tag around another notation.
        opening="<tool_call>",
        call=f"\n{_JSON_CALL}\n</tool_call>",
        separator="\n<tool_call>",
        # A call without its opening tag must begin the answer, or have its closing tag.
        start=r"(?P<marker><tool_call>)|(?:\A\s*|(?m:^)(?=\{.*\s*</tool_call>))"
        + _BEFORE_JSON_CALL,
        end=r"\s*</tool_call>",
        trace="</?tool_call>",
    ),
    BARE_JSON,
)

Format = TypeVar("Format", ReasoningFormat, CallFormat)


def names_of(formats: Sequence[Format]) -> list[str]:
    return sorted({name for one in formats for name in one.names})


def format_of(formats: Sequence[Format], chat_template: str, name: str | None) -> Format | None:
    """The format that a chat template shows. A `name` limits the choice to that family."""
    named = [one for one in formats if name in one.names]
    shown = (one for one in named or formats if re.search(one.sign, chat_template))
    return next(shown, named[0] if named else None)
