"""An embedding's forms: float32 bytes in a result, base64 in the journal, and numbers in JSON."""

import base64
from typing import Any

import numpy as np

from batchgen.formats.validation import validated
from batchgen.protocol.logprobs import shortest_decimals


def as_numbers(vector: bytes) -> list[float]:
    """Decimals that read back to the same float32 bits."""
    return shortest_decimals(np.frombuffer(vector, np.float32))


def with_embedding(outcome: dict[str, Any], keeps_bytes: bool = False) -> dict[str, Any]:
    """An outcome as outputs have it: `embedding` in place of `vectors`, or else `embeddings`."""
    shown = dict(outcome)
    if "vectors" in shown:
        vectors = [base64.b64decode(v) if isinstance(v, str) else v for v in shown.pop("vectors")]
    else:  # It was read back from an output.
        vectors = [np.array(validated(list[float], shown["embedding"]), np.float32).tobytes()]
    if len(vectors) > 1:
        return shown | {"embeddings": [*map(as_numbers, vectors)]}
    return shown | {"embedding": vectors[0] if keeps_bytes else as_numbers(vectors[0])}
