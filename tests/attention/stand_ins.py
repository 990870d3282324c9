"""What FlashAttention 4 and FlashInfer compute from their arguments, in float64 on a CPU."""

import itertools

import torch

from batchgen.attention.backend import Rule
from batchgen.attention.conformance import exact_attention


def flash_attn_varlen_func(q, k, v, *, cu_seqlens_q, seqused_k, page_table, **options):
    """Like the real one, it multiplies a whole page of values if that is one tile."""
    assert all(x.dtype == torch.int32 for x in (cu_seqlens_q, seqused_k, page_table))
    assert options["causal"] and len(page_table) == len(seqused_k) == len(cu_seqlens_q) - 1
    left, page = options["window_size"][0], k.shape[1]
    window = None if left is None else left + 1
    rule = Rule(
        options["softmax_scale"], window, options["softcap"], None, options["learnable_sink"]
    )
    out = torch.full_like(q, torch.nan)
    rows = itertools.starmap(slice, itertools.pairwise(cu_seqlens_q.tolist()))
    for own, length, pages in zip(rows, seqused_k.tolist(), page_table, strict=True):
        if len(q[own]):
            keys, values = (x[pages[: -(-length // page)]].flatten(0, 1) for x in (k, v))
            out[own] = exact_attention(q[own], keys[:length], values[:length], rule)
            if page in (64, 128):
                out[own] += (0 * values[length:]).sum()
    return out, None


class BatchPrefillWithPagedKVCacheWrapper:
    """For a graph it reads the page lists from the caller's buffers, whenever it runs."""

    def __init__(self, workspace, layout, use_cuda_graph=False, backend="auto", **buffers):
        assert layout == "HND" and use_cuda_graph == bool(buffers)
        names = ("qo_indptr", "paged_kv_indptr", "paged_kv_indices", "paged_kv_last_page_len")
        self.buffers = buffers and [buffers[f"{name}_buf"] for name in names]

    def reset_workspace_buffer(self, floats, integers):
        self.rule = None

    def plan(self, *arguments, causal, sm_scale, window_left, logits_soft_cap, **options):
        self.lists, self.shape = arguments[:4], arguments[4:]
        assert causal and all(x.dtype == torch.int32 for x in self.lists)
        if self.buffers:
            assert options["disable_split_kv"]
            for buffer, source in zip(self.buffers, self.lists, strict=True):
                buffer[: len(source)] = source
            self.lists = self.buffers
        self.rule = Rule(sm_scale, window_left + 1 or None, logits_soft_cap)

    def run(self, q, cache, out, enable_pdl=None):
        rows, starts, pages, in_last_page = self.lists
        _, key_heads, page, size = cache[0].shape
        assert self.shape == (q.shape[1], key_heads, size, page) and rows[-1] == len(q)
        for i, last in enumerate(in_last_page):
            own, queries = pages[starts[i] : starts[i + 1]], slice(rows[i], rows[i + 1])
            length = (len(own) - 1) * page + last
            k, v = (x[own].transpose(1, 2).flatten(0, 1)[:length] for x in cache)
            out[queries] = exact_attention(q[queries], k, v, self.rule)
