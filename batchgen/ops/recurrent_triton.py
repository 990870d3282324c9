"""The operation of `recurrent.py` as Triton kernels. The host never reads `chunks`."""

import torch

from batchgen.ops.recurrent import MAX_PENDING_UPDATES, RecurrentLayer, RecurrentShape
from batchgen_kernels import recurrent_inputs, recurrent_norm, recurrent_scan, recurrent_tiled
from batchgen_kernels.operands import Operand, Pieces


def recur(
    x: torch.Tensor,
    layer: RecurrentLayer,
    states: torch.Tensor,
    chunks: torch.Tensor,
    pieces: Pieces,
    invariant: bool,
) -> Operand:
    """Unless `invariant`, long chunks of bfloat16 go to the tensor cores."""
    shape, at = layer.shape, layer.shape.columns
    chunks = chunks[:, :4].contiguous()
    tiled = not invariant and x.dtype == torch.bfloat16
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
        states[:, shape.window_start :],
        chunks,
        gate_inputs,
        shape.key_size,
        unit_heads=2 * shape.key_heads if shape.delta else 0,
        dtype=torch.bfloat16 if tiled else torch.float32,
    )

    out = mixed.new_empty(len(x), shape.values)
    tensors = recurrent_scan.Tensors(*shape.split(mixed), gates, layer.skip, states, chunks, out)
    if tiled:
        recurrent_tiled.scan_tiles(tensors, shape.delta)
    limit = recurrent_tiled.MIN_TOKENS if tiled else None
    recurrent_scan.scan(tensors, _pending(states, shape), shape.delta, limit)
    gate, weight = x[:, at.gate :], layer.norm_weight
    if whole := layer.whole:  # The order of the norm's sums follows the width of its row.
        out, gate = whole.gather(out), whole.gather(gate[:, : shape.values])
        weight = whole.norm_weight
    norm = weight, layer.eps, shape.norm_size
    return recurrent_norm.gated_norm(out, gate, *norm, not shape.delta, pieces, layer.sigmoid_gate)


def _pending(states: torch.Tensor, shape: RecurrentShape) -> recurrent_scan.Pending:
    end = shape.pending_start + MAX_PENDING_UPDATES * shape.update_size
    updates = states[:, shape.pending_start : end].unflatten(1, (MAX_PENDING_UPDATES, -1))
    return recurrent_scan.Pending(states[:, end:], updates)
