"""Hopper's kernel for large steps has the bits of the kernel that every other step takes."""

from unittest import mock

import pytest
import torch

from batchgen.models.quantization.config import Scheme
from batchgen.models.quantization.dummy import random_quantized

pytestmark = pytest.mark.gpu

CASES = {
    "float32": (None, torch.float32),
    "fp8 by block, float32": (Scheme("fp8", 128, 128), torch.float32),
    "fp8 by block": (Scheme("fp8", 128, 128), torch.bfloat16),
    "fp8 by channel": (Scheme("fp8"), torch.float16),
    "int4 with zeros": (Scheme("int4", 128, symmetric=False), torch.bfloat16),
}


@pytest.mark.parametrize("case", CASES)
def test_the_same_bits(case):
    from batchgen.ops.triton_ops import TritonOps
    from batchgen_kernels import launch, persistent_linear

    if torch.cuda.get_device_capability() != (9, 0) or not launch.KNOWS_GLUON:
        pytest.skip("only Hopper with Triton 3.6 has this kernel")
    scheme, dtype = CASES[case]
    generator = torch.Generator("cuda").manual_seed(0)
    # No side is a whole number of tiles, and each program gets several.
    shape = (4001, 2048 if scheme else 1000)
    x = torch.randn(2100, shape[1], generator=generator, device="cuda", dtype=dtype)
    bias = torch.randn(shape[0], generator=generator, device="cuda", dtype=dtype)
    if scheme:
        weight = random_quantized("w", scheme, shape, torch.float32, x.device)
    else:
        weight = torch.randn(shape, generator=generator, device="cuda", dtype=torch.bfloat16)
    ops = TritonOps(dtype, invariant=True)
    layer = ops.linear(weight, bias)

    counts = (2100,) if case.startswith("int4") else (2100, 400)  # for each height of tile

    def results():
        operands = [ops.operand(x[:rows], to=layer) for rows in counts]
        return [run(operand) for operand in operands for run in (layer, layer.in_parts)]

    kernel = persistent_linear.persistent_linear
    with mock.patch.object(persistent_linear, "persistent_linear", wraps=kernel) as calls:
        found = results()
        with mock.patch.object(launch, "persistent_rows", return_value=0):
            expected = results()
    assert calls.call_count == len(found)
    assert all(map(torch.equal, found, expected))
