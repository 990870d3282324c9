"""JSON schemas: adapt one for llguidance, and find the types that one allows."""

import json
import re
from collections.abc import Iterator
from typing import Any

from batchgen.protocol.errors import shown

_ONE_OR_MORE = (
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains", "propertyNames"),
    *("additionalProperties", "unevaluatedProperties", "allOf", "anyOf", "oneOf", "not"),
    *("if", "then", "else"),
)
_BY_NAME = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_ANNOTATIONS = frozenset(
    ("title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly")
) | {"$comment", "$schema", "$defs", "definitions"}
# Pydantic's own formats that ask nothing of the text.
_ANY_STRING = ("path", "file-path", "directory-path", "password", "binary")
_JSON_TYPES = {
    type(None): ("null",),
    bool: ("boolean",),
    int: ("integer", "number"),
    float: ("number",),
    str: ("string",),
    list: ("array",),
    dict: ("object",),
}
_UUID = "^H{8}-H{4}-VH{3}-[89abAB]H{3}-H{12}$".replace("H", "[0-9a-fA-F]")


def subschemas(schema: Any, pointer: str = "#") -> Iterator[tuple[str, dict[str, Any]]]:
    """A schema and those within it, each with its JSON pointer."""
    if isinstance(schema, list):
        for index, item in enumerate(schema):
            yield from subschemas(item, f"{pointer}/{index}")
    elif isinstance(schema, dict):
        yield pointer, schema
        for keyword, value in schema.items():
            if keyword in _ONE_OR_MORE:
                yield from subschemas(value, f"{pointer}/{keyword}")
            elif keyword in _BY_NAME and isinstance(value, dict):
                for name, item in value.items():
                    yield from subschemas(item, f"{pointer}/{keyword}/{name}")


def for_llguidance(text: str) -> dict[str, Any]:
    """The same schema, in keywords that llguidance has. Raises `ValueError`."""
    schema: dict[str, Any] = json.loads(text)
    for pointer, node in subschemas(schema):
        listed = node.get("enum")
        for value in [node.get("const"), *(listed if isinstance(listed, list) else ())]:
            if isinstance(value, int) and abs(value) > 2**53:  # It holds numbers as float64.
                where = f"the constant {value} at {shown(pointer)}"
                raise ValueError(f"{where} is too large to be exact. Make it a string.")
        if _could_repeat_keys(node):
            raise ValueError(
                f"no grammar can enforce minProperties at {shown(pointer)}, since the model could "
                "write one key twice. List the keys in required instead."
            )
        if node.get("uniqueItems") is False or node.get("maxItems") in (0, 1):
            node.pop("uniqueItems", None)
        if node.get("format") in _ANY_STRING:
            del node["format"]
        elif "pattern" not in node and re.fullmatch("uuid[1-8]", str(node.get("format"))):
            node["pattern"] = _UUID.replace("V", node.pop("format")[-1])
    return schema


def _could_repeat_keys(schema: dict[str, Any]) -> bool:
    """Whether `minProperties` depends on undeclared keys, which llguidance counts with repeats."""
    least, required = schema.get("minProperties"), schema.get("required")
    if not isinstance(least, int):
        return False
    is_open = schema.get("additionalProperties") is not False or "patternProperties" in schema
    return is_open and least > 1 + (len(required) if isinstance(required, list) else 0)


def located(problem: str, schema: dict[str, Any]) -> str:
    """llguidance's complaint about a keyword, with the place of that keyword."""
    keyword = re.match(r'Unimplemented keys: \["(.*?)"', problem)
    value = re.match("(?:Unknown|Invalid) (format|type): (.*)", problem)
    for pointer, node in subschemas(schema):
        if keyword and keyword[1] in node:
            remedy = ". In Pydantic, use list for set" if keyword[1] == "uniqueItems" else ""
            return f"no grammar can enforce {keyword[1]}, at {shown(pointer)}{remedy}"
        if value and node.get(value[1]) == value[2]:
            return f"the {value[1]} {shown(value[2])} is unknown, at {shown(pointer)}"
    return problem


def keywords(schema: Any) -> set[str]:
    """The schema's keywords, except annotations."""
    return schema.keys() - _ANNOTATIONS if isinstance(schema, dict) else set()


def alternatives(schema: Any, root: Any, seen: set[str] | None = None) -> list[Any]:
    """Schemas of which a value must fit one: references are followed, and unions taken apart."""
    seen, used = set() if seen is None else seen, keywords(schema)
    if used == {"$ref"} and (reference := str(schema["$ref"])).split("/")[0] == "#":
        if reference in seen:
            return []
        seen.add(reference)
        target = _target(reference, root)
        return [schema] if target is None else alternatives(target, root, seen)
    if used == {"anyOf"} and isinstance(schema["anyOf"], list):
        return [one for item in schema["anyOf"] for one in alternatives(item, root, seen)]
    if "type" in used and isinstance(schema["type"], list) and not used & {"enum", "const"}:
        return [schema | {"type": kind} for kind in schema["type"]]
    return [schema]


def _target(reference: str, root: Any) -> Any:
    for step in reference.split("/")[1:]:
        root = root.get(step) if isinstance(root, dict) else None
    return root


def allows_type(schema: Any, value: Any, root: Any, seen: tuple[str, ...] = ()) -> bool:
    """Whether a schema allows the types of a value and its items. Limits are not checked."""
    if not isinstance(schema, dict) or (value is None and schema.get("nullable")):
        return True
    if isinstance(reference := schema.get("$ref"), str):
        target = _target(reference, root)
        if reference in seen or not allows_type(target, value, root, (*seen, reference)):
            return False
    for keyword, combine in (("anyOf", any), ("oneOf", any), ("allOf", all)):
        parts = schema.get(keyword)
        if isinstance(parts, list) and not combine(
            allows_type(p, value, root, seen) for p in parts
        ):
            return False
    listed = [schema["const"]] if "const" in schema else schema.get("enum")
    if isinstance(listed, list) and value not in listed:
        return False
    items = value if isinstance(value, list) and "prefixItems" not in schema else ()
    if not all(allows_type(schema.get("items"), item, root) for item in items):
        return False
    kinds = schema.get("type")
    kinds = kinds if isinstance(kinds, list) else [kinds]
    return any(kind is None or kind in _JSON_TYPES[type(value)] for kind in kinds)


def listed_strings(schema: Any) -> list[str]:
    """The values of an `enum` or a `const`, if they are strings and there is no other rule."""
    used = keywords(schema) - {"type"}
    values = schema["enum"] if used == {"enum"} else [schema["const"]] if used == {"const"} else []
    return values if isinstance(values, list) and {*map(type, values)} == {str} else []


def type_of(schema: Any) -> object:
    return "string" if listed_strings(schema) else isinstance(schema, dict) and schema.get("type")


def is_simple_string(schema: Any) -> bool:
    """Whether a grammar can write it without JSON's quotes and escapes."""
    only_lengths = keywords(schema) <= {"type", "minLength", "maxLength"}
    return bool(listed_strings(schema)) or (type_of(schema) == "string" and only_lengths)


def is_bare_text(options: list[Any]) -> bool:
    """Whether a grammar writes a parameter with these alternatives into XML as it is."""
    strings = [one for one in options if type_of(one) != "null"]
    return bool(strings) and all(map(is_simple_string, strings))
