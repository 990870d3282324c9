"""Decide how a model is run, from its config alone."""

import functools

from batchgen.models.contract import Outline
from batchgen.models.families import FAMILIES, read_spec
from batchgen.models.files import ModelFiles, read_json
from batchgen.models.loader import load_decoder


def read_outline(files: ModelFiles, max_model_len: int | None = None) -> Outline:
    stored = read_json(files.require("config.json"))
    family = str(stored.get("model_type"))
    if family not in FAMILIES:
        # This imports transformers' model code, which takes seconds.
        from batchgen.models.borrowed.outline import borrowed_outline

        return borrowed_outline(files, family, max_model_len)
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
