"""The operations on our CPU kernels, which give the same bits on any processor.

Each method checks its tensors and calls the kernel of its name in `kernels/batchgen_kernels/cpu/`.
What is inherited from `TorchOps` only moves, compares, adds, multiplies or divides numbers in a
fixed order, which PyTorch does alike everywhere. The exception is an encoder's attention with
angles, a window or a bias.
"""

import functools

import torch

from batchgen.ops.cpu_linear import PanelLinear, WeightMemory
from batchgen.ops.interface import Angles, CacheScales, HeadNorms, Linear, Norm, Packed, Share
from batchgen.ops.quantized import Matrix
from batchgen.ops.recurrent import RecurrentLayer
from batchgen.ops.torch_ops import TorchOps
from batchgen.platforms.cpu import cpu_kernels
from batchgen_kernels.cpu.library import TYPES, Argument, check_sizes, checked, floats

_FUNCTIONS = (  # in the order of rowwise.h
    *("identity", "silu", "gelu", "gelu_tanh", "clamped_swiglu", "relu", "relu2"),
    *("exp", "log", "tanh", "sin", "cos"),
)
_NO_NORM, _RMS_NORM, _LAYER_NORM = range(3)
_MAX_WIDTH = 2**17  # of a row that a kernel holds on its stack
_MAX_HEAD_SIZE = 1024  # likewise, for a panel of queries


class CpuOps(TorchOps):
    same_on_any_processor = True

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__(dtype, torch.device("cpu"), invariant=True)
        self._library, self._type = cpu_kernels(), TYPES[dtype]
        self._memory = WeightMemory()
        self._weight = functools.cache(floats)  # Each norm's weight is widened and checked once.

    def describe(self) -> str:
        return f"batchgen's, for {self._library.isa}"

    def linear(
        self, weight: Matrix, bias: torch.Tensor | None, share: Share | None = None
    ) -> Linear:
        return PanelLinear(self._library, self._memory, weight, bias, self.dtype)

    def operand(self, x: torch.Tensor, to: Linear | None) -> torch.Tensor:
        return x if x.dtype is self.dtype else x.to(self.dtype)

    def elementwise(self, x: torch.Tensor, function: str) -> torch.Tensor:
        return self._apply(x.reshape(1, -1), torch.float32, function, gated=False).view(x.shape)

    def activate(
        self, x: torch.Tensor, function: str, gated: bool, to: Linear | None
    ) -> torch.Tensor:
        return self._apply(self.operand(x, to), self.dtype, function, gated)

    def _apply(
        self, x: torch.Tensor, dtype: torch.dtype, function: str, gated: bool
    ) -> torch.Tensor:
        rows, width = x.shape[0], x.shape[1] // (1 + gated)
        x = checked(x.contiguous(), dtype, rows, width * (1 + gated))
        out = x.new_empty((rows, width))
        index = _FUNCTIONS.index(function)
        self._library.call("activate", out, x, TYPES[dtype], rows, width, index, gated)
        return out

    def add_and_norm(
        self,
        update: torch.Tensor | None,
        residual: torch.Tensor,
        norm: Norm | None,
        to: Linear | None,
        update_norm: Norm | None = None,
        factor: float | None = None,
    ) -> torch.Tensor:
        rows, width = residual.shape
        check_sizes("rows of a width", [width], _MAX_WIDTH)
        out = torch.empty_like(checked(residual, self.dtype, rows, width))
        parts = 0 if update is None else update.shape[0]
        if update is not None:
            update = checked(update.contiguous(), self.dtype, parts, rows, width)
        self._library.call(
            "add_and_norm",
            *(out, residual, update, self._type, parts, rows, width),
            norm is not None and norm.replaces,
            1.0 if factor is None else float(factor),
            *self._norm_arguments(norm, width),
            *self._norm_arguments(update_norm if parts else None, width),
        )
        return out

    def _norm_arguments(self, norm: Norm | None, width: int) -> tuple[Argument, ...]:
        if norm is None:
            return _NO_NORM, None, None, 0.0
        kind = _LAYER_NORM if norm.centres else _RMS_NORM
        return (
            kind,
            self._weight(norm.weight, width),
            self._weight(norm.bias, width),
            float(norm.eps),
        )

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
        pages, key_heads, page_size, size = keys.shape
        tokens = qkv.shape[0]
        if slots is None:
            key_heads = 0
        else:
            slots = checked(slots.int().contiguous(), torch.int32, tokens)
            for cache in (keys, values):
                checked(cache, self.dtype, pages, key_heads, page_size, size)
        heads = qkv.shape[1] // size - 2 * key_heads
        qkv = checked(qkv.contiguous(), self.dtype, tokens, (heads + 2 * key_heads) * size)
        pairs = angles[0].shape[1] if angles else 0
        cos, sin = (floats(x, tokens, pairs) for x in angles or (None, None))
        check_sizes("heads of a size", [size], _MAX_WIDTH)
        if 2 * pairs > size:
            raise ValueError(f"cannot rotate {pairs} pairs in a head of size {size}")

        q = qkv.new_empty((tokens, heads, size))
        query_weight, key_weight, eps, values_too, _ = norms or (None, None, 0.0, False, 0)
        self._library.call(
            "rotate_and_cache",
            *(q, qkv, keys, values, self._type, tokens, heads, key_heads, size),
            *(slots, pages, page_size, cos, sin, pairs),
            _RMS_NORM if norms else _NO_NORM,
            _RMS_NORM if values_too else _NO_NORM,
            *(self._weight(query_weight, size), self._weight(key_weight, size), float(eps)),
        )
        return q

    def attend_bidirectional(
        self,
        qkv: torch.Tensor,
        packed: Packed,
        angles: Angles | None,
        window: int | None,
        bias: torch.Tensor | None,
    ) -> torch.Tensor:
        if not (angles is None and window is None and bias is None):
            return super().attend_bidirectional(qkv, packed, angles, window, bias)
        tokens, _, heads, size = qkv.shape
        check_sizes("heads of a size", [size], _MAX_HEAD_SIZE)
        out = qkv.new_empty((tokens, heads * size), dtype=torch.float32)
        self._library.call(
            "attend_bidirectional",
            *(out, floats(qkv, tokens, 3, heads, size), tokens, heads, size),
            *(checked(packed.blocks, torch.int32, len(packed.blocks), 3), len(packed.blocks)),
        )
        return out.to(self.dtype)

    def recur(
        self,
        x: torch.Tensor,
        layer: RecurrentLayer,
        states: torch.Tensor,
        chunks: torch.Tensor,
        to: Linear | None,
    ) -> torch.Tensor:
        shape, tokens, heads = layer.shape, len(x), layer.shape.value_heads
        check_sizes("recurrent layers of sizes", [*shape[1:], shape.norm_size], _MAX_WIDTH)
        if heads % shape.key_heads:
            raise ValueError(f"{shape.key_heads} key heads do not divide {heads} value heads")
        checked(states, torch.float32, len(states), shape.state_size)
        out = states.new_zeros((tokens, shape.values))
        self._library.call(
            "recur",
            *(out, states.new_empty((tokens, shape.channels))),
            *(floats(x, tokens, shape.projected), tokens, states, *states.shape),
            *(checked(chunks[:, :4].int().contiguous(), torch.int32, len(chunks), 4), len(chunks)),
            *(shape.delta, *shape[1:]),
            floats(layer.conv_weight, shape.conv_width, shape.channels),
            floats(layer.conv_bias, shape.channels),
            *(floats(vector, heads) for vector in (layer.a_log, layer.dt_bias, layer.skip)),
            floats(layer.norm_weight, shape.values),
            layer.sigmoid_gate,
            *map(float, (layer.eps, *layer.time_step_limits)),
        )
        return layer.gathered(out.to(x.dtype))

    def _normalisers(self, logits: torch.Tensor) -> torch.Tensor:
        rows, size = logits.shape
        logits = checked(logits.contiguous(), torch.float32, rows, size)
        out = logits.new_empty((rows, 2))
        self._library.call("normalisers", out, logits, rows, size)
        return out

    def sample(
        self, logits: torch.Tensor, params: torch.Tensor, noise: torch.Tensor, filtered: bool
    ) -> torch.Tensor:
        rows, size = logits.shape
        tokens = logits.new_empty(rows, dtype=torch.int32)
        self._library.call(
            "sample",
            *(tokens, checked(logits.float().contiguous(), torch.float32, rows, size), rows, size),
            checked(params.contiguous(), torch.float32, rows, 4),
            checked(noise.contiguous(), torch.int64, rows, 2),
        )
        return tokens
