"""The operations in plain PyTorch, for CPUs and any device without our kernels."""

import functools
import math
from collections.abc import Callable

import numpy as np
import torch

from batchgen.ops.contract import Angles, Experts, HeadNorms, Linear, Norm, Ops, Routing, Stack
from batchgen.ops.host_sampling import draw, likeliest
from batchgen.ops.torch_experts import TorchExperts
from batchgen.ops.torch_linear import CpuLinearChooser, LibraryLinear

# PyTorch's fused activations round a tensor's last few elements differently from the rest, so a
# row's bits would depend on where it lies. exp, erf and tanh treat all elements alike.
_ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": lambda x: x / x.neg().exp_().add_(1),
    "gelu": lambda x: 0.5 * x * (1 + torch.erf(x * math.sqrt(0.5))),
    "gelu_tanh": lambda x: (
        0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    ),
    "clamped_swiglu": lambda x: x.clamp(max=7) / x.clamp(max=7).mul_(-1.702).exp_().add_(1),
    "relu": torch.relu,
    "identity": lambda x: x,
}


class TorchOps(Ops):
    def __init__(self, dtype: torch.dtype, device: torch.device, invariant: bool) -> None:
        self.dtype = dtype
        self.varies = f"PyTorch's linear layers vary with it on this {device.type}"
        self._chooser = CpuLinearChooser() if invariant and device.type == "cpu" else None
        if self._chooser:
            self.varies = self._chooser.varies

    def describe(self) -> str:
        libraries = " and ".join(sorted(self._chooser.libraries)) if self._chooser else ""
        return f"PyTorch ({libraries})" if libraries else "PyTorch"

    def linear(self, weight: torch.Tensor, bias: torch.Tensor | None) -> Linear:
        if self._chooser is None:
            return LibraryLinear(weight.to(self.dtype), bias)
        layer = self._chooser.linear(weight.to(self.dtype), bias)
        self.varies = self._chooser.varies
        return layer

    def experts(self, first: Stack, second: Stack, routing: Routing, activation: str) -> Experts:
        return TorchExperts(self, first, second, routing, activation)

    def activate(self, x: torch.Tensor, function: str, gated: bool, to: Linear) -> torch.Tensor:
        if not gated:
            return _ACTIVATIONS[function](x.float()).to(self.dtype)
        gate, up = x.float().chunk(2, 1)
        if function == "clamped_swiglu":
            up = up.clamp(-7, 7).add_(1)
        return (_ACTIVATIONS[function](gate) * up).to(self.dtype)

    def add_and_norm(
        self,
        update: torch.Tensor | None,
        stream: torch.Tensor,
        norm: Norm | None,
        to: Linear | None,
        update_norm: Norm | None = None,
        factor: float | None = None,
    ) -> torch.Tensor:
        if update is not None:
            whole = functools.reduce(torch.add, update.float())
            stream += _normalised(whole, update_norm) if update_norm else whole
        if factor is not None:
            stream *= factor
        if norm is None:
            return stream.clone()
        out = _normalised(stream.float(), norm).to(self.dtype)
        if norm.replaces:
            stream.copy_(out)
        return out

    def rotate_and_cache(
        self,
        qkv: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        slots: torch.Tensor | None,
        angles: Angles | None,
        norms: HeadNorms | None,
    ) -> torch.Tensor:
        _, kv_heads, page, size = keys.shape
        heads = qkv.float().view(len(qkv), -1, size)
        if slots is None:
            kv_heads = 0
        queries = heads.shape[1] - 2 * kv_heads
        q, k, v = heads.tensor_split([queries, queries + kv_heads], 1)
        if norms:
            weights = (norms.query_weight, norms.key_weight, None)
            for x, weight in zip((q, k, v) if norms.values_too else (q, k), weights, strict=False):
                x.copy_(_normalised(x, Norm(weight, None, norms.eps, centres=False)))
        if angles:
            _rotate(heads[:, : queries + kv_heads, : 2 * angles[0].shape[1]], angles)
        if slots is None:
            return q.to(self.dtype)
        if not math.isfinite(v.sum()):
            k, v = k.where(v.isfinite(), math.nan), v.nan_to_num(0, 0, 0)
        where = (slots // page, slice(None), slots % page)  # These steps are never padded.
        keys[where], values[where] = k.to(self.dtype), v.to(self.dtype)
        return q.to(self.dtype).contiguous()

    def normaliser(self, logits: torch.Tensor) -> torch.Tensor:
        top = logits.amax(1, keepdim=True)
        # PyTorch shares a long sum among threads as the batch allows. NumPy has one order.
        totals = [row.sum() for row in (logits - top).clamp_(min=-80).exp_().cpu().numpy()]
        return torch.cat([top, top.new_tensor([[math.log(total)] for total in totals])], 1)

    def likeliest(self, logits: torch.Tensor, count: int) -> torch.Tensor:
        tokens = np.stack([likeliest(row, count) for row in logits.cpu().numpy()])
        return torch.from_numpy(tokens).to(logits.device)

    def mask(self, logits: torch.Tensor, rows: torch.Tensor, masks: torch.Tensor) -> None:
        for row, words in zip(rows.tolist(), masks.cpu().numpy(), strict=True):
            if row < 0:
                continue
            bits = np.unpackbits(words.view(np.uint8), count=logits.shape[1], bitorder="little")
            logits[row].masked_fill_(torch.from_numpy(bits == 0).to(logits.device), -math.inf)

    def sample(
        self, logits: torch.Tensor, knobs: torch.Tensor, noise: torch.Tensor, filtered: bool
    ) -> torch.Tensor:
        rows = zip(logits.cpu().numpy(), knobs.cpu().numpy(), noise.tolist(), strict=True)
        tokens = [draw(row, row_knobs, *row_noise) for row, row_knobs, row_noise in rows]
        return torch.tensor(tokens, dtype=torch.int32, device=logits.device)


def _normalised(x: torch.Tensor, norm: Norm) -> torch.Tensor:
    if norm.centres:
        x = x - x.mean(-1, keepdim=True)
    x = x / (x * x).mean(-1, keepdim=True).add_(norm.eps).sqrt_()
    if norm.weight is not None:
        x *= norm.weight
    return x if norm.bias is None else x.add_(norm.bias)


def _rotate(x: torch.Tensor, angles: Angles) -> None:
    cos, sin = angles
    pairs = x.unflatten(-1, (2, -1))
    turned = pairs * sin[:, None, None]
    pairs *= cos[:, None, None]
    pairs[:, :, 0].sub_(turned[:, :, 1])
    pairs[:, :, 1].add_(turned[:, :, 0])
