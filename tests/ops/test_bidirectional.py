"""An encoder's attention, against float64."""

import pytest
import torch

from batchgen.ops.interface import Packed
from batchgen.ops.invariance import noise
from batchgen.ops.torch_ops import TorchOps

LENGTHS = [3, 150, 64]


def exact(qkv, angles, window, bias):
    """For one sequence."""
    q, k, v = qkv.double().permute(1, 2, 0, 3)
    if angles is not None:
        turns = torch.polar(torch.ones_like(angles), angles).cdouble()
        q, k = (
            torch.view_as_real(torch.complex(*x.chunk(2, 2)) * turns).flatten(2) for x in (q, k)
        )
    scores = q @ k.mT / v.shape[2] ** 0.5
    positions = torch.arange(len(qkv), device=qkv.device)
    offsets = positions - positions[:, None]
    if bias is not None:
        scores += bias[:, offsets.clamp(-20, 20) + 20]
    if window:
        scores[:, offsets.abs() > window] = -torch.inf
    return (scores.softmax(2) @ v).transpose(0, 1).flatten(1)


@pytest.mark.parametrize("library", ["torch", "triton"])
@pytest.mark.parametrize(
    ("dtype", "size", "rotates", "window", "biased"),
    [
        (torch.float32, 64, False, None, False),
        (torch.float32, 24, True, 9, True),
        (torch.float16, 64, True, 64, False),
        (torch.bfloat16, 32, False, None, True),
    ],
)
def test_attention(library, dtype, size, rotates, window, biased, kernel_device):
    from batchgen.ops.triton_ops import TritonOps

    device = kernel_device
    ops = TritonOps(dtype, True) if library == "triton" else TorchOps(dtype, device, False)
    qkv = noise(sum(LENGTHS), 3, 2, size, device=device, dtype=dtype)
    angles = noise(len(qkv), size // 2, device=device)
    bias = noise(2, 41, device=device) if biased else None

    def attend(rows, lengths):
        turns = (angles[rows].cos(), angles[rows].sin()) if rotates else None
        own = qkv[rows].clone()
        return ops.attend_bidirectional(own, Packed.of(lengths, device), turns, window, bias)

    found = attend(slice(None), LENGTHS)
    parts = zip(qkv.split(LENGTHS), angles.split(LENGTHS), strict=True)
    expected = torch.cat([exact(x, turn if rotates else None, window, bias) for x, turn in parts])
    assert (found - expected).abs().max() < (3e-6 if dtype == torch.float32 else 0.03)
    if library == "triton":
        assert torch.equal(attend(slice(3, 153), [150]), found[3:153])
