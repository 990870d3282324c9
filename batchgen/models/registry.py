"""Decide from its config how a model is run: by a family of ours, or by transformers' code."""

import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
import transformers
from transformers import CONFIG_MAPPING

from batchgen.models.base import ModelConfig
from batchgen.models.families import deepseek, gemma, gpt, hybrid, llama, multimodal, qwen4
from batchgen.models.families.common import Config, Description, Unsupported, stored_dtype
from batchgen.models.loader.decoder_loader import load_decoder
from batchgen.models.loader.files import ModelFiles, read_json
from batchgen.models.quantization.config import find_settings, read_quantization
from batchgen.models.spec import Spec
from batchgen.models.transformers_private import import_config_validators
from batchgen.models.vision.families import image_problem
from batchgen.protocol.errors import BatchgenError, brief

log = logging.getLogger("batchgen")
FAMILIES: dict[str, Callable[[Config], Description]] = {
    "llama": llama.llama,
    "mistral": llama.mistral,
    "ministral3": llama.ministral3,
    "mixtral": llama.mixtral,
    "qwen2": llama.qwen2,
    "qwen3": llama.qwen3,
    "qwen3_moe": llama.qwen3_moe,
    "qwen3_5": hybrid.qwen3_5,
    "qwen3_5_text": hybrid.qwen3_5,
    "qwen3_5_moe": hybrid.qwen3_5_moe,
    "qwen3_5_moe_text": hybrid.qwen3_5_moe,
    "qwen3_next": hybrid.qwen3_next,
    "qwen4": qwen4.qwen4,
    "qwen4_text": qwen4.qwen4,
    "qwen4_moe": qwen4.qwen4_moe,
    "qwen4_moe_text": qwen4.qwen4_moe,
    "qwen4_exp": qwen4.qwen4_moe,
    "qwen4_exp_text": qwen4.qwen4_moe,
    "nemotron_h": hybrid.nemotron_h,
    "deepseek_v2": deepseek.deepseek_v2,
    "deepseek_v3": deepseek.deepseek_v3,
    "glm4_moe_lite": deepseek.deepseek_v3,
    "mistral4": deepseek.mistral4,
    "phi3": llama.phi3,
    "gpt_oss": llama.gpt_oss,
    "gemma2": gemma.gemma2,
    "gemma3": gemma.gemma3,
    "gemma3_text": gemma.gemma3,
    "gemma4": gemma.gemma4,
    "gemma4_text": gemma.gemma4,
    "gemma4_unified": gemma.gemma4,
    "gemma4_unified_text": gemma.gemma4,
    "granite": llama.granite,
    "granitemoehybrid": llama.granitemoehybrid,
    "gpt2": gpt.gpt2,
    "gpt_neox": gpt.gpt_neox,
    "opt": gpt.opt,
}


def read_model_config(
    files: ModelFiles, max_model_len: int | None = None, generates: bool = True
) -> ModelConfig:
    stored = read_json(files.require("config.json"))
    family = str(stored.get("model_type"))
    if family not in FAMILIES and family not in multimodal.WRAPPERS:
        return _from_transformers(files, stored, max_model_len)
    quantization = read_quantization(files, stored)
    try:
        is_mxfp4 = quantization is not None and quantization.method == "mxfp4"
        spec = _read_spec(files, stored, max_model_len, torch.bfloat16 if is_mxfp4 else None)
    except Unsupported as refusal:  # transformers' code may have what our decoder lacks.
        if not generates:
            raise
        try:
            model_config = _from_transformers(files, stored, max_model_len)
        except BatchgenError:
            raise refusal from None
        log.warning("Running transformers' code, since batchgen's own decoder %s", refusal)
        return model_config
    if not generates:
        if spec.names.projections:
            raise BatchgenError(f"{files.name} projects its hidden states, so it cannot be pooled")
        spec = dataclasses.replace(spec, generates=False)
    return ModelConfig(
        stored_dtype=spec.stored_dtype,
        vocab_size=spec.vocab_size,
        context=spec.context,
        longest_context=spec.longest_context,
        min_prompt_tokens=spec.min_prompt_tokens,
        eos_token_id=spec.end_tokens,
        hidden_size=spec.hidden_size,
        token_bytes=spec.token_bytes,
        caches=spec.caches,
        windows=spec.windows,
        state_sizes=spec.state_sizes,
        features=spec.features,
        load=functools.partial(load_decoder, spec, files, quantization),
        spec=spec,
        quantization=quantization,
        image_problem=image_problem(stored),
    )


def _from_transformers(
    files: ModelFiles, stored: dict[str, Any], max_model_len: int | None
) -> ModelConfig:
    from batchgen.models.transformers_backend import loader  # This import takes seconds.

    family = str(stored.get("model_type"))
    if find_settings(files, stored)[1]:
        raise BatchgenError(
            f"cannot run {files.name} (model_type {family}): it is quantised, and only batchgen's "
            "own families can load quantised weights. Use a 16- or 32-bit checkpoint"
        )
    return loader.transformers_model_config(files, family, max_model_len)


def _read_spec(
    files: ModelFiles, stored: dict[str, Any], max_model_len: int | None, dtype: torch.dtype | None
) -> Spec:
    """`dtype`, if given, replaces the config's."""
    name, family, path = files.name, stored["model_type"], files.require("config.json")
    if family not in CONFIG_MAPPING:
        raise BatchgenError(
            f"{name} has the model_type {family}, which transformers {transformers.__version__} "
            "does not know: upgrade it"
        )
    import_config_validators()
    try:
        whole = CONFIG_MAPPING[family].from_json_file(path)
        config = whole.get_text_config()
        config.max_model_len = max_model_len  # LongRoPE depends on it.
        common = dict(
            stored_dtype=stored_dtype(dtype or whole.dtype or config.dtype),
            vocab_size=config.vocab_size,
            context=config.max_position_embeddings,
            hidden_size=config.hidden_size,
            embedding_size=config.hidden_size,
            tied=whole.tie_word_embeddings,
            end_tokens=stored.get("eos_token_id", config.eos_token_id),
        )
        describe = FAMILIES.get(family, multimodal.language_model)
        spec = Spec(**common | describe(config))
        if any(heads.queries % heads.keys for heads in spec.caches):
            raise BatchgenError("num_key_value_heads does not divide num_attention_heads")
    except Unsupported as refusal:
        raise Unsupported(f"cannot use the config of {name}: {refusal}") from None
    except Exception as error:  # transformers checks configs with many kinds of error.
        is_heading = brief(error).endswith(":")  # Its validators wrap the error that says why.
        why = brief(error.__cause__ or error if is_heading else error)
        raise BatchgenError(f"cannot use the config of {name}: {why}") from error
    return spec
