"""`--config`: flags from a YAML file.

`yaml.safe_load` would turn the label `no` into a Boolean and the revision `0123` into 83, and would
drop a repeated key. So the file is only parsed into nodes, and each flag gets the text as written.
"""

import contextlib
import difflib
import json
from pathlib import Path
from typing import Any

import typer

from batchgen.protocol.errors import brief, shown

_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def load_config(context: typer.Context, paths: list[Path] | None) -> list[Path] | None:
    """Make the files' values the flags' defaults, so that the command line wins."""
    import yaml

    for path in paths or ():
        try:
            with open(path, "rb") as file:
                document = yaml.compose(file, yaml.SafeLoader)
            values = _flag_values(context, document) if document else {}
        except OSError as error:
            raise typer.BadParameter(f"cannot read {path}: {error.strerror}") from None
        except yaml.MarkedYAMLError as error:
            line = f"line {error.problem_mark.line + 1} of " if error.problem_mark else ""
            raise typer.BadParameter(f"{line}{path} is not YAML: {error.problem}") from None
        except (yaml.YAMLError, ValueError, RecursionError) as error:
            raise typer.BadParameter(f"in {path}, {brief(error)}") from None
        context.default_map = {**(context.default_map or {}), **values}
    return paths


def _flag_values(context: typer.Context, document: Any) -> dict[str, Any]:
    if document.id != "mapping":
        raise ValueError("each line must be a flag's name and its value, as `max-tokens: 64`")
    options: dict[str, Any] = {
        spelling.lstrip("-"): one
        for one in context.command.params
        if one.param_type_name == "option" and one.name != "config"
        for spelling in (*one.opts, *one.secondary_opts)
    }
    values: dict[str, Any] = {}
    for key, node in document.value:
        name = str(key.value).lstrip("-").replace("_", "-")
        if not (option := options.get(name)):
            close = difflib.get_close_matches(name, options, 1)
            hint = f". Did you mean {close[0]}?" if close else ""
            raise ValueError(f"{shown(key.value)} is not a flag that a file can give{hint}")
        if option.name in values:
            raise ValueError(f"{name} is given twice" + ": write a list" * option.multiple)
        if _kind(node) == "null":
            values[option.name] = None
        elif option.is_flag:
            if (truth := _TRUTHS.get(str(node.value).lower())) is None:
                raise ValueError(f"{name} must be true or false")
            values[option.name] = truth != (f"--{name}" in option.secondary_opts)
        elif option.multiple:
            items = node.value if node.id == "sequence" else [node]
            values[option.name] = [_text(name, option, item) for item in items]
        else:
            values[option.name] = _text(name, option, node)
    return values


def _text(name: str, option: Any, node: Any) -> str:
    if node.id == "scalar":
        return str(node.value)
    if option.metavar != "JSON":
        raise ValueError(f"{name} takes one value: put quotes around text with braces or colons")
    return json.dumps(_json_value(node), ensure_ascii=False)


def _json_value(node: Any, in_list: bool = False) -> Any:
    """In a list, `yes` and `no` are labels."""
    if node.id == "sequence":
        return [_json_value(item, in_list=True) for item in node.value]
    if node.id == "mapping":
        if any(key.id != "scalar" or _kind(key) == "merge" for key, _ in node.value):
            raise ValueError("the keys of an object must be plain names")
        return {key.value: _json_value(item) for key, item in node.value}
    word = node.value.lower()
    if _kind(node) == "bool" and (word in ("true", "false") or not in_list):
        return _TRUTHS[word]
    if node.style is None:  # It has no quotes.
        with contextlib.suppress(ValueError):
            return json.loads(node.value)
    return None if _kind(node) == "null" else node.value


def _kind(node: Any) -> str:
    return str(node.tag).rpartition(":")[2]
