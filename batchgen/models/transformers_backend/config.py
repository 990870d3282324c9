"""Read a transformers config, and refuse what it shows that we cannot run."""

from pathlib import Path
from typing import Any

import transformers

from batchgen.data.errors import BatchgenError
from batchgen.models.families.common import Config, yarn_context
from batchgen.models.loader.files import read_json
from batchgen.text.transformers_private import call_private

_PLAIN_LAYERS = {"full_attention", "sliding_attention"}
_EXTRA_OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")
_MEANINGS = {"linear_attention": "state-space or linear-attention", "hybrid": "hybrid state-space"}
_SETTINGS = {
    ("add_cross_attention", True): "it attends to an encoder",
    ("alibi", True): "it adds ALiBi outside transformers' attention interface",
    ("attn_temperature_tuning", True): "it scales a query by its place in the step",
    ("recurrent_kv_cache_mode", "last_loop"): "its loops overwrite each other's keys",
}


def read_config(path: Path) -> Config:
    stored = read_json(path)
    family = stored.get("model_type")
    if not isinstance(family, str) or family not in transformers.CONFIG_MAPPING:
        if "auto_map" in stored:
            raise BatchgenError(
                "it needs remote model code, and --trust-remote-code covers only tokenizers"
            )
        raise BatchgenError(f"transformers {transformers.__version__} does not know that type")
    if quantisation := stored.get("quantization_config"):
        method = quantisation.get("quant_method", "an unnamed method")
        raise BatchgenError(f"it is quantised with {method}. Use a 16- or 32-bit checkpoint")
    config = transformers.CONFIG_MAPPING[family].from_json_file(path)
    if problem := _problem(config):
        raise BatchgenError(problem)
    config.update(dict.fromkeys(_EXTRA_OUTPUTS, False) | {"return_dict": True})
    return config


def model_class(config: Config) -> Any:
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


def _problem(config: Config) -> str | None:
    kind, text = type(config), getattr(config, "text_config", None) or config
    if config.is_encoder_decoder or "decoder_layers" in vars(config):
        return "it is an encoder-decoder model, or the decoder of one"
    if kind not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return "transformers has no causal language model of that type"
    if kind in transformers.MODEL_FOR_MASKED_LM_MAPPING:
        return "it is an encoder, made for masked tokens"
    if others := set(getattr(text, "layer_types", None) or ()) - _PLAIN_LAYERS:
        listed = ", ".join(_MEANINGS.get(other, other) for other in sorted(others))
        return f"only full and sliding attention can be run, and it has {listed} layers"
    if any(part.startswith(("text", "vision", "audio")) for part in config.sub_configs):
        return "it is a multimodal model"
    if not hasattr(config, "num_attention_heads"):
        return "it is a recurrent model, or another with no num_attention_heads"
    for (setting, value), consequence in _SETTINGS.items():
        if getattr(config, setting, None) == value:
            return f"with {setting}={value}, {consequence}"
    if not call_private(model_class(config), "can_set_attention"):
        return "its code does not use transformers' attention interface"
    return None


def rotary_settings(config: Config) -> list[dict[str, Any]]:
    """The config's own dictionaries: one, or one for each type of layer."""
    settings = getattr(config, "rope_parameters", None) or {}
    found = [settings, *settings.values()]
    return [each for each in found if isinstance(each, dict) and "rope_type" in each]


def context_of(config: Config, wanted: int | None) -> int:
    """The longest sequence in which a position's rotation does not depend on later ones.

    Dynamic scaling starts only past `max_position_embeddings`. LongRoPE starts sooner, and would
    switch all of a step's requests as soon as one of them was long.
    """
    context = getattr(config, "max_position_embeddings", None)
    if not isinstance(context, int) or context < 1:
        raise BatchgenError("its config gives no max_position_embeddings")
    ropes = rotary_settings(config)
    for rope in ropes:
        if rope["rope_type"] == "yarn" and len(ropes) == 1:
            context = yarn_context(rope, context)
        if rope["rope_type"] == "longrope":
            context = min(context, rope["original_max_position_embeddings"])
            if (wanted or 0) > context:
                raise BatchgenError(
                    f"past {context:,} tokens its longrope positions depend on the longest request "
                    "in the batch. Lower --max-model-len"
                )
    return context
