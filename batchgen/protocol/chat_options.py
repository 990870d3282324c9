"""Checks of the chat options that `Chat` declares. Each returns the value's standard form."""

import re
from collections.abc import Mapping
from typing import Any

from batchgen.protocol.constraints import from_json, to_json
from batchgen.protocol.conversation import as_data, parsed, without_nulls
from batchgen.protocol.errors import RequestError, shown

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
# Arguments of `apply_chat_template` that change its result's form, not the template's text.
RESERVED_VARIABLES = ("conversation", "tokenize", "chat_template", "return_dict", "return_tensors")
# JSON Schema's names for the Python types that function-calling data sets use.
_JSON_TYPES = {
    "dict": "object",
    "list": "array",
    "tuple": "array",
    "set": "array",
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
    "none": "null",
}
_PYTHON_TYPE = re.compile(r"(\w+)(?:\[.*\])?(?:, *optional)?")  # as in `List[int], optional`
_SUBSCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_NAMED_SUBSCHEMAS = ("properties", "$defs", "definitions")
_FUNCTION_FIELDS = {
    "description": (str, "a string"),
    "parameters": (dict, "a JSON schema"),
    "strict": (bool, "true or false"),
}


def checked_tools(name: str, value: object) -> list[dict[str, Any]]:
    listed = _structure(name, value)
    if not isinstance(listed, list):
        raise RequestError(f"{name} must be a list of functions, not {shown(value)}")
    tools = {}
    for tool in map(_tool, listed):
        called = tool["function"]["name"]
        if called in tools:
            raise RequestError(f"{name} has two functions named {shown(called)}")
        tools[called] = tool
    return list(tools.values())


def _tool(given: object) -> dict[str, Any]:
    """Returns the Chat Completions form. Responses' tools are flat, and data sets omit `type`."""
    tool = parsed(given)
    if not isinstance(tool, dict):
        raise RequestError(f"tools must hold objects, not {shown(given)}")
    tool = without_nulls(tool)
    if (kind := tool.get("type", "function")) != "function":
        raise RequestError(f"tools must be of type function, not {shown(kind)}", "unsupported")
    if "function" not in tool:
        tool = {"function": {key: item for key, item in tool.items() if key != "type"}}
    function = without_nulls(tool["function"]) if isinstance(tool["function"], dict) else {}
    if not (isinstance(function.get("name"), str) and function["name"]):
        raise RequestError(f"tools must each have a name, and this has none: {shown(given)}")
    whose = f"tools has a function {shown(function['name'])} whose"
    if other := {"input_schema", "inputSchema"} & function.keys():
        raise RequestError(f"{whose} schema is in {min(other)}, and must be in parameters")
    if "parameters" in function:
        function["parameters"] = _with_json_types(parsed(function["parameters"]))
    for key, (wanted, words) in _FUNCTION_FIELDS.items():
        if key in function and not isinstance(function[key], wanted):
            raise RequestError(f"{whose} {key} must be {words}, not {shown(function[key])}")
    return {**(tool if "type" in tool else {"type": "function"}), "function": function}


def _with_json_types(schema: Any) -> Any:
    """A schema with `"type": "object"` for `"type": "dict"`, and so on."""
    if isinstance(schema, list):
        return [_with_json_types(one) for one in schema]
    if not isinstance(schema, dict):
        return schema
    converted = dict(schema)
    for key, value in schema.items():
        if key in _SUBSCHEMAS:
            converted[key] = _with_json_types(value)
        elif key in _NAMED_SUBSCHEMAS and isinstance(value, dict):
            converted[key] = {name: _with_json_types(one) for name, one in value.items()}
        elif key == "type" and value in ("any", "Any"):
            del converted[key]
        elif key == "type":
            converted[key] = _json_type(value)
    return converted


def _json_type(name: object) -> object:
    if isinstance(name, list):
        return [_json_type(one) for one in name]
    found = isinstance(name, str) and _PYTHON_TYPE.fullmatch(name)
    return _JSON_TYPES.get(found[1].lower(), name) if found else name


def checked_tool_choice(name: str, value: object) -> object:
    choice = parsed(value)
    if choice in ("auto", "none", "required"):
        return choice
    if isinstance(choice, dict):
        if (kind := choice.get("type") or "function") != "function":
            raise RequestError(f"{name} cannot be of type {shown(kind)}", "unsupported")
        function = choice.get("function") or choice
        if isinstance(function, dict) and isinstance(function.get("name"), str):
            return {"type": "function", "function": {"name": function["name"]}}
    named = '{"type": "function", "function": {"name": ...}}'
    raise RequestError(f"{name} must be auto, none, required or {named}, not {shown(value)}")


def checked_variables(name: str, value: object) -> dict[str, Any]:
    variables = _structure(name, value)
    if not (isinstance(variables, dict) and all(isinstance(key, str) for key in variables)):
        raise RequestError(f"{name} must be an object, not {shown(value)}")
    if reserved := variables.keys() & {*RESERVED_VARIABLES, "messages", "tools"}:
        raise RequestError(f"{name} cannot set {min(reserved)}")
    if key := quoted_false(variables):
        raise RequestError(f"{name} has false in quotes for {key}: remove them")
    return variables


def quoted_false(variables: Mapping[str, Any]) -> str | None:
    """A variable whose value is the text "false", which a template takes as true."""
    return next((key for key, value in variables.items() if value in ("false", "False")), None)


def checked_effort(name: str, value: object) -> object:
    if value not in EFFORTS:
        raise RequestError(f"{name} must be one of {', '.join(EFFORTS)}; not {shown(value)}")
    return value


def checked_switch(name: str, value: object) -> bool:
    value = parsed(value.lower()) if isinstance(value, str) else value
    if not isinstance(value, bool):
        raise RequestError(f"{name} must be true or false, not {shown(value)}")
    return value


def _structure(name: str, value: object) -> object:
    structure = from_json(name, value)
    to_json(name, structure)
    return as_data(structure) if isinstance(value, str) else structure
