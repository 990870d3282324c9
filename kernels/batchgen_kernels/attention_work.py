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

A span that several such sequences hold in the same pages is *shared*. Their queries become the
rows of one block, so its keys are read once and multiplied as a matrix. For these items, 1 is the
first of their *members*, and 2 the least position among those.
"""

from typing import Generic, NamedTuple, TypeVar

import numpy as np

from batchgen_kernels.tiles import AttentionTiles

Array = TypeVar("Array")

# Bounds the memory for span states. Sequences past it run as blocks, with the same result.
MAX_SPANS = 16384
LEAST_SHARERS = 4  # With fewer, reading a span for each costs less than a mostly empty block.


class Work(NamedTuple, Generic[Array]):
    """Padded to a few sizes, so that steps of about the same size have the same shapes."""

    blocks: Array  # [*, 8] items
    block_count: Array  # [1]
    spans: Array  # [*, 8] items, padded to at least the number of slots
    span_count: Array  # [1]
    shared: Array  # [*, 8] items
    shared_count: Array  # [1]
    members: Array  # [*, 3]: a token, its position, the slot that receives its state
    merges: Array  # [*, 3]: a token, its first slot, the slot after its last


def plan_work(
    counts: np.ndarray,
    lengths: np.ndarray,
    first_page: np.ndarray,
    table: np.ndarray,
    page_size: int,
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
    spans = _items(*sequences[:, owner], 0, group, begin, end, np.arange(len(owner)))
    # Sequences with the same page agree on every key up to its end. A last span is never shared.
    last_page = table[first_page[owner] + (end - 1) // page_size]
    name = np.where(end < lengths[owner], last_page, -1 - np.arange(len(owner)))
    spans, shared, members = _share(spans, name, group, tiles.shared.rows)
    end_slot = np.cumsum(spans_each)
    merges = np.stack([first_token, end_slot - spans_each, end_slot], 1)[split]
    slots = MAX_SPANS if len(owner) > MAX_SPANS // 8 else MAX_SPANS // 8

    rows = tiles.prefill.rows
    owner, index = _expand(np.where(split, 0, -(-counts * group // rows)))
    end_row = np.minimum((index + 1) * rows, counts[owner] * group)
    end = first_position[owner] + (end_row - 1) // group + 1
    blocks = _items(*sequences[:, owner], index * rows, end_row, 0, end, 0)

    return Work(
        *_listed(blocks, tokens * group // rows + tokens),
        *_listed(spans, slots),
        *_listed(shared, slots // LEAST_SHARERS + slots * group // tiles.shared.rows),
        _padded(members, slots),
        _padded(merges, min(tokens, -(-len(merges) // 1024) * 1024)),
    )


def _share(
    spans: np.ndarray, name: np.ndarray, group: int, rows: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Gather spans of equal `name`. Returns the other spans, the shared items and the members."""
    order = np.argsort(name, kind="stable")
    sizes = np.diff(np.flatnonzero(np.diff(name[order], prepend=np.nan, append=np.nan)))
    is_shared = np.repeat(sizes >= LEAST_SHARERS, sizes)
    members, sizes = spans[order[is_shared]], sizes[sizes >= LEAST_SHARERS]
    first = np.cumsum(sizes) - sizes
    least_position = np.minimum.reduceat(members[:, 2], first)

    owner, index = _expand(-(-sizes * group // rows))
    page, _, _, _, _, begin, end, _ = members[first[owner]].T
    end_row = np.minimum((index + 1) * rows, sizes[owner] * group)
    shared = _items(page, first[owner], least_position[owner], index * rows, end_row, begin, end, 0)
    return spans[np.sort(order[~is_shared])], shared, members[:, [1, 2, 7]]


def _expand(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """[2, 0, 3] -> owners [0, 0, 2, 2, 2] and indices [0, 1, 0, 1, 2]."""
    owner = np.repeat(np.arange(len(counts)), counts)
    return owner, np.arange(len(owner)) - (np.cumsum(counts) - counts)[owner]


def _items(*fields: np.ndarray | int) -> np.ndarray:
    return np.stack(np.broadcast_arrays(*fields), 1)


def _listed(items: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Items with the most keys first, so that the launch ends on short ones, and their count."""
    order = np.argsort(items[:, 5] - items[:, 6], kind="stable")
    return _padded(items[order], size), np.array([len(items)], np.int32)


def _padded(rows: np.ndarray, size: int) -> np.ndarray:
    padded = np.zeros((size if len(rows) else 0, rows.shape[1]), np.int32)
    padded[: len(rows)] = rows
    return padded
