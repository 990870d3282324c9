"""The operations of residual streams against float64, host tables, and a token's history."""

import random

import pytest
import torch

from batchgen.models.history import History, window_size
from batchgen.ops.cpu_ops import CpuOps
from batchgen.ops.interface import Norm
from batchgen.ops.torch_ops import TorchOps
from harness import distance
from remote_kernels import needs_kernels

CPU = torch.device("cpu")


@pytest.fixture(params=["torch", pytest.param("c", marks=needs_kernels), "triton"])
def implementation(request, kernel_device):
    if request.param == "triton":
        from batchgen.ops.triton_ops import TritonOps

        return TritonOps(torch.float32, invariant=True), kernel_device
    ops = CpuOps(torch.float32) if request.param == "c" else TorchOps(torch.float32, CPU, True)
    return ops, CPU


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float32], ids=["2 pieces", "3 pieces"])
def test_a_hyper_connection(implementation, stored):
    """Each result goes through a linear layer, in the form that this wants."""
    ops, device = implementation
    torch.manual_seed(0)
    streams, gates, parts = (
        torch.randn(size).to(device) for size in ((2, 3, 20), (2, 60), (2, 2, 20))
    )
    streams[:, 1] *= 1e4
    norm = Norm(torch.randn(3, 20).to(device), None, 1e-6, centres=False)

    def reader(inputs):
        weight = torch.randn(16, inputs).to(device, stored)
        return ops.linear(weight, None), weight.double().T

    layer, weight = reader(12)
    narrow, shares = ops.split_gates(parts, 12, 3, to=layer)
    whole = parts.double().sum(0)
    assert distance(layer(narrow), torch.nn.functional.silu(whole[:, :12]) @ weight) < 5e-7
    assert distance(shares, 2 * whole[:, 12:15].sigmoid()) < 2e-7

    layer, weight = reader(60)
    added = streams.double() + whole[:, None] * shares[:, :, None]
    normed = torch.rms_norm(added, [20], eps=1e-6) * norm.weight
    found = layer(ops.add_to_streams((parts, shares), streams, norm, to=layer))
    assert distance(found, normed.flatten(1) @ weight) < 5e-7
    assert distance(streams[:, 0], added[:, 0]) < 2e-7

    layer, weight = reader(20)
    mixed = (normed * gates.double().view_as(normed).sigmoid()).sum(1)
    assert distance(layer(ops.mix_streams(streams, norm, gates, to=layer)), mixed @ weight) < 5e-7


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.bfloat16, torch.float32], ids=str)
def test_a_host_table(implementation, dtype):
    ops, device = implementation
    table, rows = torch.randn(1000, 160).to(dtype), torch.tensor([999, 0, 5, 5, 77] * 7)
    found = ops.host_table(table, device)(rows.to(device))
    assert found.device.type == device.type
    assert torch.equal(found.float().cpu(), table.float()[rows])


@pytest.mark.parametrize(("past", "step"), [(0, 1), (1, 1), (3, 1), (9, 3)])
def test_history_is_the_same_however_sequences_are_cut(past, step):
    """Chunks come in any order and with padding, and their states sometimes move."""
    rng, texts = random.Random(0), torch.randn(3, 30, 2)
    padded = torch.nn.functional.pad(texts, (0, 0, past, 0))
    expected = padded.unfold(1, past + 1, 1).mT[:, :, ::step]
    states, done, held = torch.full((6, window_size(past, 2)), torch.nan), [0] * 3, [-1] * 3
    while unfinished := [i for i in rng.sample(range(3), 3) if done[i] < 30]:
        chunks, rows = [], []
        for i in unfinished:
            count, source = min(rng.choice([1, 2, 11]), 30 - done[i]), held[i]
            held[i] = 2 * i + rng.randrange(2)
            chunks.append([len(rows), count, source, held[i]])
            rows += [(i, done[i] + offset) for offset in range(count)]
            done[i] += count
        rng.shuffle(chunks)
        own = tuple(torch.tensor(rows).T)
        x = torch.cat([texts[own], torch.full((2, 2), torch.nan)])
        history = History(torch.tensor([*chunks, [0, 0, 0, 0]], dtype=torch.int32), len(x))
        assert torch.equal(history.look_back(x, states, past, step)[:-2], expected[own])
