"""Gated residual streams (hyper-connections), which stand where other families have a norm.

Qwen4's residual is several *streams* of the hidden size. For 4 streams of 64 and a rank of 16:

    normed = norm(streams) / 4                   [tokens, 4 * 64]   each stream by itself
    narrow, shares = down(normed)                [tokens, 16] and [tokens, 4]
    gates = sigmoid(up(silu(narrow)))            [tokens, 4 * 64]
    x = sum of gates * normed over the streams   [tokens, 64]
    streams += 2 * sigmoid(shares) * block(x)    each stream takes its own share of the update

transformers divides by the number of streams in three places. Here the norm's weight does it once.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from batchgen.ops.interface import Linear, Norm, Operand, Ops


class StreamUpdate(NamedTuple):
    """A block's output, which has yet to be added to the streams."""

    parts: torch.Tensor  # [parts, rows, hidden size]
    shares: torch.Tensor  # float32 [rows, streams]


@dataclass(frozen=True, kw_only=True)
class HyperConnection:
    norm: Norm  # Its weight is float32 [streams, hidden size].
    down: Linear  # Its outputs are the rank, the logits of the shares, and then padding.
    rank: int
    shares: int  # one for each stream, or none after the last layer
    up: Linear

    def __call__(
        self, ops: Ops, update: StreamUpdate | None, streams: torch.Tensor, to: Linear | None
    ) -> tuple[Operand, torch.Tensor]:
        """Add the last block's update. Returns the next block's input, and that one's shares."""
        normed = ops.add_to_streams(update, streams, self.norm, to=self.down)
        narrow, shares = ops.split_gates(
            self.down.in_parts(normed), self.rank, self.shares, self.up
        )
        return ops.mix_streams(streams, self.norm, self.up(narrow), to), shares
