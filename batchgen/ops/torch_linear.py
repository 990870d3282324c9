"""Linear layers from PyTorch's libraries, and a search for one that ignores the batch."""

import functools
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F

from batchgen.ops.contract import Linear


class LibraryLinear(Linear):
    """cuBLAS or the device's BLAS, which pick an order of summation for each batch size."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        self.weight, self.bias, self.nbytes = weight, bias, weight.nbytes

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return F.linear(x, self.weight, self.bias)


class PackedLinear(LibraryLinear):
    """oneDNN on a CPU, in float32. Packing the weights fixes the order of summation."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        weight = weight.float()
        super().__init__(weight, None if bias is None else bias.float())
        self.weight = torch.ops.mkldnn._reorder_linear_weight(weight, None)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        product = torch.ops.mkldnn._linear_pointwise
        out: torch.Tensor = product(x.float(), self.weight, self.bias, "none", [], "")
        return out.to(x.dtype)


class TiledLinear(LibraryLinear):
    """For a CPU without oneDNN: float32, sixteen rows at a time, so BLAS sees only one shape."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        super().__init__(weight.float(), None if bias is None else bias.float())

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        tiles = F.pad(x.float(), (0, 0, 0, -len(x) % 16)).split(16)
        out = torch.cat([F.linear(tile, self.weight, self.bias) for tile in tiles])
        return out[: len(x)].to(x.dtype)


class HalfLinear(Linear):
    """FBGEMM on a CPU: float16 weights, widened inside a float32 product.

    Decoding is bound by reading the weights, and this halves them.
    """

    def __init__(self, halves: torch.Tensor, scale: float, bias: torch.Tensor | None) -> None:
        # It adds terms one after another, so its error grows with their number. Cut long sums.
        parts = halves.tensor_split(math.ceil(halves.shape[1] / 1536), 1)
        self._packed = [
            torch.ops.quantized.linear_prepack_fp16(p.contiguous(), None) for p in parts
        ]
        self._scale, self._bias, self.nbytes = scale, bias, 2 * halves.numel()

    @classmethod
    def of(cls, weight: torch.Tensor, bias: torch.Tensor | None) -> "HalfLinear | None":
        """None unless every weight is exact in float16, after one power-of-two scale."""
        least, most = weight.aminmax()
        exponent = math.frexp(max(-float(least), float(most)))[1] - 15
        if abs(exponent) > 60:
            return None
        scaled = weight.to(torch.float32, copy=True).mul_(2.0**-exponent)
        exact = all(torch.equal(part.half().float(), part) for part in scaled.split(512))
        return cls(scaled, 2.0**exponent, bias) if exact else None

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        rows = len(x)  # Its kernels for one or two rows sum in another order, so leave none over.
        padded = F.pad(x.float(), (0, 0, 0, -rows % 3)) if rows % 3 else x.float()
        parts = padded.tensor_split(len(self._packed), 1)
        products = map(torch.ops.quantized.linear_dynamic_fp16, parts, self._packed)
        out: torch.Tensor = functools.reduce(torch.Tensor.add_, products)[:rows]
        out *= self._scale
        return (out if self._bias is None else out.add_(self._bias)).to(x.dtype)


Maker = Callable[[torch.Tensor, torch.Tensor | None], Linear]


@functools.cache
def invariant_cpu_linear() -> Maker | None:
    """The fastest kinds that give a row the same bits in any batch on this CPU, by trying them."""
    general = next((kind for kind in (PackedLinear, TiledLinear) if _is_invariant(kind)), None)
    if general is None or not _is_invariant(HalfLinear.of):
        return general
    return lambda weight, bias: HalfLinear.of(weight, bias) or general(weight, bias)


def _is_invariant(make: Callable[[torch.Tensor, None], Linear | None]) -> bool:
    generator = torch.Generator().manual_seed(0)
    x, weight = torch.randn(2, 130, 600, generator=generator, dtype=torch.float32, device="cpu")
    try:
        with torch.autocast("cpu", enabled=False):
            layer = make(weight.bfloat16(), None)
            if layer is None:
                return False
            whole = layer(x)
            return all(
                torch.equal(layer(x[-n:]), whole[-n:]) for n in (1, 2, *range(3, 124, 3), 16)
            )
    except (AttributeError, RuntimeError):  # These operators are private, and may be absent.
        return False
