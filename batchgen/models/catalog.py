"""Decide how a model is run, from its config alone."""

import functools
from typing import Any

from batchgen.errors import BatchgenError
from batchgen.models.contract import Outline
from batchgen.models.families import FAMILIES, read_spec
from batchgen.models.files import ModelFiles, read_json
from batchgen.models.loader import load_decoder


def read_outline(files: ModelFiles, max_model_len: int | None = None) -> Outline:
    stored = read_json(files.require("config.json"))
    if str(stored.get("model_type")) not in FAMILIES:
        return _other(files, stored, max_model_len)
    spec = read_spec(files.name, stored, max_model_len)
    return Outline(
        stored_dtype=spec.stored_dtype,
        vocabulary=spec.vocabulary,
        context=spec.context,
        longest_context=spec.longest_context,
        end_tokens=spec.end_tokens,
        width=spec.width,
        token_bytes=spec.token_bytes,
        caches=spec.caches,
        features=spec.features,
        load=functools.partial(load_decoder, spec, files),
    )


def _other(files: ModelFiles, stored: dict[str, Any], max_model_len: int | None) -> Outline:
    family, known = stored.get("model_type"), ", ".join(FAMILIES)
    raise BatchgenError(f"{files.name} is of model_type {family}; batchgen runs {known}")
