"""FlashAttention 4: the flash-attn-4 package, which compiles its kernels as they are needed.

It has two ways to load keys. If a page is exactly one of its tiles, the GPU's copy engine (TMA)
fetches the page whole, unwritten slots included. Their weight is 0, but 0 times NaN is NaN. With
any other size of page, it gathers only the rows that the sequence has.

So a large step, where the copy engine pays, first zeroes the values in those slots. A step that
fits a graph leaves the cache alone, and presents each page as pieces smaller than any tile.
"""

import os
import warnings

import numpy as np
import torch
from huggingface_hub import cached_assets_path

from batchgen.attention.backend import (
    GRAPH_TOKENS,
    Backend,
    Batch,
    Heads,
    Plan,
    Rule,
    power_of_two,
)
from batchgen.attention.library import import_quietly
from batchgen.protocol.errors import BatchgenError
from batchgen_kernels.ragged import ranges

_PIECE = 32  # tokens


class Flash4Backend(Backend):
    page_size = 128  # FlashAttention 4's tile size, for heads of up to 128
    features = frozenset({"window", "soft_cap", "sinks"})

    def __init__(self, heads: Heads, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(heads, dtype, device)
        if dtype == torch.float32:
            raise BatchgenError("it has no float32")
        if heads.size % 16:
            raise BatchgenError(f"it takes head sizes in multiples of 16, not {heads.size}")
        _set_up_compiler()
        self._attention = import_quietly("flash_attn.cute").flash_attn_varlen_func
        warnings.filterwarnings("ignore", "Argument aux_data")  # with every kernel it compiles

    def can_replay(self, batch: Batch) -> bool:
        return True

    def plan(self, batch: Batch, tokens: int) -> Plan[np.ndarray]:
        """Pad the arrays with empty sequences, so that few CUDA graphs serve all steps."""
        rows = min(tokens, power_of_two(len(batch.counts), 16))
        counts, lengths, first_page = (
            np.pad(x, (0, rows - len(x))) for x in (batch.counts, batch.lengths, batch.first_page)
        )
        width = power_of_two(-(-int(lengths.max()) // self.page_size), 8)
        table = batch.pages.take(first_page[:, None] + range(width), mode="clip")
        unwritten: tuple[np.ndarray, ...] = ()
        if tokens > GRAPH_TOKENS:
            unwritten = self._unwritten_slots(batch)
        else:  # as `_in_pieces` numbers them
            pieces = self.page_size // _PIECE
            table = (table[..., None] * (self.heads.keys * pieces) + range(pieces)).reshape(
                rows, -1
            )
        arrays = (table, np.append(0, counts.cumsum()), lengths)
        return Plan((*(x.astype(np.int32) for x in arrays), *unwritten))

    def _unwritten_slots(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        """The page and the place of each. Draft tokens can end in the same page."""
        last = batch.first_page + (batch.lengths - 1) // self.page_size
        pages, which = np.unique(batch.pages[last], return_inverse=True)
        written = np.zeros(len(pages), np.int64)
        np.maximum.at(written, which, (batch.lengths - 1) % self.page_size + 1)
        owner, index = ranges(last - batch.first_page)
        written[np.isin(pages, batch.pages[batch.first_page[owner] + index])] = self.page_size
        owner, index = ranges(self.page_size - written)
        return pages[owner].astype(np.int64), written[owner] + index

    def attend(
        self,
        q: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        plan: Plan[torch.Tensor],
        rule: Rule,
    ) -> torch.Tensor:
        table, starts, lengths, *unwritten = plan.arrays
        if unwritten:
            pages, places = unwritten
            # As int64 there are fewer elements to index. A Python 0 would need an upload.
            words = values.view(torch.int64)
            words[pages, :, places] = words.new_zeros(())
            cache = keys.transpose(1, 2), values.transpose(1, 2)
        else:
            cache = _in_pieces(keys), _in_pieces(values)
        results: tuple[torch.Tensor, ...] = self._attention(
            q,
            *cache,
            cu_seqlens_q=starts,
            seqused_k=lengths,
            page_table=table,
            softmax_scale=rule.scale,
            causal=True,
            window_size=(rule.window - 1, 0) if rule.window else (None, None),
            softcap=rule.soft_cap or 0.0,
            learnable_sink=rule.sinks,
        )
        return results[0]


def _in_pieces(cache: torch.Tensor) -> torch.Tensor:
    """A view, [pieces, tokens, key heads, size]. Piece n starts n pieces into the cache's memory.

    Only those that start in the first head of a page mean anything.
    """
    pages, heads, page_size, size = cache.shape
    count = ((pages - 1) * heads + 1) * page_size // _PIECE
    strides = (_PIECE * size, size, page_size * size, 1)
    return cache.as_strided((count, _PIECE, heads, size), strides)


def _set_up_compiler() -> None:
    """Set the environment variables that flash-attn-4 reads on import.

    Without them, every process compiles its kernels again and prints compiler warnings.
    """
    os.environ.setdefault("CUTE_DSL_WARNINGS_IGNORE", "1")
    os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")
    if "FLASH_ATTENTION_CUTE_DSL_CACHE_DIR" not in os.environ:
        folder = cached_assets_path("batchgen", "kernels", "flash-attn-4")
        os.environ["FLASH_ATTENTION_CUTE_DSL_CACHE_DIR"] = str(folder)
