"""Gemma's attention within an image, where a token also sees the image's later tokens.

The backends are causal, so an image's rows are computed again here, from the cache. The shapes
depend only on where the image lies in its own sequence, and so the bits do not depend on the batch.
"""

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from batchgen.attention.backend import Rule
from batchgen.models.base import ForwardBatch

# cuDNN's attention is left out, since it compiles a plan for each new shape.
SDPA_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def attend_within_images(
    batch: ForwardBatch, cache_index: int, rule: Rule, q: torch.Tensor, out: torch.Tensor
) -> None:
    """Overwrite those rows of `out`, [tokens, heads * size]."""
    if not batch.images or (batch.images.only_windowed and not rule.window):
        return
    cache, _, backend, _ = batch.caches[cache_index]
    heads, page_size = backend.heads, backend.page_size
    for start, end, rows, pages in batch.images.spans:
        window = rule.window or end
        first_page = max(0, start + 1 - window) // page_size
        own_pages = pages[cache_index][first_page : -(-end // page_size)]
        seen = torch.arange(first_page * page_size, end, device=q.device)
        k, v = backend.plain_cache(cache[:, own_pages]).transpose(1, 2).flatten(2, 3)[:, None]
        if rule.cache_scales:
            k_scale, v_scale = (scales[:, None, None] for scales in rule.cache_scales)
            k, v = (k * k_scale).to(q.dtype), (v * v_scale).to(q.dtype)

        # Rows that came from the prefix cache are left as zeros, to keep the shapes.
        count = rows.stop - rows.start
        queries = F.pad(q[rows].transpose(0, 1), (0, 0, end - start - count, 0))
        is_visible = torch.arange(start, end, device=q.device)[:, None] - seen < window
        with sdpa_kernel(SDPA_KERNELS):
            attended = F.scaled_dot_product_attention(
                queries.reshape(1, heads.keys, -1, heads.size),  # A group's heads share their keys.
                k[:, :, : len(seen)],
                v[:, :, : len(seen)],
                is_visible.repeat(heads.group, 1),
                scale=rule.scale,
            )
        out[rows] = attended.reshape(queries.shape)[:, -count:].transpose(0, 1).flatten(1)
