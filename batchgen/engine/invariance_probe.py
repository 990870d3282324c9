"""Check batch invariance at start-up, on hardware that the tests have not run on.

Libraries and compilers pick their instructions by processor, so the check uses the
model's own shapes: each shape of linear, expert or recurrent layer as it loads, then attention.
"""

from collections.abc import Callable, Hashable, Sequence, Set
from dataclasses import replace
from typing import Any

import torch

from batchgen.attention.backend import Backend, Batch, Heads, Rule, plan_on
from batchgen.attention.latent_backend import LatentBackend
from batchgen.attention.sparse import Index, SparseBackend
from batchgen.ops.interface import Experts, Linear, Norm, Ops, Routing, Share, Stack
from batchgen.ops.invariance import batch_sizes, noise, same_bits, variation
from batchgen.ops.quantized import Matrix, stored
from batchgen.ops.recurrent import RecurrentLayer
from batchgen.platforms.base import Platform

TESTED_CAPABILITIES = (90,)  # NVIDIA's Hopper


def is_tested(platform: Platform) -> bool:
    return platform.nvidia_capability in TESTED_CAPABILITIES


class ProbedOps:
    """Stands in for `Ops` while a model loads, and tries the first layer of each shape.

    Attributes:
        variance_reason: what the first layer to fail did.
    """

    def __init__(self, ops: Ops) -> None:
        self._ops = ops
        self._tried: set[Hashable] = set()
        self.variance_reason = ops.variance_reason

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def linear(
        self, weight: Matrix, bias: torch.Tensor | None, share: Share | None = None
    ) -> Linear:
        layer, held = self._ops.linear(weight, bias, share), stored(weight)
        if self._is_new((weight.shape, layer.nbytes, bias is None), held):
            outputs, inputs = weight.shape
            what = f"a linear layer of {inputs:,} inputs and {outputs:,} outputs"
            self._try(what, lambda x: layer(self._ops.operand(x, layer)), held, [inputs])
            self._try(what, lambda x: layer.in_parts(self._ops.operand(x, layer)), held, [inputs])
        return layer

    def head_linear(self, weight: torch.Tensor, share: Share | None = None) -> Linear:
        layer = self._ops.head_linear(weight, share)
        if self._is_new((weight.shape, layer.nbytes), weight):
            heads, _, inputs = weight.shape
            self._try("a linear layer for each head", layer, weight, [heads * inputs])
        return layer

    def experts(
        self,
        gate_up: Stack,
        down: Stack,
        routing: Routing,
        activation: str,
        share: Share | None = None,
    ) -> Experts:
        experts = self._ops.experts(gate_up, down, routing, activation, share)
        held = stored(gate_up.weight)
        if self._is_new((gate_up.weight.shape, experts.nbytes, routing.chosen), held):
            widths = [gate_up.weight.shape[2], routing.experts]
            self._try("a layer of experts", experts, held[: routing.chosen], widths)
        return experts

    def recurrent(self, layer: RecurrentLayer) -> RecurrentLayer:
        layer = self._ops.recurrent(layer)
        is_tried = self.variance_reason is None and self._is_new(layer.shape, layer.conv_weight)
        if is_tried and not _recurs_alike(self._ops, layer):
            self.variance_reason = "a recurrent layer depends on how a prompt is split here"
        return layer

    def _is_new(self, shape: Hashable, weight: torch.Tensor) -> bool:
        if shape in self._tried or not weight.any():  # Zeros would pass any trial.
            return False
        self._tried.add(shape)
        return True

    def _try(
        self, what: str, run: Callable[..., torch.Tensor], weight: torch.Tensor, widths: list[int]
    ) -> None:
        """`weight` is what one row is multiplied by, and `widths` are those of `run`'s inputs."""
        sizes = batch_sizes(weight.numel(), weight.device)
        rows = noise(sizes[-1], sum(widths), device=weight.device, dtype=self._ops.dtype)
        inputs = [x.contiguous() for x in rows.split(widths, 1)]
        if self.variance_reason is None and (fault := variation(run, inputs, sizes)):
            self.variance_reason = f"{what} {fault} on this device"


def _recurs_alike(ops: Ops, layer: RecurrentLayer) -> bool:
    """One text is run whole, and again in pieces: alone, beside another, and a token at a time."""
    device = layer.a_log.device
    x = noise(80, layer.shape.projected, device=device, dtype=ops.dtype)
    states = torch.zeros(3, layer.shape.state_size, dtype=torch.float32, device=device)

    def run(rows: torch.Tensor, *chunks: tuple[int, int, int, int]) -> torch.Tensor:
        table = torch.tensor([(*chunk, 0, 0) for chunk in chunks], dtype=torch.int32, device=device)
        out: torch.Tensor = ops.recur(rows.clone(), layer, states, table, to=None)
        return out

    whole = run(x, (0, 80, -1, 0))
    pieces = [
        run(x[:69], (0, 69, -1, 1)),
        run(x[69:70], (0, 1, 1, 1)),
        run(x[65:], (0, 5, -1, 2), (5, 10, 1, 1))[5:],
    ]
    return same_bits(torch.cat(pieces), whole)


def attention_variation(ops: Ops, backend: Backend, features: Set[str]) -> str | None:
    """How attention depends on the step, or None if it does not.

    One text is attended to as a whole prompt, and then again in pieces, which must match it.
    """
    heads, device, page_size = backend.heads, backend.device, backend.page_size
    # On a GPU, the text is long enough for the kernel to split keys and to share a prefix.
    length = 150 if device.type == "cpu" else 1100
    pages = list(range(-(-length // page_size)))
    q, keys, values = _random_text(ops, backend, length, len(pages))
    if isinstance(backend, SparseBackend):
        if why := attention_variation(ops, backend.dense, features):
            return why
        backend, index = _with_small_budget(backend, length, len(pages))

    def rows(x: torch.Tensor, step: Sequence[tuple[int, int]]) -> torch.Tensor:
        return torch.cat([x[start:end] for start, end in step])

    def attend(step: Sequence[tuple[int, int]], rule: Rule) -> torch.Tensor:
        counts, lengths = [end - start for start, end in step], [end for _, end in step]
        batch = Batch.of(counts, lengths, [pages[: -(-end // page_size)] for end in lengths])
        plan = plan_on(device, backend.plan(batch, sum(counts)))
        if isinstance(backend, SparseBackend):
            own = Index(rows(index.queries, step), index.keys)
            return backend.attend(rows(q, step), keys, values, plan, rule, own)
        return backend.attend(rows(q, step), keys, values, plan, rule)

    decoding = [(end - 1, end) for end in range(length, length - 45, -9)]
    steps = {  # Each sequence is the first of its queries, and the one after its last.
        "decoding alone": [(40, 41)],
        "decoding alone after many keys": decoding[:1],
        "decoding in a batch": decoding,
        "a mixed step": [(63, 64), (5, 12), (length - 80, length - 7), (length - 9, length)],
    }
    for rule in _rules(heads, features, length, device):
        whole = attend([(0, length)], rule)
        for name, step in steps.items():
            if not same_bits(attend(step, rule), rows(whole, step)):
                return f"attention gives different results for {name} than for a prompt here"
    return None


def _random_text(
    ops: Ops, backend: Backend, length: int, pages: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Queries, and the caches of keys and of values that hold their text."""
    (queries, key_heads, size), device = backend.heads, backend.device
    shape = 2, pages, *backend.page_shape()
    keys, values = torch.zeros(shape, dtype=backend.page_dtype(), device=device)
    qkv = noise(length, (queries + 2 * key_heads) * size, device=device, dtype=ops.dtype)
    slots = torch.arange(length, dtype=torch.int32, device=device)
    if not isinstance(backend, LatentBackend):
        return ops.rotate_and_cache(qkv, keys, values, slots, None, None), keys, values

    heads, rank = qkv.view(length, -1, size), backend.heads.value_size
    q, key = heads[:, :queries], heads[:, queries]
    cos, sin = noise(2 * length, (size - rank) // 2, device=device, dtype=torch.float32).chunk(2)
    norm = Norm(key[0, :rank], None, 1e-6, centres=False)
    ops.rotate_and_cache_latent(q[..., rank:], key, keys, slots, (cos, sin), norm)
    return q, keys, keys[..., :rank]


def _with_small_budget(backend: SparseBackend, length: int, pages: int) -> tuple[Backend, Index]:
    """A like backend, for which most of a short text is sparse, and an index of such a text."""
    heads, dtype, device = replace(backend.heads, budget=64), backend.dtype, backend.device
    drawn = noise(length, heads.index_heads + 1, heads.index_size, device=device, dtype=dtype)
    index = Index(drawn[:, 1:], drawn.new_zeros((pages, *backend.index_shape())))
    slots = torch.arange(length, dtype=torch.int32, device=device)
    backend.cache_groups(drawn[:, 0].contiguous(), index.keys, slots)
    return type(backend)(heads, dtype, device), index


def _rules(heads: Heads, features: Set[str], length: int, device: torch.device) -> list[Rule]:
    """The model's features all together. Layers with a window often alternate with full ones."""
    by_head = torch.linspace(0.01, 0.5, heads.queries, dtype=torch.float32, device=device)
    examples = {"soft_cap": 30.0, "alibi": by_head, "sinks": by_head}
    chosen: dict[str, Any] = {name: examples[name] for name in examples.keys() & features}
    windows = [None, length // 3] if "window" in features else [None]
    return [Rule(heads.size**-0.5, window, **chosen) for window in windows]
