"""Cut a step's attention into work items, on the host. An item is some rows and a range of keys.

A *row* is one query head of one token, among those that share a key head. With 2 rows to a token,
spans of 256 keys and blocks of 128 rows, this step becomes:

    a decoding sequence of 300 tokens    spans    rows 0-2: keys 0-256, and keys 256-300
    a new prompt of 100 tokens           blocks   rows 2-130: keys 0-64; rows 130-202: keys 0-100

A sequence with one query has too few rows to fill the chip, so each *span* of its keys is an item.
A span that several such sequences hold in the same pages is *shared*. Their queries are its
*members*, and are the rows of one item, so its keys are read once and multiplied as a matrix.

Any other sequence is cut into *blocks* of rows, and each block walks all its keys. Neighbours with
a long prefix in common fill blocks together. Such a block walks the prefix, and then a *tail* for
each sequence in it: an item with that sequence's rows and the rest of its keys.
"""

from typing import Generic, NamedTuple, TypeVar

import numpy as np

from batchgen_kernels.launch import AttentionTiles
from batchgen_kernels.ragged import ranges

Array = TypeVar("Array")

# Bounds the memory for span states. Sequences past it run as blocks, with the same result.
MAX_SPANS = 16384
LEAST_SHARERS = 4  # With fewer, reading a span for each costs less than a mostly empty block.


class Item(NamedTuple, Generic[Array]):
    """The columns of a table of items. The kernel reads a row into this same record."""

    first_page: Array  # where the sequence's pages start in the page table
    first_row: Array
    end_row: Array
    first_key: Array
    end_key: Array
    least_position: Array  # none of its rows is before this
    slot: Array  # a span's: where its softmax state is stored
    first_tail: Array  # a block's tails, as indices into its table
    end_tail: Array


class Work(NamedTuple, Generic[Array]):
    """Padded to a few sizes, so that steps of about the same size have the same shapes."""

    positions: Array  # [tokens]
    blocks: Array  # items, and after them their tails
    block_count: Array  # [1]
    spans: Array  # items, padded to at least the number of slots
    span_count: Array  # [1]
    shared: Array  # items
    shared_count: Array  # [1]
    members: Array  # [*, 2]: a token, and the slot that receives its state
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
    first_token = np.cumsum(counts) - counts
    positions = np.zeros(tokens, np.int32)
    owner, index = ranges(counts)
    positions[: len(owner)] = (lengths - counts)[owner] + index

    def prefix_name(owner: np.ndarray, end: np.ndarray) -> np.ndarray:
        """Sequences with the same page agree on every key up to its end."""
        return np.asarray(table[first_page[owner] + (end - 1) // page_size])

    spans_each = np.where(counts == 1, -(-lengths // tiles.span), 0)
    spans_each[np.cumsum(spans_each) > MAX_SPANS] = 0
    split, end_slot = spans_each > 0, np.cumsum(spans_each)
    merges = np.stack([first_token, end_slot - spans_each, end_slot], 1)[split]
    owner, index = ranges(spans_each)
    slot, row, length = np.arange(len(owner)), first_token[owner] * group, lengths[owner]
    begin = index * tiles.span
    end = np.minimum(begin + tiles.span, length)
    spans = _table(*Item(first_page[owner], row, row + group, begin, end, length - 1, slot, 0, 0))
    name = np.where(end < length, prefix_name(owner, end), -1 - slot)  # A last span is not shared.
    spans, shared, members = _share(spans, name, group, tiles.shared.rows)
    slots = MAX_SPANS if len(slot) > MAX_SPANS // 8 else MAX_SPANS // 8

    rows, blocks, tails = tiles.prefill.rows, spans[:0], spans[:0]
    if not split.all():
        # Sequences join if their tails would at most double a block's walk.
        prefix = (lengths - counts) // tiles.span * tiles.span
        willing = (counts > 1) & ((lengths - prefix) * rows <= prefix * counts * group)
        own = np.arange(len(counts))
        name = np.where(willing, prefix_name(own, prefix), -1 - own)
        blocks, tails = _blocks(counts, first_page, prefix, name, split, positions, group, rows)

    return Work(
        positions,
        *_listed(blocks, 2 * tokens * group // rows + tokens, tails),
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
    sizes = np.diff(_run_edges(name[order]))
    is_shared = np.repeat(sizes >= LEAST_SHARERS, sizes)
    members, sizes = Item(*spans[order[is_shared]].T), sizes[sizes >= LEAST_SHARERS]
    first = np.cumsum(sizes) - sizes
    least_position = np.minimum.reduceat(members.least_position, first)

    owner, first_row, end_row = _cut(first * group, (first + sizes) * group, rows)
    shared = Item(*(field[first[owner]] for field in members))._replace(
        first_row=first_row, end_row=end_row, least_position=least_position[owner]
    )
    alone = spans[np.sort(order[~is_shared])]
    return alone, _table(*shared), _table(members.first_row // group, members.slot)


def _blocks(
    counts: np.ndarray,
    first_page: np.ndarray,
    prefix: np.ndarray,
    name: np.ndarray,
    split: np.ndarray,
    positions: np.ndarray,
    group: int,
    rows: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Blocks and tails for the sequences that are not `split`. Neighbours of equal `name` join."""
    starts, edges = np.append(0, np.cumsum(counts)) * group, _run_edges(name)
    kept = ~split[edges[:-1]]
    _, first_row, end_row = _cut(starts[edges[:-1][kept]], starts[edges[1:][kept]], rows)
    first, last = (np.searchsorted(starts, row, "right") - 1 for row in (first_row, end_row - 1))

    def walk(owner: np.ndarray, a: np.ndarray, z: np.ndarray, begin: np.ndarray) -> np.ndarray:
        end, least = positions[(z - 1) // group] + 1, positions[a // group]
        return _table(*Item(first_page[owner], a, z, begin, end, least, 0, 0, 0))

    blocks, mixed = walk(first, first_row, end_row, 0 * first), first < last
    tails_each = (last - first + 1) * mixed
    end_tail = len(blocks) + np.cumsum(tails_each)
    fields = Item(*blocks.T)  # views of its columns
    fields.end_key[mixed] = fields.least_position[mixed] = prefix[first][mixed]
    fields.first_tail[:], fields.end_tail[:] = end_tail - tails_each, end_tail
    block, index = ranges(tails_each)
    owner = first[block] + index
    own_rows = (np.clip(starts[owner + i], first_row[block], end_row[block]) for i in (0, 1))
    return blocks, walk(owner, next(own_rows), next(own_rows), prefix[owner])


def _run_edges(names: np.ndarray) -> np.ndarray:
    """[7, 7, 3] -> [0, 2, 3]"""
    return np.flatnonzero(np.diff(names, prepend=np.nan, append=np.nan))


def _cut(begin: np.ndarray, end: np.ndarray, size: int) -> tuple[np.ndarray, ...]:
    """Cut ranges into pieces of at most `size`. Returns each piece's range, begin and end."""
    owner, index = ranges(-((begin - end) // size))
    start = begin[owner] + index * size
    return owner, start, np.minimum(start + size, end[owner])


def _table(*fields: np.ndarray | int) -> np.ndarray:
    return np.stack(np.broadcast_arrays(*fields), 1)


def _listed(items: np.ndarray, size: int, *others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Items with the most keys first, so that the launch ends on short ones, and their count."""
    order = np.argsort(Item(*items.T).first_key - Item(*items.T).end_key, kind="stable")
    return _padded(np.concatenate([items[order], *others]), size), np.array([len(items)], np.int32)


def _padded(rows: np.ndarray, size: int) -> np.ndarray:
    padded = np.zeros((size if len(rows) else 0, rows.shape[1]), np.int32)
    padded[: len(rows)] = rows
    return padded
