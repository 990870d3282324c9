import triton
import triton.language as tl  # noqa: F401  (The interpreter looks for it.)


@triton.jit
def ends_only(query, key, size):
    return (key < size) | (query - key < size)
