"""Find out whether a step through transformers' code may be recorded as a graph.

A graph repeats the device's work and nothing else. So code that reads a value back cannot be
recorded, and code that keeps a count on the host would replay with the count that it had.
"""

from collections.abc import Callable

import numpy as np
import torch

from batchgen.platforms.base import Platform
from batchgen.platforms.host_memory import exhausted
from batchgen.protocol.errors import brief

_TOKENS, _PADDING = 16, 5


class ReplayCheck:
    """Tests graph replay of `step(tokens, positions)`, which returns the hidden states.

    Keep this object alive: the graphs' shared memory pool is freed with the last graph.
    """

    def __init__(
        self,
        step: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
        vocabulary: int,
        context: int,
    ) -> None:
        self._step, index = step, np.arange(_TOKENS, dtype=np.int32)
        self._recorded = np.stack([(37 * index + 100) % vocabulary, index % context])
        # Other tokens, each of another sequence, and then the runner's padding.
        far = np.linspace(context - 1, 0, _TOKENS, dtype=np.int32)
        self._replayed = np.stack([(53 * index + 7) % vocabulary, far])
        self._replayed[:, -_PADDING:] = 0

    def problem(self, platform: Platform) -> str | None:
        inputs = torch.tensor(self._recorded, device=platform.device)
        others = torch.tensor(self._replayed, device=platform.device)
        found = self._step(*inputs).clone()  # This may wait, to move a table to the device once.
        fault = "waits for the device"
        try:
            with platform.refusing_to_wait():  # To wait in a recording would spoil later work too.
                expected = self._step(*others).clone()
            fault = "cannot be recorded"
            self._replay = platform.record(lambda: found.copy_(self._step(*inputs)))
        except RuntimeError as error:
            if exhausted(error, platform.device):
                raise
            return f"transformers' code for this model {fault}: {brief(error)}"
        inputs.copy_(others)
        self._replay()

        # Use the median token: a sum in another order can send a few tokens to other experts.
        found_rows, expected_rows = found[:-_PADDING].float(), expected[:-_PADDING].float()
        errors = (found_rows - expected_rows).norm(dim=1) / expected_rows.norm(dim=1)
        if not errors.median() <= max(torch.finfo(found.dtype).eps, 1e-5):
            return "transformers' code for this model gives other results when it is replayed"
        return None


def attend_to_itself(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: None, **_: object
) -> torch.Tensor:
    """In place of attention: it needs no cache, and a change to q, k or v shows in its result."""
    group = q.shape[1] // k.shape[1]
    k, v = (x[:, :, None].expand(-1, -1, group, -1, -1).flatten(1, 2) for x in (k, v))
    gate = torch.sigmoid((q + k).sum(3, keepdim=True) * q.shape[3] ** -0.5)
    return (gate * v).transpose(1, 2).to(v.dtype).contiguous()
