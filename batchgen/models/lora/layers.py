"""LoRA, with any mix of adapters in a step.

A linear layer gains two narrow ones: all its adapters' A matrices stacked, and all their B matrices
side by side. Between the two, a token keeps only the columns of its own adapter. Nothing depends on
which adapters a step holds, so graphs replay, and a row's bits are the same in any batch.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from batchgen.models.lora.adapter import Adapter, Factors
from batchgen.ops.interface import Linear, Ops, Share
from batchgen.protocol.errors import BatchgenError

_RANK_UNIT = 16  # Matrix kernels are fastest on rows of aligned length.


@dataclass(kw_only=True)
class LoraLinear(Linear):
    ops: Ops
    base: Linear
    down: Linear
    up: Linear
    owners: torch.Tensor  # int32 [ranks]: the adapter of each column between `down` and `up`
    manager: "LoraManager"
    nbytes: int

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return self._apply(self.base, x).add_(self._delta(x))

    def in_parts(self, x: torch.Tensor) -> torch.Tensor:
        parts = self.base.in_parts(self.ops.operand(x, to=self.base))
        parts[-1].add_(self._delta(x))
        return parts

    def _delta(self, x: torch.Tensor) -> torch.Tensor:
        narrow = self._apply(self.down, x)
        # Multiplying by a mask would let another adapter's overflow in, as NaN.
        narrow.masked_fill_(self.manager.row_adapters[:, None] != self.owners, 0)
        return self._apply(self.up, narrow)

    def _apply(self, layer: Linear, x: torch.Tensor) -> torch.Tensor:
        return layer(self.ops.operand(x, to=layer))


class PackedModules(NamedTuple):
    """The checkpoint's modules that one linear layer is made of, their outputs side by side."""

    names: Sequence[str]  # without `LoraManager.wrap`'s base
    outputs: Sequence[int]
    inputs: int
    order: torch.Tensor | None = None  # If set, the layer's output i is their output `order[i]`.


class StackedFactors(NamedTuple):
    """All adapters' changes to one layer, in float32."""

    a: torch.Tensor  # [ranks, inputs]
    b: torch.Tensor  # [outputs, ranks], already scaled
    owners: torch.Tensor  # int32 [ranks]: the adapter of each


class _Block(NamedTuple):
    """What one adapter does to one of the modules that a layer is made of."""

    owner: int
    outputs: slice
    a: torch.Tensor
    b: torch.Tensor  # already scaled


class LoraManager:
    """Wraps linear layers with adapters. It consumes the adapters' tensors, to free memory."""

    row_adapters: torch.Tensor  # int32 [rows]: each row's adapter. The decoder sets it for a step.

    def __init__(self, adapters: Sequence[Adapter], ops: Ops, device: torch.device) -> None:
        self._adapters, self._ops, self._device = adapters, ops, device
        self._examples = [next(iter(adapter.factors)) for adapter in adapters]

    def wrap(
        self, layer: Linear, parts: PackedModules, bases: Sequence[str], share: Share | None = None
    ) -> Linear:
        """`bases` are the prefixes that may stand before the parts' names."""
        if not (factors := self.factors(parts, bases)):
            return layer
        down, up = self._ops.linear(factors.a, None), self._ops.linear(factors.b, None, share)
        return self.add(layer, down, up, factors.owners)

    def factors(self, parts: PackedModules, bases: Sequence[str]) -> StackedFactors | None:
        """None if no adapter changes these modules."""
        blocks = [
            block for i in range(len(self._adapters)) for block in self._take(i, parts, bases)
        ]
        if not blocks:
            return None
        ranks = -(-sum(len(block.a) for block in blocks) // _RANK_UNIT) * _RANK_UNIT
        a = torch.zeros(ranks, parts.inputs, dtype=torch.float32, device=self._device)
        b = a.new_zeros(sum(parts.outputs), ranks)
        owners = a.new_full((ranks,), -1, dtype=torch.int32)
        end = 0
        for block in blocks:
            start, end = end, end + len(block.a)
            a[start:end], b[block.outputs, start:end] = block.a, block.b
            owners[start:end] = block.owner
        if parts.order is not None:
            b = b[parts.order.to(self._device)]
        return StackedFactors(a, b, owners)

    def add(self, layer: Linear, down: Linear, up: Linear, owners: torch.Tensor) -> Linear:
        """`layer(x) + up(down(x))`, through only those outputs of `down` that a row owns."""
        return LoraLinear(
            ops=self._ops,
            base=layer,
            down=down,
            up=up,
            owners=owners,
            manager=self,
            nbytes=layer.nbytes + down.nbytes + up.nbytes,
        )

    def finish(self, unused: Sequence[str]) -> None:
        """Raise if a tensor found no layer, unless it is for a module that the model never runs."""
        for adapter in self._adapters:
            left = [name for name in adapter.factors if not any(f".{u}" in name for u in unused)]
            if left:
                raise BatchgenError(
                    f"the adapter {adapter.source} changes {min(left)}, which is not "
                    "one of this model's attention or MLP layers: was it trained on this model?"
                )

    def _take(self, index: int, parts: PackedModules, bases: Sequence[str]) -> list[_Block]:
        adapter, blocks, end = self._adapters[index], [], 0
        base = max(filter(self._examples[index].startswith, bases), key=len, default="")
        for name, size in zip(parts.names, parts.outputs, strict=True):
            module, start, end = base + name, end, end + size
            if factors := adapter.factors.get(module):
                where = f"{module} of the adapter {adapter.source}"
                a, b = self._checked(factors, parts.inputs, size, where)
                blocks.append(_Block(index + 1, slice(start, end), a, b))
            elif adapter.config.targets(module):
                raise BatchgenError(
                    f"the adapter {adapter.source} targets {module} but has no tensors for it: "
                    "was it trained on this model?"
                )
        for name in parts.names:  # Not earlier: a layer may use one module twice.
            adapter.factors.pop(base + name, None)
        return blocks

    def _checked(
        self, factors: Factors, inputs: int, outputs: int, where: str
    ) -> tuple[torch.Tensor, torch.Tensor]:
        a, b = factors.a, factors.b.float() * factors.scale
        if (a.shape[1], len(b)) != (inputs, outputs):
            raise BatchgenError(
                f"{where} maps {a.shape[1]} values to {len(b)}, and the model's maps {inputs} to "
                f"{outputs}: was it trained on this model?"
            )
        # Zero times infinity is NaN, so one such weight would spoil every adapter's tokens.
        if not all(matrix.to(self._ops.dtype).isfinite().all() for matrix in (a, b)):
            raise BatchgenError(
                f"{where} has weights that are not finite in {self._ops.dtype}: try a wider "
                "--dtype, or check that its training did not diverge"
            )
        return a, b
