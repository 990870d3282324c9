"""How each family of models marks its reasoning and its tool calls.

A format is recognised by its `sign`, a pattern in the chat template, or is chosen by one of its
`names`, which are vLLM's. In each table the first that fits is taken.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

# One of these follows the text that is parsed: the reply has ended by itself, or it was cut. They
# are lone surrogates, which no decoded text holds.
ENDED, CUT = "\udffd", "\udffe"


@dataclass(frozen=True, kw_only=True)
class ReasoningFormat:
    """A reply is `opening`, reasoning, `closing`, `bridge`, and then calls or `header` and text.

    Everything up to the bridge may be left out. `framing` matches markup that is part of no text.
    """

    names: tuple[str, ...] = ()
    sign: str = ""
    opening: str
    closing: str
    bridge: str = ""
    header: str = ""
    framing: str = ""


# gpt-oss's reply is a series of messages, each with a header that names its channel.
HARMONY = ReasoningFormat(
    names=("openai_gptoss",),
    sign=r"<\|channel\|>",
    opening="<|channel|>analysis<|message|>",
    closing="<|end|>",
    bridge="<|start|>assistant",
    header="<|channel|>final<|message|>",
    framing=r"<\|start\|>(?:assistant)?|<\|end\|>"
    r"|<\|channel\|>(?:final|commentary) ?(?:<\|constrain\|>)?\w*<\|message\|>"
    rf"|<\|channel\|>\w*{CUT}",
)
REASONING_FORMATS = (
    HARMONY,
    ReasoningFormat(
        names=("gemma4",), sign=r"<\|channel>", opening="<|channel>thought", closing="<channel|>"
    ),
    ReasoningFormat(names=("mistral",), sign=r"\[THINK\]", opening="[THINK]", closing="[/THINK]"),
    ReasoningFormat(  # Granite 3.3
        names=("granite",),
        sign="<response></response>",
        opening="<think>",
        closing="</think>",
        bridge="<response>",
        framing=rf"</response>(?<=</think>.*)\s*[{ENDED}{CUT}]",
    ),
    ReasoningFormat(  # Granite 3.2
        names=("granite",),
        sign="Here is my thought process:",
        opening="Here is my thought process:",
        closing="Here is my response:",
        framing="(?<=Here is my response:) ",
    ),
    ReasoningFormat(
        names=("qwen3", "deepseek_r1", "nemotron_v3"),
        sign="</?think>",
        opening="<think>",
        closing="</think>",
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
        region: the field of a response template that reads calls. It takes more spellings.
        trace: a pattern that, in the answer's text, shows a call that `region` has missed.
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
    region: Mapping[str, Any] = field(repr=False)
    trace: str = ""


def _region(opens: str, closes: str, content: str = "json", **arguments: Any) -> dict[str, Any]:
    region: dict[str, Any] = {"open_pattern": opens, "close_pattern": closes, "content": content}
    if "(?P<name>" in opens:
        region["transform"] = {"name": "{name}", "arguments": "{content}"}
    return region | {"content_args": arguments}


_JSON_CALL = '{"name": "NAME", "arguments": ARGUMENTS}'
_LLAMA_CALL = (
    r'(?:<\|python_tag\|>\s*)?\{\s*(?:"type":\s*"function",\s*)?'
    r'"name"\s*:\s*"(?P<name>[^"]+)"\s*,\s*"(?:parameters|arguments)"\s*:'
)


def _json_list(name: str, opening: str, closing: str = "") -> CallFormat:
    closes = f"{re.escape(closing)}|{ENDED}" if closing else ENDED
    return CallFormat(
        names=(name,),
        sign=re.escape(opening),
        opening=opening,
        before="[",
        call=_JSON_CALL,
        separator=", ",
        after="]" + closing,
        region=_region(re.escape(opening), closes),
    )


BARE_JSON = CallFormat(
    names=("llama3_json",),
    sign='"name": function name, "parameters"',
    opening='{"name":',
    call=' "NAME", "parameters": ARGUMENTS}',
    end_token="<|eom_id|>",
    region=_region(_LLAMA_CALL, rf"\}}\s*;?\s*(?={_LLAMA_CALL.replace('?P<name>', '')}|{ENDED})"),
    trace=rf"<\|python_tag\|>|{_LLAMA_CALL}",
)
CALL_FORMATS = (
    CallFormat(
        names=("openai",),
        sign=HARMONY.sign,
        opening="<|channel|>",
        call="commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS",
        end_token="<|call|>",
        region=_region(  # The recipient comes before the channel or after it.
            r"(?: to=functions\.(?P<name>[^\s<]+) ?<\|channel\|>\w+"
            r"|<\|channel\|>\w+ to=functions\.(?P<name>[^\s<]+))"
            r" ?(?:<\|constrain\|>)?\w*<\|message\|>",
            rf"<\|call\|>|<\|end\|>|{ENDED}",
        ),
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
        region=_region(
            r"<\|tool_call>call:(?P<name>[^{<]+)",
            rf"<tool_call\|>|{ENDED}",
            string_delims=[['<|"|>', '<|"|>']],
            unquoted_keys=True,
        ),
    ),
    CallFormat(
        names=("mistral",),
        sign=r"\[ARGS\]",
        opening="[TOOL_CALLS]",
        call="NAME[ARGS]ARGUMENTS",
        separator="[TOOL_CALLS]",
        region=_region(
            r"\[TOOL_CALLS\] ?(?P<name>[^\s\[]+)(?:\[CALL_ID\]\w*)?\[ARGS\]",
            rf"(?=\[TOOL_CALLS\])|{ENDED}",
        ),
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
        region=_region(
            r"<tool_call>\s*<function=(?P<name>[^>\n]+)>",
            rf"</function>\s*(?:</tool_call>|{ENDED})",
            "xml-inline",
            # Text outside a parameter matches with no key, which is an error, and so is not lost.
            tag_pattern=r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>|\S",
        ),
    ),
    CallFormat(
        names=("hermes", "granite4"),
        sign="(?s)^(?!.*<arg_key>).*<tool_call>",  # GLM has the same tag around another notation.
        opening="<tool_call>",
        call=f"\n{_JSON_CALL}\n</tool_call>",
        separator="\n<tool_call>",
        region=_region("<tool_call>", f"</tool_call>|{ENDED}"),
    ),
    BARE_JSON,
)

Format = TypeVar("Format", ReasoningFormat, CallFormat)


def names_of(formats: Sequence[Format]) -> list[str]:
    return sorted({name for one in formats for name in one.names})


def format_of(formats: Sequence[Format], chat_template: str, name: str | None) -> Format | None:
    """The format that a chat template shows. A `name` of a format leaves it only that family's."""
    named = [one for one in formats if name in one.names]
    shown = (one for one in named or formats if re.search(one.sign, chat_template))
    return next(shown, named[0] if named else None)
