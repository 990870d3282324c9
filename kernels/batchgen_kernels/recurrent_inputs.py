"""The inputs of a recurrence: a causal convolution, SiLU, the norms of q and k, and the gates.

A program walks along a few tokens, with the convolution's last inputs, its window, in registers.
There are two kinds of program, which run the same loop:

- One for each chunk takes its first few tokens, those that reach back into the sequence's state.
  It also writes the state's new window. No other program touches that, so it may do so in place.
- One for each `_RUN` rows of the step takes the other tokens, whose windows lie in the step itself.
  When every sequence is decoding there are none, and it stops at once.

A state has its latest inputs first. After a chunk with drafts it has as many more, and the next
chunk passes over those that were rejected.

The channels are seen as rows of one key's size: the heads of q and k, and then v, cut alike.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from batchgen_kernels.arithmetic import ordered_sum
from batchgen_kernels.launch import launch_options
from batchgen_kernels.softmax import LOG2_E

_RUN = 8  # tokens; each has a bit in an int32
_CHANNELS = 1024  # for each program


class GateInputs(NamedTuple):
    time_step: torch.Tensor  # [tokens, value heads], columns of the same tensor as q, k and v
    strength: torch.Tensor | None  # likewise; without it, the time step serves
    a_log: torch.Tensor  # float32 [value heads]
    dt_bias: torch.Tensor
    min_step: float
    max_step: float


@triton.jit
def read_chunk(chunks_ptr: tl.tensor, index: tl.tensor, live: tl.tensor = True) -> tl.tuple:
    """Its first token, tokens, source state or -1, destination, drafts, and rejected drafts."""
    at = chunks_ptr + 6 * index
    first, count = tl.load(at, live, 0).to(tl.int64), tl.load(at + 1, live, 0)
    source, destination = tl.load(at + 2, live, -1), tl.load(at + 3, live, 0)
    drafts, rejected = tl.load(at + 4, live, 0), tl.load(at + 5, live, 0)
    return first, count, source.to(tl.int64), destination.to(tl.int64), drafts, rejected


@triton.jit
def silu(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """For a result that will be stored as `dtype`. The quicker division is off in the last bit."""
    divisor = 1.0 + tl.exp(-x)
    return tl.div_rn(x, divisor) if dtype == tl.float32 and x.dtype == dtype else x / divisor


@triton.jit
def _store_gates(
    step_ptr: tl.tensor, strength_ptr: tl.tensor, a_log_ptr: tl.tensor, dt_bias_ptr: tl.tensor,
    min_step: tl.tensor, max_step: tl.tensor, gates_ptr: tl.tensor, token: tl.tensor,
    tokens: tl.tensor, PROJECTED: tl.constexpr, HEADS: tl.constexpr,
) -> None:  # fmt: skip
    """A decay near one would lose its digits to rounding, so store its distance from one.

    These numbers are few, and an error in them grows with the sequence. They are made in float64.
    """
    head = tl.arange(0, triton.next_power_of_2(HEADS))[None, :]
    inside = (token[:, None] < tokens) & (head < HEADS)
    at = token[:, None] * PROJECTED + head
    raw = tl.load(step_ptr + at, inside, 0.0).to(tl.float32).to(tl.float64)
    raw += tl.load(dt_bias_ptr + head, head < HEADS, 0.0)
    step = tl.where(raw > 0, raw, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(raw)))
    step = tl.where(step < min_step, min_step, tl.where(step > max_step, max_step, step))
    log_decay = -step * tl.exp(tl.load(a_log_ptr + head, head < HEADS, 0.0).to(tl.float64))
    if strength_ptr is not None:
        raw = tl.load(strength_ptr + at, inside, 0.0).to(tl.float32).to(tl.float64)
        strength = 1.0 / (1.0 + tl.exp(-raw))
    else:
        strength = step
    gates_ptr += (token[:, None] * HEADS + head) * 4
    tl.store(gates_ptr, tl.exp(log_decay) - 1.0, inside)
    tl.store(gates_ptr + 1, strength, inside)
    tl.store(gates_ptr + 2, log_decay * LOG2_E, inside)


@triton.jit
def _inner_tokens(
    chunks_ptr: tl.tensor, chunks: tl.tensor, start: tl.tensor, OPENING: tl.constexpr,
    RUN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A bit for each of `RUN` tokens from `start` that is past its chunk's `OPENING`."""
    bits = tl.zeros((256,), tl.int32)
    for base in range(0, chunks, 256):
        chunk = base + tl.arange(0, 256)
        first = tl.load(chunks_ptr + 6 * chunk, chunk < chunks, 0) - start
        count = tl.load(chunks_ptr + 6 * chunk + 1, chunk < chunks, 0)
        low = tl.minimum(tl.maximum(first + OPENING, 0), RUN)
        high = tl.minimum(tl.maximum(first + count, low), RUN)
        bits += (1 << high) - (1 << low)
    return tl.sum(bits)


@triton.jit(do_not_specialize=["chunks", "tokens"])
def _convolve(
    x_ptr: tl.tensor, weight_ptr: tl.tensor, bias_ptr: tl.tensor, windows_ptr: tl.tensor,
    chunks_ptr: tl.tensor, mixed_ptr: tl.tensor, step_ptr: tl.tensor, strength_ptr: tl.tensor,
    a_log_ptr: tl.tensor, dt_bias_ptr: tl.tensor, min_step: tl.tensor, max_step: tl.tensor,
    gates_ptr: tl.tensor, chunks: tl.tensor, tokens: tl.tensor, STATE: tl.constexpr,
    PROJECTED: tl.constexpr, CHANNELS: tl.constexpr, HEADS: tl.constexpr, KEY: tl.constexpr,
    UNIT_HEADS: tl.constexpr, PAST: tl.constexpr, RUN: tl.constexpr, ROWS: tl.constexpr,
    MAX_DRAFTS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    # Not `pdl_wait`: if the scan started up early, its few long programs would crowd onto the first
    # SMs to fall idle, and take twice as long.
    if PDL:
        gdc_wait()
    BLOCKS: tl.constexpr = triton.cdiv(CHANNELS, ROWS * KEY)
    block, program = tl.program_id(0) % BLOCKS, tl.program_id(0) // BLOCKS
    row = block * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, triton.next_power_of_2(KEY))[None, :]
    channel = row * KEY + column
    inside = (column < KEY) & (channel < CHANNELS)

    OPENING: tl.constexpr = max(PAST, 1 + MAX_DRAFTS)
    opens_chunk = program < chunks
    first, end, source, destination, drafts, rejected = read_chunk(chunks_ptr, program, opens_chunk)
    if opens_chunk:
        count = tl.minimum(end, OPENING)
        wanted = (1 << count) - 1
    else:
        start = (program - chunks) * RUN
        first, count = start.to(tl.int64), tl.minimum(tokens - start, RUN)
        wanted = _inner_tokens(chunks_ptr, chunks, start, OPENING, RUN)
        if block == 0:
            _store_gates(
                step_ptr, strength_ptr, a_log_ptr, dt_bias_ptr, min_step, max_step, gates_ptr,
                first + tl.arange(0, RUN), tokens, PROJECTED, HEADS,
            )  # fmt: skip
    if wanted == 0:
        return

    x_ptr += first * PROJECTED
    mixed_ptr += first * CHANNELS
    kept_ptr = windows_ptr + source * STATE + rejected * CHANNELS
    window, weights = (), ()
    for back in tl.static_range(PAST, 0, -1):
        at = tl.where(opens_chunk, kept_ptr + (back - 1) * CHANNELS, x_ptr - back * PROJECTED)
        exists = tl.where(opens_chunk, source >= 0, first >= back)
        window += (tl.load(at + channel, inside & exists, 0.0).to(tl.float32),)  # type: ignore[assignment]
    for tap in tl.static_range(PAST + 1):
        weights += (tl.load(weight_ptr + tap * CHANNELS + channel, inside, 0.0),)  # type: ignore[assignment]
    bias = tl.zeros(channel.shape, tl.float32)
    if bias_ptr is not None:
        bias = tl.load(bias_ptr + channel, inside, 0.0)
    if UNIT_HEADS == 0 and x_ptr.dtype.element_ty == tl.float32:
        bias = bias.to(tl.float64)  # Mamba 2's state never corrects an error, so round only once.

    for token in range(count):
        taps = window + (tl.load(x_ptr + token * PROJECTED + channel, inside, 0.0).to(tl.float32),)  # noqa: RUF005
        window, y = taps[1:], bias
        for tap in tl.static_range(PAST + 1):
            y = tl.fma(taps[tap].to(y.dtype), weights[tap].to(y.dtype), y)
        y = silu(y, mixed_ptr.dtype.element_ty).to(tl.float32)
        if block * ROWS < UNIT_HEADS:
            length = tl.sqrt_rn(ordered_sum(y * y) + 1e-6)[:, None]
            y *= tl.where(row < UNIT_HEADS, tl.div_rn(1.0, length), 1.0)
        tl.store(mixed_ptr + token * CHANNELS + channel, y, inside & ((wanted >> token) & 1 != 0))

    if opens_chunk:
        latest = ()
        for back in tl.static_range(PAST + MAX_DRAFTS):
            last = end.to(tl.int64) - 1 - back
            at = tl.where(last >= 0, x_ptr + last * PROJECTED, kept_ptr - (last + 1) * CHANNELS)
            exists = (back < PAST + drafts) & ((last >= 0) | (source >= 0))
            latest += (tl.load(at + channel, inside & exists, 0.0),)  # type: ignore[assignment]
        tl.debug_barrier()  # In a small tile, several threads have read each number.
        for back in tl.static_range(PAST + MAX_DRAFTS):
            at = windows_ptr + destination * STATE + back * CHANNELS
            tl.store(at + channel, latest[back], inside & (back < PAST + drafts))


def convolve(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    windows: torch.Tensor,
    chunks: torch.Tensor,
    gate_inputs: GateInputs,
    key_size: int,
    unit_heads: int,
    dtype: torch.dtype,
) -> tuple[torch.Tensor, torch.Tensor]:
    """q, k and v as [tokens, channels] of `dtype`, and the gates. Advances the states' `windows`.

    Those are [states, rows, channels] of `x`'s type, with a row for each draft that there may be.
    The first `unit_heads` heads of `key_size` channels are scaled to length one. The gates are
    float32 [tokens, value heads, 4]: decay - 1, the strength, log2(decay), and a gap.
    """
    (tokens, channels), heads = x.shape, len(gate_inputs.a_log)
    mixed, gates = x.new_empty(x.shape, dtype=dtype), weight.new_empty(tokens, heads, 4)
    rows = max(1, _CHANNELS // triton.next_power_of_2(key_size))
    blocks, past = triton.cdiv(channels, rows * key_size), len(weight) - 1
    _convolve[((len(chunks) + triton.cdiv(tokens, _RUN)) * blocks,)](
        x, weight, bias, windows, chunks, mixed, *gate_inputs, gates, len(chunks), tokens,
        windows.stride(0), x.stride(0), channels, heads, key_size, unit_heads, past, _RUN, rows,
        windows.shape[1] - past, num_warps=4, **launch_options(x.device),
    )  # fmt: skip
    return mixed, gates
