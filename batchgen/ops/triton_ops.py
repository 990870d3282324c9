"""The operations as our fused Triton kernels."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from batchgen.ops import recurrent_triton
from batchgen.ops.checked_cublas import CheckedCublas
from batchgen.ops.interface import (
    QUERY_BLOCK,
    Angles,
    CacheScales,
    Experts,
    HeadNorms,
    HostTable,
    Linear,
    Norm,
    Operand,
    Ops,
    Packed,
    Routing,
    Share,
    Stack,
)
from batchgen.ops.quantized import Matrix, Quantized, with_rows
from batchgen.ops.recurrent import MAX_PENDING_UPDATES, RecurrentLayer
from batchgen.ops.torch_linear import LibraryLinear
from batchgen_kernels import (
    bidirectional,
    experts,
    fp8,
    head_linear,
    kv_cache,
    launch,
    linear,
    logprobs,
    operands,
    packing,
    rotary,
    rowwise,
    sampling,
)
from batchgen_kernels import streams as stream_kernels
from batchgen_kernels.host_table import MappedTable


class TritonLinear(Linear):
    def __init__(
        self,
        weight: operands.Weight,
        bias: torch.Tensor | None,
        invariant: bool,
        cublas: CheckedCublas,
    ) -> None:
        self.weight, self.bias, self._invariant, self._cublas = weight, bias, invariant, cublas
        self.nbytes = sum(tensor.nbytes for tensor in self.tensors())

    def __call__(self, x: operands.Operand) -> torch.Tensor:
        if (out := self._cublas.linear(x, self.weight, self.bias)) is not None:
            return out
        return linear.linear(x, self.weight, self.bias, invariant=self._invariant)[0]

    def in_parts(self, x: operands.Operand) -> torch.Tensor:
        pieces, rows, inputs = x.pieces.shape
        weight = self.weight
        outputs = weight.whole_outputs or weight.outputs
        if weight.packing and not self._invariant:
            parts = launch.decoding_segments(rows, outputs, inputs, weight.packing.terms)
        else:
            parts = launch.segments(outputs, inputs) if pieces > 1 else 1
        if parts == 1:
            return self(x)[None]
        return linear.linear(x, weight, self.bias, parts, self._invariant)

    def tensors(self) -> list[torch.Tensor]:
        return self.weight.tensors()


class TritonHeadLinear(Linear):
    def __init__(self, weight: operands.Weight, heads: int) -> None:
        self._weight, self._heads = weight, heads
        self.nbytes = weight.values.nbytes

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        operand = _cut(x.view(len(x) * self._heads, -1), self._weight.pieces)
        return head_linear.head_linear(operand, self._weight, self._heads)

    def tensors(self) -> list[torch.Tensor]:
        return self._weight.tensors()


class TritonExperts(Experts):
    def __init__(
        self,
        layers: list[tuple[operands.Weight, torch.Tensor | None]],
        routing: Routing,
        activation: str,
        gated: bool,
        invariant: bool,
        share: Share | None,
    ) -> None:
        self._layers, self._routing, self._invariant = layers, routing, invariant
        self._activation, self._gated, self._share = activation, gated, share
        self.nbytes = sum(tensor.nbytes for tensor in self.tensors())

    def tensors(self) -> list[torch.Tensor]:
        return [tensor for weight, _ in self._layers for tensor in weight.tensors()]

    def __call__(
        self,
        x: torch.Tensor,
        router_logits: torch.Tensor,
        shared: torch.Tensor | None = None,
        is_real: torch.Tensor | None = None,
    ) -> torch.Tensor:
        gate_up, down = self._layers
        spare_rows = 0 if shared is None else len(x)
        routes = experts.route(router_logits, *self._routing[1:], is_real=is_real)
        if share := self._share:
            routes = routes.of_experts(share.first, share.held)
        operand = _cut(x, gate_up[0].pieces)
        grouped_linear = partial(experts.grouped_linear, invariant=self._invariant)
        inner = grouped_linear(operand, *gate_up, routes, apply_shares=False)
        operand = rowwise.activate(inner, self._activation, self._gated, down[0].pieces)
        out = grouped_linear(operand, *down, routes, True, spare_rows).view(-1, *x.shape)
        if shared is not None:
            out[-1] = shared
        return out


def _cut(x: torch.Tensor, pieces: operands.Pieces) -> operands.Operand:
    if pieces == 1:
        return operands.Operand(x[None], None, x.dtype)
    return rowwise.activate(x, "identity", False, pieces)


def _pieces(layer: Linear | None) -> operands.Pieces:
    return layer.weight.pieces if isinstance(layer, TritonLinear) else 1


def _16_bit_pieces(layer: Linear | None) -> int:
    """For a kernel that cannot write FP8. `_for` then quantises what it wrote."""
    pieces = _pieces(layer)
    return 1 if isinstance(pieces, str) else pieces


def _for(layer: Linear | None, operand: operands.Operand) -> Operand:
    if not isinstance(layer, TritonLinear):
        return operand.pieces[0]
    is_unquantised = isinstance(layer.weight.pieces, str) and operand.scale is None
    return _cut(operand.pieces[0], layer.weight.pieces) if is_unquantised else operand


class TritonOps(Ops):
    def __init__(self, dtype: torch.dtype, invariant: bool, fp8_activations: bool = False) -> None:
        self.dtype, self.fp8_activations = dtype, fp8_activations
        self.variance_reason = None if invariant else "cuBLAS's results depend on the batch"
        self._has_packed_weights = False
        self._cublas = CheckedCublas()

    def describe(self) -> str:
        if self.dtype == torch.float32:
            return "Triton, exact on tensor cores"
        if self.batch_invariant:
            return "Triton"
        return "Triton where quantised, and cuBLAS" if self._has_packed_weights else "cuBLAS"

    def linear(
        self, weight: Matrix, bias: torch.Tensor | None, share: Share | None = None
    ) -> Linear:
        if not self.batch_invariant and not isinstance(weight, Quantized):
            return LibraryLinear(weight.to(self.dtype), bias)
        return TritonLinear(self._held(weight, share), bias, self.batch_invariant, self._cublas)

    def head_linear(self, weight: torch.Tensor, share: Share | None = None) -> Linear:
        return TritonHeadLinear(self._held(weight.flatten(0, 1).contiguous(), share), len(weight))

    def experts(
        self,
        gate_up: Stack,
        down: Stack,
        routing: Routing,
        activation: str,
        share: Share | None = None,
    ) -> Experts:
        layers = [(self._held(weight, share), bias) for weight, bias in (gate_up, down)]
        gated = gate_up.weight.shape[1] != down.weight.shape[2]
        return TritonExperts(layers, routing, activation, gated, self.batch_invariant, share)

    def _held(self, weight: Matrix, share: Share | None) -> operands.Weight:
        if share is None:
            return self._in_form(weight, bool)
        held = self._in_form(weight, share.everywhere)
        return held._replace(whole_outputs=held.outputs * share.whole // share.held)

    def _in_form(self, weight: Matrix, everywhere: Callable[[bool], bool]) -> operands.Weight:
        """Experts' weights have a dimension in front, and come to lie one after another."""
        self._has_packed_weights |= isinstance(weight, Quantized)
        if self.fp8_activations and isinstance(weight, Quantized) and weight.kind == "fp8":
            return fp8.fp8_weight(weight.codes, weight.scales, weight.row_scales)
        weight = with_rows(weight, lambda x: x.flatten(0, -2))
        if isinstance(weight, Quantized):
            pieces = 2 if self.dtype == torch.float32 else 1
            return packing.packed_weight(**vars(weight), pieces=pieces, everywhere=everywhere)
        if self.dtype == torch.float32:
            return operands.exact_weight(weight, everywhere)
        return operands.Weight(weight.to(self.dtype), None, 1)

    def activate(self, x: torch.Tensor, function: str, gated: bool, to: Linear | None) -> Operand:
        return _for(to, rowwise.activate(x, function, gated, _pieces(to)))

    def operand(self, x: torch.Tensor, to: Linear | None) -> Operand:
        return _for(to, _cut(x, _pieces(to)))

    def operands(self, x: torch.Tensor, to: Sequence[Linear]) -> list[Operand]:
        forms = {pieces: _cut(x, pieces) for pieces in set(map(_pieces, to))}
        return [_for(layer, forms[_pieces(layer)]) for layer in to]

    def sigmoid_gate(self, x: torch.Tensor, gate: torch.Tensor, to: Linear | None) -> Operand:
        return _for(to, rowwise.sigmoid_gate(x, gate, _pieces(to)))

    def add_and_norm(
        self,
        update: torch.Tensor | None,
        residual: torch.Tensor,
        norm: Norm | None,
        to: Linear | None,
        update_norm: Norm | None = None,
        factor: float | None = None,
    ) -> Operand:
        operand = rowwise.add_and_norm(update, residual, update_norm, factor, norm, _pieces(to))
        return _for(to, operand)

    def add_to_streams(
        self,
        update: tuple[torch.Tensor, torch.Tensor] | None,
        streams: torch.Tensor,
        norm: Norm,
        to: Linear | None,
    ) -> Operand:
        weight, eps, pieces = norm.weight, norm.eps, _16_bit_pieces(to)
        return _for(to, stream_kernels.add_to_streams(update, streams, weight, eps, pieces))

    def split_gates(
        self, parts: torch.Tensor, rank: int, shares: int, to: Linear | None
    ) -> tuple[Operand, torch.Tensor]:
        narrow, own = stream_kernels.split_gates(
            parts, rank, shares, self.dtype, _16_bit_pieces(to)
        )
        return _for(to, narrow), own

    def mix_streams(
        self, streams: torch.Tensor, norm: Norm, gates: torch.Tensor, to: Linear | None
    ) -> Operand:
        weight, eps = norm.weight, norm.eps
        return _for(to, stream_kernels.mix_streams(streams, gates, weight, eps, _pieces(to)))

    def host_table(self, table: torch.Tensor, device: torch.device) -> HostTable:
        return MappedTable(table, device)

    def rotate_and_cache(
        self,
        qkv: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        slots: torch.Tensor | None,
        angles: Angles | None,
        norms: HeadNorms | None,
        cache_scales: CacheScales | None = None,
    ) -> torch.Tensor:
        return rotary.rotate_and_cache(qkv, keys, values, slots, angles, norms, cache_scales)

    def rotate_and_cache_latent(
        self,
        q: torch.Tensor,
        key: torch.Tensor,
        cache: torch.Tensor,
        slots: torch.Tensor,
        angles: Angles,
        norm: Norm,
    ) -> torch.Tensor:
        return rotary.rotate_and_cache_latent(q, key, cache, slots, angles, norm.weight, norm.eps)

    def attend_bidirectional(
        self,
        qkv: torch.Tensor,
        packed: Packed,
        angles: Angles | None,
        window: int | None,
        bias: torch.Tensor | None,
    ) -> torch.Tensor:
        return bidirectional.attention(qkv, packed.blocks, QUERY_BLOCK, angles, window, bias)

    @property
    def max_undone_drafts(self) -> int:
        return MAX_PENDING_UPDATES

    def recur(
        self,
        x: torch.Tensor,
        layer: RecurrentLayer,
        states: torch.Tensor,
        chunks: torch.Tensor,
        to: Linear | None,
    ) -> Operand:
        return _for(to, recurrent_triton.recur(x, layer, states, chunks, _pieces(to)))

    def copy_pages(self, caches: torch.Tensor, pairs: torch.Tensor) -> None:
        kv_cache.copy_pages(caches, pairs)

    def logprobs(
        self, logits: torch.Tensor, own: torch.Tensor, count: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return logprobs.logprobs(logits.contiguous(), own, count)

    def mask(self, logits: torch.Tensor, rows: torch.Tensor, masks: torch.Tensor) -> None:
        sampling.mask(logits, rows, masks)

    def sample(
        self, logits: torch.Tensor, params: torch.Tensor, noise: torch.Tensor, filtered: bool
    ) -> torch.Tensor:
        return sampling.sample(logits, params, noise, filtered)
