"""Load a mixture of experts, from any of the layouts in which checkpoints keep one."""

import torch

from batchgen.data.errors import BatchgenError
from batchgen.models.layers import MLP, LatentMoE, MLPAndMoE, MoE
from batchgen.models.loader.weights import Weights
from batchgen.models.lora.layers import PackedModules
from batchgen.models.spec import MoESpec
from batchgen.ops.interface import Experts, Linear, Norm, Stack

_FP4_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # A code's top bit is its sign.
_FP4_BLOCK = 32  # weights that share an exponent


def load_moe(weights: Weights, index: int, moe: MoESpec, shared_size: int) -> MoE | LatentMoE:
    spec, names = weights.spec, weights.spec.names
    home = weights.stored([m.format(index) for m in names.moe], f".{names.router}.weight")
    if moe.sigmoid_factor is not None:
        name = f"{home}.{names.router}.e_score_correction_bias"
        bias = weights.exact_vector(name, moe.routing.experts)
        scales = torch.full_like(bias, moe.sigmoid_factor)
        moe = moe._replace(routing=moe.routing._replace(sigmoid_bias=bias, scales=scales))
    experts, router = _experts(weights, home, moe), _router(weights, home, moe)
    if not names.shared_expert:
        return MoE(router=router, experts=experts)

    def linear(name: str, outputs: int, inputs: int) -> Linear:
        return weights.linear(PackedModules([f"{home}.{name}"], [outputs], inputs))

    *inputs, output = (f"{home}.{names.shared_expert}.{part}" for part in names.expert_parts)
    shared_expert = weights.mlp(inputs, output, shared_size)
    if moe.latent_size:
        return LatentMoE(
            router=router,
            fc1_latent_proj=linear("fc1_latent_proj", moe.latent_size, spec.hidden_size),
            experts=experts,
            fc2_latent_proj=linear("fc2_latent_proj", spec.hidden_size, moe.latent_size),
            shared_expert=shared_expert,
        )
    gate_name = names.shared_expert_gate
    gate = linear(gate_name, 1, spec.hidden_size) if gate_name else None
    return MoE(router=router, experts=experts, shared_expert=shared_expert, shared_expert_gate=gate)


def load_mlp_and_moe(weights: Weights, index: int, moe: MoESpec, mlp: MLP) -> MLPAndMoE:
    home, size = f"layers.{index}", weights.spec.hidden_size

    def norms(*names: str) -> tuple[Norm, Norm]:
        before, after = (weights.norm(f"{home}.{name}", size) for name in names)
        return before, after

    scales = weights.exact_vector(f"{home}.router.per_expert_scale", moe.routing.experts)
    router_scale = weights.exact_vector(f"{home}.router.scale", size) * size**-0.5
    return MLPAndMoE(
        mlp=mlp,
        mlp_norms=norms("pre_feedforward_layernorm", "post_feedforward_layernorm_1"),
        router=_router(weights, home, moe),
        router_norm=Norm(router_scale, None, weights.spec.norm_eps, centres=False),
        experts=_experts(weights, home, moe._replace(routing=moe.routing._replace(scales=scales))),
        experts_norms=norms("pre_feedforward_layernorm_2", "post_feedforward_layernorm_2"),
    )


def _router(weights: Weights, home: str, moe: MoESpec) -> Linear:
    spec = weights.spec
    module = PackedModules([f"{home}.{spec.names.router}"], [moe.routing.experts], spec.hidden_size)
    return weights.linear(module, "mlp" in spec.biases, tunable=False)


def _experts(weights: Weights, home: str, moe: MoESpec) -> Experts:
    spec, parts = weights.spec, weights.spec.names.expert_parts
    count, width = moe.routing.experts, moe.latent_size or spec.hidden_size
    shapes = (
        (count, (1 + spec.gated) * moe.intermediate_size, width),
        (count, width, moe.intermediate_size),
    )
    names = [f"{home}.experts.{part}_proj" for part in ("gate_up" if spec.gated else "up", "down")]
    fused = list(zip(names, shapes, strict=True))

    if "mlp" in spec.biases:
        gate_up, down = (_gpt_oss(weights, *pair) for pair in fused)
        gate_up = Stack(*(torch.cat([x[:, 0::2], x[:, 1::2]], 1) for x in gate_up if x is not None))
    elif weights.checkpoint.has(f"{home}.experts.0.{parts[0]}.weight"):
        gate_up = _one_by_one(weights, home, parts[:-1], shapes[0])
        down = _one_by_one(weights, home, parts[-1:], shapes[1])
    else:
        gate_up, down = (_fused(weights, *pair) for pair in fused)

    experts = weights.ops.experts(gate_up, down, moe.routing, spec.activation)
    weights.nbytes += experts.nbytes
    return experts


def _fused(weights: Weights, name: str, shape: tuple[int, int, int]) -> Stack:
    """Where either order may be stored, the shape tells which, as it does in transformers."""
    (experts, outputs, inputs), checkpoint = shape, weights.checkpoint
    if weights.spec.names.experts_transposed and checkpoint.has_other_shape(name, shape):
        return Stack(checkpoint.take(name, experts, inputs, outputs).mT.contiguous(), None)
    return Stack(checkpoint.take(name, *shape), None)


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
