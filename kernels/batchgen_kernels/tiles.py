"""Tile sizes, by shape and card. Nothing is tuned at run time.

Only `SUM_TILE`, `segments`, and attention's `span` and `keys` decide the order of a sum. None of
them depends on the batch. Everything else here changes speed and leaves the bits alone.

The sizes for Hopper were measured on an H100. Other cards get sizes that fit in 99 KiB of shared
memory, the least that any supported card has.
"""

import functools
from typing import NamedTuple

import triton

from batchgen_kernels.cards import Card

SUM_TILE = 64  # terms of a linear layer's sum that the tensor cores add before float32 takes over


class LinearTiles(NamedTuple):
    rows: int  # tokens
    columns: int  # output features
    warps: int
    stages: int
    bulk_copy: bool = False  # load through Hopper's tensor memory accelerator


class Launch(NamedTuple):
    rows: int
    reach: int  # keys whose scores are computed together
    warps: int
    stages: int


class AttentionTiles(NamedTuple):
    span: int
    keys: int
    prefill: Launch
    decode: Launch
    shared: Launch
    decode_programs: int


def _hopper(card: Card) -> bool:
    return card.capability == 90


def segments(outputs: int, inputs: int) -> int:
    """Into how many parts to cut the sum of a layer too narrow to fill the chip when decoding."""
    parts = 4 if outputs <= 1024 else 2 if outputs <= 4096 else 1
    while parts > 1 and (inputs % (parts * SUM_TILE) or inputs // parts < 512):
        parts //= 2
    return parts


# Largest first. The first that gives most of the chip's processors a program is taken.
_HOPPER_LINEAR = (
    LinearTiles(128, 128, 8, 4, bulk_copy=True),
    LinearTiles(128, 64, 4, 5, bulk_copy=True),
    LinearTiles(64, 128, 4, 3, bulk_copy=True),
    LinearTiles(64, 64, 4, 8, bulk_copy=True),
    LinearTiles(32, 64, 4, 6),
    LinearTiles(16, 64, 4, 6),
)
_PORTABLE_LINEAR = (LinearTiles(64, 128, 8, 3), LinearTiles(16, 64, 4, 4))


@functools.lru_cache(maxsize=4096)
def linear_tiles(
    card: Card, rows: int, outputs: int, parts: int, pieces: int, weight_bytes: int
) -> LinearTiles:
    for tiles in _HOPPER_LINEAR if _hopper(card) else _PORTABLE_LINEAR:
        programs = triton.cdiv(rows, tiles.rows) * triton.cdiv(outputs, tiles.columns) * parts
        if rows > tiles.rows // 2 and programs >= 0.7 * card.processors:
            break
    stage_bytes = SUM_TILE * (2 * pieces * tiles.rows + weight_bytes * tiles.columns)
    room = (220 if _hopper(card) else 96) * 1024
    return tiles._replace(stages=max(1, min(tiles.stages, room // stage_bytes)))


# For prompts and for shared spans, by the bytes in an element.
_HOPPER_BLOCKS = {
    4: (Launch(128, 64, 8, 2), Launch(128, 64, 8, 2)),
    2: (Launch(128, 64, 8, 3), Launch(64, 64, 4, 3)),
}


def attention_tiles(card: Card, element_bytes: int, head_size: int, group: int) -> AttentionTiles:
    wide = head_size > 128
    decode_rows = max(16, triton.next_power_of_2(group))
    if element_bytes == 4:
        span, keys = 256, 16
        decode = Launch(decode_rows, keys, 4 if wide else 2, 2 if wide else 3)
        prefill = shared = (
            Launch(32, keys, 4, 2 if _hopper(card) else 1) if wide else Launch(64, 32, 4, 1)
        )
    else:
        span, keys = 512, 32 if wide else 64
        decode = Launch(decode_rows, keys, 4, 3)
        prefill = shared = Launch(64, keys, 4, 2)
    if head_size > 256:
        keys, stages = 16, 2 if _hopper(card) else 1
        prefill = shared = Launch(64 // element_bytes, keys, 8, stages)
        decode = Launch(decode_rows, keys, 8, stages)
    if _hopper(card) and not wide:
        prefill, shared = _HOPPER_BLOCKS[element_bytes]
    return AttentionTiles(span, keys, prefill, decode, shared, 48 * card.processors)
