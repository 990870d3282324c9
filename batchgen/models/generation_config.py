"""What a model's generation_config.json says about sampling and ending."""

import logging
import re
from typing import Any, NamedTuple

from batchgen.models.loader.files import ModelFiles, read_json
from batchgen.protocol.core import MAX_BAD_WORD_TOKENS
from batchgen.protocol.errors import BatchgenError, RequestError, shown
from batchgen.protocol.sampling_params import FIELDS, SamplingParams, checked_token_ids, given

log = logging.getLogger("batchgen")

# transformers' name for each field that is applied, and ours.
_BASIC = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "repetition_penalty": "repetition_penalty",
}
_APPLIED = _BASIC | {
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "stop_strings": "stop",
    "num_return_sequences": "n",
}
_WHEN_SAMPLING = ("temperature", "top_p", "top_k", "min_p")  # As in transformers, with do_sample.
# These change no token, or only qualify another field. `max_length` is transformers' limit for a
# call that gives none, and batchgen has its own.
_HARMLESS = re.compile(
    r"_.*|transformers_version|(bos|eos|pad|decoder_start)_token_id|do_sample|output_.*"
    r"|return_dict_in_generate|.*cache.*|.*compile.*|.*assistant.*|target_lookbehind|low_memory"
    r"|prompt_lookup_num_tokens|max_matching_ngram_size|prefill_chunk_size|renormalize_logits"
    r"|continuous_batching_config|early_stopping|length_penalty|max_length"
)
# The value at which a field asks for nothing. For all others, that is 0, false or empty.
_OFF: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences"), (1,)),
    **dict.fromkeys(("typical_p", "guidance_scale", "encoder_repetition_penalty"), (1,)),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id"), ()),  # 0 is a token.
}
_REMEDY = "Pass --generation-config none to run without the file's defaults."


class ModelDefaults(NamedTuple):
    params: SamplingParams
    bad_words: tuple[tuple[int, ...], ...] = ()  # each as its tokens


def read_generation_config(files: ModelFiles) -> dict[str, Any]:
    path = files.find("generation_config.json")
    return {k: v for k, v in read_json(path).items() if v is not None} if path else {}


def basic_fields(config: dict[str, Any]) -> dict[str, Any]:
    """The part that applies in a job without `Defaults.whole_generation_config`."""
    return {k: v for k, v in config.items() if k in (*_BASIC, *_WHEN_SAMPLING, "do_sample")}


def model_defaults(config: dict[str, Any]) -> ModelDefaults:
    """Every field that would change a token is applied, or else the model is refused."""
    asked = {
        name: value
        for name, value in config.items()
        if not _HARMLESS.fullmatch(name) and value not in _OFF.get(name, (0, "", [], {}))
    }
    values = {ours: asked.pop(theirs) for theirs, ours in _APPLIED.items() if theirs in asked}
    if config.get("do_sample"):
        values |= {"temperature": 1.0} | {k: config[k] for k in _WHEN_SAMPLING if k in config}
    try:
        defaults = ModelDefaults(SamplingParams(**values), _take_bad_words(asked))
    except RequestError as error:
        raise BatchgenError(
            f"the model's generation_config.json is invalid: {error}. {_REMEDY}"
        ) from None
    _refuse_unsupported({k: v for k, v in asked.items() if k not in _WHEN_SAMPLING})

    applied = [f"{name}={value}" for name, value in given(defaults.params).items()]
    if defaults.bad_words:
        applied.append(f"{len(defaults.bad_words)} banned tokens or words")
    if applied:
        log.info("Defaults from the model's generation_config.json: %s", ", ".join(applied))
    return defaults


def _take_bad_words(asked: dict[str, Any]) -> tuple[tuple[int, ...], ...]:
    banned = checked_token_ids("suppress_tokens", asked.pop("suppress_tokens", ()))
    listed = asked.pop("bad_words_ids", [])
    if not isinstance(listed, list):
        raise RequestError(f"bad_words_ids must be a list, not {shown(listed)}")
    words = [checked_token_ids("a word in bad_words_ids", word) for word in listed]
    if not all(0 < len(word) <= MAX_BAD_WORD_TOKENS for word in words):
        raise RequestError(f"a word in bad_words_ids must have 1 to {MAX_BAD_WORD_TOKENS} tokens")
    return (*((token,) for token in banned), *words)


def _refuse_unsupported(asked: dict[str, Any]) -> None:
    """A key that neither transformers nor batchgen knows is the publisher's own note."""
    if not asked:
        return
    from transformers import GenerationConfig

    known = {*vars(GenerationConfig()), *FIELDS}
    if fields := [f"{name}={shown(value)}" for name, value in asked.items() if name in known]:
        raise BatchgenError(
            f"the model's generation_config.json sets {', '.join(fields)}, which batchgen cannot "
            f"apply. {_REMEDY}"
        )


def end_tokens(*sources: object) -> frozenset[int]:
    """Each source is a token id, a list of them, or None."""
    lists = (source if isinstance(source, list) else [source] for source in sources)
    return frozenset(token for tokens in lists for token in tokens if type(token) is int)
