"""Read the tool calls in a reply's text, in a format from `formats.py`.

A pattern finds where a call starts, and its arguments are then read to their own end. So a value
may hold the tag that closes a call, and text may follow a call.
"""

import ast
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from batchgen.frontend.grammar import schemas
from batchgen.frontend.replies.formats import BARE_JSON, GEMMA_QUOTE, CallFormat
from batchgen.frontend.replies.marked_text import unmarked
from batchgen.protocol.request import ToolCall

# What reading a malformed call can raise.
MALFORMED = (ValueError, KeyError, TypeError, RecursionError)

_JSON = json.JSONDecoder()
_SPACE = re.compile(r"\s*")
_PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}

_XML_OPENING = re.compile(r"<parameter=(?P<key>[^>\n]+)>(?P<newline>\n?)")
# A closing tag ends a value only before another parameter, or before the end of the function.
_XML_NEXT = r"(?=<parameter=[^>\n]+>|</function>(?!(?:(?!<function=)(?s:.))*?</parameter>))"
_XML_CLOSING = re.compile(rf"\n?</parameter>\s*{_XML_NEXT}")
_XML_BLOCK_CLOSING = re.compile(rf"(?:\n</parameter>|</parameter>(?= *\n))\s*{_XML_NEXT}")
_XML_GRAMMAR_CLOSING = re.compile(r"\n</parameter>\n(?=<)")

_QUOTE = re.escape(GEMMA_QUOTE)
_GEMMA_STRING = re.compile(rf"{_QUOTE}(.*?){_QUOTE}(?=\s*[,}}\]])", re.DOTALL)
_GEMMA_KEY = re.compile(  # A bare key may hold a colon, as `xml:lang` does.
    rf'(?:{_QUOTE}(?P<quoted>.*?){_QUOTE}|(?P<json>"(?:[^"\\]|\\.)*")'
    r"|(?P<bare>[^:\n]*+(?::[^:,\n]*+)*?))"
    rf'\s*:(?=\s*(?:{_QUOTE}|[\[{{"\d-]|(?:true|false|null|None)\b))'
)


class CallReader(NamedTuple):
    """Reads calls of `functions`. `is_enforced` says that a grammar has written them."""

    format: CallFormat
    functions: list[dict[str, Any]]
    is_enforced: bool

    def read(self, text: str) -> tuple[list[str], list[ToolCall]]:
        """The texts around the calls, and the calls. Raises `MALFORMED` if any call is."""
        texts, calls, position = [], list[ToolCall](), 0
        for start in self.starts(text):
            if start.start() < position:  # It is inside the previous call's arguments.
                continue
            texts.append(text[position : start.start()])
            values, position = self._values(text, start)
            calls += map(checked_call, values)
            if end := re.compile(self.format.end).match(text, position):
                position = end.end()
        return [*texts, text[position:]], calls

    def starts(self, text: str) -> Iterator[re.Match[str]]:
        """Where a call may start. Without its marker, only a call of a given function counts."""
        needs_marker = self.is_enforced and self.format is not BARE_JSON
        for start in re.finditer(self.format.start, text):
            if start["marker"] or (not needs_marker and self._function(start["name"])):
                yield start

    def _function(self, name: str) -> dict[str, Any]:
        return next((function for function in self.functions if function["name"] == name), {})

    def _values(self, text: str, start: re.Match[str]) -> tuple[list[Any], int]:
        """The calls at `start` as JSON values, and the position after them."""
        position = _after_space(text, start.end())
        if self.format.is_json_object:
            value, position = _JSON.raw_decode(text, position)
            return value if isinstance(value, list) and value else [value], position
        if self.format.notation == "xml":
            schema = self._function(start["name"]).get("parameters") or {}
            arguments, position = self._xml_arguments(text, position, schema)
        elif self.format.notation == "gemma":
            arguments, position = _gemma_value(text, position)
        else:
            arguments, position = _JSON.raw_decode(text, position)
        return [{"name": start["name"], "arguments": arguments}], position

    def _xml_arguments(self, text: str, position: int, schema: dict[str, Any]) -> tuple[Any, int]:
        properties = schema.get("properties")
        declared = properties if isinstance(properties, dict) else {}
        arguments = {}
        while opening := _XML_OPENING.match(text, position):
            pattern = _XML_BLOCK_CLOSING if opening["newline"] else _XML_CLOSING
            pattern = _XML_GRAMMAR_CLOSING if self.is_enforced else pattern
            # An empty value may have one newline between its tags, instead of two.
            closing = pattern.search(text, opening.start("newline"))
            key = opening["key"]
            if not closing or key in arguments:
                raise ValueError("a parameter is not closed, or is given twice")
            value = text[opening.end() : closing.start()]
            if not self.is_enforced and _has_swallowed_parameter(value, declared):
                raise ValueError("a parameter is not closed")
            own = declared.get(key, schema.get("additionalProperties"))
            arguments[key] = self._typed(unmarked(value), own, schema)
            position = closing.end()
        if not text.startswith("</function>", position):
            raise ValueError("the function is not closed")
        return arguments, position + len("</function>")

    def _typed(self, text: str, schema: Any, root: Any) -> Any:
        """XML writes 7 and "7" alike, so the parameter's schema decides."""
        if self.is_enforced and not schemas.is_bare_text(schemas.alternatives(schema, root)):
            return _literal(text)
        try:
            value = _literal(text)
        except (*MALFORMED, SyntaxError, MemoryError):
            return text
        is_typed = not isinstance(value, str) and schemas.allows_type(schema, value, root)
        return value if is_typed or not schemas.allows_type(schema, text, root) else text


def checked_call(value: Any) -> ToolCall:
    """A call from any of the JSON shapes that models give one. Raises `MALFORMED` for others."""
    call = dict(unmarked(value))
    call = dict(call.get("function", call))
    name = call.pop("name")
    arguments = call.pop("arguments", None) or call.pop("parameters", None) or {}
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    other_keys = call.keys() - {"type", "id", "parameters"}
    if other_keys or not (isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError("this is not a call")
    # Python reads NaN and lone surrogates, which a result line cannot hold.
    json.dumps([name, arguments], allow_nan=False, ensure_ascii=False).encode()
    return ToolCall(name=name, arguments=arguments)


def _has_swallowed_parameter(value: str, declared: dict[str, Any]) -> bool:
    """Whether a value opens a further parameter, as it does if the model left out a closing tag."""
    return any(
        opening["key"] in declared or opening["newline"]
        for opening in _XML_OPENING.finditer(value, value.rfind("</parameter>") + 1)
    )


def _literal(text: str) -> Any:
    """JSON, or the Python literal that some templates print in its place."""
    text = text.strip()
    if text in _PYTHON_CONSTANTS:
        return _PYTHON_CONSTANTS[text]
    try:
        value = json.loads(text)
    except ValueError:
        if not text.startswith(("[", "{")):
            raise
        value = ast.literal_eval(text)
    return json.loads(json.dumps(value, allow_nan=False))  # This refuses sets, bytes and NaN.


def _gemma_value(text: str, position: int) -> tuple[Any, int]:
    """Gemma 4's notation is JSON with bare keys, and with unescaped strings between two tokens."""
    position = _after_space(text, position)
    if string := _GEMMA_STRING.match(text, position):
        return string[1], string.end()
    if text.startswith("None", position):
        return None, position + len("None")
    closing = {"{": "}", "[": "]"}.get(text[position : position + 1])
    if not closing:
        return _JSON.raw_decode(text, position)

    keys, values = [], []
    position = _after_space(text, position + 1)
    while not text.startswith(closing, position):
        if closing == "}":
            if not (key := _GEMMA_KEY.match(text, position)):
                raise ValueError("expected a key")
            name = key["bare"].strip() if key["bare"] else key["quoted"] or ""
            keys.append(json.loads(key["json"]) if key["json"] else name)
            position = key.end()
        value, position = _gemma_value(text, position)
        values.append(value)
        position = _after_space(text, position)
        if text.startswith(",", position):
            position = _after_space(text, position + 1)
        elif not text.startswith(closing, position):
            raise ValueError("expected a comma")
    return dict(zip(keys, values, strict=True)) if closing == "}" else values, position + 1


def _after_space(text: str, position: int) -> int:
    space = _SPACE.match(text, position)
    return space.end() if space else position
