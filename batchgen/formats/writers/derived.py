"""Columns that are derived from a result: each choice's probability, or each property of its JSON.

    response                     ...  completion_tokens  name  age
    {"name": "Ada", "age": 36}        12                 Ada   36

They repeat what other columns hold, so a reader skips them and a writer computes them again.
"""

import contextlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from batchgen.protocol.constraints import constraint_of
from batchgen.protocol.errors import UsageError

# A column's type. None means only nulls, a 1-tuple means lists of that kind, and a dict means
# objects with those keys. A column of mixed types is TEXT, and is stored as JSON.
Kind = str | tuple["Kind"] | dict[str, "Kind"] | None
TEXT = "text"
_KIND_BY_SCHEMA_TYPE = {"string": "string", "boolean": "bool", "integer": "int", "number": "float"}
_KIND_BY_PYTHON_TYPE: dict[type, str] = {str: "string", bool: "bool", int: "int", float: "float"}


@dataclass(frozen=True)
class ColumnFlags:
    output_field: str | None = None
    expand_json: bool = False

    def __bool__(self) -> bool:
        return self.output_field is not None or self.expand_json

    def over(self, other: "ColumnFlags") -> "ColumnFlags":
        name = other.output_field if self.output_field is None else self.output_field
        return ColumnFlags(name, self.expand_json or other.expand_json)


@dataclass(frozen=True)
class TableLayout:
    """What a job's flags and model say about the columns of its flat rows."""

    flags: ColumnFlags = ColumnFlags()
    id_field: str | None = None
    choices: tuple[str, ...] = ()
    properties: dict[str, Kind] = field(default_factory=dict, hash=False)
    # A classifier's. An embedding model has none, and for a model that generates this is None.
    labels: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        if self.flags and (self.choices or self.labels is not None):
            name = "--expand-json" if self.flags.output_field is None else "--output-field"
            job = "--choice" if self.choices else "a job that embeds or classifies"
            raise UsageError(f"{name} is for generated text, and {job} has none")

    @property
    def pooled_columns(self) -> tuple[str, ...]:
        """Those that stand in place of generated text."""
        if self.labels is None:
            return ()
        if not self.labels:
            return ("embedding",)
        return ("score",) if len(self.labels) == 1 else ("label", "probs")

    @property
    def derived(self) -> dict[str, Kind]:
        names = self.labels if self.labels and len(self.labels) > 1 else self.choices
        return {f"p_{name}": "float" for name in names} | self.properties

    def derived_cells(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """`row` has the other result columns. A column that is left out is null."""
        if probs := row.get("probs"):
            return {f"p_{label}": probs.get(label) for label in self.labels or ()}
        if scored := row.get("choices"):
            labels = [one["text"] for one in scored]
            if len(labels) == len(self.choices) and any("{" in text for text in self.choices):
                labels = [*self.choices]  # Placeholders give each row its own texts.
            pairs = zip(labels, scored, strict=True)
            return {
                f"p_{label}": one["probability"] for label, one in pairs if label in self.choices
            }
        if self.properties and row["response"]:
            with contextlib.suppress(ValueError, RecursionError):  # The output was cut.
                return _fitted(msgspec.json.decode(row["response"]), self.properties) or {}
        return {}


def layout_for(
    flags: ColumnFlags,
    sampling: Mapping[str, Any],
    id_field: str | None,
    labels: tuple[str, ...] | None,
) -> TableLayout:
    """`sampling` has the sampling fields that the job's flags set."""
    layout = TableLayout(flags, id_field, tuple(sampling.get("score_choices", ())), labels=labels)
    if not flags.expand_json:
        return layout
    constraint = constraint_of(sampling)
    root = json.loads(constraint.text) if constraint and constraint.kind == "json" else {}
    if not (properties := _SchemaTypes(root).properties(root)):
        raise UsageError(
            "--expand-json takes its columns from the job's --json-schema, which must be an "
            "object with properties"
        )
    return replace(layout, properties=properties)


class _SchemaTypes:
    """The kinds that hold the values of a JSON schema's parts."""

    def __init__(self, root: dict[str, Any]) -> None:
        self._root = root
        self._by_reference: dict[str, Kind] = {}

    def properties(self, schema: Any) -> dict[str, Kind]:
        if isinstance(schema, dict) and "properties" not in schema:
            schema = self._target(schema.get("$ref"))
        members = schema.get("properties") if isinstance(schema, dict) else None
        if not isinstance(members, dict):
            return {}
        return {name: self._kind(member) or TEXT for name, member in members.items()}

    def _kind(self, schema: Any) -> Kind:
        if not isinstance(schema, dict):
            return TEXT
        if isinstance(reference := schema.get("$ref"), str):
            if reference not in self._by_reference:
                self._by_reference[reference] = TEXT  # No Arrow type recurses.
                self._by_reference[reference] = self._kind(self._target(reference))
            return self._by_reference[reference]
        values = [schema["const"]] if "const" in schema else schema.get("enum")
        if isinstance(values, list):
            types = (type(value) for value in values if value is not None)
            return _common([_KIND_BY_PYTHON_TYPE.get(kind, TEXT) for kind in types])
        name = schema.get("type")
        options = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf")
        if isinstance(name, list):
            return _common([self._kind(schema | {"type": one}) for one in name])
        if name is None and isinstance(options, list):
            return _common([*map(self._kind, options)])
        if name == "array" and "prefixItems" not in schema:
            item = self._kind(schema.get("items"))
            return TEXT if item in (TEXT, None) else (item,)
        if name == "object":
            members = self.properties(schema)
            return members if members and TEXT not in members.values() else TEXT
        return None if name == "null" else _KIND_BY_SCHEMA_TYPE.get(str(name), TEXT)

    def _target(self, reference: object) -> Any:
        found: Any = self._root
        for key in str(reference).removeprefix("#/").split("/"):
            found = found.get(key) if isinstance(found, dict) else None
        return found


def _common(kinds: list[Kind]) -> Kind:
    kinds = [kind for kind in kinds if kind is not None]
    if all(kind == kinds[0] for kind in kinds):
        return kinds[0] if kinds else None
    return "float" if all(kind in ("int", "float") for kind in kinds) else TEXT


def _fitted(value: Any, kind: Kind) -> Any:
    """Null where a value is not of its kind, as when a line has a schema of its own."""
    if kind == TEXT:
        return value
    if isinstance(kind, tuple):
        return [_fitted(item, kind[0]) for item in value] if isinstance(value, list) else None
    if isinstance(kind, dict):
        if not isinstance(value, dict):
            return None
        return {name: _fitted(value.get(name), inner) for name, inner in kind.items()}
    if kind == "int" and type(value) in (int, float):
        return int(value) if value == int(value) and -(2**63) <= value < 2**63 else None
    if kind == "float" and type(value) is int:
        return float(value) if value.bit_length() < 1024 else None
    return value if _KIND_BY_PYTHON_TYPE.get(type(value)) == kind else None
