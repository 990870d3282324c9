"""`--load-format dummy`: random codes, with scales that give weights of the usual size."""

import math
import zlib
from dataclasses import replace

import torch

from batchgen.models.quantization.config import Scheme
from batchgen.models.quantization.formats import FP8, group_count, with_scales
from batchgen.ops.quantized import BITS, Quantized, packed, unpacked

_SPREAD = 0.02  # of the weights
_CODE_SPREADS = {"int4": 4.2, "int8": 74.0, "fp8": 100.0, "mxfp4": 2.9, "nvfp4": 2.9}


def random_quantized(
    name: str, scheme: Scheme, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Quantized:
    """Random weights that depend only on the arguments. `dtype` is the type of float scales."""
    *rows, inputs = shape
    kind = scheme.kind
    generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))

    def draw(low: int, high: int, columns: int) -> torch.Tensor:
        drawn = torch.empty((*rows, columns), dtype=torch.uint8, device=device)
        return drawn.random_(low, high + 1, generator=generator)

    groups, codes = group_count(name, scheme, inputs), draw(0, 255, inputs * BITS[kind] // 8)
    table = _centred_bytes(kind).to(device)
    for part in codes.view(-1).split(2**26):
        part.copy_(table[part.int()])
    weight = Quantized(kind=kind, codes=codes, group_size=scheme.group_size or inputs)
    scale = _SPREAD / _CODE_SPREADS[kind]
    if kind == "mxfp4":
        exponent = 127 + round(math.log2(scale))
        return replace(weight, scales=draw(exponent - 1, exponent, groups))
    if kind == "nvfp4":  # These bytes are E4M3's numbers from 0.5 to 1.5.
        overall = codes.new_full((*rows, 1), scale, dtype=torch.float32)
        return replace(weight, scales=draw(0x30, 0x3C, groups), row_scales=overall)
    if not scheme.symmetric:
        middle = 2 ** (BITS[kind] - 1)
        weight = replace(weight, zeros=draw(middle - 1, middle + 1, groups))
    scales = draw(64, 192, groups).float() * (scale / 128)
    if each := scheme.block_rows:
        scales = scales[..., ::each, :].repeat_interleave(each, -2)[..., : rows[-1], :]
    return with_scales(weight, scales.to(dtype))


def _centred_bytes(kind: str) -> torch.Tensor:
    """A lookup table for random bytes, which gives the weights a zero mean and no NaN."""
    byte = torch.arange(256, dtype=torch.uint8, device="cpu")
    if kind == "fp8":
        normal: torch.Tensor = torch.special.ndtri((byte.float() + 0.5) / 256)
        return (normal * _CODE_SPREADS[kind]).to(FP8).view(torch.uint8)
    if kind == "int4":
        codes = unpacked(byte, 4)
        return packed(codes.where(codes > 0, 8), 4)
    return byte.where(byte > 0, 128) if kind == "int8" else byte
