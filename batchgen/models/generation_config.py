"""What a model's generation_config.json says about sampling and ending."""

import logging
import re
from typing import Any

from batchgen.data.errors import BatchgenError, RequestError, shown
from batchgen.data.options import flag_name
from batchgen.data.sampling_params import SamplingParams, given
from batchgen.models.loader.files import ModelFiles, read_json

log = logging.getLogger("batchgen")

_ALWAYS = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "repetition_penalty": "repetition_penalty",
}
_WHEN_SAMPLING = ("temperature", "top_p", "top_k", "min_p")
_HAVE_FLAGS = (*_WHEN_SAMPLING, "presence_penalty", "frequency_penalty")
# These do not change which tokens transformers would give, or only qualify a field that is named.
_HARMLESS = re.compile(
    r"_.*|transformers_version|(bos|eos|pad|decoder_start)_token_id|do_sample|output_.*"
    r"|return_dict_in_generate|.*cache.*|.*compile.*|.*assistant.*|target_lookbehind|low_memory"
    r"|prompt_lookup_num_tokens|max_matching_ngram_size|prefill_chunk_size|renormalize_logits"
    r"|continuous_batching_config|early_stopping|length_penalty"
)
# The value at which a field asks for nothing. For all others, that is 0, false or empty.
_OFF: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences"), (1,)),
    **dict.fromkeys(("typical_p", "top_p", "guidance_scale", "encoder_repetition_penalty"), (1,)),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id"), ()),  # 0 is a token.
    "temperature": (0, 1),
    "top_k": (0, 50),  # Old versions of transformers saved its defaults: this 50, and that 20.
    "max_length": (20,),
}


def read_generation_config(files: ModelFiles) -> dict[str, Any]:
    path = files.find("generation_config.json")
    return {k: v for k, v in read_json(path).items() if v is not None} if path else {}


def model_defaults(config: dict[str, Any], flags: SamplingParams) -> SamplingParams:
    """Each field is honoured, overridden by one of the `flags`, or named in a warning."""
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
    if ignored := _not_applied(config, flags):
        log.warning("Not applied from the model's generation_config.json: %s", ", ".join(ignored))
    return params


def _not_applied(config: dict[str, Any], flags: SamplingParams) -> list[str]:
    settled = {*_ALWAYS, *given(flags)}
    if "do_sample" in config:  # If it is false, greedy decoding is what the model asks for.
        settled.update(_WHEN_SAMPLING)
    if "max_new_tokens" in config or flags.max_tokens is not None:
        settled.add("max_length")
    return [
        f"{shown(name)[1:-1]}={shown(value)}"
        + (f" ({flag_name(name)} sets it)" if name in _HAVE_FLAGS else "")
        for name, value in config.items()
        if name not in settled
        and not _HARMLESS.fullmatch(name)
        and value not in _OFF.get(name, (0, "", [], {}))
    ]


def end_tokens(*sources: object) -> frozenset[int]:
    """Each source is a token id, a list of them, or None."""
    lists = (source if isinstance(source, list) else [source] for source in sources)
    return frozenset(token for tokens in lists for token in tokens if type(token) is int)
