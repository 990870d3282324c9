"""Grammar masks, computed on another thread as soon as the tokens that they depend on are drawn.

The device runs the next step's model meanwhile, and the main thread plans the step after that.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch

from batchgen.engine.sample import Sample
from batchgen.engine.staging import Staged
from batchgen.ops.contract import Ops
from batchgen.platforms.base import Platform
from batchgen.text.grammars import Guide, advance, fill_masks


class Masker:
    def __init__(self, platform: Platform, ops: Ops) -> None:
        self._platform, self._ops = platform, ops
        self._thread = ThreadPoolExecutor(1)
        self._masks: np.ndarray = np.empty((0, 0), np.int32)  # megabytes, so kept between steps
        self._ahead: Future[list[Guide]] | None = None  # whose masks those will be, in order

    def apply(self, logits: torch.Tensor, samples: Sequence[Sample]) -> None:
        """Leave each guided row only the tokens that its grammar allows."""
        for sample in samples:
            if sample.policy.grammar and not sample.guide:
                sample.guide = Guide(sample.policy.grammar)
        row_of = {s.guide: row for row, s in enumerate(samples) if s.guide}
        ahead, self._ahead = self._ahead, None
        ready = ahead.result() if ahead else []
        known = set(ready)
        guides = ready + [guide for guide in row_of if guide not in known]
        if len(self._masks) < len(guides):
            self._masks = np.resize(self._masks, (2 * len(guides), guides[0].mask_words))
        masks = self._masks[: len(guides)]
        fill_masks(masks[len(ready) :], guides[len(ready) :])

        there = logits.new_empty(masks.shape, dtype=torch.int32)
        self._platform.upload(masks, there)
        rows = np.array([row_of.get(guide, -1) for guide in guides], np.int32)
        self._ops.mask(logits, Staged(self._platform, [rows]).tensors[0], there)

    def follow(self, samples: Sequence[Sample], drawn: torch.Tensor) -> None:
        """Start on the masks that come after these draws."""
        guides = [(s.guide, s.policy.end_tokens) for s in samples]
        self._ahead = self._thread.submit(self._next, guides, self._platform.download(drawn))

    def _next(
        self, guides: list[tuple[Guide | None, frozenset[int]]], drawn: Callable[[], list[int]]
    ) -> list[Guide]:
        moves = {
            guide: token
            for (guide, ends), token in zip(guides, drawn(), strict=True)
            if guide and token >= 0 and token not in ends
        }
        advance(moves)
        fill_masks(self._masks[: len(moves)], list(moves))
        return list(moves)
