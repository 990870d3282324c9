"""What one request may hold in the host's memory. Past these limits, it alone fails."""

from batchgen.protocol.core import CoreRequest
from batchgen.protocol.errors import RequestError
from batchgen.protocol.sizes import EXPECTED_OUTPUT_TOKENS

MAX_LOGPROBS = 2_000_000  # Each is a few hundred bytes while its line is written.
MAX_PROMPT_COPIES = 2**26  # in tokens. Each sequence has its own list, though they share pages.


def require_bounded(logprobs: int, tokens: int) -> None:
    if logprobs > MAX_LOGPROBS:
        raise too_many_logprobs()
    if tokens > MAX_PROMPT_COPIES:
        raise RequestError(
            f"the prompt's tokens times its samples or choices come to {tokens:,}, over the limit "
            f"of {MAX_PROMPT_COPIES:,}: spread them over several requests"
        )


def too_many_logprobs() -> RequestError:
    return RequestError(
        f"a request may have {MAX_LOGPROBS:,} logprobs, which are n x tokens x (1 + logprobs): "
        "lower one of those, or spread the samples over several requests"
    )


def expected_logprobs(requests: list[CoreRequest]) -> int:
    """Outputs mostly end well before `max_tokens`, unless nothing else can end them."""
    count = 0
    for request in requests:
        scoring, sampling, length = request.scoring, request.sampling, request.max_tokens
        if scoring:
            count += (len(request.prompt) - scoring.start) * (1 + scoring.top)
        if sampling.logprobs is not None:
            if sampling.stop.end_tokens or sampling.stop.strings:
                length = min(length, max(sampling.min_tokens, EXPECTED_OUTPUT_TOKENS))
            count += length * (1 + sampling.logprobs)
    return count
