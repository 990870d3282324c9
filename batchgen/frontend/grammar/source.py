"""What a reply must look like, written in llguidance's dialect of Lark.

For a call of `add` after Qwen3's reasoning, where `<[151657]>` is the token `<tool_call>`:

    start: /\\n{1,2}/? <[151657]> call ("\\n" <[151657]> call)*
    call: "\\n{\\"name\\": \\"add\\", \\"arguments\\": " arguments "}\\n" <[151658]>
    arguments: %json {"type": "object", ...}
"""

import json
import re
from typing import Any, NamedTuple

import llguidance
from llguidance.gbnf_to_lark import gbnf_to_lark

from batchgen.frontend.grammar import schemas
from batchgen.frontend.replies.formats import BARE_JSON, GEMMA_QUOTE, CallFormat
from batchgen.frontend.tokenizer import Tokenizer
from batchgen.protocol.constraints import Constraint
from batchgen.protocol.errors import shown

# Enough for indented JSON. With no cap, a model that likes whitespace never closes its object.
_WHITESPACE = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,40}"}
_STRICT = {"lenient": False, "coerce_one_of": False}
# Text with only one continuation would otherwise be forced as its usual tokens. If it spells an
# added token or the end token, those do not fit the grammar.
_NO_FORCING = '%llguidance {"no_forcing": true}'
_NEWLINES, _ANY_TEXT = r"/\n{1,2}/?", "/(?s:.*)/"
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
_GBNF_RULE = re.compile(r"^\s*[\w-]+\s*::=", re.MULTILINE)
_XML_CLOSING = "\n</parameter>\n"


class Calls(NamedTuple):
    format: CallFormat
    functions: tuple[tuple[str, str], ...]  # each one's name, and its parameters' schema as JSON
    required: bool
    parallel: bool
    is_opened: bool = False  # whether the model has already written the first `opening`


class Shape(NamedTuple):
    """An answer is `header` and text that follows `constraint`, or else calls.

    Attributes:
        opening: what opens the reasoning, if the reply may begin with that in place of an answer.
        bridge: what comes first, if the reasoning has just closed.
    """

    constraint: Constraint | None = None
    calls: Calls | None = None
    header: str = ""
    opening: str | None = None
    bridge: str | None = None


def parameters_of(function: dict[str, Any]) -> str:
    """A function takes an object, with no argument that it does not declare unless it says so."""
    schema = function.get("parameters") or {}
    is_closed = schemas.keywords(schema) <= _OBJECT_KEYWORDS and (
        "properties" in schema or not schema.get("required")
    )
    return json.dumps({"type": "object"} | {"additionalProperties": not is_closed} | schema)


def lark_of(shape: Shape, tokenizer: Tokenizer) -> str:
    """Raises `ValueError` if it cannot be written."""
    return _Writer(tokenizer).source(shape)


class _Writer:
    """Each method returns a Lark expression, and adds the rules that the expression uses."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._rules: list[str] = []
        self._root: Any = None  # the schema that references lead into
        self._known: dict[str, str] = {}  # the rule for each of its parts, which may be recursive

    def source(self, shape: Shape) -> str:
        constraint, calls, options = shape.constraint, shape.calls, []
        if calls and calls.required:
            options.append(self._calls(calls, after_text=False))
        elif calls and constraint and constraint.kind == "json" and calls.format is BARE_JSON:
            options.append(self._json_or_call(constraint.text, calls))
        else:
            text = self._constraint(constraint) if constraint else _ANY_TEXT
            options.append(f"{self._literal(shape.header)} {text}")
            if calls:
                options.append(self._calls(calls, after_text=not (constraint or shape.header)))
        if shape.opening:
            options.append(f"{self._literal(shape.opening)} {_NEWLINES}")
        lead = "" if shape.bridge is None else f"{_NEWLINES} {self._literal(shape.bridge)}"
        return "\n".join([_NO_FORCING, f"start: {lead} ({' | '.join(options)})", *self._rules])

    def _rule(self, body: str, kind: str = "rule", attribute: str = "") -> str:
        """A name in capitals makes a terminal, which the lexer reads in one piece."""
        name = f"{kind}_{len(self._rules)}"
        self._rules.append(f"{name}{attribute}: {body}")
        return name

    def _literal(self, markup: str, name: str = "") -> str:
        """The tokens and text of some markup, with `name` for the word NAME."""
        return " ".join(
            f"<[{part}]>" if isinstance(part, int) else _quoted(part.replace("NAME", name))
            for part in self._tokenizer.split(markup)
        )

    def _constraint(self, constraint: Constraint) -> str:
        kind, text = constraint
        if kind == "regex":
            return f"/{llguidance.regex_to_lark(text)}/"
        if kind == "grammar":
            return self._rule(f"%lark {{\n{_as_lark(text)}\n}}")
        if kind == "choice":
            return self._one_of(json.loads(text))
        return self._json(schemas.for_llguidance(text))

    def _one_of(self, texts: list[str]) -> str:
        """One terminal, since a rule may have only 2,000 alternatives."""
        return self._rule(" | ".join(map(_quoted, texts)), "CHOICE")

    def _json(self, schema: dict[str, Any]) -> str:
        own = schema.get("x-guidance")
        options = _WHITESPACE | (own if isinstance(own, dict) else {}) | _STRICT
        return self._rule("%json " + json.dumps(schema | {"x-guidance": options}))

    def _calls(self, calls: Calls, after_text: bool) -> str:
        format = calls.format
        call = self._rule(" | ".join(self._call(format, *function) for function in calls.functions))
        opening = "" if calls.is_opened else self._literal(format.opening)
        if after_text and format.opening in self._tokenizer.markup:
            opening = f"{_ANY_TEXT} {opening}"
        elif after_text:  # The text must not run on over the marker.
            opening = self._rule(f"{_ANY_TEXT} {opening}", attribute="[lazy]")
        before = f'" "? {self._literal(format.before)}' if format.before else ""
        parts = [opening, before, call]
        if calls.parallel and format.separator:
            parts.append(f"({self._literal(format.separator)} {call})*")
        parts.append(self._literal(format.after))
        if format.notation == "xml":  # Nemotron ends each call with a newline.
            parts.append(r'"\n"?')
        if format.end_token in self._tokenizer.markup:
            parts.append(self._literal(format.end_token) + "?")
        return " ".join(parts)

    def _call(self, format: CallFormat, name: str, parameters: str) -> str:
        schema = self._root = schemas.for_llguidance(parameters)
        self._known = {}
        if format.notation == "xml":
            arguments = self._xml_parameters(name, schema)
        else:
            arguments = self._gemma(schema) if format.notation == "gemma" else self._json(schema)
        before, after = format.call.split("ARGUMENTS")
        name = _quoted(name)[1:-1] if format.is_json_object else name
        return f"{self._literal(before, name)} {arguments} {self._literal(after)}"

    def _part(self, schema: Any) -> str:
        """JSON for a part of a schema. Its references still lead into the whole."""
        part = schema if isinstance(schema, dict) else {}
        if '"$ref"' in json.dumps(part):
            part = _rebased(part, "root") | {"$defs": {"root": _rebased(self._root, "root")}}
        return self._json(part)

    def _json_or_call(self, schema: str, calls: Calls) -> str:
        """Llama's call is JSON too. The lexer could not tell it from an answer in two grammars."""
        texts = [schema, *(parameters for _, parameters in calls.functions)]
        parts = {str(i): _rebased(schemas.for_llguidance(t), str(i)) for i, t in enumerate(texts)}
        answer, *arguments = ({"$ref": f"#/$defs/{name}"} for name in parts)
        closed = {
            "type": "object",
            "required": ["name", "parameters"],
            "additionalProperties": False,
        }
        options = [
            closed | {"properties": {"name": {"const": name}, "parameters": own}}
            for (name, _), own in zip(calls.functions, arguments, strict=True)
        ]
        return self._json({"anyOf": [answer, *options], "$defs": parts})

    def _bare_string(self, schema: dict[str, Any], closing: str = "") -> str:
        """A string with no quotes or escapes, and then the text `closing`."""
        if values := schemas.listed_strings(schema):
            return self._one_of([value + closing for value in values])
        least, most = int(schema.get("minLength", 0)), schema.get("maxLength")
        text = f"/(?s:.){{{least},{'' if most is None else int(most)}}}/ {_quoted(closing)}"
        if closing:  # A value may hold its closing tag. Only another tag after that ends it.
            text = f"({text}) & ~({_ANY_TEXT} {_quoted(closing + '<')} {_ANY_TEXT})"
        return self._rule(text, "TEXT")

    def _xml_parameters(self, name: str, schema: dict[str, Any]) -> str:
        """`<parameter=city>\\nParis\\n</parameter>\\n`. Any value but a simple string is JSON."""
        if other := schemas.keywords(schema) - _OBJECT_KEYWORDS:
            raise ValueError(
                f"this model writes arguments in XML, where no grammar can enforce {min(other)} at "
                f"the top of the parameters of {shown(name)}"
            )
        parameters, closing = [], _quoted(_XML_CLOSING)
        for key, value, is_required in _members(schema):
            options = schemas.alternatives(value, schema)
            kinds = [*map(schemas.type_of, options)]
            if schemas.is_bare_text(options):
                strings = filter(schemas.is_simple_string, options)
                values = [self._bare_string(one, _XML_CLOSING) for one in strings]
                values += [f'"null" {closing}'] * ("null" in kinds)
            else:  # Some templates print Python's truth values, and models have learnt those.
                values = [f"{self._part(value)} {closing}"]
                if any(schemas.keywords(o) == {"type"} and o["type"] == "boolean" for o in options):
                    values.append(f'("True" | "False") {closing}')
            opening = self._literal("<parameter=NAME>\n", key)
            rule = self._rule(f"{opening} ({' | '.join(values)})")
            parameters.append(rule if is_required else f"{rule}?")
        return " ".join(parameters)

    def _gemma(self, schema: Any) -> str:
        """`{city:<|"|>Paris<|"|>,days:[1,2]}`. What that notation cannot enforce is in JSON."""
        if (text := json.dumps(schema)) not in self._known:
            place = len(self._rules)
            self._known[text] = self._rule("")
            options = map(self._gemma_option, schemas.alternatives(schema, self._root))
            self._rules[place] += " | ".join([*options])
        return self._known[text]

    def _gemma_option(self, schema: Any) -> str:
        kind, used = schemas.type_of(schema), schemas.keywords(schema)
        if schemas.is_simple_string(schema):
            quote = self._literal(GEMMA_QUOTE)
            return f"{quote} {self._bare_string(schema)} {quote}"
        is_list = kind == "array" and used <= {"type", "items", "minItems", "maxItems"}
        if is_list and isinstance(schema.get("items"), dict) and schema.get("maxItems", 2) > 1:
            item, least = self._gemma(schema["items"]), int(schema.get("minItems", 0))
            most = int(schema["maxItems"]) - 1 if "maxItems" in schema else ""
            items = f'{item} ("," {item}){{{max(0, least - 1)},{most}}}'
            return f'"[" ({items}){"" if least else "?"} "]"'
        is_record = "properties" in used or schema is self._root
        if not (kind == "object" and is_record and used <= _OBJECT_KEYWORDS):
            return self._part(schema)
        # The members from some key on, with no comma in front and with one. Templates sort them.
        first = later = ""
        members = sorted(_members(schema), key=lambda member: member[0].lower())
        for key, value, is_required in reversed(members):
            label = key if re.fullmatch(r'[^\s:"}<]([^:\n]*[^\s:])?', key) else _quoted(key)
            member = f"{_quoted(label + ':')} {self._gemma(value)} {later}"
            first, later = (
                self._rule(f"{lead} {member}" + ("" if is_required else f" | {rest}"))
                for lead, rest in (("", first), ('","', later))
            )
        return f'"{{" {first} "}}"'


def _as_lark(grammar: str) -> str:
    """A user's grammar is in GBNF or in Lark."""
    try:
        return str(gbnf_to_lark(grammar)) if _GBNF_RULE.search(grammar) else grammar
    except Exception as error:  # The converter raises the base class.
        raise ValueError(str(error)) from None


def _rebased(schema: dict[str, Any], name: str) -> dict[str, Any]:
    """With its references leading into the definition `name`, where its root is to be put."""
    text = json.dumps(schema).replace('"$ref": "#', f'"$ref": "#/$defs/{name}')
    return dict(json.loads(text))


def _members(schema: dict[str, Any]) -> list[tuple[str, Any, bool]]:
    """An object's keys, each with its schema and whether it is required."""
    required, properties = schema.get("required", []), schema.get("properties", {})
    others = {k: schema.get("additionalProperties", {}) for k in required if k not in properties}
    members = (properties | others).items()
    return [(key, value, key in required) for key, value in members if value is not False]


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
