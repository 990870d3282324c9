"""Every backend against attention written out in float64."""

import json
import math
from dataclasses import replace

import pytest
import torch
import transformers

from batchgen.attention.backend import Batch, Heads, Plan, Rule, plan_on
from batchgen.engine.config import backend_class
from batchgen.scheduling.cache_layout import pages_behind
from harness import DATA, distance
from remote_kernels import needs_kernels

STEPS = {  # (queries, keys) of each sequence
    "prefill": [(70, 70), (19, 300)],
    "decode": [(1, 1), (1, 64), (1, 65), (1, 530)],
    "mixed": [(1, 257), (1, 63), (9, 40), (1, 5), (33, 33)],
}
LONG_STEPS = {
    "prefill": [(1500, 1500), (300, 4100)],
    "decode": [(1, 100 + 331 * i) for i in range(24)] + [(1, 33000)],
    "mixed": [(1, 5000), (1, 256), (700, 900), (1, 17), (2, 2)],
}
ON_A_CPU = ["sdpa", pytest.param("cpu", marks=needs_kernels)]
VARIANTS = ["causal", "window", "soft_cap", "alibi", "sinks", "all"]


def rule_for(variant, heads, device):
    generator = torch.Generator().manual_seed(1)
    settings = {
        "window": 8 if variant == "all" else 37,
        "soft_cap": 3.0,
        "alibi": (2 ** (-8 * torch.arange(1, heads.queries + 1) / heads.queries)).to(device),
        "sinks": torch.randn(heads.queries, generator=generator).to(device),
    }
    return Rule(heads.size**-0.5, **{k: v for k, v in settings.items() if variant in (k, "all")})


def exact(q, k, v, rule, mask=None):
    q, k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (q, k, v))
    key = torch.arange(len(k), device=q.device)
    behind = key[-len(q) :, None] - key
    scores = torch.einsum("qhd,khd->hqk", q, k) * rule.scale
    if rule.soft_cap:
        scores = rule.soft_cap * torch.tanh(scores / rule.soft_cap)
    if rule.alibi is not None:
        scores -= rule.alibi.double()[:, None, None] * behind
    hidden = (behind < 0) | (behind >= (rule.window or len(k)))
    scores.masked_fill_(hidden if mask is None else hidden | ~mask(key, behind), -math.inf)
    if rule.sinks is not None:
        scores = torch.cat([scores, rule.sinks.double()[:, None, None].expand(-1, len(q), 1)], -1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(k)], v)


def sequences(step, heads, dtype, device):
    generator = torch.Generator().manual_seed(0)

    def normal(tokens, count):
        return torch.randn(tokens, count, heads.size, generator=generator).to(device, dtype)

    return [
        (normal(n, heads.queries), normal(m, heads.keys), normal(m, heads.keys)) for n, m in step
    ]


def attend(name, inputs, rule, unused_pages=0, shared_keys=(), slides=False):
    """Scatter the keys over the end of a pool that is otherwise NaN, and run the backend.

    Each sequence reads its first `shared_keys` keys from the first sequence's pages. If it
    `slides`, pages before the window are gone, as in `PageTable`.
    """
    q = torch.cat([q for q, _, _ in inputs])
    heads = Heads(q.shape[1], *inputs[0][1].shape[1:])
    kind = backend_class(name.removesuffix("-fp8"), name == "assisted", fp8_cache="fp8" in name)
    backend = kind(heads, q.dtype, q.device)
    page = backend.page_size
    needed = [math.ceil(len(k) / page) for _, k, _ in inputs]
    order = torch.randperm(sum(needed), generator=torch.Generator().manual_seed(0)) + unused_pages
    cache = q.new_full((2, unused_pages + sum(needed), heads.keys, page, heads.size), math.nan)
    for (_, k, v), own in zip(inputs, order.split(needed), strict=True):
        position = torch.arange(len(k))
        cache[0, own[position // page], :, position % page] = k
        cache[1, own[position // page], :, position % page] = v
    cache = backend.convert_cache(cache)

    for own, keys in zip(order.split(needed), shared_keys, strict=False):
        own[: keys // page] = order[: keys // page].clone()
    counts, lengths = ([len(x[i]) for x in inputs] for i in (0, 1))
    whole = Batch.of(counts, lengths, [p.tolist() for p in order.split(needed)])
    if slides:
        for own, count, length in zip(order.split(needed), counts, lengths, strict=True):
            first = max(0, (length - count) // page - pages_behind(rule.window, page))
            own[:first] = own[first].clone()
    batch = Batch.of(counts, lengths, [p.tolist() for p in order.split(needed)])
    if slides == "beside a full layer":
        plan = backend.replan(backend.plan(whole, len(q)), batch)
    else:
        plan = backend.plan(batch, len(q))
    arrays = tuple(torch.from_numpy(array).to(q.device) for array in plan.arrays)
    return backend.attend(q, *cache, Plan(arrays, plan.constants), rule)


@pytest.fixture
def plans(monkeypatch):
    """The work that the Triton backend plans, as it is made."""
    triton_backend = pytest.importorskip("batchgen.attention.triton_backend")
    made, plan_work = [], triton_backend.plan_work

    def recorded(*arguments):
        made.append(plan_work(*arguments))
        return made[-1]

    monkeypatch.setattr(triton_backend, "plan_work", recorded)
    return made


def error(name, step, variant, heads, device, dtype=torch.float32, **options):
    inputs, rule = sequences(step, heads, dtype, device), rule_for(variant, heads, device)
    found = attend(name, inputs, rule, **options).split([n for n, _ in step])
    # `max` would pass over a NaN.
    return torch.tensor(
        [distance(x, exact(*i, rule)) for x, i in zip(found, inputs, strict=True)]
    ).max()


def slow_on_a_cpu(*values):
    return pytest.param(*values, marks=[] if torch.cuda.is_available() else pytest.mark.slow)


@pytest.mark.parametrize(
    ("variant", "step"),
    [
        (variant, step)
        if variant in ("causal", "all") or step == "mixed"
        else slow_on_a_cpu(variant, step)
        for variant in VARIANTS
        for step in STEPS
    ],
)
def test_triton_float32(kernel_device, variant, step, record_property):
    on_gpu = kernel_device.type == "cuda"
    heads = Heads(16, 4, 128) if on_gpu else Heads(2, 1, 32)
    found = error("triton", STEPS[step] + LONG_STEPS[step] * on_gpu, variant, heads, kernel_device)
    record_property("error", float(found))
    assert found < 1e-6


def activations(name, device):
    """Each layer's queries, keys and values, as the model reads 2,048 tokens of GSM8K."""
    layers = []

    def recording(module, q, k, v, mask, **_):
        layers.append([x[0].transpose(0, 1).contiguous() for x in (q, k, v)])
        return pytorch(*layers[-1])[None], None

    transformers.AttentionInterface.register("recording", recording)
    lines = (DATA / "gsm8k-sample.jsonl").read_text().splitlines()
    text = "\n".join(json.loads(line)["question"] for line in lines * 2)
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text).input_ids[:2048]
    model = transformers.AutoModel.from_pretrained(
        name, dtype=torch.float32, attn_implementation="recording"
    )
    with torch.no_grad():
        model.to(device)(torch.tensor([tokens], device=device))
    return layers


def pytorch(q, k, v):
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    return out[0].transpose(0, 1)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-70m"])
def test_real_activations_are_as_exact_as_in_pytorch(name, record_property):
    errors = []
    for layer in activations(name, "cuda"):
        rule = Rule(layer[0].shape[-1] ** -0.5)
        outputs = attend("triton", [layer], rule), pytorch(*layer)
        errors.append([distance(output, exact(*layer, rule)) for output in outputs])
    ours, theirs = torch.tensor(errors).T
    record_property("errors", errors)
    assert (ours <= theirs).all(), errors


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("name", ON_A_CPU)
def test_float32_on_a_cpu(name, variant, step):
    assert error(name, STEPS[step], variant, Heads(9, 3, 80), "cpu") < 1e-6


@pytest.mark.parametrize("name", ON_A_CPU)
def test_long_steps_on_a_cpu(name):
    assert error(name, LONG_STEPS["mixed"], "sinks", Heads(8, 8, 128), "cpu") < 1e-6


@pytest.mark.parametrize(
    "heads", [(9, 3, 80), (2, 2, 96), (2, 1, 256), (8, 1, 512), (20, 1, 8)], ids=str
)
def test_triton_head_shapes(kernel_device, heads):
    assert error("triton", STEPS["mixed"], "causal", Heads(*heads), kernel_device) < 1e-6


@pytest.mark.parametrize("size", [1e-25, slow_on_a_cpu(1e-6), slow_on_a_cpu(1e6), 1e30])
@pytest.mark.parametrize("what", ["keys", "values", "one key", "one value", "an unseen value"])
def test_numbers_outside_float16s_range(kernel_device, what, size):
    heads = Heads(16, 4, 128) if kernel_device.type == "cuda" else Heads(2, 1, 32)
    inputs = sequences([(1, 130), (9, 70)], heads, torch.float32, kernel_device)
    for q, k, v in inputs:
        if what == "keys":
            q /= size
            k *= size
        elif what == "one key":
            k[65] *= size
        else:
            v[slice(None) if what == "values" else 65] *= size
        if what == "an unseen value":  # Its weight is zero, so it must cost the rest no digits.
            q[..., 0], k[..., 0] = 1, 0
            k[65, :, 0] = -1e4
    rule = Rule(heads.size**-0.5)
    wanted = torch.cat([exact(*x, rule) for x in inputs])
    errors = (attend("triton", inputs, rule) - wanted).norm(dim=2) / wanted.norm(dim=2)
    assert errors.max() < 2e-6


@pytest.mark.parametrize("spoilt", [math.inf, math.nan])
def test_a_key_that_has_overflowed_spoils_only_those_who_see_it(kernel_device, spoilt):
    inputs = sequences([(8, 8)], Heads(2, 1, 32), torch.float32, kernel_device)
    inputs[0][1][5, 0, 3] = spoilt
    found = attend("triton", inputs, Rule(0.2))
    assert found[:5].isfinite().all() and found[5:].isnan().all()


@pytest.mark.parametrize(
    ("dtype", "bound"), [(torch.float16, 1e-3), (torch.bfloat16, 8e-3)], ids=str
)
def test_triton_16_bits(kernel_device, dtype, bound):
    assert error("triton", STEPS["mixed"], "window", Heads(4, 2, 64), kernel_device, dtype) < bound


def with_cache_scales(rule, heads, device):
    scales = torch.linspace(0.3, 1.7, 2 * heads.keys, device=device).view(2, -1)
    return replace(rule, cache_scales=(scales[0].clone(), scales[1].clone()))


@pytest.mark.parametrize(
    ("variant", "dtype", "heads"),
    [
        ("causal", torch.bfloat16, (8, 2, 128)),
        ("all", torch.float16, (6, 2, 80)),
        slow_on_a_cpu("window", torch.bfloat16, (2, 1, 256)),
        slow_on_a_cpu("causal", torch.float16, (2, 1, 16)),
    ],
    ids=str,
)
def test_an_fp8_cache(kernel_device, variant, dtype, heads):
    """Against the numbers that the codes stand for, it is as exact as the model's type."""
    heads, step = Heads(*heads), [(1, 530), (1, 5), (9, 70)]
    step += LONG_STEPS["mixed"] * (kernel_device.type == "cuda")
    rule = with_cache_scales(rule_for(variant, heads, kernel_device), heads, kernel_device)
    inputs = sequences(step, heads, dtype, kernel_device)
    if dtype == torch.bfloat16:  # Queries may lie outside float16's range.
        inputs, rule = [(q * 1e6, k, v) for q, k, v in inputs], replace(rule, scale=1e-7)
    found = attend("triton-fp8", inputs, rule).split([n for n, _ in step])
    for out, (q, *pair) in zip(found, inputs, strict=True):
        k, v = (
            x.to(torch.float8_e4m3fn).double() * scale[:, None]
            for x, scale in zip(pair, rule.cache_scales, strict=True)
        )
        assert distance(out, exact(q, k, v, rule)) < torch.finfo(dtype).eps


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [(8, 2, 128), (2, 1, 256), (9, 3, 64)], ids=str)
def test_the_bits_of_an_fp8_cache(heads):
    assert_any_chunking_gives_the_same_bits(
        "triton-fp8", "causal", Heads(*heads), "cuda", torch.bfloat16, 4400
    )


@pytest.mark.gpu
@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("variant", ["causal", "window", "soft_cap"])
def test_flash(variant, step):
    pytest.importorskip("flash_attn")
    both = STEPS[step] + LONG_STEPS[step]
    assert error("flash", both, variant, Heads(8, 2, 128), "cuda", torch.float16) < 1e-3


@pytest.mark.gpu
def test_offsets_past_two_to_the_31():
    heads = Heads(16, 8, 128)
    unused = 2**31 // (heads.keys * 64 * heads.size) + 1
    found = error(
        "triton", STEPS["mixed"], "causal", heads, "cuda", torch.float16, unused_pages=unused
    )
    assert found < 1e-3


def assert_any_chunking_gives_the_same_bits(name, variant, heads, device, dtype, length):
    ((q, k, v),) = sequences([(length, length)], heads, dtype, device)
    rule = rule_for(variant, heads, device)
    rule = with_cache_scales(rule, heads, device) if "fp8" in name else rule
    whole = attend(name, [(q, k, v)], rule)
    cuts = [(0, 1), (63, 64), (64, 65), (5, 12), (length - 40, length - 3), (length - 1, length)]
    pieces = attend(name, [(q[a:b], k[:b], v[:b]) for a, b in cuts], rule)
    assert torch.equal(pieces, torch.cat([whole[a:b] for a, b in cuts]))


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("name", ON_A_CPU)
def test_bits_on_a_cpu(name, variant):
    assert_any_chunking_gives_the_same_bits(
        name, variant, Heads(9, 3, 64), "cpu", torch.float32, 700
    )


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("variant", "dtype", "heads"),
    [(variant, torch.float32, (16, 4, 128)) for variant in VARIANTS]
    + [
        ("causal", dtype, heads)
        for dtype in (torch.float32, torch.bfloat16)
        for heads in ((9, 3, 64), (16, 8, 128), (2, 1, 256))
    ],
    ids=str,
)
def test_triton_bits(variant, dtype, heads):
    assert_any_chunking_gives_the_same_bits("triton", variant, Heads(*heads), "cuda", dtype, 4400)


@pytest.mark.parametrize(
    ("variant", "dtype"),
    [
        slow_on_a_cpu("causal", torch.float32),
        ("all", torch.float32),
        slow_on_a_cpu("causal", torch.bfloat16),
    ],
    ids=str,
)
def test_a_shared_prefix_gives_the_same_bits(kernel_device, variant, dtype, plans):
    from batchgen_kernels.attention_work import Item

    on_gpu, span = kernel_device.type == "cuda", 512
    heads = Heads(12, 4, 128) if on_gpu else Heads(3, 1, 16)
    prefixes = [span + 320] * 4 + [span] * (40 if on_gpu else 1) + [64]  # one inside another
    inputs = sequences(
        [(1, p + 1 + 3 * i) for i, p in enumerate(prefixes)], heads, dtype, kernel_device
    )
    for (_, k, v), keys in zip(inputs, prefixes, strict=True):
        k[:keys], v[:keys] = inputs[0][1][:keys].clone(), inputs[0][2][:keys].clone()
    rule = rule_for(variant, heads, kernel_device)

    together = attend("triton", inputs, rule, shared_keys=prefixes)
    assert len(plans[0].shared) and Item(*plans[0].spans.T).resumes.any()
    exactly = torch.cat([exact(*x, rule) for x in inputs])
    assert distance(together, exactly) < (1e-6 if dtype == torch.float32 else 8e-3)
    if on_gpu:  # The interpreter's products do not sum as tensor cores do.
        assert torch.equal(together, attend("triton", inputs, rule))


@pytest.mark.parametrize(
    ("variant", "dtype"),
    [
        slow_on_a_cpu("causal", torch.float32),
        ("all", torch.float32),
        slow_on_a_cpu("causal", torch.bfloat16),
    ],
    ids=str,
)
def test_prompts_that_fill_blocks_together(kernel_device, variant, dtype, plans):
    from batchgen_kernels.attention_work import Item

    on_gpu, prefix = kernel_device.type == "cuda", 960  # Some tails cross into the next span.
    heads = Heads(12, 4, 128) if on_gpu else Heads(3, 1, 16)
    step = [(9, 969), (30, 1030), (5, 965), (1, 978), (12, 972), (2, 962)]
    step += [(70, 1038)] * 9 * on_gpu
    inputs = sequences(step, heads, dtype, kernel_device)
    for _, k, v in inputs:
        k[:prefix], v[:prefix] = inputs[0][1][:prefix].clone(), inputs[0][2][:prefix].clone()
    rule = rule_for(variant, heads, kernel_device)

    together = attend("triton", inputs, rule, shared_keys=[prefix] * len(step))
    blocks = Item(*plans[0].blocks.T)
    assert (blocks.end_tail - blocks.first_tail).sum() >= 3
    exactly = torch.cat([exact(*x, rule) for x in inputs])
    assert distance(together, exactly) < (1e-6 if dtype == torch.float32 else 8e-3)
    if on_gpu:
        assert torch.equal(together, attend("triton", inputs, rule))


@pytest.mark.gpu
@pytest.mark.parametrize("decoding", [0, 5])
def test_flash_and_triton_in_one_step(decoding):
    pytest.importorskip("flash_attn")
    step = [(1, 700)] * decoding + [(3000, 3300), (1, 40), (1200, 1200)]
    assert error("assisted", step, "causal", Heads(8, 2, 128), "cuda", torch.float16) < 1e-3


@pytest.mark.parametrize("slides", ["alone", "beside a full layer"])
def test_sharers_that_have_given_back_different_pages(kernel_device, plans, slides):
    heads, rule = Heads(2, 1, 32), Rule(0.2, window=180)
    step = [(1, n) for n in (460, 400, 390, 330, 325)] + [(9, 340)]
    inputs = sequences(step, heads, torch.float32, kernel_device)
    for _, k, v in inputs[1:]:
        k[:320], v[:320] = inputs[0][1][:320], inputs[0][2][:320]
    found = attend("triton", inputs, rule, shared_keys=[320] * len(step), slides=slides)
    assert plans[0].shared_count > 0
    assert distance(found, torch.cat([exact(*own, rule) for own in inputs])) < 1e-6


def test_the_scale_of_an_unwritten_token_may_be_nan(kernel_device):
    from batchgen_kernels.kv_cache import to_planes

    heads, rule = Heads(2, 1, 32), Rule(0.2)
    [(q, k, v)] = sequences([(3, 3)], heads, torch.float32, kernel_device)
    cache = q.new_zeros(2, 1, 1, 64, 32)
    cache[:, 0, 0, :3] = torch.stack([k, v])[:, :, 0]
    cache = to_planes(cache)
    cache[..., -61:] = math.nan
    backend = backend_class("triton")(heads, q.dtype, q.device)
    plan = plan_on(q.device, backend.plan(Batch.of([3], [3], [[0]]), 3))
    assert distance(backend.attend(q, *cache, plan, rule), exact(q, k, v, rule)) < 1e-6


def test_a_mask_of_ones_own(kernel_device, monkeypatch):
    """The first keys and the last few, as in StreamingLLM: the tiles between are wholly masked."""
    from batchgen_kernels import variants
    from custom_variants import ends_only

    monkeypatch.setattr(variants, "built_in", lambda *_: variants.Variant(ends_only, mask_arg=4))
    inputs = sequences([(1, 300), (7, 120)], Heads(2, 1, 32), torch.float32, kernel_device)
    wanted = [exact(*x, Rule(0.2), lambda key, behind: (key < 4) | (behind < 4)) for x in inputs]
    inputs[0][2][64:256] = math.nan  # A tile that is skipped cannot spoil the result.
    assert distance(attend("triton", inputs, Rule(0.2)), torch.cat(wanted)) < 1e-6
