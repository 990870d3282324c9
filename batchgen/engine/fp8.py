"""Whether a run has FP8 activations, and whether it keeps its keys and values in FP8."""

import torch

from batchgen.attention.backend import SpecialHeads
from batchgen.models.base import ModelConfig
from batchgen.platforms.base import Platform
from batchgen.protocol.errors import BatchgenError
from batchgen.protocol.options import Options

_MIN_CAPABILITY = 89  # Ada is the first GPU that converts to and from FP8.


def uses_fp8_activations(
    options: Options, model: ModelConfig, platform: Platform, dtype: torch.dtype
) -> bool:
    is_declared = model.quantization is not None and model.quantization.fp8_activations
    is_possible = platform.nvidia_capability >= _MIN_CAPABILITY and dtype != torch.float32
    follows = _follows_checkpoint(options)
    return is_declared and follows and is_possible and not platform.triton_problem()


def uses_fp8_cache(
    options: Options, model: ModelConfig, platform: Platform, dtype: torch.dtype
) -> bool:
    """The flag is obeyed or refused. A checkpoint's own wish is followed only where it can be."""
    if options.kv_cache_dtype == "fp8":
        if why := _obstacle(options, model, platform, dtype):
            raise BatchgenError(f"--kv-cache-dtype fp8 cannot be used: {why}")
        return True
    is_declared = model.quantization is not None and model.quantization.fp8_cache
    follows = _follows_checkpoint(options)
    return is_declared and follows and not _obstacle(options, model, platform, dtype)


def _follows_checkpoint(options: Options) -> bool:
    return options.dtype == "auto" and options.defaults.declared_fp8


def _obstacle(
    options: Options, model: ModelConfig, platform: Platform, dtype: torch.dtype
) -> str | None:
    backend, shapes = options.attention_backend or "auto", model.head_shapes
    special = next((one.description for one in shapes if isinstance(one, SpecialHeads)), None)
    unfit = next((one.size for one in shapes if one.size % 8 or one.size > 512), None)
    obstacles = [
        (model.is_encoder, "an encoder has no cache"),
        (
            platform.nvidia_capability < _MIN_CAPABILITY,
            f"it needs an NVIDIA GPU from Ada (sm_{_MIN_CAPABILITY}) on, not {platform.name()}",
        ),
        (dtype == torch.float32, "float32 would not be exact. Use --dtype bfloat16 or float16"),
        (special is not None, f"{special} has no FP8 cache"),
        (backend not in ("auto", "triton"), f"attention backend {backend} has none. Use triton"),
        ("triton" not in platform.backends, "this device has no attention backend triton"),
        (unfit is not None, f"it takes head sizes in multiples of 8 up to 512, not {unfit}"),
    ]
    return next((reason for applies, reason in obstacles if applies), platform.triton_problem())
