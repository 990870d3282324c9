"""DeepSeek's multi-head latent attention (MLA), in the form that never expands its cache.

A token is compressed to a latent `c`. Head h's key is `K[h] @ c`, followed by a rotary part that
all heads share, and its value is `V[h] @ c`. Both matrices can be moved outside attention:

    q . (K[h] @ c)           = (K[h]^T @ q) . c           `key_up` is *absorbed* into the query
    sum of w * (V[h] @ c)    = V[h] @ (sum of w * c)      `value_up` is applied to the result

Expanding a prompt's keys and values would take fewer operations, but would round differently. A
token must get the same bits whether it is prefilled or decoded, so all take the absorbed form.

For 5 tokens of GLM-4.7-Flash:

    q, key = input_proj(x)                  [5, 768], [5, 512 + 64]
    q = q_b_proj(norm(q))                   [5, 20, 192 + 64]
    absorbed = key_up(q)                    [5, 20, 512]
    rotary = rotate(q[..., 192:])           [5, 20, 64]       `key` is cached in the same call
    attended = attend(absorbed, rotary)     [5, 20, 512]
    update = o_proj(value_up(attended))     [5, 20 * 256] to [parts, 5, 2048]
"""

from dataclasses import dataclass
from typing import cast

import torch

from batchgen.attention.backend import Rule
from batchgen.attention.latent_backend import LatentBackend
from batchgen.attention.latent_heads import LatentHeads
from batchgen.models.layers import ForwardContext
from batchgen.models.spec import Rope
from batchgen.ops.interface import Linear, Norm, Operand


@dataclass(frozen=True, kw_only=True)
class LatentAttention:
    heads: LatentHeads
    input_proj: Linear  # q_a_proj, or q_proj if queries are not compressed, and kv_a_proj_with_mqa
    q_a_layernorm: Norm | None
    q_b_proj: Linear | None
    kv_a_layernorm: Norm
    key_up: Linear  # With `value_up`, it is kv_b_proj. Both come from `Ops.head_linear`.
    value_up: Linear
    o_proj: Linear
    rope: Rope
    rule: Rule
    cache_index: int

    def __call__(self, x: Operand, context: ForwardContext) -> torch.Tensor:
        ops, heads = context.ops, self.heads
        (cache,), slots, backend, plan = context.batch.caches[self.cache_index]

        q, key = self.input_proj(x).tensor_split([-heads.size], 1)
        q = q.contiguous()
        if self.q_b_proj:
            q = self.q_b_proj(ops.add_and_norm(None, q, self.q_a_layernorm, to=self.q_b_proj))
        q = q.view(len(q), heads.queries, -1)
        if self.rope in context.query_scales:
            q *= context.query_scales[self.rope]

        absorbed = self.key_up(q.flatten(1)).view(len(q), heads.queries, heads.rank)
        angles, rotary = context.angles[self.rope], q[..., -heads.rotary_size :]
        rotary = ops.rotate_and_cache_latent(rotary, key, cache, slots, angles, self.kv_a_layernorm)
        attend = cast(LatentBackend, backend).attend_latent
        attended = attend(absorbed, rotary, cache, plan, self.rule)

        values = self.value_up(attended.flatten(1))
        return self.o_proj.in_parts(ops.operand(values, to=self.o_proj))
