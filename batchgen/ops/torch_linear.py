"""Linear layers from PyTorch's libraries, and a search for one that ignores the batch."""

import functools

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


@functools.cache
def invariant_cpu_linear() -> type[LibraryLinear] | None:
    """The fastest kind that gives a row the same bits in any batch on this CPU, by trying it."""
    generator = torch.Generator().manual_seed(0)
    x, weight = torch.randn(2, 200, 1100, generator=generator, dtype=torch.float32, device="cpu")
    for kind in (PackedLinear, TiledLinear):
        try:
            layer = kind(weight, None)
            whole = layer(x)
        except (AttributeError, RuntimeError):  # oneDNN's operators are private, and may be absent.
            continue
        if all(torch.equal(layer(x[-rows:]), whole[-rows:]) for rows in (1, 2, 3, 7, 16, 33, 100)):
            return kind
    return None
