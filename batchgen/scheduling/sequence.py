"""What the scheduler knows of one generation."""

import hashlib
from array import array
from dataclasses import dataclass, field
from typing import TypeVar


@dataclass(eq=False, kw_only=True)
class ScheduledSequence:
    tokens: "array[int]"  # the prompt, then the sampled tokens that have reached the host
    limit: int  # No token is sampled beyond this length. All but the last must fit in the cache.
    salt: bytes = b""  # Only sequences with equal salts share pages.
    awaited: int = 0  # tokens that planned steps will sample
    computed: int = 0
    pages: list[int] = field(default_factory=list)
    block_hashes: list[bytes] = field(default_factory=list)  # one for each full page of `tokens`
    horizon: float = 0  # the scheduler's, when this was admitted
    needed_from: int | None = None  # a position before the last whose logits are still needed
    published: int = 0  # leading pages that the prefix cache has been told of

    @property
    def length(self) -> int:
        return len(self.tokens) + self.awaited

    def receive(self, token: int) -> None:
        self.tokens.append(token)
        self.awaited -= 1

    def hashes_to(self, length: int, page_size: int) -> list[bytes]:
        """A chained hash for each full page among the first `length` tokens."""
        block_hashes = self.block_hashes
        for start in range(len(block_hashes) * page_size, length - page_size + 1, page_size):
            before = block_hashes[-1] if block_hashes else self.salt
            page = self.tokens[start : start + page_size].tobytes()
            block_hashes.append(hashlib.blake2b(before + page, digest_size=16).digest())
        return block_hashes[: length // page_size]

    def reusable_hashes(self, page_size: int) -> list[bytes]:
        """A token whose logits are needed must be computed. The last one's always are."""
        length = len(self.tokens) - 1 if self.needed_from is None else self.needed_from
        return self.hashes_to(length, page_size)


S = TypeVar("S", bound=ScheduledSequence)
