"""Find the lines that would fail, with no weights loaded."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, cast

from batchgen.formats.readers.source import Input, Source
from batchgen.job.programs.program import load_program
from batchgen.job.programs.turns import first_turn
from batchgen.job.request_parser import RequestParser
from batchgen.job.rows import Rows
from batchgen.protocol.errors import BatchgenError, RequestError, UsageError
from batchgen.protocol.options import Options
from batchgen.protocol.prompt import Chat
from batchgen.protocol.request import Request
from batchgen.protocol.sampling_params import SamplingParams, given
from batchgen.protocol.sizes import request_bytes

if TYPE_CHECKING:
    from batchgen.frontend.input_processor import PreparedRequest

_BLOCK_BYTES = 2**18


@dataclass
class CheckReport:
    requests: int = 0
    failing: int = 0
    # The other fields are set only with a model.
    context: int | None = None
    prompt_tokens: int = 0
    longest_prompt: int = 0
    max_output_tokens: int = 0
    truncated: int = 0

    def add(self, prepared: "PreparedRequest") -> None:
        self.max_output_tokens += sum(request.max_tokens for request in prepared.core_requests)
        for prompt in prepared.prompts:
            self.prompt_tokens += len(prompt.encoded.tokens)
            self.longest_prompt = max(self.longest_prompt, len(prompt.encoded.tokens))
            self.truncated += prompt.encoded.cut > 0


def check_input(
    requests: Input,
    rows: Rows,
    options: Options | None,
    flags: SamplingParams,
    report: Callable[[Request, RequestError], None],
) -> CheckReport:
    findings = CheckReport()
    if rows.program:
        load_program(rows, requests)
    with contextlib.closing(Source(requests, rows.is_prompt)) as source:
        front_end = _FrontEnd(options, rows, flags) if options else None
        if rows.program:  # Its prompts are not known until it runs.
            front_end = None
        findings.context = front_end.context if front_end else None
        parser = RequestParser(rows, options, given(flags), requests)
        for block in _blocks(_requests(parser, source, rows)):
            findings.requests += len(block)
            # With no model, only a line that could not be parsed is known to fail.
            outcomes = front_end.process(block) if front_end else (r.prompt for r in block)
            for request, outcome in zip(block, outcomes, strict=True):
                if isinstance(outcome, RequestError):
                    findings.failing += 1
                    report(request, outcome)
                elif front_end:
                    findings.add(cast("PreparedRequest", outcome))
    return findings


def prompts_at(
    line: int, requests: Input, rows: Rows, options: Options, flags: SamplingParams
) -> Iterator[tuple[Request, str | RequestError]]:
    """Each prompt of the requests that begin on a line, decoded from the tokens that would run."""
    if rows.program:
        raise UsageError("--show-prompt is not for --program, whose prompts are made as it runs")
    with contextlib.closing(Source(requests, rows.is_prompt)) as source:
        front_end = _FrontEnd(options, rows, flags)
        if not (tokenizer := front_end.tokenizer):
            raise BatchgenError("--show-prompt needs a tokenizer: name one with --tokenizer")
        parser = RequestParser(rows, options, given(flags), requests)
        for request in _requests(parser, source, rows):
            if request.line == line:
                [prepared] = front_end.process([request])
                if isinstance(prepared, RequestError):
                    yield request, prepared
                    continue
                for prompt in prepared.prompts:
                    ids = prompt.encoded.tokens.tolist()
                    yield request, tokenizer.inner.decode(ids, clean_up_tokenization_spaces=False)
            elif not request.file and (request.line or 0) > line:
                return


def _requests(parser: RequestParser, source: Source, rows: Rows) -> Iterator[Request]:
    """With --turns-field, only a first turn is known before the model has answered."""
    for request in map(parser, source.records()):
        if rows.turns_field and isinstance(request.prompt, Chat):
            yield replace(request, prompt=first_turn(request.prompt))
        else:
            yield request


class _FrontEnd:
    """All that an engine does with a request before it runs."""

    def __init__(self, options: Options, rows: Rows, flags: SamplingParams) -> None:
        from batchgen.engine.config import decide
        from batchgen.engine.images import ImageQueue
        from batchgen.engine.startup import make_input_processor, read_adapters

        config = decide(options)
        adapters = read_adapters(config)
        self._inputs = make_input_processor(config, flags)
        self.context, self.tokenizer = config.context, self._inputs.tokenizer
        self._images = ImageQueue(config, self.tokenizer, adapters)
        if rows.pair_field and not config.model_config.pooling:
            raise UsageError("--pair-field is only for `batchgen classify`")
        if rows.makes_chats:
            self._inputs.require_chat()

    def process(self, requests: list[Request]) -> "Iterator[PreparedRequest | RequestError]":
        for prepared in self._inputs.process(requests):
            if isinstance(prepared, RequestError) or not prepared.request.images:
                yield prepared
            else:
                yield self._images.prepare_now(prepared)


def _blocks(requests: Iterable[Request]) -> Iterator[list[Request]]:
    """Text is tokenised faster in bulk."""
    block, size = [], 0
    for request in requests:
        block.append(request)
        size += request_bytes(request)
        if size >= _BLOCK_BYTES:
            yield block
            block, size = [], 0
    yield block
