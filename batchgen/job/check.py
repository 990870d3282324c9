"""Find the lines that would fail, with no weights loaded."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

from batchgen.formats.readers.source import Input, Source
from batchgen.job.request_parser import RequestParser
from batchgen.job.rows import Rows
from batchgen.protocol.errors import BatchgenError, RequestError
from batchgen.protocol.options import Options
from batchgen.protocol.request import Request, request_bytes
from batchgen.protocol.sampling_params import SamplingParams, given

if TYPE_CHECKING:
    from batchgen.frontend.input_processor import InputProcessor, PreparedRequest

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
    with contextlib.closing(Source(requests, rows.is_prompt)) as source:
        input_processor = None
        if options:
            input_processor, findings.context = _input_processor(options, rows, flags)
        parsed = map(RequestParser(rows, options, given(flags)), source.records())
        for block in _blocks(parsed):
            findings.requests += len(block)
            # With no model, only a line that could not be parsed is known to fail.
            outcomes = (
                input_processor.process(block) if input_processor else (r.prompt for r in block)
            )
            for request, outcome in zip(block, outcomes, strict=True):
                if isinstance(outcome, RequestError):
                    findings.failing += 1
                    report(request, outcome)
                elif input_processor:
                    findings.add(cast("PreparedRequest", outcome))
    return findings


def prompts_at(
    line: int, requests: Input, rows: Rows, options: Options, flags: SamplingParams
) -> Iterator[tuple[Request, str | RequestError]]:
    """Each prompt of the requests that begin on a line, decoded from the tokens that would run."""
    with contextlib.closing(Source(requests, rows.is_prompt)) as source:
        input_processor, _ = _input_processor(options, rows, flags)
        if not (tokenizer := input_processor.tokenizer):
            raise BatchgenError("--show-prompt needs a tokenizer: name one with --tokenizer")
        for request in map(RequestParser(rows, options, given(flags)), source.records()):
            if request.line == line:
                [prepared] = input_processor.process([request])
                if isinstance(prepared, RequestError):
                    yield request, prepared
                    continue
                for prompt in prepared.prompts:
                    ids = prompt.encoded.tokens.tolist()
                    yield request, tokenizer.inner.decode(ids, clean_up_tokenization_spaces=False)
            elif not request.file and (request.line or 0) > line:
                return


def _input_processor(
    options: Options, rows: Rows, flags: SamplingParams
) -> "tuple[InputProcessor, int]":
    """Also returns the model's context length."""
    from batchgen.engine.config import decide
    from batchgen.engine.startup import make_input_processor, read_adapters

    config = decide(options)
    read_adapters(config)
    input_processor = make_input_processor(config, flags)
    if rows.makes_chats:
        input_processor.require_chat()
    return input_processor, config.context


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
