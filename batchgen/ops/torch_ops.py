"""The operations in plain PyTorch, for CPUs and any device without our kernels."""

import math
from collections.abc import Callable

import torch

from batchgen.ops.contract import Angles, Linear, Norm, Ops
from batchgen.ops.host_sampling import draw
from batchgen.ops.torch_linear import LibraryLinear, invariant_cpu_linear

# PyTorch's fused activations round a tensor's last few elements differently from the rest, so a
# row's bits would depend on where it lies. exp, erf and tanh treat all elements alike.
_ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": lambda x: x / x.neg().exp_().add_(1),
    "gelu": lambda x: 0.5 * x * (1 + torch.erf(x * math.sqrt(0.5))),
    "gelu_tanh": lambda x: (
        0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    ),
    "relu": torch.relu,
    "identity": lambda x: x,
}


class TorchOps(Ops):
    def __init__(self, dtype: torch.dtype, device: torch.device, invariant: bool) -> None:
        self.dtype = dtype
        kind = invariant_cpu_linear() if invariant and device.type == "cpu" else None
        self._linear = kind or LibraryLinear
        self.varies = (
            None if kind else f"PyTorch's linear layers vary with it on this {device.type}"
        )

    def describe(self) -> str:
        return "PyTorch"

    def linear(self, weight: torch.Tensor, bias: torch.Tensor | None) -> Linear:
        return self._linear(weight.to(self.dtype), bias)

    def activate(self, x: torch.Tensor, function: str, gated: bool, to: Linear) -> torch.Tensor:
        if not gated:
            return _ACTIVATIONS[function](x.float()).to(self.dtype)
        gate, up = x.float().chunk(2, 1)
        return (_ACTIVATIONS[function](gate) * up).to(self.dtype)

    def add_and_norm(
        self, update: torch.Tensor | None, stream: torch.Tensor, norm: Norm, to: Linear
    ) -> torch.Tensor:
        if update is not None:
            stream += update[0]  # These linear layers give one part.
        out = _normalised(stream.float(), norm).to(self.dtype)
        if norm.replaces:
            stream.copy_(out)
        return out

    def rotate_and_cache(
        self,
        qkv: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        slots: torch.Tensor,
        angles: Angles | None,
        norms: tuple[Norm, Norm] | None,
    ) -> torch.Tensor:
        _, kv_heads, page, size = keys.shape
        heads = qkv.float().view(len(qkv), -1, size)
        q, k, v = heads.tensor_split([-2 * kv_heads, -kv_heads], 1)
        if norms:
            q.copy_(_normalised(q, norms[0]))
            k.copy_(_normalised(k, norms[1]))
        if angles:
            _rotate(heads[:, :-kv_heads], angles)
        if not math.isfinite(v.sum()):
            k, v = k.where(v.isfinite(), math.nan), v.nan_to_num(0, 0, 0)
        where = (slots // page, slice(None), slots % page)  # These steps are never padded.
        keys[where], values[where] = k.to(self.dtype), v.to(self.dtype)
        return q.to(self.dtype).contiguous()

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
