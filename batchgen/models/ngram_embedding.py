"""Qwen4's n-gram embedding: the last few tokens look up a vector, which the streams may take in.

With n-grams of up to 3 tokens, the token C after A and B hashes B C and A B C. Each hash has
several *heads*, and each head picks a row of a table. Those rows, side by side, are the embedding.

The table is larger than the rest of the model and a token reads a few kilobytes of it, so it stays
in the host's memory. A decoded token is still on the device when its step is launched, so the
device does the hashing, and fetches the rows itself.
"""

from dataclasses import dataclass
from typing import cast

import torch
import torch.nn.functional as F

from batchgen.models.history import History
from batchgen.models.layers import ForwardContext
from batchgen.models.spec import NgramSpec
from batchgen.models.streams import StreamUpdate
from batchgen.ops.interface import HostTable, Linear, Norm, Ops

_MIN_AGREEMENT = 1e-6  # in size, before its square root is taken


@dataclass(frozen=True, kw_only=True)
class NgramEmbedding:
    spec: NgramSpec
    multipliers: torch.Tensor  # int64 [longest]: for a token, the one before it, and so on
    head_sizes: torch.Tensor  # int64 [longest - 1, heads]: each head's number of rows
    head_offsets: torch.Tensor  # likewise: its first row
    table: HostTable
    table_scale: float  # of a table in FP8
    key_value_proj: Linear  # a key for each stream, and one value
    key_norm: Norm
    query_norm: Norm
    conv_norm: Norm
    conv_weight: torch.Tensor  # float32 [conv width, streams * hidden size]
    state_index: int  # of the last tokens. The next has the convolution's last inputs.

    def __call__(
        self, update: StreamUpdate | None, streams: torch.Tensor, context: ForwardContext
    ) -> None:
        """Add the last block's update to the streams, and then the embedding."""
        ops, history = context.ops, cast(History, context.history)
        token_states, conv_states = context.batch.states[self.state_index : self.state_index + 2]

        rows = self.table(self._rows(context.batch.tokens, history, token_states))
        embedding = (rows.float() * self.table_scale).to(ops.dtype).view(len(streams), -1)
        taken = self._taken(ops, embedding, update, streams)

        inputs = _normed(ops, taken, self.conv_norm)
        taps = history.look_back(inputs, conv_states, self.spec.conv_reach, self.spec.longest)
        convolved = _ordered_sum(taps.mul_(self.conv_weight)).flatten(1).to(ops.dtype)
        activated = ops.activate(convolved, "silu", gated=False, to=None)
        streams += taken + activated.view_as(streams)

    def _taken(
        self, ops: Ops, embedding: torch.Tensor, update: StreamUpdate | None, streams: torch.Tensor
    ) -> torch.Tensor:
        """A stream, once it has the update, takes the value as far as it agrees with its key."""
        tokens, count, hidden_size = streams.shape
        projected = self.key_value_proj(ops.operand(embedding, to=self.key_value_proj))
        keys, value = projected.view(tokens, -1, hidden_size).split([count, 1], 1)

        queries = ops.add_to_streams(update, streams, self.query_norm, to=None)
        products = _normed(ops, keys, self.key_norm) * queries.float()
        agreement = _ordered_sum(products.view(-1, hidden_size)) * hidden_size**-0.5
        # PyTorch's square root is the same on every processor only after this second rounding.
        root = agreement.abs().clamp_(min=_MIN_AGREEMENT).double().sqrt_().float()
        values = value.expand_as(streams).reshape(-1, hidden_size).contiguous()
        taken: torch.Tensor = ops.sigmoid_gate(values, root * agreement.sign(), to=None)
        return taken.view_as(streams)

    def _rows(self, tokens: torch.Tensor, history: History, states: torch.Tensor) -> torch.Tensor:
        """Each token's rows of the table, end to end."""
        # The end token is held as zero, so it also stands for those before a sequence's start.
        held = (tokens - self.spec.end_token).float()[:, None]
        latest_first = history.look_back(held, states, self.spec.longest - 1).flip(1).long()
        earlier = latest_first[:, 1:]
        earlier *= (earlier == 0).cumsum(1) == 0  # No n-gram reaches back past an end token.

        mixed, *others = (latest_first[:, :, 0] + self.spec.end_token).mul_(self.multipliers).T
        hashes = [mixed := mixed ^ other for other in others]
        return (torch.stack(hashes, 1)[:, :, None] % self.head_sizes + self.head_offsets).flatten()


def _normed(ops: Ops, streams: torch.Tensor, norm: Norm) -> torch.Tensor:
    normed: torch.Tensor = ops.add_to_streams(None, streams.contiguous(), norm, to=None)
    return normed.float()


def _ordered_sum(x: torch.Tensor) -> torch.Tensor:
    """Over the second dimension, by halves. PyTorch's order follows the processor and the batch."""
    while (size := x.shape[1]) > 1:
        left, right = x.tensor_split([-(-size // 2)], 1)
        x = left + (F.pad(right, (0, 0) * (x.ndim - 2) + (0, 1)) if size % 2 else right)
    return x
