"""Linear layers from PyTorch's libraries, and the search for a batch-invariant one on a CPU.

No other file calls PyTorch's private operators (`torch.ops`). They may change or go in any release,
so a kind of layer that needs them is used only after `usable_kinds` has seen it work.
"""

import functools
import logging
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F

from batchgen.ops.interface import Linear
from batchgen.ops.invariance import batch_sizes, noise, variation
from batchgen.protocol.errors import brief

log = logging.getLogger("batchgen")

_NO_USABLE_KIND = "PyTorch's linear layers depend on the batch on this CPU"
_CPU = torch.device("cpu")
# These libraries add terms one after another, so the error grows with their number. Sums of this
# many are more exact than BLAS's, and slower than uncut ones.
SHORT_SUM = 128
ANY_SUM = sys.maxsize


class LibraryLinear(Linear):
    """cuBLAS or the device's BLAS, which pick an order of summation for each batch size."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        self.weight, self.bias, self.nbytes = weight, bias, weight.nbytes

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return F.linear(x, self.weight, self.bias)

    def tensors(self) -> list[torch.Tensor]:
        return [self.weight]


class CpuLinear(Linear):
    """A layer with float32 products that is meant to sum in one order, whatever the batch."""

    library: str  # for the start-up line
    max_terms = ANY_SUM  # Longer sums are cut into parts.

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None, terms: int) -> None:
        self.nbytes, self._terms = 4 * weight.numel(), min(terms, self.max_terms)
        self._bias = None if bias is None else bias.float()

    @classmethod
    def of(
        cls, weight: torch.Tensor, bias: torch.Tensor | None, terms: int = ANY_SUM
    ) -> Self | None:
        """None if this kind cannot hold these weights exactly. `terms` lowers `max_terms`."""
        return cls(weight, bias, terms)


class FbgemmLinear(CpuLinear):
    """float16 weights, widened inside a float32 product.

    Decoding is bound by reading the weights, and this halves them.
    """

    library = "FBGEMM"
    max_terms = 1536

    def __init__(
        self, weight: torch.Tensor, bias: torch.Tensor | None, terms: int, scale: float = 1
    ) -> None:
        super().__init__(weight, bias, terms)
        self._scale, self.nbytes = scale, 2 * weight.numel()
        pack = torch.ops.quantized.linear_prepack_fp16
        self._parts = [pack(part, None) for part in _cut(weight, self._terms)]

    @classmethod
    def of(
        cls, weight: torch.Tensor, bias: torch.Tensor | None, terms: int = ANY_SUM
    ) -> Self | None:
        """None unless every weight is exact in float16, after one power-of-two scale."""
        lowest, highest = weight.aminmax()
        exponent = math.frexp(max(-float(lowest), float(highest)))[1] - 15
        if abs(exponent) > 60:
            return None
        scaled = weight.to(torch.float32, copy=True).mul_(2.0**-exponent)
        exact = all(torch.equal(part.half().float(), part) for part in scaled.split(512))
        return cls(scaled, bias, terms, 2.0**exponent) if exact else None

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        # FBGEMM's kernels for one or two leftover rows sum in another order, so pad.
        padded = _padded(x, -len(x) % 3)
        out = _summed(torch.ops.quantized.linear_dynamic_fp16, padded, self._parts)[: len(x)]
        out *= self._scale
        return (out if self._bias is None else out.add_(self._bias)).to(x.dtype)


class OneDnnLinear(CpuLinear):
    """float32 weights. Packing them fixes the order of summation."""

    library = "oneDNN"
    min_rows = 2  # With AVX-512, it sums a lone row in another order.

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None, terms: int) -> None:
        super().__init__(weight, bias, terms)
        pack = torch.ops.mkldnn._reorder_linear_weight
        self._parts = [pack(part, None) for part in _cut(weight.float(), self._terms)]

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        def product(x: torch.Tensor, weight: torch.Tensor) -> Any:
            return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, None, "none", [], "")

        padded = _padded(x, max(0, self.min_rows - len(x)))
        out = _summed(product, padded, self._parts)[: len(x)]
        return (out if self._bias is None else out.add_(self._bias)).to(x.dtype)


class ShortSumOneDnnLinear(OneDnnLinear):
    """A slower oneDNN layer that avoids its small-batch kernels and its splitting of long sums.

    With AVX-512, torch 2.16 splits sums of over 512 terms by the number of rows and threads.
    """

    library = "oneDNN in short sums"
    min_rows = 8
    max_terms = 512


class TiledLinear(CpuLinear):
    """The slow last resort: sixteen rows at a time, so that BLAS sees only one shape."""

    library = "BLAS"

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None, terms: int) -> None:
        super().__init__(weight, bias, terms)
        self.weight = weight.float()

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        tiles = _padded(x, -len(x) % 16).split(16)
        out = torch.cat([F.linear(tile, self.weight, self._bias) for tile in tiles])
        return out[: len(x)].to(x.dtype)


CPU_KINDS = (FbgemmLinear, OneDnnLinear, ShortSumOneDnnLinear, TiledLinear)  # the fastest first


@functools.cache
def usable_kinds() -> tuple[type[CpuLinear], ...]:
    """The kinds that this PyTorch has, and that pass on a small layer with many batch sizes."""
    weight, x = noise(260, 600, device=_CPU).split(130)
    usable = []
    for kind in CPU_KINDS:
        try:
            with torch.autocast("cpu", enabled=False):
                layer = kind.of(weight.bfloat16(), None)
                sizes = (1, 2, 16, *range(3, 124, 3))
                fault = variation(layer, [x], sizes) if layer else "cannot hold bfloat16"
        except (AttributeError, RuntimeError, TypeError) as error:
            fault = f"fails: {brief(error)}"
        if fault:
            log.debug("%s's linear layer %s", kind.library, fault)
        else:
            usable.append(kind)
    return tuple(usable)


class CpuLinearChooser:
    """Makes each layer of the fastest kind that passes a trial on that layer's own shape.

    Attributes:
        variance_reason: why some layer depends on the batch, if no kind passed for it.
        libraries: the libraries that run the layers made so far.
    """

    def __init__(self, short_sums: bool = False) -> None:
        self._kinds, self._terms = usable_kinds(), SHORT_SUM if short_sums else ANY_SUM
        self._passes: dict[tuple[type[CpuLinear], torch.Size, bool], bool] = {}
        self.variance_reason = None if self._kinds else _NO_USABLE_KIND
        self.libraries: set[str] = set()

    def linear(self, weight: torch.Tensor, bias: torch.Tensor | None) -> Linear:
        for kind in self._kinds:
            trial = (kind, weight.shape, bias is None)
            layer = kind.of(weight, bias, self._terms) if self._passes.get(trial, True) else None
            if layer is None:
                continue
            if trial not in self._passes and weight.any():  # Zeros would pass any trial.
                sizes = batch_sizes(weight.numel(), _CPU)
                x = noise(sizes[-1], weight.shape[1], device=_CPU)
                self._passes[trial] = variation(layer, [x], sizes) is None
            if self._passes.get(trial, True):
                self.libraries.add(kind.library)
                return layer
        self.variance_reason = self.variance_reason or (
            f"PyTorch's linear layers of {weight.shape[1]:,} inputs and {len(weight):,} outputs "
            "depend on the batch on this CPU"
        )
        self.libraries.add("BLAS")
        return LibraryLinear(weight, bias)


def _cut(weight: torch.Tensor, max_terms: int) -> list[torch.Tensor]:
    """Cut a layer's inputs into equal parts."""
    parts = weight.tensor_split(math.ceil(weight.shape[1] / max_terms), 1)
    return [part.contiguous() for part in parts]


def _summed(
    product: Callable[[torch.Tensor, Any], torch.Tensor], x: torch.Tensor, parts: Sequence[Any]
) -> torch.Tensor:
    """Multiply by each of the parts that `_cut` made, and add from left to right."""
    return functools.reduce(torch.Tensor.add_, map(product, x.tensor_split(len(parts), 1), parts))


def _padded(x: torch.Tensor, rows: int) -> torch.Tensor:
    """`x` in float32, and then `rows` rows of zeros."""
    return F.pad(x.float(), (0, 0, 0, rows)) if rows else x.float()
