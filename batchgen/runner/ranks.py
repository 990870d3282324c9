"""A step on several ranks. Only rank 0, the leader, schedules and samples.

    leader                                          each follower
    ModelRunner._forward    ──── Forward ────►      FollowerRunner.follow
    RankModel.forward         token ids, on the device, and then each layer's gathers
    RankModel.compute_logits ─── Logits ─────►      FollowerRunner.follow
                              hidden states, on the device, and then the head's gather

A follower has the leader's pages, padding and graphs, since it works from the same steps.
"""

from array import array
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from batchgen.models.base import ForwardBatch, Model
from batchgen.platforms.base import Platform
from batchgen.platforms.rank_group import RankGroup
from batchgen.protocol.core import CoreRequest
from batchgen.runner.graphs import Graphs
from batchgen.runner.kv_cache import KVCache
from batchgen.runner.model_runner import ModelRunner
from batchgen.scheduling.output import Fills, SchedulerOutput


class Forward(NamedTuple):
    step: SchedulerOutput
    rows: int  # how many hidden states are wanted


class Logits(NamedTuple):
    rows: int


class RankModel(Model):
    """One rank's share of a model, which takes its inputs from the leader."""

    def __init__(self, own: Model, group: RankGroup, send: Callable[[object], None]) -> None:
        """`send` gives a message to all the rank's followers, if it has any."""
        self.own, self.nbytes, self._group, self._send = own, own.nbytes, group, send

    def __getattr__(self, name: str) -> Any:
        return getattr(self.own, name)

    @property
    def active_bytes(self) -> int:
        return self.own.active_bytes

    def announce(self, step: SchedulerOutput, rows: torch.Tensor) -> None:
        """The runner calls this before each forward pass, even one that replays a graph."""
        fills = step.fills and _for_followers(step.fills)
        self._send(Forward(step._replace(fills=fills, scored_spans=[], draft_passes=()), len(rows)))
        self._group.broadcast(rows)

    def forward(self, batch: ForwardBatch, rows: torch.Tensor | None = None) -> torch.Tensor:
        self._group.broadcast(batch.tokens)  # Only the leader has the latest draws.
        return self.own.forward(batch, rows)

    def compute_logits(self, hidden: torch.Tensor) -> torch.Tensor:
        self._send(Logits(len(hidden)))
        self._group.broadcast(hidden)
        return self.own.compute_logits(hidden)


def _for_followers(fills: Fills) -> Fills:
    """Only what the forward pass needs of each request."""
    requests = [CoreRequest(r.task, array("i"), r.adapter, images=r.images) for r in fills.requests]
    return Fills(fills.slots.tolist(), requests, {})


class FollowerRunner(ModelRunner):
    def __init__(
        self,
        platform: Platform,
        model: RankModel,
        hidden_size: int,
        kv_cache: KVCache,
        slots: int,
        graphs: Graphs | None,
    ) -> None:
        unused: Any = None  # the sampler and the logprobs
        super().__init__(platform, model, hidden_size, unused, unused, kv_cache, slots, graphs)
        self.before_forward = model.announce

    def follow(self, message: Forward | Logits) -> None:
        """Make the leader's call, on a tensor that `RankModel` fills with the leader's."""
        if isinstance(message, Logits):
            self.model.compute_logits(self._hidden.new_empty((message.rows, self._hidden.shape[1])))
            return
        step = message.step
        if step.fills:
            self._fill_model_inputs(step.fills)
        self._prepare_cache(step)
        step = step._replace(token_ids=step.token_ids.clip(min=0))  # The leader fills these in.
        self._forward(step, self._hidden.new_empty(message.rows, dtype=torch.int64))
