"""Recurrent layers, Gated DeltaNet and Mamba 2: what they hold, and their operation in PyTorch.

Where attention keeps every key and value, such a layer keeps one matrix S [values, keys] for each
head. A token lets it decay, writes to it, and reads from it:

    S = decay * S
    S = S + outer(strength * (v - S @ k), k)    # Mamba 2 leaves out `- S @ k`
    output = S @ q

Before that, q, k and v pass through a short causal convolution. After it comes a gated RMS norm.
Mamba 2 calls q, k, v and the strength C, B, x and dt.

Tokens are taken one at a time, in prompts too. So a token's bits do not depend on where its
sequence was cut into chunks. On a GPU, bfloat16 has a quicker way: see `recurrent_tiled`.
"""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch

_GROUP_NUMBERS = 2**19  # of the matrices that advance together, so that they stay in a CPU's cache
MAX_PENDING_UPDATES = 3  # that a GPU's state holds beside its matrices: see `recurrent_scan`
TILE_TOKENS = 16  # that a GPU takes together in bfloat16: see `recurrent_tiled`


class Columns(NamedTuple):
    """Where each part of the input projection's output starts."""

    convolved: int  # q, k and v, which lie together
    gate: int
    strength: int
    time_step: int


class RecurrentShape(NamedTuple):
    """A key head serves `value_heads / key_heads` neighbouring value heads.

    In Mamba 2's terms the sizes are n_groups, num_heads, ssm_state_size, head_dim and conv_kernel.
    """

    rule: Literal["gated_delta", "mamba2"]
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    conv_width: int

    @property
    def delta(self) -> bool:
        return self.rule == "gated_delta"

    @property
    def keys(self) -> int:
        return self.key_heads * self.key_size

    @property
    def values(self) -> int:
        """The total size of all value heads, which is the output projection's input size."""
        return self.value_heads * self.value_size

    @property
    def channels(self) -> int:
        """The number of channels of the convolution."""
        return 2 * self.keys + self.values

    @property
    def projected(self) -> int:
        """The outputs of the input projection."""
        return self.channels + self.values + (1 + self.delta) * self.value_heads

    @property
    def columns(self) -> Columns:
        """The checkpoints' own orders: q, k, v, z, b, a for Qwen3.5; z, x, B, C, dt for Mamba 2."""
        scalars = self.channels + self.values
        if self.delta:
            return Columns(0, self.channels, scalars, scalars + self.value_heads)
        return Columns(self.values, 0, scalars, scalars)

    @property
    def channel_runs(self) -> list[tuple[int, int]]:
        """The convolution's channels in order, as runs of so many heads of some size."""
        keys, values = (self.key_heads, self.key_size), (self.value_heads, self.value_size)
        return [keys, keys, values] if self.delta else [values, keys, keys]

    @property
    def projected_runs(self) -> list[tuple[int, int]]:
        """Likewise for the outputs of the input projection."""
        gate, scalars = (self.value_heads, self.value_size), (self.value_heads, 1)
        if self.delta:
            return [*self.channel_runs, gate, scalars, scalars]
        return [gate, *self.channel_runs, scalars]

    def split(self, mixed: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The convolution's output as q, k and v, each a view [tokens, heads, size]."""
        if self.delta:
            q, k, v = mixed.split([self.keys, self.keys, self.values], 1)
        else:
            v, k, q = mixed.split([self.values, self.keys, self.keys], 1)
        q, k = (x.unflatten(1, (self.key_heads, self.key_size)) for x in (q, k))
        return q, k, v.unflatten(1, (self.value_heads, self.value_size))

    @property
    def norm_size(self) -> int:
        """How many neighbouring outputs share a mean square."""
        return self.value_size if self.delta else self.values // self.key_heads

    @property
    def window_start(self) -> int:
        """A state is the heads' matrices, and then the convolution's last inputs."""
        return self.values * self.key_size

    @property
    def window_rows(self) -> int:
        """On a GPU, those include the inputs that rejected drafts would bring back into reach."""
        return self.conv_width - 1 + MAX_PENDING_UPDATES

    @property
    def pending_start(self) -> int:
        """Last comes what a GPU's matrices still lack, as either updates or tokens."""
        return _whole_lines(self.window_start + self.window_rows * self.channels)

    @property
    def update_size(self) -> int:
        return _whole_lines(self.values + self.keys + self.value_heads)

    @property
    def pending_updates(self) -> list[int]:
        """The sizes of `recurrent_scan.PendingUpdates`' fields."""
        return [_whole_lines(self.values), (2 * MAX_PENDING_UPDATES + 1) * self.update_size]

    @property
    def pending_tokens(self) -> list[int]:
        """The sizes of `recurrent_tiled.PendingTokens`' fields."""
        places = TILE_TOKENS - 1 + MAX_PENDING_UPDATES
        by_place = 4 * self.value_heads, self.keys / 2, self.values / 2
        return [_whole_lines(1), *(_whole_lines(places * size) for size in by_place)]

    @property
    def state_size(self) -> int:
        """The float32 numbers in a sequence's state."""
        return self.pending_start + max(sum(self.pending_updates), sum(self.pending_tokens))


def _whole_lines(numbers: float) -> int:
    """Round float32 numbers up to lines of 128 bytes."""
    return math.ceil(numbers / 32) * 32


class WholeRecurrent(NamedTuple):
    """What a rank that holds some heads of a layer needs of the whole."""

    norm_weight: torch.Tensor
    gather: Callable[[torch.Tensor], torch.Tensor]  # from its own values' columns to all


class RecurrentLayer(NamedTuple):
    """What lies between the two projections. `of` makes one from a checkpoint's tensors."""

    shape: RecurrentShape
    conv_weight: torch.Tensor  # [conv width, channels]; all are float32
    conv_bias: torch.Tensor | None  # [channels]
    a_log: torch.Tensor  # [value heads]; decay = exp(-exp(a_log) * time step)
    dt_bias: torch.Tensor  # [value heads]
    skip: torch.Tensor | None  # [value heads]; Mamba 2 adds skip * v to the output
    norm_weight: torch.Tensor  # [values]
    eps: float
    time_step_limits: tuple[float, float]
    sigmoid_gate: bool = False  # whether the norm's gate is a sigmoid, as in Qwen4, and not SiLU
    whole: WholeRecurrent | None = None

    @classmethod
    def of(
        cls,
        shape: RecurrentShape,
        *,
        conv_weight: torch.Tensor,
        conv_bias: torch.Tensor | None = None,
        a_log: torch.Tensor,
        dt_bias: torch.Tensor,
        skip: torch.Tensor | None = None,
        norm_weight: torch.Tensor,
        eps: float,
        time_step_limits: tuple[float, float] = (0.0, math.inf),
    ) -> "RecurrentLayer":
        """`conv_weight` is [channels, 1, conv width]. `norm_weight` may be that of one head."""
        return cls(
            shape,
            conv_weight.flatten(1).T.float().contiguous(),
            None if conv_bias is None else conv_bias.float(),
            a_log.float(),
            dt_bias.float(),
            None if skip is None else skip.float(),
            norm_weight.float().repeat(shape.values // len(norm_weight)),
            eps,
            (float(time_step_limits[0]), float(time_step_limits[1])),
        )

    @property
    def nbytes(self) -> int:
        return sum(field.nbytes for field in self if isinstance(field, torch.Tensor))

    def gathered(self, x: torch.Tensor) -> torch.Tensor:
        return self.whole.gather(x) if self.whole else x


class _Chunk(NamedTuple):
    first: int
    tokens: int
    source: int
    destination: int


def recur(
    x: torch.Tensor, layer: RecurrentLayer, states: torch.Tensor, chunks: torch.Tensor
) -> torch.Tensor:
    """From the input projection's output to the output projection's input, [tokens, values].

    Each of the `chunks` advances a row of `states`, as `ForwardBatch` describes.
    """
    shape, at = layer.shape, layer.shape.columns
    longest_first = sorted(
        (_Chunk(*row[:4]) for row in chunks.tolist() if row[1]), key=lambda chunk: -chunk.tokens
    )
    for chunk in longest_first:  # From here on, every chunk works in place.
        if chunk.source < 0:
            states[chunk.destination] = 0
        elif chunk.source != chunk.destination:
            states[chunk.destination] = states[chunk.source]

    mixed = _convolve(x.narrow(1, at.convolved, shape.channels), layer, states, longest_first)
    q, k, v = shape.split(mixed)
    if shape.delta:
        q, k = (y / (y * y).sum(-1, keepdim=True).add_(1e-6).sqrt_() for y in (q, k))
        q *= shape.key_size**-0.5

    inputs, out = (q, k, v, *_gates(x, layer)), torch.zeros_like(v)
    together = max(1, _GROUP_NUMBERS // shape.window_start)
    for start in range(0, len(longest_first), together):
        _scan(inputs, out, shape, states, longest_first[start : start + together])
    if layer.skip is not None:
        out += v * layer.skip[:, None]
    gate = x.narrow(1, at.gate, shape.values).float()
    gate = 1 / gate.neg().exp_().add_(1) if layer.sigmoid_gate else _silu(gate)
    return _gated_norm(out.flatten(1), gate, layer).to(x.dtype)


def _silu(x: torch.Tensor) -> torch.Tensor:
    """Batch-invariant: PyTorch's fused operator rounds a tensor's last elements differently."""
    return x / x.neg().exp_().add_(1)


def _convolve(
    x: torch.Tensor, layer: RecurrentLayer, states: torch.Tensor, chunks: list[_Chunk]
) -> torch.Tensor:
    """Lay each chunk's window before its tokens, and convolve all of them as one sequence."""
    shape, past = layer.shape, layer.shape.conv_width - 1
    windows = states.narrow(1, shape.window_start, past * shape.channels).unflatten(1, (past, -1))
    inputs = states.new_zeros(len(x) + past * (len(chunks) + 1), shape.channels)
    rows, start = torch.zeros(len(x), dtype=torch.int64), 0
    for first, tokens, _, state in chunks:
        inputs[start : start + past] = windows[state]
        inputs[start + past : start + past + tokens] = x[first : first + tokens]
        windows[state] = inputs[start + tokens : start + past + tokens]
        rows[first : first + tokens] = torch.arange(start, start + tokens)
        start += past + tokens

    total = inputs.new_zeros(len(x), shape.channels)
    for tap, weight in enumerate(layer.conv_weight):
        total += inputs[rows + tap].mul_(weight)
    return _silu(total if layer.conv_bias is None else total.add_(layer.conv_bias))


def _gates(x: torch.Tensor, layer: RecurrentLayer) -> tuple[torch.Tensor, torch.Tensor]:
    """`decay - 1` and the strength, both [tokens, value heads].

    A decay near one would lose most of its digits to rounding, and with a like error at every
    token. Its distance from one keeps them.
    """
    at, heads = layer.shape.columns, layer.shape.value_heads
    raw = x.narrow(1, at.time_step, heads).float() + layer.dt_bias
    softplus = raw.clamp(min=0) + raw.abs().neg_().exp_().log1p_()
    time_step = softplus.clamp_(*layer.time_step_limits)
    change = (time_step * -layer.a_log.exp()).expm1_()
    if not layer.shape.delta:
        return change, time_step
    return change, 1 / x.narrow(1, at.strength, heads).float().neg().exp_().add_(1)


def _scan(
    inputs: tuple[torch.Tensor, ...],
    out: torch.Tensor,
    shape: RecurrentShape,
    states: torch.Tensor,
    chunks: list[_Chunk],
) -> None:
    """Advance `chunks`, longest first, side by side. A matrix product's bits would vary."""
    slots = [chunk.destination for chunk in chunks]
    firsts = torch.tensor([chunk.first for chunk in chunks], device=states.device)
    heads = (shape.key_heads, shape.value_heads // shape.key_heads)
    matrices = states[slots, : shape.window_start].view(
        -1, *heads, shape.value_size, shape.key_size
    )
    scratch = torch.empty(2, *matrices.shape, dtype=matrices.dtype, device=matrices.device)
    q, k = (y[:, :, None, None] for y in inputs[:2])
    v, change, strength, out = (y.view(len(y), *heads, -1, 1) for y in (*inputs[2:], out))

    active = len(chunks)
    for step in range(chunks[0].tokens):
        while chunks[active - 1].tokens <= step:
            active -= 1
        rows, matrix, (product, update) = (
            firsts[:active] + step,
            matrices[:active],
            scratch[:, :active],
        )
        key, value, shrink = k[rows], v[rows], change[rows]
        if shape.delta:
            known = torch.mul(matrix, key, out=product).sum(-1, keepdim=True)
            value -= known + known * shrink
        torch.mul(value.mul_(strength[rows]), key, out=update)
        matrix += update.add_(torch.mul(matrix, shrink, out=product))
        out[rows] = torch.mul(matrix, q[rows], out=product).sum(-1, keepdim=True)
    states[slots, : shape.window_start] = matrices.flatten(1)


def _gated_norm(x: torch.Tensor, gate: torch.Tensor, layer: RecurrentLayer) -> torch.Tensor:
    """Gated DeltaNet applies the gate after the norm, and Mamba 2 before it."""
    delta = layer.shape.delta
    groups = (x if delta else x * gate).unflatten(1, (-1, layer.shape.norm_size))
    groups = groups / (groups * groups).mean(-1, keepdim=True).add_(layer.eps).sqrt_()
    x = groups.flatten(1) * layer.norm_weight
    return x * gate if delta else x
