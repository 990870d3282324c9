"""`python compile_kernels.py 86`: compile for that GPU with no GPU, and print what each needs.

The real launchers run, so tile sizes and alignment hints are those that a GPU would get.
"""

import json
import re
import sys
from dataclasses import replace
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from batchgen.attention.backend import Batch, Heads, Plan, Rule, plan_on
from batchgen.attention.latent_heads import LatentHeads
from batchgen.attention.latent_triton import LatentTritonBackend
from batchgen.attention.sparse import Index
from batchgen.attention.sparse_heads import SparseHeads
from batchgen.attention.triton_backend import Fp8TritonBackend, TritonBackend
from batchgen.models.quantization.config import MXFP4, NVFP4, Scheme
from batchgen.models.quantization.dummy import random_quantized
from batchgen.ops.interface import ExpertGroups, HeadNorms, Norm, Packed, Routing, Stack
from batchgen.ops.recurrent import RecurrentLayer, RecurrentShape
from batchgen.ops.triton_ops import TritonOps
from batchgen_kernels import launch
from batchgen_kernels.experts import route

CPU = torch.device("cpu")


def pretend(capability):
    """Make every launch compile and do nothing. Returns the list that the kernels go into."""
    compiled, run = [], triton.JITFunction.run
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    launch.device_properties = lambda device: launch.DeviceProperties(capability, 132)
    triton.JITFunction.run = lambda *args, warmup, **kw: compiled.append(
        run(*args, warmup=True, **kw)
    )
    return compiled


def attention(heads, dtype, kind=TritonBackend, **features):
    backend = kind(heads, dtype, CPU)
    arrays = backend.plan(Batch.of([1] * 4 + [12], [600] * 5, [range(10)] * 5), 16).arrays
    q = torch.empty(16, heads.queries, heads.size, dtype=dtype)
    page = backend.page_shape()
    cache = torch.empty(2, 1, *page, dtype=backend.page_dtype())
    backend.attend(q, *cache, Plan(tuple(map(torch.from_numpy, arrays))), Rule(1.0, **features))


def fp8_cache(heads, dtype):
    if launch.device_properties(CPU).capability < 89:
        return
    scales = torch.ones(heads.keys), torch.ones(heads.keys)
    attention(heads, dtype, Fp8TritonBackend, cache_scales=scales)
    qkv = torch.empty(16, (heads.queries + 2 * heads.keys) * heads.size, dtype=dtype)
    cache = torch.empty(2, 1, heads.keys, 64, heads.size, dtype=torch.float8_e4m3fn)
    slots = torch.empty(16, dtype=torch.int32)
    TritonOps(dtype, True).rotate_and_cache(qkv, *cache, slots, None, None, scales)


def latent_attention(queries, rank, dtype, counts=(1, 1, 1, 1, 12), rotary=64):
    backend = LatentTritonBackend(LatentHeads(queries, 1, rank + rotary, rank), dtype, CPU)
    batch = Batch.of(counts, [600] * len(counts), [range(10)] * len(counts))
    arrays = backend.plan(batch, 16).arrays
    q = torch.empty(16, queries, rank + rotary, dtype=dtype)
    cache = torch.empty(1, *backend.page_shape(), dtype=dtype)
    backend.attend(q, cache, cache, Plan(tuple(map(torch.from_numpy, arrays))), Rule(1.0))


def latent_layer(stored, dtype, rows):
    """What surrounds GLM-4.7-Flash's attention, and DeepSeek-V3's routing."""
    ops, q = TritonOps(dtype, invariant=True), torch.empty(rows, 20, 256, dtype=dtype)
    ops.head_linear(torch.rand(20, 512, 256).to(stored))(q.flatten(1))
    page = LatentTritonBackend(LatentHeads(20, 1, 576, 512), dtype, CPU).page_shape()
    cache, key = torch.empty(1, *page, dtype=dtype), torch.empty(rows, 1344, dtype=dtype)[:, 768:]
    slots, angles = torch.empty(rows, dtype=torch.int32), tuple(torch.empty(2, rows, 32))
    norm = Norm(torch.ones(512, dtype=dtype), None, 1e-6, False)
    ops.rotate_and_cache_latent(q[..., 192:], key, cache, slots, angles, norm)
    vector = torch.ones(256)
    route(torch.empty(rows, 256, dtype=dtype), 8, True, vector, vector, ExpertGroups(8, 4, 2))


def sparse_attention(heads, dtype, length):
    backend = heads.backend_class("triton")(heads, dtype, CPU)
    plan = plan_on(CPU, backend.plan(Batch.of([16], [length], [range(length // 64 + 1)]), 16))
    q = torch.empty(16, heads.queries, heads.size, dtype=dtype)
    queries = q.new_empty(16, heads.index_heads, heads.index_size)
    index = Index(queries, q.new_empty(1, *backend.index_shape()))
    backend.cache_groups(queries[:, 0].contiguous(), index.keys, torch.zeros(16, dtype=torch.int32))
    backend.attend(q, *q.new_empty(2, 1, *backend.page_shape()), plan, Rule(1.0), index)


def streams(stored, dtype, size):
    """Qwen4's residual, and the look-up of its n-grams."""
    ops, residual = TritonOps(dtype, invariant=True), torch.empty(16, 4, size, dtype=dtype)
    linear = ops.linear(torch.rand(16, 64).to(stored), None)
    norm = Norm(torch.ones(4, size), None, 1e-6, False)
    _, shares = ops.split_gates(torch.empty(4, 16, 336), 320, 4, to=linear)
    ops.add_to_streams((residual.new_empty(3, 16, size), shares), residual, norm, to=linear)
    ops.mix_streams(residual, norm, residual.flatten(1), to=linear)
    ops.host_table(torch.empty(4, 160, dtype=stored), CPU)(torch.zeros(16, dtype=torch.int64))


def bidirectional(dtype, size, rotates=False, window=None, biased=False):
    qkv, angles = torch.empty(16, 3, 12, size, dtype=dtype), tuple(torch.empty(2, 16, size // 2))
    packed, bias = Packed([16], torch.zeros(1, 3, dtype=torch.int32)), torch.empty(12, 257)
    TritonOps(dtype, True).attend_bidirectional(
        qkv, packed, angles if rotates else None, window, bias if biased else None
    )


def layer(stored, dtype, rows):
    ops, vector = TritonOps(dtype, invariant=True), torch.ones(1024, dtype=dtype)
    linear = ops.linear(torch.rand(4096, 1024).to(stored), None)
    residual, norm = torch.empty(rows, 1024, dtype=dtype), Norm(vector, None, 1e-6, False)
    qkv = linear(ops.add_and_norm(residual[None], residual, norm, to=linear))
    ops.activate(qkv, "silu", True, to=linear)
    ops.sigmoid_gate(residual, qkv[:, -1024:], to=linear)
    heads = Heads(16, 8, 128)
    page = TritonBackend(heads, dtype, CPU).page_shape()
    cache, angles = torch.empty(2, 1, *page, dtype=dtype), torch.empty(2, rows, 64)
    slots = torch.empty(rows, dtype=torch.int32)
    ops.rotate_and_cache(qkv, *cache, slots, tuple(angles), HeadNorms(vector, vector, 1e-6, False))


def experts(stored, dtype, rows):
    weight = torch.rand(8, 1024, 512).to(stored)
    stacks = Stack(weight, torch.ones(8, 1024)), Stack(weight[:, :512].clone(), None)
    mixture = TritonOps(dtype, True).experts(*stacks, Routing(8, 2, True), "clamped_swiglu")
    x, is_real = torch.empty(rows, 512, dtype=dtype), torch.ones(rows, dtype=torch.bool)
    mixture(x, x.new_empty(rows, 8), is_real=is_real)


def quantized_layer(scheme, dtype, rows, invariant=True):
    ops = TritonOps(dtype, invariant)
    linear = ops.linear(random_quantized("w", scheme, (2048, 256), torch.float16, CPU), None)
    linear(ops.operand(torch.empty(rows, 256, dtype=dtype), linear))


def quantized_experts(scheme, dtype, rows):
    weight = random_quantized("w", scheme, (8, 512, 512), torch.float32, CPU)
    stack = Stack(replace(weight, order=torch.zeros(8, 512, dtype=torch.int32)), None)
    mixture = TritonOps(dtype, True).experts(stack, stack, Routing(8, 2, True), "relu2")
    mixture(torch.empty(rows, 512, dtype=dtype), torch.empty(rows, 8, dtype=dtype))


def fp8_activations(scheme, rows, inputs=512):
    ops, x = TritonOps(torch.bfloat16, True, True), torch.empty(rows, inputs, dtype=torch.bfloat16)
    linear = ops.linear(random_quantized("w", scheme, (4096, inputs), torch.float32, CPU), None)
    linear(ops.add_and_norm(x[None], x, Norm(x[0], None, 1e-6, False), to=linear))
    stack = Stack(random_quantized("w", scheme, (8, inputs, inputs), torch.float32, CPU), None)
    ops.experts(stack, stack, Routing(8, 2, True), "relu2")(x, x.new_empty(rows, 8))


def recurrent(shape, dtype, **changes):
    per_head, per_channel = torch.ones(shape.value_heads), torch.ones(shape.channels)
    layer = RecurrentLayer.of(
        shape, conv_weight=torch.ones(shape.channels, 1, 4), a_log=per_head, dt_bias=per_head,
        conv_bias=None if shape.delta else per_channel, skip=None if shape.delta else per_head,
        norm_weight=torch.ones(shape.values), eps=1e-6,
    )._replace(**changes)  # fmt: skip
    x, states = torch.empty(32, shape.projected, dtype=dtype), torch.empty(1, shape.state_size)
    ops = TritonOps(dtype, invariant=dtype == torch.float32)
    out_proj = ops.linear(torch.ones(16, shape.values), None)
    ops.recur(x, layer, states, torch.zeros(4, 6, dtype=torch.int32), out_proj)


def shared_expert(rows):
    """Its gate of one column, beside many ungated experts that are chosen by sigmoids."""
    ops, x = TritonOps(torch.float32, True), torch.empty(rows, 64)
    gate = ops.linear(torch.rand(1, 64).bfloat16(), None)
    shared = ops.sigmoid_gate(x, gate(ops.operand(x, gate)), None)
    stack = Stack(torch.rand(512, 64, 64).bfloat16(), None)
    routing = Routing(512, 10, True, torch.zeros(512), torch.ones(512))
    ops.experts(stack, stack, routing, "relu2")(x, torch.empty(rows, 512), shared)


def everything(thorough):
    per_head = torch.ones(9)
    attention(Heads(16, 8, 128), torch.float32)
    layer(torch.bfloat16, torch.float32, 1024)
    experts(torch.bfloat16, torch.float32, 1024)
    with_zeros, blocks = Scheme("int4", 128, symmetric=False), Scheme("fp8", 128, 128)
    quantized_layer(with_zeros, torch.bfloat16, 2048)
    quantized_layer(with_zeros, torch.bfloat16, 1)
    quantized_layer(Scheme("int4", 64), torch.bfloat16, 2048)  # Hopper's tile of 256 rows
    quantized_experts(MXFP4, torch.float32, 1024)
    if launch.device_properties(CPU).capability >= 89:
        fp8_activations(blocks, 2048)
        for rows in (1, 40, 200) if thorough else ():
            fp8_activations(blocks, rows)
            fp8_activations(Scheme("fp8"), rows, inputs=72)
            fp8_activations(Scheme("fp8", 128, 48), 10 * rows, inputs=704)
    params, noise = torch.empty(4, 4), torch.empty(4, 2, dtype=torch.int64)
    ops, logits = TritonOps(torch.float32, True), torch.zeros(4, 5000)
    ops.copy_pages(torch.empty(2, 3, 4160), noise)
    ops.sample(logits, params, noise, True)
    ops.sample(logits, params, noise, False)
    ops.logprobs(logits, torch.zeros(4, dtype=torch.int32), 3)
    ops.mask(logits, torch.zeros(4, dtype=torch.int32), torch.zeros(4, 157, dtype=torch.int32))
    attention(
        Heads(9, 3, 80), torch.bfloat16, window=8, soft_cap=3.0, alibi=per_head, sinks=per_head
    )
    attention(Heads(2, 1, 256), torch.float32)
    qwen = RecurrentShape("gated_delta", 16, 32, 128, 128, 4)
    recurrent(qwen, torch.bfloat16)
    bidirectional(torch.float32, 64, rotates=True, window=64, biased=True)
    latent_layer(torch.bfloat16, torch.float32, 1024)
    latent_attention(20, 512, torch.float32, counts=[12])  # It fills Hopper's shared memory.
    sparse_attention(SparseHeads(4, 2, 64, 4, 64, 256, 4), torch.bfloat16, 1000)
    streams(torch.bfloat16, torch.float32, 256)
    fp8_cache(Heads(32, 8, 128), torch.bfloat16)
    if thorough:
        for size in (16, 80, 256, 512):
            fp8_cache(Heads(8, 2, size), torch.float16)
        for dtype in (torch.float32, torch.bfloat16):
            sparse_attention(SparseHeads(16, 2, 256, 4, 256, 2048, 4), dtype, 64000)
            sparse_attention(SparseHeads(24, 4, 256, 16, 128, 2048, 4), dtype, 4000)
            streams(torch.bfloat16, dtype, 2048)
            streams(torch.float32, dtype, 5120)
            recurrent(qwen, dtype, sigmoid_gate=True)
        for dtype in (torch.float32, torch.bfloat16):
            latent_attention(20, 512, dtype)
            latent_attention(16, 256, dtype, counts=[1])
            latent_attention(3, 32, dtype, counts=[1], rotary=16)  # as in the tiny models
            for rows in (1, 1024):
                latent_layer(torch.float32, dtype, rows)
        for dtype in (torch.float32, torch.float16):
            bidirectional(dtype, 32)
            bidirectional(dtype, 128, rotates=True, window=64)
            bidirectional(dtype, 64, biased=True)
        quantized_layer(blocks, torch.bfloat16, 2048)
        quantized_layer(Scheme("int8", 128), torch.bfloat16, 2048)
        quantized_layer(Scheme("int8", 128, symmetric=False), torch.bfloat16, 2048)
        for rows in (1, 2048):
            quantized_layer(Scheme("int8", 32, symmetric=False), torch.bfloat16, rows)
            quantized_layer(Scheme("int4", 32), torch.float32, rows)
            quantized_layer(Scheme("fp8"), torch.float16, rows)
            quantized_layer(blocks, torch.float32, rows)
            quantized_layer(NVFP4, torch.bfloat16, rows)
            quantized_experts(blocks, torch.bfloat16, rows)
        recurrent(qwen, torch.float32)
        recurrent(RecurrentShape("mamba2", 8, 128, 128, 80, 4), torch.float32)
        recurrent(RecurrentShape("mamba2", 8, 64, 128, 64, 4), torch.bfloat16)
        attention(Heads(2, 1, 256), torch.float16)
        attention(Heads(8, 1, 512), torch.float32)
        attention(Heads(8, 1, 512), torch.bfloat16)
        attention(Heads(64, 1, 128), torch.float32)
        attention(Heads(16, 8, 128), torch.bfloat16)
        attention(Heads(9, 3, 64), torch.float32)
        attention(Heads(2, 1, 256), torch.float32)
        attention(
            Heads(9, 3, 96), torch.float32, window=8, soft_cap=3.0, alibi=per_head, sinks=per_head
        )
        for rows in (1, 40, 100, 200, 1024):
            layer(torch.bfloat16, torch.float32, rows)
            layer(torch.float32, torch.float32, rows)
            layer(torch.bfloat16, torch.bfloat16, rows)
        for rows in (50, 2048):
            layer(torch.bfloat16, torch.bfloat16, rows)
        for rows in (1, 1024):
            shared_expert(rows)
            experts(torch.float32, torch.float32, rows)
            experts(torch.bfloat16, torch.bfloat16, rows)


def needs(kernel):
    ptx = kernel.asm["ptx"]
    products = sorted(set(re.findall(r"mma\.sync|wgmma\.mma_async|tcgen05\.mma", ptx)))
    given = {kernel.src.fn.arg_names[at[0]]: value for at, value in kernel.src.constants.items()}
    ttgir = kernel.asm["ttgir"]
    has_one_buffer = bool(re.search(r"local_alloc : \(\) -> !ttg.memdesc<1x\d+x\d+xb?f16", ttgir))
    return dict(
        name=kernel.name,
        shared=kernel.metadata.shared,
        tf32=".tf32" in ptx,
        products=products,
        overwrites_its_tile=has_one_buffer and bool(given.get("COPIES_EARLY")),
        reorders_terms="kWidth = 4" in ttgir,
    )


if __name__ == "__main__":
    kernels = pretend(int(sys.argv[1]))
    everything(thorough="--thorough" in sys.argv)
    quantized_layer(Scheme("int4", 128), torch.bfloat16, 1, invariant=False)  # It must be last.
    print(json.dumps([needs(kernel) for kernel in kernels]))
