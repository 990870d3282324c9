"""The operations in plain PyTorch, for any device without our kernels.

Each does what its kernel in `triton_ops.py` does, so this is the easier file to read first. On a
CPU a row's bits must not depend on its batch, which rules out some of PyTorch's fused operators.
"""

import functools
import math
from collections.abc import Callable
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F

from batchgen.ops.interface import (
    Angles,
    CacheScales,
    Experts,
    HeadNorms,
    HostTable,
    Linear,
    Norm,
    Ops,
    Packed,
    Routing,
    Share,
    Stack,
)
from batchgen.ops.quantized import Matrix, Quantized
from batchgen.ops.recurrent import RecurrentLayer, recur
from batchgen.ops.torch_experts import TorchExperts
from batchgen.ops.torch_linear import HeadByHeadLinear, LibraryLinear, TiledLinear
from batchgen.ops.torch_quantized import expanded_linear

# PyTorch's fused activations round a tensor's last few elements differently from the rest, so a
# row's bits would depend on where it lies. exp, erf and tanh treat all elements alike.
ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": lambda x: x / x.neg().exp_().add_(1),
    "gelu": lambda x: 0.5 * x * (1 + torch.erf(x * math.sqrt(0.5))),
    "gelu_tanh": lambda x: (
        0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    ),
    "clamped_swiglu": lambda x: x.clamp(max=7) / x.clamp(max=7).mul_(-1.702).exp_().add_(1),
    "relu": torch.relu,
    "tanh": torch.tanh,  # only after pooling
    "relu2": lambda x: x.relu().square_(),
    "identity": lambda x: x,
}

_COPY_BYTES = 2**22  # of pages that are copied in one operation


class TorchOps(Ops):
    def __init__(self, dtype: torch.dtype, device: torch.device, invariant: bool) -> None:
        self.dtype, self.variance_reason = dtype, None
        if not invariant or device.type != "cpu":
            self.variance_reason = f"PyTorch's linear layers depend on the batch on {device.type}"

    def describe(self) -> str:
        return "PyTorch"

    def linear(
        self, weight: Matrix, bias: torch.Tensor | None, share: Share | None = None
    ) -> Linear:
        kind = TiledLinear if self.batch_invariant else LibraryLinear
        if isinstance(weight, Quantized):
            return expanded_linear(weight, bias, self.dtype, kind)
        return kind(weight.to(self.dtype), bias)

    def head_linear(self, weight: torch.Tensor, share: Share | None = None) -> Linear:
        return HeadByHeadLinear([self.linear(matrix.contiguous(), None) for matrix in weight])

    def experts(
        self,
        gate_up: Stack,
        down: Stack,
        routing: Routing,
        activation: str,
        share: Share | None = None,
    ) -> Experts:
        return TorchExperts(self, gate_up, down, routing, activation, share)

    def activate(
        self, x: torch.Tensor, function: str, gated: bool, to: Linear | None
    ) -> torch.Tensor:
        if not gated:
            return ACTIVATIONS[function](x.float()).to(self.dtype)
        gate, up = x.float().chunk(2, 1)
        if function == "clamped_swiglu":
            up = up.clamp(-7, 7).add_(1)
        return (ACTIVATIONS[function](gate) * up).to(self.dtype)

    def sigmoid_gate(self, x: torch.Tensor, gate: torch.Tensor, to: Linear | None) -> torch.Tensor:
        return (x / self.elementwise(-gate.float(), "exp").add_(1)).to(self.dtype)

    def add_and_norm(
        self,
        update: torch.Tensor | None,
        residual: torch.Tensor,
        norm: Norm | None,
        to: Linear | None,
        update_norm: Norm | None = None,
        factor: float | None = None,
    ) -> torch.Tensor:
        if update is not None:
            whole = functools.reduce(torch.add, update.float())
            residual += _normalised(whole, update_norm) if update_norm else whole
        if factor is not None:
            residual *= factor
        if norm is None:
            return residual.clone()
        out = _normalised(residual.float(), norm).to(self.dtype)
        if norm.replaces:
            residual.copy_(out)
        return out

    def add_to_streams(
        self,
        update: tuple[torch.Tensor, torch.Tensor] | None,
        streams: torch.Tensor,
        norm: Norm,
        to: Linear | None,
    ) -> torch.Tensor:
        if update is not None:
            parts, shares = update
            streams += functools.reduce(torch.add, parts.float())[:, None] * shares[:, :, None]
        plain = self.add_and_norm(None, streams.flatten(0, 1), norm._replace(weight=None), None)
        return (plain.view_as(streams) * cast(torch.Tensor, norm.weight)).to(self.dtype).flatten(1)

    def split_gates(
        self, parts: torch.Tensor, rank: int, shares: int, to: Linear | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        whole = functools.reduce(torch.add, parts.float())
        divisors = self.elementwise(-whole, "exp").add_(1)
        return (whole / divisors)[:, :rank].to(self.dtype), 2 / divisors[:, rank : rank + shares]

    def mix_streams(
        self, streams: torch.Tensor, norm: Norm, gates: torch.Tensor, to: Linear | None
    ) -> torch.Tensor:
        gated = self.sigmoid_gate(self.add_to_streams(None, streams, norm, None), gates, None)
        return functools.reduce(torch.add, gated.view_as(streams).float().unbind(1)).to(self.dtype)

    def host_table(self, table: torch.Tensor, device: torch.device) -> HostTable:
        as_bytes = table.view(torch.uint8)  # Not every device can move FP8 numbers.
        return lambda rows: as_bytes.index_select(0, rows.cpu()).to(device).view(table.dtype)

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
        _, kv_heads, page_size, head_size = keys.shape
        heads = qkv.float().view(len(qkv), -1, head_size)
        if slots is None:
            kv_heads = 0
        q_heads = heads.shape[1] - 2 * kv_heads
        q, k, v = heads.tensor_split([q_heads, q_heads + kv_heads], 1)  # views, changed in place
        if norms:
            normed = [(q, norms.query_weight), (k, norms.key_weight)]
            for x, weight in [*normed, (v, None)] if norms.values_too else normed:
                x.copy_(_normalised(x, Norm(weight, None, norms.eps, centres=False)))
        if angles:
            _rotate(heads[:, : q_heads + kv_heads, : 2 * angles[0].shape[1]], angles)
        if slots is None:
            return q.to(self.dtype)
        if not math.isfinite(v.sum()):
            k, v = k.where(v.isfinite(), math.nan), v.nan_to_num(0, 0, 0)
        where = (slots // page_size, slice(None), slots % page_size)  # No slot is padding here.
        keys[where], values[where] = k.to(self.dtype), v.to(self.dtype)
        return q.to(self.dtype).contiguous()

    def rotate_and_cache_latent(
        self,
        q: torch.Tensor,
        key: torch.Tensor,
        cache: torch.Tensor,
        slots: torch.Tensor,
        angles: Angles,
        norm: Norm,
    ) -> torch.Tensor:
        latent, key_rotary = key.tensor_split([-q.shape[2]], 1)
        latent = self.add_and_norm(None, latent.contiguous(), norm, to=None)
        rotary = torch.cat([q, key_rotary[:, None]], 1).float()
        _rotate(rotary, angles)
        rotary = rotary.to(self.dtype)

        key = torch.cat([latent, rotary[:, -1]], 1)
        if not math.isfinite(key.sum()):
            spoiled = ~key.isfinite().all(1)
            key[spoiled] = math.nan
            key[spoiled, : latent.shape[1]] = 0
        cache.view(-1, key.shape[1])[slots] = key  # No slot is padding here.
        return rotary[:, :-1]

    def attend_bidirectional(
        self,
        qkv: torch.Tensor,
        packed: Packed,
        angles: Angles | None,
        window: int | None,
        bias: torch.Tensor | None,
    ) -> torch.Tensor:
        wide = qkv.float()
        if angles:
            _rotate(wide[:, :2].flatten(1, 2), angles)
        out = wide.new_empty(wide[:, 0].shape)
        # One sequence at a time, since padding would change the order of its sums.
        for own, into in zip(wide.split(packed.lengths), out.split(packed.lengths), strict=True):
            q, k, v = own.permute(1, 2, 0, 3)[:, None]
            mask = _score_offsets(len(own), window, bias, qkv.device)
            into.copy_(F.scaled_dot_product_attention(q, k, v, mask)[0].transpose(0, 1))
        return out.flatten(1).to(self.dtype)

    def recur(
        self,
        x: torch.Tensor,
        layer: RecurrentLayer,
        states: torch.Tensor,
        chunks: torch.Tensor,
        to: Linear | None,
    ) -> torch.Tensor:
        return layer.gathered(recur(x, layer, states, chunks))

    def copy_pages(self, caches: torch.Tensor, pairs: torch.Tensor) -> None:
        for part in pairs.split(max(1, _COPY_BYTES // caches[:, 0].nbytes)):
            caches.index_copy_(1, part[:, 1], caches.index_select(1, part[:, 0]))

    def logprobs(
        self, logits: torch.Tensor, own: torch.Tensor, count: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        logits, tokens = logits.float(), own[:, None].int()
        if count:
            likeliest = np.stack([_top_k(row, count) for row in logits.cpu().numpy()])
            tokens = torch.cat([tokens, torch.from_numpy(likeliest).to(tokens)], 1)
        normalisers = self._normalisers(logits)
        top, log_totals = normalisers.split(1, 1)
        logprobs = logits.gather(1, tokens.long()) - top - log_totals
        return torch.stack([tokens, logprobs.view(torch.int32)], 2), normalisers

    def _normalisers(self, logits: torch.Tensor) -> torch.Tensor:
        top = logits.amax(1, keepdim=True)
        # PyTorch shares a long sum among threads as the batch allows. NumPy has one order.
        totals = [row.sum() for row in (logits - top).clamp_(min=-80).exp_().cpu().numpy()]
        log_totals = top.new_tensor([[math.log(total)] for total in totals])
        return torch.cat([top, log_totals], 1)

    def mask(self, logits: torch.Tensor, rows: torch.Tensor, masks: torch.Tensor) -> None:
        for row, words in zip(rows.tolist(), masks.cpu().numpy(), strict=True):
            if row < 0:
                continue
            bits = np.unpackbits(words.view(np.uint8), count=logits.shape[1], bitorder="little")
            logits[row].masked_fill_(torch.from_numpy(bits == 0).to(logits.device), -math.inf)

    def sample(
        self, logits: torch.Tensor, params: torch.Tensor, noise: torch.Tensor, filtered: bool
    ) -> torch.Tensor:
        rows = zip(logits.cpu().float().numpy(), params.cpu().numpy(), noise.tolist(), strict=True)
        tokens = [_draw(row, row_params, *row_noise) for row, row_params, row_noise in rows]
        return torch.tensor(tokens, dtype=torch.int32, device=logits.device)


def _normalised(x: torch.Tensor, norm: Norm) -> torch.Tensor:
    if norm.centres:
        x = x - x.mean(-1, keepdim=True)
    x = x / (x * x).mean(-1, keepdim=True).add_(norm.eps).sqrt_()
    if norm.weight is not None:
        x *= norm.weight
    return x if norm.bias is None else x.add_(norm.bias)


def _rotate(x: torch.Tensor, angles: Angles) -> None:
    """Rotary embedding, in place. Element i of a head pairs with element i of its second half."""
    cos, sin = angles
    pairs = x.unflatten(-1, (2, -1))
    turned = pairs * sin[:, None, None]
    pairs *= cos[:, None, None]
    pairs[:, :, 0].sub_(turned[:, :, 1])
    pairs[:, :, 1].add_(turned[:, :, 0])


def _score_offsets(
    length: int, window: int | None, bias: torch.Tensor | None, device: torch.device
) -> torch.Tensor | None:
    """What an encoder adds to its scores, [1, heads or 1, queries, keys]."""
    if bias is None and (window is None or length <= window + 1):
        return None
    offsets = torch.arange(1 - length, length, device=device)
    table = torch.zeros((1, 1), dtype=torch.float32, device=device) if bias is None else bias
    reach = table.shape[1] // 2
    by_offset = table[:, offsets.clamp(-reach, reach) + reach]
    if window is not None:
        by_offset[:, offsets.abs() > window] = -math.inf
    return by_offset.unfold(1, length, 1).flip(1)[None]


def _top_k(logits: np.ndarray, count: int) -> np.ndarray:
    least = logits.max() if count == 1 else np.partition(logits, -count)[-count]
    tokens = np.flatnonzero(~(logits < least))  # NaN counts, so that there are always enough.
    return tokens[np.argsort(-logits[tokens], kind="stable")[:count]]


def _draw(logits: np.ndarray, params: np.ndarray, seed: int, position: int) -> int:
    """The kept token with the largest `logit + temperature * noise`, or -1 after an overflow.

    That is a draw from the softmax (the Gumbel-max trick). Each filter raises a cutoff on logits.
    """
    top = logits.max()
    if not np.isfinite(top):
        return -1
    temperature, log_min_p, top_k, top_p = params
    if temperature == 0:
        return int(logits.argmax())

    cutoff = top + temperature * log_min_p
    if 0 < top_k < len(logits):
        cutoff = max(cutoff, np.partition(logits, -int(top_k))[-int(top_k)])
    if top_p < 1:
        kept = np.sort(logits[logits >= cutoff])[::-1].astype(np.float64)
        mass = np.cumsum(np.exp((kept - top) / temperature))
        cutoff = kept[np.searchsorted(mass, top_p * mass[-1])]
    scores = logits + temperature * _gumbel_noise(seed, position, len(logits))
    if cutoff > -np.inf:
        scores[logits < cutoff] = -np.inf
    return int(scores.argmax())


def _gumbel_noise(seed: int, position: int, size: int) -> np.ndarray:
    """As on a GPU, token t's noise comes from 32-bit word t of a Philox stream."""
    counter = np.array([0, position, 0, 0], np.uint64)
    words = np.random.Philox(key=seed % 2**64, counter=counter).random_raw((size + 1) // 2)
    bits = words.view(np.uint32)[:size].astype(np.float32)
    uniform = np.minimum((bits + np.float32(0.5)) * np.float32(2**-32), np.float32(1 - 2**-24))
    noise = torch.from_numpy(uniform).neg_().log1p_().neg_().log_().neg_()  # NumPy is slower.
    return noise.numpy()
