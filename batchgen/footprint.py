"""About how much of the host's memory requests hold, so that reading can pause in time."""

from batchgen.request import Request

WINDOW_BYTES = 2**27  # for each engine, from its oldest unfinished request on
LOGPROB_BYTES = 120
# Outputs mostly end well before their limit. Counting the limit would leave a batch half empty.
EXPECTED_OUTPUT_TOKENS = 32


def request_bytes(request: Request) -> int:
    return 2048 + 2 * request.size
