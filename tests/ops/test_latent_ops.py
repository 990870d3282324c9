"""The kernels around latent attention, and routing by groups, against PyTorch."""

import math

import pytest
import torch

from batchgen.attention.latent_heads import LatentHeads
from batchgen.ops.interface import ExpertGroups, Norm, Routing, Stack
from batchgen.ops.torch_ops import TorchOps
from harness import distance

triton_ops = pytest.importorskip("batchgen.ops.triton_ops")
F32, BF16 = torch.float32, torch.bfloat16


def normal(device, *shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device)


@pytest.mark.parametrize(("stored", "dtype"), [(BF16, F32), (F32, F32), (F32, BF16)])
def test_head_linear(kernel_device, stored, dtype):
    weight = normal(kernel_device, 3, 72, 80).to(stored).mT  # as `key_up` comes
    x = normal(kernel_device, 19, 3, 72, seed=1).to(dtype)
    found = triton_ops.TritonOps(dtype, True).head_linear(weight)(x.flatten(1))
    exact = torch.einsum("thi,hoi->tho", x.double(), weight.double()).flatten(1)
    assert distance(found, exact) < (5e-7 if dtype == F32 else 1e-2)


@pytest.mark.gpu
@pytest.mark.parametrize(("stored", "dtype"), [(BF16, F32), (F32, F32), (BF16, BF16)])
@pytest.mark.parametrize(("outputs", "inputs"), [(512, 256), (256, 512)])
def test_head_linear_has_the_same_bits_in_any_batch(outputs, inputs, stored, dtype):
    weight = normal("cuda", 20, outputs, inputs).to(stored)
    layer = triton_ops.TritonOps(dtype, True).head_linear(weight)
    x = normal("cuda", 4096, 20 * inputs, seed=1).to(dtype)
    whole = layer(x)
    for rows in (1, 7, 17, 33, 70, 200, 1000):
        assert torch.equal(layer(x[-rows:]), whole[-rows:]), rows


@pytest.mark.parametrize(("backend", "dtype"), [("triton", F32), ("sdpa", F32), ("triton", BF16)])
def test_rotate_and_cache_latent(kernel_device, backend, dtype):
    heads = LatentHeads(3, 1, 64, 48)
    q = normal(kernel_device, 4, 3, 40).to(dtype)[..., 24:]
    key = normal(kernel_device, 4, 100, seed=1).to(dtype)[:, 36:]
    angles = tuple(normal(kernel_device, 2, 4, 8, seed=2))
    norm = Norm(normal(kernel_device, 48, seed=3).to(dtype), None, 0.1, centres=False)
    slots = torch.tensor([70, 0, 63, -1], dtype=torch.int32, device=kernel_device)
    own = heads.backend_class(backend)(heads, dtype, kernel_device)
    cache, wanted_cache = q.new_zeros((2, *own.page_shape())), q.new_zeros((2, 1, 64, 64))

    ops, reference = triton_ops.TritonOps(dtype, True), TorchOps(dtype, kernel_device, True)
    found = ops.rotate_and_cache_latent(q, key, cache, slots, angles, norm)
    wanted = reference.rotate_and_cache_latent(  # The last token is padding.
        q[:3], key[:3], wanted_cache, slots[:3], tuple(x[:3] for x in angles), norm
    )
    bound = 3e-7 if dtype == F32 else 1e-2
    assert distance(found[:3], wanted) < bound
    assert distance(own.plain_cache(cache), wanted_cache) < bound


def shares(ops, routing, logits):
    """[tokens, experts], found through experts that each put out their own unit vector."""
    count = routing.experts
    zeros = logits.new_zeros(count, 32, 32)
    unit_vectors = torch.eye(count, 32, device=logits.device)
    experts = ops.experts(Stack(zeros, None), Stack(zeros, unit_vectors), routing, "relu")
    return experts(logits.new_zeros(len(logits), 32), logits).sum(0)[:, :count]


@pytest.mark.parametrize(("sigmoid", "ranked_by"), [(True, 2), (False, 2), (False, 1)])
def test_routing_by_groups(kernel_device, sigmoid, ranked_by):
    bias = normal(kernel_device, 12, seed=1) / 5 if sigmoid else None
    routing = Routing(12, 4, sigmoid, bias, groups=ExpertGroups(4, 2, ranked_by))
    logits = normal(kernel_device, 9, 12)
    logits[0] = 0  # Ties go to the earlier group, and to the earlier expert.
    reference = TorchOps(F32, kernel_device, True)
    found = shares(triton_ops.TritonOps(F32, True), routing, logits)
    wanted = shares(reference, routing, logits)
    assert torch.equal(found > 0, wanted > 0) and distance(found, wanted) < 1e-6
    assert ((found > 0).view(9, 4, 3).any(2).sum(1) == 2).all()
    assert not torch.equal(wanted, shares(reference, routing._replace(groups=None), logits))


@pytest.mark.parametrize("sigmoid", [False, True])
def test_a_token_that_has_overflowed_chooses_distinct_experts(kernel_device, sigmoid):
    from batchgen_kernels.experts import route

    bias = torch.zeros(12, device=kernel_device) if sigmoid else None
    for spoiled in (math.nan, math.inf, -math.inf):
        logits = torch.full((1, 12), spoiled, device=kernel_device)
        routes = route(logits, 6, True, bias, None, ExpertGroups(4, 2, 2))
        assert routes.lengths.tolist() == [1] * 6 + [0] * 6
