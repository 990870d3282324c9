"""Decide how a model is run, from its config alone."""

import functools
import logging

from batchgen.data.errors import BatchgenError
from batchgen.models.base import ModelConfig
from batchgen.models.families import FAMILIES, read_spec
from batchgen.models.families.common import Unsupported
from batchgen.models.loader.decoder_loader import load_decoder
from batchgen.models.loader.files import ModelFiles, read_json

log = logging.getLogger("batchgen")


def read_model_config(files: ModelFiles, max_model_len: int | None = None) -> ModelConfig:
    family = str(read_json(files.require("config.json")).get("model_type"))
    if family not in FAMILIES:
        return _from_transformers(files, family, max_model_len)
    try:
        spec = read_spec(files, max_model_len)
    except Unsupported as refusal:  # transformers' code may have what our decoder lacks.
        try:
            model_config = _from_transformers(files, family, max_model_len)
        except BatchgenError:
            raise refusal from None
        log.warning("Running transformers' code, since batchgen's own decoder %s", refusal)
        return model_config
    return ModelConfig(
        stored_dtype=spec.stored_dtype,
        vocab_size=spec.vocab_size,
        context=spec.context,
        longest_context=spec.longest_context,
        eos_token_id=spec.end_tokens,
        hidden_size=spec.hidden_size,
        token_bytes=spec.token_bytes,
        caches=spec.caches,
        features=spec.features,
        load=functools.partial(load_decoder, spec, files),
    )


def _from_transformers(files: ModelFiles, family: str, max_model_len: int | None) -> ModelConfig:
    from batchgen.models.transformers_backend.loader import (
        transformers_model_config,  # This import takes seconds.
    )

    return transformers_model_config(files, family, max_model_len)
