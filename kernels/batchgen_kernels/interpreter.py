"""Corrections to Triton's interpreter, which runs kernels where there is no GPU.

No other file touches the interpreter's internals, and compiled kernels never pass through here.
"""

from typing import Any

import numpy as np
import torch
import triton.language as tl


def make_comparisons_boolean() -> None:
    """The interpreter labels the result of `row >= 0` with the type of `row`.

    Spread over a block, it becomes a mask of integers, which Triton 3.9 refuses to load with.
    """
    from triton.runtime.interpreter import InterpreterBuilder

    binary_op = getattr(InterpreterBuilder, "binary_op", None)
    if binary_op is None:
        return

    def labelled(*arguments: Any) -> Any:
        result = binary_op(*arguments)
        if result.data.dtype == bool:
            result.dtype = tl.int1
        return result

    InterpreterBuilder.binary_op = labelled


def make_minimum_skip_nan() -> None:
    """A GPU's minimum of a number and NaN is the number. Attention relies on it to ignore the
    scales of tokens that were never written. The interpreter's is NaN.
    """
    from triton.runtime.interpreter import InterpreterBuilder

    def least(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.where((a < b) | np.isnan(b), a, b)

    InterpreterBuilder.create_minnumf = lambda builder, a, b: builder.binary_op(a, b, least)


def round_to_fp8_as_a_gpu_does() -> None:
    """To the nearest, with ties to even. Large numbers saturate, and NaN stays NaN."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    convert, fp8 = InterpreterBuilder.create_fp_to_fp, torch.float8_e4m3fn

    def converted(builder: Any, x: Any, to: Any, rounding: Any) -> Any:
        if to.scalar == tl.float8e4nv:
            wide = torch.tensor(builder.cast_impl(x, tl.float32).data).clamp(-448, 448)
            return TensorHandle(wide.to(fp8).view(torch.uint8).numpy(), to.scalar)
        if x.dtype.scalar == tl.float8e4nv:
            wide = torch.tensor(x.data).view(fp8).float()
            return builder.cast_impl(TensorHandle(wide.numpy(), tl.float32), to)
        return convert(builder, x, to, rounding)

    InterpreterBuilder.create_fp_to_fp = converted
