"""The exact linear layer, against float64 and cuBLAS."""

import pytest
import torch
import torch.nn.functional as F

from harness import distance

WEIGHT_TYPES = [torch.bfloat16, torch.float16, torch.float32]
INPUTS = ["normal", "outliers", "tiny", "zero rows"]


def operands(kind, rows, outputs, inputs, dtype, device):
    generator = torch.Generator(device).manual_seed(0)
    x = torch.randn(rows, inputs, generator=generator, device=device)
    weight = 0.02 * torch.randn(outputs, inputs, generator=generator, device=device)
    if kind == "outliers":
        x[:, 5::509] *= 1e4
    if kind == "tiny":
        x *= 1e-20
    if kind == "zero rows":
        x[::3], weight[::5] = 0, 0
    return x, weight.to(dtype)


def prepared(weight, bias=None, dtype=torch.float32):
    from batchgen.ops.triton_ops import TritonOps

    ops = TritonOps(dtype, invariant=True)
    layer = ops.linear(weight, bias)
    return layer, lambda x: ops.operand(x, to=layer)


@pytest.mark.parametrize("kind", INPUTS)
@pytest.mark.parametrize("dtype", WEIGHT_TYPES, ids=str)
@pytest.mark.parametrize("shape", [(5, 70, 100), (19, 64, 1024)], ids=str)
def test_against_float64(kernel_device, shape, dtype, kind):
    x, weight = operands(kind, *shape, dtype, kernel_device)
    bias = x[1, : len(weight)].clone()
    layer, operand = prepared(weight, bias)
    exact = F.linear(x.double(), weight.double(), bias.double())
    assert distance(layer(operand(x)), exact) < 4e-7
    assert distance(layer.in_parts(operand(x)).double().sum(0), exact) < 4e-7


@pytest.mark.parametrize("inputs", [512, 320])
def test_stages_of_many_terms(kernel_device, inputs, monkeypatch):
    from batchgen_kernels import launch

    tiles = launch.LinearTiles(16, 64, 4, 2, bulk_copy=True, terms=256)
    monkeypatch.setattr(launch, "linear_tiles", lambda *_: tiles)
    x, weight = operands("normal", 19, 70, inputs, torch.float16, kernel_device)
    layer, operand = prepared(weight, dtype=torch.float16)
    assert distance(layer(operand(x.half())), F.linear(x.half().double(), weight.double())) < 4e-4


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", WEIGHT_TYPES, ids=str)
def test_no_worse_than_cublas(dtype, record_property):
    errors = {}
    for kind in INPUTS:
        for inputs in (576, 1024, 4096, 12288):
            x, weight = operands(kind, 256, 4096, inputs, dtype, "cuda")
            layer, operand = prepared(weight)
            exact, found = F.linear(x.double(), weight.double()), layer(operand(x))
            errors[kind, inputs] = (
                distance(found, exact),
                distance(F.linear(x, weight.float()), exact),
            )
            assert not found[exact == 0].any()
    record_property("ours and cuBLAS", errors)
    assert {case: pair for case, pair in errors.items() if not pair[0] <= pair[1]} == {}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("stored", "dtype"),
    [(torch.bfloat16, torch.float32), (torch.float32, torch.float32), (torch.bfloat16,) * 2],
    ids=str,
)
def test_every_tile_gives_the_same_bits(stored, dtype):
    x, weight = operands("normal", 2100, 4096, 1024, stored, "cuda")
    x = x.to(dtype)
    layer, operand = prepared(weight, dtype=dtype)
    for run in (layer, layer.in_parts):
        whole = run(operand(x))
        for rows in (1, 7, 17, 33, 64, 65, 129, 300):
            assert torch.equal(run(operand(x[-rows:].clone())), whole[..., -rows:, :]), rows


@pytest.mark.parametrize(
    ("change", "held_as"),
    [
        (lambda w: w.bfloat16(), torch.float16),
        (lambda w: w.half(), torch.float16),
        (lambda w: w.bfloat16().float(), torch.float16),
        (lambda w: w.bfloat16() * 2.0**100, torch.float16),
        (lambda w: (w * torch.logspace(-30, 0, w.shape[1])).bfloat16(), torch.bfloat16),
        (lambda w: w, torch.float32),
    ],
)
def test_no_weight_is_rounded(kernel_device, change, held_as):
    x, weight = operands("normal", 3, 40, 128, torch.float32, "cpu")
    x, weight = x.to(kernel_device), change(weight).to(kernel_device)
    layer, operand = prepared(weight)
    values, scale, *_ = layer.weight
    assert values.dtype == held_as
    assert torch.equal(values.double() * (1 if scale is None else scale[:, None]), weight.double())
    assert distance(layer(operand(x)), F.linear(x.double(), weight.double())) < 4e-7
