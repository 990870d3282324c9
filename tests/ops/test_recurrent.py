"""Recurrent layers against transformers' own, and the same bits however a sequence is cut."""

import copy
import functools
import random

import pytest
import torch
from torch.overrides import TorchFunctionMode
from transformers import NemotronHConfig, Qwen3_5TextConfig
from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHMamba2Mixer
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet

from batchgen.ops import recurrent
from batchgen.ops.cpu_ops import CpuOps
from batchgen.ops.recurrent import RecurrentLayer, RecurrentShape
from remote_kernels import needs_kernels

# Padding rows hold NaN and worse, which NumPy remarks on in the interpreter.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

SMALL = [RecurrentShape("gated_delta", 1, 2, 24, 12, 4), RecurrentShape("mamba2", 2, 2, 16, 6, 3)]
PUBLISHED = [
    RecurrentShape("gated_delta", 16, 32, 128, 128, 4),  # Qwen3.5-9B
    RecurrentShape("mamba2", 8, 64, 128, 64, 4),  # Nemotron 3 Nano
]


def slow(value):
    return pytest.param(value, marks=pytest.mark.slow)


def each(shapes):
    return pytest.mark.parametrize("shape", shapes, ids=lambda shape: shape.rule)


class Float64(TorchFunctionMode):
    """Wherever transformers asks for float32, it gets float64."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.float:
            return args[0].double()
        args = [torch.float64 if arg is torch.float32 else arg for arg in args]
        return function(*args, **kwargs or {})


class Columns(torch.nn.Module):
    """In place of a projection, so that both sides start from the same numbers."""

    def __init__(self, start, count):
        super().__init__()
        self.start, self.count = start, count

    def forward(self, x):
        return x.narrow(-1, self.start, self.count)


def their_module(shape):
    _, key_heads, heads, key_size, value_size, width = shape
    if shape.delta:
        config = Qwen3_5TextConfig(
            hidden_size=8, num_hidden_layers=1, linear_num_key_heads=key_heads,
            linear_num_value_heads=heads, linear_key_head_dim=key_size,
            linear_value_head_dim=value_size, linear_conv_kernel_dim=width,
        )  # fmt: skip
        module, start = Qwen3_5GatedDeltaNet(config, 0), 0
        for name in ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"):
            count = getattr(module, name).out_features
            setattr(module, name, Columns(start, count))
            start += count
    else:
        config = NemotronHConfig(
            hidden_size=8, n_groups=key_heads, mamba_num_heads=heads, ssm_state_size=key_size,
            mamba_head_dim=value_size, conv_kernel=width,
        )  # fmt: skip
        module = NemotronHMamba2Mixer(config, 0)
        module.in_proj, module.time_step_limit = torch.nn.Identity(), (0.001, 0.5)
    module.out_proj = torch.nn.Identity()
    return module.eval().requires_grad_(False)


class Case:
    """One random layer, as theirs and as ours. Its heads remember for 3 to 1,000 tokens."""

    def __init__(self, shape, device):
        torch.manual_seed(0)
        self.shape, self.device, self.module = shape, device, their_module(shape)
        for parameter in self.module.parameters():
            parameter.normal_(0, 0.5)
        self.module.dt_bias.copy_(torch.linspace(-7, -1, shape.value_heads))
        module = self.module.to(device)
        self.layer = RecurrentLayer.of(
            shape, conv_weight=module.conv1d.weight, conv_bias=module.conv1d.bias,
            a_log=module.A_log, dt_bias=module.dt_bias, skip=getattr(module, "D", None),
            norm_weight=module.norm.weight, eps=module.norm.variance_epsilon,
            time_step_limits=getattr(module, "time_step_limit", (0, torch.inf)),
        )  # fmt: skip

    def inputs(self, tokens, dtype=torch.float32):
        return torch.randn(tokens, self.shape.projected).to(self.device, dtype)

    def states(self, count):
        return torch.full((count, self.shape.state_size), torch.nan, device=self.device)

    def exact(self, x):
        with Float64():
            return copy.deepcopy(self.module).double()(x.double()[None])[0]

    def step(self, recur, states, work):
        """Outputs of chunks among padding: (inputs, source, destination[, drafts, rejected])."""
        padding = torch.full_like(work[0][0][:1], torch.nan)
        rows, first = [[0] * 6], 0
        for x, *fields in work:
            rows.append([first, len(x), *fields, 0, 0][:6])
            first += len(x)
        x = torch.cat([x for x, *_ in work] + [padding])
        out = recur(x, self.layer, states, torch.tensor(rows, dtype=torch.int32, device=x.device))
        return out[:-1].split([len(x) for x, *_ in work])

    def whole(self, recur, x):
        return self.step(recur, self.states(1), [(x, -1, 0)])[0]

    def in_pieces(self, recur, sequences, sizes):
        """Cut the sequences at random, and run them together, with states that sometimes move."""
        rng, states = random.Random(0), self.states(2 * len(sequences))
        left, slots = dict(enumerate(sequences)), {}
        outputs = [[] for _ in sequences]
        while left:
            order, work = rng.sample(sorted(left), len(left)), []
            for i in order:
                size, source, slots[i] = (
                    rng.choice(sizes),
                    slots.get(i, -1),
                    2 * i + rng.randrange(2),
                )
                work.append((left[i][:size], source, slots[i]))
                left[i] = left[i][size:]
            for i, out in zip(order, self.step(recur, states, work), strict=True):
                outputs[i].append(out)
            left = {i: x for i, x in left.items() if len(x)}
        return [torch.cat(parts) for parts in outputs]

    def with_drafts(self, recur, sequences, sizes):
        """Chunks end in up to three drafts, of which some last ones are noise and are rejected."""
        rng, states = random.Random(0), self.states(2 * len(sequences))
        left, slots, rejected = dict(enumerate(sequences)), {}, {}
        outputs = [[] for _ in sequences]
        while left:
            work, kept = [], {}
            for i, x in left.items():
                right, wrong = x[: rng.choice(sizes)], self.inputs(rng.randrange(4), x.dtype)
                drafts = len(wrong) + rng.randrange(min(len(right), 4 - len(wrong)))
                source = slots.get(i, -1)
                slots[i] = (
                    source if source >= 0 and rng.random() < 0.7 else 2 * i + rng.randrange(2)
                )
                work.append(
                    (torch.cat([right, wrong]), source, slots[i], drafts, rejected.get(i, 0))
                )
                kept[i], rejected[i] = len(right), len(wrong)
            for i, out in zip(kept, self.step(recur, states, work), strict=True):
                outputs[i].append(out[: kept[i]])
            left = {i: x[kept[i] :] for i, x in left.items() if len(x) > kept[i]}
        return [torch.cat(parts) for parts in outputs]


def error(found, exact):
    return float((found.double() - exact).norm() / exact.norm())


def kernels(pieces=1):
    from batchgen.ops import recurrent_triton

    def recur(x, layer, states, chunks):
        out = recurrent_triton.recur(x, layer, states, chunks, pieces)
        if pieces == 1:
            return out.pieces[0]
        return out.pieces.double().sum(0) * (1 if out.scale is None else out.scale[:, None])

    return recur


@pytest.fixture(params=["torch", "triton", pytest.param("c", marks=needs_kernels)])
def implementation(request, kernel_device):
    if request.param == "torch":
        return recurrent.recur, torch.device("cpu")
    if request.param == "c":
        return functools.partial(CpuOps(torch.float32).recur, to=None), torch.device("cpu")
    return kernels(), kernel_device


@each(SMALL)
def test_matches_transformers(implementation, shape):
    recur, device = implementation
    case = Case(shape, device)
    x = case.inputs(18)
    assert error(case.whole(recur, x), case.exact(x)) < 3e-7


@each(SMALL)
@pytest.mark.parametrize("dtype", [torch.float32, slow(torch.float16)], ids=str)
def test_bits_do_not_depend_on_chunks_or_batch(implementation, shape, dtype):
    recur, device = implementation
    case = Case(shape, device)
    sequences = [case.inputs(tokens, dtype) for tokens in (7, 3)]
    for x, found in zip(sequences, case.in_pieces(recur, sequences, [1, 2, 5]), strict=True):
        assert torch.equal(found, case.whole(recur, x))


@each(SMALL)
def test_decoding_writes_the_matrices_only_now_and_then(kernel_device, shape):
    case, recur = Case(shape, kernel_device), kernels()
    x, states = case.inputs(10), case.states(2)
    found, changes = [*case.step(recur, states, [(x[:1], -1, 0)])], []
    for token in x[1:7].split(1):
        before = states[0, : shape.window_start].clone()
        found += case.step(recur, states, [(token, 0, 0)])
        changes.append(not torch.equal(states[0, : shape.window_start], before))
    assert changes == [False, False, False, True, False, False]
    found += case.step(recur, states, [(x[7:9], 0, 1)])  # with two updates pending
    found += case.step(recur, states, [(x[9:], 1, 1)])
    assert torch.equal(torch.cat(found), case.whole(recur, x))


@each([SMALL[0], slow(SMALL[1])])
@pytest.mark.parametrize("dtype, tokens", [(torch.float32, 10), (torch.bfloat16, 20)], ids=str)
def test_rejected_drafts_leave_no_trace(kernel_device, shape, dtype, tokens):
    case = Case(shape, kernel_device)
    x = case.inputs(tokens, dtype)
    (found,) = case.with_drafts(kernels(), [x], [1, 1, 2, tokens // 4])
    assert torch.equal(found, case.whole(kernels(), x))


@each(SMALL)
def test_chunks_share_a_source_and_leave_it_alone(implementation, shape):
    recur, device = implementation
    case = Case(shape, device)
    prefix, endings, states = case.inputs(2), [case.inputs(1), case.inputs(4)], case.states(4)
    case.step(recur, states, [(prefix, -1, 1)])
    before = states[:2].clone()
    found = case.step(recur, states, [(x, 1, 2 + i) for i, x in enumerate(endings)])
    assert torch.equal(states[:2].view(torch.int32), before.view(torch.int32))
    for x, out in zip(endings, found, strict=True):
        assert torch.equal(out, case.whole(recur, torch.cat([prefix, x]))[2:])


@each(PUBLISHED)
def test_bits_do_not_depend_on_threads(shape):
    case, before = Case(shape, "cpu"), torch.get_num_threads()
    sequences = [case.inputs(tokens) for tokens in (7, 3)]
    try:
        torch.set_num_threads(1)
        alone = [case.whole(recurrent.recur, x) for x in sequences]
        torch.set_num_threads(3)
        together = case.in_pieces(recurrent.recur, sequences, [1, 3])
    finally:
        torch.set_num_threads(before)
    assert torch.equal(torch.cat(alone), torch.cat(together))


def check_long_sequence(case, recur):
    x = case.inputs(8192)
    exact = case.exact(x)[-192:]
    with torch.backends.cudnn.flags(allow_tf32=False):
        theirs = error(case.module(x[None])[0, -192:], exact)
    ours = error(case.whole(recur, x)[-192:], exact)
    print(f"{case.shape.rule}: error {ours:.2e}, transformers' {theirs:.2e}")
    assert ours <= theirs


@pytest.mark.slow
@each([shape._replace(key_heads=1, value_heads=4, value_size=16) for shape in PUBLISHED])
def test_as_near_to_float64_as_transformers_after_8000_tokens(shape):
    check_long_sequence(Case(shape, "cpu"), recurrent.recur)


@each(SMALL)
@pytest.mark.parametrize("pieces", [2, slow(3)])
def test_the_output_comes_in_pieces(kernel_device, shape, pieces):
    case = Case(shape, kernel_device)
    x = case.inputs(2)
    assert error(case.whole(kernels(pieces=pieces), x), case.exact(x)) < 3e-7


@each(SMALL)
def test_bfloat16_goes_in_tiles_wherever_its_chunks_end(kernel_device, shape):
    case, recur = Case(shape, kernel_device), kernels()
    x, states = case.inputs(35, torch.bfloat16), case.states(2)
    whole = case.whole(recur, x)
    assert error(whole, case.exact(x)) < 0.02  # The interpreter rounds bfloat16 towards zero.

    found, changes = [*case.step(recur, states, [(x[:14], -1, 0)])], []
    for token in x[14:17].split(1):
        before = states[0, : shape.window_start].view(torch.int32).clone()
        found += case.step(recur, states, [(token, 0, 0)])
        changes.append(not torch.equal(states[0, : shape.window_start].view(torch.int32), before))
    assert changes == [False, True, False]
    found += case.step(recur, states, [(x[17:19], 0, 1)])
    found += case.step(recur, states, [(x[19:], 1, 1)])
    assert torch.equal(torch.cat(found), whole)


@pytest.mark.gpu
@each(PUBLISHED)
def test_published_shapes_after_8000_tokens(shape):
    check_long_sequence(Case(shape._replace(key_heads=1, value_heads=8), "cuda"), kernels())


@pytest.mark.gpu
@each(PUBLISHED)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_published_shapes_in_crowded_steps(shape, dtype):
    case, sizes = Case(shape, "cuda"), [1, 1, 1, 2, 3, 4, 17, 200]
    sequences = [case.inputs(300 if i < 20 else 5, dtype) for i in range(600)]
    alone = torch.cat([case.whole(kernels(), x) for x in sequences])
    assert torch.equal(torch.cat(case.in_pieces(kernels(), sequences, sizes)), alone)
    assert torch.equal(torch.cat(case.with_drafts(kernels(), sequences, sizes)), alone)
    assert error(alone[:300], case.exact(sequences[0])) < 0.01


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_graph_replays_with_other_chunks(dtype):
    case, recur = Case(PUBLISHED[0], "cuda"), kernels()
    x, states = case.inputs(64, dtype), case.states(2)
    chunks = torch.zeros(3, 6, dtype=torch.int32, device="cuda")
    recur(x, case.layer, states, chunks)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = recur(x, case.layer, states, chunks)
    chunks[:2, :4] = torch.tensor([[0, 1, -1, 1], [1, 50, -1, 0]])
    graph.replay()
    assert torch.equal(out[:51], recur(x, case.layer, case.states(2), chunks)[:51])


def test_a_sigmoid_gate(implementation):
    recur, device = implementation
    case = Case(SMALL[0], device)
    qwen4 = pytest.importorskip("transformers.models.qwen4.modeling_qwen4")
    sizes = case.shape.value_size, case.layer.eps
    norm = qwen4.Qwen4TextRMSNormGated(*sizes, activation="sigmoid").requires_grad_(False)
    norm.weight, case.module.norm = case.module.norm.weight, norm
    case.layer = case.layer._replace(sigmoid_gate=True)
    x = case.inputs(6)
    assert error(case.whole(recur, x), case.exact(x)) < 3e-7
