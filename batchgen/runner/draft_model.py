"""Runs a draft model's passes before each step. `scheduling/draft_scheduler.py` plans them.

A draft is drawn with the settings and the noise that the target will have in its place, so two
models that agree on the logits also agree on a sampled token. It stays on the device, in the table
that has each slot's latest token, and the next pass and the step refer to it there.
"""

from collections.abc import Callable

import numpy as np
import torch

from batchgen.models.base import Model
from batchgen.models.prediction_head import PredictionHead
from batchgen.runner.graphs import Graphs
from batchgen.runner.input_buffers import to_device, to_host
from batchgen.runner.kv_cache import KVCache
from batchgen.runner.model_runner import ModelRunner, RunnerOutput
from batchgen.runner.slots import SampledRows
from batchgen.scheduling.draft_policy import MAX_DRAFT_LENGTH
from batchgen.scheduling.output import NO_DRAFT, DraftPass, SchedulerOutput, device_token


class DraftingRunner(ModelRunner):
    """The target's runner, with a second one for the draft model."""

    def set_draft_model(
        self, model: Model, hidden_size: int, vocab_size: int, cache: KVCache, graphs: Graphs | None
    ) -> None:
        slots = len(self._requests)
        self.drafter = ModelRunner(
            self.platform, model, hidden_size, self.sampler, self._logprobs, cache, slots, graphs
        )
        self._last_tokens = self._last_tokens.new_zeros((1 + MAX_DRAFT_LENGTH) * slots)
        self.drafter._last_tokens = self._last_tokens
        self._last_draft_id = vocab_size - 1
        self._kept_hidden: torch.Tensor | None = None  # of all the latest step's tokens

    def launch(self, step: SchedulerOutput) -> Callable[[], RunnerOutput]:
        wait, proposed = super().launch(step), step.draws.draft_tokens
        if proposed is None:
            return wait
        with self.platform.active():
            table = to_host(self.platform, self._last_tokens.clone())
        on_device = (proposed < 0) & (proposed != NO_DRAFT)

        def with_drafts() -> RunnerOutput:
            filled_in = proposed.copy()
            filled_in[on_device] = table()[~proposed[on_device]]
            return wait()._replace(draft_tokens=filled_in)

        return with_drafts

    def _forward(self, step: SchedulerOutput, rows: torch.Tensor) -> torch.Tensor:
        hidden, self._kept_hidden = self._kept_hidden, None
        for turn, draft_pass in enumerate(step.draft_passes, 1):
            hidden = self._run_pass(draft_pass, turn, hidden)
        if not step.keeps_hidden:
            return super()._forward(step, rows)
        every_row = torch.arange(len(step.token_ids), device=rows.device)
        self._kept_hidden = super()._forward(step, every_row)
        return self._kept_hidden.index_select(0, rows)

    def _run_pass(self, work: DraftPass, turn: int, earlier: torch.Tensor | None) -> torch.Tensor:
        """Returns the hidden states that its drafts were drawn from."""
        step, model, draws = work.step, self.drafter.model, work.step.draws
        if (
            isinstance(model, PredictionHead)
            and earlier is not None
            and work.hidden_rows is not None
        ):
            [inputs_gpu] = to_device(self.platform, work.hidden_rows)
            model.earlier_hidden[: len(inputs_gpu)] = earlier.index_select(0, inputs_gpu)
        # A prompt of token ids may reach into the padding of the target's vocabulary.
        step = step._replace(token_ids=np.minimum(step.token_ids, self._last_draft_id))
        places = ~device_token(draws.slots, turn, len(self._requests)).astype(np.int64)
        logit_rows = draws.rows if len(draws.rows) else np.zeros(1, np.int64)  # Never none.
        rows_gpu, places_gpu = to_device(self.platform, logit_rows, places)

        hidden = self.drafter._forward(step, rows_gpu)
        if len(draws.slots):
            positions = draws.lengths - 1 - self._prompt_lengths[draws.slots]
            rows = SampledRows(draws.slots, self._requests[draws.slots], positions, places)
            drafts = self.sampler.draw_drafts(model.compute_logits(hidden), rows)
            self._last_tokens.index_copy_(0, places_gpu, drafts)
        return hidden
