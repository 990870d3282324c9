"""The operation of `recurrent.py` as Triton kernels. The host never reads `chunks`."""

import torch

from batchgen.ops.recurrent import TILE_TOKENS, RecurrentLayer, RecurrentShape
from batchgen_kernels import recurrent_inputs, recurrent_norm, recurrent_scan, recurrent_tiled
from batchgen_kernels.operands import Operand, Pieces


def recur(
    x: torch.Tensor,
    layer: RecurrentLayer,
    states: torch.Tensor,
    chunks: torch.Tensor,
    pieces: Pieces,
) -> Operand:
    """bfloat16 goes to the tensor cores in tiles, and other types go a token at a time."""
    shape, at, tiled = layer.shape, layer.shape.columns, x.dtype == torch.bfloat16
    windows = states[:, shape.window_start :].view(x.dtype)[:, : shape.window_rows * shape.channels]
    gate_inputs = recurrent_inputs.GateInputs(
        x[:, at.time_step :],
        x[:, at.strength :] if shape.delta else None,
        layer.a_log,
        layer.dt_bias,
        *layer.time_step_limits,
    )
    mixed, gates = recurrent_inputs.convolve(
        x.narrow(1, at.convolved, shape.channels),
        layer.conv_weight,
        layer.conv_bias,
        windows.unflatten(1, (shape.window_rows, -1)),
        chunks,
        gate_inputs,
        shape.key_size,
        unit_heads=2 * shape.key_heads if shape.delta else 0,
        dtype=torch.bfloat16 if tiled else torch.float32,
    )

    out = mixed.new_empty(len(x), shape.values)
    tensors = recurrent_scan.Tensors(*shape.split(mixed), gates, layer.skip, states, chunks, out)
    if tiled:
        recurrent_tiled.scan_tiles(tensors, _tokens(states, shape), TILE_TOKENS, shape.delta)
    else:
        recurrent_scan.scan(tensors, _updates(states, shape), shape.delta)
    gate, weight = x[:, at.gate :], layer.norm_weight
    if whole := layer.whole:  # The order of the norm's sums follows the width of its row.
        out, gate = whole.gather(out), whole.gather(gate[:, : shape.values])
        weight = whole.norm_weight
    norm = weight, layer.eps, shape.norm_size
    return recurrent_norm.gated_norm(out, gate, *norm, not shape.delta, pieces, layer.sigmoid_gate)


def _updates(states: torch.Tensor, shape: RecurrentShape) -> recurrent_scan.PendingUpdates:
    ends, updates = _pending(states, shape, shape.pending_updates)
    updates = updates.unflatten(1, (-1, shape.update_size))
    return recurrent_scan.PendingUpdates(ends.view(torch.int32), updates)


def _tokens(states: torch.Tensor, shape: RecurrentShape) -> recurrent_tiled.PendingTokens:
    counts, gates, k, v = _pending(states, shape, shape.pending_tokens)
    k, v = k.view(torch.bfloat16), v.view(torch.bfloat16)
    return recurrent_tiled.PendingTokens(counts.view(torch.int32), gates, k, v)


def _pending(states: torch.Tensor, shape: RecurrentShape, sizes: list[int]) -> list[torch.Tensor]:
    return list(states.narrow(1, shape.pending_start, sum(sizes)).split(sizes, 1))
