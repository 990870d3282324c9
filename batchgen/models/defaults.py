"""What a model's generation_config.json says about sampling and ending."""

import logging
from typing import Any

from batchgen.data.errors import BatchgenError, RequestError
from batchgen.data.sampling_params import SamplingParams, given
from batchgen.models.files import ModelFiles, read_json

log = logging.getLogger("batchgen")

_ALWAYS = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "repetition_penalty": "repetition_penalty",
}
_WHEN_SAMPLING = ("temperature", "top_p", "top_k", "min_p")
# Settings that would change transformers' output, each with its value for "off".
_NOT_APPLIED = {
    "num_beams": 1,
    "no_repeat_ngram_size": 0,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "penalty_alpha": 0,
    "min_length": 0,
    "bad_words_ids": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "sequence_bias": [],
    "stop_strings": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
}


def read_generation_config(files: ModelFiles) -> dict[str, Any]:
    path = files.find("generation_config.json")
    return {k: v for k, v in read_json(path).items() if v is not None} if path else {}


def model_defaults(config: dict[str, Any]) -> SamplingParams:
    values = {ours: config.get(theirs) for theirs, ours in _ALWAYS.items()}
    if config.get("do_sample"):
        values |= {"temperature": 1.0} | {k: config[k] for k in _WHEN_SAMPLING if k in config}
    try:
        params = SamplingParams(**values)
    except RequestError as error:
        raise BatchgenError(
            f"the model's generation_config.json is wrong: {error}. Use --generation-config none."
        ) from None
    if settings := given(params):
        listed = ", ".join(f"{name}={value}" for name, value in settings.items())
        log.info("Defaults from the model's generation_config.json: %s", listed)
    if ignored := [name for name, off in _NOT_APPLIED.items() if config.get(name, off) != off]:
        log.warning("Not applied from the model's generation_config.json: %s", ", ".join(ignored))
    return params


def end_tokens(*sources: object) -> frozenset[int]:
    """Each source is a token id, a list of them, or None."""
    lists = (source if isinstance(source, list) else [source] for source in sources)
    return frozenset(token for tokens in lists for token in tokens if type(token) is int)
