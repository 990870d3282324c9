"""The CPU's linear layers, and the choice among them."""

import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import batchgen
from batchgen.ops import torch_linear
from batchgen.ops.torch_linear import (
    CPU_KINDS,
    CpuLinearChooser,
    FbgemmLinear,
    OneDnnLinear,
    ShortSumOneDnnLinear,
    TiledLinear,
    usable_kinds,
)
from batchgen.platforms.cpu import using_threads
from harness import distance

INSTRUCTIONS = torch.backends.cpu.get_cpu_capability()
IS_X86 = INSTRUCTIONS.startswith("AVX")


def operands(rows, outputs, inputs):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(rows, inputs, generator=generator)
    return x, 0.02 * torch.randn(outputs, inputs, generator=generator)


def onednn_varies():
    """With AVX-512, torch 2.16's oneDNN orders a sum of over 512 terms by the batch."""
    if INSTRUCTIONS != "AVX512" or torch.__version__ < "2.14":
        return False
    x, weight = operands(90, 200, 600)
    with using_threads(1):
        layer = OneDnnLinear.of(weight, None)
        return not torch.equal(layer(x[:2]), layer(x)[:2])


@pytest.fixture
def probed_afresh():
    usable_kinds.cache_clear()
    yield
    usable_kinds.cache_clear()


@pytest.mark.parametrize("inputs", [600, 1100, 3072, 4100])
@pytest.mark.parametrize("kind", CPU_KINDS)
def test_every_kind_is_exact_and_ignores_the_batch(kind, inputs, record_property):
    record_property("instructions", INSTRUCTIONS)
    if not IS_X86 and kind not in usable_kinds():
        pytest.skip(f"{kind.library} is not used with {INSTRUCTIONS}")
    x, weight = operands(90, 200, inputs)
    weight, bias = weight.half(), x[0, :200]
    layer = kind.of(weight, bias)
    whole = layer(x)
    assert distance(whole, F.linear(x.double(), weight.double(), bias.double())) < 2e-6
    differing = [n for n in (*range(1, 10), 33, 64) if not torch.equal(layer(x[-n:]), whole[-n:])]
    if kind is OneDnnLinear and onednn_varies():
        assert kind not in usable_kinds()
    else:
        assert differing == [], INSTRUCTIONS

    x[:, 5::509] *= 1e4
    assert distance(layer(x), F.linear(x.double(), weight.double(), bias.double())) < 1e-6


@pytest.mark.skipif(not IS_X86, reason="FBGEMM and oneDNN's packing are for x86")
def test_short_sums_are_more_exact_and_ignore_the_batch():
    x, weight = operands(90, 200, 1536)
    weight = weight.half()
    exact = F.linear(x.double(), weight.double())
    short, usual = (CpuLinearChooser(cut).linear(weight, None) for cut in (True, False))
    assert distance(short(x), exact) < 0.5 * distance(usual(x), exact)
    assert all(torch.equal(short(x[-n:]), short(x)[-n:]) for n in range(1, 10))


@pytest.mark.skipif(not IS_X86, reason="FBGEMM and oneDNN's packing are for x86")
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("shape", [(768, 3072), (3072, 768), (16, 4100), (600, 16)], ids=str)
def test_the_fastest_kinds_are_chosen(shape, threads):
    """A release of PyTorch that fails their trial would make CPUs several times slower."""
    _, weight = operands(1, *shape)
    with using_threads(threads):
        chooser = CpuLinearChooser()
        kinds = [type(chooser.linear(stored, None)) for stored in (weight.half(), weight)]
    for_float32 = ShortSumOneDnnLinear if onednn_varies() else OneDnnLinear
    assert kinds == [FbgemmLinear, for_float32], INSTRUCTIONS
    assert chooser.variance_reason is None


def test_no_weight_is_rounded():
    _, weight = operands(1, 40, 64)
    wide = (weight * torch.logspace(-8, 0, 64)).bfloat16()
    for stored in (weight, weight.half(), weight.bfloat16(), wide, wide * 2.0**-20, weight * 0):
        assert torch.equal(CpuLinearChooser().linear(stored, None)(torch.eye(64)), stored.float().T)


@pytest.mark.skipif(not IS_X86, reason="oneDNN's packing is for x86")
@pytest.mark.parametrize("when", ["a lone row", "several threads"])
def test_a_shape_that_fails_gets_the_next_kind(monkeypatch, probed_afresh, when):
    """As oneDNN does with AVX-512 if a lone row is not padded: only long sums go wrong."""
    true_call = OneDnnLinear.__call__

    def call(self, x):
        odd = len(x) == 1 if when == "a lone row" else torch.get_num_threads() > 1
        strays = odd and type(self) is OneDnnLinear and x.shape[1] > 1024
        return true_call(self, x) * (1 + 2**-22 * strays)

    monkeypatch.setattr(OneDnnLinear, "max_terms", 512)  # Only the planted fault may show.
    chooser = CpuLinearChooser()
    monkeypatch.setattr(OneDnnLinear, "__call__", call)
    short, long = (operands(1, 64, inputs)[1] for inputs in (1024, 1025))
    with using_threads(2):
        assert type(chooser.linear(short, None)) is OneDnnLinear
        assert type(chooser.linear(long, None)) is ShortSumOneDnnLinear
    assert chooser.variance_reason is None


@pytest.mark.parametrize("error", [AttributeError, RuntimeError, TypeError])
def test_private_operators_may_go(monkeypatch, probed_afresh, error):
    class Gone:
        def __getattr__(self, name):
            raise error(name)

    monkeypatch.setattr(torch.ops, "mkldnn", Gone())
    monkeypatch.setattr(torch.ops, "quantized", Gone())
    with using_threads(1):
        chooser = CpuLinearChooser()
        assert type(chooser.linear(operands(1, 40, 64)[1], None)) is TiledLinear
    assert (chooser.variance_reason, chooser.libraries) == (None, {"BLAS"})


def test_private_operators_are_in_one_file():
    sources = Path(batchgen.__file__).parent.rglob("*.py")
    users = [path for path in sources if re.search(r"torch\.(ops\.|_[a-zA-Z])", path.read_text())]
    assert users == [Path(torch_linear.__file__)]
