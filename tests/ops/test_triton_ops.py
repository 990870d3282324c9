"""Triton's fused operations against PyTorch's plain ones."""

import pytest
import torch

from batchgen.ops.interface import HeadNorms, Norm, Routing, Stack
from batchgen.ops.torch_ops import TorchOps
from harness import distance


@pytest.fixture
def normal(kernel_device):
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: 3 * torch.randn(shape, generator=generator).to(kernel_device) + 1


@pytest.fixture
def both(kernel_device):
    from batchgen.ops.triton_ops import TritonOps

    return TritonOps(torch.float32, True), TorchOps(torch.float32, kernel_device, False)


@pytest.mark.parametrize("centres", [False, True])
@pytest.mark.parametrize("parameters", [0, 1, 2], ids=["no weight", "weight", "weight and bias"])
def test_norms_of_the_residual_and_its_update(both, normal, parameters, centres):
    weight, bias = [normal(40) if i < parameters else None for i in range(2)]
    norm, update, residual = Norm(weight, bias, 1e-5, centres), normal(2, 3, 40), normal(3, 40)
    found = [ops.add_and_norm(update.clone(), residual.clone(), norm, None, norm) for ops in both]
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("weighted", [(False, False), (True, False), (True, True)], ids=str)
def test_norms_of_heads(both, normal, weighted):
    norms = HeadNorms(*(normal(24) if has else None for has in weighted), 1e-5, True)
    qkv, angles, found = normal(3, 8 * 24), normal(3, 8), []
    slots = torch.tensor([5, 0, 70], dtype=torch.int32, device=qkv.device)
    for ops in both:
        cache = qkv.new_zeros(2, 2, 2, 64, 24)
        q = ops.rotate_and_cache(qkv.clone(), *cache, slots, (angles.cos(), angles.sin()), norms)
        found.append((q, cache))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("columns", [1, 40])
def test_a_gate_that_is_a_slice(both, normal, columns):
    x, gate = normal(3, 40), normal(3, 70)[:, -columns:]
    for ops in both:
        torch.testing.assert_close(ops.sigmoid_gate(x, gate, None), x * gate.sigmoid())


@pytest.mark.parametrize(
    ("count", "sigmoid", "renormalise"), [(512, True, True), (6, True, False), (6, False, True)]
)
def test_experts_with_no_gate_beside_a_shared_one(both, normal, count, sigmoid, renormalise):
    up, down = normal(count, 24, 16) / 10, normal(count, 16, 24) / 10
    bias, scales = normal(count) / 10, normal(count)
    x, logits, shared = normal(2, 16), normal(2, count) / 3, normal(2, 16)

    shares = logits.sigmoid() if sigmoid else logits.softmax(1)
    ids = (shares + bias * sigmoid).topk(3).indices
    shares = shares.gather(1, ids)
    shares = shares / (shares.sum(1, keepdim=True) if renormalise else 1) * scales[ids]
    inner = (up[ids].double() @ x[:, None, :, None].double()).relu() ** 2
    wanted = shared + ((down[ids].double() @ inner)[..., 0] * shares[..., None]).sum(1)

    routing = Routing(count, 3, renormalise, bias if sigmoid else None, scales)
    for ops in both:
        experts = ops.experts(Stack(up, None), Stack(down, None), routing, "relu2")
        assert distance(experts(x, logits, shared).sum(0), wanted) < 1e-6


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_pages_are_copied_in_turn(both, kernel_device, dtype):
    bits = torch.randint(
        256, (3, 6, 2500 * dtype.itemsize), dtype=torch.uint8, device=kernel_device
    )
    pairs = torch.tensor([[0, 1], [2, 0], [3, 3], [2, 4]], device=kernel_device)
    for ops in both:
        caches = bits.clone()
        ops.copy_pages(caches.view(dtype), pairs)
        assert torch.equal(caches, bits[:, [2, 0, 2, 3, 2, 5]])
