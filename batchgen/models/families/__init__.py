"""From a transformers config to a `Spec`: one short function for each family."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import CONFIG_MAPPING

from batchgen.data.errors import BatchgenError, brief
from batchgen.models.families import gemma, gpt, granite, llama
from batchgen.models.families.common import Config, Description, Unsupported, stored_dtype
from batchgen.models.loader.files import ModelFiles, read_json
from batchgen.models.spec import Spec

FAMILIES: dict[str, Callable[[Config], Description]] = {
    "llama": llama.llama,
    "mistral": llama.mistral,
    "mixtral": llama.mixtral,
    "qwen2": llama.qwen2,
    "qwen3": llama.qwen3,
    "qwen3_moe": llama.qwen3_moe,
    "phi3": llama.phi3,
    "gpt_oss": llama.gpt_oss,
    "gemma2": gemma.gemma2,
    "gemma3": gemma.gemma3,
    "gemma3_text": gemma.gemma3,
    "gemma4": gemma.gemma4,
    "gemma4_text": gemma.gemma4,
    "granite": granite.granite,
    "granitemoehybrid": granite.granitemoehybrid,
    "gpt2": gpt.gpt2,
    "gpt_neox": gpt.gpt_neox,
    "opt": gpt.opt,
}


def read_spec(files: ModelFiles, max_model_len: int | None) -> Spec:
    name, path = files.name, files.require("config.json")
    stored = read_json(path)
    family = stored["model_type"]
    try:
        whole = CONFIG_MAPPING[family].from_json_file(path)
        config = whole.get_text_config()
        config.max_model_len = max_model_len  # LongRoPE depends on it.
        dtype = torch.bfloat16 if _is_mxfp4(family, stored) else whole.dtype or config.dtype
        common = dict(
            stored_dtype=stored_dtype(dtype),
            vocab_size=config.vocab_size,
            context=config.max_position_embeddings,
            hidden_size=config.hidden_size,
            embedding_size=config.hidden_size,
            tied=whole.tie_word_embeddings,
            end_tokens=stored.get("eos_token_id", config.eos_token_id),
        )
        spec = Spec(**common | FAMILIES[family](config))
        if any(heads.queries % heads.keys for heads in spec.caches):
            raise BatchgenError("num_key_value_heads does not divide num_attention_heads")
    except Unsupported as refusal:
        raise Unsupported(f"cannot use the config of {name}: {refusal}") from None
    except Exception as error:  # transformers checks configs with many kinds of error.
        raise BatchgenError(f"cannot use the config of {name}: {brief(error)}") from error
    return spec


def _is_mxfp4(family: str, stored: dict[str, Any]) -> bool:
    """Refuses any other quantisation."""
    settings = stored.get("quantization_config")
    if settings and (family, method := settings.get("quant_method")) != ("gpt_oss", "mxfp4"):
        raise Unsupported(f"quantization_config ({method}) is not supported")
    return bool(settings)
