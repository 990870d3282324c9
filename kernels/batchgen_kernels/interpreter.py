"""A correction to Triton's interpreter, which runs kernels where there is no GPU.

No other file touches the interpreter's internals, and compiled kernels never pass through here.
"""

from typing import Any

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
