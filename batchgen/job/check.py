"""Find the lines that would fail, with no weights loaded."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

from batchgen.data.errors import RequestError
from batchgen.data.options import Options
from batchgen.data.request import Request
from batchgen.data.sampling_params import SamplingParams, given
from batchgen.job.readers.source import Input, Source
from batchgen.job.request_parser import RequestParser
from batchgen.job.rows import Rows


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
    findings, input_processor = CheckReport(), None
    with contextlib.closing(Source(requests, rows.is_prompt)) as source:
        if options:
            from batchgen.engine.input_processor import InputProcessor
            from batchgen.engine.setup import decide
            from batchgen.engine.startup import read_adapters

            setup = decide(options)
            read_adapters(setup)
            input_processor, findings.context = InputProcessor(setup, flags), setup.context
            if rows.makes_chats:
                input_processor.require_chat()

        for request in map(RequestParser(rows, options, given(flags)), source.records()):
            findings.requests += 1
            try:
                if isinstance(request.prompt, RequestError):
                    raise request.prompt
                tasks = input_processor.process(request) if input_processor else []
            except RequestError as error:
                findings.failing += 1
                report(request, error)
                continue
            for task in tasks:
                findings.prompt_tokens += len(task.prompt)
                findings.longest_prompt = max(findings.longest_prompt, len(task.prompt))
                findings.most_output_tokens += task.sampling.max_tokens * len(task.seeds)
                findings.truncated += task.truncated_tokens > 0
    return findings
