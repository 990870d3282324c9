"""Load a layer of latent attention, and cut its kv_b_proj into a matrix for each head."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import cast

import torch
import torch.nn.functional as F

from batchgen.attention.latent_heads import LatentHeads
from batchgen.models.latent_attention import LatentAttention
from batchgen.models.loader.weights import Weights
from batchgen.models.lora.layers import PackedModules
from batchgen.models.spec import LatentSpec, Rope
from batchgen.ops.interface import Linear, Norm
from batchgen.ops.quantized import Quantized

_NORM_EPS = 1e-6  # transformers does not pass rms_norm_eps to the two inner norms.


def load_latent_attention(weights: Weights, index: int, latent: LatentSpec) -> LatentAttention:
    spec, layer, home = weights.spec, weights.spec.layers[index], f"layers.{index}.self_attn."
    heads = cast(LatentHeads, layer.heads)

    def linear(
        names: Sequence[str],
        outputs: list[int],
        inputs: int,
        order: torch.Tensor,
        runs: Sequence[tuple[int, int]],
    ) -> Linear:
        modules = PackedModules([home + name for name in names], outputs, inputs, order)
        return weights.linear(modules, runs=runs)

    def norm(name: str, size: int) -> Norm:
        return weights.norm(home + name, size)._replace(eps=_NORM_EPS)

    rotary = heads.rotary_size
    query_order = _rotary_order(heads.queries, latent.plain_size + rotary, rotary, latent)
    key_order = _rotary_order(1, heads.size, rotary, latent)
    q_a_layernorm = q_b_proj = None
    query_runs, input_runs = [(heads.queries, latent.plain_size + rotary)], []
    if latent.query_rank:
        first_name, first_order = "q_a_proj", torch.arange(latent.query_rank, device="cpu")
        q_a_layernorm = norm("q_a_layernorm", latent.query_rank)
        q_b_proj = linear(
            ["q_b_proj"], [len(query_order)], latent.query_rank, query_order, query_runs
        )
    else:
        first_name, first_order = "q_proj", query_order
        input_runs = [*query_runs, (1, heads.size)]
    input_proj = linear(
        [first_name, "kv_a_proj_with_mqa"],
        [len(first_order), heads.size],
        spec.hidden_size,
        torch.cat([first_order, len(first_order) + key_order]),
        input_runs,
    )
    key_up, value_up = _up_projections(weights, home + "kv_b_proj", heads, latent)
    return LatentAttention(
        heads=replace(heads, queries=len(weights.split.own(heads.queries)))
        if weights.split
        else heads,
        input_proj=input_proj,
        q_a_layernorm=q_a_layernorm,
        q_b_proj=q_b_proj,
        kv_a_layernorm=norm("kv_a_layernorm", heads.rank),
        key_up=key_up,
        value_up=value_up,
        o_proj=weights.out_proj(home + "o_proj", heads.queries * latent.value_size, biased=False),
        rope=cast(Rope, layer.rope),
        rule=layer.rule,
        cache_index=index,  # Every layer of these families has a cache.
    )


def _rotary_order(heads: int, size: int, rotary: int, latent: LatentSpec) -> torch.Tensor:
    """An order of outputs in which element i of a rotary part turns with element i + rotary / 2.

    Queries and keys are reordered alike, so their products do not change.
    """
    order = torch.arange(heads * size, device="cpu").view(heads, size)
    if latent.interleaved:
        pairs = order[:, -rotary:]
        order[:, -rotary:] = torch.cat([pairs[:, 0::2], pairs[:, 1::2]], 1)
    return order.flatten()


def _up_projections(
    weights: Weights, name: str, heads: LatentHeads, latent: LatentSpec
) -> tuple[Linear, Linear]:
    """`key_up` and `value_up`, each with its share of the LoRA adapters."""
    size, lora, split = latent.plain_size + latent.value_size, weights.lora, weights.split
    outputs = heads.queries * size
    own = split.rows([(heads.queries, size)]) if split else None
    head_linear = partial(
        weights.ops.head_linear,
        share=split.share(heads.queries) if split else None,
    )

    def by_head(matrix: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The keys' rows, transposed, and the values'. A query's rotary part meets zeros."""
        rows = matrix.unflatten(0, (-1, size))
        for_keys, for_values = rows.tensor_split([latent.plain_size], 1)
        return F.pad(for_keys.mT, (0, heads.rotary_size)), for_values

    weight = weights.matrices.take(name, outputs, heads.rank, own)
    if isinstance(weight, Quantized):  # Transposed, its scales would vary from term to term.
        weight = weight.expanded()
    key_up, value_up = map(head_linear, by_head(weight))
    weights.movable += key_up.tensors() + value_up.tensors()

    module = PackedModules([name], [outputs], heads.rank, own)
    if lora and (factors := lora.factors(module, weights.spec.names.bases)):
        key_b, value_b = by_head(factors.b)
        a, owners = factors.a.expand(len(key_b), -1, -1), factors.owners.repeat(len(key_b))
        key_up = lora.add(key_up, head_linear(key_b), head_linear(a.mT), owners)
        value_up = lora.add(value_up, head_linear(a), head_linear(value_b), owners)
    weights.nbytes += key_up.nbytes + value_up.nbytes
    return key_up, value_up
