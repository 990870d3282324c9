"""One of N parts of a job, and what it records so that the parts can be joined."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from batchgen.job.resume.journal import key_of
from batchgen.job.resume.manifest import InputFingerprint
from batchgen.protocol.errors import UsageError, shown
from batchgen.protocol.prompt import Chat
from batchgen.protocol.request import Request


@dataclass(frozen=True)
class Shard:
    """The requests whose position, mod `count`, is `index`."""

    index: int
    count: int

    def __str__(self) -> str:
        return f"{self.index}/{self.count}"

    def share_of(self, requests: int) -> int:
        return len(range(self.index, requests, self.count))


def shard_from(text: str) -> Shard:
    found = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text)
    if not found or int(found[1]) >= int(found[2]):
        raise UsageError(
            f"--shard must be I/N with I from 0 to N - 1, such as 0/4; not {shown(text)}"
        )
    return Shard(int(found[1]), int(found[2]))


class WholeInput:
    """Picks a shard's requests, and takes a fingerprint of all of them as they pass.

    Every line is parsed in every shard, since a request's noise depends on the ids before it.
    The fingerprint is of requests and not of bytes, so a pipe or a gzipped copy has the same.
    """

    def __init__(self, shard: Shard) -> None:
        self._shard, self._digest = shard, hashlib.sha256()
        self._requests = 0
        self._has_openai = self._has_chat = False

    def pick(self, requests: Iterable[Request | None]) -> Iterator[Request | None]:
        for request in requests:
            if request is None:
                yield None
                continue
            what = [key_of(request), request.id, request.metadata]
            self._digest.update(json.dumps(what).encode())
            self._has_openai |= request.endpoint is not None
            self._has_chat |= isinstance(request.prompt, Chat)
            self._requests += 1
            if (self._requests - 1) % self._shard.count == self._shard.index:
                yield request

    def fingerprint(self, model: str, date: str | None) -> InputFingerprint:
        """`date` is the one that the chat template writes, if it writes any."""
        return InputFingerprint(
            self._requests,
            self._digest.hexdigest(),
            model_name=model if self._has_openai else None,
            date=date if self._has_chat else None,
        )
