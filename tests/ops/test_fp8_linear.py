"""FP8 weights times FP8 activations, against float64."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from batchgen.models.quantization.config import Scheme
from batchgen.models.quantization.dummy import random_quantized
from batchgen.ops.interface import Norm, Routing, Stack
from harness import distance

FP8 = torch.float8_e4m3fn
SCHEMES = {
    "blocks": Scheme("fp8", 128, 128),
    "broken blocks": Scheme("fp8", 128, 48),
    "channels": Scheme("fp8"),
}
# Beyond the rounding of the inputs: that of the output, and the tensor cores' narrow accumulator.
BOUNDS = {torch.float16: 6e-4, torch.bfloat16: 4e-3}
ROUNDING = 0.028  # E4M3's relative error on normal numbers is 0.0265.


def fp8_ops(dtype=torch.float16):
    from batchgen.ops.triton_ops import TritonOps

    return TritonOps(dtype, invariant=True, fp8_activations=True)


def made(scheme, *shape, device, name="w"):
    return random_quantized(name, SCHEMES[scheme], shape, torch.float32, torch.device(device))


def normal(*shape, device, dtype=torch.float16):
    generator = torch.Generator(device).manual_seed(sum(shape))
    return torch.randn(shape, generator=generator, device=device).to(dtype)


def rounded(x, scheme):
    """`x` in float64, as FP8 holds it with a scale for each group."""
    size = SCHEMES[scheme].group_size or x.shape[1]
    groups = [group.float() for group in x.split(size, 1)]
    largest = [group.abs().amax(1, keepdim=True).clamp(min=1e-10) for group in groups]
    codes = [
        (g * (torch.full_like(m, 448) / m)).to(FP8) for g, m in zip(groups, largest, strict=True)
    ]
    return torch.cat([c.double() * m / 448 for c, m in zip(codes, largest, strict=True)], 1)


def same_operands(a, b):
    rows = a.pieces.shape[1]
    codes = a.pieces.view(torch.uint8), b.pieces.view(torch.uint8)
    return torch.equal(*codes) and torch.equal(a.scale[:, :rows], b.scale[:, :rows])


def check_layer(scheme, dtype, rows, outputs, inputs, device):
    ops, weight = fp8_ops(dtype), made(scheme, outputs, inputs, device=device)
    x = normal(rows, inputs, device=device, dtype=dtype)
    bias = 0.1 * normal(outputs, device=device, dtype=dtype)
    layer, wide = ops.linear(weight, bias), weight.expanded().double()
    found = layer(ops.operand(x, to=layer))
    assert distance(found, F.linear(rounded(x, scheme), wide, bias.double())) < BOUNDS[dtype]
    return distance(found, F.linear(x.double(), wide, bias.double()))


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(
    ("dtype", "rows", "inputs"),
    [(torch.float16, 3, 300), (torch.bfloat16, 40, 256), (torch.float16, 3, 80)],
    ids=str,
)
def test_a_layer(kernel_device, scheme, dtype, rows, inputs):
    assert 0.01 < check_layer(scheme, dtype, rows, 140, inputs, kernel_device) < 0.04


def test_hoppers_tiles(kernel_device, monkeypatch):
    from batchgen_kernels import launch

    if kernel_device.type == "cuda":
        pytest.skip("a GPU chooses its own tiles")
    for tiles in (*launch._HOPPER_EXPERTS, launch._HOPPER_ONE_WAVE_FP8[0]):
        monkeypatch.setattr(launch, "fp8_tiles", lambda *_, tiles=tiles: tiles)
        check_layer("blocks", torch.float16, tiles.rows + 2, 200, 272, kernel_device)


@pytest.mark.parametrize("scheme", ["blocks", "channels"])
def test_a_fused_kernel_gives_the_codes_of_its_16_bit_output(kernel_device, scheme):
    """Ranks and LoRA layers quantise that output, and must get one device's bits."""
    ops, x = fp8_ops(), normal(2, 640, device=kernel_device)
    layer = ops.linear(made(scheme, 16, 320, device=kernel_device), None)
    half, streams = x[:, :320].contiguous(), x.view(2, 2, 320)
    norm, norms = Norm(x[0, :320], None, 1e-6, False), Norm(streams[0].float(), None, 1e-6, False)
    narrow = Norm(norms.weight[0].view(2, 160), None, 1e-6, False)
    for kernel in (
        lambda to: ops.activate(x, "silu", True, to),
        lambda to: ops.sigmoid_gate(half, x[:, 320:], to),
        lambda to: ops.add_and_norm(half[None], half.clone(), norm, to),
        lambda to: ops.mix_streams(streams, norms, x, to),
        lambda to: ops.add_to_streams(None, half.view(2, 2, 160), narrow, to),
        lambda to: ops.split_gates(x[None], 320, 2, to)[0],
    ):
        assert same_operands(kernel(layer), ops.operand(kernel(None), to=layer))


@pytest.mark.parametrize("scheme", ["blocks", "channels"])
def test_zeros_stay_zeros_and_an_overflow_spoils_only_its_token(kernel_device, scheme):
    ops, x = fp8_ops(), normal(4, 256, device=kernel_device)
    layer = ops.linear(made(scheme, 16, 256, device=kernel_device), None)
    before = layer(ops.operand(x, to=layer))
    x[0], x[1, 3], x[2, 200] = 0, torch.inf, torch.nan
    after = layer(ops.operand(x, to=layer))
    assert not after[0].any() and after[1:3].isnan().all() and torch.equal(after[3], before[3])


def test_a_scale_for_each_token_loses_no_more_than_a_static_one(kernel_device):
    """A checkpoint's static scale is calibrated on other text, so it is too wide or it clips."""
    ops, weight = fp8_ops(), made("channels", 64, 1024, device=kernel_device)
    x, layer = normal(16, 1024, device=kernel_device), ops.linear(weight, None)
    exact = x.double() @ weight.expanded().double().T
    error = distance(layer(ops.operand(x, to=layer)), exact)
    for largest in (2, 5, 1000):
        static = (x.float() * (448 / largest)).clamp(-448, 448).to(FP8).double() * (largest / 448)
        assert error < 1.1 * distance(static @ weight.expanded().double().T, exact)


def run_experts(scheme, count, width, inner, x):
    """The experts' layer, its router's logits, and the error of its output."""
    up = made(scheme, count, 2 * inner, width, device=x.device, name="up")
    down = made(scheme, count, width, inner, device=x.device, name="down")
    stacks = Stack(up, None), Stack(down, None)
    experts = fp8_ops(x.dtype).experts(*stacks, Routing(count, 2, True), "silu")
    logits = normal(len(x), count, device=x.device, dtype=x.dtype)
    ranked, ids = logits.double().sort(dim=1, descending=True, stable=True)
    shares = torch.zeros_like(ranked).scatter(1, ids[:, :2], ranked[:, :2].softmax(1))
    exact, inputs = 0, rounded(x, scheme)
    for i in range(count):
        gate, gated = (inputs @ up[i].expanded().double().T).to(x.dtype).double().chunk(2, 1)
        between = rounded((F.silu(gate) * gated).to(x.dtype), scheme)
        exact += shares[:, i, None] * (between @ down[i].expanded().double().T)
    return experts, logits, distance(experts(x, logits).double().sum(0), exact)


@pytest.mark.parametrize(("scheme", "inner"), [("blocks", 128), ("blocks", 160), ("channels", 64)])
def test_experts(kernel_device, scheme, inner):
    """A last bit of the first layer can change a code of the second, hence the wider bound."""
    assert run_experts(scheme, 3, 256, inner, normal(3, 256, device=kernel_device))[2] < 8e-3


def test_blocks_keep_one_scale_each(kernel_device):
    weight = made("blocks", 300, 256, device=kernel_device)
    assert fp8_ops().linear(weight, None).nbytes == 300 * 256 + 3 * 2 * 4
    broken = replace(weight, scales=weight.scales.roll(1, 0))
    assert fp8_ops().linear(broken, None).nbytes == 300 * 256 + 300 * 2 * 4


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_wide_layers_error(scheme, record_property):
    error = check_layer(scheme, torch.bfloat16, 1024, 4096, 12288, "cuda")
    record_property("error", error)
    assert error < ROUNDING


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", [*SCHEMES, None])
@pytest.mark.parametrize(("outputs", "inputs"), [(4096, 12288), (6144, 4096)])
def test_every_tile_and_cublas_give_the_same_bits(scheme, outputs, inputs, monkeypatch):
    from batchgen_kernels import linear

    monkeypatch.setattr("batchgen.ops.checked_cublas.TRIED_AT_CALL", 1)
    ops, x = fp8_ops(torch.bfloat16), normal(8192, inputs, device="cuda", dtype=torch.bfloat16)
    if scheme:
        layer = ops.linear(made(scheme, outputs, inputs, device="cuda"), None)
    else:
        layer = ops.linear(normal(outputs, inputs, device="cuda"), None)
    whole = linear.linear(ops.operand(x, to=layer), layer.weight, None)[0]
    for rows in (1, 17, 65, 128, 129, 256, 300, 512, 1024, 8191, 8192):
        assert torch.equal(layer(ops.operand(x[-rows:].clone(), to=layer)), whole[-rows:]), rows
    if scheme != "broken blocks" and torch.cuda.get_device_capability()[0] == 9:
        assert any(ops._cublas.agrees.values())


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", ["blocks", "channels"])
def test_wide_experts_in_any_batch(scheme):
    x = normal(4000, 2048, device="cuda", dtype=torch.bfloat16)
    experts, logits, error = run_experts(scheme, 32, 2048, 512, x)
    assert error < 1e-2
    whole = experts(x, logits)
    for rows in (1, 200, 400, 900):
        assert torch.equal(experts(x[-rows:].clone(), logits[-rows:].clone()), whole[:, -rows:])
