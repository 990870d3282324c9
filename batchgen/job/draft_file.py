"""`--draft-file`: the results of an earlier run, as guesses for the requests with their ids.

Nothing that is wrong with the file stops a job. The first fault gives a warning.
"""

import contextlib
import dataclasses
import json
import logging
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from batchgen.formats.validation import validated
from batchgen.job.earlier_output import ById, EarlierOutput, earlier_output
from batchgen.job.shards import Shard
from batchgen.protocol.errors import BatchgenError, RequestError
from batchgen.protocol.request import Draft, Output, Request, Result, ToolCall
from batchgen.protocol.sampling_params import checked_text

log = logging.getLogger("batchgen")

_BEGINNING = 8  # characters, by which a guess is judged to be of this job


@dataclass
class _Token:
    token_id: int | None = None  # OpenAI's formats have none.


@dataclass
class _Output:
    text: str | None = None
    token_ids: list[int] | None = None
    logprobs: list[_Token | None] | None = None
    reasoning: str | None = None
    tool_calls: list[dict[str, Any]] | None = None

    def draft(self) -> Draft:
        said = [self.text, self.reasoning, self.tool_calls]
        checked_text("the result", json.dumps(said, ensure_ascii=False))
        scored = (one.token_id for one in self.logprobs or () if one)
        tokens = self.token_ids or [token for token in scored if token is not None]
        if tokens and not 0 <= min(tokens) <= max(tokens) < 2**31:
            raise RequestError("token_ids has a number that is no token's id")
        calls = tuple(validated(ToolCall, call) for call in self.tool_calls or ())
        return Draft(self.text, array("i", tokens), self.reasoning, calls)


@dataclass
class _Result:
    outputs: list[_Output]


class DraftFile:
    """Attributes:
    shard: that of the job that wrote the file.
    """

    def __init__(self, path: Path, id_field: str | None, cleanup: contextlib.ExitStack) -> None:
        self._path, self.shard = path, Shard(0, 1)
        self._has_warned = self._was_needed = self._had_guess = self._had_good_guess = False
        self._drafts: ById[tuple[Draft, ...]] | None = None
        try:
            earlier = cleanup.enter_context(earlier_output(str(path), id_field))
        except BatchgenError as error:
            self._warn(str(error))
        else:
            self.shard, self._drafts = earlier.shard, ById(self._read(earlier))

    def attached(self, requests: Iterable[Request | None]) -> Iterator[Request | None]:
        """One pass over the requests, each with its drafts."""
        for request in requests:
            drafts = self._take(request.id) if request else None
            if request and drafts and not request.params.prediction:
                request = dataclasses.replace(request, drafts=drafts)
            yield request

    def note(self, request: Request, result: Result) -> None:
        """Call this for each result, and then `warn_if_useless`."""
        if self._had_good_guess or request.params.prediction or not result.outputs:
            return
        self._was_needed = True
        self._had_guess |= bool(request.drafts)
        self._had_good_guess = any(map(_begin_alike, request.drafts, result.outputs))

    def warn_if_useless(self) -> None:
        if self._was_needed and not self._had_guess:
            self._warn(f"{self._path} has no output for any of this job's ids")
        elif self._was_needed and not self._had_good_guess:
            self._warn(f"no output begins as it did in {self._path}, which may be another job's")

    def _take(self, identity: str | int) -> tuple[Draft, ...] | None:
        try:
            return self._drafts.take(identity) if self._drafts else None
        except BatchgenError as error:  # There is no room to set results aside.
            self._warn(str(error))
            self._drafts = None
            return None

    def _read(self, earlier: EarlierOutput) -> Iterator[tuple[str | int, tuple[Draft, ...]]]:
        try:
            for entry in earlier.entries:
                try:
                    drafts = tuple(one.draft() for one in validated(_Result, entry.outcome).outputs)
                except RequestError as error:
                    self._warn(f"{earlier.name}:{entry.line}: {error}")
                    drafts = ()
                yield entry.id, drafts
        except BatchgenError as error:  # The results before the fault are still of use.
            self._warn(str(error))

    def _warn(self, fault: str) -> None:
        if not self._has_warned:
            log.warning("--draft-file: %s. This costs only time.", fault)
        self._has_warned = True


def _begin_alike(draft: Draft, output: Output) -> bool:
    if draft.token_ids and output.token_ids:
        return draft.token_ids[0] == output.token_ids[0]
    old, new = (one.reasoning or one.text or "" for one in (draft, output))
    return old.startswith(new[:_BEGINNING]) or new.startswith(old[:_BEGINNING])
