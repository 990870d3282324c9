"""Read the scales that a checkpoint has calibrated for an FP8 cache."""

import torch

from batchgen.models.loader.checkpoint import StoredCheckpoint
from batchgen.protocol.errors import BatchgenError

# An FP8 cache must account for every tensor that ends so. Any other cache ignores them.
CACHE_TENSORS = (".k_scale", ".v_scale", ".kv_scale", ".k_proj.k_bias", ".v_proj.v_bias")
# Within an attention module: as llm-compressor, ModelOpt and vLLM name them, and one for both.
_PLACES = ("{0}_scale", "{0}_proj.{0}_scale", "qkv_proj.{0}_scale", "attn.{0}_scale", "kv_scale")


def take_cache_scales(
    checkpoint: StoredCheckpoint, module: str, key_heads: int
) -> torch.Tensor | None:
    """float32 [2, key heads], for keys and for values. None if the module has no scales."""
    for bias in (f"{module}.k_proj.k_bias", f"{module}.v_proj.v_bias"):
        checkpoint.drop_if_zero(bias)
        if checkpoint.has(bias):
            raise BatchgenError(
                f"{bias} shifts the FP8 cache, which is not supported: name a --dtype, and leave "
                "out --kv-cache-dtype"
            )
    keys, values = (
        next(filter(checkpoint.has, (f"{module}.{place.format(of)}" for place in _PLACES)), None)
        for of in "kv"
    )
    if not (keys and values):
        if name := keys or values:
            raise BatchgenError(f"{name} needs the scales of both keys and values beside it")
        return None
    taken = {name: _take(checkpoint, name, key_heads) for name in {keys, values}}
    return torch.stack([taken[keys], taken[values]])


def _take(checkpoint: StoredCheckpoint, name: str, key_heads: int) -> torch.Tensor:
    scales = checkpoint.take(name, *checkpoint.peek(name).shape).float().flatten()
    if len(scales) not in (1, key_heads) or not (scales.isfinite() & (scales > 0)).all():
        raise BatchgenError(
            f"{name} must be one positive number, or one for each of {key_heads} key heads"
        )
    return scales.expand(key_heads)
