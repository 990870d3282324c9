"""Decide how a model is run, from its config alone."""

import functools
import logging

from batchgen.data.errors import BatchgenError
from batchgen.models.contract import Outline
from batchgen.models.families import FAMILIES, read_spec
from batchgen.models.families.settings import Unsupported
from batchgen.models.files import ModelFiles, read_json
from batchgen.models.loader import load_decoder

log = logging.getLogger("batchgen")


def read_outline(files: ModelFiles, max_model_len: int | None = None) -> Outline:
    stored = read_json(files.require("config.json"))
    family = str(stored.get("model_type"))
    if family not in FAMILIES:
        return _borrowed(files, family, max_model_len)
    try:
        spec = read_spec(files.name, stored, max_model_len)
    except Unsupported as refusal:  # transformers' code may have what our decoder lacks.
        try:
            outline = _borrowed(files, family, max_model_len)
        except BatchgenError:
            raise refusal from None
        log.warning("Running transformers' code, since batchgen's own decoder %s", refusal)
        return outline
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


def _borrowed(files: ModelFiles, family: str, max_model_len: int | None) -> Outline:
    from batchgen.models.borrowed.outline import borrowed_outline  # This import takes seconds.

    return borrowed_outline(files, family, max_model_len)
