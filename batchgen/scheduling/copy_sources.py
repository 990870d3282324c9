"""Find a page to copy: one that begins with the same tokens as a page that is about to be filled.

A source has a page in every table, and is of no use once any of them has been given out again.
"""

import bisect

_Source = tuple[bytes, tuple[int, ...], bytes]  # its tokens, its pages, and its parent's hash
_NO_PAGES: tuple[int, ...] = ()


class CopySources:
    """A page's *parent* is the prefix of full pages before it."""

    def __init__(self, tables: int) -> None:
        # By parent. They are sorted, so those with the most in common are neighbours.
        self._children: dict[bytes, list[_Source]] = {}
        self._by_page: list[dict[int, _Source]] = [{} for _ in range(tables)]
        # Copies are made before a step, so the pages that it writes are on offer only after it.
        self._unwritten: list[_Source] = []
        self._latest_unwritten: dict[bytes, bytes] = {}  # their tokens, by parent

    def offer(self, parent: bytes, tokens: bytes, pages: tuple[int, ...]) -> None:
        """Note that these pages will begin with `tokens`, after the step being scheduled."""
        self._unwritten.append((tokens, pages, parent))
        self._latest_unwritten[parent] = tokens

    def end_step(self) -> None:
        for source in self._unwritten:
            _, pages, parent = source
            self.withdraw(0, pages[0])  # It may have been on offer with fewer tokens.
            bisect.insort(self._children.setdefault(parent, []), source)
            for sources, page in zip(self._by_page, pages, strict=True):
                sources[page] = source
        self._unwritten.clear()
        self._latest_unwritten.clear()

    def withdraw(self, table: int, page: int) -> None:
        if source := self._by_page[table].get(page):
            _, pages, parent = source
            for sources, own in zip(self._by_page, pages, strict=True):
                del sources[own]
            children = self._children[parent]
            del children[bisect.bisect_left(children, source)]
            if not children:
                del self._children[parent]

    def closest(self, parent: bytes, tokens: bytes, least: int) -> tuple[int, tuple[int, ...]]:
        """How many of `tokens` the best source after `parent` begins with, and its pages.

        A source that has fewer than `least` of them does not count.
        """
        children = self._children.get(parent, [])
        place = bisect.bisect(children, (tokens,))
        most, best = 0, _NO_PAGES
        for other, pages, _ in children[max(0, place - 1) : place + 1]:
            if _begin_alike(tokens, other, most + 1 if most else least):
                most, best = _common_tokens(tokens, other), pages
        return most, best

    def is_coming(self, parent: bytes, tokens: bytes, count: int) -> bool:
        """Whether `count` of `tokens` could be copied after the step that is being scheduled."""
        return _begin_alike(tokens, self._latest_unwritten.get(parent, b""), count)


def _begin_alike(one: bytes, other: bytes, count: int) -> bool:
    return len(one) >= 4 * count and other.startswith(one[: 4 * count])


def _common_tokens(one: bytes, other: bytes) -> int:
    """The length of the common prefix of two runs of int32 tokens."""
    size = min(len(one), len(other))
    difference = int.from_bytes(one[:size]) ^ int.from_bytes(other[:size])
    return (8 * size - difference.bit_length()) // 32
