"""Quantised layers and experts, against the float64 product of their expanded weights."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from batchgen.models.quantization.config import MXFP4, NVFP4, Scheme
from batchgen.models.quantization.dummy import random_quantized
from batchgen.ops.interface import Routing, Stack
from batchgen.ops.quantized import Quantized
from batchgen.ops.torch_ops import TorchOps
from harness import distance

CPU = torch.device("cpu")
# name: (scheme, the type of its scales)
FORMS = {
    "int4": (Scheme("int4", 128), torch.bfloat16),
    "int4 with zeros": (Scheme("int4", 32, symmetric=False), torch.float16),
    "int8": (Scheme("int8", 64, symmetric=False), torch.float32),
    "fp8 by block": (Scheme("fp8", 128, 128), torch.float32),
    "fp8 by channel": (Scheme("fp8"), torch.float32),
    "mxfp4": (MXFP4, None),
    "nvfp4": (NVFP4, None),
}
BOUNDS = {torch.float32: 4e-7, torch.float16: 4e-4, torch.bfloat16: 4e-3}


def made(form, *shape, device=CPU, name="w"):
    scheme, dtype = FORMS[form]
    return random_quantized(name, scheme, shape, dtype, device)


def expanded(weight):
    """The formats' own libraries check `numbers` and `group_scales`, in test_quantized.py."""
    exact = weight.numbers().double()
    if weight.scales is not None:
        exact *= weight.by_column(weight.group_scales())
    if weight.row_scales is not None:
        exact *= weight.row_scales
    return exact if weight.order is None else exact[:, weight.order.argsort()]


def triton_ops(dtype, invariant=True):
    from batchgen.ops.triton_ops import TritonOps

    return TritonOps(dtype, invariant)


def normal(*shape, device, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device, dtype)


def error(ops, weight, rows=3):
    x = normal(rows, weight.shape[1], device=weight.codes.device, dtype=ops.dtype)
    bias = 0.1 * normal(weight.shape[0], device=x.device, dtype=ops.dtype)
    layer, exact = ops.linear(weight, bias), F.linear(x.double(), expanded(weight), bias.double())
    operand = ops.operand(x, to=layer)
    whole, parts = layer(operand), layer.in_parts(operand)
    return max(distance(whole, exact), distance(parts.double().sum(0), exact))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_against_float64(kernel_device, form, dtype):
    inputs = {"mxfp4": 160, "nvfp4": 80, "fp8 by channel": 100}.get(form, 256)  # Some are ragged.
    assert error(triton_ops(dtype), made(form, 70, inputs, device=kernel_device)) < BOUNDS[dtype]
    assert error(TorchOps(dtype, CPU, True), made(form, 70, inputs)) < BOUNDS[dtype]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_sum_in_parts(kernel_device, dtype):
    weight = made("int4", 20, 1024, device=kernel_device)
    assert error(triton_ops(dtype, invariant=dtype == torch.float32), weight) < BOUNDS[dtype]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", ["int4", "int8", "fp8", "mxfp4", "nvfp4"])
def test_every_code_is_expanded_exactly(kernel_device, kind, dtype):
    """Row i holds every byte, and has the i-th zero or scale."""
    row = torch.arange(64, device=kernel_device)[:, None]
    codes = ((row * 37 + torch.arange(32, device=kernel_device)) % 256).to(torch.uint8)
    weight = Quantized(kind=kind, codes=codes, group_size=64)
    if kind == "fp8":
        weight = replace(weight, codes=codes.where(codes & 127 != 127, 0))
    elif kind.startswith("int"):
        weight = replace(weight, zeros=(row % 16 * (17 if kind == "int8" else 1)).to(torch.uint8))
    elif kind == "nvfp4":
        scales = ((2 * row + torch.arange(4, device=kernel_device)) % 127).to(torch.uint8)
        weight = replace(weight, group_size=16, scales=scales)
    else:
        scales = torch.cat([115 + row % 26, 140 - row % 7], 1).to(torch.uint8)
        weight = replace(weight, group_size=32, scales=scales)
    ops, eye = triton_ops(dtype), torch.eye(weight.shape[1], dtype=dtype, device=kernel_device)
    layer = ops.linear(weight, None)
    assert torch.equal(layer(ops.operand(eye, to=layer)).T.double(), expanded(weight))


def test_mxfp4_of_too_wide_a_range_for_float16(kernel_device):
    weight = made("mxfp4", 16, 64, device=kernel_device)
    weight.scales[:, 0] -= 60
    ops, eye = triton_ops(torch.float32), torch.eye(64, device=kernel_device)
    layer = ops.linear(weight, None)
    assert torch.equal(layer(ops.operand(eye, to=layer)).T.double(), expanded(weight))


def shuffled(weight):
    *experts, _, inputs = weight.shape
    return replace(
        weight, order=normal(*experts, inputs, device=weight.codes.device).argsort().int()
    )


def test_act_order(kernel_device):
    weight = shuffled(made("int4", 20, 256, device=kernel_device))
    assert error(triton_ops(torch.float32), weight) < 4e-7


def experts_error(form, dtype, rows, device, change=lambda weight: weight):
    up = change(made(form, 3, 128, 256, device=device, name="up"))
    down = change(made(form, 3, 256, 128, device=device, name="down"))
    experts = triton_ops(dtype).experts(
        Stack(up, None), Stack(down, None), Routing(3, 2, True), "relu"
    )
    x, logits = (normal(rows, size, device=device, dtype=dtype) for size in (256, 3))
    ranked, ids = logits.double().sort(dim=1, descending=True, stable=True)
    shares = torch.zeros_like(ranked).scatter(1, ids[:, :2], ranked[:, :2].softmax(1))
    exact = sum(
        shares[:, i, None] * (x.double() @ expanded(up[i]).T).relu() @ expanded(down[i]).T
        for i in range(3)
    )
    found = experts(x, logits)
    assert torch.equal(experts(x[-1:].clone(), logits[-1:].clone()), found[:, -1:])
    return distance(found.double().sum(0), exact)


def test_experts_that_each_have_their_own_order(kernel_device):
    assert experts_error("int4 with zeros", torch.float32, 2, kernel_device, shuffled) < 1e-6


@pytest.mark.parametrize(
    ("dtype", "rows"), [(torch.float32, 128), (torch.float16, 256), (torch.float16, 8)], ids=str
)
@pytest.mark.parametrize("form", ["int4 with zeros", "nvfp4"])
def test_hoppers_largest_and_smallest_tiles(kernel_device, form, dtype, rows, monkeypatch):
    from batchgen_kernels import launch

    tiles = (
        launch.LinearTiles(rows, 128, 8, 2, True) if rows > 8 else launch.LinearTiles(8, 64, 4, 2)
    )
    monkeypatch.setattr(launch, "packed_tiles", lambda *_: tiles)
    if kernel_device.type == "cuda" and torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("only Hopper takes this tile")
    weight = made(form, 150, 96, device=kernel_device)
    for count in (rows * 7 // 8, rows * 9 // 8):  # A second tile overlaps the first.
        assert error(triton_ops(dtype), weight, count) < BOUNDS[dtype]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("form", ["fp8 by block", "mxfp4"])
def test_experts_on_a_gpu(form, dtype):
    assert experts_error(form, dtype, 4000, torch.device("cuda")) < 2.5 * BOUNDS[dtype]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_every_tile_gives_the_same_bits(form, dtype):
    ops, weight = triton_ops(dtype), made(form, 4096, 4096, device=torch.device("cuda"))
    assert error(ops, weight, rows=1100) < BOUNDS[dtype]
    x, layer = normal(1100, 4096, device="cuda", dtype=dtype), ops.linear(weight, None)
    for run in (layer, layer.in_parts):
        whole = run(ops.operand(x, to=layer))
        for rows in (1, 9, 17, 33, 65, 129, 300):
            found = run(ops.operand(x[-rows:].clone(), to=layer))
            assert torch.equal(found, whole[..., -rows:, :]), rows
