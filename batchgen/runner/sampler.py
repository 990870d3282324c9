"""From a step's logits to its tokens, with each row following its own settings.

The order is: masks and bias; the penalties; then, in `Ops.sample`, temperature, min-p, top-k and
top-p. The first two touch only the logits that they name, all rows at once.
"""

import itertools
import math

import numpy as np
import torch

from batchgen.ops.interface import Ops
from batchgen.platforms.base import Platform
from batchgen.runner.grammar_bitmask import GrammarBitmask
from batchgen.runner.input_buffers import InputBuffers, resolve
from batchgen.runner.sequence import SamplingMetadata, Sequence
from batchgen_kernels.ragged import ranges

_GREEDY = (0.0, -math.inf, 0.0, 1.0)
_COLDEST = 1e-30  # A lower temperature changes no float32 logit.


class Sampler:
    def __init__(self, platform: Platform, ops: Ops, vocabulary: int) -> None:
        self._platform, self._ops, self._vocabulary = platform, ops, vocabulary
        self._bitmask = GrammarBitmask(platform, ops)

    def draw(
        self, logits: torch.Tensor, sequences: list[Sequence], previous: torch.Tensor
    ) -> torch.Tensor:
        """Draw the token that each sequence awaits last. `previous` holds the last step's draws."""
        real = logits[:, : self._vocabulary]  # Models pad their embeddings past the last token.
        self._add_biases(logits, sequences)
        self._penalise(logits, sequences, previous)
        params = np.array([_params(sequence.sampling) for sequence in sequences], np.float32)
        noise = np.array(
            [(sequence.seed, sequence.generated - 1) for sequence in sequences], np.int64
        )
        filtered = bool((params[:, 1:] != _GREEDY[1:]).any())
        params_there, noise_there = InputBuffers(self._platform, [params, noise]).tensors
        if not any(sequence.sampling.grammar for sequence in sequences):
            return self._ops.sample(real, params_there, noise_there, filtered)
        self._bitmask.apply(real, sequences)
        drawn = self._ops.sample(real, params_there, noise_there, filtered)
        self._bitmask.follow(sequences, drawn)
        return drawn

    def _add_biases(self, logits: torch.Tensor, sequences: list[Sequence]) -> None:
        biases: dict[int, float] = {}  # by their places among all the rows' logits
        for start, sequence in zip(itertools.count(0, logits.shape[1]), sequences):
            sampling = sequence.sampling
            for token, bias in sampling.logit_bias.items():
                biases[start + token] = bias
            if sampling.min_tokens and sequence.generated <= sampling.min_tokens:
                biases.update((start + token, -math.inf) for token in sampling.end_tokens)
        if biases:
            places, amounts = (
                np.fromiter(biases, np.int64),
                np.fromiter(biases.values(), np.float32),
            )
            logits.view(-1).index_add_(0, *InputBuffers(self._platform, [places, amounts]).tensors)

    def _penalise(
        self, logits: torch.Tensor, sequences: list[Sequence], previous: torch.Tensor
    ) -> None:
        chosen = [
            (row, s) for row, s in enumerate(sequences) if _penalties(s.sampling) != (1, 0, 0)
        ]
        if not chosen:
            return
        # One entry for each token of each history. Equal tokens write equal results.
        histories = [sequence.references(0, sequence.length - 1) for _, sequence in chosen]
        owners, positions = ranges(np.array([len(history) for history in histories]))
        prompt_lengths = np.array([sequence.prompt_length for _, sequence in chosen])
        arrays = [
            np.array([row for row, _ in chosen], np.int32),
            np.array([_penalties(sequence.sampling) for _, sequence in chosen], np.float32),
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


def _params(sampling: SamplingMetadata) -> tuple[float, float, float, float]:
    if sampling.temperature < _COLDEST:
        return _GREEDY
    log_min_p = math.log(sampling.min_p) if sampling.min_p else -math.inf
    return sampling.temperature, log_min_p, max(sampling.top_k, 0), sampling.top_p


def _penalties(sampling: SamplingMetadata) -> tuple[float, float, float]:
    return sampling.repetition_penalty, sampling.frequency_penalty, sampling.presence_penalty
