"""Check any backend against attention written out in float64."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from typing import Any

import torch

from batchgen.attention.backend import Backend, Batch, Heads, Rule, plan_on
from batchgen.platforms.entry_points import explained
from batchgen.platforms.registry import platform_for
from batchgen.protocol.errors import BatchgenError

Change = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
Step = list[tuple[int, int, int]]  # For each sequence: (text, query count, key count).

_BOUNDS = {torch.float32: 1e-6, torch.float16: 1e-3, torch.bfloat16: 8e-3}  # relative L2 error
_SHAPES = (Heads(4, 2, 64), Heads(3, 1, 80), Heads(1, 1, 128), Heads(2, 1, 256))
_LONG = 1100  # keys: enough for a kernel to split them, or to share a prefix


def check_backend(
    backend: type[Backend],
    device: str = "auto",
    *,
    dtypes: Iterable[torch.dtype] | None = None,
    reference: Change | None = None,
) -> dict[str, float]:
    """Raise `BatchgenError` if `backend` breaks the contract. Otherwise give each case's error.

    Head shapes and types that its constructor refuses are passed over.

    Args:
        device: as for `--device`.
        dtypes: the types to try. Default: all that the device has.
        reference: for a backend that changes attention on purpose. `reference(scores, query, key)`
            takes float64 scores [heads, queries, keys] with a column and a row of positions, and
            returns new scores, with -inf where a key is hidden.
    """
    platform = platform_for(device)
    errors: dict[str, float] = {}
    faults, refusal = [], "no type was asked for"
    for dtype in platform.dtypes if dtypes is None else dtypes:
        thorough = True
        for heads in _SHAPES:
            with platform.active():
                try:
                    trial = _Trial(backend(heads, dtype, platform.device), reference)
                except BatchgenError as error:
                    refusal = str(error)
                    continue
                for what, run in trial.cases(thorough):
                    case = f"{what}, {dtype}, {heads}"
                    try:
                        errors[case] = run()
                    except Exception as error:
                        faults.append(f"{case}: {explained(error)}")
            thorough = False  # Once for each type. Other shapes get only the mixed step.
    if faults:
        raise BatchgenError("\n  ".join([f"{backend.__name__} fails these cases:", *faults]))
    if not errors:
        raise BatchgenError(f"{backend.__name__} accepted no case: {refusal}")
    return errors


def exact_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, rule: Rule, change: Change | None = None
) -> torch.Tensor:
    """One sequence's attention, on the CPU. The queries are those of its last keys."""
    q, k, v = (x.cpu().double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (q, k, v))
    key = torch.arange(len(k))[None]
    query = key.T[-len(q) :]
    scores = torch.einsum("qhd,khd->hqk", q, k) * rule.scale
    if rule.soft_cap:
        scores = rule.soft_cap * torch.tanh(scores / rule.soft_cap)
    if rule.alibi is not None:
        scores -= rule.alibi.cpu().double()[:, None, None] * (query - key)
    if change:
        scores = change(scores, query, key)
    scores = scores.masked_fill((key > query) | (query - key >= (rule.window or len(k))), -math.inf)
    if rule.sinks is not None:
        sinks = rule.sinks.cpu().double()[:, None, None].expand(-1, len(q), 1)
        scores = torch.cat([scores, sinks], -1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(k)], v)


class _Trial:
    """A backend under test, with random sequences scattered over a cache that is otherwise NaN."""

    def __init__(self, backend: Backend, change: Change | None) -> None:
        self.backend, self.change = backend, change
        self._random = torch.Generator().manual_seed(0)
        heads, page = backend.heads, backend.page_size
        self.length = 2 * max(page, 64) + 7
        max_keys = max(_LONG, 2 * page + 7)
        self.q, self.k, self.v = (
            self._normal(3, max_keys, count, heads.size).to(backend.dtype)
            for count in (heads.queries, heads.keys, heads.keys)
        )
        # Page 0 belongs to no text. Sequences of one text share its pages.
        order = torch.randperm(3 * -(-max_keys // page), generator=self._random)
        self.pages = order.view(3, -1) + 1

    def cases(self, thorough: bool) -> Iterator[tuple[str, Callable[[], float]]]:
        page, longest, plain = self.backend.page_size, self.length, self._rule(())
        mixed = [(0, 1, longest), (1, 9, 40), (2, 1, 5), (0, 5, page + 3)]
        yield "a mixed step", lambda: self._error(mixed, plain)
        if not thorough:
            return
        decoding = [(0, 1, 1), (1, 1, page), (2, 1, page + 1)]
        yield "prompts", lambda: self._error([(0, 70, 70), (1, 19, longest)], plain)
        yield "decoding", lambda: self._error(decoding, plain)
        long = [(0, 1, _LONG - 9 * i) for i in range(4)] + [(0, 3, _LONG - 50)]
        yield "a long shared prefix", lambda: self._error(long, plain)
        features = sorted(self.backend.features)
        for chosen in [[name] for name in features] + [features] * (len(features) > 1):
            yield " and ".join(chosen), partial(self._error, mixed, self._rule(chosen))
        for name, step in (("padded decoding", decoding), ("a padded mixed step", mixed)):
            if self.backend.can_replay(self._batch(step)):
                yield name, partial(self._replayed_error, step, plain)
        if self.backend.invariant:
            yield "the same bits in any batch", lambda: self._drift(self._rule(features))

    def _error(self, step: Step, rule: Rule, padding: int = 0) -> float:
        errors = []
        for (text, count, end), found in zip(step, self._attend(step, rule, padding), strict=True):
            q, k, v = self.q[text, end - count : end], self.k[text, :end], self.v[text, :end]
            exact = exact_attention(q, k, v, rule, self.change)
            errors.append((found.double() - exact).norm() / exact.norm())
        worst, bound = float(torch.stack(errors).max()), _BOUNDS[self.backend.dtype]
        _require(not math.isnan(worst), "the result holds NaN, as unwritten slots of the cache do")
        _require(worst < bound, f"the error is {worst:.1e}, and must be under {bound:.0e}")
        return worst

    def _replayed_error(self, step: Step, rule: Rule) -> float:
        """A graph is reused for any plan with arrays of the same shapes, whatever its constants."""
        tokens = sum(count for _, count, _ in step) + 5
        shorter = [(text, count, max(count, end - 1)) for text, count, end in step]
        one, other = (self.backend.plan(self._batch(s), tokens) for s in (step, shorter))
        alike = [a.shape for a in one.arrays] == [a.shape for a in other.arrays]
        _require(
            not alike or one.constants == other.constants,
            "it can_replay, but two plans of the same shapes have different constants",
        )
        return self._error(step, rule, padding=5)

    def _drift(self, rule: Rule) -> float:
        (whole,) = self._attend([(0, self.length, self.length)], rule)
        cuts = [(0, 1), (63, 64), (self.length - 1, self.length), (5, 12), (60, self.length - 3)]
        pieces = self._attend([(0, end - start, end) for start, end in cuts], rule)
        same = torch.equal(torch.cat(pieces), torch.cat([whole[start:end] for start, end in cuts]))
        _require(same, "it is declared invariant, but a token's bits depend on its step")
        return 0.0

    def _attend(self, step: Step, rule: Rule, padding: int = 0) -> tuple[torch.Tensor, ...]:
        """Each sequence's result, on the CPU."""
        backend, counts = self.backend, [count for _, count, _ in step]
        rows = [self.q[text, end - count : end] for text, count, end in step]
        q = torch.cat([*rows, self.q[0, :padding]]).to(backend.device)
        cache = backend.convert_cache(self._cache(step).to(backend.device))
        written = cache.to("cpu", copy=True)

        plan = backend.plan(self._batch(step), len(q))
        kinds = {array.dtype.name for array in plan.arrays} - {"int32", "int64", "float32"}
        _require(not kinds, f"a plan's arrays must be int32, int64 or float32, not {kinds}")
        out = backend.attend(q, cache[0], cache[1], plan_on(backend.device, plan), rule)

        like_q = (out.shape, out.dtype, out.device) == (q.shape, q.dtype, q.device)
        _require(like_q and out.is_contiguous(), "the result must be contiguous, and like q")
        kept = torch.equal(cache.cpu().view(torch.uint8), written.view(torch.uint8))
        _require(kept, "it changed the cache")
        return tuple(out[: sum(counts)].cpu().split(counts))

    def _batch(self, step: Step) -> Batch:
        page = self.backend.page_size
        pages = [self.pages[text, : -(-end // page)].tolist() for text, _, end in step]
        return Batch.of([count for _, count, _ in step], [end for _, _, end in step], pages)

    def _cache(self, step: Step) -> torch.Tensor:
        heads, page = self.backend.heads, self.backend.page_size
        cache = self.k.new_full((2, self.pages.numel() + 1, heads.keys, page, heads.size), math.nan)
        for text, _, end in step:
            position = torch.arange(end)
            for half, source in zip(cache, (self.k, self.v), strict=True):
                half[self.pages[text, position // page], :, position % page] = source[text, :end]
        return cache

    def _rule(self, features: Collection[str]) -> Rule:
        heads, device = self.backend.heads, self.backend.device
        settings = {
            "window": 37,
            "soft_cap": 3.0,
            "alibi": (0.5 ** torch.arange(2, heads.queries + 2)).float().to(device),
            "sinks": self._normal(heads.queries).to(device),
        }
        chosen: dict[str, Any] = {k: v for k, v in settings.items() if k in features}
        # Not the usual scale, which would pass a backend that ignores the rule's.
        return Rule(0.9 * heads.size**-0.5, **chosen)

    def _normal(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self._random, dtype=torch.float32)


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise BatchgenError(fault)
