"""What one request may hold in the host's memory. Past these limits, it alone fails."""

from typing import Any

from batchgen.data.errors import RequestError
from batchgen.data.logprobs import PackedLogprobs
from batchgen.data.request import EXPECTED_OUTPUT_TOKENS, Result
from batchgen.runner.sequence import SamplingMetadata

MOST_LOGPROBS = 2_000_000  # Each is a few hundred bytes while its line is written.
MOST_PROMPT_COPIES = 2**26  # in tokens. Each sequence has its own list, though they share pages.


def require_bounded(logprobs: int, tokens: int) -> None:
    if logprobs > MOST_LOGPROBS:
        raise too_many_logprobs()
    if tokens > MOST_PROMPT_COPIES:
        raise RequestError(
            f"the prompt's tokens times its samples or choices come to {tokens:,}, over the limit "
            f"of {MOST_PROMPT_COPIES:,}: spread them over several requests"
        )


def too_many_logprobs() -> RequestError:
    return RequestError(
        f"a request may have {MOST_LOGPROBS:,} logprobs, which are n x tokens x (1 + logprobs): "
        "lower one of those, or spread the samples over several requests"
    )


def expected_logprobs(sampling: SamplingMetadata, prompt_length: int, samples: int) -> int:
    """Outputs mostly end well before `max_tokens`, unless there is no token to end them."""
    scored = 0 if sampling.scored_from is None else prompt_length - sampling.scored_from
    count = scored * (1 + sampling.prompt_logprobs)
    if sampling.logprobs is not None:
        length = sampling.max_tokens
        if sampling.stop_filter.end_tokens or sampling.completes_stop:
            length = min(length, max(sampling.min_tokens, EXPECTED_OUTPUT_TOKENS))
        count += samples * length * (1 + sampling.logprobs)
    return count


def count_logprobs(result: Result) -> int:
    lists: list[Any] = [result.prompt_logprobs, *(output.logprobs for output in result.outputs)]
    return len(result.choices or ()) + sum(
        len(entries.tokens)
        if isinstance(entries, PackedLogprobs)
        else len(entries) * (1 + len(entries[-1].top or ()))
        for entries in lists
        if isinstance(entries, PackedLogprobs) or (entries and entries[-1])
    )
