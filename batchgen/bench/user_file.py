"""A user's file as benchmark items, read as `batchgen run` reads it."""

import contextlib
import logging
import random
from collections.abc import Iterable, Iterator
from typing import Any

from batchgen.bench.workloads import BenchRequest
from batchgen.formats.readers.source import Input, Source
from batchgen.frontend.resolver import merged_values
from batchgen.job.request_parser import RequestParser
from batchgen.job.rows import Rows
from batchgen.models.generation_config import model_defaults, read_generation_config
from batchgen.models.loader.files import ModelFiles
from batchgen.protocol.defaults import Defaults
from batchgen.protocol.errors import BatchgenError, RequestError
from batchgen.protocol.options import Options
from batchgen.protocol.prompt import Chat, Prompt, Several
from batchgen.protocol.request import Request
from batchgen.protocol.sampling_params import SamplingParams, given

log = logging.getLogger("batchgen")


def read_items(
    file: Input, rows: Rows, options: Options, flags: SamplingParams
) -> Iterator[BenchRequest]:
    """An item for each prompt. Lines that cannot be read are left out, with one warning.

    Engines differ in their defaults, so each item spells out those that `run` would use.
    """
    model: dict[str, Any] = {}
    if options.generation_config == "auto":
        files = ModelFiles(options.model, options.revision)
        model = given(model_defaults(read_generation_config(files)).params)
    read, unread, first = 0, 0, ""
    with contextlib.closing(Source(file, rows.is_prompt)) as source:
        for request in map(RequestParser(rows, options, given(flags), file), source.records()):
            if request.images:
                raise BatchgenError(f"{file.name} has images, and only a file of text can be timed")
            if isinstance(request.prompt, Chat) and request.prompt.options:
                raise BatchgenError(
                    f"line {request.line} has {min(request.prompt.options)}, and only a "
                    "conversation's messages can be timed: use `batchgen run --limit`"
                )
            if isinstance(request.prompt, RequestError):
                unread, first = unread + 1, first or f"Line {request.line}: {request.prompt}"
                continue
            read, params = read + 1, _params(request, given(flags), model)
            yield from (BenchRequest(prompt, params) for prompt in _prompts(request.prompt))
    if not read:
        raise BatchgenError(f"{file.name} has no request that can run. {first}".strip())
    if unread:
        log.warning("Leaving out %s of the lines, which would fail. %s", unread, first)


def sample_of(
    items: Iterable[BenchRequest], size: int, seed: int
) -> tuple[list[BenchRequest], int]:
    """A random sample in the file's order, and how many items there were. It holds no others."""
    generator, total = random.Random(seed), 0
    kept: list[tuple[int, BenchRequest]] = []
    for total, item in enumerate(items, 1):
        if total <= size:
            kept.append((total, item))
        elif (place := generator.randrange(total)) < size:
            kept[place] = total, item
    return [item for _, item in sorted(kept)], total


def _params(request: Request, flags: dict[str, Any], model: dict[str, Any]) -> dict[str, Any]:
    params = {"temperature": 0.0} | merged_values(request, flags, model, Defaults())
    if request.echo and "logprobs" in params:
        params["prompt_logprobs"] = params["logprobs"]
    params.pop("return_token_ids", None)  # The benchmark always needs them.
    return params


def _prompts(prompt: Prompt) -> list[dict[str, Any]]:
    if isinstance(prompt, Several):
        return [fields for one in prompt.prompts for fields in _prompts(one)]
    if isinstance(prompt, Chat):
        return [{"messages": prompt.messages}]
    return [{"prompt": prompt} if isinstance(prompt, str) else {"prompt_token_ids": list(prompt)}]
