"""One of N parts of a job, and the fingerprint by which `merge` knows that parts share an input."""

import hashlib
import json
import re
from dataclasses import dataclass

from batchgen.job.resume.manifest import InputFingerprint
from batchgen.protocol.errors import RequestError, UsageError, shown
from batchgen.protocol.prompt import Chat
from batchgen.protocol.request import Request

_to_json = json.JSONEncoder(default=repr).encode  # A program's row may hold bytes.


@dataclass(frozen=True)
class Shard:
    """The requests whose position, mod `count`, is `index`."""

    index: int
    count: int

    def __str__(self) -> str:
        return f"{self.index}/{self.count}"

    def share_of(self, requests: int) -> int:
        return len(range(self.index, requests, self.count))


WHOLE_INPUT = Shard(0, 1)


def shard_from(text: str) -> Shard:
    found = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text)
    if not found or int(found[1]) >= int(found[2]):
        raise UsageError(
            f"--shard must be I/N with I from 0 to N - 1, such as 0/4; not {shown(text)}"
        )
    return Shard(int(found[1]), int(found[2]))


class InputHasher:
    """Hashes requests rather than bytes, so a pipe or a gzipped copy has the same fingerprint."""

    def __init__(self) -> None:
        self._digest = hashlib.sha256()
        self._digest_v1 = hashlib.sha256()
        self._requests = 0
        self._has_openai = self._has_chat = False

    def add(self, request: Request, key: str) -> None:
        data = _to_json([key, request.id, request.metadata]).encode()
        self._digest.update(data)
        if isinstance(request.prompt, RequestError):
            data = _to_json([str(request.prompt), request.id, request.metadata]).encode()
        self._digest_v1.update(data)
        self._requests += 1
        self._has_openai |= request.api is not None
        self._has_chat |= isinstance(request.prompt, Chat)

    def fingerprint(self, model: str, date: str | None) -> InputFingerprint:
        """`date` is the one that the chat template writes into prompts, if any."""
        return InputFingerprint(
            requests=self._requests,
            fingerprint=self._digest.hexdigest(),
            fingerprint_v1=self._digest_v1.hexdigest(),
            model_name=model if self._has_openai else None,
            date=date if self._has_chat else None,
        )
