"""Tensor parallelism: which part of each layer a rank holds, and how the parts are put together.

A linear layer is split by its outputs, never by its inputs. So each output is the same sum as on
one device, and has the same bits. Llama's MLP on 2 ranks, for 5 tokens of hidden size 64:

    x                                   [5, 64]    whole, on both ranks
    x = silu(gate) * up                 [5, 128]   this rank's half of the 256 columns
    x = gather(x)                       [5, 256]
    update = down_proj(x)               [5, 32]    this rank's half of the outputs
    update = gather(update)             [5, 64]

Attention and recurrent layers are split by heads in the same way, each rank with its own heads'
cache. Experts are split by expert, and embeddings by token. Whatever else a loader makes, such as
norms and routers, is whole on every rank.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from batchgen.attention.backend import SpecialHeads
from batchgen.attention.latent_heads import LatentHeads
from batchgen.attention.sparse_heads import SparseHeads
from batchgen.models.base import ModelConfig
from batchgen.models.layers import ForwardContext, Recurrent
from batchgen.models.lora.layers import PackedModules
from batchgen.models.spec import LayerSpec, Spec
from batchgen.ops.interface import Experts, Linear, Operand, Ops, Share
from batchgen.ops.recurrent import RecurrentLayer, RecurrentShape, WholeRecurrent
from batchgen.platforms.rank_group import RankGroup

# The fields of `LayerSpec` that the loader can split. A layer that sets any other is refused.
_KNOWN_FIELDS = (
    *("heads", "rule", "rope", "reads", "values_from_keys"),
    *("recurrent", "intermediate_size", "moe", "latent", "ngrams"),
)


def split_problem(spec: Spec, ranks: int) -> str | None:
    """Why the model cannot be split among so many ranks, if it cannot."""
    for heads in spec.caches:
        if isinstance(heads, SpecialHeads) and type(heads) not in (LatentHeads, SparseHeads):
            return f"its {heads.description} cannot be split"
    return next(filter(None, (_layer_problem(layer, ranks) for layer in spec.layers)), None)


def _layer_problem(layer: LayerSpec, ranks: int) -> str | None:
    for name, default in LayerSpec._field_defaults.items():
        if name not in _KNOWN_FIELDS and getattr(layer, name) != default:
            return f"its {name.replace('_', ' ')} layers cannot be split"
    if (heads := layer.heads) and not _divides(ranks, heads.queries, heads.keys):
        keys = f" and {heads.keys} key heads" if heads.keys > 1 else ""
        return f"its {heads.queries} query heads{keys} do not divide"
    if shape := layer.recurrent:
        # Mamba 2 normalises all the heads of a group together, so a group stays on one rank.
        if not shape.delta and shape.key_heads % ranks:
            return f"its {shape.key_heads} groups of Mamba 2 heads do not divide"
        if not _divides(ranks, shape.value_heads, shape.key_heads):
            return (
                f"its {shape.value_heads} recurrent value heads and {shape.key_heads} key heads "
                "do not divide"
            )
    if layer.moe and layer.moe.routing.experts < ranks:
        return f"it has only {layer.moe.routing.experts} experts"
    return None


def _divides(ranks: int, heads: int, key_heads: int) -> bool:
    """With more ranks than key heads, several ranks hold a copy of each."""
    return heads % ranks == 0 and (key_heads % ranks == 0 or ranks % key_heads == 0)


def rank_config(model: ModelConfig, spec: Spec, ranks: int) -> ModelConfig:
    """The model, with the caches and states of one rank."""
    caches = (
        replace(heads, queries=heads.queries // ranks, keys=max(1, heads.keys // ranks))
        for heads in model.caches
    )
    shapes = (_recurrent_shape(layer.recurrent, ranks) for layer in spec.layers if layer.recurrent)
    own = [shape.state_size for shape in shapes]
    windows = model.state_sizes[len(own) :]  # Qwen4's come last, and are whole.
    return replace(model, caches=tuple(caches), state_sizes=(*own, *windows), is_split=True)


def _recurrent_shape(whole: RecurrentShape, ranks: int) -> RecurrentShape:
    key_heads, value_heads = max(1, whole.key_heads // ranks), whole.value_heads // ranks
    return whole._replace(key_heads=key_heads, value_heads=value_heads)


class Split:
    """One rank's view of a model that is being loaded."""

    def __init__(self, group: RankGroup) -> None:
        self.group = group

    def own(self, count: int) -> torch.Tensor:
        """Which of so many heads or columns this rank takes. All ranks take equally many.

        If they do not divide, the last one is repeated, and `gather` drops the repeats.
        """
        rank, ranks = self.group.rank, self.group.size
        each = -(-count // ranks)
        first = rank * count // ranks if count < ranks else rank * each
        return torch.arange(first, first + each, device="cpu").clamp(max=count - 1)

    def rows(self, runs: Sequence[tuple[int, int]]) -> torch.Tensor:
        """This rank's outputs of a layer that makes runs of heads, each run a count and a size."""
        own, start = [], 0
        for count, size in runs:
            run = torch.arange(start, start + count * size, device="cpu").view(count, size)
            own.append(run[self.own(count)].flatten())
            start += count * size
        return torch.cat(own)

    def own_experts(self, count: int) -> torch.Tensor:
        """Unlike heads, no expert is repeated, so their number may differ between ranks."""
        return torch.arange(count, device="cpu").tensor_split(self.group.size)[self.group.rank]

    def share(self, whole: int, own: torch.Tensor | None = None) -> Share:
        own = self.own(whole) if own is None else own
        return Share(int(own[0]), len(own), whole, self.group.everywhere)

    def modules(
        self, parts: PackedModules, runs: Sequence[tuple[int, int]]
    ) -> tuple[PackedModules, Share]:
        """`parts`, with an order that names only this rank's outputs."""
        rows = self.rows(runs)
        order = rows if parts.order is None else parts.order[rows]
        return parts._replace(order=order), self.share(sum(parts.outputs), rows)

    def rows_to_read(
        self, parts: PackedModules, bias: torch.Tensor | None
    ) -> tuple[dict[str, torch.Tensor], torch.Tensor, torch.Tensor | None]:
        """Each module's rows that `parts.order` names, that order among them, and their biases."""
        wanted, order = torch.unique(parts.order, return_inverse=True)
        rows, start = {}, 0
        for name, size in zip(parts.names, parts.outputs, strict=True):
            rows[name] = wanted[(start <= wanted) & (wanted < start + size)] - start
            start += size
        return rows, order, None if bias is None else bias[wanted]

    def gather(self, x: torch.Tensor, width: int) -> torch.Tensor:
        """All `width` columns, from each rank's `own`."""
        if width < self.group.size:
            raise ValueError(f"{width} columns cannot be split among {self.group.size} ranks")
        return self.group.gather(x)[..., :width].contiguous()

    def recurrent(self, layer: RecurrentLayer) -> RecurrentLayer:
        """This rank's heads of a whole layer."""
        whole = layer.shape
        channels, heads = self.rows(whole.channel_runs), self.own(whole.value_heads)
        values = self.rows([(whole.value_heads, whole.value_size)])
        return layer._replace(
            shape=_recurrent_shape(whole, self.group.size),
            conv_weight=layer.conv_weight[:, channels].contiguous(),
            conv_bias=None if layer.conv_bias is None else layer.conv_bias[channels],
            a_log=layer.a_log[heads],
            dt_bias=layer.dt_bias[heads],
            skip=None if layer.skip is None else layer.skip[heads],
            norm_weight=layer.norm_weight[values],
        )

    def recurrent_block(self, own: Recurrent, whole: RecurrentLayer, outputs: int) -> Recurrent:
        gather_values = partial(self.gather, width=whole.shape.values)
        layer = own.layer._replace(whole=WholeRecurrent(whole.norm_weight, gather_values))
        fields: dict[str, Any] = vars(own) | {"layer": layer}
        return GatheredRecurrent(**fields, gather=partial(self.gather, width=outputs))

    def linear(self, ops: Ops, own: Linear, inputs: int | None, outputs: int) -> Linear:
        return GatheredLinear(self, ops, own, inputs, outputs, own.nbytes)

    def experts(self, own: Experts, chosen: int) -> Experts:
        return MergedExperts(self.group, own, chosen, own.nbytes)

    def table(self, own: torch.Tensor, tokens: int) -> "SplitTable":
        return SplitTable(self.group, own, int(self.own(tokens)[0]))


@dataclass
class GatheredLinear(Linear):
    """A rank's share of a layer, which gives all ranks the whole output."""

    split: Split
    ops: Ops
    own: Linear
    inputs: int | None  # If set, each rank brings only its own of so many columns.
    outputs: int
    nbytes: int

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return self.split.gather(self.own(self._operand(x)), self.outputs)

    def in_parts(self, x: torch.Tensor) -> torch.Tensor:
        return self.split.gather(self.own.in_parts(self._operand(x)), self.outputs)

    def _operand(self, x: torch.Tensor) -> Operand:
        """An operand's scale comes from its whole row, so it is made after the gather."""
        whole = x if self.inputs is None else self.split.gather(x, self.inputs)
        return self.ops.operand(whole, to=self.own)


@dataclass(frozen=True, kw_only=True)
class GatheredRecurrent(Recurrent):
    """`Ops.recur` gathers the heads itself, so only the update is left to gather."""

    gather: Callable[[torch.Tensor], torch.Tensor]

    def __call__(self, x: Operand, context: ForwardContext) -> torch.Tensor:
        return self.gather(super().__call__(x, context))


@dataclass
class MergedExperts(Experts):
    """A token's experts stay separate parts, so that they are added in one device's order."""

    group: RankGroup
    own: Experts
    chosen: int
    nbytes: int

    def __call__(
        self,
        x: torch.Tensor,
        router_logits: torch.Tensor,
        shared: torch.Tensor | None = None,
        is_real: torch.Tensor | None = None,
    ) -> torch.Tensor:
        parts = self.own(x, router_logits, shared, is_real)
        self.group.merge(parts[: self.chosen])
        return parts


@dataclass
class SplitTable:
    """An embedding, of which each rank holds some tokens' rows."""

    group: RankGroup
    own: torch.Tensor
    first: int  # the token of its first row

    def index_select(self, dim: int, index: torch.Tensor) -> torch.Tensor:
        rows = index - self.first
        held = rows.clamp(0, len(self.own) - 1)
        found = self.own.index_select(dim, held).masked_fill_((rows != held)[:, None], 0)
        self.group.merge(found)
        return found
