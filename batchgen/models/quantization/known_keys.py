"""The keys that a `quantization_config` may have. Any other may change what the codes mean.

A key is listed because `config.py` reads it, or because it cannot change a stored weight: it
records how the model was calibrated, picks a kernel, or is about activations or the KV cache.
"""

from collections.abc import Mapping, Set

from batchgen.protocol.errors import BatchgenError, shown


def _keys(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Unquantised modules are told by their tensors, so every list of them is harmless.
_COMMON = _keys(
    """quant_method modules_to_not_convert ignored_layers ignore exclude_modules dequantize
    kv_cache_scheme provider producer"""
)
# GPTQModel writes these for each of its methods, and transformers for GPTQ and AWQ.
_GPTQMODEL = _keys(
    """method bits group_size sym desc_act format checkpoint_format pack_dtype rotation dynamic
    lm_head activation meta backend is_marlin_format"""
)
_CALIBRATION = _keys(
    """dataset tokenizer batch_size pad_token_id model_seqlen max_input_length cache_block_outputs
    block_name_to_quantize module_name_preceding_first_block modules_in_block_to_quantize
    damp_percent damp_auto_increment true_sequential static_groups act_group_aware mse
    model_name_or_path model_file_base_name"""
)
_KERNEL_CHOICE = _keys(
    """use_exllama disable_exllama exllama_config use_cuda_fp16 do_fuse fuse_max_seq_len
    modules_to_fuse vllm_backend"""
)
# AutoRound adds these to its GPTQ and AWQ exports too.
_AUTO_ROUND = _keys(
    """autoround_version data_type scale_dtype amp iters lr minmax_lr nsamples seqlen train_bs
    enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input gradient_accumulate_steps
    low_gpu_mem_usage model_free quant_block_list to_quant_block_names supported_types
    act_bits act_data_type act_dynamic act_group_size act_sym static_kv_dtype
    static_kv_granularity static_attention_dtype static_attention_granularity"""
)
_INTEGERS = _COMMON | _GPTQMODEL | _CALIBRATION | _KERNEL_CHOICE | _AUTO_ROUND
_FP8 = _keys(
    """fmt weight_block_size weight_scale_method weight_scale_semantics scale_fmt expert_dtype
    activation_scheme modules_to_convert weight_per_tensor act_per_tensor"""
)
_COMPRESSED_TENSORS = _keys(
    """config_groups format sparsity_config transform_config quantization_status version
    global_compression_ratio"""
)
# ModelOpt's `config_groups` repeats `quant_algo` for readers of compressed-tensors.
_MODELOPT = _keys(
    """quantization quant_algo group_size quantized_layers config_groups kv_cache_quant_algo
    kv_cache_quantized_layers kv_cache_schema_version kv_cache_deployment_supported"""
)

BY_METHOD = {
    "auto-round": _INTEGERS | {"packing_format", "extra_config"},
    "awq": _INTEGERS | {"version", "zero_point"},
    "compressed-tensors": _COMMON | _COMPRESSED_TENSORS,
    "fp8": _COMMON | _GPTQMODEL | _FP8,
    "gptq": _INTEGERS,
    "modelopt": _COMMON | _MODELOPT,
    "mxfp4": _COMMON,
}

# What may be set for single modules, in GPTQModel's `dynamic` or AutoRound's `extra_config`.
MODULE_OVERRIDES = (_CALIBRATION | _AUTO_ROUND) | _keys(
    "bits group_size sym desc_act weight_block_size weight_scale_method"
)
COMPRESSED_GROUP = _keys("targets weights input_activations output_activations format")
COMPRESSED_WEIGHTS = _keys(
    """num_bits type symmetric group_size strategy block_structure dynamic actorder scale_dtype
    zp_dtype observer observer_kwargs"""
)


def require_known(settings: Mapping[str, object], known: Set[str]) -> None:
    """A key that is null or empty asks for nothing."""
    for key, value in settings.items():
        if key not in known and value not in (None, [], {}):
            raise BatchgenError(
                f"the key {shown(key)} is unknown, and may change what the weights mean. If you "
                "know that it does not, remove it from a local copy of the config"
            )
