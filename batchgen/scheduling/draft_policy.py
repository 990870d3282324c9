"""Decides how many tokens a draft model proposes, if any, from an estimate of a step's time.

Drafting lengthens a step: the draft model runs once for each token, and the target checks them all.
In return a sequence whose drafts are right 70% of the time gains 0.7 tokens from one draft, 1.19
from two and 1.53 from three. The policy takes the length with the most tokens a second.

Nothing is timed, so the same job makes the same choices every time.
"""

import math
from typing import NamedTuple

MAX_DRAFT_LENGTH = 6
# After a miss, a recurrent layer computes again all that came since its last state. Past this many
# tokens, a sequence takes a step with no drafts, which always keeps its state.
MAX_REPLAYED_TOKENS = 8

_MIN_SPEED_UP = 1.08  # The estimates are rough, so a smaller gain may be a loss.
_SAMPLING_BYTES = 32  # Drawing a token takes as long as reading this much for each logit.
_EXPERT_LAYER_FACTOR = 2.5  # A layer with experts has this many times the kernels.
_PRIOR_ACCEPTANCE, _PRIOR_WEIGHT = 0.7, 6  # The weight is in draft tokens.
_MEMORY = 400  # draft tokens: about how many of the latest make up the estimate
_FIRST_PAUSE, _PAUSE_GROWTH = 512, 4  # steps with no drafts, before rejections are forgotten


class DeviceSpeed(NamedTuple):
    bytes_per_second: float  # at which a step reads weights
    free_rows: float  # A step of this many tokens computes for as long as it reads.
    layer_seconds: float  # the least that a layer takes
    wait_seconds: float  # that the device idles, when the host must read a step's tokens at once
    sequence_seconds: float  # of the host, for each sequence with drafts
    state_passes: float  # how often a token with no drafts reads or writes its recurrent state
    overlaps: bool = False  # whether reading and arithmetic mostly hide each other


CPU_SPEED = DeviceSpeed(30e9, 8, 1e-4, 0, 2e-5, 2, overlaps=True)
# An H200's. Drafts gain more on a card with slower memory, so this errs towards too few.
GPU_SPEED = DeviceSpeed(4.3e12, 180, 5e-5, 3e-3, 2e-6, 1.25)


class ModelSize(NamedTuple):
    """What a step's time depends on."""

    layers: int
    dense_bytes: int
    expert_bytes: int = 0
    expert_share: float = 0  # of the experts, that one token takes
    state_bytes: int = 0  # of one sequence's recurrent states
    max_undone_drafts: int = 0  # that those states can take back, with no tokens computed again
    row_factor: float = 1  # A row's arithmetic for each byte, against 16-bit weights.
    vocab_size: int = 0

    def row_seconds(self, speed: DeviceSpeed) -> float:
        active_bytes = self.dense_bytes + self.expert_share * self.expert_bytes
        return self.row_factor * active_bytes / speed.free_rows / speed.bytes_per_second

    def step_seconds(self, speed: DeviceSpeed, sequences: int, rows: float) -> float:
        experts_in_use: float = 1 - (1 - self.expert_share) ** rows
        moved = self.dense_bytes + experts_in_use * self.expert_bytes
        moved += sequences * self.state_bytes * (2 if rows > sequences else speed.state_passes)
        layers = self.layers * (_EXPERT_LAYER_FACTOR if self.expert_bytes else 1)
        sampling = _SAMPLING_BYTES * self.vocab_size / speed.bytes_per_second
        reading = moved / speed.bytes_per_second
        computing = rows * (self.row_seconds(speed) + sampling)
        both = math.hypot(reading, computing) if speed.overlaps else reading + computing
        return layers * speed.layer_seconds + both


class DraftChoice(NamedTuple):
    length: int  # 0 if drafting does not pay
    saving: float  # for each token generated, in rows of the draft model


class DraftPolicy:
    def __init__(
        self, speed: DeviceSpeed, target: ModelSize, drafter: ModelSize, is_head: bool = False
    ) -> None:
        self._speed, self._target, self._drafter, self._is_head = speed, target, drafter, is_head
        self._accepted = self._checked = 0.0  # with older tokens counting for less
        self._idle_steps, self._pause = 0, _FIRST_PAUSE

    @property
    def acceptance(self) -> float:
        """The chance that a draft token is right, if those before it were."""
        prior = _PRIOR_ACCEPTANCE * _PRIOR_WEIGHT
        return (self._accepted + prior) / (self._checked + _PRIOR_WEIGHT)

    def observe(self, accepted: int, misses: int) -> None:
        kept = _MEMORY / (_MEMORY + accepted + misses)
        self._accepted = kept * self._accepted + accepted
        self._checked = kept * self._checked + accepted + misses
        self._idle_steps = 0

    def begin_step(self) -> None:
        """A job's text may change, so a draft model that was given up is tried again, if seldom."""
        self._idle_steps += 1
        if self._checked and self._idle_steps > self._pause:
            self._accepted = self._checked = 0
            self._pause *= _PAUSE_GROWTH

    def choose(self, decoding: int, drafting: int, any_gain: bool = False) -> DraftChoice:
        """For a step in which `drafting` of the `decoding` sequences can have drafts."""
        plain = self._target.step_seconds(self._speed, decoding, decoding) / decoding
        best, length = plain if any_gain else plain / _MIN_SPEED_UP, 0
        for candidate in range(1, (self._target.max_undone_drafts or MAX_DRAFT_LENGTH) + 1):
            seconds = self._seconds_per_token(decoding, drafting, candidate)
            if seconds < best:
                best, length = seconds, candidate
        saved = plain - best if length else 0
        return DraftChoice(length, saved / self._drafter.row_seconds(self._speed))

    def _seconds_per_token(self, decoding: int, drafting: int, length: int) -> float:
        speed, chance = self._speed, self.acceptance
        gained: float = sum(chance**turn for turn in range(1, length + 1))
        replayed = 0.0
        if self._target.state_bytes and not self._target.max_undone_drafts:
            # These are the tokens of all steps since the last with no miss.
            all_right = chance**length
            replayed = (1 + gained) / all_right - (1 + length)
            if replayed > MAX_REPLAYED_TOKENS / 2:
                return float("inf")

        checking = self._target.step_seconds(
            speed, decoding, decoding + drafting * (length + replayed)
        )
        proposing = length * self._drafter.step_seconds(speed, drafting, drafting)
        catching_up = drafting * gained * self._drafter.row_seconds(speed)
        host = speed.wait_seconds + drafting * speed.sequence_seconds
        if self._is_head:  # It proposes while the host works.
            host = max(0, host - proposing)
        return (checking + proposing + catching_up + host) / (decoding + drafting * gained)
