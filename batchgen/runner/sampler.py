"""From a step's logits to its tokens, with each row following its own settings.

The order is: bias; the penalties; bad words; the mask of `allowed_token_ids` or of a grammar; then,
in `Ops.sample`, temperature, min-p, top-k and top-p. A sequence's settings are put in its slot when
it is admitted, and a step gathers those of its rows. Logprobs come from the raw logits, so any
setting that writes to them must show in `SamplingSettings.changes_logits`.

Draft tokens give a sequence several rows. Noise depends only on a row's position, so most can be
drawn at once. Penalties, bad words and grammars follow each token, so their rows take turns. They
follow the drawn tokens, which up to the first miss are the proposed ones. After a miss the slot is
refilled.
"""

import math

import numpy as np
import torch

from batchgen.ops.interface import Ops
from batchgen.platforms.base import Platform
from batchgen.protocol.bitmask import bitmask
from batchgen.protocol.core import SamplingSettings
from batchgen.runner.bad_words import BadWords
from batchgen.runner.grammar_bitmask import GrammarBackend, GrammarBitmask
from batchgen.runner.input_buffers import to_device
from batchgen.runner.penalties import Penalties
from batchgen.runner.slots import SampledRows
from batchgen.scheduling.output import Fills
from batchgen_kernels.ragged import ranges

_GREEDY = (0.0, -math.inf, 0.0, 1.0)
_COLDEST = 1e-30  # A lower temperature changes no float32 logit.


class Sampler:
    def __init__(
        self,
        platform: Platform,
        ops: Ops,
        grammars: GrammarBackend,
        vocabulary: int,
        slots: int,
        context: int,
    ) -> None:
        self._platform, self._ops, self._vocabulary = platform, ops, vocabulary
        self._penalties = Penalties(platform, slots, context)
        self._bad_words = BadWords(platform, slots)
        self._bitmask = GrammarBitmask(platform, ops, grammars, slots)
        self._params = np.zeros((slots, 4), np.float32)  # as `Ops.sample` takes them
        self._seeds, self._min_tokens = np.zeros((2, slots), np.int64)
        self._is_biased, self._is_restricted, self._is_stateful = np.zeros((3, slots), bool)
        self._needs_float32 = np.zeros(slots, bool)
        self._allowed = np.full(slots, None, object)  # a mask of `allowed_token_ids`
        self._bias_tokens, self._biases, self._end_tokens = np.full((3, slots), None, object)

    def fill_slots(self, fills: Fills) -> None:
        slots = fills.slots
        self._params[slots] = fills.setting(_params, (np.float32, len(_GREEDY)))
        self._seeds[slots] = [request.seed for request in fills.requests]
        self._min_tokens[slots] = fills.setting(lambda s: s.min_tokens, int)
        self._is_biased[slots] = fills.setting(lambda s: bool(s.logit_bias), bool)
        self._is_restricted[slots] = fills.setting(lambda s: bool(s.allowed_token_ids), bool)
        self._is_stateful[slots] = fills.setting(lambda s: s.is_stateful, bool)
        changes_logits = fills.setting(lambda s: s.changes_logits, bool)
        self._needs_float32[slots] = changes_logits | _are_filtered(self._params[slots])
        for fill in fills.select(changes_logits):
            slot, sampling = fill.slot, fill.request.sampling
            if sampling.allowed_token_ids:
                self._allowed[slot] = bitmask(sampling.allowed_token_ids, self._vocabulary)
            if sampling.logit_bias:
                self._bias_tokens[slot] = np.fromiter(sampling.logit_bias, np.int64)
                self._biases[slot] = np.fromiter(sampling.logit_bias.values(), np.float32)
            if sampling.min_tokens:
                self._end_tokens[slot] = np.fromiter(sampling.stop.end_tokens, np.int64)
        self._penalties.fill_slots(fills)
        self._bad_words.fill_slots(fills)
        self._bitmask.fill_slots(fills)

    def take_grammar_errors(self) -> dict[int, str]:
        """By its place in the step, each draw since the last call whose grammar had failed."""
        errors, self._bitmask.errors = self._bitmask.errors, {}
        return errors

    def draw(self, logits: torch.Tensor, rows: SampledRows) -> torch.Tensor:
        """int32 [rows]: a token for each row, or -1 if it has overflowed. `logits` may change."""
        follows = (rows.slots[1:] == rows.slots[:-1]) & self._is_stateful[rows.slots[1:]]
        if not follows.any():
            return self._draw_together(logits, rows)
        _, turns = ranges(np.diff(np.flatnonzero(np.concatenate([[True], ~follows, [True]]))))
        drawn = logits.new_empty(len(logits), dtype=torch.int32)
        for turn in range(turns.max() + 1):
            own = np.flatnonzero(turns == turn)
            (own_gpu,) = to_device(self._platform, own)
            drawn[own_gpu] = self._draw_together(logits[own_gpu], rows.select(own))
        return drawn

    def draw_drafts(
        self, logits: torch.Tensor, rows: SampledRows, further: torch.Tensor | None
    ) -> torch.Tensor:
        """Draw from a draft model's logits, with the noise that the target will have there.

        It follows no token, so it leaves out penalties, bad words and grammars. Where only the
        device knows a row's position, it lies `further` on than `rows` says.
        """
        logits = self._widened(logits, rows)
        self._add_biases(logits, rows)
        return self._sample(self._allowed_logits(logits, rows), rows, further).clamp_(min=0)

    def _draw_together(self, logits: torch.Tensor, rows: SampledRows) -> torch.Tensor:
        logits = self._widened(logits, rows)
        self._add_biases(logits, rows)
        count_drawn = self._penalties.apply(logits, rows.slots)
        remember_drawn = self._bad_words.apply(logits, rows.slots)
        real = self._allowed_logits(logits, rows)
        follow_drawn = self._bitmask.apply(real, rows)
        drawn = self._sample(real, rows)
        for update_state in filter(None, (follow_drawn, count_drawn, remember_drawn)):
            update_state(drawn)
        return drawn

    def _widened(self, logits: torch.Tensor, rows: SampledRows) -> torch.Tensor:
        """A plain draw only compares logits, so it reads 16-bit ones as they are."""
        return logits.float() if self._needs_float32[rows.slots].any() else logits

    def _allowed_logits(self, logits: torch.Tensor, rows: SampledRows) -> torch.Tensor:
        real = logits[:, : self._vocabulary]  # Models pad their embeddings past the last token.
        if len(restricted := np.flatnonzero(self._is_restricted[rows.slots])):
            masks = np.stack(self._allowed[rows.slots[restricted]].tolist())
            self._ops.mask(real, *to_device(self._platform, restricted.astype(np.int32), masks))
        return real

    def _sample(
        self, logits: torch.Tensor, rows: SampledRows, further: torch.Tensor | None = None
    ) -> torch.Tensor:
        params = self._params[rows.slots]
        noise = np.stack([self._seeds[rows.slots], rows.positions], 1)
        filtered = bool(_are_filtered(params).any())
        params_gpu, noise_gpu = to_device(self._platform, params, noise)
        if further is not None:
            noise_gpu[:, 1] += further
        return self._ops.sample(logits, params_gpu, noise_gpu, filtered)

    def _add_biases(self, logits: torch.Tensor, rows: SampledRows) -> None:
        """Add `logit_bias`, and forbid the end tokens of outputs that are under `min_tokens`."""
        flat, width = logits.view(-1), logits.shape[1]
        if len(biased := np.flatnonzero(self._is_biased[rows.slots])):
            places = _places(biased, self._bias_tokens[rows.slots[biased]], width)
            amounts = np.concatenate(self._biases[rows.slots[biased]])
            flat.index_add_(0, *to_device(self._platform, places, amounts))
        if len(short := np.flatnonzero(rows.positions < self._min_tokens[rows.slots])):
            places = _places(short, self._end_tokens[rows.slots[short]], width)
            amounts = np.full(len(places), -math.inf, np.float32)  # Adding keeps an overflow.
            flat.index_add_(0, *to_device(self._platform, places, amounts))


def _places(rows: np.ndarray, tokens: np.ndarray, width: int) -> np.ndarray:
    """Where some tokens of each row lie among all the logits."""
    places: np.ndarray = np.concatenate(tokens) + np.repeat(rows * width, [*map(len, tokens)])
    return places


def _are_filtered(params: np.ndarray) -> np.ndarray:
    """Which rows use min-p, top-k or top-p."""
    return np.asarray((params[:, 1:] != _GREEDY[1:]).any(1))


def _params(sampling: SamplingSettings) -> tuple[float, float, float, float]:
    if sampling.temperature < _COLDEST:
        return _GREEDY
    log_min_p = math.log(sampling.min_p) if sampling.min_p else -math.inf
    return sampling.temperature, log_min_p, max(sampling.top_k, 0), sampling.top_p
