"""What the kernels need to know of a GPU, and the options that every launch shares."""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


class Card(NamedTuple):
    capability: int  # 90 for sm_90
    processors: int


@functools.cache
def of(device: torch.device) -> Card:
    if device.type != "cuda":  # Triton's interpreter
        return Card(0, 1)
    found = torch.cuda.get_device_properties(device)
    return Card(found.major * 10 + found.minor, found.multi_processor_count)


def launch_options(device: torch.device) -> dict[str, bool]:
    """Keyword arguments for any kernel that starts with `take_turn(OVERLAP)`.

    The compiler may not fuse multiplies with adds. It could do so differently for each tile
    shape, and a row's bits would then depend on the batch that chose the shape.
    """
    overlap = of(device).capability >= 90
    return {"enable_fp_fusion": False, "launch_pdl": overlap, "OVERLAP": overlap}


@triton.jit
def take_turn(OVERLAP: tl.constexpr) -> None:
    """Wait until the kernel before has finished, then let the next one start up and wait.

    A decoding step is hundreds of kernels of a few microseconds. This hides their launch time
    (programmatic dependent launch). It must come before any access to memory.
    """
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()
