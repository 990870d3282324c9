"""`--draft-file`: an earlier run's outputs, as draft tokens for the requests with the same ids.

Drafts change only the speed, so a fault in the file never stops a job. The first gives a warning.
"""

import contextlib
import dataclasses
import json
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from batchgen.formats.validation import validated
from batchgen.job.earlier_output import ById, EarlierOutput, earlier_output
from batchgen.job.shards import WHOLE_INPUT
from batchgen.protocol.errors import BatchgenError, RequestError, WarnOnce
from batchgen.protocol.request import Draft, Output, Request, Result, ToolCall
from batchgen.protocol.sampling_params import checked_text

_PREFIX_LENGTH = 8  # characters that a draft must share with the new output to count as useful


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


def drafts_of(outcome: dict[str, Any]) -> tuple[Draft, ...]:
    return tuple(one.draft() for one in validated(_Result, outcome).outputs)


class DraftFile:
    """`shard` is the shard of the job that wrote the file."""

    def __init__(self, path: Path, id_field: str | None, cleanup: contextlib.ExitStack) -> None:
        self._path = path
        self.shard = WHOLE_INPUT
        self._warn_once = WarnOnce()
        self._was_needed = self._had_draft = self._had_useful_draft = False
        self._drafts: ById[tuple[Draft, ...]] | None = None
        try:
            earlier = cleanup.enter_context(earlier_output(str(path), id_field))
        except BatchgenError as error:
            self._warn(str(error))
        else:
            self.shard, self._drafts = earlier.shard, ById(self._read(earlier))

    def attach(self, request: Request) -> Request:
        """The request with its drafts. Call this once for each request, in the input's order."""
        try:
            drafts = self._drafts.take(request.id) if self._drafts else None
        except BatchgenError as error:  # The disk has no room for drafts that are out of order.
            self._warn(str(error))
            self._drafts = drafts = None
        if not drafts or request.params.prediction:
            return request
        return dataclasses.replace(request, drafts=drafts)

    def note(self, request: Request, result: Result) -> None:
        """Call this for each result, and then `warn_if_useless`."""
        if self._had_useful_draft or request.params.prediction or not result.outputs:
            return
        self._was_needed = True
        self._had_draft |= bool(request.drafts)
        self._had_useful_draft = any(map(_begin_alike, request.drafts, result.outputs))

    def warn_if_useless(self) -> None:
        if self._was_needed and not self._had_draft:
            self._warn(f"{self._path} has no output for any of this job's ids")
        elif self._was_needed and not self._had_useful_draft:
            self._warn(f"no output begins as it did in {self._path}, which may be another job's")

    def _read(self, earlier: EarlierOutput) -> Iterator[tuple[str | int, tuple[Draft, ...]]]:
        try:
            for entry in earlier.entries:
                try:
                    drafts = drafts_of(entry.outcome)
                except RequestError as error:
                    self._warn(f"{earlier.name}:{entry.line}: {error}")
                    drafts = ()
                yield entry.id, drafts
        except BatchgenError as error:  # The results before the fault are still of use.
            self._warn(str(error))

    def _warn(self, fault: str) -> None:
        self._warn_once("any", f"--draft-file: {fault}. The results are not affected.")


def _begin_alike(draft: Draft, output: Output) -> bool:
    if draft.token_ids and output.token_ids:
        return draft.token_ids[0] == output.token_ids[0]
    old, new = (one.reasoning or one.text or "" for one in (draft, output))
    return old.startswith(new[:_PREFIX_LENGTH]) or new.startswith(old[:_PREFIX_LENGTH])
