"""Load a recurrent block: Gated DeltaNet or Mamba 2."""

import torch

from batchgen.models.layers import Recurrent
from batchgen.models.loader.weights import Weights
from batchgen.models.lora.layers import PackedModules
from batchgen.ops.recurrent import RecurrentLayer, RecurrentShape


def load_recurrent(weights: Weights, index: int, shape: RecurrentShape) -> Recurrent:
    spec, home = weights.spec, weights.spec.names.recurrent.format(index)

    def take(name: str, *sizes: int) -> torch.Tensor:
        return weights.checkpoint.take(f"{home}.{name}", *sizes)

    layer = RecurrentLayer.of(
        shape,
        conv_weight=take("conv1d.weight", shape.channels, 1, shape.conv_width),
        conv_bias=take("conv1d.bias", shape.channels) if "conv" in spec.biases else None,
        a_log=take("A_log", shape.value_heads),
        dt_bias=take("dt_bias", shape.value_heads),
        skip=None if shape.delta else take("D", shape.value_heads),
        norm_weight=take("norm.weight", shape.value_size if shape.delta else shape.values),
        eps=spec.norm_eps,
        time_step_limits=spec.time_step_limits,
    )._replace(sigmoid_gate=spec.sigmoid_recurrent_gate)
    own = weights.ops.recurrent(weights.split.recurrent(layer) if weights.split else layer)
    weights.nbytes += own.nbytes

    modules, biased = spec.names.recurrent_in, "recurrent" in spec.biases
    outputs = {
        "in_proj": shape.projected,
        "in_proj_qkv": shape.channels,
        "in_proj_z": shape.values,
        "in_proj_b": shape.value_heads,
        "in_proj_a": shape.value_heads,
        "in_proj_qkvz": shape.channels + shape.values,
        "in_proj_ba": 2 * shape.value_heads,
    }
    in_proj = PackedModules(
        [f"{home}.{module}" for module in modules],
        [outputs[module] for module in modules],
        spec.hidden_size,
        _out_of_key_heads(shape) if "in_proj_qkvz" in modules else None,
    )
    out_proj = PackedModules([f"{home}.out_proj"], [spec.hidden_size], shape.values)
    block = Recurrent(
        in_proj=weights.linear(in_proj, biased, runs=shape.projected_runs),
        layer=own,
        state_index=sum(earlier.recurrent is not None for earlier in spec.layers[:index]),
        out_proj=weights.linear(out_proj, biased, runs=[(spec.hidden_size, 1)]),
    )
    return weights.split.recurrent_block(block, layer, spec.hidden_size) if weights.split else block


def _out_of_key_heads(shape: RecurrentShape) -> torch.Tensor:
    """Qwen3-Next stores each key head's q, k, v and z together, and likewise its b and a."""
    group, rows = shape.value_heads // shape.key_heads, torch.arange(shape.projected, device="cpu")
    qkvz, ba = (x.view(shape.key_heads, -1) for x in rows.tensor_split([shape.columns.strength]))
    sizes = [shape.key_size] * 2 + [group * shape.value_size] * 2
    return torch.cat([part.flatten() for part in (*qkvz.split(sizes, 1), *ba.split(group, 1))])
