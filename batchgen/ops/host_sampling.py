"""Sampling on the host, one row at a time, with the same noise as the GPU's kernel."""

import numpy as np
import torch


def gumbel_noise(seed: int, position: int, size: int) -> np.ndarray:
    """Token t's noise comes from 32-bit word t of a Philox stream for this seed and position."""
    counter = np.array([0, position, 0, 0], np.uint64)
    words = np.random.Philox(key=seed % 2**64, counter=counter).random_raw((size + 1) // 2)
    bits = words.view(np.uint32)[:size].astype(np.float32)
    uniform = np.minimum((bits + np.float32(0.5)) * np.float32(2**-32), np.float32(1 - 2**-24))
    noise = torch.from_numpy(uniform).neg_().log1p_().neg_().log_().neg_()  # NumPy is slower.
    return noise.numpy()


def likeliest(logits: np.ndarray, count: int) -> np.ndarray:
    least = logits.max() if count == 1 else np.partition(logits, -count)[-count]
    tokens = np.flatnonzero(~(logits < least))  # NaN counts, so that there are always enough.
    return tokens[np.argsort(-logits[tokens], kind="stable")[:count]]


def draw(logits: np.ndarray, knobs: np.ndarray, seed: int, position: int) -> int:
    """The kept token with the largest `logit + temperature * noise`, or -1 after an overflow."""
    top = logits.max()
    if not np.isfinite(top):
        return -1
    temperature, log_min_p, top_k, top_p = knobs
    if temperature == 0:
        return int(logits.argmax())

    cutoff = top + temperature * log_min_p
    if 0 < top_k < len(logits):
        cutoff = max(cutoff, np.partition(logits, -int(top_k))[-int(top_k)])
    if top_p < 1:
        kept = np.sort(logits[logits >= cutoff])[::-1].astype(np.float64)
        mass = np.cumsum(np.exp((kept - top) / temperature))
        cutoff = kept[np.searchsorted(mass, top_p * mass[-1])]
    scores = logits + temperature * gumbel_noise(seed, position, len(logits))
    if cutoff > -np.inf:
        scores[logits < cutoff] = -np.inf
    return int(scores.argmax())
