"""From a step's logits to its tokens, with each row following its own policy.

The order is: masks and bias; the penalties; then, in `Ops.sample`, temperature, min-p, top-k and
top-p. The first two touch only the logits that they name, all rows at once.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch

from batchgen.ops.contract import Ops
from batchgen.platforms.base import Platform
from batchgen.runner.grammar_bitmask import GrammarBitmask
from batchgen.runner.input_buffers import InputBuffers, resolve
from batchgen.runner.sequence import Sample, SamplingMetadata
from batchgen_kernels.ragged import ranges

_GREEDY = (0.0, -math.inf, 0.0, 1.0)
_COLDEST = 1e-30  # A lower temperature changes no float32 logit.


class Sampler:
    def __init__(self, platform: Platform, ops: Ops, vocabulary: int) -> None:
        self._platform, self._ops, self._vocabulary = platform, ops, vocabulary
        self._masker = GrammarBitmask(platform, ops)

    def draw(
        self, logits: torch.Tensor, samples: Sequence[Sample], previous: torch.Tensor
    ) -> torch.Tensor:
        """Draw the token that each sample awaits last. `previous` holds the last step's draws."""
        real = logits[:, : self._vocabulary]  # Models pad their embeddings past the last token.
        self._add_biases(logits, samples)
        self._penalise(logits, samples, previous)
        knobs = np.array([_knobs(sample.policy) for sample in samples], np.float32)
        noise = np.array([(sample.seed, sample.generated - 1) for sample in samples], np.int64)
        filtered = bool((knobs[:, 1:] != _GREEDY[1:]).any())
        knobs_there, noise_there = InputBuffers(self._platform, [knobs, noise]).tensors
        if not any(sample.policy.grammar for sample in samples):
            return self._ops.sample(real, knobs_there, noise_there, filtered)
        self._masker.apply(real, samples)
        drawn = self._ops.sample(real, knobs_there, noise_there, filtered)
        self._masker.follow(samples, drawn)
        return drawn

    def _add_biases(self, logits: torch.Tensor, samples: Sequence[Sample]) -> None:
        biases: dict[int, float] = {}  # by their places among all the rows' logits
        for start, sample in zip(itertools.count(0, logits.shape[1]), samples):
            policy = sample.policy
            for token, bias in policy.logit_bias.items():
                biases[start + token] = bias
            if policy.min_tokens and sample.generated <= policy.min_tokens:
                biases.update((start + token, -math.inf) for token in policy.end_tokens)
        if biases:
            places, amounts = (
                np.fromiter(biases, np.int64),
                np.fromiter(biases.values(), np.float32),
            )
            logits.view(-1).index_add_(0, *InputBuffers(self._platform, [places, amounts]).tensors)

    def _penalise(
        self, logits: torch.Tensor, samples: Sequence[Sample], previous: torch.Tensor
    ) -> None:
        chosen = [(row, s) for row, s in enumerate(samples) if _penalties(s.policy) != (1, 0, 0)]
        if not chosen:
            return
        # One entry for each token of each history. Equal tokens write equal results.
        histories = [sample.references(0, sample.length - 1) for _, sample in chosen]
        owners, positions = ranges(np.array([len(history) for history in histories]))
        prompt_lengths = np.array([sample.prompt_length for _, sample in chosen])
        arrays = [
            np.array([row for row, _ in chosen], np.int32),
            np.array([_penalties(sample.policy) for _, sample in chosen], np.float32),
            owners.astype(np.int32),
            np.frombuffer(b"".join(histories), np.int32),
            (positions >= prompt_lengths[owners]).astype(np.int32),
        ]
        rows, penalties, owner, references, is_output = InputBuffers(self._platform, arrays).tensors
        token = resolve(references, previous)
        width = logits.shape[1]
        place = owner.long() * width + token
        counts = is_output.new_zeros(len(chosen) * width).index_add_(0, place, is_output)[place]
        repetition, frequency, presence = penalties[owner].unbind(1)
        where = (rows[owner], token)
        x = logits[where]
        x = torch.where(x > 0, x / repetition, x * repetition)
        logits[where] = x - frequency * counts - presence * (counts > 0)


def _knobs(policy: SamplingMetadata) -> tuple[float, float, float, float]:
    if policy.temperature < _COLDEST:
        return _GREEDY
    log_min_p = math.log(policy.min_p) if policy.min_p else -math.inf
    return policy.temperature, log_min_p, max(policy.top_k, 0), policy.top_p


def _penalties(policy: SamplingMetadata) -> tuple[float, float, float]:
    return policy.repetition_penalty, policy.frequency_penalty, policy.presence_penalty
