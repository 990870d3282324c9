"""Load a layer's experts, from any of the layouts in which checkpoints keep them."""

import torch

from batchgen.data.errors import BatchgenError
from batchgen.models.base import PackedModules
from batchgen.models.layers import MoE
from batchgen.models.loader.weights import Weights
from batchgen.ops.interface import Routing, Stack

_FP4_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # A code's top bit is its sign.
_FP4_BLOCK = 32  # weights that share an exponent


def load_moe(weights: Weights, index: int, routing: Routing, intermediate_size: int) -> MoE:
    spec, names, biased = weights.spec, weights.spec.names, "mlp" in weights.spec.biases
    home = weights.stored([m.format(index) for m in names.moe], f".{names.router}.weight")
    shapes = (
        (routing.experts, 2 * intermediate_size, spec.hidden_size),
        (routing.experts, spec.hidden_size, intermediate_size),
    )
    fused = [f"{home}.experts.{part}_proj" for part in ("gate_up", "down")]

    if biased:
        gate_up, down = (_gpt_oss(weights, *pair) for pair in zip(fused, shapes, strict=True))
        gate_up = Stack(*(torch.cat([x[:, 0::2], x[:, 1::2]], 1) for x in gate_up if x is not None))
    elif weights.checkpoint.has(f"{home}.experts.0.{names.expert_parts[0]}.weight"):
        gate_up = _one_by_one(weights, home, names.expert_parts[:2], shapes[0])
        down = _one_by_one(weights, home, names.expert_parts[2:], shapes[1])
    else:
        gate_up, down = (Stack(weights.checkpoint.take(fused[i], *shapes[i]), None) for i in (0, 1))

    experts = weights.ops.experts(gate_up, down, routing, spec.activation)
    weights.nbytes += experts.nbytes
    router = PackedModules([f"{home}.{names.router}"], [routing.experts], spec.hidden_size)
    return MoE(router=weights.linear(router, biased, tunable=False), experts=experts)


def _one_by_one(
    weights: Weights, home: str, parts: tuple[str, ...], shape: tuple[int, int, int]
) -> Stack:
    experts, outputs, inputs = shape
    names = [
        f"{home}.experts.{expert}.{part}.weight" for expert in range(experts) for part in parts
    ]
    tensors = [weights.checkpoint.take(name, outputs // len(parts), inputs) for name in names]
    return Stack(torch.cat(tensors).view(shape), None)


def _gpt_oss(weights: Weights, name: str, shape: tuple[int, int, int]) -> Stack:
    """Its weights are MXFP4 or else transposed, and the rows of its gates alternate with others."""
    (experts, outputs, inputs), take = shape, weights.checkpoint.take
    if weights.checkpoint.has(name + "_blocks"):
        blocks = (experts, outputs, inputs // _FP4_BLOCK)
        codes = take(name + "_blocks", *blocks, _FP4_BLOCK // 2, packed=True)
        weight = expand_mxfp4(name, codes, take(name + "_scales", *blocks, packed=True))
    else:
        weight = take(name, experts, inputs, outputs).mT.contiguous()
    return Stack(weight, weights.vector(name + "_bias", experts, outputs))


def expand_mxfp4(name: str, codes: torch.Tensor, exponents: torch.Tensor) -> torch.Tensor:
    """Two codes to a byte, the low half first, to bfloat16. That holds every weight exactly."""
    if exponents.max() > 252:
        raise BatchgenError(f"{name} has an MXFP4 scale that is NaN or too large for float32")

    def table(values: list[float] | list[list[float]]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.float32, device=codes.device)

    signed = [sign * size for sign in (1.0, -1.0) for size in _FP4_MAGNITUDES]
    pairs = table([[signed[byte & 15], signed[byte >> 4]] for byte in range(256)])
    scales = table([2.0 ** (exponent - 127) for exponent in range(253)])
    out = codes.new_empty((*codes.shape, 2), dtype=torch.bfloat16)
    for expert, own_codes, own_exponents in zip(out, codes, exponents, strict=True):
        expert.copy_(pairs[own_codes.int()] * scales[own_exponents.int()][..., None, None])
    return out.flatten(2)
