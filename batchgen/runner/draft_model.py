"""Runs the passes of a draft model or of a prediction head, as the scheduler has planned them.

A draft is drawn with the settings and the noise that the target will have in its place, so two
models that agree on the logits also agree on a sampled token. It stays on the device, in the table
that has each slot's latest token, and the step that checks it refers to it there.
"""

from collections.abc import Callable
from typing import cast

import numpy as np
import torch

from batchgen.models.base import Model
from batchgen.models.prediction_head import PredictionHead
from batchgen.runner.graphs import Graphs
from batchgen.runner.input_buffers import to_device, to_host
from batchgen.runner.kv_cache import KVCache
from batchgen.runner.model_runner import ModelRunner, RunnerOutput, at_least_one
from batchgen.runner.slots import SampledRows
from batchgen.scheduling.draft_policy import MAX_DRAFT_LENGTH
from batchgen.scheduling.output import NO_DRAFT, Draws, HeadPasses, SchedulerOutput


class DraftingRunner(ModelRunner):
    """The target's runner, with a second one for the draft model."""

    def set_draft_model(
        self, model: Model, hidden_size: int, vocab_size: int, cache: KVCache, graphs: Graphs | None
    ) -> None:
        slots = self.num_slots
        self.drafter = ModelRunner(
            self.platform, model, hidden_size, self.sampler, self._logprobs, cache, slots, graphs
        )
        self._last_tokens = self._last_tokens.new_zeros((1 + MAX_DRAFT_LENGTH) * slots)
        self.drafter._last_tokens = self._last_tokens
        if isinstance(model, PredictionHead):  # Its table has a token for each row of a pass.
            self.drafter._last_tokens = self._last_tokens.new_zeros(len(model.earlier_hidden))
        self._last_draft_id = vocab_size - 1
        # Within one launch: the hidden states of all the step's tokens, and its draws.
        self._every_hidden = self._drawn = self._hidden[:0]

    def launch(self, step: SchedulerOutput) -> Callable[[], RunnerOutput]:
        with self.platform.active():
            for turn, draft_pass in enumerate(step.draft_passes, 1):
                self._run_draft_pass(draft_pass, turn)
            proposed = self._proposed(step.draws)
            proposed_on_host = None if proposed is None else to_host(self.platform, proposed)
        wait = super().launch(step)
        if step.head_passes:
            with self.platform.active():
                self._run_head(step.head_passes, step.draws, proposed)
        if proposed_on_host is None:
            return wait
        return lambda: wait()._replace(draft_tokens=proposed_on_host())

    def _proposed(self, draws: Draws) -> torch.Tensor | None:
        """`draws.draft_tokens`, with those that are on the device filled in."""
        if (tokens := draws.draft_tokens) is None:
            return None
        places = np.where(tokens == NO_DRAFT, -1, ~tokens)
        tokens_gpu, places_gpu = to_device(self.platform, tokens.astype(np.int32), places)
        return torch.where(places_gpu < 0, tokens_gpu, self._last_tokens[places_gpu.clamp(min=0)])

    def _run_draft_pass(self, step: SchedulerOutput, turn: int) -> None:
        # A prompt of token ids may reach into the padding of the target's vocabulary.
        step = step._replace(token_ids=np.minimum(step.token_ids, self._last_draft_id))
        rows = at_least_one(step.draws.rows)
        rows_gpu, slots_gpu = to_device(self.platform, rows, step.draws.slots)
        hidden = self.drafter._forward(step, rows_gpu)
        if len(step.draws.slots):
            self._draw_drafts(hidden, step.draws, slots_gpu, turn)

    def _draw_drafts(
        self,
        hidden: torch.Tensor,
        draws: Draws,
        slots_gpu: torch.Tensor,
        turn: int,
        further: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Draw and store the drafts of one turn. They lie `further` on than `draws` says."""
        positions = draws.lengths - 1 - self._prompt_lengths[draws.slots]
        rows = SampledRows(draws.slots, positions, draws.rows)
        drafts = self.sampler.draw_drafts(self.drafter.model.compute_logits(hidden), rows, further)
        self._last_tokens.view(1 + MAX_DRAFT_LENGTH, -1)[turn].index_copy_(0, slots_gpu, drafts)
        return drafts

    def _forward(self, step: SchedulerOutput, rows: torch.Tensor) -> torch.Tensor:
        if not step.head_passes:
            return super()._forward(step, rows)
        every_row = torch.arange(len(step.token_ids), device=rows.device)
        self._every_hidden = super()._forward(step, every_row)
        return self._every_hidden.index_select(0, rows)

    def _keep_draws(self, slots_gpu: torch.Tensor, tokens_gpu: torch.Tensor) -> None:
        super()._keep_draws(slots_gpu, tokens_gpu)
        self._drawn = tokens_gpu

    def _run_head(self, passes: HeadPasses, draws: Draws, proposed: torch.Tensor | None) -> None:
        """`scheduling/head_scheduler.py` has an example."""
        first = passes.first
        tokens = self.drafter._last_tokens
        inputs = cast(PredictionHead, self.drafter.model).earlier_hidden
        hidden_rows, first_draws = to_device(self.platform, passes.hidden_rows, passes.first_draws)
        rows, slots = to_device(self.platform, at_least_one(first.draws.rows), first.draws.slots)
        tokens[: len(self._drawn)] = self._drawn
        inputs[: len(hidden_rows)] = self._every_hidden[hidden_rows]
        if not len(slots):
            self.drafter._forward(first, rows)
            return
        accepted = _count_accepted(proposed, self._drawn, first_draws)
        hidden = self.drafter._forward(first, rows + accepted)
        drafts = self._draw_drafts(hidden, first.draws, slots, 1, accepted)
        if not passes.later:
            return

        arrays = passes.later_draws, draws.rows[passes.later_draws], passes.later[0].draws.rows
        later_draws, hidden_rows, first_rows = to_device(self.platform, *arrays)
        tokens[: len(later_draws)] = self._drawn[later_draws]
        inputs[: len(hidden_rows)] = self._every_hidden[hidden_rows]
        for turn, step in enumerate(passes.later, 2):
            rows = first_rows + accepted
            tokens.index_copy_(0, rows, drafts)
            inputs.index_copy_(0, rows, hidden)
            hidden = self.drafter._forward(step, rows)
            accepted = accepted + 1  # The next draft counts only if this one is right.
            drafts = self._draw_drafts(hidden, step.draws, slots, turn, accepted)


def _count_accepted(
    proposed: torch.Tensor | None, drawn: torch.Tensor, firsts: torch.Tensor
) -> torch.Tensor:
    """For the sequences whose draws start at `firsts`, how many come before the first miss."""
    if proposed is None:
        return torch.zeros_like(firsts)
    is_miss = (proposed != drawn).long()  # A sequence's last draw always is.
    misses = is_miss.cumsum(0)
    return torch.searchsorted(misses, (misses - is_miss)[firsts], right=True) - firsts
