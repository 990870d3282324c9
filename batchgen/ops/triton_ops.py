"""The operations as our fused Triton kernels."""

import torch

from batchgen.ops.contract import Angles, Linear, Norm, Operand, Ops
from batchgen.ops.torch_linear import LibraryLinear
from batchgen_kernels import linear, operands, rotary, rowwise, sampling, tiles


class TritonLinear(Linear):
    def __init__(self, weight: operands.Weight, bias: torch.Tensor | None) -> None:
        self.weight, self.bias, self.nbytes = weight, bias, weight.values.nbytes
        self._parts = tiles.segments(*weight.values.shape) if weight.pieces > 1 else 1

    def __call__(self, x: operands.Operand) -> torch.Tensor:
        return linear.linear(x, self.weight, self.bias)[0]

    def in_parts(self, x: operands.Operand) -> torch.Tensor:
        return linear.linear(x, self.weight, self.bias, self._parts)


def _pieces(layer: Linear) -> int:
    return layer.weight.pieces if isinstance(layer, TritonLinear) else 1


def _for(layer: Linear, operand: operands.Operand) -> Operand:
    return operand if isinstance(layer, TritonLinear) else operand.pieces[0]


class TritonOps(Ops):
    def __init__(self, dtype: torch.dtype, invariant: bool) -> None:
        self.dtype = dtype
        self.varies = None if invariant else "cuBLAS varies with it"

    def describe(self) -> str:
        if self.dtype == torch.float32:
            return "Triton, exact on tensor cores"
        return "cuBLAS" if self.varies else "Triton"

    def linear(self, weight: torch.Tensor, bias: torch.Tensor | None) -> Linear:
        if self.varies:
            return LibraryLinear(weight.to(self.dtype), bias)
        if self.dtype == torch.float32:
            return TritonLinear(operands.exact_weight(weight), bias)
        return TritonLinear(operands.Weight(weight.to(self.dtype), None, 1), bias)

    def activate(self, x: torch.Tensor, function: str, gated: bool, to: Linear) -> Operand:
        if function == "identity" and not gated and _pieces(to) == 1:
            return _for(to, operands.Operand(x[None], None))
        return _for(to, rowwise.activate(x, function, gated, _pieces(to)))

    def add_and_norm(
        self, update: torch.Tensor | None, stream: torch.Tensor, norm: Norm, to: Linear
    ) -> Operand:
        return _for(to, rowwise.add_and_norm(update, stream, *norm, _pieces(to)))

    def rotate_and_cache(
        self,
        qkv: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        slots: torch.Tensor,
        angles: Angles | None,
        norms: tuple[Norm, Norm] | None,
    ) -> torch.Tensor:
        weights = (norms[0].weight, norms[1].weight) if norms else (None, None)
        eps = norms[0].eps if norms else 0.0
        return rotary.rotate_and_cache(qkv, keys, values, slots, angles, weights, eps)

    def sample(
        self, logits: torch.Tensor, knobs: torch.Tensor, noise: torch.Tensor, filtered: bool
    ) -> torch.Tensor:
        return sampling.sample(logits, knobs, noise, filtered)
