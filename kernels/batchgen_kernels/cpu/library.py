"""Load the compiled kernels for this processor, and pass tensors to them safely."""

import ctypes
import functools
from collections.abc import Sequence

import torch

from batchgen_kernels.cpu import builds

ISAS = ("generic", "neon", "avx2", "avx512")  # by the width of their vectors
TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}  # `Type` in numbers.h
Argument = torch.Tensor | int | float | None

_PLAIN = frozenset({int, bool, float, type(None)})  # This is quicker to test than `isinstance`.
_REMEDY = "Install batchgen again with a C compiler, or run `make kernels` in a checkout"
_OUT_OF_MEMORY = 1  # `Status` in kernels.c


class Library:
    """The kernels, as compiled for one instruction set."""

    def __init__(self, isa: str) -> None:
        self.isa = isa
        self.functions = ctypes.CDLL(str(builds.FOLDER / f"_{isa}.abi3.so"))
        self.functions.source_digest.restype = ctypes.c_int64
        if self.functions.source_digest() != builds.source_digest():
            raise OSError(f"_{isa}.abi3.so was compiled from other source files. {_REMEDY}")

    def call(self, name: str, *arguments: Argument) -> None:
        """Run a kernel on PyTorch's number of threads. Tensors must have passed `checked`."""
        kernel = getattr(self.functions, name)
        if kernel.argtypes is None:  # A pointer and an int64_t are passed alike.
            kinds = (ctypes.c_double if type(x) is float else ctypes.c_void_p for x in arguments)
            kernel.argtypes = [ctypes.c_int64, *kinds]
        values = [x if type(x) in _PLAIN else x.data_ptr() for x in arguments]  # type: ignore[union-attr]
        status = kernel(torch.get_num_threads(), *values)
        if status == _OUT_OF_MEMORY:
            raise MemoryError(f"the CPU kernel {name} could not allocate its working space")
        if status:
            raise IndexError(f"the CPU kernel {name} was given an index outside its arrays")


@functools.cache
def load(cap: str = ISAS[-1]) -> Library:
    """The widest kernels that the processor can run, up to `cap`. `OSError` says why none load."""
    names = list(builds.instruction_sets())
    if not (builds.FOLDER / "_generic.abi3.so").exists():
        raise OSError(f"they were not compiled. {_REMEDY}")
    usable = names[: 1 + Library("generic").functions.instruction_sets()]
    return Library([isa for isa in usable if ISAS.index(isa) <= ISAS.index(cap)][-1])


def checked(x: torch.Tensor, dtype: torch.dtype, *shape: int) -> torch.Tensor:
    """`x` itself, if C code may take it for a plain array of this type and shape."""
    if x.shape != shape or x.dtype is not dtype or not x.is_cpu or not x.is_contiguous():
        raise ValueError(
            f"a CPU kernel needs a contiguous {dtype} tensor of shape {list(shape)} on the CPU, "
            f"not {x.dtype} of shape {list(x.shape)} and strides {list(x.stride())} on {x.device}"
        )
    return x


def floats(x: torch.Tensor | None, *shape: int) -> torch.Tensor | None:
    """An optional input, as a `checked` float32 array."""
    if x is None:
        return None
    wide = x if x.dtype is torch.float32 else x.float()
    return checked(wide.contiguous(), torch.float32, *shape)


def check_sizes(what: str, sizes: Sequence[int], limit: int) -> None:
    """Kernels keep arrays of these sizes on the stack."""
    if min(sizes) < 1 or max(sizes) > limit:
        raise ValueError(f"the CPU kernels take {what} from 1 to {limit:,}, not {list(sizes)}")
