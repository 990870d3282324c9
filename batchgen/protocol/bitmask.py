"""A set of tokens as the sampler takes it: int32 words, with a bit for each token."""

from collections.abc import Collection

import numpy as np


def bitmask(tokens: Collection[int], vocabulary: int) -> np.ndarray:
    bits = np.zeros(mask_words(vocabulary) * 32, bool)
    bits[list(tokens)] = True
    return np.packbits(bits, bitorder="little").view(np.int32)


def mask_words(vocabulary: int) -> int:
    return -(-vocabulary // 32)
