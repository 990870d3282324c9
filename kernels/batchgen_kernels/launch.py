"""How kernels are launched: shared options, and tile sizes. Nothing is tuned at run time.

Only `SUM_TILE`, `segments`, and attention's spans and `keys` decide the order of a sum. None of
them depends on the batch. `decoding_segments` and the tile of 8 rows do, so they serve only runs
without batch invariance. Everything else here changes speed but not results.

The sizes for Hopper were measured on an H100 or an H200. Other GPUs get sizes that fit in 99 KiB of
shared memory, the least that any supported GPU has.
"""

import functools
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from batchgen_kernels import interpreter

if triton.knobs.runtime.interpret:
    interpreter.make_comparisons_boolean()
    interpreter.make_minimum_skip_nan()
    interpreter.round_to_fp8_as_a_gpu_does()

SUM_TILE = 64  # terms of a linear layer's sum that the tensor cores add before float32 takes over


class DeviceProperties(NamedTuple):
    capability: int  # 90 for sm_90
    num_sms: int  # streaming multiprocessors


@functools.cache
def device_properties(device: torch.device) -> DeviceProperties:
    if device.type != "cuda":  # Triton's interpreter
        return DeviceProperties(0, 1)
    found = torch.cuda.get_device_properties(device)
    return DeviceProperties(found.major * 10 + found.minor, found.multi_processor_count)


def launch_options(device: torch.device) -> dict[str, bool]:
    """Keyword arguments for any kernel that starts with `pdl_wait(PDL)`.

    The compiler may not fuse multiplies with adds. It could do so differently for each tile
    shape, and a row's bits would then depend on the batch that chose the shape.
    """
    pdl = device_properties(device).capability >= 90
    return {"enable_fp_fusion": False, "launch_pdl": pdl, "PDL": pdl}


@triton.jit
def pdl_wait(PDL: tl.constexpr) -> None:
    """Wait until the kernel before has finished, then let the next one start up and wait.

    A decoding step is hundreds of kernels of a few microseconds. This hides their launch time
    (programmatic dependent launch, PDL). It must come before any access to memory.
    """
    if PDL:
        gdc_wait()
        gdc_launch_dependents()


class LinearTiles(NamedTuple):
    rows: int  # tokens
    columns: int  # output features
    warps: int
    stages: int
    bulk_copy: bool = False  # load through Hopper's tensor memory accelerator
    terms: int = SUM_TILE  # in a stage. Only a sum that stays on the tensor cores may have more.


class Launch(NamedTuple):
    rows: int
    warps: int
    stages: int  # tiles of keys in flight
    bulk_copy: bool = False
    # Start to copy the next tile before this one's work, not after. Triton gives a tile the second
    # buffer that this needs only if both products are Hopper's, which take 64 rows.
    copies_early: bool = False


class AttentionTiles(NamedTuple):
    span: int  # keys in each span, up to position `long_span`
    long_span: int  # and from there on, where fewer spans still fill the chip
    keys: int  # in a tile
    prefill: Launch
    decode: Launch
    shared: Launch
    decode_programs: int

    def span_edges(self, keys: int) -> np.ndarray:
        """Where spans start, up to the end of the span that holds `keys` keys."""
        long = self.long_span
        return np.append(np.arange(0, long, self.span), np.arange(long, keys + long, long))


def segments(outputs: int, inputs: int) -> int:
    """Into how many parts to cut the sum of a layer too narrow to fill the chip when decoding."""
    parts = 4 if outputs <= 1024 else 2 if outputs <= 4096 else 1
    while parts > 1 and (inputs % (parts * SUM_TILE) or inputs // parts < 512):
        parts //= 2
    return parts


# Largest first. The first that gives most of the chip's SMs a program is taken.
_HOPPER_LINEAR = (
    LinearTiles(128, 128, 8, 4, bulk_copy=True),
    LinearTiles(128, 64, 4, 5, bulk_copy=True),
    LinearTiles(64, 128, 4, 3, bulk_copy=True),
    LinearTiles(64, 64, 4, 8, bulk_copy=True),
    LinearTiles(32, 64, 4, 6),
    LinearTiles(16, 64, 4, 6),
)
# An input of one piece leaves registers and shared memory for wider tiles and more stages.
_HOPPER_LINEAR_16_BITS = (
    LinearTiles(128, 256, 8, 4, bulk_copy=True),
    LinearTiles(128, 128, 4, 6, bulk_copy=True),
    LinearTiles(128, 64, 4, 8, bulk_copy=True),
    LinearTiles(64, 64, 4, 8, bulk_copy=True),
    LinearTiles(32, 64, 4, 12, bulk_copy=True),
    LinearTiles(16, 64, 4, 6),
)
# Smallest first, for a layer so small that each program can have an SM to itself. It then takes as
# long as one program's sum, and fewer, longer stages shorten that.
_HOPPER_ONE_WAVE_16_BITS = (
    LinearTiles(16, 64, 4, 5, bulk_copy=True, terms=256),
    LinearTiles(32, 64, 4, 4, bulk_copy=True, terms=256),
    LinearTiles(64, 64, 4, 6, bulk_copy=True, terms=128),
    LinearTiles(128, 64, 4, 8, bulk_copy=True),
    LinearTiles(128, 128, 4, 6, bulk_copy=True),
)
# An expert's rows are gathered, and its sums are short. Wide tiles do that least often.
_HOPPER_EXPERTS = (
    LinearTiles(64, 128, 4, 3, bulk_copy=True),
    LinearTiles(32, 128, 4, 3, bulk_copy=True),
    LinearTiles(16, 128, 4, 4, bulk_copy=True),
)
_HOPPER_EXPERTS_16_BITS = (
    LinearTiles(128, 256, 8, 4, bulk_copy=True),
    LinearTiles(128, 128, 4, 3, bulk_copy=True),
    LinearTiles(64, 128, 4, 3, bulk_copy=True),
    LinearTiles(32, 128, 4, 3, bulk_copy=True),
    LinearTiles(32, 64, 4, 6),
    LinearTiles(16, 64, 4, 6),
)
_PORTABLE_LINEAR = (LinearTiles(64, 128, 8, 3), LinearTiles(16, 64, 4, 4))


@functools.lru_cache(maxsize=4096)
def linear_tiles(
    gpu: DeviceProperties,
    rows: int,
    outputs: int,
    parts: int,
    pieces: int,
    weight_bytes: int,
    experts: bool = False,
) -> LinearTiles:
    hopper = gpu.capability == 90
    is_dense_16_bits = hopper and pieces == 1 and not experts
    if is_dense_16_bits and (small := _in_one_wave(_HOPPER_ONE_WAVE_16_BITS, gpu, rows, outputs)):
        return small
    measured: tuple[LinearTiles, ...]
    if pieces == 1:
        measured = _HOPPER_EXPERTS_16_BITS if experts else _HOPPER_LINEAR_16_BITS
    else:
        measured = _HOPPER_EXPERTS if experts and pieces == 2 else _HOPPER_LINEAR
    tiles = _filling(measured if hopper else _PORTABLE_LINEAR, gpu, rows, outputs, parts)
    stage_bytes = SUM_TILE * (2 * pieces * tiles.rows + weight_bytes * tiles.columns)
    return _fitted(tiles, (220 if hopper else 96) * 1024, stage_bytes)


_HOPPER_PACKED = (
    LinearTiles(128, 128, 8, 4, bulk_copy=True),
    LinearTiles(128, 64, 4, 3, bulk_copy=True),
    LinearTiles(64, 64, 4, 4, bulk_copy=True),
    LinearTiles(32, 64, 4, 6),
    LinearTiles(16, 64, 4, 6, bulk_copy=True),
)
# For dense layers with an input of one piece. Few stages let more programs share an SM.
_HOPPER_PACKED_16_BITS = (
    LinearTiles(128, 64, 4, 3, bulk_copy=True),
    LinearTiles(64, 64, 4, 4, bulk_copy=True),
    LinearTiles(32, 64, 4, 4, bulk_copy=True),
    LinearTiles(16, 64, 4, 4, bulk_copy=True),
)
_HOPPER_PACKED_TALL = LinearTiles(256, 128, 8, 5, bulk_copy=True)
_TALL_FITS = not triton.__version__.startswith("3.8.")  # That release needs more shared memory.
# Under 16 rows, Triton swaps `wgmma` for `mma.sync`, and gives it the terms in another order.
_HOPPER_PACKED_SHORT = LinearTiles(8, 64, 4, 4)


@functools.lru_cache(maxsize=4096)
def packed_tiles(
    gpu: DeviceProperties,
    rows: int,
    outputs: int,
    parts: int,
    pieces: int,
    terms: int,
    words: int,
    zeros: bool,
    invariant: bool,
    experts: bool = False,
) -> LinearTiles:
    """For quantised weights, of which a row has `words` 16-bit words in a step of `terms`."""
    hopper = gpu.capability == 90
    choices: tuple[LinearTiles, ...] = _HOPPER_PACKED if hopper else _PORTABLE_LINEAR
    if hopper and experts:
        choices = _HOPPER_EXPERTS
    elif hopper and pieces == 1:
        if rows <= 512:  # Narrow tiles waste less of the last wave.
            choices = _HOPPER_PACKED_16_BITS
        elif _TALL_FITS and not zeros:  # With zeros, it is a fifth slower than the next.
            choices = (_HOPPER_PACKED_TALL, *choices)
    if hopper and not invariant:
        choices = (*choices, _HOPPER_PACKED_SHORT)
    tiles = _filling(choices, gpu, rows, outputs, parts)
    weight_bytes = (2 * words + 8) * tiles.columns
    room = (226 if hopper else 96) * 1024 + weight_bytes  # One stage's codes are in registers.
    return _fitted(tiles, room, 2 * terms * pieces * tiles.rows + weight_bytes)


# A program scales each group's sum while its tensor cores idle, so several must share an SM.
FP8_REGISTERS = 168  # for each thread, so that three programs fit
# These fill an SM's shared memory. Otherwise two programs may share an SM while another has none.
_HOPPER_ONE_WAVE_FP8 = (
    LinearTiles(64, 64, 4, 12, bulk_copy=True),
    LinearTiles(64, 128, 4, 8, bulk_copy=True),
)
_HOPPER_FP8_SHORT = LinearTiles(16, 64, 4, 10, bulk_copy=True)


@functools.lru_cache(maxsize=4096)
def fp8_tiles(
    gpu: DeviceProperties, rows: int, outputs: int, parts: int, experts: bool
) -> LinearTiles:
    """For FP8 weights times FP8 activations."""
    if gpu.capability != 90:
        return _filling(_PORTABLE_LINEAR, gpu, rows, outputs, parts)
    if experts:
        return _filling(_HOPPER_EXPERTS, gpu, rows, outputs, parts)
    if rows <= _HOPPER_FP8_SHORT.rows:
        return _HOPPER_FP8_SHORT
    if small := _in_one_wave(_HOPPER_ONE_WAVE_FP8, gpu, rows, outputs):
        return small
    programs = triton.cdiv(rows, 64) * triton.cdiv(outputs, 128)
    return LinearTiles(64, 128, 4, 3 if programs > 2 * gpu.num_sms else 4, bulk_copy=True)


# Gluon still changes, and only this release has run on a GPU. With others, `linear` gives the same
# bits more slowly.
KNOWS_GLUON = triton.__version__.startswith("3.6.")


@functools.lru_cache(maxsize=4096)
def persistent_rows(
    gpu: DeviceProperties, rows: int, outputs: int, parts: int, pieces: int, kind: str | None
) -> int:
    """The rows in a tile of `persistent_linear`, or 0 where that kernel does not pay."""
    if gpu.capability != 90 or not KNOWS_GLUON or rows < 128:
        return 0
    height = 256 if pieces == 1 and rows > 512 else 128  # Taller tiles expand codes less often.
    if height == 128 and pieces == 1 and kind == "int4":  # `linear` is the faster here.
        return 0
    programs = triton.cdiv(rows, height) * triton.cdiv(outputs, 128) * parts
    return height if programs >= 0.7 * gpu.num_sms else 0


def decoding_segments(rows: int, outputs: int, inputs: int, terms: int) -> int:
    """`segments` for a quantised layer whose bits may depend on the batch."""
    parts = 1 if outputs > 8192 or rows > 256 else 2 if rows > 64 else 4
    while parts > 1 and (inputs % (parts * terms) or inputs // parts < 512):
        parts //= 2
    return parts


def _filling(
    choices: tuple[LinearTiles, ...], gpu: DeviceProperties, rows: int, outputs: int, parts: int
) -> LinearTiles:
    for tiles in choices:
        programs = triton.cdiv(rows, tiles.rows) * triton.cdiv(outputs, tiles.columns) * parts
        if rows > tiles.rows // 2 and programs >= 0.7 * gpu.num_sms:
            break
    return tiles


def _in_one_wave(
    choices: tuple[LinearTiles, ...], gpu: DeviceProperties, rows: int, outputs: int
) -> LinearTiles | None:
    """The first tile that needs no more programs than there are SMs, if the rows suit it."""
    for tiles in choices:
        if triton.cdiv(rows, tiles.rows) * triton.cdiv(outputs, tiles.columns) <= gpu.num_sms:
            return tiles if tiles is choices[0] or rows > tiles.rows // 2 else None
    return None


def _fitted(tiles: LinearTiles, room: int, stage_bytes: int) -> LinearTiles:
    return tiles._replace(stages=max(1, min(tiles.stages, room // stage_bytes)))


def attention_tiles(
    gpu: DeviceProperties, element_bytes: int, head_size: int, group: int
) -> AttentionTiles:
    hopper, float32 = gpu.capability == 90, element_bytes == 4
    head_bytes = element_bytes * max(64, triton.next_power_of_2(head_size))
    decode = Launch(max(16, triton.next_power_of_2(group)), 4, 2)
    if hopper and head_size <= 128:
        keys, bulk = 64, head_size % 16 == 0
        if float32 and head_size > 64:  # No second program fits an SM, to fill the waits.
            shared = Launch(128, 8, 2, bulk, copies_early=True)
        else:
            shared = Launch(64, 4, 2 if float32 else 3, bulk)
        prefill = shared
        if head_size <= 64 and decode.rows == 16:
            decode = decode._replace(warps=2 if float32 else 1)
        elif float32 and bulk and group <= 8:  # With 8 rows, three programs fit an SM.
            decode = Launch(8, 2, 2, bulk_copy=True)
        elif not float32 and bulk and decode.rows == 16:  # One warp waits at no barrier.
            decode = Launch(16, 1, 2, bulk_copy=True)
        elif not float32:
            decode = decode._replace(stages=3)
    else:
        keys = min(max((32768 if hopper else 16384) // head_bytes, 16), 64)
        warps, stages = 8 if head_size > 256 else 4, 2 if hopper or head_bytes <= 1024 else 1
        prefill = shared = Launch(min(32768 // head_bytes, 64), warps, stages)
        decode = decode._replace(warps=warps, stages=stages)
        if hopper and head_size == 256:
            prefill = Launch(64, 4, 2, bulk_copy=True, copies_early=True)
    return AttentionTiles(512, 2048, keys, prefill, decode, shared, 48 * gpu.num_sms)


def fp8_attention_tiles(gpu: DeviceProperties, head_size: int, group: int) -> AttentionTiles:
    """A tile has half the bytes, so decoding keeps more in flight, and spends less on barriers."""
    tiles = attention_tiles(gpu, 2, head_size, group)
    if gpu.capability != 90:
        return tiles
    decode = tiles.decode._replace(stages=3)
    if head_size <= 128 and decode.rows == 16:
        decode = decode._replace(warps=1, bulk_copy=head_size > 64 and head_size % 16 == 0)
    return tiles._replace(prefill=tiles.prefill._replace(copies_early=False), decode=decode)


def latent_tiles(gpu: DeviceProperties, element_bytes: int, heads: int) -> AttentionTiles:
    """These follow from the size of shared memory at keys of 576.

    On Hopper it holds two tiles of 64 lines, beside the queries of 64 rows, or of 32 in float32.
    """
    hopper, lines_to_a_key = gpu.capability == 90, element_bytes // 2
    decode = Launch(32, 8, 2) if hopper and heads > 16 else Launch(16, 4 * lines_to_a_key, 2)
    decode = decode._replace(bulk_copy=hopper, copies_early=hopper)
    prefill = decode._replace(rows=64 // lines_to_a_key, warps=8) if hopper else decode
    keys = (64 if hopper else 32) // lines_to_a_key
    return AttentionTiles(512, 2048, keys, prefill, decode, prefill, 48 * gpu.num_sms)
