"""Rows of a table in the host's memory, fetched by the GPU itself.

Memory that is registered with the driver has an address on the GPU too, and a load from it crosses
the bus. So the rows' numbers never visit the host, and a graph can hold the look-up.
"""

import weakref

import torch
import triton
import triton.language as tl

from batchgen_kernels.launch import launch_options, pdl_wait

_PORTABLE_AND_MAPPED = 3  # cudaHostRegister's flags
_PROGRAM_BYTES = 2048


@triton.jit(do_not_specialize=["count"])
def _fetch_rows(
    table_ptr: tl.tensor, rows_ptr: tl.tensor, out_ptr: tl.tensor, count: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait(PDL)
    index = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    row, live = tl.load(rows_ptr + index, index < count, 0), (index < count) & (column < WIDTH)
    tl.store(
        out_ptr + index * WIDTH + column, tl.load(table_ptr + row * WIDTH + column, live), live
    )


class MappedTable:
    """The table is registered in place. PyTorch's pinned copy would take up to twice the room."""

    def __init__(self, table: torch.Tensor, device: torch.device) -> None:
        self._bytes, self._dtype = table.view(torch.uint8), table.dtype
        if device.type == "cuda":
            runtime = torch.cuda.cudart()
            status = runtime.cudaHostRegister(table.data_ptr(), table.nbytes, _PORTABLE_AND_MAPPED)
            if int(status):
                raise MemoryError(f"cudaHostRegister failed: {runtime.cudaGetErrorString(status)}")
            weakref.finalize(self, _unregister, table, device).atexit = False

    def __call__(self, rows: torch.Tensor) -> torch.Tensor:
        width = self._bytes.shape[1]
        out, block = (
            rows.new_empty((len(rows), width), dtype=torch.uint8),
            triton.next_power_of_2(width),
        )
        together = max(1, _PROGRAM_BYTES // block)
        _fetch_rows[(triton.cdiv(len(rows), together),)](
            self._bytes, rows, out, len(rows), width, block, together, **launch_options(rows.device)
        )
        return out.view(self._dtype)


def _unregister(table: torch.Tensor, device: torch.device) -> None:
    torch.cuda.synchronize(device)  # A step may still be reading it.
    torch.cuda.cudart().cudaHostUnregister(table.data_ptr())
