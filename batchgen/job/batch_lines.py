"""Joins a line of an OpenAI Batch file, which `formats/openai/` reads, with the job's flags."""

import dataclasses
from collections.abc import Mapping, Set
from typing import Any

from batchgen.formats.fields import checked_data, checked_id
from batchgen.formats.openai import requests
from batchgen.job.near_misses import RESERVED_FIELDS
from batchgen.job.prompt_builder import PromptBuilder
from batchgen.job.rows import Rows
from batchgen.protocol import constraints
from batchgen.protocol.conversation import MEDIA_KEYS
from batchgen.protocol.errors import RequestError, WarnOnce, shown
from batchgen.protocol.options import Options


class BatchLineParser:
    def __init__(
        self,
        rows: Rows,
        options: Options | None,
        flagged: Mapping[str, Any],
        prompts: PromptBuilder,
        placeholders: Set[str],
    ) -> None:
        self._rows, self._options, self._prompts = rows, options, prompts
        self._flagged = set(flagged)
        if self._flagged & set(constraints.FIELDS):
            self._flagged |= set(constraints.FIELDS)
        is_strict = not options or options.defaults.top_level_fields
        self._needs_samples = is_strict and flagged.get("n", 1) > 1
        self._body_fields = MEDIA_KEYS | RESERVED_FIELDS if is_strict else MEDIA_KEYS
        self._body_fields -= placeholders
        self._warn = WarnOnce()

    def parse(self, line: dict[str, Any], found: dict[str, Any]) -> None:
        """Fill `found` with a request's fields as they are read, so that a failure keeps them."""
        api = found["api"] = requests.api_of(line)
        identity = checked_id(line["custom_id"])
        if identity is None:
            raise RequestError("custom_id is empty")
        found["id"] = identity
        others = {name: value for name, value in line.items() if name not in requests.KEYS}
        data = found["metadata"] = checked_data(others)
        if self._rows.image_field:
            raise RequestError("--image-field is not for Batch lines: put images in the messages")
        fields, chat_options = requests.parse(line)
        found |= fields
        for name in sorted(self._body_fields & data.keys()):
            if line[name] not in (None, "", [], line["body"].get(name)):
                raise RequestError(f"{name} is outside body, where it has no effect: move it there")
        found["declined"] &= self._flagged  # Otherwise it changes nothing, and is not in the key.
        if "n" in found["declined"] and self._needs_samples:
            raise RequestError(f"{api.name} has one output: leave out --n", "unsupported")
        system = self._prompts.system(line)
        found["prompt"] = self._rows.with_flags(found["prompt"], chat_options, system, data)
        self._choose_model(line["body"].get("model"), found)

    def _choose_model(self, named: object, found: dict[str, Any]) -> None:
        """As in vLLM, a body's `model` may be an adapter's name."""
        params = found["params"]
        if not (named and self._options) or named == params.lora:
            return
        is_adapter = isinstance(named, str) and named in self._options.lora
        if is_adapter and params.lora is None:
            found["params"] = dataclasses.replace(params, lora=str(named))
            found["repeated"] = found["repeated"] | {"model": named}
        elif is_adapter:
            raise RequestError(
                f"model names the adapter {shown(named)}, but lora names {shown(params.lora)}"
            )
        elif str(named).rpartition("/")[2] != self._options.model.rstrip("/").rpartition("/")[2]:
            adapters = ", ".join(shown(name) for name in self._options.lora if name)
            if adapters and params.lora is None:
                raise RequestError(
                    f"the model {shown(named)} is neither {self._options.model} nor one of the "
                    f"adapters, which are {adapters}",
                    "unknown_adapter",
                )
            self._warn("model", f"A line names the model {shown(named)}, but --model chooses it.")
