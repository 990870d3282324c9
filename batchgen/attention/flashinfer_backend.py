"""FlashInfer: the flashinfer-python package, which compiles its kernels with nvcc at first use.

FlashInfer's wrappers plan a step on the host for one `Rule`, and keep that plan. batchgen's `Plan`
is independent of the rule, so `attend` has a wrapper plan the step at each rule's first layer.

A graph runs no host code when it is replayed. But if every sequence has one query, and none is
split along its keys, the wrapper's plan depends only on how many there are. Such a wrapper plans
once, and the graph copies each step's page lists to where the wrapper reads them.
"""

import functools
import os
import re
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch

from batchgen.attention.backend import GRAPH_TOKENS, Backend, Batch, Heads, Plan, Rule, power_of_two
from batchgen.attention.library import import_quietly, installed_package, log_if_slow
from batchgen.protocol.errors import BatchgenError, brief
from batchgen_kernels.ragged import ranges

PACKAGE = "flashinfer-python"

# The fa2 kernels run on every GPU and never read an unwritten slot. FlashInfer might pick cuDNN.
_KERNELS = "fa2"
_HEAD_SIZES = (64, 128, 256)
_MAX_PAGES = 2**21  # in the page lists of a step that is replayed
_COMPILING = "FlashInfer is compiling kernels, which takes minutes. It keeps them for later runs."

_Settings = tuple[float, int | None, float | None]  # the part of a rule that a wrapper plans for


class FlashInferBackend(Backend):
    features = frozenset({"window", "soft_cap"})

    def __init__(self, heads: Heads, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(heads, dtype, device)
        if dtype == torch.float32:
            raise BatchgenError("it has no float32")
        if heads.size not in _HEAD_SIZES:
            raise BatchgenError(f"it takes head sizes of 64, 128 or 256, not {heads.size}")
        _require_tools()
        self._wrapper = import_quietly("flashinfer").BatchPrefillWithPagedKVCacheWrapper
        self._replayed: dict[tuple[int, _Settings], Any] = {}  # wrappers, by their sequences
        self._planned: dict[tuple[int, _Settings], tuple[Any, torch.Tensor]] = {}  # and by part

    def can_replay(self, batch: Batch) -> bool:
        pages = (-(-batch.lengths // self.page_size)).sum()
        return bool(batch.counts.max() == 1 and pages + GRAPH_TOKENS <= _MAX_PAGES)

    def plan(self, batch: Batch, tokens: int) -> Plan[np.ndarray]:
        # Each pad token becomes a sequence that reads one key of the first sequence.
        padding = (0, tokens - batch.counts.sum())
        lengths = np.pad(batch.lengths, padding, constant_values=1)
        starts, in_last_page = self._page_lists(lengths)
        owner, index = ranges(np.diff(starts))
        pages = batch.pages[np.pad(batch.first_page, padding)[owner] + index].astype(np.int32)
        if tokens <= GRAPH_TOKENS and self.can_replay(batch):
            spare = power_of_two(len(pages), 2**13) - len(pages)
            return Plan((np.concatenate([starts, in_last_page, np.pad(pages, (0, spare))]),))
        return Plan((pages,), (batch.decoding, *batch.counts.tolist(), *lengths.tolist()))

    def _page_lists(self, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where each sequence's pages start among all, and how many keys its last page has."""
        before_last, place = np.divmod(lengths - 1, self.page_size)
        return np.append(0, (before_last + 1).cumsum()).astype(np.int32), place.astype(np.int32) + 1

    def attend(
        self,
        q: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        plan: Plan[torch.Tensor],
        rule: Rule,
    ) -> torch.Tensor:
        (lists,) = plan.arrays
        out = q.new_empty(q.shape)
        settings = (rule.scale, rule.window, rule.soft_cap)
        if not plan.constants:
            wrapper = self._for_replay(len(q), settings)
            self._lists[: len(lists)].copy_(lists)
            _run(wrapper, q, keys, values, out)
            return out
        for part, rows in enumerate([slice(plan.constants[0]), slice(plan.constants[0], None)]):
            if len(q[rows]):
                _run(self._for_part(part, plan, settings), q[rows], keys, values, out[rows])
        return out

    def _for_replay(self, sequences: int, settings: _Settings) -> Any:
        """A step runs once before it is recorded, so the wrapper is never made in a recording."""
        if (sequences, settings) not in self._replayed:
            starts, in_last_page, pages = self._lists.tensor_split(
                [sequences + 1, 2 * sequences + 1]
            )
            wrapper = self._wrapper(
                self._workspace,
                "HND",
                use_cuda_graph=True,
                qo_indptr_buf=torch.empty_like(starts),
                paged_kv_indptr_buf=starts,
                paged_kv_indices_buf=pages,
                paged_kv_last_page_len_buf=in_last_page,
                backend=_KERNELS,
            )
            # A wrapper's default plan buffer is 24 MB, and each graph size has a wrapper.
            tiles = sequences * (1 + self.heads.group // 16) + 1024
            wrapper.reset_workspace_buffer(self._workspace, self._workspace.new_empty(64 * tiles))
            ones = np.ones(sequences, np.int64)
            self._plan_wrapper(wrapper, ones, ones, pages.new_zeros(sequences), settings)
            self._replayed[sequences, settings] = wrapper
        return self._replayed[sequences, settings]

    def _for_part(self, part: int, plan: Plan[torch.Tensor], settings: _Settings) -> Any:
        """Part 0 is the leading sequences with one query, and part 1 is the rest.

        They are planned apart, since a plan has one size of tile.
        """
        (pages,) = plan.arrays
        wrapper, planned = self._planned.get((part, settings), (None, None))
        if planned is not pages:
            wrapper = wrapper or self._wrapper(self._workspace, "HND", backend=_KERNELS)
            decoding = plan.constants[0]
            counts, lengths = np.reshape(plan.constants[1:], (2, -1))
            own = slice(decoding, None) if part else slice(decoding)
            own_pages = pages.tensor_split([int(self._page_lists(lengths)[0][decoding])])[part]
            self._plan_wrapper(wrapper, counts[own], lengths[own], own_pages, settings)
            self._planned[part, settings] = wrapper, pages
        return wrapper

    def _plan_wrapper(
        self,
        wrapper: Any,
        counts: np.ndarray,
        lengths: np.ndarray,
        pages: torch.Tensor,
        settings: _Settings,
    ) -> None:
        """A wrapper's first plan compiles its kernels, or loads them."""
        scale, window, soft_cap = settings
        on_host = np.append(0, counts.cumsum()).astype(np.int32), *self._page_lists(lengths)
        query_starts, starts, in_last_page = map(torch.from_numpy, on_host)
        try:
            with log_if_slow(_COMPILING):
                wrapper.plan(
                    query_starts,
                    starts,
                    pages,
                    in_last_page,
                    *self.heads,
                    self.page_size,
                    causal=True,
                    sm_scale=scale,
                    window_left=window - 1 if window else -1,
                    logits_soft_cap=soft_cap,
                    q_data_type=self.dtype,
                    disable_split_kv=True,
                )
        except RuntimeError as error:
            if "Ninja" not in str(error):
                raise
            found = re.search(r"(error:|cannot find) .{,300}", str(error))
            raise BatchgenError(
                f"FlashInfer could not compile its kernels: {found[0] if found else brief(error)}. "
                "Use --attention-backend triton."
            ) from error

    @functools.cached_property
    def _lists(self) -> torch.Tensor:
        return torch.zeros(2 * GRAPH_TOKENS + 1 + _MAX_PAGES, dtype=torch.int32, device=self.device)

    @functools.cached_property
    def _workspace(self) -> torch.Tensor:
        """FlashInfer's workspace for split-KV partial results. No sequence is split here."""
        return torch.zeros(2**20, dtype=torch.uint8, device=self.device)


def _run(
    wrapper: Any, q: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, out: torch.Tensor
) -> None:
    """With PDL the kernel would start, and read its plan, while the plan is still being copied."""
    wrapper.run(q, (keys, values), out=out, enable_pdl=False)


def _require_tools() -> None:
    """Look for the compilers where FlashInfer will, unless its ready-made kernels are installed."""
    if not installed_package(PACKAGE):
        raise BatchgenError(f"{PACKAGE} is not installed (pip install 'batchgen[flashinfer]')")
    if installed_package("flashinfer-jit-cache"):
        return
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    nvcc = Path(home, "bin/nvcc") if home else shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"
    if not shutil.which(nvcc):
        raise BatchgenError(
            f"it needs the CUDA compiler, and there is no {nvcc} "
            "(install the CUDA toolkit, or set CUDA_HOME to its folder)"
        )
    for tool in ("ninja", os.environ.get("CXX", "c++")):
        if not shutil.which(tool):
            raise BatchgenError(f"it needs {tool} to compile its kernels, and it is not on PATH")
