"""Turns each record of the input into a `Request`."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from batchgen.formats.disk import scratch_table
from batchgen.formats.fields import (
    chat_options,
    checked_data,
    checked_id,
    column,
    folded,
    missing,
    refuse_struct_schema,
    sampling_params,
    structured,
)
from batchgen.formats.openai.endpoints import CHAT
from batchgen.formats.openai.requests import is_batch_line
from batchgen.formats.readers.documents import FileRow
from batchgen.formats.readers.records import Record, Row
from batchgen.formats.readers.source import Input
from batchgen.job.batch_lines import BatchLineParser
from batchgen.job.images import ImageReader, each_image, own_images
from batchgen.job.near_misses import (
    RESERVED_FIELDS,
    advice_on_column,
    remedy_for,
    remedy_for_object,
)
from batchgen.job.prompt_builder import PromptBuilder
from batchgen.job.resume.migrations import DATA_IN_VERSION_1
from batchgen.job.rows import Rows
from batchgen.job.template import Template
from batchgen.protocol.conversation import MEDIA_KEYS, has_images
from batchgen.protocol.errors import RequestError, WarnOnce, shown
from batchgen.protocol.images import IMAGE_FIELDS
from batchgen.protocol.options import Options
from batchgen.protocol.prompt import (
    PROMPT_FIELDS,
    SHAREGPT_FIELD,
    Chat,
    Prompt,
    checked_pair,
)
from batchgen.protocol.request import Api, Request
from batchgen.protocol.sampling_params import NO_PARAMS, checked_text

_AS_DATA = "If it is your own data, rename it or pass --prompt-field."
_MAX_LAYOUTS = 16


class _Layout(NamedTuple):
    """Which key of a line plays which part. It is worked out once for lines with the same keys."""

    prompts: dict[str, str]  # each prompt field that the line has, and its key
    sharegpt: str | None
    id: str | None
    options: str | None
    tools: str | None
    images: dict[str, str]  # each of `Rows.image_columns` that the line has, and its key
    request_fields: list[str]
    data: list[str]


class RequestParser:
    """Parses one pass over a file, in order: ids and warnings depend on the earlier records."""

    def __init__(
        self,
        rows: Rows,
        options: Options | None = None,
        flagged: Mapping[str, Any] | None = None,
        given: Input | None = None,
    ) -> None:
        """`flagged` are the sampling fields that flags have set. `given` says where images lie."""
        self._given = given
        flagged = flagged or {}
        self._rows = rows
        self._takes_all_fields = not options or options.defaults.top_level_fields
        self._top_level = RESERVED_FIELDS
        if not self._takes_all_fields:
            self._top_level -= DATA_IN_VERSION_1
        self._layouts: dict[object, _Layout] = {}
        self._position = 0
        self._ids = scratch_table("ids (id TEXT PRIMARY KEY, count INTEGER)")
        self._warn = WarnOnce()
        self._has_tools_column = False
        self._prompts = PromptBuilder(rows)
        choices = flagged.get("score_choices", ())
        has_braces = any("{" in choice for choice in choices)
        self._choices = [Template(choice, "--choice") for choice in choices if has_braces]
        self._places = self._prompts.columns.union(*(choice.columns for choice in self._choices))
        self._batch_lines = BatchLineParser(rows, options, flagged, self._prompts, self._places)
        self._api: Api | None = None  # the last line's, for a line too broken to show its own

    def __call__(self, record: Record) -> Request:
        found: dict[str, Any] = {"params": NO_PARAMS}
        position = self._position
        self._position += 1
        try:
            cells = self._parse(record.read(), position, found)
            prompt = found["prompt"]
            if cells or (type(prompt) is Chat and has_images(prompt.messages)):
                reader = ImageReader.for_file(record.file, self._given, self._rows.pdf_dpi)
                found["prompt"], found["images"] = reader.attach(prompt, cells)
        except RequestError as error:
            found["prompt"] = error.detached()
        if "api" not in found:  # The line is broken, so go by its text or the line before.
            found["api"] = CHAT if '"custom_id"' in record.start else self._api
        self._api = found["api"]
        if "id" in found:
            found["occurrence"] = self._count(found["id"])
        else:  # A placeholder. It is not counted, since another line may really have this id.
            found["id"] = f"line-{record.line}" if found["api"] else position
        return Request(**found, line=record.line, size=record.size, file=record.file)

    def check_templates(self, record: Record) -> None:
        """Refuse a misspelt placeholder, judging by the first record, before a model is loaded."""
        with contextlib.suppress(RequestError):
            if isinstance(row := record.read(), dict) and not getattr(row, "error", None):
                self._prompts.check_templates(row)
                for choice in self._choices:
                    choice.fill(row)

    def _count(self, identity: str | int) -> int:
        """How many earlier lines had this id."""
        name = (str(identity),)
        if self._ids.execute("INSERT OR IGNORE INTO ids VALUES (?, 0)", name).rowcount:
            return 0
        self._warn("id", f"The id {shown(identity)} is repeated. Each such request runs.")
        self._ids.execute("UPDATE ids SET count = count + 1 WHERE id = ?", name)
        return int(self._ids.execute("SELECT count FROM ids WHERE id = ?", name).fetchone()[0])

    def _parse(self, value: Any, position: int, found: dict[str, Any]) -> Sequence[Any]:
        """Fill `found` with a request's fields as they are read, so that a failure keeps them.

        Returns the images that the line has beside its prompt, not yet read.
        """
        rows = self._rows
        if isinstance(value, str):
            value = {rows.prompt_field or "prompt": value}
        if not isinstance(value, dict):
            raise RequestError(f"a line must be a JSON object or string, not {shown(value)}")
        if rows.program:
            self._parse_for_program(value, position, found)
            return ()
        is_plain = not (
            isinstance(value, Row) or rows.prompt_field or rows.has_template or rows.turns_field
        )
        if is_plain and is_batch_line(value):
            self._batch_lines.parse(value, found)
            return ()

        found["api"] = None
        layout = self._layout(value, is_plain)
        given = {name: value[key] for name, key in layout.prompts.items()}
        data = {key: value[key] for key in layout.data}
        if layout.sharegpt and all(prompt in (None, "") for prompt in given.values()):
            given[SHAREGPT_FIELD] = value[layout.sharegpt]
            data.pop(layout.sharegpt, None)
        for key in layout.images.values():
            if rows.image_field or value[key] not in (None, "", [], {}):
                data.pop(key, None)
        try:
            found["id"] = self._id_of(value, layout.id, position)
        finally:
            found["metadata"] = checked_data(data)
        self._check_data(data, is_plain and self._takes_all_fields)

        own: dict[str, Any] = {}
        if layout.request_fields or layout.options or rows.tools_field:
            own = self._parse_options(value, layout, found)
        cells: Sequence[Any] = ()
        if type(value) is FileRow and not rows.turns_field:
            prompt, cells = self._prompts.from_document(value, given)
        else:
            if layout.images or rows.image_field:
                cells = self._image_cells(value, layout)
            prompt = self._prompts.from_fields(value, given)
        system = value.get("system") if is_plain and "system" in self._top_level else None
        if system in (None, ""):
            system = self._prompts.system(value)
        else:
            _check_own_system(system, prompt)
        found["prompt"] = rows.with_flags(prompt, own, system, found["metadata"])
        if rows.pair_field:
            if not (second := column(value, rows.pair_field)):
                raise missing(f"{shown(rows.pair_field)} for --pair-field", value)
            if not isinstance(prompt, str):
                raise RequestError("--pair-field pairs two plain texts, and this prompt is not one")
            found["prompt"] = checked_pair(found["prompt"], value[second])
        if self._choices:
            self._fill_choices(value, found)
        return cells

    def _id_of(self, line: dict[str, Any], key: str | None, position: int) -> str | int:
        identity = checked_id(line[key]) if key else None
        if identity is None and self._rows.id_field:
            raise missing(f"{shown(self._rows.id_field)} for --id-field", line)
        return position if identity is None else identity

    def _image_cells(self, line: dict[str, Any], layout: _Layout) -> list[Any]:
        rows, cells = self._rows, {name: line[key] for name, key in layout.images.items()}
        if not rows.image_field:
            return own_images(cells)
        if absent := [name for name in rows.image_field if name not in cells]:
            raise missing(f"{shown(absent[0])} for --image-field", line)
        images = list(each_image([*cells.values()]))
        if not images and rows.has_fixed_template:
            raise RequestError(f"the line has no image in {rows.image_field[0]}", "invalid_image")
        return images

    def _parse_for_program(self, row: dict[str, Any], position: int, found: dict[str, Any]) -> None:
        """Every column is data. The prompt has just the system message, if a flag gives one."""
        found["api"], found["metadata"] = None, row
        found["id"] = self._id_of(row, column(row, self._rows.id_field or "id"), position)
        if type(row) is FileRow:
            if row.error:
                raise row.error
            found["images"] = (row.image,) if row.image else ()
        system = self._prompts.system(row)
        found["prompt"] = Chat([] if system is None else [{"role": "system", "content": system}])

    def _layout(self, line: dict[str, Any], is_plain: bool) -> _Layout:
        """`is_plain` says whether the line may have request fields at its top level."""
        # In a multiple-choice data set, `options` holds the answers to choose from.
        has_answers = not is_plain and (
            "options" in self._places or isinstance(line.get("options"), list)
        )
        shape = (type(line), has_answers, *line)
        if (layout := self._layouts.get(shape)) is None:
            if len(self._layouts) == _MAX_LAYOUTS:
                self._layouts.clear()
            layout = self._layouts[shape] = self._new_layout(line, is_plain, has_answers)
        return layout

    def _new_layout(self, line: dict[str, Any], is_plain: bool, has_answers: bool) -> _Layout:
        rows = self._rows
        field = rows.prompt_field or rows.turns_field
        names = () if rows.has_template else [field] if field else PROMPT_FIELDS
        prompts = {name: key for name in names if (key := column(line, name))}
        id_key = column(line, rows.id_field or "id")
        options = None if has_answers else column(line, "options")
        tools = column(line, rows.tools_field) if rows.tools_field else None
        request_fields = [key for key in line if is_plain and key in self._top_level]
        taken = {*prompts.values(), id_key, options, tools, *request_fields}
        taken.discard("prediction")  # Evaluations have a column of this name, which must come back.
        return _Layout(
            prompts=prompts,
            sharegpt=column(line, SHAREGPT_FIELD) if names is PROMPT_FIELDS else None,
            id=id_key,
            options=options,
            tools=tools,
            images={name: key for name in rows.image_columns if (key := column(line, name))},
            request_fields=[key for key in request_fields if key != "system"],
            data=[key for key in line if key not in taken],
        )

    def _parse_options(
        self, line: dict[str, Any], layout: _Layout, found: dict[str, Any]
    ) -> dict[str, Any]:
        """Puts the line's sampling parameters in `found`, and returns its chat options."""
        top_level = {key: line[key] for key in layout.request_fields}
        nested = structured("options", line[layout.options]) if layout.options else None
        if not isinstance(nested, dict | None):
            raise RequestError(f"options must be an object, not {shown(nested)}")
        if nested:
            refuse_struct_schema(nested)
        found["params"] = sampling_params(top_level, nested or {})
        if layout.tools:
            self._has_tools_column = True
            top_level["tools"] = line[layout.tools]
        elif self._rows.tools_field and not self._has_tools_column:  # Later lines may omit it.
            raise missing(f"{shown(self._rows.tools_field)} for --tools-field", line)
        return chat_options(top_level, nested or {})

    def _fill_choices(self, fields: dict[str, Any], found: dict[str, Any]) -> None:
        params = found["params"]
        if not (params.score_choices or params.score_continuation):
            filled = [choice.fill(fields) for choice in self._choices]
            if filled != [choice.text for choice in self._choices]:
                found["params"] = dataclasses.replace(params, score_choices=filled)

    def _check_data(self, data: dict[str, Any], is_plain: bool) -> None:
        """Fail a line if a field that would be kept as data seems meant for the model."""
        rows = self._rows
        names_prompt = (
            rows.prompt_field or rows.has_template or rows.image_field or rows.turns_field
        )
        for name, value in data.items():
            if value in (None, "", [], {}) or name in self._places or name == "prediction":
                continue
            if not names_prompt and folded(name) in MEDIA_KEYS:
                fault = f"the line has {name}, but the model can be given only text and images."
                fault += f" To send it, pass --image-field {name}." * ("image" in folded(name))
                raise RequestError(f"{fault} {_AS_DATA}", "unsupported")
            if name in IMAGE_FIELDS and not rows.image_field:
                how = "use --program" if rows.turns_field else "pass --image-field"
                self._warn(name, f"{name} is kept as data. To send it, {how}.")
            if is_plain and (remedy := remedy_for(name) or remedy_for_object(name, value)):
                fault = f"{shown(name)} is not a request field: {remedy}"
                raise RequestError(f"{fault} {_AS_DATA}", "unsupported")
            if advice := advice_on_column(name):
                self._warn(f"field {name}", f"The field {shown(name)} is kept as data. {advice}")


def _check_own_system(system: object, prompt: Prompt) -> None:
    checked_text("system", system)
    first = prompt.messages[0] if isinstance(prompt, Chat) else {}
    if first.get("role") == "system" and first["content"] != system:
        raise RequestError("the line has system, and another system message in messages: keep one")
