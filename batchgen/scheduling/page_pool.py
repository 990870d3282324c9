"""The pages of one kind of layer: which are in use, and which can be found again by their tokens.

To a pool, a recurrent state is a page like any other.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable


class PagePool:
    """A page is *held* by sequences, *idle* (not held, but findable by its hash), or *free*.

    Args:
        capacity: the number of pages.
        idle_limit: past this many idle pages, one is reused before a page that was never
            touched. On a CPU untouched pages cost no memory, so this keeps the cache small.
    """

    def __init__(self, capacity: int, idle_limit: int) -> None:
        self.capacity = capacity
        self.touched = 0  # Pages from this one on have never been handed out.
        self.on_allocate: Callable[[int], None] = lambda page: None  # Its contents are then lost.
        self._idle_limit = idle_limit
        self._holders: dict[int, int] = {}
        self._free: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._page_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return self.capacity - len(self._holders)

    def allocate(self) -> int:
        """Hold a page to write into. One must be `available`."""
        if self._free:
            page = self._free.pop()
        elif self.touched < self.capacity and len(self._idle) <= self._idle_limit:
            page = self.touched
            self.touched += 1
        else:
            page, _ = self._idle.popitem(last=False)
            del self._page_of[self._hash_of.pop(page)]
        self.on_allocate(page)
        self._holders[page] = 1
        return page

    def share(self, pages: Iterable[int], holders: int = 1) -> None:
        for page in pages:
            self._idle.pop(page, None)
            self._holders[page] = self._holders.get(page, 0) + holders

    def free(self, pages: list[int]) -> None:
        # A prefix's end is of no use without its start, so it goes first.
        for page in reversed(pages):
            if others := self._holders.pop(page) - 1:
                self._holders[page] = others
            elif page in self._hash_of:
                self._idle[page] = None
            else:
                self._free.append(page)

    def count_held(self, pages: Iterable[int]) -> int:
        return sum(map(self._holders.__contains__, pages))

    def publish(self, page: int, block_hash: bytes) -> None:
        """Make a full page findable by the hash of all the tokens up to its end."""
        if block_hash not in self._page_of:
            self._page_of[block_hash], self._hash_of[page] = page, block_hash

    def find(self, block_hashes: Iterable[bytes]) -> list[int]:
        """The pages of the longest known prefix."""
        pages = [*map(self._page_of.get, block_hashes), None]
        return pages[: pages.index(None)]  # type: ignore[return-value]

    def knows(self, block_hash: bytes) -> bool:
        return block_hash in self._page_of
