"""From a finished reply to its reasoning, its text and its tool calls.

transformers does the parsing, by a response template: the model's own, or one that is put together
from `reply_formats`. The reply is given to it as text in which only a marker's own token can match
that marker, since a template's markers that were spelt out in other tokens have been broken up.
"""

import contextlib
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from batchgen.data.conversation import REASONING_KEYS
from batchgen.data.request import ReplyWarning, ToolCall
from batchgen.text import schemas
from batchgen.text.reasoning import Markers, Phase
from batchgen.text.reply_formats import CUT, ENDED, HARMONY, CallFormat, ReasoningFormat
from batchgen.text.tokenizer import Piece, Tokenizer

_BREAK = "\udfff"  # goes inside a marker that is only text
_UNMARKED = dict.fromkeys(map(ord, (ENDED, CUT, _BREAK)))
_PYTHON_LITERALS = {"True": True, "False": False, "None": None}
_VERBATIM = {"content": "text", "content_args": {"strip": False}}
_CUE_TOKENS = 64  # of the prompt, for a model's own template to find the reply's start in


class Reply(NamedTuple):
    text: str
    reasoning: str | None = None
    tool_calls: list[ToolCall] | None = None
    warning: ReplyWarning | None = None
    reasoning_tokens: int = 0


class ResponseTemplate:
    """A response template, with the tokens that its patterns name.

    Attributes:
        tokens: those tokens.
        is_own: whether it came with the model.
    """

    def __init__(self, tokenizer: Tokenizer, spec: Mapping[str, Any], is_own: bool) -> None:
        self.spec, self.is_own = spec, is_own
        named = json.dumps(spec, ensure_ascii=False).replace("\\", "")
        markers = {text: token for text, token in tokenizer.markup.items() if text in named}
        self.tokens = frozenset(markers.values())
        self._spelt = re.compile("|".join(map(re.escape, markers)) or "(?!)")

    def marked(self, pieces: Sequence[Piece]) -> str:
        def broken(marker: re.Match[str]) -> str:
            return marker[0][0] + _BREAK + marker[0][1:]

        return "".join(
            text if token in self.tokens else self._spelt.sub(broken, text)
            for text, token in pieces
        )

    def without_calls(self) -> dict[str, Any]:
        fields = {k: v for k, v in self.spec["fields"].items() if k != "tool_calls"}
        return {**self.spec, "fields": fields}


def composed(reasoning: ReasoningFormat | None, calls: CallFormat | None) -> dict[str, Any]:
    fields: dict[str, Any] = {"content": dict(_VERBATIM)}
    if reasoning:
        # Only gpt-oss may go back to its reasoning. In any other answer the marker is just text.
        start = "" if reasoning is HARMONY else r"\A\s*"
        bridge = rf"(?:\s*{re.escape(reasoning.bridge)}\n*)?" if reasoning.bridge else ""
        fields["reasoning"] = {
            "open_pattern": start + re.escape(reasoning.opening),
            "close_pattern": rf"{re.escape(reasoning.closing)}(?:\s*\n)?{bridge}",
        }
        if reasoning.framing:
            fields["content"]["close_pattern"] = reasoning.framing
    if calls:
        fields["tool_calls"] = calls.region
    return {"start_anchor": ENDED, "fields": fields}  # The prefix is only ever the reply's own.


def completed(own: Mapping[str, Any], reasoning: ReasoningFormat | None) -> dict[str, Any]:
    """A model's own template, with a field for the text that transformers would throw away."""
    fields = {name: field | {"optional": True} for name, field in own["fields"].items()}
    if all(field.keys() & {"open", "open_pattern"} for field in fields.values()):
        framing = {"close_pattern": reasoning.framing} if reasoning and reasoning.framing else {}
        fields["leftover"] = framing
    return {**own, "fields": fields}


def reasoning_format_in(own: Mapping[str, Any]) -> ReasoningFormat | None:
    for field in (own["fields"].get(name, {}) for name in REASONING_KEYS):
        opening, closing = field.get("open"), field.get("close")
        if (
            isinstance(opening, str)
            and isinstance(closing, str)
            and opening.strip()
            and closing.strip()
        ):
            return ReasoningFormat(opening=opening.strip(), closing=closing.strip())
    return None


class ReplyParser(NamedTuple):
    """Reads the replies to one prompt.

    Attributes:
        splits: whether the reasoning is taken out of the text.
        calls: the format of calls, if it is known and a reply may have any.
        functions: those that may be called.
        is_enforced: whether a grammar has written the calls.
    """

    tokenizer: Tokenizer
    template: ResponseTemplate
    markers: Markers | None
    phase: Phase
    splits: bool
    calls: CallFormat | None
    functions: list[dict[str, Any]]
    is_enforced: bool

    def parse(
        self, prompt: Sequence[int], output: list[int], pieces: list[Piece], has_ended: bool
    ) -> Reply:
        """`pieces` are the output's text, with the template's tokens apart."""
        text, markers = self.template.marked(pieces), self.markers
        opened = self._reasoning_start(text, output)
        if markers and opened is not None and markers.format.closing not in text[opened:]:
            reply = Reply("", _plain(text[opened:]).strip(), warning="unfinished_reasoning")
        elif self.template.is_own:
            reply = self._read_by_own(prompt, output[-1], text, has_ended)
        else:
            prefix = markers.format.opening if markers and opened == 0 else ""
            reply = self._read(prefix, text + (ENDED if has_ended else CUT))

        if markers and opened is not None:
            thought, closing, _ = text.partition(markers.format.closing)
            written, length = _plain(thought + closing), markers.length(output)
        else:  # Any reasoning lies where only the template could find it.
            written = reply.reasoning or ""
            length = min(len(self.tokenizer.encode_bare(written)), len(output)) if written else 0
        if self.splits:
            return reply._replace(reasoning_tokens=length)
        return reply._replace(text=written + reply.text, reasoning=None)

    def _read_by_own(self, prompt: Sequence[int], last: int, text: str, has_ended: bool) -> Reply:
        """A model's own template expects the prompt's cue before the reply, and the end token."""
        cue = self.tokenizer.pieces(prompt[-_CUE_TOKENS:], 0, self.tokenizer.silent)
        prefix = "".join(piece.text for piece in cue)
        if not has_ended:
            return self._read(prefix, text + CUT)
        end = self.tokenizer.spell(last) if last in self.template.tokens else ""
        reply = self._read(prefix, text.removesuffix(end) + end)
        return reply._replace(text=reply.text.removesuffix(end).rstrip())  # It may close no field.

    def _reasoning_start(self, text: str, output: list[int]) -> int | None:
        """Where the reasoning that the reply begins with has its first character, if it has any."""
        if self.phase is not Phase.START or not self.markers:
            return 0 if self.phase is Phase.REASONING else None
        format = self.markers.format
        if text.lstrip().startswith(format.opening):
            return text.index(format.opening) + len(format.opening)
        # DeepSeek-R1's distillations sometimes close a reasoning that they have not opened.
        is_unopened = self.markers.closing_token in output and format.opening not in text
        return 0 if is_unopened and format is not HARMONY else None

    def _read(self, prefix: str, text: str) -> Reply:
        """If any call cannot be read, all stay in the text."""
        faults = (ValueError, KeyError, TypeError, RecursionError)
        trace = self.calls and (self.calls.trace or re.escape(self.calls.opening))
        if self.functions:
            with contextlib.suppress(*faults):
                reply, rest = self._regions(self.template.spec, prefix, text)
                if not (trace and re.search(trace, rest)):
                    return reply
        try:
            reply, rest = self._regions(self.template.without_calls(), prefix, text)
        except faults:  # A model's own template may have other fields that can fail.
            return Reply(_plain(text), "", None, "unparsed_tool_call")
        is_missed = bool(self.functions or (trace and re.search(trace, rest)))
        return reply._replace(warning="unparsed_tool_call") if is_missed else reply

    def _regions(self, spec: Mapping[str, Any], prefix: str, text: str) -> tuple[Reply, str]:
        """The reply, and its answer's text with the marks still in it."""
        tools = self.functions if self.template.is_own else None
        parser = self.tokenizer.inner.get_response_parser(spec, prefix=prefix, tools=tools)
        thoughts, texts, calls = [], [], list[ToolCall]()
        warning: ReplyWarning | None = None
        for event in [*parser.feed(text), *parser.finalize()[1]]:
            field, value = event["field"], event.get("value")
            if event["type"] == "region_chunk" and event["text"].endswith((ENDED, CUT)):
                if field == "tool_calls":
                    raise ValueError("the reply ends inside a call")
                warning = "unfinished_reasoning" if field in REASONING_KEYS else None
            elif event["type"] != "region_close":
                continue
            elif field == "tool_calls":
                calls += map(self._call, value if isinstance(value, list) and value else [value])
            elif field in REASONING_KEYS:
                thoughts.append(_plain(str(value)).strip())
            else:
                texts.append(value if isinstance(value, str) else json.dumps(value))
        if len(texts) > 1 or calls:
            texts = [text for text in texts if _plain(text).strip()]
        rest = "\n".join(texts)
        answer = _plain(rest).strip() if calls else _plain(rest)
        return Reply(answer, "\n".join(thoughts), calls or None, warning), rest

    def _call(self, value: Any) -> ToolCall:
        """From any of the shapes that models and templates give a call. Raises for any other."""
        call = dict(_unmarked(value))
        call = dict(call.get("function", call))
        name = call.pop("name")
        arguments = call.pop("arguments", None) or call.pop("parameters", None) or {}
        if isinstance(arguments, str):
            arguments = json.loads(arguments)
        others = call.keys() - {"type", "id", "parameters"}
        if others or not (isinstance(name, str) and isinstance(arguments, dict)):
            raise ValueError("this is no call")
        if self.calls and self.calls.notation == "xml" and not self.template.is_own:
            function = next((one for one in self.functions if one["name"] == name), {})
            schema = function.get("parameters") or {}
            arguments = {key: self._typed(text, key, schema) for key, text in arguments.items()}
        # Python reads NaN and lone surrogates, which no result line can hold.
        json.dumps([name, arguments], allow_nan=False, ensure_ascii=False).encode()
        return ToolCall(name=name, arguments=arguments)

    def _typed(self, text: str, key: str, schema: dict[str, Any]) -> Any:
        """In XML only the schema tells 7 from "7". transformers would follow no `$ref` in it."""
        properties = schema.get("properties")
        own = properties.get(key) if isinstance(properties, dict) else None
        options = schemas.alternatives(own, schema)
        kinds = [*map(schemas.type_of, options)]
        is_text = "string" in kinds and all(kind in ("string", "null") for kind in kinds)
        if is_text and (schemas.is_bare_text(options) or not self.is_enforced):
            return None if "null" in kinds and text in ("null", "None") else text
        try:
            return json.loads(text)
        except ValueError:
            return _PYTHON_LITERALS.get(text.strip(), text)


def _plain(text: str) -> str:
    return text if text.isascii() else text.translate(_UNMARKED)


def _unmarked(value: Any) -> Any:
    if isinstance(value, dict):
        return {_plain(key): _unmarked(item) for key, item in value.items()}
    if isinstance(value, list):
        return [*map(_unmarked, value)]
    return _plain(value) if isinstance(value, str) else value
