"""Cut a step's attention into work items, on the host.

An item is eight int32 numbers:

    0  where the sequence's pages start in the page table
    1  the index of its first query among the step's tokens
    2  that query's position
    3  the item's first row, counting (token, head of the group) pairs from that query
    4  the row after its last
    5  its first key
    6  the key after its last
    7  the slot that receives its softmax state (spans only)

A sequence with one query has too few rows to fill the chip, so each span of its keys is an item.
Any other sequence is cut into blocks of rows, and each block walks all its keys.
"""

from typing import Generic, NamedTuple, TypeVar

import numpy as np

from batchgen_kernels.tiles import AttentionTiles

Array = TypeVar("Array")

# Bounds the memory for span states. Sequences past it run as blocks, with the same result.
MAX_SPANS = 8192


class Work(NamedTuple, Generic[Array]):
    """Padded, so that steps of about the same size have the same shapes."""

    blocks: Array  # [*, 8] items
    block_count: Array  # [1]
    spans: Array  # [*, 8] items
    span_count: Array  # [1]
    merges: Array  # [*, 3]: a token, its first slot, the slot after its last


def plan_work(
    counts: np.ndarray,
    lengths: np.ndarray,
    first_page: np.ndarray,
    group: int,
    tiles: AttentionTiles,
    tokens: int,
) -> Work[np.ndarray]:
    """Plan for sequences with `counts` queries and `lengths` keys, in a step padded to `tokens`."""
    first_token, first_position = np.cumsum(counts) - counts, lengths - counts
    sequences = np.stack([first_page, first_token, first_position])
    spans_each = np.where(counts == 1, -(-lengths // tiles.span), 0)
    spans_each[np.cumsum(spans_each) > MAX_SPANS] = 0
    split = spans_each > 0

    owner, index = _expand(spans_each)
    begin = index * tiles.span
    end = np.minimum(begin + tiles.span, lengths[owner])
    slot = np.arange(len(owner))
    spans = _items(*sequences[:, owner], 0, group, begin, end, slot)
    end_slot = np.cumsum(spans_each)
    merges = np.stack([first_token, end_slot - spans_each, end_slot], 1)[split]

    rows = tiles.prefill.rows
    owner, index = _expand(np.where(split, 0, -(-counts * group // rows)))
    end_row = np.minimum((index + 1) * rows, counts[owner] * group)
    end = first_position[owner] + (end_row - 1) // group + 1
    blocks = _items(*sequences[:, owner], index * rows, end_row, 0, end, 0)

    return Work(
        _padded(blocks, tokens * group // rows + tokens),
        np.array([len(blocks)], np.int32),
        _padded(spans, MAX_SPANS if len(spans) > MAX_SPANS // 4 else MAX_SPANS // 4),
        np.array([len(spans)], np.int32),
        _padded(merges, min(tokens, -(-len(merges) // 256) * 256)),
    )


def _expand(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """[2, 0, 3] -> owners [0, 0, 2, 2, 2] and indices [0, 1, 0, 1, 2]."""
    owner = np.repeat(np.arange(len(counts)), counts)
    return owner, np.arange(len(owner)) - (np.cumsum(counts) - counts)[owner]


def _items(*fields: np.ndarray | int) -> np.ndarray:
    """Items with the most keys first, so that the launch ends on short ones."""
    items = np.stack(np.broadcast_arrays(*fields), 1)
    return items[np.argsort(items[:, 5] - items[:, 6], kind="stable")]


def _padded(rows: np.ndarray, size: int) -> np.ndarray:
    padded = np.zeros((size if len(rows) else 0, rows.shape[1]), np.int32)
    padded[: len(rows)] = rows
    return padded
