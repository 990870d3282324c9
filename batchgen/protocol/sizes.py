"""About how much of the host's memory requests and results hold, so that reading can pause."""

import math
import sys
from collections.abc import Sequence
from typing import Any

from batchgen.protocol.prompt import Several
from batchgen.protocol.request import UNLIMITED, Logprob, Request, Result, ToolCall
from batchgen.protocol.sampling_params import SamplingParams

WINDOW_BYTES = 2**27  # for each engine, from its oldest unfinished request on
_IMAGE_WINDOWS = 4  # Requests with images may take this many, or scans would never fill a batch.
LOGPROB_BYTES = 120
# Outputs mostly end well before their limit. Counting the limit would leave a batch half empty.
EXPECTED_OUTPUT_TOKENS = 32
_INTEGER_BYTES = 32
_CHARACTERS_PER_TOKEN = 4
_REQUEST_BYTES = 2048  # the objects that every request and its result have
_SMALL_LINE = 1024  # bytes. A shorter line is not worth measuring.


def request_bytes(request: Request) -> int:
    """Measures the parsed objects, which can take twenty times the bytes of their JSON."""
    prompt, size = request.prompt, _REQUEST_BYTES + request.size
    if request.metadata or request.drafts:
        size += _bytes_of([request.metadata, request.drafts])
    if request.images:
        # The line's size counts twice, since its parsed text is not measured.
        size += request.size + sum(image.held_bytes for image in request.images)
        return size // _IMAGE_WINDOWS
    if request.size >= _SMALL_LINE:
        prompts = prompt.prompts if isinstance(prompt, Several) else [prompt]
        asked = [*prompts, request.repeated, *vars(request.params).values()]
        # Anything over 32 times the line's size came from a flag, and all requests share it.
        return size + _bytes_of(asked, 32 * request.size)
    if type(prompt) is tuple:
        return size + _INTEGER_BYTES * len(prompt)
    return size + (len(prompt) if isinstance(prompt, str) else 8 * request.size)


def expected_result_bytes(request: Request, flags: SamplingParams) -> int:
    """Only logprobs can be large, so they count before they are made."""
    own = request.params
    top = flags.logprobs if own.logprobs is None else own.logprobs
    prompt_top = flags.prompt_logprobs if own.prompt_logprobs is None else own.prompt_logprobs
    prompt_top = top if request.echo else prompt_top
    count = 0 if prompt_top is None else (1 + prompt_top) * _estimated_tokens(request)
    if top is not None:
        length = min(own.max_tokens or flags.max_tokens or UNLIMITED, EXPECTED_OUTPUT_TOKENS)
        count += (own.n or flags.n or 1) * length * (1 + top)
    return LOGPROB_BYTES * count


def _estimated_tokens(request: Request) -> int:
    prompt = request.prompt
    if type(prompt) is tuple:
        return len(prompt)
    return (len(prompt) if isinstance(prompt, str) else request.size) // _CHARACTERS_PER_TOKEN


def result_bytes(result: Result) -> int:
    size = LOGPROB_BYTES * (len(result.choices or ()) + _count_logprobs(result.prompt_logprobs))
    for output in result.outputs:
        size += LOGPROB_BYTES * _count_logprobs(output.logprobs)
    if result.rows:
        size += _bytes_of(result.rows)
    return size + (8 * result.usage.completion_tokens if result.usage else 0)


def _count_logprobs(entries: Sequence[Logprob | None] | None) -> int:
    return len(entries) * (1 + len(entries[-1].top or ())) if entries and entries[-1] else 0


def _bytes_of(values: list[Any], enough: float = math.inf) -> int:
    total, pending = 0, [*filter(None, values)]
    while pending and total < enough:
        value = pending.pop()
        total += sys.getsizeof(value)
        if isinstance(value, dict):
            total += sum(map(sys.getsizeof, value))
            pending += value.values()
        elif type(value) is tuple and value and type(value[0]) is int:  # token ids
            total += _INTEGER_BYTES * len(value)
        elif isinstance(value, list | tuple):
            pending += value
        elif isinstance(value, ToolCall):
            pending.append(value.arguments)
    return total
