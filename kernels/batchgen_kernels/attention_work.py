"""Cut a step's attention into work items, on the host. An item is some rows and a range of keys.

A *row* is one query head of one token, among those that share a key head. With 2 rows to a token,
spans of 512 keys and blocks of 128 rows, this step becomes:

    a decoding sequence of 600 tokens    spans    rows 0-2: keys 0-512, and keys 512-600
    a new prompt of 100 tokens           blocks   rows 2-130: keys 0-64; rows 130-202: keys 0-100

A sequence with one query has too few rows to fill the chip, so each *span* of its keys is an item,
which leaves its softmax state in a *slot*. Where several such sequences hold the same pages, a
*shared* item takes those keys. Their queries are its *members*, so the keys are read once and
multiplied as a matrix. If the shared pages end inside a span, each sequence *resumes* from there.

Any other sequence is cut into *blocks* of rows, and each block walks all its keys. Neighbours with
a long prefix in common fill blocks together. Such a block walks the prefix, and then a *tail* for
each sequence in it: an item with that sequence's rows and the rest of its keys.
"""

from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from batchgen_kernels.launch import AttentionTiles
from batchgen_kernels.ragged import grown, ranges

Array = TypeVar("Array")

# Bounds the memory for span states. Sequences past it run as blocks, with the same result.
MAX_SPANS = 16384
# Below these, reading the keys for each sequence costs less than a mostly empty shared item.
MIN_SHARERS, MIN_SHARED_KEYS = 4, 1024  # The keys are counted once for each sharer.


class Item(NamedTuple):
    """The columns of a table of items. The kernel reads one of its rows into this same record."""

    first_page: Any  # where the sequence's pages start in the page table
    first_row: Any
    end_row: Any
    first_key: Any
    end_key: Any
    min_position: Any  # of its rows
    slot: Any = 0  # a span's: where its softmax state is stored
    resumes: Any = 0  # a span's: whether a shared item has begun that state
    first_tail: Any = 0  # a block's tails, as indices into its table
    end_tail: Any = 0
    reach: Any = 0  # a block's: the largest `end_key` of itself and its tails


class Work(NamedTuple, Generic[Array]):
    """Each set of shapes needs a CUDA graph, so arrays are either empty or amply padded."""

    page_table: Array
    positions: Array  # [tokens]
    block_count: Array  # [1], like the next two
    span_count: Array
    shared_count: Array
    blocks: Array  # items, and after them their tails
    spans: Array  # items, padded to at least the number of slots
    shared: Array  # items
    members: Array  # [*, 2]: a token, and the slot that receives its state
    merges: Array  # [*, 3]: a token, its first slot, the slot after its last


class Sequences(NamedTuple):
    """A step's sequences. Equal pages mean equal keys, from the start to the end of that page.

    Under a sliding window, a sequence's first live page may stand in for all earlier ones. Of
    sequences with a page in common, the shortest still has every key before it that any can see.
    """

    counts: np.ndarray  # queries
    lengths: np.ndarray  # keys, this step's included
    first_page: np.ndarray  # where each one's pages start in `pages`
    pages: np.ndarray
    page_size: int

    def prefix_name(self, owner: np.ndarray | slice, keys: np.ndarray) -> np.ndarray:
        """A number that is equal for sequences whose first `keys` keys are the same."""
        at = self.first_page[owner] + (keys - 1) // self.page_size
        return np.asarray(self.pages.take(at, mode="clip"))

    def is_evicted(self, owner: np.ndarray | slice, keys: np.ndarray) -> np.ndarray:
        """Whether a sliding window has freed the first `keys` keys. More keys must follow them."""
        return np.asarray(
            self.prefix_name(owner, keys) == self.prefix_name(owner, keys + self.page_size)
        )


def plan_work(step: Sequences, group: int, tiles: AttentionTiles, tokens: int) -> Work[np.ndarray]:
    """Plan a step that is padded to `tokens`, with `group` rows to a token."""
    capacity = _default_capacity(tokens)
    if len(step.pages) > 64 * capacity:  # Leave out the gaps between sequences.
        used = -(-step.lengths // step.page_size)
        owner, index = ranges(used)
        pages = step.pages[step.first_page[owner] + index]
        step = step._replace(first_page=np.cumsum(used) - used, pages=pages)
    counts, lengths = step.counts, step.lengths
    first_token = np.cumsum(counts) - counts
    owner, index = ranges(counts)
    positions = (lengths - counts)[owner] + index

    edges = tiles.span_edges(int(lengths.max()))
    spans_each = np.searchsorted(edges, lengths) * (counts == 1)
    spans_each[np.cumsum(spans_each) > MAX_SPANS] = 0
    split, end_slot = spans_each > 0, np.cumsum(spans_each)
    merges = np.stack([first_token, end_slot - spans_each, end_slot], 1)[split]
    slots = min(grown(int(end_slot[-1]), 6 * capacity), MAX_SPANS)
    spans, shared, members = _spans(step, first_token, spans_each, edges, group, tiles.shared.rows)

    rows, blocks, tails = tiles.prefill.rows, spans[:0], spans[:0]
    if not split.all():
        blocks, tails = _blocks(step, split, positions, group, rows)
    items = np.concatenate([blocks, tails])
    return Work(
        _padded(step.pages, grown(len(step.pages), 64 * capacity)),
        _padded(positions, tokens),
        np.array([len(blocks)], np.int32),
        np.array([len(spans)], np.int32),
        np.array([len(shared)], np.int32),
        _padded(items, grown(len(items), 2 * tokens * group // rows + capacity)),
        _padded(spans, slots),
        _padded(shared, grown(len(shared), capacity)),
        _padded(members, slots),
        _padded(merges, min(tokens, grown(len(merges), capacity))),
    )


def with_pages(work: Work[np.ndarray], pages: np.ndarray) -> Work[np.ndarray] | None:
    """The same work for another kind of layer, whose pages lie as those planned for did.

    Sequences that share a prefix in one kind have the same keys there in every kind.
    """
    if len(pages) > 64 * _default_capacity(len(work.positions)):
        return None  # `plan_work` has compacted the page table.
    return work._replace(page_table=_padded(pages, len(work.page_table)))


def _default_capacity(tokens: int) -> int:
    """How many sequences, of a few thousand keys each, the arrays hold before they must grow."""
    return max(min(tokens, 2048), 128)


def _spans(
    step: Sequences,
    first_token: np.ndarray,
    spans_each: np.ndarray,
    edges: np.ndarray,
    group: int,
    rows: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The decoding sequences' own items, their shared items, and the members of those."""
    owner, index = ranges(spans_each)  # for each slot
    begin, end = edges[index], np.minimum(edges[index + 1], step.lengths[owner])
    middle = begin.copy()  # where a span's shared part ends
    shared, members = np.zeros((0, len(Item._fields)), np.int32), np.zeros((0, 2), np.int32)

    prefix = _shared_prefixes(step, spans_each > 0)[owner]
    if len(slot := np.flatnonzero(prefix > begin)):
        slot = slot[~step.is_evicted(owner[slot], np.minimum(prefix, end)[slot])]
    if len(slot):
        stop = np.minimum(prefix, end)[slot]
        # A page that is longer than a span has a name for each of its spans.
        name = step.prefix_name(owner[slot], stop).astype(np.int64) * len(edges) + index[slot]
        order = np.lexsort((step.lengths[owner[slot]], name))  # Use the shortest one's pages.
        slot, stop, runs = slot[order], stop[order], _run_edges(name[order])
        sizes, keys = np.diff(runs), (stop - begin[slot])[runs[:-1]]
        is_worthwhile = (sizes >= MIN_SHARERS) & (sizes * keys >= MIN_SHARED_KEYS)
        kept, sizes = np.repeat(is_worthwhile, sizes), sizes[is_worthwhile]
        slot = slot[kept]
        middle[slot] = stop[kept]
        first = np.cumsum(sizes) - sizes
        run, first_row, end_row = _cut(first * group, (first + sizes) * group, rows)
        one = slot[first[run]]
        pages = step.first_page[owner[one]]
        shared = _longest_first(
            Item(pages, first_row, end_row, begin[one], middle[one], middle[one])
        )
        members = np.stack([first_token[owner[slot]], slot], 1)

    own = np.flatnonzero(middle < end)
    row, pages, start = first_token[owner[own]] * group, step.first_page[owner[own]], middle[own]
    position, resumes = step.lengths[owner[own]] - 1, start > begin[own]
    spans = Item(pages, row, row + group, start, end[own], position, own, resumes)
    return _longest_first(spans), shared, members


def _shared_prefixes(step: Sequences, decoding: np.ndarray) -> np.ndarray:
    """How many keys each sequence shares with enough others, in whole pages before its last key."""
    max_pages = (step.lengths - 1) // step.page_size * decoding

    def is_shared(pages: np.ndarray) -> np.ndarray:
        page = step.pages.take(last := step.first_page + pages - 1, mode="clip")
        name = np.where(pages <= max_pages, page + 1, 0)
        is_evicted = page == step.pages.take(last + 1, mode="clip")
        return np.asarray(((np.bincount(name)[name] >= MIN_SHARERS) | is_evicted) & (name > 0))

    found = np.zeros_like(max_pages)
    if is_shared(found + 1).any():
        for bit in reversed(range(int(max_pages.max()).bit_length())):  # a binary search, for all
            found += is_shared(found + (1 << bit)) * (1 << bit)
    return np.asarray(found * step.page_size)


def _blocks(
    step: Sequences, split: np.ndarray, positions: np.ndarray, group: int, rows: int
) -> tuple[np.ndarray, np.ndarray]:
    """Blocks and tails for the sequences that are not `split` into spans."""
    counts, lengths = step.counts, step.lengths
    prefix = (lengths - counts) // step.page_size * step.page_size
    # Neighbours with one prefix share blocks, if their tails add at most half to the keys read.
    can_share = (counts > 1) & (2 * (lengths - prefix) * rows <= prefix * counts * group)
    name = np.where(can_share, step.prefix_name(slice(None), prefix), -1 - np.arange(len(counts)))
    starts, runs = np.append(0, np.cumsum(counts)) * group, _run_edges(name)
    kept = ~split[runs[:-1]]
    _, first_row, end_row = _cut(starts[runs[:-1][kept]], starts[runs[1:][kept]], rows)
    first, last = (np.searchsorted(starts, row, "right") - 1 for row in (first_row, end_row - 1))

    def walk(owner: np.ndarray, a: np.ndarray, z: np.ndarray, begin: np.ndarray | int) -> Item:
        end, min_position = positions[(z - 1) // group] + 1, positions[a // group]
        return Item(step.first_page[owner], a, z, begin, end, min_position)

    blocks, mixed = walk(first, first_row, end_row, 0), first < last
    tails_each = (last - first + 1) * mixed
    end_tail = len(first) + np.cumsum(tails_each)
    blocks.end_key[mixed] = blocks.min_position[mixed] = prefix[first[mixed]]
    blocks = blocks._replace(first_tail=end_tail - tails_each, end_tail=end_tail)
    block, index = ranges(tails_each)
    owner = first[block] + index
    a, z = (np.clip(starts[owner + i], first_row[block], end_row[block]) for i in (0, 1))
    tails, reach = walk(owner, a, z, prefix[owner]), blocks.end_key.copy()
    np.maximum.at(reach, block, tails.end_key)
    return _longest_first(blocks._replace(reach=reach)), _table(tails)


def _run_edges(names: np.ndarray) -> np.ndarray:
    """[7, 7, 3] -> [0, 2, 3]"""
    return np.flatnonzero(np.concatenate([[True], names[1:] != names[:-1], [True]]))


def _cut(begin: np.ndarray, end: np.ndarray, size: int) -> tuple[np.ndarray, ...]:
    """Cut ranges into pieces of at most `size`. Returns each piece's range, begin and end."""
    owner, index = ranges(-((begin - end) // size))
    start = begin[owner] + index * size
    return owner, start, np.minimum(start + size, end[owner])


def _table(items: Item) -> np.ndarray:
    table = np.empty((len(items.end_key), len(items)), np.int32)
    for column, field in enumerate(items):
        table[:, column] = field
    return table


def _longest_first(items: Item) -> np.ndarray:
    """A table in the order that makes a launch end on its shortest work."""
    return _table(items).take(np.argsort(items.first_key - items.end_key), 0)


def _padded(rows: np.ndarray, size: int) -> np.ndarray:
    padded = np.zeros((size if len(rows) else 0, *rows.shape[1:]), np.int32)
    padded[: len(rows)] = rows
    return padded
