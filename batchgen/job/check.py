"""Find the lines that would fail, with no weights loaded."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from batchgen.data.errors import BatchgenError, RequestError
from batchgen.data.options import Options
from batchgen.data.request import Request, request_bytes
from batchgen.data.sampling_params import SamplingParams, given
from batchgen.job.readers.source import Input, Source
from batchgen.job.request_parser import RequestParser
from batchgen.job.rows import Rows

if TYPE_CHECKING:
    from batchgen.engine.input_processor import InputProcessor

_BATCH_BYTES = 2**18


@dataclass
class CheckReport:
    requests: int = 0
    failing: int = 0
    # The rest needs a model.
    context: int | None = None
    prompt_tokens: int = 0
    longest_prompt: int = 0
    most_output_tokens: int = 0
    truncated: int = 0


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
        for request in _prefetched(parsed, input_processor) if input_processor else parsed:
            findings.requests += 1
            try:
                if isinstance(request.prompt, RequestError):
                    raise request.prompt.detached()
                groups = input_processor.process(request) if input_processor else []
            except RequestError as error:
                findings.failing += 1
                report(request, error)
                continue
            for group in groups:
                findings.prompt_tokens += len(group.prompt)
                findings.longest_prompt = max(findings.longest_prompt, len(group.prompt))
                findings.most_output_tokens += group.sampling.max_tokens * len(group.seeds)
                findings.truncated += group.truncated_tokens > 0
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
                try:
                    groups = input_processor.process(request)
                except RequestError as error:
                    yield request, error
                    continue
                for group in groups:
                    ids = group.prompt.tolist()
                    yield request, tokenizer.inner.decode(ids, clean_up_tokenization_spaces=False)
            elif not request.file and (request.line or 0) > line:
                return


def _input_processor(
    options: Options, rows: Rows, flags: SamplingParams
) -> "tuple[InputProcessor, int]":
    """With the model's context."""
    from batchgen.engine.input_processor import InputProcessor
    from batchgen.engine.setup import decide
    from batchgen.engine.startup import read_adapters

    setup = decide(options)
    read_adapters(setup)
    input_processor = InputProcessor(setup, flags)
    if rows.makes_chats:
        input_processor.require_chat()
    return input_processor, setup.context


def _prefetched(
    requests: Iterable[Request], input_processor: "InputProcessor"
) -> Iterator[Request]:
    """The same requests. Text is tokenised faster in bulk, so they are read a few ahead."""
    batch, size = [], 0
    for request in requests:
        batch.append(request)
        size += request_bytes(request)
        if size >= _BATCH_BYTES:
            input_processor.prefetch(batch)
            yield from batch
            batch, size = [], 0
    yield from batch
