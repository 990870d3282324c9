"""Load a mixture of experts, from any of the layouts in which checkpoints keep one."""

import torch

from batchgen.models.layers import MLP, LatentMoE, MLPAndMoE, MoE
from batchgen.models.loader.weights import Weights
from batchgen.models.lora.layers import PackedModules
from batchgen.models.spec import MoESpec
from batchgen.ops.interface import Experts, Linear, Norm, Stack
from batchgen.ops.quantized import Matrix, can_join, have_one_format, joined, stacked, with_rows
from batchgen.protocol.errors import BatchgenError

# Quantisers split fused experts into modules with these names, whatever the family calls them.
_SPLIT_PARTS = ("gate_proj", "up_proj", "down_proj")


def load_moe(weights: Weights, index: int, moe: MoESpec, shared_size: int) -> MoE | LatentMoE:
    spec, names = weights.spec, weights.spec.names
    homes = [home.format(index) for home in names.moe]
    home = next((h for h in homes if weights.matrices.has(f"{h}.{names.router}")), homes[0])
    if moe.sigmoid:
        name = f"{home}.{names.router}.e_score_correction_bias"
        bias = weights.exact_vector(name, moe.routing.experts)
        moe = moe._replace(routing=moe.routing._replace(sigmoid_bias=bias))
    if moe.sigmoid or moe.factor != 1:
        count, device = moe.routing.experts, weights.checkpoint.device
        scales = torch.full((count,), moe.factor, dtype=torch.float32, device=device)
        moe = moe._replace(routing=moe.routing._replace(scales=scales))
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
    moe = moe._replace(routing=moe.routing._replace(scales=scales))
    in_moe = weights.matrices.has(f"{home}.moe.experts.0.gate_proj")  # as some quantisers save them
    return MLPAndMoE(
        mlp=mlp,
        mlp_norms=norms("pre_feedforward_layernorm", "post_feedforward_layernorm_1"),
        router=_router(weights, home, moe),
        router_norm=Norm(router_scale, None, weights.spec.norm_eps, centres=False),
        experts=_experts(weights, f"{home}.moe" if in_moe else home, moe),
        experts_norms=norms("pre_feedforward_layernorm_2", "post_feedforward_layernorm_2"),
    )


def _router(weights: Weights, home: str, moe: MoESpec) -> Linear:
    spec = weights.spec
    module = PackedModules([f"{home}.{spec.names.router}"], [moe.routing.experts], spec.hidden_size)
    return weights.linear(module, "mlp" in spec.biases, tunable=False)


def _experts(weights: Weights, home: str, moe: MoESpec) -> Experts:
    spec = weights.spec
    count, width = moe.routing.experts, moe.latent_size or spec.hidden_size
    shapes = (
        (count, (1 + spec.gated) * moe.intermediate_size, width),
        (count, width, moe.intermediate_size),
    )
    names = [f"{home}.experts.{part}_proj" for part in ("gate_up" if spec.gated else "up", "down")]
    fused = list(zip(names, shapes, strict=True))
    namings = (spec.names.expert_parts, _SPLIT_PARTS)
    parts = next((p for p in namings if weights.matrices.has(f"{home}.experts.0.{p[0]}")), None)
    split = weights.split
    own = split.own_experts(count) if split else None

    if parts:
        kept = list(range(count)) if own is None else own.tolist()
        gate_up = _one_by_one(weights, home, parts[:-1], shapes[0], kept)
        down = _one_by_one(weights, home, parts[-1:], shapes[1], kept)
        if split:
            weights.checkpoint.skip(f"{home}.experts", {str(i) for i in {*range(count)} - {*kept}})
    elif "mlp" in spec.biases:
        gate_up, down = (_gpt_oss(weights, *pair, own) for pair in fused)
        bias = None if gate_up.bias is None else _gates_first(gate_up.bias)
        gate_up = Stack(with_rows(gate_up.weight, _gates_first), bias)
    else:
        gate_up, down = (_fused(weights, *pair, own) for pair in fused)

    share = split.share(count, own) if split else None
    experts = weights.ops.experts(gate_up, down, moe.routing, spec.activation, share)
    weights.nbytes += experts.nbytes
    weights.movable += experts.tensors()
    return split.experts(experts, moe.routing.chosen) if split else experts


def _fused(
    weights: Weights, name: str, shape: tuple[int, int, int], own: torch.Tensor | None
) -> Stack:
    """All experts from one tensor. As in transformers, its shape tells if it is transposed."""
    may_be = weights.spec.names.experts_transposed
    transposed = may_be and weights.checkpoint.has_other_shape(name, shape)
    return Stack(weights.matrices.take_experts(name, shape, transposed, own), None)


def _one_by_one(
    weights: Weights,
    home: str,
    parts: tuple[str, ...],
    shape: tuple[int, int, int],
    kept: list[int],
) -> Stack:
    """The first expert is read even if it is not `kept`, since all must have its format."""
    _, outputs, inputs = shape
    rows = outputs // len(parts)
    experts: list[Matrix] = []
    biases: list[torch.Tensor] = []
    for expert in sorted({0, *kept}):
        name = f"{home}.experts.{expert}"
        if "mlp" in weights.spec.biases:
            biases += [weights.vector(f"{name}.{part}.bias", rows) for part in parts]
        own = [weights.matrices.take(f"{name}.{part}", rows, inputs) for part in parts]
        if not (can_join(own[0], own[-1]) and have_one_format((experts or own)[0], own[0])):
            raise BatchgenError(
                f"{name} is quantised unlike the rest: a layer's experts must have one format for "
                f"{' and '.join(parts)}, and each expert's parts must share one g_idx"
            )
        experts.append(joined(own))
    last = slice(-len(kept), None)
    bias = torch.cat(biases).view(-1, outputs)[last] if biases else None
    return Stack(stacked(experts[last]), bias)


def _gpt_oss(
    weights: Weights, name: str, shape: tuple[int, int, int], own: torch.Tensor | None
) -> Stack:
    weight = weights.matrices.take_experts(name, shape, transposed=True, own=own)
    bias = weights.vector(name + "_bias", *shape[:2])
    return Stack(weight, bias if own is None else bias[own])


def _gates_first(x: torch.Tensor) -> torch.Tensor:
    """In gpt-oss, the rows of an expert's gate alternate with the others."""
    return torch.cat([x[:, 0::2], x[:, 1::2]], 1)
